// Winograd's minimal filtering (Lavin and Gray, 2016). Along one axis, m outputs of a filter of
// k taps are the transform of m + k - 1 products, where the plain sums take m k.
#pragma once

#include "simd.h"

namespace lipkern::LK_ISA {

// outputs = Output ((Filter taps) * (Input pixels)). A filter of one tap is left as it is.
template <int k, int m>
struct ToomCook {
  static constexpr int taps = k, outputs = k == 1 ? 1 : m, points = outputs + k - 1;

  // The last point is infinity. The others lie near 1 and have few bits, which limits rounding.
  static constexpr double get_point(int i) {
    constexpr double five[] = {0, 0.625, -0.625, 1.5, -1.5}, seven[] = {0, 1, -1, 0.5, -0.5, 2, -2};
    return points == 6 ? five[i] : seven[i];
  }

  // Returns point i's weight on coefficient j of a polynomial with `length` of them.
  static constexpr double evaluate_monomial(int i, int j, int length) {
    if (i == points - 1) return j == length - 1;
    double power = 1;
    while (j-- > 0) power *= get_point(i);
    return power;
  }

  struct Input {
    static constexpr int rows = points, columns = points;
    // Returns coefficient j of the polynomial whose roots are the other finite points.
    static constexpr double at(int i, int j) {
      double coefficients[points] = {1};
      for (int other = 0; other < points - 1; ++other) {
        for (int c = points - 1; c >= 0 && other != i; --c) {
          coefficients[c] = (c ? coefficients[c - 1] : 0) - get_point(other) * coefficients[c];
        }
      }
      return coefficients[j];
    }
  };

  struct Filter {
    static constexpr int rows = points, columns = taps;
    static constexpr double at(int i, int j) {
      double value = evaluate_monomial(i, j, taps);
      for (int other = 0; other < points - 1 && i < points - 1; ++other) {
        if (other != i) value /= get_point(i) - get_point(other);
      }
      return value;
    }
  };

  struct Output {
    static constexpr int rows = outputs, columns = points;
    static constexpr double at(int i, int j) { return evaluate_monomial(j, i, outputs); }
  };
};

template <class Matrix>
struct Transposed {
  static constexpr int rows = Matrix::columns, columns = Matrix::rows;
  static constexpr double at(int i, int j) { return Matrix::at(j, i); }
};

template <class Matrix>
struct Entries {
  double at[Matrix::rows][Matrix::columns] = {};

  constexpr Entries() {
    for (int i = 0; i < Matrix::rows; ++i) {
      for (int j = 0; j < Matrix::columns; ++j) at[i][j] = Matrix::at(i, j);
    }
  }
};

// Calls out(i, row i of the matrix times the vectors in(j)). Zeros and ones cost nothing.
template <class Matrix, class S, class In, class Out>
LK_INLINE void transform_line(In in, Out out) {
  constexpr Entries<Matrix> entries;
  Vector<S> line[Matrix::columns];
  LK_UNROLL
  for (int j = 0; j < Matrix::columns; ++j) line[j] = in(j);
  LK_UNROLL
  for (int i = 0; i < Matrix::rows; ++i) {
    Vector<S> sum = -Vector<S>{};
    LK_UNROLL
    for (int j = Matrix::columns - 1; j >= 0; --j) {
      if (entries.at[i][j] != 0) sum += line[j] * S(entries.at[i][j]);
    }
    out(i, sum);
  }
}

// Applies `Vertical` and `Horizontal` to a tile, whose elements are indexed in row-major order.
template <class Vertical, class Horizontal, class S, class In, class Out>
LK_INLINE void transform_tile(In in, Out out) {
  Vector<S> intermediate[Vertical::columns][Horizontal::rows];
#pragma GCC unroll 1
  for (int y = 0; y < Vertical::columns; ++y) {
    transform_line<Horizontal, S>([&](int x) { return in(y * Horizontal::columns + x); },
                                  [&](int x, Vector<S> v) { intermediate[y][x] = v; });
  }
#pragma GCC unroll 1
  for (int x = 0; x < Horizontal::rows; ++x) {
    transform_line<Vertical, S>([&](int y) { return intermediate[y][x]; },
                                [&](int y, Vector<S> v) { out(y * Horizontal::rows + x, v); });
  }
}

}  // namespace lipkern::LK_ISA
