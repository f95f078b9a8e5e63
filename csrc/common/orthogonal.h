// The descriptors of orthogonal layers. lipkern/_backends/orthogonal/ explains the method.
#pragma once

#include <vector>

#include "storage.h"

namespace lipkern {

// What the layers of one shape share. The tables are those of `Correlation`, row by row.
struct OrthogonalForm {
  int64_t group_count, lag_count, phase_count;
  std::vector<int64_t> tap_lags, tap_phases;
  std::vector<double> left, right, overlaps, half_overlaps;

  int64_t count_products() const { return left.size() / lag_count; }
  int64_t count_overlaps() const { return overlaps.size() / count_products(); }
};

// A tensor of [row][channel][tap], with any strides.
struct StridedKernel {
  void* data;
  int64_t row_stride, channel_stride;
  std::vector<int64_t> tap_offsets;
};

struct OrthogonalLayer {
  const OrthogonalForm* form;
  int64_t rows, channels;  // Of one group.
  StridedKernel weight, gradient;
  double cap;
  double result;     // The largest among the groups: a norm from before, or a bound.
  bool is_deferred;  // Whether a group was too far from orthogonal, and was not written.
};

enum class OrthogonalTask { restore, bound, correct };

// The fields are those of `StepLimits`.
struct OrthogonalLimits {
  double max_matrix_error, max_variation;
  int max_iterations, squarings;
  std::vector<double> max_rates;
};

}  // namespace lipkern
