// The l2 norms: checks their tensors for every back end, and runs the CPU's kernels.
#include <pybind11/stl.h>

#include "../bindings/backends.h"
#include "aliasing.h"
#include "plans.h"

namespace lipkern::python {
namespace {

// The checked descriptors of one call.
struct OperatorCall {
  std::vector<Operator> operators;
  std::vector<int64_t> irregular;  // Weights that are neither contiguous nor channels_last.
  bool has_overlap;                // Between regular weights that the call writes.
  Device device;
  Dtype dtype;
  const int64_t* step_count;
  bool skip;

  // int64 [layers][4]: the addresses of the weight, vector and block, and whether the weight is
  // channels_last. Triton's tables are rebuilt only when these change.
  py::bytes get_addresses() const {
    std::vector<int64_t> rows;
    for (const Operator& op : operators) {
      rows.insert(rows.end(),
                  {int64_t(op.weight), int64_t(op.vector), int64_t(op.block), op.channels_last});
    }
    return {reinterpret_cast<const char*>(rows.data()), sizeof(int64_t) * rows.size()};
  }

  // `config` is a LanczosConfig and `limits` a LanczosLimits. Returns the deferred layers.
  std::vector<int64_t> launch(py::handle config, py::handle limits, py::handle norms,
                              py::handle groups) const {
    const Kernels* kernels = get_kernels(device);
    if (!kernels || !kernels->lanczos) throw py::value_error("this back end has no l2 kernel");
    const auto get = [](py::handle owner, const char* name) {
      return owner.attr(name).cast<double>();
    };
    const py::object caps = config.attr("caps");
    std::vector<char> is_deferred(operators.size());
    const LanczosConfig native{
        *step_count,
        get(config, "jitter"),
        config.attr("schedule").cast<std::string>(),
        config.attr("max_iterations").cast<int>(),
        caps.is_none() ? std::vector<double>{} : caps.cast<std::vector<double>>(),
        get(config, "tolerance"),
        get(config, "max_overshoot"),
        get(config, "remainder_share"),
        get(config, "min_deferred_excess"),
        skip,
        {get(limits, "floor"),
         get(limits, "resolution"),
         get(limits, "growth"),
         get(limits, "max_remainder"),
         get(limits, "overshoot_share"),
         get(limits, "max_step"),
         get(limits, "block_jitter"),
         get(limits, "matrix_remainder_share"),
         get(limits, "refresh_jitter"),
         get(limits, "ridge"),
         get(limits, "max_shrinkage"),
         get(limits, "sign_resolution"),
         get(limits, "sign_error"),
         get(limits, "guaranteed_growth"),
         get(limits, "max_integer_error"),
         get(limits, "max_confirmed_excess"),
         get(limits, "max_overestimate"),
         int(get(limits, "squarings")),
         int(get(limits, "retry_iterations")),
         int(get(limits, "refresh_iterations")),
         int(get(limits, "max_block_clips"))},
        TensorView(norms, {"norms"}).data,
        TensorView(groups, {"groups"}).data,
        is_deferred.data()};
    run_on_device(device, [&](const Context& context) {
      kernels->lanczos(context, dtype, operators, native);
    });
    std::vector<int64_t> deferred;
    for (size_t i = 0; i < operators.size(); ++i) {
      if (is_deferred[i]) deferred.push_back(i);
    }
    return deferred;
  }
};

// Python creates it from the weights' own shapes, and keeps the gather tables alive.
class OperatorPlan {
 public:
  // `operator_object` is an Operator, and `gather` the address of its table or 0.
  void add_operator(py::handle operator_object, uintptr_t gather, bool can_defer) {
    const auto get = [](py::handle owner, const char* name) {
      return owner.attr(name).cast<int64_t>();
    };
    Operator& op = operators_.emplace_back();
    op.groups = get(operator_object, "groups");
    op.rows = get(operator_object, "rows");
    op.channels = get(operator_object, "channels");
    op.taps = get(operator_object, "taps");
    op.inputs = get(operator_object, "inputs");
    op.outputs = get(operator_object, "outputs");
    op.block_rows = get(operator_object, "block_rows");
    op.can_defer = can_defer;
    op.gather = reinterpret_cast<const int32_t*>(gather);
    op.axes.fill({1, 1, 1, 1});
    const py::tuple window = operator_object.attr("window");
    auto target = op.axes.end() - window.size();
    for (const py::handle item : window) {
      const py::object axis = item.attr("axis");
      *target++ = {get(axis, "taps"), get(axis, "stride"), get(axis, "dilation"),
                   get(item, "outputs")};
    }
  }

  // `blocks` is empty unless the call writes the weights.
  OperatorCall describe(const py::list& weights, const py::list& vectors, const py::list& blocks,
                        py::handle step_count_object, py::handle skip_object) {
    require_length("weights", weights.size(), operators_.size());
    require_length("vectors", vectors.size(), operators_.size());
    if (!blocks.empty()) require_length("blocks", blocks.size(), operators_.size());
    const TensorView first(weights[0], Name::of_layer("the weight", 0));
    const ScalarView skip(skip_object, {"skip"});
    OperatorCall call{
        operators_, {}, false, first.device, first.dtype(), nullptr, skip.scalar.value != 0};
    std::vector<Extent> extents, weight_extents;
    for (int64_t i = 0; i < int64_t(operators_.size()); ++i) {
      Operator& op = call.operators[i];
      const TensorView weight(PyList_GET_ITEM(weights.ptr(), i), Name::of_layer("the weight", i));
      const TensorView vector(PyList_GET_ITEM(vectors.ptr(), i), Name::of_layer("the vector", i));
      weight.require_device(call.device);
      weight.require_dtype(call.dtype);
      weight.require_size(op.groups * op.rows * op.channels * op.taps);
      vector.require_device(call.device);
      vector.require_dtype(get_compute_dtype(call.dtype));
      vector.require_size(op.groups * op.channels * op.inputs);
      vector.require_contiguous();
      if (vector.rank() != 2 || vector.shape(0) != op.groups) {
        vector.fail("must have a row per group");
      }
      op.weight = weight.data;
      op.vector = vector.data;
      op.channels_last = !weight.is_contiguous();
      const bool is_irregular = op.channels_last && !weight.is_channels_last();
      if (is_irregular) call.irregular.push_back(i);
      extents.push_back(get_extent(vector, i));
      if (blocks.empty()) continue;
      const TensorView block(PyList_GET_ITEM(blocks.ptr(), i), Name::of_layer("the block", i));
      block.require_device(call.device);
      block.require_dtype(vector.dtype());
      block.require_size(op.groups * op.block_rows * op.channels * op.taps);
      block.require_contiguous();
      op.block = block.data;
      extents.push_back(get_extent(block, i));
      if (!is_irregular) weight_extents.push_back(get_extent(weight, i));
    }
    call.has_overlap = !weight_check_.find_overlaps(std::move(weight_extents)).empty();
    for (const int64_t i : overlap_check_.find_overlaps(std::move(extents))) {
      Name::of_layer("the vector", i).throw_error(false, "overlaps another");
    }
    if (!step_count_object.is_none()) {
      const TensorView step_count(step_count_object, {"step_count"});
      step_count.require_int64();
      step_count.require_size(1);
      step_count.require_device(call.device);
      call.step_count = reinterpret_cast<const int64_t*>(step_count.data);
    }
    if (!skip_object.is_none() && skip.device != call.device) {
      throw py::value_error("skip must be on the weights' device");
    }
    return call;
  }

 private:
  static Extent get_extent(const TensorView& tensor, int64_t index) {
    return {tensor.data, tensor.data + tensor.size * get_element_size(tensor.dtype()), index};
  }

  std::vector<Operator> operators_;
  OverlapCheck overlap_check_, weight_check_;
};

}  // namespace

void bind_operator_plan(py::module_& module) {
  module.attr("MAX_ITERATIONS") = kMaxIterations;
  module.attr("MAX_BLOCK_ROWS") = kMaxBlockRows;
  py::class_<OperatorCall>(module, "OperatorCall")
      .def_readonly("irregular", &OperatorCall::irregular)
      .def_readonly("has_overlap", &OperatorCall::has_overlap)
      .def("get_addresses", &OperatorCall::get_addresses)
      .def("launch", &OperatorCall::launch);
  py::class_<OperatorPlan>(module, "OperatorPlan")
      .def(py::init())
      .def("add_operator", &OperatorPlan::add_operator)
      .def("describe", &OperatorPlan::describe);
}

}  // namespace lipkern::python
