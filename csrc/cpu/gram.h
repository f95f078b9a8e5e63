// z = A^T A x for one group of a layer. Vectors are [input pixel][channel].
//
// The work is cut into parts by shape alone, and the parts are added in order, so the result is the
// same whether one thread does them all or several share them.
#pragma once

#include "dense.h"
#include "depthwise.h"
#include "group.h"
#include "patches.h"
#include "winograd.h"

namespace lipkern::LK_ISA {

template <class T>
class Gram {
  using S = Compute<T>;
  static constexpr int64_t kMaxParts = 16;
  // This many multiply-adds amortise the cost of a thread.
  static constexpr int64_t kPartCost = 1 << 18;

 public:
  // Winograd's rounding can reach 1e-4, so it is used only if `allow_approximate`.
  void bind(const Group<T>& group, bool allow_approximate) {
    const Operator& op = group.op;
    op_ = op;
    threads_ = group.threads;
    weight_ = group.get_matrix();
    const int64_t target_parts =
        std::clamp<int64_t>(op.rows * weight_.width * op.outputs / kPartCost, 1, kMaxParts);
    const auto read = [this](int64_t row, S* to, int64_t pitch) { read_row(row, to, pitch); };
    if (!op.gather) {
      method_ = &Gram::apply_dense;
    } else if (op.rows == 1 && op.channels == 1 && depthwise_.bind(op)) {
      method_ = &Gram::apply_depthwise;
    } else if (allow_approximate && winograd_.bind(op, threads_, read)) {
      method_ = &Gram::apply_winograd;
    } else if (op.outputs <= 24) {
      method_ = &Gram::apply_by_rows;
      plan_rows(target_parts);
    } else {
      method_ = &Gram::apply_by_pixels;
      plan_pixels(target_parts);
    }
  }

  // The result is multiplied by unscale^2.
  void apply(const S* x, S* z, S unscale) { (this->*method_)(x, z, unscale); }

 private:
  void apply_dense(const S* x, S* z, S unscale) {
    apply_dense_gram(weight_, x, z, unscale, threads_, partials_);
  }
  void apply_winograd(const S* x, S* z, S unscale) { winograd_.apply(x, z, unscale); }

  void apply_depthwise(const S* x, S* z, S unscale) {
    S* const taps = packed_.reserve(weight_.width);
    for (int64_t i = 0; i < weight_.width; ++i) taps[i] = load_value(weight_.data[i]) * unscale;
    depthwise_.apply(taps, x, z);
  }

  // Writes a row of the weight as [tap][channel], with taps `pitch` apart.
  LK_SINGLE_INSTANCE void read_row(int64_t row, S* to, int64_t pitch) const {
    const int64_t channels = op_.channels, taps = op_.taps;
    const T* from = weight_.data + row * weight_.width;
    for (int64_t tap = 0; tap < taps; ++tap, to += pitch) {
      if (has_taps_last(op_)) {
        for (int64_t c = 0; c < channels; ++c) to[c] = load_value(from[c * taps + tap]);
      } else {
        for (int64_t c = 0; c < channels; ++c) to[c] = load_value(from[tap * channels + c]);
      }
    }
  }

  // With few pixels the weight is the larger operand: it is read in place, in parts of rows.
  void plan_rows(int64_t target_parts) {
    pitch_ = get_pitch<S>(weight_.width);
    per_part_ =
        max_int64(ceil_div(op_.rows, target_parts * kMaxBand), ceil_div(op_.outputs, 8)) * kMaxBand;
    parts_ = ceil_div(op_.rows, per_part_);
    columns_.reserve(op_.outputs * pitch_);
    partials_.reserve(parts_ * op_.outputs * pitch_);
  }

  void apply_by_rows(const S* x, S* z, S unscale) {
    const int pixels = int(op_.outputs);
    const int64_t block = pixels * pitch_;
    S* const partials = partials_.data();
    const Patches<S> patches(op_, has_taps_last(op_), pitch_);
    patches.gather(x, 0, pixels, columns_.data());
    parallel_tasks(threads_, parts_, [&](int64_t part) {
      const auto rows = weight_.get_band(part * per_part_, per_part_);
      apply_gram_block(rows, columns_.data(), partials + part * block, pitch_, pixels, unscale);
    });
    for (int64_t part = 1; part < parts_; ++part) {
      for (int p = 0; p < pixels; ++p) {
        add(partials + p * pitch_, partials + part * block + p * pitch_, weight_.width);
      }
    }
    std::fill_n(z, op_.inputs * op_.channels, S{0});
    patches.scatter(partials, 0, pixels, z, 0);
  }

  // With many pixels the weight is the smaller operand: a copy with channels last and whole vectors
  // makes the gather a run of plain copies. Each part adds into its own range of pixels.
  void plan_pixels(int64_t target_parts) {
    packed_width_ = ceil_div(weight_.width, kLanes<S>) * kLanes<S>;
    S* const packed = packed_.reserve(op_.rows * packed_width_);
    const int64_t channels = op_.channels, taps = op_.taps;
    for (int64_t row = 0; row < op_.rows; ++row) {
      read_row(row, packed + row * packed_width_, channels);
      std::fill_n(packed + row * packed_width_ + weight_.width, packed_width_ - weight_.width,
                  S{0});
    }

    pitch_ = get_pitch<S>(packed_width_);
    block_ = packed_width_ <= 320 ? 16 : 32;  // X and Z of a block stay in the L1 or the L2 cache.
    per_part_ = ceil_div(op_.outputs, target_parts * block_) * block_;
    parts_ = ceil_div(op_.outputs, per_part_);
    for (int64_t part = 0; part < parts_; ++part) {
      uint32_t low = uint32_t(op_.inputs);
      int32_t high = -1;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int32_t* pixel = op_.gather + tap * op_.outputs;
        for (int64_t n = part * per_part_; n < min_int64((part + 1) * per_part_, op_.outputs);
             ++n) {
          low = std::min(low, uint32_t(pixel[n]));
          high = std::max(high, pixel[n]);
        }
      }
      first_pixels_[part] = low;
      starts_[part + 1] = starts_[part] + max_int64(high + 1 - int64_t{low}, 0) * channels;
    }
    partials_.reserve(starts_[parts_]);
    columns_.reserve_zeros(2 * block_ * pitch_ * threads_);
  }

  void apply_by_pixels(const S* x, S* z, S unscale) {
    const Matrix<S> packed{packed_.data(), op_.rows, packed_width_};
    const Patches<S> patches(op_, /*taps_last=*/false, pitch_);
    parallel_runs(threads_, parts_, [&](int thread, int64_t first, int64_t last) {
      S* const in = columns_.data() + 2 * block_ * pitch_ * thread;
      S* const out = in + block_ * pitch_;
      for (int64_t part = first; part < last; ++part) {
        S* const partial = partials_.data() + starts_[part];
        std::fill_n(partial, starts_[part + 1] - starts_[part], S{0});
        const int64_t end = min_int64((part + 1) * per_part_, op_.outputs);
        for (int64_t n = part * per_part_; n < end; n += block_) {
          const int pixels = int(min_int64(block_, end - n));
          patches.gather(x, n, pixels, in);
          apply_gram_block(packed, in, out, pitch_, pixels, unscale);
          patches.scatter(out, n, pixels, partial, first_pixels_[part]);
        }
      }
    });
    std::fill_n(z, op_.inputs * op_.channels, S{0});
    for (int64_t part = 0; part < parts_; ++part) {
      add(z + first_pixels_[part] * op_.channels, partials_.data() + starts_[part],
          starts_[part + 1] - starts_[part]);
    }
  }

  Operator op_;
  Matrix<T> weight_ = {};
  void (Gram::*method_)(const S*, S*, S);
  int threads_;
  int64_t packed_width_, pitch_, block_, parts_, per_part_;
  int64_t first_pixels_[kMaxParts], starts_[kMaxParts + 1] = {};
  Buffer<S> packed_, columns_, partials_;
  Depthwise<S> depthwise_;
  Winograd<S> winograd_;
};

}  // namespace lipkern::LK_ISA
