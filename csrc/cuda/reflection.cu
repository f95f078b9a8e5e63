// A sampler's reflection on CUDA. One warp moves each line, in place.
#include "launch.h"

namespace lipkern::cuda {
namespace {

constexpr int kLinesPerBlock = kThreads / kWarp;

struct ReflectionTable {
  static constexpr int kCapacity = 128;

  ReflectedLayer layers[kCapacity];
  uint32_t first_blocks[kCapacity];
  int count;
  const double* caps;
};

// Each element is read and written by one thread only, so the passes need no barrier.
template <class S>
struct WarpLine {
  using Value = S;

  const ReflectedLayer& task;
  LineLayout layout;

  template <class F>
  __device__ __forceinline__ void visit_elements(F f) const {
    for (int entry = 0; entry < layout.entry_count; ++entry) {
      const int64_t first = layout.get_run_offset(entry);
      for (int64_t row = threadIdx.x % kWarp; first >= 0 && row < layout.row_count; row += kWarp) {
        const int64_t offset = first + row * layout.row_stride;
        const auto load = [&](const void* array, S if_null) {
          return array ? static_cast<const S*>(array)[offset] : if_null;
        };
        LineElement<S> element{load(task.layer.weight, 0), load(task.start, 0),
                               load(task.momentum, 0), load(task.preconditioner, 1)};
        f(element, offset);
      }
    }
  }

  // Every thread gets the same bits, so the warp takes each branch as a whole.
  template <int count, class F>
  __device__ __forceinline__ LineSums<double, count> sum(F f) const {
    LineSums<double, count> totals{};
    visit_elements([&](const LineElement<S>& element, int64_t) {
      const LineSums<S, count> terms = f(element);
      LK_UNROLL
      for (int k = 0; k < count; ++k) totals.at[k] += terms.at[k];
    });
    LK_UNROLL
    for (int k = 0; k < count; ++k) totals.at[k] = add_across(totals.at[k], kWarp);
    return totals;
  }

  template <class F>
  __device__ __forceinline__ void update(F f) {
    visit_elements([&](LineElement<S>& element, int64_t offset) {
      f(element);
      static_cast<S*>(task.layer.weight)[offset] = element.weight;
      static_cast<S*>(task.start)[offset] = element.start;
      if (task.momentum) static_cast<S*>(task.momentum)[offset] = element.momentum;
    });
  }
};

template <class S>
__global__ void __launch_bounds__(kThreads)
    reflect_lines(const __grid_constant__ ReflectionTable table) {
  const int owner =
      find_owner(blockIdx.x, table.count, [&](int i) { return table.first_blocks[i]; });
  const Layer& layer = table.layers[owner].layer;
  const int64_t index =
      int64_t{blockIdx.x - table.first_blocks[owner]} * kLinesPerBlock + threadIdx.x / kWarp;
  if (index >= LineLayout::count_lines(layer)) return;
  const double cap = table.caps ? table.caps[layer.slot] : layer.cap;
  WarpLine<S> line{table.layers[owner], LineLayout(layer, index, cap)};
  if (line.layout.is_exceeded_by(measure_line(line, layer.squares))) {
    reflect_line<S>(line, line.layout, layer.squares, line.task.noise_variance.get());
  }
}

}  // namespace

void reflect(const Context& context, const std::vector<ReflectedLayer>& layers,
             const double* caps) {
  const DeviceGuard guard(context.device);
  ReflectionTable table{};
  table.caps = caps;
  for (const Dtype dtype : {Dtype::float32, Dtype::float64}) {
    int64_t block_count = 0;
    for (const ReflectedLayer& task : layers) {
      if (task.layer.dtype == dtype) {
        table.first_blocks[table.count] = uint32_t(block_count);
        table.layers[table.count++] = task;
        block_count += ceil_div(LineLayout::count_lines(task.layer), kLinesPerBlock);
      }
      if (table.count < table.kCapacity && &task != &layers.back()) continue;
      launch(context, dtype == Dtype::float32 ? reflect_lines<float> : reflect_lines<double>,
             block_count, kThreads, table);
      block_count = table.count = 0;
    }
  }
}

}  // namespace lipkern::cuda
