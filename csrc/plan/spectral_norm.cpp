// Spectral normalisation of many weights, from tensors.
#include <pybind11/stl.h>

#include "../bindings/backends.h"
#include "plans.h"

namespace lipkern::python {
namespace {

// The weight as the matrix whose rows are along `axis`. False if the kernels lack this layout.
bool describe_matrix(NormalizedLayer& layer, const TensorView& weight, int axis) {
  if (weight.size == 0 || weight.size > 1 << 30) return false;
  layer.weight = weight.data;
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
    return false;
  }
  if (layer.rows == 1) outer = 1;
  layer.outer = int32_t(outer);
  layer.inner = int32_t(width / outer);
  return true;
}

// The layers of one call, which share a device and a dtype.
class NormalizationBatch {
 public:
  // False if no kernel takes this weight as it is, together with the earlier ones.
  bool add_layer(py::handle object, int axis) {
    if (!is_plain_tensor(object)) return false;
    const TensorView weight(object, {"weight", int64_t(layers.size())});
    if (axis < 0 || axis >= weight.rank()) weight.fail("has no dimension " + std::to_string(axis));
    if (layers.empty()) device = weight.device, dtype = weight.dtype();
    return get_kernels(device) && weight.device == device && weight.dtype() == dtype &&
           describe_matrix(layers.emplace_back(), weight, axis);
  }

  // Null unless the tensor is a vector of `size` that the kernels can read.
  const void* get_vector(py::handle object, const char* role, int64_t size) const {
    if (!is_plain_tensor(object)) return nullptr;
    const TensorView vector(object, {role, int64_t(layers.size()) - 1});
    vector.require_size(size);
    vector.require_device(device);
    return vector.dtype() == dtype && vector.is_contiguous() ? vector.data : nullptr;
  }

  int64_t count_saved_bytes(const NormalizedLayer& layer) const {
    return count_saved(layer) * get_element_size(get_compute_dtype(dtype));
  }

  // Returns each layer's result. `allocate` is as torch.empty_like.
  py::list launch(const py::list& weights, py::handle allocate) {
    py::list results;
    for (size_t i = 0; i < layers.size(); ++i) {
      const py::object result = call_function(allocate, weights[i]);
      layers[i].result = TensorView(result, {"the result"}).data;
      results.append(result);
    }
    const Kernels* const kernels = get_kernels(device);
    run_on_device(device, [&](const Context& context) {
      kernels->normalize_weights(context, dtype, layers);
    });
    return results;
  }

  std::vector<NormalizedLayer> layers;
  Device device;
  Dtype dtype = Dtype::float32;
};

using Options = std::vector<std::tuple<int, int32_t, double>>;  // Axis, iterations and eps.

// Returns the normalised weights, the bytes of all layers' Saved, and the offset of each one's.
// None if no kernel takes these tensors as they are.
py::object normalize_tensors(const py::list& weights, const py::list& us, const py::list& vs,
                             const Options& options, py::handle allocate) {
  require_length("options", options.size(), weights.size());
  NormalizationBatch batch;
  std::vector<int64_t> offsets;
  int64_t bytes = 0;
  for (const auto& [axis, iterations, eps] : options) {
    const size_t i = batch.layers.size();
    if (!batch.add_layer(weights[i], axis)) return py::none();
    NormalizedLayer& layer = batch.layers.back();
    layer.u = batch.get_vector(us[i], "u of weight", layer.rows);
    layer.v = batch.get_vector(vs[i], "v of weight", layer.width());
    if (!layer.u || !layer.v) return py::none();
    layer.iterations = std::max(iterations, 0);
    layer.eps = eps;
    offsets.push_back(bytes);
    bytes += batch.count_saved_bytes(layer);
  }
  if (offsets.empty()) return py::none();
  const py::object saved =
      get_torch().allocate_bytes(bytes, batch.device.is_cpu() ? -1 : batch.device.index);
  char* const data = TensorView(saved, {"saved"}).data;
  for (size_t i = 0; i < offsets.size(); ++i) batch.layers[i].saved = data + offsets[i];
  return py::make_tuple(batch.launch(weights, allocate), saved, offsets);
}

// Returns the weights' gradients, or None if no kernel takes these tensors as they are.
py::object differentiate_tensors(const py::list& weights, const py::list& grads,
                                 const std::vector<int>& axes, py::handle saved_object,
                                 const std::vector<int64_t>& offsets, py::handle allocate) {
  require_length("axes", axes.size(), weights.size());
  require_length("offsets", offsets.size(), weights.size());
  NormalizationBatch batch;
  const TensorView saved(saved_object, {"saved"});
  for (size_t i = 0; i < axes.size(); ++i) {
    if (!batch.add_layer(weights[i], axes[i]) || !is_plain_tensor(grads[i])) return py::none();
    const TensorView weight(weights[i], {"weight", int64_t(i)});
    const TensorView grad(grads[i], {"the gradient of weight", int64_t(i)});
    grad.require_shape_of(weight);
    grad.require_device(batch.device);
    grad.require_dtype(batch.dtype);
    saved.require_device(batch.device);
    if (!grad.has_layout_of(weight)) return py::none();
    NormalizedLayer& layer = batch.layers.back();
    if (offsets[i] < 0 || offsets[i] + batch.count_saved_bytes(layer) > saved.size) {
      weight.fail("has changed its shape or dtype since the forward pass");
    }
    layer.grad = grad.data;
    layer.saved = saved.data + offsets[i];
  }
  return axes.empty() ? py::list() : batch.launch(weights, allocate);
}

}  // namespace

void bind_spectral_norm(py::module_& module) {
  module.def("normalize_weights", normalize_tensors);
  module.def("differentiate_weights", differentiate_tensors);
}

}  // namespace lipkern::python
