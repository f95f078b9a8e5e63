// Z = (X W^T) W for a block of pixels, straight from the weight as it is stored.
//
// Both products run their vectors along W's rows, so one pair of register tiles serves a thousand
// pixels or one. W goes through in bands of rows, and each band is still in cache for the second
// product.
#pragma once

#include <algorithm>

#include "simd.h"

namespace lipkern::LK_ISA {

// The maximum numbers of pixels in a block and of rows in a band.
constexpr int kMaxPixels = 32;
constexpr int kMaxBand = 48;

template <class T>
struct Matrix {
  const T* data;
  int64_t rows, width, stride = width;

  Matrix get_band(int64_t first_row, int64_t max_rows) const {
    return {data + first_row * stride, min_int64(max_rows, rows - first_row), width, stride};
  }
  Matrix get_strip(int64_t first_column, int64_t max_width) const {
    return {data + first_column, rows, min_int64(max_width, width - first_column), stride};
  }
};

// Rows of X and Z start on cache lines, and an odd number of lines apart so that they do not
// compete for the same sets.
template <class S>
int64_t get_pitch(int64_t width) {
  constexpr int64_t line = 64 / sizeof(S);
  return (ceil_div(width, line) | 1) * line;
}

// This is for short runs, for which a call to memcpy or a compiler's loop costs more than the work.
template <class S, class F>
LK_INLINE void combine(S* to, const S* from, int64_t count, F f) {
  int64_t i = 0;
  for (; i + kLanes<S> <= count; i += kLanes<S>) {
    store(to + i, pin_to_register(f(load(to + i), load(from + i))));
  }
  for (; i < count; ++i) to[i] = pin_to_register(f(to[i], from[i]));
}

template <class S>
LK_INLINE void add(S* to, const S* from, int64_t count) {
  combine(to, from, count, [](auto a, auto b) { return a + b; });
}

template <class S>
LK_INLINE void copy(S* to, const S* from, int64_t count) {
  combine(to, from, count, [](auto, auto b) { return b; });
}

// Computes y[row][pixel] (+)= x[pixel][...] . w[row][...], over `count` elements.
template <int pixels, int rows, class T, class S>
LK_INLINE void dot_tile(const T* w, int64_t stride, const S* x, int64_t pitch, int64_t count, S* y,
                        bool first) {
  Vector<S> sums[pixels][rows] = {};
  for (int64_t k = 0; k < count; k += kLanes<S>) {
    Vector<S> weights[rows];
    LK_UNROLL
    for (int r = 0; r < rows; ++r) weights[r] = load(w + r * stride + k);
    LK_UNROLL
    for (int p = 0; p < pixels; ++p) {
      const Vector<S> values = pin_to_register(load(x + p * pitch + k));
      LK_UNROLL
      for (int r = 0; r < rows; ++r) sums[p][r] += values * weights[r];
    }
  }
  LK_UNROLL
  for (int r = 0; r < rows; ++r) {
    S* const to = y + r * kMaxPixels;
    if constexpr (pixels == 4 && sizeof(S) == 4) {
      const auto four = add_lanes(sums[0][r], sums[1][r], sums[2][r], sums[3][r]);
      store_raw(to, first ? four : four + load_raw<std::decay_t<decltype(four)>>(to));
    } else {
      LK_UNROLL
      for (int p = 0; p < pixels; ++p) to[p] = add_lanes(sums[p][r]) + (first ? 0 : to[p]);
    }
  }
}

// Computes z[pixel][...] (+)= sum over rows of y[row][pixel] * w[row][...], for `vectors` vectors.
template <int pixels, int vectors, class T, class S>
LK_INLINE void accumulate_tile(const T* w, int64_t stride, int rows, const S* y, S* z,
                               int64_t pitch, bool first) {
  Vector<S> sums[pixels][vectors];
  LK_UNROLL
  for (int p = 0; p < pixels; ++p) {
    LK_UNROLL
    for (int v = 0; v < vectors; ++v) {
      sums[p][v] = first ? Vector<S>{} : load(z + p * pitch + v * kLanes<S>);
    }
  }
  for (int r = 0; r < rows; ++r) {
    Vector<S> weights[vectors];
    LK_UNROLL
    for (int v = 0; v < vectors; ++v) weights[v] = load(w + r * stride + v * kLanes<S>);
    LK_UNROLL
    for (int p = 0; p < pixels; ++p) {
      LK_UNROLL
      for (int v = 0; v < vectors; ++v) sums[p][v] += y[r * kMaxPixels + p] * weights[v];
    }
  }
  LK_UNROLL
  for (int p = 0; p < pixels; ++p) {
    LK_UNROLL
    for (int v = 0; v < vectors; ++v) store(z + p * pitch + v * kLanes<S>, sums[p][v]);
  }
}

// Twelve sums and their operands fill AVX2's sixteen registers, and more gain nothing with AVX-512.
// One pixel needs fewer sums, being bound by loads.
template <int pixels>
constexpr int kTileSide = pixels == 1 ? 6 : 3;

// Calls f<side>(first) for the tiles that cover [0, count), the largest first.
template <int pixels, class F>
LK_INLINE void for_each_tile(int64_t count, F f) {
  constexpr int side = kTileSide<pixels>;
  int64_t first = 0;
  for (; first + side <= count; first += side) f.template operator()<side>(first);
  for (; first + 2 <= count; first += 2) f.template operator()<2>(first);
  if (first < count) f.template operator()<1>(first);
}

template <int pixels, class T, class S>
LK_SINGLE_INSTANCE void dot_band(const T* w, int64_t stride, int rows, const S* x, int64_t pitch,
                                 int64_t count, S* y, bool first) {
  for_each_tile<pixels>(rows, [&]<int side>(int64_t r) __attribute__((always_inline)) {
    dot_tile<pixels, side>(w + r * stride, stride, x, pitch, count, y + r * kMaxPixels, first);
  });
}

template <int pixels, class T, class S>
LK_SINGLE_INSTANCE void accumulate_band(const T* w, int64_t stride, int rows, const S* y, S* z,
                                        int64_t pitch, int64_t count, bool first) {
  for_each_tile<pixels>(count / kLanes<S>, [&]<int side>(int64_t v) __attribute__((always_inline)) {
    const int64_t k = v * kLanes<S>;
    accumulate_tile<pixels, side>(w + k, stride, rows, y, z + k, pitch, first);
  });
}

// Calls f(tile size, first pixel, first element, elements) for slabs of whole vectors.
template <class F>
LK_INLINE void for_each_slab(int pixels, int64_t vectorized_width, int64_t slab, F f) {
  for (int64_t k = 0; k < vectorized_width; k += slab) {
    const int64_t count = min_int64(slab, vectorized_width - k);
    int p = 0;
    for (; p + 4 <= pixels; p += 4) f(std::integral_constant<int, 4>{}, p, k, count);
    for (; p < pixels; ++p) f(std::integral_constant<int, 1>{}, p, k, count);
  }
}

// Computes Y = X W^T for a band of W.
template <class T, class S>
LK_SINGLE_INSTANCE void dot_rows(const Matrix<T>& w, const S* x, int64_t pitch, int pixels, S* y) {
  const int64_t vectorized_width = w.width - w.width % kLanes<S>;
  if (vectorized_width == 0) std::fill_n(y, w.rows * kMaxPixels, S{0});
  // Four pixels of a slab fit the L1 cache.
  const int64_t slab = pixels == 1 ? vectorized_width : 1152;
  for_each_slab(pixels, vectorized_width, slab, [&](auto tile, int p, int64_t k, int64_t count) {
    dot_band<tile()>(w.data + k, w.stride, int(w.rows), x + p * pitch + k, pitch, count, y + p,
                     k == 0);
  });
  for (int64_t k = vectorized_width; k < w.width; ++k) {
    for (int64_t r = 0; r < w.rows; ++r) {
      const S weight = load_value(w.data[r * w.stride + k]);
      for (int p = 0; p < pixels; ++p) y[r * kMaxPixels + p] += x[p * pitch + k] * weight;
    }
  }
}

// Computes Z = Y W for a band of W if `first`, and otherwise Z += Y W.
template <class T, class S>
LK_SINGLE_INSTANCE void accumulate_rows(const Matrix<T>& w, const S* y, S* z, int64_t pitch,
                                        int pixels, bool first) {
  const int64_t vectorized_width = w.width - w.width % kLanes<S>;
  const int64_t slab = pixels <= 4 ? vectorized_width : 144;
  for_each_slab(pixels, vectorized_width, slab, [&](auto tile, int p, int64_t k, int64_t count) {
    accumulate_band<tile()>(w.data + k, w.stride, int(w.rows), y + p, z + p * pitch + k, pitch,
                            count, first);
  });
  for (int64_t k = vectorized_width; k < w.width; ++k) {
    for (int p = 0; p < pixels; ++p) {
      S sum = first ? 0 : z[p * pitch + k];
      for (int64_t r = 0; r < w.rows; ++r) {
        sum += y[r * kMaxPixels + p] * load_value(w.data[r * w.stride + k]);
      }
      z[p * pitch + k] = sum;
    }
  }
}

// Computes Z (+)= C W. C has `count` rows of kMaxPixels elements, and Z has the width of W.
template <class S>
LK_SINGLE_INSTANCE void combine_rows(const S* coefficients, int count, const Matrix<S>& w, S* z,
                                     bool first = true) {
  S transposed[kMaxPixels * kMaxPixels];
  for (int p = 0; p < count; ++p) {
    for (int64_t r = 0; r < w.rows; ++r) {
      transposed[r * kMaxPixels + p] = coefficients[p * kMaxPixels + r];
    }
  }
  accumulate_rows(w, transposed, z, w.width, count, first);
}

// Multiplies `rows` rows of Y, which may overflow if both factors are applied at once.
template <class S>
LK_SINGLE_INSTANCE void multiply_images(S* y, int64_t rows, int pixels, S factor,
                                        S second_factor = 1) {
  for (int64_t r = 0; r < rows; ++r, y += kMaxPixels) {
    for (int p = 0; p < pixels; ++p) y[p] = y[p] * factor * second_factor;
  }
}

// Computes Z = (X W^T) W * unscale^2, for at most kMaxPixels pixels and at least one row.
template <class T, class S = Compute<T>>
LK_SINGLE_INSTANCE void apply_gram_block(const Matrix<T>& matrix, const S* x, S* z, int64_t pitch,
                                         int pixels, S unscale) {
  // Few pixels leave the weights' bandwidth as the limit, so the band must stay in the L2 cache.
  // Many pixels need a band of more rows, to load and store Z less often.
  const int band = pixels > 4 || matrix.width <= 512 ? kMaxBand : pixels > 1 ? 12 : 6;
  S y[kMaxPixels * kMaxBand];

  for (int64_t first_row = 0; first_row < matrix.rows; first_row += band) {
    const Matrix<T> rows = matrix.get_band(first_row, band);
    dot_rows(rows, x, pitch, pixels, y);
    if (unscale != 1) multiply_images(y, rows.rows, pixels, unscale, unscale);
    accumulate_rows(rows, y, z, pitch, pixels, first_row == 0);
  }
}

}  // namespace lipkern::LK_ISA
