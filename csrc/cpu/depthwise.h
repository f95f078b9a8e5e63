// z = A^T A x for one channel, which leaves nothing to multiply as a matrix.
//
// On a padded copy of the input, each tap is a fixed offset. So the filter runs in whole vectors
// over every position of that copy, and the positions that are not outputs are then cleared.
#pragma once

#include "../common/kernels.h"
#include "buffer.h"
#include "products.h"

namespace lipkern::LK_ISA {

template <class S>
class Depthwise {
  static constexpr int kBlockSize = 4 * kLanes<S>;

 public:
  // Returns false if strides or dilations leave most positions empty. Groups share the tables.
  LK_SINGLE_INSTANCE bool bind(const Operator& op) {
    if (&op == op_) return true;
    double position_count = 1;
    for (const Axis& axis : op.axes) position_count *= double(axis.span());
    if (position_count * (op.taps + 4 * kLanes<S>) > 8. * kLanes<S> * op.taps * op.outputs)
      return false;
    op_ = &op;
    position_count_ = ceil_div(int64_t(position_count), kBlockSize) * kBlockSize;
    offsets_ = list_offsets(&Axis::taps, &Axis::dilation);
    const std::vector<int64_t> output_offsets = list_offsets(&Axis::outputs, &Axis::stride);
    std::vector<int32_t> sources(position_count_, -1);
    output_mask_.assign(position_count_, 0);
    for (int64_t n = 0; n < op.outputs; ++n) {
      output_mask_[output_offsets[n]] = 1;
      for (int64_t tap = 0; tap < op.taps; ++tap) {
        sources[output_offsets[n] + offsets_[tap]] = op.gather[tap * op.outputs + n];
      }
    }
    runs_.clear();
    for (int64_t i = 0; i < position_count_; ++i) {
      if (sources[i] < 0) continue;
      const bool extends_run = i > 0 && sources[i] > 0 && sources[i - 1] == sources[i] - 1;
      if (!extends_run) runs_.push_back({i, sources[i], 0});
      ++runs_.back().count;
    }
    // The planes are the padded input, zeros for out-of-range taps, the outputs and the result.
    planes_.reserve_zeros(3 * position_count_ + offsets_.back());
    return true;
  }

  LK_SINGLE_INSTANCE void apply(const S* weights, const S* x, S* z) {
    S *const padded = planes_.data(), *const y = padded + position_count_ + offsets_.back();
    S* const result = y + position_count_;
    for (const Run& run : runs_) copy(padded + run.position, x + run.pixel, run.count);
    apply_filter<1>(weights, padded,
                    [&](int64_t i, Vector<S> v) { store(y + i, v * load(&output_mask_[i])); });
    apply_filter<-1>(weights, y, [&](int64_t i, Vector<S> v) { store(result + i, v); });
    std::fill_n(z, op_->inputs, S{0});
    for (const Run& run : runs_) add(z + run.pixel, result + run.position, run.count);
  }

 private:
  // Consecutive positions of the padded input that hold consecutive pixels.
  struct Run {
    int64_t position, pixel, count;
  };

  // Returns the padded-input offset of every combination of an index below `count` times `step` on
  // each axis.
  std::vector<int64_t> list_offsets(int64_t Axis::* count, int64_t Axis::* step) const {
    std::vector<int64_t> offsets = {0};
    for (const Axis& axis : op_->axes) {
      std::vector<int64_t> extended;
      for (const int64_t outer : offsets) {
        for (int64_t i = 0; i < axis.*count; ++i)
          extended.push_back(outer * axis.span() + i * axis.*step);
      }
      offsets = std::move(extended);
    }
    return offsets;
  }

  template <int direction, class Store>
  LK_INLINE void apply_filter(const S* weights, const S* from, Store store_result) const {
    for (int64_t i = 0; i < position_count_; i += kBlockSize) {
      Vector<S> sums[4] = {};
      for (size_t tap = 0; tap < offsets_.size(); ++tap) {
        const S* at = from + i + direction * offsets_[tap];
        LK_UNROLL
        for (int v = 0; v < 4; ++v) sums[v] += weights[tap] * load(at + v * kLanes<S>);
      }
      LK_UNROLL
      for (int v = 0; v < 4; ++v) store_result(i + v * kLanes<S>, sums[v]);
    }
  }

  const Operator* op_ = nullptr;
  int64_t position_count_;
  std::vector<int64_t> offsets_;
  std::vector<Run> runs_;
  std::vector<S> output_mask_;  // For each position, whether an output has its first tap there.
  Buffer<S> planes_;
};

}  // namespace lipkern::LK_ISA
