// z = A^T A x by the plain sums, for a convolution with many pixels. The weight is the smaller
// operand: a packed copy with channels last makes the gather a run of plain copies.
//
// The pixels are cut into parts by shape alone. Each part adds into its own range of input pixels,
// and the parts are added in order, so the result does not depend on the threads.
#pragma once

#include "group.h"
#include "packed.h"
#include "patches.h"

namespace lipkern::LK_ISA {

template <class S>
class PixelGram {
  using Matrices = PackedMatrices<S>;

 public:
  static constexpr int64_t kMaxParts = 16;

  LK_SINGLE_INSTANCE void bind(const Operator& op, int threads, bool is_quantized,
                               int64_t target_parts) {
    op_ = &op;
    threads_ = threads;
    const int64_t width = op.channels * op.taps;
    rows_ = Matrices::pad_to_blocks(op.rows, is_quantized);
    width_ = Matrices::pad_to_blocks(width, is_quantized);
    pitch_ = get_pitch<S>(width_);
    image_pitch_ = get_pitch<S>(rows_);
    block_ = width_ <= 320 ? 16 : 32;  // The columns of a block stay in the L1 or the L2 cache.
    per_part_ = ceil_div(op.outputs, target_parts * block_) * block_;
    parts_ = ceil_div(op.outputs, per_part_);
    for (int64_t part = 0; part < parts_; ++part) {
      uint32_t low = uint32_t(op.inputs);
      int32_t high = -1;
      const int64_t end = min_int64((part + 1) * per_part_, op.outputs);
      for (int64_t tap = 0; tap < op.taps; ++tap) {
        const int32_t* pixel = op.gather + tap * op.outputs;
        for (int64_t n = part * per_part_; n < end; ++n) {
          low = std::min(low, uint32_t(pixel[n]));
          high = std::max(high, pixel[n]);
        }
      }
      first_pixels_[part] = low;
      starts_[part + 1] = starts_[part] + max_int64(high + 1 - int64_t{low}, 0) * op.channels;
    }
    partials_.reserve(starts_[parts_]);
    columns_.reserve(block_ * (pitch_ + image_pitch_) * threads_);
  }

  // Returns a bound on the length of a singular value's gradient with respect to the matrix.
  double compute_sensitivity() const {
    return std::sqrt(count_max_reads(op_->gather, op_->taps * op_->outputs, op_->inputs));
  }

  // Packs the weight times `unscale`, as integers if `step` is not 0. Returns whether that worked.
  LK_SINGLE_INSTANCE bool pack(ReadRow<S> read_row, S unscale, double step, uint32_t key) {
    matrices_.reserve({S(step)}, rows_, width_, key);
    const int side = Matrices::get_block_side(step > 0);
    parallel_runs(threads_, rows_ / side, [&](int, int64_t first, int64_t last) {
      std::vector<S> rows;
      for (int64_t top = first * side; top < last * side; top += side) {
        rows.assign(side * pitch_, 0);
        for (int64_t row = 0; row < min_int64(side, op_->rows - top); ++row) {
          read_row(top + row, &rows[row * pitch_], op_->channels);
        }
        for (S& value : rows) value *= unscale;
        for (int64_t left = 0; left < width_; left += side) {
          matrices_.pack_blocks(&rows[left], pitch_, 0, top, left);
        }
      }
    });
    return matrices_.finish_packing(threads_);
  }

  LK_SINGLE_INSTANCE void apply(const S* x, S* z) {
    const Patches<S> patches(*op_, /*taps_last=*/false, pitch_);
    matrices_.renew_column_dither();
    parallel_runs(threads_, parts_, [&](int thread, int64_t first, int64_t last) {
      S* const data = columns_.data() + block_ * (pitch_ + image_pitch_) * thread;
      const typename Matrices::Columns columns{data, pitch_},
          images{data + block_ * pitch_, image_pitch_};
      // The adjoint's product keeps the padding at zero, where the gather does not write.
      if (first < last) std::fill_n(data, block_ * pitch_, S{0});
      for (int64_t part = first; part < last; ++part) {
        S* const partial = partials_.data() + starts_[part];
        std::fill_n(partial, starts_[part + 1] - starts_[part], S{0});
        const int64_t end = min_int64((part + 1) * per_part_, op_->outputs);
        for (int64_t n = part * per_part_; n < end; n += block_) {
          const int pixels = int(min_int64(block_, end - n));
          patches.gather(x, n, pixels, data);
          matrices_.multiply(0, /*is_transposed=*/false, columns, images, pixels);
          matrices_.multiply(0, /*is_transposed=*/true, images, columns, pixels);
          patches.scatter(data, n, pixels, partial, first_pixels_[part]);
        }
      }
    });
    std::fill_n(z, op_->inputs * op_->channels, S{0});
    for (int64_t part = 0; part < parts_; ++part) {
      add(z + first_pixels_[part] * op_->channels, partials_.data() + starts_[part],
          starts_[part + 1] - starts_[part]);
    }
  }

 private:
  const Operator* op_;
  int threads_;
  int64_t rows_, width_;  // These are rounded up to whole blocks of matrices_.
  int64_t pitch_, image_pitch_, block_, parts_, per_part_;
  int64_t first_pixels_[kMaxParts], starts_[kMaxParts + 1] = {};
  Matrices matrices_;
  Buffer<S> columns_, partials_;
};

}  // namespace lipkern::LK_ISA
