// GroupSort on CUDA, in one launch.
#include "launch.h"

namespace lipkern::cuda {
namespace {

// Several groups for each thread amortise the start of a block.
constexpr int kGroupsPerThread = 4;

template <class T, class Index>
__global__ void __launch_bounds__(kThreads) permute_elements(const GroupPermutation p) {
  const Index inner = Index(p.inner), count = Index(p.groups) * inner;
  permute_visited<T>(p, [&](auto size, auto f) {
    // Small groups have so little work that the loads of several should overlap.
    [[maybe_unused]] constexpr int unrolled =
        std::is_integral_v<decltype(size)> ? 1 : kGroupsPerThread;
#pragma unroll unrolled
    for (int k = 0; k < kGroupsPerThread; ++k) {
      const Index index = (Index{blockIdx.x} * kGroupsPerThread + k) * kThreads + threadIdx.x;
      if (index < count) f(index + index / inner * inner * Index(p.size - 1), inner);
    }
  });
}

}  // namespace

void permute_groups(const Context& context, const GroupPermutation& p) {
  const DeviceGuard guard(context.device);
  const int64_t count = p.groups * p.inner;
  with_storage(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto kernel =  // A 64-bit division is several times as long.
        count * p.size < INT32_MAX ? permute_elements<T, uint32_t> : permute_elements<T, uint64_t>;
    launch(context, kernel, ceil_div(count, kThreads * kGroupsPerThread), kThreads, p);
  });
}

}  // namespace lipkern::cuda
