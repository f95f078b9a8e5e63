// The nearest point of a line within its cap is sign(w) max(|w| - threshold, 0), at the threshold
// where the absolute sum equals the cap. That sum is convex and piecewise linear in the threshold,
// so Newton's method from 0 rises to it without overshooting and without a sort (Michelot, 1986).
// From inside an l1 sphere, the nearest point has a negative threshold, which needs no search.
//
// `S` is the type of the elements' arithmetic. `V` is double, or a vector of one double per line.
#pragma once

#include "sums.h"

namespace lipkern {

// A threshold as the sum of two S. One would be too coarse for a line that is far above its cap.
template <class S>
struct Threshold {
  S high, low;

  static LK_INLINE Threshold split(double threshold) {
    return {S(threshold), S(threshold - double(S(threshold)))};
  }
};

// Returns max(size - threshold, 0), or NaN if `size` is.
template <class V, class S>
LK_INLINE V subtract_threshold(V size, const Threshold<S>& threshold) {
  return maximum(V{}, (size - threshold.high) - threshold.low);
}

// Returns Newton's step, or 0 once the search has converged or if `sum` is not finite. `sum` and
// `count` are those of the line's non-zero elements after subtracting `threshold`.
template <class S, class V>
LK_INLINE V compute_threshold_step(V sum, V count, V threshold, double cap) {
  constexpr bool is_float = sizeof(S) == 4;
  // The final factor removes an excess below this, which moves no element by more than 4e-6.
  constexpr double tolerance = is_float ? 0x1p-18 : 0x1p-42;
  // The bias outweighs the rounding error of `sum`, which could otherwise cause an overshoot.
  constexpr double bias = is_float ? 0x1p-22 : 0x1p-48;
  // A cap below a Threshold's resolution is left to the final factor, so the largest elements stay.
  constexpr double resolution = is_float ? 0x1p-46 : 0x1p-52;
  const V target = maximum(V{} + cap, (sum + count * threshold) * (64 * resolution));
  V step = (sum * (1 - bias) - target) / count;
  if constexpr (is_float) {
    // Rounds the new threshold down to one float, which is cheaper to subtract, if the excess that
    // this leaves is within the tolerance.
    const V next = threshold + step;
    const V rounded = convert<double>(convert<float>(next * (1 - 0x1p-23)));
    step = (((next - rounded) * count < target * (tolerance * 0.75)) & (rounded <= next))
               ? rounded - threshold
               : step;
  }
  return ((sum > target * (1 + tolerance)) & (step > threshold * resolution)) ? step : V{};
}

// Returns the negative threshold that raises the absolute sum of `term_count` terms to the cap.
template <class S, class V>
LK_INLINE V compute_raising_threshold(V sum, double term_count, double cap) {
  return (sum - cap * (1 - kMargin<S>)) / term_count;
}

// Returns the value whose sign an element keeps. A zero that a negative threshold raises becomes
// positive. The sum with -0 changes no other element.
template <class V>
LK_INLINE V get_sign_source(V value, const Threshold<V>& threshold) {
  return value + (threshold.high < 0 ? V{} : -V{});
}

// Returns the factor that makes the constraint hold exactly for a line whose threshold was
// subtracted. `floor` is from get_norm_floor.
template <class S, class V>
LK_INLINE V compute_line_factor(V norm, V threshold, double cap, double floor) {
  const V target = V{} + cap * (1 - kMargin<S>);
  const auto is_lowered = ((norm > cap) | (threshold > 0)) & (norm < HUGE_VAL) & (norm > target);
  const auto is_raised = needs_raising(norm, floor) & (threshold == 0);
  return (is_lowered | is_raised) ? target / norm : V{} + 1;
}

}  // namespace lipkern
