#include "../plan/plans.h"
#include "backends.h"

PYBIND11_MODULE(_C, module) {
  using namespace lipkern::python;
  module.def("connect", connect_torch);
  bind_backends(module);
  bind_group_sort(module);
  bind_line_plan(module);
  bind_operator_plan(module);
  bind_orthogonal_plan(module);
  bind_plan_cache(module);
  bind_snapshot(module);
  bind_spectral_norm(module);
  bind_step_plan(module);
}
