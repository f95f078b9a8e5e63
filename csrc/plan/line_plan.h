// The norms that are the largest sum over a line, their projection, and scaling by given norms.
#pragma once

#include <optional>

#include "../bindings/backends.h"
#include "aliasing.h"

namespace lipkern::python {

struct Caps {
  std::vector<double> values;
  py::object tensor;  // Null, or the same values on the weights' device.
};

// The checked descriptors of one call.
struct LineCall {
  Device device;
  std::vector<Layer> layers;
  Projection projection;
  // Layers that no kernel takes as they are, or whose memory an earlier layer would write too.
  std::vector<int64_t> unsupported;

  // Runs the kernels unless a layer is unsupported, and returns whether it did.
  bool launch() const;
  // As `launch`, for a sampler's reflection. Each list has one entry for each layer: None or a
  // tensor like its weight, or in `noise_variances` a scalar.
  bool reflect(const py::list& weights, const py::list& starts, const py::list& momenta,
               const py::list& preconditioners, const py::list& noise_variances) const;
};

class LinePlan {
 public:
  // These fields follow from a layer's geometry and p.
  struct Entry {
    Sum sum;
    int rank;
    int64_t groups;
    double eps;
    bool squares, disjoint_patterns;
  };

  // Without entries, the plan scales any weights by norms that it is given.
  LinePlan(std::optional<std::vector<Entry>> entries, Method method, bool equality)
      : entries_(std::move(entries)), method_(method), equality_(equality) {}

  // `variances` and `patterns` have a tensor or None for each layer. Without caps, no weight is
  // written. Unless `measure`, the norms are read instead of written.
  LineCall describe(const py::list& weights, const py::list& variances, const py::list& patterns,
                    const std::optional<Caps>& caps, py::handle norms, py::handle counts,
                    py::handle skip, bool measure = true);

 private:
  std::optional<std::vector<Entry>> entries_;
  Method method_;
  bool equality_;
  OverlapCheck overlap_check_;
};

// Describes the call that a LineArguments holds.
LineCall describe_lines(py::handle arguments, py::handle skip, bool measure = true);

}  // namespace lipkern::python
