// The parts of torch and of lipkern's Python that the extension calls. Nothing links to torch.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

// An interned Python string, created at first use.
#define LK_NAME(text)                                               \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return pybind11::handle(name);                                  \
  }())

// A borrowed field of a NamedTuple. Its index is looked up once, so a call site must always get the
// same class.
#define LK_FIELD(record, name)                                                              \
  ([](pybind11::handle tuple) {                                                             \
    static const auto index = tuple.attr("_fields").attr("index")(name).cast<Py_ssize_t>(); \
    return pybind11::handle(PyTuple_GET_ITEM(tuple.ptr(), index));                          \
  }(record))

namespace lipkern::python {

namespace py = pybind11;

// Set once by `_C.connect`, and never released.
struct TorchApi {
  const DLPackExchangeAPI* exchange;
  PyTypeObject *tensor_type, *parameter_type;
  py::handle allocate_bytes, empty_like, increment_version, get_num_threads;
  py::handle layer_type_error, layer_value_error;
};

const TorchApi& get_torch();
void connect_torch(const py::kwargs& objects);

// Takes ownership of the result of a C API call, or throws its error.
inline py::object take_result(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline py::object get_attribute(py::handle object, py::handle name) {
  return take_result(PyObject_GetAttr(object.ptr(), name.ptr()));
}

inline py::object call_function(py::handle function, py::handle argument) {
  return take_result(PyObject_CallOneArg(function.ptr(), argument.ptr()));
}

inline bool call_predicate(py::handle object, py::handle name) {
  return take_result(PyObject_CallMethodNoArgs(object.ptr(), name.ptr())).ptr() == Py_True;
}

// A borrowed reference, or null if `dict` is not a dict or lacks the key.
inline py::handle find_item(py::handle dict, py::handle key) {
  return dict && PyDict_Check(dict.ptr()) ? PyDict_GetItem(dict.ptr(), key.ptr()) : nullptr;
}

// Every private attribute of torch that the extension reads, as in lipkern/_utils/compat.py.
inline py::object get_version(py::handle tensor) {
  return get_attribute(tensor, LK_NAME("_version"));
}
inline py::object get_base(py::handle tensor) { return get_attribute(tensor, LK_NAME("_base")); }
// `attributes` is a module's `__dict__`.
inline py::handle find_parameters(py::handle attributes) {
  return find_item(attributes, LK_NAME("_parameters"));
}
inline py::handle find_buffers(py::handle attributes) {
  return find_item(attributes, LK_NAME("_buffers"));
}
inline py::handle find_children(py::handle attributes) {
  return find_item(attributes, LK_NAME("_modules"));
}

// Whether the object is a tensor whose class leaves `__torch_dispatch__` to torch.
bool is_plain_tensor(py::handle object);

}  // namespace lipkern::python
