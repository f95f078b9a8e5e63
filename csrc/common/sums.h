// The norms that are the largest sum over a line, and their projections. The order of every
// addition depends on the layer's shape alone.
#pragma once

#include "storage.h"

namespace lipkern {

enum class Sum : uint8_t {
  rows,      // A line is weight[row, ...].
  columns,   // A line is weight[rows of a group, channel, taps that can read one pixel].
  diagonal,  // A line is one element over the root of its variance.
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

  LK_INLINE int64_t width() const { return channels * taps; }
  LK_INLINE int64_t size() const { return groups * rows * width(); }
  // Returns the number of thresholds of one row or channel.
  LK_INLINE int count_units() const { return disjoint_patterns ? patterns : 1; }
  LK_INLINE TapCount get_tap(int pattern, int i) const {
    return pattern_table ? pattern_table[pattern * pattern_length + i] : TapCount{i, 1};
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
  return norm > layer.cap * (1 - 0x1p-20) && norm < HUGE_VAL;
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

// Returns the factor for a weight above its cap. A power of two scales exactly and needs no margin.
template <class S>
LK_INLINE S compute_scale_factor(const Layer& layer, double norm) {
  const double ratio = layer.cap / norm;
  const bool exact = bit_cast<uint64_t>(ratio) << 12 == 0;
  return S(exact ? ratio : ratio * (1 - kMargin<S>));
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
