// Winograd's minimal filtering (Lavin and Gray, 2016). Along one axis, m outputs of a filter of
// k taps are the transform of m + k - 1 products, where the plain sums take m k.
#pragma once

#include <algorithm>

#include "simd.h"

namespace lipkern::LK_ISA {

// outputs = Output ((Filter taps) * (Input pixels)). A filter of one tap is left as it is.
template <int k, int m>
struct ToomCook {
  static constexpr int taps = k, stride = 1, outputs = m, points = outputs + k - 1;

  // Returns the row of Filter that multiplies a point.
  static constexpr int get_filter_row(int point) { return point; }

  // The last point is infinity. The others lie near 1 and have few bits, which limits rounding.
  static constexpr double get_point(int i) {
    constexpr double five[] = {0, 0.625, -0.625, 1.5, -1.5}, seven[] = {0, 1, -1, 0.5, -0.5, 2, -2};
    constexpr double four[] = {0.5, -0.5, 1.5, -1.5};
    return points == 5 ? four[i] : points == 6 ? five[i] : seven[i];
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

// Three taps at stride 2, in 2 m + 1 products where the plain sums take 3 m. The outer taps are a
// filter of two taps on the even pixels, and the middle tap multiplies the odd ones as they are.
template <int m>
struct Polyphase {
  using Even = ToomCook<2, m>;
  static constexpr int taps = 3, stride = 2, outputs = m, points = 2 * m + 1;

  static constexpr int get_filter_row(int point) { return point <= m ? point : m + 1; }

  struct Input {
    static constexpr int rows = points, columns = points;
    static constexpr double at(int i, int j) {
      return i > m ? j == 2 * (i - m) - 1 : j % 2 ? 0 : Even::Input::at(i, j / 2);
    }
  };

  struct Filter {
    static constexpr int rows = m + 2, columns = taps;
    static constexpr double at(int i, int j) {
      return i > m ? j == 1 : j == 1 ? 0 : Even::Filter::at(i, j / 2);
    }
  };

  struct Output {
    static constexpr int rows = outputs, columns = points;
    static constexpr double at(int i, int j) {
      return j > m ? i == j - m - 1 : Even::Output::at(i, j);
    }
  };
};

// Three taps on two pixels between zeros, which is a Toeplitz matrix of 2 x 2, in three products.
struct Toeplitz {
  static constexpr int taps = 3, stride = 1, outputs = 2, points = 3;

  static constexpr int get_filter_row(int point) { return point; }

  struct Input {
    static constexpr int rows = points, columns = 4;
    static constexpr double at(int i, int j) { return (j == 1 && i < 2) || (j == 2 && i > 0); }
  };

  struct Filter {
    static constexpr int rows = points, columns = taps;
    static constexpr double at(int i, int j) { return i == j ? 1 : j == 1 ? -1 : 0; }
  };

  struct Output {
    static constexpr int rows = outputs, columns = points;
    static constexpr double at(int i, int j) { return j != 2 * i; }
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

// Returns the sum of the magnitudes in row i of T's Filter, which bounds that row's growth.
template <class T>
constexpr double compute_filter_norm(int i) {
  double norm = 0;
  for (int j = 0; j < T::taps; ++j) norm += std::max(T::Filter::at(i, j), -T::Filter::at(i, j));
  return norm;
}

template <class Matrix>
constexpr double multiply_rows(const Entries<Matrix>& entries, int i, int j) {
  double product = 0;
  for (int c = 0; c < Matrix::columns; ++c) product += entries.at[i][c] * entries.at[j][c];
  return product;
}

// For unit vectors of inputs and outputs, bounds the squared length of their product's gradient
// with respect to the transformed filter, whose elements are in units of their filter norms.
// Cauchy-Schwarz removes the outputs, and Gershgorin's theorem the inputs.
template <class T>
constexpr double compute_squared_sensitivity() {
  const Entries<typename T::Input> input;
  const Entries<Transposed<typename T::Output>> output;
  double output_squares[T::Filter::rows] = {}, bound = 0;
  for (int i = 0; i < T::points; ++i) {
    output_squares[T::get_filter_row(i)] += multiply_rows(output, i, i);
  }
  for (int i = 0; i < T::points; ++i) {
    double sum = 0;
    for (int j = 0; j < T::points; ++j) {
      const int row = T::get_filter_row(j);
      const double product = multiply_rows(input, i, j), norm = compute_filter_norm<T>(row);
      sum += std::max(product, -product) * norm * norm * output_squares[row];
    }
    bound = std::max(bound, sum);
  }
  return bound;
}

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
