// z = A^T A x for one group of a layer. Vectors are [input pixel][channel].
//
// The work is cut into parts by shape alone, and the parts are added in order, so the result is the
// same whether one thread does them all or several share them.
#pragma once

#include <numeric>

#include "dense.h"
#include "depthwise.h"
#include "pixels.h"
#include "winograd.h"

namespace lipkern::LK_ISA {

// How a search's products may be computed.
struct GramOptions {
  int max_iterations;
  bool allow_winograd;
  double max_error;  // How much integer weights may lower the norm. They are not used if it is 0.
  uint32_t dither_key;
};

template <class T>
class Gram {
  using S = Compute<T>;
  // This many multiply-adds amortise the cost of a thread.
  static constexpr int64_t kPartCost = 1 << 18;
  // By Hoeffding's inequality, a sum of independent rounding errors falls short by this many times
  // the length of their ranges with a probability below 1e-5.
  static constexpr double kHoeffdingFactor = 2.4;

 public:
  void bind(const Group<T>& group, const GramOptions& options) {
    const Operator& op = group.op;
    op_ = op;
    threads_ = group.threads;
    weight_ = group.get_matrix();
    packed_scale_ = 0;
    error_bound_ = 0;
    if (!op.gather) {
      method_ = &Gram::apply_dense;
    } else if (op.rows == 1 && op.channels == 1 && depthwise_.bind(op)) {
      method_ = &Gram::apply_depthwise;
    } else if (!bind_convolution(op, options, can_quantize(options))) {
      bind_convolution(op, options, /*allow_integers=*/false);
    }
  }

  // The result is multiplied by unscale^2, and `unscale` must be 1 if there is an error bound. Both
  // vectors are followed by room for one more pixel, which is zero in x and arbitrary in z.
  void apply(const S* x, S* z, S unscale) { (this->*method_)(x, z, unscale); }

  // Returns how much integer weights may have lowered the norm, or 0 if they are not used.
  double get_error_bound() const { return error_bound_; }

  // Returns the length of A x over that of x, from the weight as it is stored.
  double compute_gain(const S* x) {
    const int64_t pitch = get_pitch<S>(weight_.width), bands = ceil_div(op_.rows, kMaxBand);
    S* const columns = columns_.reserve(min_int64(kMaxPixels, op_.outputs) * pitch);
    std::vector<double> squares(bands);
    for (int64_t first = 0; first < op_.outputs; first += kMaxPixels) {
      const int pixels = int(min_int64(kMaxPixels, op_.outputs - first));
      Patches<S>(op_, has_taps_last(op_), pitch).gather(x, first, pixels, columns);
      parallel_tasks(threads_, bands, [&](int64_t band) {
        const Matrix<T> rows = weight_.get_band(band * kMaxBand, kMaxBand);
        S image[kMaxBand * kMaxPixels] = {};
        dot_rows(rows, columns, pitch, pixels, image);
        squares[band] += sum_products(image, image, rows.rows * kMaxPixels);
      });
    }
    const double square = std::accumulate(squares.begin(), squares.end(), 0.);
    return std::sqrt(square / sum_products(x, x, op_.inputs * op_.channels));
  }

 private:
  // Few iterations or short sums would gain too little.
  bool can_quantize(const GramOptions& options) const {
    return kCanQuantize<S> && options.max_error > 0 && options.max_iterations >= 10 &&
           op_.rows >= 32 && op_.channels * min_int64(op_.taps, op_.inputs) >= 128;
  }

  // Returns false if it chose integers, and they then proved too coarse.
  bool bind_convolution(const Operator& op, const GramOptions& options, bool allow_integers) {
    const auto [element_step, row_step] = allow_integers ? find_steps() : Steps{};
    // Winograd's matrices each have a part of the taps, and multiply the step by about 2.
    const double tile_step = std::max(element_step, row_step / (2 * std::sqrt(op.taps)));
    // Smaller steps could underflow.
    const double max_sensitivity =
        tile_step > 1e-15 ? options.max_error / (kHoeffdingFactor * tile_step) : 0;
    if (options.allow_winograd &&
        winograd_.bind(op, threads_, options.max_iterations, max_sensitivity)) {
      method_ = &Gram::apply_winograd;
      return !winograd_.is_quantized() || quantize(winograd_, tile_step, options);
    }
    const int64_t target_parts = std::clamp<int64_t>(
        op.rows * weight_.width * op.outputs / kPartCost, 1, PixelGram<S>::kMaxParts);
    if (op.outputs <= kMaxFewPixels) {
      method_ = &Gram::apply_by_rows;
      plan_rows(target_parts);
      return true;
    }
    method_ = &Gram::apply_by_pixels;
    pixels_.bind(op, threads_, max_sensitivity > 0, target_parts);
    return max_sensitivity == 0 || quantize(pixels_, std::max(element_step, row_step), options);
  }

  // Packs the weight as integers with the spacing `step`, or returns false if that is too coarse.
  template <class Method>
  bool quantize(Method& method, double step, const GramOptions& options) {
    const double error_bound = kHoeffdingFactor * step * method.compute_sensitivity();
    if (error_bound > options.max_error || !pack(method, 1, step, options.dither_key)) return false;
    error_bound_ = error_bound;
    return true;
  }

  template <class Method>
  bool pack(Method& method, S unscale, double step = 0, uint32_t dither_key = 0) {
    const auto read = [this](int64_t row, S* to, int64_t pitch) { read_row(row, to, pitch); };
    const bool is_packed = method.pack(read, unscale, step, dither_key);
    packed_scale_ = is_packed ? unscale : 0;
    return is_packed;
  }

  void apply_dense(const S* x, S* z, S unscale) {
    apply_dense_gram(weight_, x, z, unscale, threads_, partials_);
  }

  void apply_depthwise(const S* x, S* z, S unscale) {
    S* const taps = columns_.reserve(weight_.width);
    for (int64_t i = 0; i < weight_.width; ++i) taps[i] = load_value(weight_.data[i]) * unscale;
    depthwise_.apply(taps, x, z);
  }

  void apply_winograd(const S* x, S* z, S unscale) {
    if (packed_scale_ != unscale) pack(winograd_, unscale);
    winograd_.apply(x, z);
  }

  void apply_by_pixels(const S* x, S* z, S unscale) {
    if (packed_scale_ != unscale) pack(pixels_, unscale);
    pixels_.apply(x, z);
  }

  LK_SINGLE_INSTANCE void read_row(int64_t row, S* to, int64_t pitch) const {
    const int64_t channels = op_.channels, taps = op_.taps;
    const T* from = weight_.data + row * weight_.width;
    if (has_taps_last(op_)) return transpose(from, channels, taps, to, pitch);
    for (int64_t tap = 0; tap < taps; ++tap, to += pitch) {
      for (int64_t c = 0; c < channels; ++c) to[c] = load_value(from[tap * channels + c]);
    }
  }

  // The spacings of integers at which every element fits 16 bits, and at which the longest row has
  // a length near 2^15.5, which leaves as much for a column in a 32-bit sum.
  struct Steps {
    double element = 0, row = 0;
  };

  // Both are infinite if a row's square is not finite.
  Steps find_steps() const {
    const Tail<T> tail(int(weight_.width % kLanes<S>), weight_.data + op_.rows * weight_.width);
    std::vector<double> row_maxima(op_.rows);
    const double square = find_largest(threads_, op_.rows, [&](int64_t first, int64_t last) {
      double max_square = 0;
      for (int64_t row = first; row < last; ++row) {
        const T* const from = weight_.data + row * weight_.width;
        Vector<S> maxima = {};
        const double row_square = sum_terms<S>(weight_.width, [&](int64_t i) {
          const Vector<S> values = i + kLanes<S> <= weight_.width ? load(from + i) : tail(from + i);
          maxima = maximum(maxima, magnitude(values));
          return values * values;
        });
        max_square = max_propagate_nan(max_square, row_square);
        for (int lane = 0; lane < kLanes<S>; ++lane) {
          row_maxima[row] = std::max<double>(row_maxima[row], maxima[lane]);
        }
      }
      return max_square;
    });
    if (!std::isfinite(square)) return {HUGE_VAL, HUGE_VAL};
    const double largest = *std::max_element(row_maxima.begin(), row_maxima.end());
    return {largest / kMaxQuantized, std::sqrt(square) / 5e4};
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

  Operator op_;
  Matrix<T> weight_ = {};
  void (Gram::*method_)(const S*, S*, S);
  int threads_;
  S packed_scale_;  // The scale of the weight's packed copy, or 0 if there is none.
  double error_bound_;
  int64_t pitch_, parts_, per_part_;
  Buffer<S> columns_, partials_;
  Depthwise<S> depthwise_;
  PixelGram<S> pixels_;
  Winograd<S> winograd_;
};

}  // namespace lipkern::LK_ISA
