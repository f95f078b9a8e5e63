// One group of a layer in the l2 kernels, and the vector operations that they share.
#pragma once

#include "../common/kernels.h"
#include "../common/noise.h"
#include "parallel.h"
#include "products.h"

namespace lipkern::LK_ISA {

// Returns the sum of term(i) over vectors, accumulated in double precision every few terms.
template <class S, class F>
LK_INLINE double sum_terms(int64_t count, F term) {
  double total = 0;
  for (int64_t first = 0; first < count; first += 16 * kLanes<S>) {
    Vector<S> sum = {};
    for (int64_t i = first; i < min_int64(first + 16 * kLanes<S>, count); i += kLanes<S>)
      sum += term(i);
    total += add_lanes(sum);
  }
  return total;
}

// Both arrays are padded with zeros to a whole vector.
template <class S>
LK_INLINE double sum_products(const S* a, const S* b, int64_t count) {
  return sum_terms<S>(count, [=](int64_t i) { return load(a + i) * load(b + i); });
}

// The rows of the result are `pitch` apart.
template <class T, class S>
LK_SINGLE_INSTANCE void transpose(const T* from, int64_t rows, int64_t columns, S* to,
                                  int64_t pitch) {
  constexpr int side = kLanes<S>;
  for (int64_t top = 0; top < rows; top += side, from += side * columns, to += side) {
    const int64_t height = min_int64(side, rows - top);
    int64_t c = 0;
    for (; height == side && c + side <= columns; c += side) {
      transpose_block([=](int r) { return load(from + r * columns + c); }, to + c * pitch, pitch);
    }
    for (; c < columns; ++c) {
      for (int64_t r = 0; r < height; ++r) to[c * pitch + r] = load_value(from[r * columns + c]);
    }
  }
}

template <class S>
void transpose(const S* from, int64_t rows, int64_t columns, S* to) {
  if (rows == 1 || columns == 1) return void(std::copy_n(from, rows * columns, to));
  transpose(from, rows, columns, to, rows);
}

// This is `perturb` of the reference, for the vector that starts at element `first` of its tensor.
template <class S>
LK_SINGLE_INSTANCE void perturb(const S* from, int64_t size, int64_t first, double length,
                                uint32_t key, S* to) {
  const S amplitude = S(length * std::sqrt(3. / size));
  for (int64_t i = 0; i < size; ++i) {
    const int32_t bits = int32_t(scramble(uint32_t(first + i), key, key) >> 8);
    to[i] = from[i] + amplitude * (S(bits) * S(0x1p-23) - S(1 - 0x1p-24));
  }
}

template <class T>
struct Group {
  using S = Compute<T>;

  const Operator& op;
  int64_t index;
  double cap;
  int threads;

  int64_t get_width() const { return op.channels * op.taps; }
  int64_t get_offset(int64_t row) const { return (index * op.rows + row) * get_width(); }
  Matrix<T> get_matrix() const {
    return {static_cast<const T*>(op.weight) + get_offset(0), op.rows, get_width()};
  }

  double find_max_abs_weight() const {
    const Matrix<T> matrix = get_matrix();
    double largest = 0;
    for (int64_t i = 0; i < matrix.rows * matrix.width; ++i) {
      largest = max_propagate_nan(largest, std::fabs(load_value(matrix.data[i])));
    }
    return largest;
  }

  // A change to a 16-bit weight is often below its spacing, so it rounds stochastically.
  LK_SINGLE_INSTANCE void subtract(int64_t first, int64_t count, const S* values, S factor,
                                   uint32_t key) const {
    const int64_t offset = get_offset(0) + first;
    T* const weight = static_cast<T*>(op.weight) + offset;
    key ^= 0x55555555u;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t dither = scramble(uint32_t(offset + i), key, key) >> 16;
      weight[i] = to_storage<T>(load_value(weight[i]) - factor * values[i], dither);
    }
  }

  void subtract_from_row(int64_t row, const S* values, S factor, uint32_t key) const {
    subtract(row * get_width(), get_width(), values, factor, key);
  }

  // The factor is applied in two halves, since it may be below the range of S.
  void scale(double factor) const {
    const S first = factor < 1e-30 ? S(1e-30) : S(1), second = S(factor / first);
    parallel_runs(threads, op.rows, [&](int, int64_t first_row, int64_t last_row) {
      T* const weight = static_cast<T*>(op.weight) + get_offset(first_row);
      const int64_t count = (last_row - first_row) * get_width();
      for (int64_t i = 0; i < count; ++i) {
        weight[i] = to_storage<T>(load_value(weight[i]) * first * second);
      }
    });
  }
};

}  // namespace lipkern::LK_ISA
