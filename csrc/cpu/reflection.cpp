// A sampler's reflection on the CPU. Each line is copied to contiguous memory that stays in cache.
#include <algorithm>

#include "buffer.h"
#include "entry.h"
#include "parallel.h"
#include "simd.h"

namespace lipkern::LK_ISA {
namespace {

// The elements of one task. Neighbouring columns share cache lines, so a task has at least 16.
constexpr int64_t kReflectionTaskSize = 1 << 14, kMinReflectionTaskWidth = 16;

template <class S>
class LineCopy {
 public:
  using Value = Vector<S>;
  enum Array { kWeight, kStart, kMomentum, kPreconditioner, kArrayCount };

  explicit LineCopy(const LineLayout& layout)
      : padded_size_(ceil_div(layout.row_count * layout.entry_count, kLanes<S>) * kLanes<S>) {
    static thread_local Buffer<S> buffer;
    data_ = buffer.reserve(kArrayCount * padded_size_);
    std::fill_n(get_array(kWeight), kPreconditioner * padded_size_, S(0));
    std::fill_n(get_array(kPreconditioner), padded_size_, S(1));
  }

  void load(const LineLayout& layout, Array array, const void* source) {
    for (int entry = 0; source && entry < layout.entry_count; ++entry) {
      S* const run = get_array(array) + entry * layout.row_count;
      const int64_t offset = layout.get_run_offset(entry);
      if (offset < 0) {
        std::fill_n(run, layout.row_count, S(0));
      } else {
        copy_run(run, 1, static_cast<const S*>(source) + offset, layout.row_stride,
                 layout.row_count);
      }
    }
  }

  void store(const LineLayout& layout, Array array, void* target) const {
    for (int entry = 0; target && entry < layout.entry_count; ++entry) {
      if (const int64_t offset = layout.get_run_offset(entry); offset >= 0) {
        copy_run(static_cast<S*>(target) + offset, layout.row_stride,
                 get_array(array) + entry * layout.row_count, 1, layout.row_count);
      }
    }
  }

  // Sums of more than `block_size` elements continue in double precision.
  template <int count, class F>
  LK_INLINE LineSums<double, count> sum(F f) const {
    constexpr int64_t block_size = 128 * kLanes<S>;
    LineSums<double, count> totals{};
    for (int64_t first = 0; first < padded_size_; first += block_size) {
      LineSums<Value, count> partial_sums{};
      for (int64_t i = first; i < std::min(padded_size_, first + block_size); i += kLanes<S>) {
        const LineSums<Value, count> terms = f(get_element(i));
        LK_UNROLL
        for (int k = 0; k < count; ++k) partial_sums.at[k] += terms.at[k];
      }
      LK_UNROLL
      for (int k = 0; k < count; ++k) totals.at[k] += add_lanes(partial_sums.at[k]);
    }
    return totals;
  }

  template <class F>
  LK_INLINE void update(F f) {
    const LineCopy copy = *this;  // The stores could alias the members.
    for (int64_t i = 0; i < copy.padded_size_; i += kLanes<S>) {
      LineElement<Value> element = copy.get_element(i);
      f(element);
      store_raw(copy.get_array(kWeight) + i, element.weight);
      store_raw(copy.get_array(kStart) + i, element.start);
      store_raw(copy.get_array(kMomentum) + i, element.momentum);
    }
  }

 private:
  static void copy_run(S* to, int64_t to_stride, const S* from, int64_t from_stride,
                       int64_t count) {
    if (to_stride == 1 && from_stride == 1) return void(std::copy_n(from, count, to));
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = from[i * from_stride];
  }

  LK_INLINE S* get_array(Array array) const { return data_ + array * padded_size_; }
  LK_INLINE LineElement<Value> get_element(int64_t i) const {
    return {load_raw<Value>(get_array(kWeight) + i), load_raw<Value>(get_array(kStart) + i),
            load_raw<Value>(get_array(kMomentum) + i),
            load_raw<Value>(get_array(kPreconditioner) + i)};
  }

  S* data_;
  int64_t padded_size_;
};

template <class S>
void reflect_line_range(const ReflectedLayer& task, int64_t begin, int64_t end) {
  const Layer& layer = task.layer;
  LineCopy<S> line(LineLayout(layer, begin, layer.cap));
  for (int64_t index = begin; index < end; ++index) {
    const LineLayout layout(layer, index, layer.cap);
    line.load(layout, line.kWeight, layer.weight);
    if (!layout.is_exceeded_by(measure_line(line, layer.squares))) continue;
    line.load(layout, line.kStart, task.start);
    line.load(layout, line.kMomentum, task.momentum);
    line.load(layout, line.kPreconditioner, task.preconditioner);
    reflect_line<S>(line, layout, layer.squares, task.noise_variance.get());
    line.store(layout, line.kWeight, layer.weight);
    line.store(layout, line.kMomentum, task.momentum);
  }
}

// Reflects channels [begin, end) of one group's columns. They are first packed into a narrow layer,
// since the elements of a wide layer's column compete for one cache set.
template <class S>
void reflect_channel_range(const ReflectedLayer& task, int64_t group, int64_t begin, int64_t end) {
  const Layer& layer = task.layer;
  ReflectedLayer packed = task;
  packed.layer.groups = 1;
  packed.layer.channels = end - begin;
  const int64_t size = packed.layer.size(), channel_size = layer.channels_last ? 1 : layer.taps;
  const int64_t run = (end - begin) * channel_size, stride = layer.channels * channel_size;
  const int64_t first = group * layer.rows * layer.width() + begin * channel_size;
  static thread_local Buffer<S> buffer;
  S* const memory = buffer.reserve(4 * size);
  const auto pack = [&](const void* source, int index) -> S* {
    if (!source) return nullptr;
    for (int64_t i = 0; i < size / run; ++i) {
      std::copy_n(static_cast<const S*>(source) + first + i * stride, run,
                  memory + index * size + i * run);
    }
    return memory + index * size;
  };
  const auto unpack = [&](const void* source, void* target) {
    for (int64_t i = 0; target && i < size / run; ++i) {
      std::copy_n(static_cast<const S*>(source) + i * run, run,
                  static_cast<S*>(target) + first + i * stride);
    }
  };
  packed.layer.weight = pack(layer.weight, 0);
  packed.start = pack(task.start, 1);
  packed.momentum = pack(task.momentum, 2);
  packed.preconditioner = pack(task.preconditioner, 3);
  reflect_line_range<S>(packed, 0, LineLayout::count_lines(packed.layer));
  unpack(packed.layer.weight, layer.weight);
  unpack(packed.momentum, task.momentum);
}

}  // namespace

void reflect(const Context& context, const std::vector<ReflectedLayer>& layers, const double*) {
  struct Range {  // Channels if the lines are columns, and otherwise rows.
    const ReflectedLayer* task;
    int64_t group, begin, end;
  };
  std::vector<Range> ranges;
  int64_t element_count = 0;
  for (const ReflectedLayer& task : layers) {
    const Layer& layer = task.layer;
    if (layer.size() == 0) continue;
    const int64_t count = layer.sum == Sum::columns ? layer.channels : layer.rows;
    const int64_t step = std::max(kReflectionTaskSize * count * layer.groups / layer.size(),
                                  kMinReflectionTaskWidth);
    for (int64_t group = 0; group < layer.groups; ++group) {
      for (int64_t begin = 0; begin < count; begin += step) {
        ranges.push_back({&task, group, begin, std::min(begin + step, count)});
      }
    }
    element_count += layer.size();
  }
  const int threads = element_count < 2 * kReflectionTaskSize ? 1 : context.threads;
  parallel_tasks(threads, int64_t(ranges.size()), [&](int64_t index) {
    const Range& range = ranges[index];
    const auto run = [&]<class S>(S) {
      if (range.task->layer.sum != Sum::columns)
        return reflect_line_range<S>(*range.task, range.begin, range.end);
      reflect_channel_range<S>(*range.task, range.group, range.begin, range.end);
    };
    range.task->layer.dtype == Dtype::float64 ? run(double{}) : run(float{});
  });
}

}  // namespace lipkern::LK_ISA
