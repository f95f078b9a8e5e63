#include "tensor_view.h"

#include <algorithm>
#include <numeric>

namespace lipkern::python {
namespace {

std::string format_dtype(DLDataType dtype) {
  const std::string bits = std::to_string(dtype.bits);
  switch (dtype.code) {
    case kDLInt:
      return "int" + bits;
    case kDLUInt:
      return "uint" + bits;
    case kDLBfloat:
      return "bfloat" + bits;
    case kDLComplex:
      return "complex" + bits;
    case kDLBool:
      return "bool";
    default:
      return "float" + bits;
  }
}

// Without storage, a tensor's address is null plus its offset. No offset reaches a terabyte, and
// real addresses are mostly above that, so storage_offset() is rarely called.
bool lacks_memory(py::handle tensor, const char* data, int element_bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (address >> 40 != 0) return false;
  return address == 0 ||
         address == tensor.attr(LK_NAME("storage_offset"))().cast<uintptr_t>() * element_bytes;
}

}  // namespace

void Name::throw_error(bool is_type_error, const std::string& problem) const {
  if (is_layer) {
    const py::handle type =
        is_type_error ? get_torch().layer_type_error : get_torch().layer_value_error;
    PyErr_SetObject(type.ptr(), type(role, index, problem).ptr());
    throw py::error_already_set();
  }
  const std::string message = role + (index < 0 ? "" : " " + std::to_string(index)) + " " + problem;
  if (is_type_error) throw py::type_error(message);
  throw py::value_error(message);
}

void* get_current_stream(const Device& device) {
  void* stream = nullptr;
  if (!device.is_cpu() && get_torch().exchange->current_work_stream(DLDeviceType(device.type),
                                                                    device.index, &stream) != 0) {
    throw py::error_already_set();
  }
  return stream;
}

std::string Device::format() const {
  if (is_cpu()) return "cpu";
  const bool cuda = type == kDLCUDA || type == kDLROCM;
  return (cuda ? "cuda:" : "accelerator ") + std::to_string(index);
}

TensorView::TensorView(py::handle object, Name name) : name_(name) {
  const TorchApi& torch = get_torch();
  if (!PyObject_TypeCheck(object.ptr(), torch.tensor_type)) {
    name.throw_error(true, std::string("must be a tensor, got ") + Py_TYPE(object.ptr())->tp_name);
  }
  if (torch.exchange->dltensor_from_py_object_no_sync(object.ptr(), &raw_) != 0) {
    const py::error_already_set cause;
    const std::string layout = py::str(object.attr("layout"));
    name.throw_error(
        true, layout == "torch.strided"
                  ? "cannot be read: " + std::string(py::str(cause.value()))
                  : "must be dense, got layout " + layout + "; sparse tensors are not supported");
  }
  for (int axis = 0; axis < rank(); ++axis) size *= shape(axis);
  data = static_cast<char*>(raw_.data) + raw_.byte_offset;
  if (size != 0 && lacks_memory(object, data, raw_.dtype.bits / 8)) {
    fail("has no memory: it is fake or sharded, or its storage was freed");
  }
  const int type = raw_.device.device_type;
  if (type != kDLCPU && type != kDLCUDAHost) device = {type, raw_.device.device_id};
}

Dtype TensorView::dtype() const {
  const DLDataType type = raw_.dtype;
  if (type.code == kDLFloat && type.bits == 32) return Dtype::float32;
  if (type.code == kDLFloat && type.bits == 64) return Dtype::float64;
  if (type.code == kDLFloat && type.bits == 16) return Dtype::float16;
  if (type.code == kDLBfloat && type.bits == 16) return Dtype::bfloat16;
  fail_dtype("float32, float64, bfloat16 or float16");
}

bool TensorView::has_order(const int* axes) const {
  int64_t expected = 1;
  for (int i = rank() - 1; i >= 0; --i) {
    const int axis = axes ? axes[i] : i;
    if (shape(axis) != 1 && stride(axis) != expected) return size == 0;
    expected *= shape(axis);
  }
  return true;
}

bool TensorView::is_contiguous() const { return has_order(nullptr); }

bool TensorView::is_channels_last() const {
  static constexpr int orders[][5] = {{0, 2, 1}, {0, 2, 3, 1}, {0, 2, 3, 4, 1}};
  return rank() >= 3 && rank() <= 5 && has_order(orders[rank() - 3]);
}

std::vector<int> TensorView::sort_axes_by_stride() const {
  std::vector<int> axes(rank());
  std::iota(axes.begin(), axes.end(), 0);
  std::sort(axes.begin(), axes.end(), [&](int a, int b) { return stride(a) > stride(b); });
  return axes;
}

bool TensorView::is_dense() const {
  return is_contiguous() || has_order(sort_axes_by_stride().data());
}

bool TensorView::has_layout_of(const TensorView& other) const {
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape(axis) != 1 && stride(axis) != other.stride(axis)) return size == 0;
  }
  return true;
}

void TensorView::require_dtype(Dtype expected) const {
  static const char* const names[] = {"float32", "float64", "bfloat16", "float16"};
  if (dtype() != expected) fail_dtype(names[int(expected)]);
}

void TensorView::require_int64() const {
  if (raw_.dtype.code != kDLInt || raw_.dtype.bits != 64) fail_dtype("int64");
}

void TensorView::require_size(int64_t expected) const {
  if (size != expected) {
    fail("must have " + std::to_string(expected) + " element(s), got shape " + format_shape());
  }
}

void TensorView::require_contiguous() const {
  if (!is_contiguous()) fail("must be contiguous");
}

void TensorView::require_device(const Device& expected) const {
  if (device != expected) fail("is on " + device.format() + ", expected " + expected.format());
}

void TensorView::require_shape_of(const TensorView& other) const {
  if (!std::equal(raw_.shape, raw_.shape + rank(), other.raw_.shape,
                  other.raw_.shape + other.rank())) {
    fail("has shape " + format_shape() + ", expected " + other.format_shape());
  }
}

void TensorView::require_no_self_overlap() const {
  if (size == 0) return;
  const std::vector<int> axes = sort_axes_by_stride();
  int64_t extent = 0;
  for (auto axis = axes.rbegin(); axis != axes.rend(); ++axis) {
    if (shape(*axis) != 1 && stride(*axis) <= extent) {
      fail("has elements that share memory, as after expand(), so it cannot be written");
    }
    extent += stride(*axis) * (shape(*axis) - 1);
  }
}

void TensorView::fail(const std::string& problem) const { name_.throw_error(false, problem); }

void TensorView::fail_dtype(const std::string& expected) const {
  name_.throw_error(true, "must be " + expected + ", got " + format_dtype(raw_.dtype));
}

std::string TensorView::format_shape() const {
  std::string text;
  for (int axis = 0; axis < rank(); ++axis)
    text += (axis ? ", " : "") + std::to_string(shape(axis));
  return "(" + text + ")";
}

ScalarView::ScalarView(py::handle object, Name name, double if_none) : source(object) {
  scalar.value = if_none;
  if (object.is_none()) return;
  if (PyFloat_Check(object.ptr())) {
    scalar.value = PyFloat_AS_DOUBLE(object.ptr());
    return;
  }
  const TensorView tensor(object, name);
  tensor.require_size(1);
  device = tensor.device;
  scalar.dtype = tensor.dtype();
  scalar.on_device = !device.is_cpu();
  if (scalar.on_device) {
    scalar.data = tensor.data;
  } else {
    scalar.value = read(tensor.data, scalar.dtype, 0);
  }
}

void require_length(const char* name, size_t length, size_t expected) {
  if (length != expected) {
    throw py::value_error(std::string(name) + " must have " + std::to_string(expected) +
                          " entries, got " + std::to_string(length));
  }
}

}  // namespace lipkern::python
