// GroupSort's permutation, from tensors.
#include "../bindings/backends.h"
#include "plans.h"

namespace lipkern::python {
namespace {

// None if no kernel takes the tensors as they are. `axis` is within range and divides into groups.
py::object permute_tensor(py::handle keys_object, py::handle values_object, int64_t size, int axis,
                          bool inverse) {
  const TensorView keys(keys_object, {"the input"}), values(values_object, {"the gradient"});
  const Kernels* const kernels = get_kernels(keys.device);
  const Dtype dtype = keys.dtype();
  values.require_device(keys.device);
  values.require_shape_of(keys);
  values.require_dtype(dtype);
  if (axis < 0 || axis >= keys.rank() || size < 1 || keys.shape(axis) % size != 0) {
    keys.fail("of shape " + keys.format_shape() + " does not split into these groups");
  }
  if (!kernels || size < 2 || size > kMaxGroupSize || keys.size == 0 || !keys.is_dense() ||
      !values.has_layout_of(keys)) {
    return py::none();
  }
  const int64_t inner = keys.stride(axis);
  py::object result = call_function(get_torch().empty_like, keys_object);
  const GroupPermutation permutation{keys.data,
                                     values.data,
                                     TensorView(result, {"the result"}).data,
                                     keys.size / size / inner,
                                     inner,
                                     int32_t(size),
                                     dtype,
                                     inverse};
  run_on_device(keys.device,
                [&](const Context& context) { kernels->permute_groups(context, permutation); });
  return result;
}

}  // namespace

void bind_group_sort(py::module_& module) { module.def("permute_groups", permute_tensor); }

}  // namespace lipkern::python
