// `clip_convolution` of lipkern/_backends/reference/clipping.py.
//
// Threads share the rows, whose sums are added in order, so the result does not depend on them.
#pragma once

#include "buffer.h"
#include "group.h"
#include "patches.h"

namespace lipkern::LK_ISA {

template <class T>
class ConvolutionClipper {
  using S = Compute<T>;

 public:
  // `vector` is [input pixel][channel], padded with zeros to a whole number of lanes.
  void clip(const Group<T>& group, const S* vector, double norm, uint32_t key,
            const LanczosConfig& config) {
    const Operator& op = group.op;
    pitch_ = get_pitch<S>(group.get_width());
    S* const gradient = gradient_.reserve(op.rows * pitch_);
    const int64_t bands = ceil_div(op.rows, kMaxPixels), block = kMaxPixels * pitch_;
    S* const columns = columns_.reserve(block * group.threads);
    sums_.assign(bands, {});
    parallel_runs(group.threads, bands, [&](int thread, int64_t first, int64_t last) {
      if (first < last)
        fold_bands(group, vector, S(1 / norm), first, last, columns + block * thread);
    });

    Sums total = {};
    for (const Sums& sums : sums_) total.image += sums.image, total.gradient += sums.gradient;
    const double vector_square = sum_products(vector, vector, op.channels * op.inputs);
    const double gain = std::sqrt(total.image / vector_square) * norm, excess = gain - group.cap;
    if (!(excess > 0 && total.gradient > 0)) return;
    const double overshoot =
        std::min(config.limits.overshoot_share * excess, config.max_overshoot * group.cap);
    const double distance = std::min(excess + overshoot, gain * config.limits.max_step);
    const S factor = S(distance * std::sqrt(total.image * vector_square) / total.gradient);
    if (!std::isfinite(factor)) return;
    parallel_runs(group.threads, op.rows, [&](int, int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) {
        group.subtract_from_row(row, gradient + row * pitch_, factor, key);
      }
    });
  }

 private:
  // The sums of the squares of one band's elements.
  struct Sums {
    double image, gradient;
  };

  // For these bands of rows, sums the image times the pixel's patch over the output pixels.
  void fold_bands(const Group<T>& group, const S* vector, S unscale, int64_t first_band,
                  int64_t last_band, S* columns) {
    const Operator& op = group.op;
    const Patches<S> patches(op, has_taps_last(op), pitch_);
    std::fill_n(columns, min_int64(kMaxPixels, op.outputs) * pitch_, S{0});
    for (int64_t output = 0; output < op.outputs; output += kMaxPixels) {
      const int pixels = int(min_int64(kMaxPixels, op.outputs - output));
      patches.gather(vector, output, pixels, columns);
      for (int64_t band = first_band; band < last_band; ++band) {
        const Matrix<T> rows = group.get_matrix().get_band(band * kMaxPixels, kMaxPixels);
        S image[kMaxPixels * kMaxPixels];
        S* const gradient = gradient_.data() + band * kMaxPixels * pitch_;
        std::fill_n(image, rows.rows * kMaxPixels, S{0});
        dot_rows(rows, columns, pitch_, pixels, image);
        multiply_images(image, rows.rows, pixels, unscale);
        sums_[band].image += sum_products(image, image, rows.rows * kMaxPixels);
        combine_rows<S>(image, int(rows.rows), {columns, pixels, pitch_}, gradient, output == 0);
        if (output + pixels == op.outputs) {
          sums_[band].gradient = sum_products(gradient, gradient, rows.rows * pitch_);
        }
      }
    }
  }

  int64_t pitch_;
  Buffer<S> gradient_, columns_;
  std::vector<Sums> sums_;
};

}  // namespace lipkern::LK_ISA
