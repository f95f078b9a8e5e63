#include "torch_api.h"

namespace lipkern::python {
namespace {

TorchApi torch_api{};

}  // namespace

const TorchApi& get_torch() {
  if (!torch_api.exchange) throw std::logic_error("lipkern._C.connect has not been called");
  return torch_api;
}

void connect_torch(const py::kwargs& objects) {
  const auto retain = [&](const char* name) { return py::object(objects[name]).release(); };
  const py::object capsule = objects["tensor_type"].attr("__dlpack_c_exchange_api__");
  const auto* exchange = static_cast<const DLPackExchangeAPI*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!exchange) throw py::error_already_set();
  if (exchange->header.version.major != DLPACK_MAJOR_VERSION) {
    throw py::import_error("this torch has another major version of DLPack: reinstall lipkern");
  }
  torch_api = {exchange,
               reinterpret_cast<PyTypeObject*>(retain("tensor_type").ptr()),
               reinterpret_cast<PyTypeObject*>(retain("parameter_type").ptr()),
               retain("allocate_bytes"),
               retain("empty_like"),
               retain("increment_version"),
               retain("get_num_threads"),
               retain("layer_type_error"),
               retain("layer_value_error")};
}

bool is_plain_tensor(py::handle object) {
  const TorchApi& torch = get_torch();
  PyTypeObject* const type = Py_TYPE(object.ptr());
  if (type == torch.tensor_type || type == torch.parameter_type) return true;
  const auto get_dispatch = [](PyTypeObject* owner) {
    return get_attribute(reinterpret_cast<PyObject*>(owner), LK_NAME("__torch_dispatch__"));
  };
  return PyType_IsSubtype(type, torch.tensor_type) &&
         get_dispatch(type).is(get_dispatch(torch.tensor_type));
}

}  // namespace lipkern::python
