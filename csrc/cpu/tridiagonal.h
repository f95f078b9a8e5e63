// The top eigenpair of Lanczos's tridiagonal matrix, in time linear in its size.
#pragma once

#include <algorithm>
#include <cmath>

#include "../common/kernels.h"
#include "simd.h"

namespace lipkern::LK_ISA {

struct Ritz {
  double value, residual;
  double coefficients[kMaxIterations + 1];  // The basis vectors' weights in the next stored vector.
};

class Tridiagonal {
 public:
  // beta[i] couples rows i and i + 1, so the last one lies outside the matrix.
  double alpha[kMaxIterations], beta[kMaxIterations];
  int size = 0;

  // This is `compute_growth` of the reference.
  double compute_growth(double point) const {
    double previous = 0, current = 1, total = 1;
    for (int i = 0; i < size && total < 1e100; ++i) {
      if (beta[i] == 0) return HUGE_VAL;
      const double next = ((point - alpha[i]) * current - (i ? beta[i - 1] : 0) * previous);
      previous = current;
      current = next * (1 / beta[i]);
      total += current * current;
    }
    return total;
  }

  LK_SINGLE_INSTANCE Ritz compute_ritz_pair(int squarings) const {
    Ritz ritz = {};
    double top[kMaxIterations + 1] = {}, quotient = 0;
    if (!compute_top_eigenvector(std::ldexp(2., -squarings), top)) return ritz;
    double* const image = ritz.coefficients;
    for (int i = 0; i < size; ++i) {
      image[i] += alpha[i] * top[i] + beta[i] * top[i + 1];
      image[i + 1] = beta[i] * top[i];
      quotient += image[i] * top[i];
    }
    for (int i = 0; i <= size; ++i) {
      ritz.value += image[i] * image[i];
      ritz.residual += (image[i] - quotient * top[i]) * (image[i] - quotient * top[i]);
    }
    if (ritz.value == 0) return {};
    ritz.value = std::sqrt(ritz.value);
    ritz.residual = std::sqrt(ritz.residual) / ritz.value;
    for (int i = 0; i <= size; ++i) image[i] *= 1 / ritz.value;
    return ritz;
  }

 private:
  // Laguerre's iteration descends from Gershgorin's bound until the shift is about `offset` above
  // the top eigenvalue, relative to it. Inverse iteration from e_1 then treats closer eigenvalues
  // as one, as the reference's squaring does: Lanczos repeats an eigenvalue that has converged.
  bool compute_top_eigenvector(double offset, double* top) const {
    double shift = 0, inverses[kMaxIterations];
    for (int i = 0; i < size; ++i) {
      shift = std::max(shift, std::fabs(alpha[i]) + (i ? beta[i - 1] : 0) + beta[i]);
    }
    if (shift == 0) return false;
    shift *= 1 + offset;
    for (int round = 0; round < 64; ++round) {
      const double step = compute_laguerre_step(shift, inverses);
      if (!(step > 1.5 * offset * shift)) break;
      shift -= step - offset * shift;
    }
    top[0] = 1;
    for (int round = 0; round < 4; ++round) {
      for (int i = size - 2; i >= 0; --i) top[i] += beta[i] * inverses[i + 1] * top[i + 1];
      double square = 0;
      for (int i = 0; i < size; ++i) {
        top[i] = top[i] * inverses[i] + (i ? beta[i - 1] * inverses[i] * top[i - 1] : 0);
        square += top[i] * top[i];
      }
      const double normalizer = 1 / std::sqrt(square);
      for (int i = 0; i < size; ++i) top[i] *= normalizer;
    }
    return true;
  }

  // Also factors shift - T from the last row upward, into the inverses of its pivots.
  // The logarithm of the determinant has the derivatives `slope` and `-curvature`.
  double compute_laguerre_step(double shift, double* inverses) const {
    double slope = 0, curvature = 0, first = 0, second = 0;  // A pivot's derivatives, over it.
    for (int i = size - 1; i >= 0; --i) {
      const double coupling = i + 1 < size ? beta[i] * beta[i] * inverses[i + 1] : 0;
      inverses[i] = 1 / std::max(shift - alpha[i] - coupling, 1e-16 * shift);
      second = coupling * (second - 2 * first * first) * inverses[i];
      first = (1 + coupling * first) * inverses[i];
      slope += first;
      curvature += first * first - second;
    }
    const double spread = std::max((size - 1) * (size * curvature - slope * slope), 0.);
    return size / (slope + std::sqrt(spread));
  }
};

}  // namespace lipkern::LK_ISA
