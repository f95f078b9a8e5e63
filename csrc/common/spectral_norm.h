// torch's spectral normalisation: W / sigma, where sigma = u^T W v after some power iterations.
#pragma once

#include "storage.h"

namespace lipkern {

// The most CUDA blocks that share one sum. Every block of the next launch adds their partial sums.
constexpr int kMaxPartialSums = 512;

// One pass over a dense weight of [outer][rows][inner], as the matrix with columns [outer][inner].
struct Normalization {
  const void* weight;
  const void* grad;  // The gradient of the normalised weight. It is null in the forward pass.
  void* result;      // The normalised weight, or the weight's gradient, in the weight's layout.
  void *u, *v;       // The module's buffers, in the weight's dtype. Each iteration updates them.
  void* saved;       // See Saved.
  Dtype dtype;
  int32_t outer, rows, inner;
  int32_t taps;  // 1, unless a row is stored as [taps][channels] while v is [channels][taps].
  int32_t iterations;
  double eps;

  LK_INLINE int32_t width() const { return outer * inner; }
  LK_INLINE int32_t size() const { return rows * width(); }
  LK_INLINE int64_t count_saved() const {
    return int64_t{rows} + width() + 1 + 2 * kMaxPartialSums;
  }
  // Returns the index in v of the stored column `column`.
  LK_INLINE int32_t locate_column(int32_t column) const {
    if (taps == 1) return column;
    const int32_t channels = inner / taps;
    return column % channels * taps + column / channels;
  }
};

// What the forward pass leaves for the backward pass, in the compute type.
template <class S>
struct Saved {
  S *u, *v, *sigma;
  // Scratch memory for the CUDA kernels, which spares the host an allocation in each pass.
  S *row_partials, *column_partials;

  explicit LK_INLINE Saved(const Normalization& layer)
      : u(static_cast<S*>(layer.saved)),
        v(u + layer.rows),
        sigma(v + layer.width()),
        row_partials(sigma + 1),
        column_partials(row_partials + kMaxPartialSums) {}
};

// One iteration's result, from the squared norms of y = W v and z = W^T y.
struct PowerStep {
  double u_factor, v_factor;  // The new u and v are these multiples of y and z.
  double sigma;

  LK_INLINE PowerStep(double y_square, double z_square, double eps) {
    u_factor = 1 / max_propagate_nan(std::sqrt(y_square), eps);
    const double norm = std::sqrt(z_square) * u_factor;
    v_factor = u_factor / max_propagate_nan(norm, eps);
    sigma = z_square * u_factor * v_factor;
  }
};

}  // namespace lipkern
