// Spectral normalisation of one weight, from tensors.
#include <optional>

#include "../bindings/backends.h"
#include "plans.h"

namespace lipkern::python {
namespace {

// Describes the matrix whose rows are along `axis`, unless no kernel takes its device or layout.
std::optional<Normalization> describe_matrix(const TensorView& weight, int axis) {
  if (axis < 0 || axis >= weight.rank()) weight.fail("has no dimension " + std::to_string(axis));
  if (!get_kernels(weight.device) || weight.size == 0 || weight.size > 1 << 30) return {};
  Normalization layer{};
  layer.weight = weight.data;
  layer.dtype = weight.dtype();
  layer.rows = int32_t(weight.shape(axis));
  layer.taps = 1;
  const int64_t width = weight.size / layer.rows;
  int64_t outer = 1;
  if (weight.is_contiguous()) {
    for (int i = 0; i < axis; ++i) outer *= weight.shape(i);
  } else if (weight.is_channels_last() && axis == 0) {
    layer.taps = int32_t(width / weight.shape(1));
  } else if (weight.is_channels_last() && axis == 1) {
    outer = width;
  } else {
    return {};
  }
  layer.outer = layer.rows == 1 ? 1 : int32_t(outer);
  layer.inner = int32_t(width / layer.outer);
  return layer;
}

// Returns the address of a vector of `size` elements, or null if no kernel takes it as it is.
void* get_vector(py::handle object, Name name, int64_t size, Dtype dtype, const Device& device) {
  if (!is_plain_tensor(object)) return nullptr;
  const TensorView vector(object, name);
  vector.require_size(size);
  vector.require_device(device);
  return vector.dtype() == dtype && vector.is_contiguous() ? vector.data : nullptr;
}

py::object compute_result(Normalization& layer, py::handle weight, const Device& device) {
  py::object result = call_function(get_torch().empty_like, weight);
  layer.result = TensorView(result, {"the result"}).data;
  const Kernels* const kernels = get_kernels(device);
  run_on_device(device, [&](const Context& context) { kernels->normalize_weight(context, layer); });
  return result;
}

// Updates u and v, and returns the normalised weight and the tensor that holds Saved. Returns None
// if no kernel takes these tensors as they are.
py::object normalize_tensor(py::handle weight_object, py::handle u, py::handle v, int axis,
                            int32_t iterations, double eps) {
  const TensorView weight(weight_object, {"the weight"});
  auto layer = describe_matrix(weight, axis);
  if (!layer) return py::none();
  layer->u = get_vector(u, {"the buffer _u"}, layer->rows, layer->dtype, weight.device);
  layer->v = get_vector(v, {"the buffer _v"}, layer->width(), layer->dtype, weight.device);
  if (!layer->u || !layer->v) return py::none();
  layer->iterations = std::max(iterations, 0);
  layer->eps = eps;

  static const py::handle float32 =
      py::object(py::module_::import("torch").attr("float32")).release();
  const py::object new_empty = get_attribute(u, LK_NAME("new_empty"));
  const py::object saved = layer->dtype == get_compute_dtype(layer->dtype)
                               ? new_empty(layer->count_saved())
                               : new_empty(layer->count_saved(), py::arg("dtype") = float32);
  layer->saved = TensorView(saved, {"the saved vectors"}).data;
  if (iterations > 0) call_function(get_torch().increment_version, py::make_tuple(u, v));
  return py::make_tuple(compute_result(*layer, weight_object, weight.device), saved);
}

// Returns the weight's gradient, or None if no kernel takes these tensors as they are.
py::object differentiate_tensor(py::handle weight_object, py::handle grad_object, py::handle saved,
                                int axis) {
  const TensorView weight(weight_object, {"the weight"}), grad(grad_object, {"the gradient"});
  grad.require_shape_of(weight);
  grad.require_device(weight.device);
  auto layer = describe_matrix(weight, axis);
  if (!layer || grad.dtype() != layer->dtype || !grad.has_layout_of(weight)) return py::none();
  layer->grad = grad.data;
  layer->saved = get_vector(saved, {"the saved vectors"}, layer->count_saved(),
                            get_compute_dtype(layer->dtype), weight.device);
  return layer->saved ? compute_result(*layer, weight_object, weight.device) : py::none();
}

}  // namespace

void bind_spectral_norm(py::module_& module) {
  module.def("normalize_weight", normalize_tensor);
  module.def("differentiate_weight", differentiate_tensor);
}

}  // namespace lipkern::python
