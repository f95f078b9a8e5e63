// Revalidates a projection that Python has planned, and runs it, in one call.
#pragma once

#include "line_plan.h"
#include "snapshot.h"

namespace lipkern::python {

// A constraint's plan, valid for as long as the model matches its snapshot. It holds no Python
// object of the model's, since the garbage collector could not see a cycle through it.
// `arguments` is a LineArguments.
class ProjectionPlan {
 public:
  ProjectionPlan(py::object kinds, py::handle model, bool is_exhaustive)
      : kinds_(std::move(kinds)), is_exhaustive_(is_exhaustive) {
    bytes_ = take_snapshot(model);
  }

  bool matches(py::handle model) const;
  static py::list get_weights(const py::tuple& arguments) { return arguments[1]; }
  static Device get_device(const py::tuple& arguments) {
    return TensorView(py::object(arguments[4]), {"norms"}).device;
  }
  static LineCall describe(const py::tuple& arguments, py::handle skip);

  // Empty if the model has changed. Otherwise whether the kernels ran.
  std::optional<bool> run(py::handle model, py::handle arguments, py::handle skip) const;

 private:
  std::optional<std::string> take_snapshot(py::handle model) const;

  py::object kinds_;
  bool is_exhaustive_;
  mutable OverlapCheck tie_check_;
  std::optional<std::string> bytes_;
};

}  // namespace lipkern::python
