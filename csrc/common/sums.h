// The norms that are the largest sum over a line, and their projections. The order of every
// addition depends on the layer's shape alone.
#pragma once

#include "storage.h"

namespace lipkern {

enum class Sum : uint8_t {
  rows,      // A line is weight[row, ...].
  columns,   // A line is weight[rows of a group, channel, taps that can read one pixel].
  diagonal,  // A line is one element over the root of its variance, or with `squares` all of them.
  all,       // The weight is one row, whose l2 norm is the Frobenius norm.
};

struct TapCount {
  int32_t tap, count;
};

// A dense array of [groups][rows][channels][taps], or [groups][rows][taps][channels].
struct Layer {
  void* weight;
  const void* variances;          // A diagonal layer has one for each element.
  const TapCount* pattern_table;  // [patterns][pattern_length]. If null, each tap counts once.
  int64_t groups, rows, channels;
  int32_t taps, patterns, pattern_length;
  double eps, cap;
  int32_t slot;  // The layer's index in Projection's arrays.
  Sum sum;
  Dtype dtype, variance_dtype;
  bool channels_last;
  bool squares;            // A line's norm is the root of its sum of squares.
  bool disjoint_patterns;  // Each tap is in one pattern, once, so each pattern is a separate line.
  bool equality;           // A norm below the cap is raised to it, unless it is 0.

  LK_INLINE int64_t width() const { return channels * taps; }
  LK_INLINE int64_t size() const { return groups * rows * width(); }
  // Returns the number of thresholds of one row or channel.
  LK_INLINE int count_units() const { return disjoint_patterns ? patterns : 1; }
  LK_INLINE TapCount get_tap(int pattern, int i) const {
    return pattern_table ? pattern_table[pattern * pattern_length + i] : TapCount{i, 1};
  }
  // Returns the number of terms in the sum of a line with this pattern.
  LK_INLINE double count_terms(int pattern) const {
    int64_t count = 0;
    LK_NO_UNROLL
    for (int i = 0; i < pattern_length; ++i) count += get_tap(pattern, i).count;
    return double(count * (sum == Sum::columns ? rows : channels));
  }
};

// These limit a layer whose lines are columns: one row of one channel must fit in shared memory.
constexpr int kMaxTaps = 4096, kMaxPatterns = 1024;

enum class Method : uint8_t { none, rescale, nearest };

struct Projection {
  void* norms;  // The kernel writes these if `measure`, and otherwise reads them.
  Dtype norms_dtype;
  bool measure;
  Method method;
  int64_t* counts;  // Optional [layers][2]: times that the cap was hit, and times projected.
  Scalar skip;      // Nothing is written or counted if this is not zero.
  // Optional [layers], equal to the layers' caps. A captured CUDA graph reads them at each replay.
  const double* caps;
};

// Returns whether the nearest point can differ from a weight whose norm was measured as `norm`. The
// search's sum of a line may be rounded differently.
LK_INLINE bool needs_line_search(const Layer& layer, double norm) {
  return (layer.equality || norm > layer.cap * (1 - 0x1p-20)) && norm < HUGE_VAL;
}

template <class V>
LK_INLINE V compute_diagonal_gain(const Layer& layer, V weight, V variance) {
  return weight / square_root(variance + layer.eps);
}

LK_INLINE bool exceeds_cap(const Layer& layer, double norm) {
  return norm > layer.cap && norm < HUGE_VAL;
}

// This margin outweighs the rounding of the sums, the factor and the products, so that a projected
// weight is within its cap as it is stored, and is not projected again.
template <class S>
constexpr double kMargin = sizeof(S) == 4 ? 0x1p-21 : 0x1p-44;

// Returns the norm below which a line is raised to the cap. Rounding leaves a projected line
// between the two, where the next projection does not change it.
LK_INLINE double get_norm_floor(const Layer& layer) {
  if (!layer.equality) return 0;
  const double shortfall = layer.dtype == Dtype::float32    ? 2 * kMargin<float>
                           : layer.dtype == Dtype::float64  ? 2 * kMargin<double>
                           : layer.dtype == Dtype::bfloat16 ? 0x1p-7
                                                            : 0x1p-10;
  return layer.cap * (1 - shortfall);
}

// A zero line has no direction. Neither has a float64 line whose squares may have underflowed.
template <class V>
LK_INLINE auto needs_raising(V norm, double floor) {
  return (norm < floor) & (norm > 0x1p-500);
}

// Returns the factor that takes `norm` to the cap, or 1 if the constraint holds or `norm` is not
// finite. A power of two scales exactly and needs no margin.
template <class S>
LK_INLINE double compute_scale_factor(const Layer& layer, double norm) {
  if (!exceeds_cap(layer, norm) && !needs_raising(norm, get_norm_floor(layer))) return 1;
  const double ratio = layer.cap / norm;
  const bool exact = bit_cast<uint64_t>(ratio) << 12 == 0;
  return exact ? ratio : ratio * (1 - kMargin<S>);
}

// Returns whether S holds the factor to full precision. If not, scale_in_double must apply it.
template <class S>
LK_INLINE bool is_factor_in_range(double factor) {
  return sizeof(S) == 8 || (factor > 0x1p-126 && factor < 0x1p127);
}

template <class T>
LK_INLINE void scale_in_double(T* first, int64_t count, int64_t stride, double factor) {
  LK_NO_UNROLL
  for (; count > 0; --count, first += stride) {
    *first = to_storage<T>(Compute<T>(load_value(*first) * factor));
  }
}

// Stores a layer's norm and counts. It must be called once per layer.
LK_INLINE void record_norm(const Projection& projection, const Layer& layer, double norm) {
  if (projection.measure && projection.norms_dtype == Dtype::float32) {
    static_cast<float*>(projection.norms)[layer.slot] = float(norm);
  } else if (projection.measure) {
    static_cast<double*>(projection.norms)[layer.slot] = norm;
  }
  if (projection.counts && projection.skip.get() == 0) {
    projection.counts[2 * layer.slot] += exceeds_cap(layer, norm);
    projection.counts[2 * layer.slot + 1] += 1;
  }
}

}  // namespace lipkern
