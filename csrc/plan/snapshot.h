// Everything about modules and tensors that a projection plan depends on, as comparable bytes.
#pragma once

#include <optional>
#include <string>

#include "../bindings/tensor_view.h"
#include "aliasing.h"

namespace lipkern::python {

class Snapshot {
 public:
  // `kinds` is the layer registry: a LayerKind for each module class.
  Snapshot(py::handle kinds, size_t capacity) : kinds_(kinds) { bytes_.reserve(capacity); }

  // A module tree: the identity of its modules and parameters, and its layers' options and tensors.
  // If `is_exhaustive`, every parameter's layout too, for a plan that holds views of parameters or
  // has some that no LayerKind names. Addresses are never part of a snapshot.
  void add_model(py::handle module, bool is_exhaustive);

  // Which parameters of an exhaustive `add_model` share memory, since that ties their layers.
  void add_ties(OverlapCheck& check);

  // A module or a weight without its identity, so that equivalent layers compare equal. Appends its
  // weight, and its running variance or None. False unless they can be written in place.
  bool add_layer(py::handle layer, py::list& weights, py::list& variances);

  // A number, a string, None, or a tuple or list of these.
  void add_value(py::handle value);

  // The current CUDA stream of the last tensor's device.
  void add_current_stream();

  // Empty if a value was of another type, whose changes a snapshot cannot detect.
  std::optional<std::string> release_bytes() {
    return is_complete_ ? std::optional(std::move(bytes_)) : std::nullopt;
  }

 private:
  template <class T>
  void append(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void add_identity(py::handle object);
  // Also records the tensor's memory for `add_ties`, if `has_extent`.
  void add_tensor(py::handle tensor, bool has_extent = false);
  template <class Visit>
  bool add_kind(py::handle module, py::handle attributes, Visit visit_tensor);

  py::handle kinds_;
  std::string bytes_;
  Device last_device_;
  std::vector<Extent> extents_;
  bool is_complete_ = true;
};

// Tells whether a constraint's plan is still valid. It holds no object of the model's, since the
// garbage collector could not see a cycle through it.
class ModelSnapshot {
 public:
  ModelSnapshot(py::object kinds, py::handle model, bool is_exhaustive)
      : kinds_(std::move(kinds)), is_exhaustive_(is_exhaustive) {
    bytes_ = take_snapshot(model);
  }

  bool matches(py::handle model) const { return bytes_ && take_snapshot(model) == bytes_; }

 private:
  std::optional<std::string> take_snapshot(py::handle model) const;

  py::object kinds_;
  bool is_exhaustive_;
  mutable OverlapCheck tie_check_;
  std::optional<std::string> bytes_;
};

}  // namespace lipkern::python
