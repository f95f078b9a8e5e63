// The product of two matrices that fit the cache, without packing.
#pragma once

#include "simd.h"

namespace lipkern::LK_ISA {

// A left factor with any strides, whose elements are broadcast.
template <class S>
struct StridedMatrix {
  const S* data;
  int64_t rows, columns, row_stride, column_stride;

  StridedMatrix transpose() const { return {data, columns, rows, column_stride, row_stride}; }
};

template <int rows, int vectors, class S>
LK_INLINE void multiply_tile(const StridedMatrix<S>& a, int64_t first_row, const S* b,
                             int64_t b_pitch, S* c, int64_t c_pitch) {
  Vector<S> sums[rows][vectors] = {};
  const S* column = a.data + first_row * a.row_stride;
  for (int64_t k = 0; k < a.columns; ++k, column += a.column_stride, b += b_pitch) {
    Vector<S> values[vectors];
    LK_UNROLL
    for (int v = 0; v < vectors; ++v) values[v] = load(b + v * kLanes<S>);
    LK_UNROLL
    for (int r = 0; r < rows; ++r) {
      LK_UNROLL
      for (int v = 0; v < vectors; ++v) sums[r][v] += column[r * a.row_stride] * values[v];
    }
  }
  LK_UNROLL
  for (int r = 0; r < rows; ++r) {
    LK_UNROLL
    for (int v = 0; v < vectors; ++v)
      store(c + (first_row + r) * c_pitch + v * kLanes<S>, sums[r][v]);
  }
}

// Twelve sums and their operands fill AVX2's sixteen registers.
template <int vectors, class S>
LK_INLINE void multiply_panel(const StridedMatrix<S> a, const S* b, int64_t b_pitch, S* c,
                              int64_t c_pitch) {
  int64_t row = 0;
  for (; row + 6 <= a.rows; row += 6) multiply_tile<6, vectors>(a, row, b, b_pitch, c, c_pitch);
  for (; row + 2 <= a.rows; row += 2) multiply_tile<2, vectors>(a, row, b, b_pitch, c, c_pitch);
  if (row < a.rows) multiply_tile<1, vectors>(a, row, b, b_pitch, c, c_pitch);
}

// Computes C = A B. The rows of B and C have `width` elements, a whole number of vectors.
template <class S>
LK_SINGLE_INSTANCE void multiply_matrices(const StridedMatrix<S>& a, const S* b, int64_t b_pitch,
                                          S* c, int64_t c_pitch, int64_t width) {
  int64_t j = 0;
  for (; j + 2 * kLanes<S> <= width; j += 2 * kLanes<S>) {
    multiply_panel<2>(a, b + j, b_pitch, c + j, c_pitch);
  }
  if (j < width) multiply_panel<1>(a, b + j, b_pitch, c + j, c_pitch);
}

}  // namespace lipkern::LK_ISA
