// Functions of a block's Gram matrix, from matrix products alone.
#pragma once

#include "../common/kernels.h"
#include "products.h"

namespace lipkern::LK_ISA {

// A matrix of `size` rows and columns, padded with zeros.
template <class S>
struct Square {
  static constexpr int kPitch = kMaxPixels;
  static_assert(kMaxBlockRows <= kPitch);

  alignas(64) S data[kPitch * kPitch];
  int size;

  LK_SINGLE_INSTANCE explicit Square(int size, S diagonal = 0) : size(size) {
    std::fill_n(data, size * kPitch, S{0});
    add_to_diagonal(diagonal);
  }

  S& at(int row, int column) { return data[row * kPitch + column]; }
  Matrix<S> as_matrix() const { return {data, size, kPitch}; }

  void add_to_diagonal(S value) {
    for (int i = 0; i < size; ++i) at(i, i) += value;
  }

  // Sets this to factor * this + shift * I.
  LK_SINGLE_INSTANCE Square& transform(double factor, double shift) {
    for (int i = 0; i < size * kPitch; ++i) data[i] *= S(factor);
    add_to_diagonal(S(shift));
    return *this;
  }

  LK_SINGLE_INSTANCE Square operator*(const Square& other) const {
    Square product(size);
    combine_rows(data, size, other.as_matrix(), product.data);
    return product;
  }

  // Returns the largest absolute row sum, which bounds the eigenvalues.
  double compute_bound() const {
    double bound = 0;
    for (int row = 0; row < size; ++row) {
      S sum = 0;
      for (int column = 0; column < size; ++column) sum += std::fabs(data[row * kPitch + column]);
      bound = std::max<double>(bound, sum);
    }
    return bound;
  }
};

// Returns the inverse of the Cholesky factor, by Gaussian elimination.
template <class S>
LK_SINGLE_INSTANCE Square<S> invert_cholesky_factor(const Square<S>& matrix, double ridge) {
  Square<S> gram = matrix;
  constexpr int pitch = Square<S>::kPitch;
  Square<S> inverse(gram.size, 1);
  S floors[pitch];
  for (int i = 0; i < gram.size; ++i) {
    floors[i] = gram.at(i, i) > 0 ? gram.at(i, i) * S(ridge) : 1;
    gram.at(i, i) += floors[i];
  }
  for (int i = 0; i < gram.size; ++i) {
    const S normalizer = 1 / std::sqrt(std::max(gram.at(i, i), floors[i]));
    for (int c = 0; c < pitch; ++c) gram.at(i, c) *= normalizer, inverse.at(i, c) *= normalizer;
    for (int row = i + 1; row < gram.size; ++row) {
      const S factor = gram.at(i, row);
      for (int c = 0; c < pitch; c += kLanes<S>) {
        store(&gram.at(row, c), load(&gram.at(row, c)) - factor * load(&gram.at(i, c)));
        store(&inverse.at(row, c), load(&inverse.at(row, c)) - factor * load(&inverse.at(i, c)));
      }
    }
  }
  return inverse;
}

// Calls step(a, b) for the cubics a x + b x^3 that bring [lower, 1] to 1 the fastest.
template <class F>
void iterate_newton_schulz(double lower, double error, F step) {
  while (lower > 0 && lower < 1 - error) {
    const double scale = std::sqrt(3 / (1 + lower + lower * lower));
    const double linear = 1.5 * scale, cubic = -0.5 * scale * scale * scale;
    step(linear, cubic);
    lower *= linear + cubic * lower * lower;
  }
}

template <class S>
struct Shrinkage {
  Square<S> matrix;
  double rank;  // The number of singular values that it lowers.
};

// Returns I - max(G, I)^(-1/2) for G = gram / cap^2, where max(G, I) = I + (E + sign(E) E) / 2 for
// E = G - I. `gram` and `cap` are relative to the matrix's norm.
template <class S>
Shrinkage<S> compute_shrinkage(const Square<S>& gram, double cap, const LanczosLimits& limits) {
  const double level = std::max(cap, 1 / limits.max_shrinkage);
  Square<S> excess = gram;
  excess.transform(1 / (level * level), -1);
  const double bound = 1.01 * std::max(excess.compute_bound(), 0.01);
  Square<S> sign = excess;
  sign.transform(1 / bound, 0);
  iterate_newton_schulz(limits.sign_resolution, limits.sign_error,
                        [&](double a, double b) { sign = sign * (sign * sign).transform(b, a); });
  Square<S> root = sign.transform(0.5, 0.5) * excess, inverse_root(gram.size, 1);
  double rank = 0;
  for (int i = 0; i < gram.size; ++i) rank += sign.at(i, i);
  root.transform(1 / (1 + bound), 1 / (1 + bound));
  const double lower = 1 / std::sqrt(1 + bound);
  iterate_newton_schulz(lower, limits.sign_error, [&](double a, double b) {
    const Square<S> factor = (inverse_root * root).transform(b, a);
    root = root * factor;
    inverse_root = factor * inverse_root;
  });
  return {inverse_root.transform(-lower, 1), rank};
}

}  // namespace lipkern::LK_ISA
