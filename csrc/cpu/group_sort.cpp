// GroupSort on the CPU, in one pass.
#include "entry.h"
#include "parallel.h"

namespace lipkern::LK_ISA {
namespace {

#ifdef __clang__
#define LK_INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define LK_INDEPENDENT _Pragma("GCC ivdep")
#endif

// Below this many elements, waking a thread costs more than it saves.
constexpr int64_t kParallelSize = 1 << 16;

// Calls `f` with the first element of each group in [begin, end) of all `groups * inner`.
template <class Size, class F>
LK_INLINE void visit_groups(Size size, int64_t inner, int64_t begin, int64_t end, F f) {
  if (inner == 1) {
    LK_INDEPENDENT
    for (int64_t i = begin; i < end; ++i) f(i * size, 1);
    return;
  }
  for (int64_t group = begin / inner; group * inner < end; ++group) {
    const int64_t first = max_int64(begin - group * inner, 0);
    const int64_t last = min_int64(end - group * inner, inner);
    LK_INDEPENDENT
    for (int64_t i = first; i < last; ++i) f(group * size * inner + i, inner);
  }
}

template <class T>
__attribute__((flatten)) void permute_range(const GroupPermutation p, int64_t begin, int64_t end) {
  permute_visited<T>(p, [=](auto size, auto f) { visit_groups(size, p.inner, begin, end, f); });
}

}  // namespace

void permute_groups(const Context& context, const GroupPermutation& p) {
  const int64_t count = p.groups * p.inner;
  const int threads = count * p.size * p.size < 2 * kParallelSize ? 1 : context.threads;
  parallel_runs(threads, count, [&](int, int64_t begin, int64_t end) {
    with_storage(p.dtype, [&](auto type) { permute_range<decltype(type)>(p, begin, end); });
  });
}

}  // namespace lipkern::LK_ISA
