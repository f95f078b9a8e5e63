// Brings one-element tensors, such as `lr` and GradScaler's, to the devices whose kernels read
// them.
#pragma once

#include <map>
#include <tuple>

#include "../bindings/tensor_view.h"

namespace lipkern::python {

// Copies each tensor at most once to each device. It must outlive the launches that read a copy.
class ScalarCopies {
 public:
  py::handle get_object(const ScalarView& view, const Device& device) {
    if (view.is_readable_on(device)) return view.source;
    py::object& copy = copies_[{view.source.ptr(), device.type, device.index}];
    if (!copy) copy = view.source.attr(LK_NAME("to"))(device.format());
    return copy;
  }

  Scalar get_scalar(const ScalarView& view, const Device& device) {
    if (view.is_readable_on(device)) return view.scalar;
    return ScalarView(get_object(view, device), {"the copy of a scalar"}).scalar;
  }

 private:
  std::map<std::tuple<PyObject*, int, int>, py::object> copies_;
};

}  // namespace lipkern::python
