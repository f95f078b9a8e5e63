// Plans turn tensors into the kernels' descriptors. Each checks all of its tensors, on every call,
// before any kernel runs, so no plan keeps an address from one call to the next.
#pragma once

#include "../bindings/torch_api.h"

namespace lipkern::python {

void bind_group_sort(py::module_& module);
void bind_line_plan(py::module_& module);
void bind_operator_plan(py::module_& module);
void bind_orthogonal_plan(py::module_& module);
void bind_plan_cache(py::module_& module);
void bind_snapshot(py::module_& module);
void bind_spectral_norm(py::module_& module);
void bind_step_plan(py::module_& module);

}  // namespace lipkern::python
