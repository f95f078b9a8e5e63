// Keeps a sampler's chain within its caps, without changing the density inside them.
//
// A line of weights moves straight from its value before the update, and is reflected at the
// boundary of its ball as often as it reaches it. The momentum is reflected with it. This map
// preserves volume and is reversible, so it leaves a uniform density unchanged at any step size.
// A projection would instead collect samples on the boundary.
#pragma once

#include "sums.h"

namespace lipkern {

// The arrays have the layout and the dtype of `layer.weight`, which is float32 or float64. The
// layer's tap patterns must be disjoint.
struct ReflectedLayer {
  Layer layer;
  void* start;                 // The weight before the update. The kernel may overwrite it.
  void* momentum;              // Optional.
  const void* preconditioner;  // Optional. The noise's variance is proportional to it.
  Scalar noise_variance;       // The variance of an element's step at a preconditioner of 1.
};

// The addresses of one line's elements, which are `entry_count` runs of `row_count` elements.
struct LineLayout {
  int64_t first_offset, row_count, row_stride = 1, tap_stride = 0;
  int32_t entry_count = 1;
  const TapCount* pattern = nullptr;
  double cap;

  static LK_INLINE int64_t count_lines(const Layer& layer) {
    if (layer.size() == 0) return 0;
    return layer.groups *
           (layer.sum == Sum::columns ? layer.channels * layer.patterns : layer.rows);
  }

  LK_INLINE LineLayout(const Layer& layer, int64_t line, double layer_cap)
      : first_offset(line * layer.width()), row_count(layer.width()), cap(layer_cap) {
    if (layer.sum == Sum::diagonal) {
      cap /= compute_diagonal_gain(layer, 1.0, read(layer.variances, layer.variance_dtype, line));
    } else if (layer.sum == Sum::columns) {
      const int64_t column = line / layer.patterns, channel = column % layer.channels;
      row_count = layer.rows;
      row_stride = layer.width();
      tap_stride = layer.channels_last ? layer.channels : 1;
      first_offset = column / layer.channels * row_count * row_stride +
                     channel * (layer.channels_last ? 1 : layer.taps);
      entry_count = layer.pattern_length;
      if (layer.pattern_table) pattern = layer.pattern_table + line % layer.patterns * entry_count;
    }
  }

  // A line that is not finite is left as it is.
  LK_INLINE bool is_exceeded_by(double norm) const { return norm > cap && norm < HUGE_VAL; }

  // The offset of a run's first element, or -1 for an entry that only pads the pattern.
  LK_INLINE int64_t get_run_offset(int entry) const {
    if (!pattern) return first_offset + entry * tap_stride;
    return pattern[entry].count ? first_offset + pattern[entry].tap * tap_stride : -1;
  }
};

// One element of a line, or one vector of them.
template <class V>
struct LineElement {
  V weight, start, momentum, preconditioner;
};

template <class V, int count>
struct LineSums {
  V at[count];
};

// The direction in which a line's norm grows: its dot product with `point` is the absolute sum, or
// the sum of squares.
template <class V>
LK_INLINE V compute_normal(V point, bool squares) {
  return squares ? point : point > 0 ? V{} + 1 : point < 0 ? V{} - 1 : V{};
}

// Outweighs the rounding of a line's sum. The projection removes an excess below this.
template <class S>
constexpr double kBoundaryTolerance = sizeof(S) == 4 ? 0x1p-19 : 0x1p-44;

// A line of n weights needs about sqrt(n) reflections when the step is as large as the weights. The
// limit bounds the time of a step that is far larger.
constexpr int kMaxReflections = 256, kMaxBoundaryPasses = 64;

// `Line` has `sum<count>(f)`, which adds up f(element), and `update(f)`, which stores what f wrote.
// This function uses only the elements' `weight`.
template <class Line>
LK_INLINE double measure_line(const Line& line, bool squares) {
  using V = typename Line::Value;
  const auto sums = line.template sum<1>([&](const LineElement<V>& x) {
    return LineSums<V, 1>{x.weight * compute_normal(x.weight, squares)};
  });
  return squares ? std::sqrt(sums.at[0]) : sums.at[0];
}

// For a line whose `weight` is outside the ball. If its `start` is outside too, it is left to the
// projection.
template <class S, class Line>
LK_INLINE void reflect_line(Line& line, const LineLayout& layout, bool squares,
                            double noise_variance) {
  using V = typename Line::Value;
  enum { kNorm, kSlope, kCurvature, kNormalLength, kNormalMomentum, kCount };
  const double cap = layout.cap, limit = squares ? cap * cap : cap;

  // From here on, `weight` is the remaining displacement, and the path is start + time * weight.
  line.update([](LineElement<V>& x) { x.weight -= x.start; });
  const auto step = line.template sum<2>([](const LineElement<V>& x) {
    return LineSums<V, 2>{x.weight != 0 ? x.weight * x.weight / x.preconditioner : V{},
                          ((x.start == 0) & (x.weight != 0)) ? V{} + 1 : V{}};
  });
  // A step that noise cannot explain is mostly gradient. The density then lies within less than a
  // step of the cap, so the projection is nearer to it than a reflection is.
  if (step.at[0] > noise_variance * double(2 * layout.row_count * layout.entry_count + 40)) {
    return line.update([](LineElement<V>& x) { x.weight += x.start, x.momentum = V{}; });
  }
  // Weights of exactly 0, which a projection leaves, are an edge of the l1 ball. A path needs
  // thousands of reflections to leave one, and a chain in equilibrium is never there.
  int remaining_count = !squares && step.at[1] > 1 ? 0 : kMaxReflections;
  for (; remaining_count > 0; --remaining_count) {
    // The norm is convex along the path, so Newton's method descends from the path's end to the
    // time at which it leaves the ball. With the curvature, one step is exact for squares.
    double time = 1, excess;
    LineSums<double, kCount> sums;
    for (int pass = 0;; ++pass) {
      sums = line.template sum<kCount>([&, t = S(time)](const LineElement<V>& x) {
        const V point = x.start + x.weight * t, normal = compute_normal(point, squares);
        return LineSums<V, kCount>{normal * point, normal * x.weight, x.weight * x.weight,
                                   normal * normal * x.preconditioner, normal * x.momentum};
      });
      const double slope = sums.at[kSlope];
      excess = sums.at[kNorm] - limit;
      if (!(excess > limit * kBoundaryTolerance<S> && slope > 0)) break;
      if (time == 0 || pass == kMaxBoundaryPasses) break;
      const double discriminant = maximum(slope * slope - sums.at[kCurvature] * excess, 0.0);
      time = maximum(time - excess / (squares ? slope + std::sqrt(discriminant) : slope), 0.0);
    }
    if (time == 1 || !(excess < limit * 8 * kBoundaryTolerance<S>)) break;

    const S displacement_factor = S(2 * sums.at[kSlope] / sums.at[kNormalLength]);
    const S momentum_factor = S(2 * sums.at[kNormalMomentum] / sums.at[kNormalLength]);
    line.update([&](LineElement<V>& x) {
      x.start += x.weight * S(time);
      const V direction = compute_normal(x.start, squares) * x.preconditioner;
      x.weight = (x.weight - direction * displacement_factor) * S(1 - time);
      x.momentum -= direction * momentum_factor;
    });
  }
  line.update([](LineElement<V>& x) { x.weight += x.start; });
  if (remaining_count > 0) return;
  // Unlike the nearest point, a scaled line is on no edge.
  const S factor = S(cap * (1 - kBoundaryTolerance<S>) / maximum(measure_line(line, squares), cap));
  line.update([&](LineElement<V>& x) { x.weight *= factor; });
}

}  // namespace lipkern
