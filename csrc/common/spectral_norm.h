// torch's spectral normalisation: W / sigma, where sigma = u^T W v after some power iterations.
#pragma once

#include "storage.h"

namespace lipkern {

// A dense weight of [outer][rows][inner], as the matrix whose columns are [outer][inner].
struct NormalizedLayer {
  const void* weight;
  const void* grad;   // Of the normalised weight, in the backward pass.
  void* result;       // The normalised weight, or the weight's gradient. Laid out as the weight.
  const void *u, *v;  // In the weight's dtype. Only read, so that the caller can discard a result.
  void* saved;        // See Saved.
  int32_t outer, rows, inner;
  int32_t taps;  // 1, unless a row is stored as [taps][channels] while v is [channels][taps].
  int32_t iterations;
  double eps;

  LK_INLINE int32_t width() const { return outer * inner; }
  LK_INLINE int32_t size() const { return rows * width(); }
  // The index in v of the stored column `column`.
  LK_INLINE int32_t locate_column(int32_t column) const {
    if (taps == 1) return column;
    const int32_t channels = inner / taps;
    return column % channels * taps + column / channels;
  }
};

// What the forward pass leaves for the buffers and for the backward pass.
template <class S>
struct Saved {
  S *u, *v;
  S* columns;  // v in the order of the stored columns.
  S* sigma;

  explicit LK_INLINE Saved(const NormalizedLayer& layer)
      : u(static_cast<S*>(layer.saved)),
        v(u + layer.rows),
        columns(v + layer.width()),
        sigma(columns + layer.width()) {}
};

LK_INLINE int64_t count_saved(const NormalizedLayer& layer) {
  return layer.rows + 2 * int64_t{layer.width()} + 1;
}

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
