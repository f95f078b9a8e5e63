// Orthogonal layers on a CPU, from tensors.
#include <pybind11/stl.h>

#include <algorithm>
#include <map>

#include "../bindings/backends.h"
#include "plans.h"

namespace lipkern::python {
namespace {

StridedKernel describe_kernel(const TensorView& tensor) {
  tensor.require_no_self_overlap();
  StridedKernel kernel{tensor.data, tensor.stride(0), tensor.stride(1), {0}};
  for (int axis = 2; axis < tensor.rank(); ++axis) {
    std::vector<int64_t> offsets;
    for (const int64_t offset : kernel.tap_offsets) {
      for (int64_t i = 0; i < tensor.shape(axis); ++i)
        offsets.push_back(offset + i * tensor.stride(axis));
    }
    kernel.tap_offsets = std::move(offsets);
  }
  return kernel;
}

// A method acts on the layers at `indices`, whose weights must not overlap. `caps` and `results`
// have one element for each layer of the plan, in the weights' dtype: float32 or float64.
class OrthogonalPlan {
 public:
  explicit OrthogonalPlan(py::handle limits)
      : limits_{limits.attr("max_matrix_error").cast<double>(),
                limits.attr("max_variation").cast<double>(),
                limits.attr("max_iterations").cast<int>(), limits.attr("squarings").cast<int>(),
                limits.attr("max_rates").cast<std::vector<double>>()} {}

  void add_layer(int64_t index, int64_t group_count, const std::vector<int64_t>& lags,
                 const std::vector<int64_t>& phases,
                 const std::array<std::vector<double>, 4>& tables) {
    forms_[index] = {group_count,
                     std::ranges::max(lags) + 1,
                     std::ranges::max(phases) + 1,
                     lags,
                     phases,
                     tables[0],
                     tables[1],
                     tables[2],
                     tables[3]};
  }

  // Returns the deferred layers.
  std::vector<int64_t> run(OrthogonalTask task, const py::list& weights,
                           const std::vector<int64_t>& indices, py::handle caps_object,
                           py::handle results_object) const {
    const TensorView caps(caps_object, {"caps"}), results(results_object, {"results"});
    for (const TensorView* tensor : {&caps, &results}) {
      tensor->require_dtype(get_compute_dtype(caps.dtype()));
      tensor->require_size(weights.size());
      tensor->require_contiguous();
      tensor->require_device({});
    }
    std::vector<OrthogonalLayer> layers;
    for (const int64_t i : indices) {
      layers.push_back(describe_layer(view_weight(weights, i, caps.dtype()), i));
      layers.back().cap = read(caps.data, caps.dtype(), i);
    }
    launch(task, caps.dtype(), layers);
    std::vector<int64_t> deferred;
    for (size_t j = 0; j < layers.size(); ++j) {
      if (layers[j].is_deferred) deferred.push_back(indices[j]);
      if (caps.dtype() == Dtype::float64) {
        reinterpret_cast<double*>(results.data)[indices[j]] = layers[j].result;
      } else {
        reinterpret_cast<float*>(results.data)[indices[j]] = float(layers[j].result);
      }
    }
    return deferred;
  }

  // Returns the layers that it leaves alone, since their gradient has another dtype.
  std::vector<int64_t> correct(const py::list& weights, const std::vector<int64_t>& indices,
                               const py::list& gradients) const {
    const Dtype dtype = get_compute_dtype(TensorView(weights[0], {"the weight"}).dtype());
    std::vector<OrthogonalLayer> layers;
    std::vector<int64_t> skipped;
    for (const int64_t i : indices) {
      const TensorView weight = view_weight(weights, i, dtype);
      const TensorView gradient(gradients[i], Name::of_layer("the gradient", i));
      gradient.require_shape_of(weight);
      gradient.require_device(weight.device);
      if (gradient.dtype() != dtype) {
        skipped.push_back(i);
        continue;
      }
      layers.push_back(describe_layer(weight, i));
      layers.back().gradient = describe_kernel(gradient);
    }
    launch(OrthogonalTask::correct, dtype, layers);
    return skipped;
  }

 private:
  static TensorView view_weight(const py::list& weights, int64_t index, Dtype dtype) {
    const TensorView weight(weights[index], Name::of_layer("the weight", index));
    weight.require_dtype(dtype);
    weight.require_device({});
    if (weight.rank() < 2 || weight.size == 0) weight.fail("is not a matrix or a kernel");
    return weight;
  }

  OrthogonalLayer describe_layer(const TensorView& weight, int64_t index) const {
    const OrthogonalForm& form = forms_.at(index);
    StridedKernel kernel = describe_kernel(weight);
    if (kernel.tap_offsets.size() != form.tap_lags.size() || weight.shape(0) % form.group_count) {
      weight.fail("has the shape " + weight.format_shape() + ", which does not fit its geometry");
    }
    return {&form, weight.shape(0) / form.group_count, weight.shape(1), std::move(kernel), {}, 0, 0,
            false};
  }

  void launch(OrthogonalTask task, Dtype dtype, std::vector<OrthogonalLayer>& layers) const {
    const Kernels* const kernels = get_kernels({});
    if (!kernels || !kernels->orthogonalize)
      throw py::value_error("this back end has no l2 kernel");
    run_on_device({}, [&](const Context& context) {
      kernels->orthogonalize(context, dtype, layers, task, limits_);
    });
  }

  OrthogonalLimits limits_;
  std::map<int64_t, OrthogonalForm> forms_;
};

}  // namespace

void bind_orthogonal_plan(py::module_& module) {
  py::enum_<OrthogonalTask>(module, "OrthogonalTask")
      .value("RESTORE", OrthogonalTask::restore)
      .value("BOUND", OrthogonalTask::bound);
  py::class_<OrthogonalPlan>(module, "OrthogonalPlan")
      .def(py::init<py::handle>())
      .def("add_layer", &OrthogonalPlan::add_layer)
      .def("run", &OrthogonalPlan::run)
      .def("correct", &OrthogonalPlan::correct);
}

}  // namespace lipkern::python
