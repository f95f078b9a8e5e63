#include "snapshot.h"

#include "plans.h"

namespace lipkern::python {
namespace {

py::handle find_kind(py::handle kinds, py::handle module) {
  PyObject* const bases = Py_TYPE(module.ptr())->tp_mro;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(bases); ++i) {
    if (const py::handle kind = find_item(kinds, PyTuple_GET_ITEM(bases, i))) return kind;
  }
  return nullptr;
}

template <class Visit>
void visit_items(py::handle dict, Visit visit) {
  if (!dict || !PyDict_Check(dict.ptr())) return;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; PyDict_Next(dict.ptr(), &position, &key, &value);) {
    visit(key, value);
  }
}

bool is_true(py::handle object, py::handle name) {
  return get_attribute(object, name).ptr() == Py_True;
}

// False for a subclass, an inference tensor, and a tensor that autograd computed from others.
bool is_writable(py::handle tensor) {
  const bool is_parameter = Py_TYPE(tensor.ptr()) == get_torch().parameter_type;
  if (!is_parameter && Py_TYPE(tensor.ptr()) != get_torch().tensor_type) return false;
  if (call_predicate(tensor, LK_NAME("is_inference"))) return false;
  if (is_parameter) return true;
  if (!is_true(tensor, LK_NAME("requires_grad"))) return true;
  const py::object base = get_base(tensor);
  return is_true(base.is_none() ? tensor : py::handle(base), LK_NAME("is_leaf"));
}

}  // namespace

void Snapshot::add_identity(py::handle object) { append(object.ptr()); }

void Snapshot::add_value(py::handle value) {
  PyObject* const object = value.ptr();
  add_identity(reinterpret_cast<PyObject*>(Py_TYPE(object)));
  if (value.is_none()) return;
  if (PyTuple_Check(object) || PyList_Check(object)) {
    append(PySequence_Fast_GET_SIZE(object));
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
      add_value(PySequence_Fast_GET_ITEM(object, i));
    }
  } else if (PyLong_Check(object) || PyUnicode_Check(object)) {
    append(PyObject_Hash(object));
  } else if (const double number = PyFloat_AsDouble(object); number != -1 || !PyErr_Occurred()) {
    append(number);
  } else {
    PyErr_Clear();
    is_complete_ = false;
  }
}

void Snapshot::add_current_stream() {
  if (last_device_.type == kDLCUDA) append(get_current_stream(last_device_));
}

void Snapshot::add_ties(OverlapCheck& check) {
  std::vector<int64_t> indices = check.find_overlaps(std::move(extents_));
  std::sort(indices.begin(), indices.end());
  for (const int64_t index : indices) append(index);
}

void Snapshot::add_tensor(py::handle tensor, bool has_extent) {
  DLTensor view;
  if (is_plain_tensor(tensor)) {
    if (get_torch().exchange->dltensor_from_py_object_no_sync(tensor.ptr(), &view) == 0) {
      append(view.device);
      append(view.dtype);
      append(view.ndim);
      bytes_.append(reinterpret_cast<const char*>(view.shape), sizeof(int64_t) * view.ndim);
      bytes_.append(reinterpret_cast<const char*>(view.strides), sizeof(int64_t) * view.ndim);
      last_device_ = {view.device.device_type, view.device.device_id};
      if (has_extent) {
        const char* const begin = static_cast<const char*>(view.data) + view.byte_offset;
        int64_t bytes = view.dtype.bits / 8;
        for (int axis = 0; axis < view.ndim; ++axis) bytes *= view.shape[axis];
        extents_.push_back({begin, begin + bytes, int64_t(extents_.size())});
      }
      return;
    }
    PyErr_Clear();
  }
  // DLPack cannot describe a wrapper subclass, or a sparse or meta tensor.
  for (const py::handle name : {LK_NAME("device"), LK_NAME("dtype"), LK_NAME("shape")}) {
    append(py::hash(get_attribute(tensor, name)));
  }
}

// Adds the options that the module's LayerKind reads, and visits the tensors that it names: null
// for one that is not a parameter or buffer. False if the module is not a layer.
template <class Visit>
bool Snapshot::add_kind(py::handle module, py::handle attributes, Visit visit_tensor) {
  const py::handle kind = find_kind(kinds_, module);
  add_identity(reinterpret_cast<PyObject*>(Py_TYPE(module.ptr())));
  add_identity(kind);
  if (!kind) return false;
  for (const py::handle name : py::reinterpret_borrow<py::tuple>(LK_FIELD(kind, "attributes"))) {
    if (const py::handle value = find_item(attributes, name)) {
      add_value(value);
    } else {
      add_value(py::getattr(module, name, py::none()));
    }
  }
  const py::handle parameters = find_parameters(attributes);
  for (const py::handle name : py::reinterpret_borrow<py::tuple>(LK_FIELD(kind, "tensors"))) {
    py::handle tensor = find_item(parameters, name);
    if (!tensor) tensor = find_item(find_buffers(attributes), name);
    visit_tensor(tensor && !tensor.is_none() ? tensor : py::handle());
  }
  return true;
}

void Snapshot::add_model(py::handle module, bool is_exhaustive) {
  add_identity(module);
  if (module.is_none()) return;
  const py::object attributes = take_result(PyObject_GenericGetDict(module.ptr(), nullptr));
  const auto add_weight = [&](py::handle tensor, bool has_extent = false) {
    add_identity(tensor);
    if (!tensor || tensor.is_none()) return;
    add_tensor(tensor, has_extent);
    append(is_true(tensor, LK_NAME("requires_grad")));
  };
  add_kind(module, attributes, add_weight);
  visit_items(find_parameters(attributes), [&](py::handle, py::handle parameter) {
    is_exhaustive ? add_weight(parameter, true) : add_identity(parameter);
  });
  visit_items(find_children(attributes), [&](py::handle name, py::handle child) {
    append(py::hash(name));
    add_model(child, is_exhaustive);
  });
  add_identity(nullptr);
}

bool Snapshot::add_layer(py::handle layer, py::list& weights, py::list& variances) {
  bool is_supported = true;
  const auto visit_tensor = [&](py::handle tensor) {
    is_supported = is_supported && tensor && is_writable(tensor);
    if (!is_supported) return;
    add_tensor(tensor);
    (weights.size() == variances.size() ? weights : variances).append(tensor);
  };
  if (is_plain_tensor(layer)) {
    visit_tensor(layer);
  } else if (find_kind(kinds_, layer)) {
    add_kind(layer, take_result(PyObject_GenericGetDict(layer.ptr(), nullptr)), visit_tensor);
  } else {
    return false;
  }
  if (variances.size() < weights.size()) variances.append(py::none());
  return is_supported;
}

std::optional<std::string> ModelSnapshot::take_snapshot(py::handle model) const {
  Snapshot snapshot(kinds_, bytes_ ? bytes_->size() : 0);
  snapshot.add_model(model, is_exhaustive_);
  snapshot.add_ties(tie_check_);
  return snapshot.release_bytes();
}

void bind_snapshot(py::module_& module) {
  py::class_<ModelSnapshot>(module, "ModelSnapshot")
      .def(py::init<py::object, py::handle, bool>())
      .def("matches", &ModelSnapshot::matches);
}

}  // namespace lipkern::python
