#include "line_plan.h"

#include <pybind11/stl.h>

#include <cfloat>

#include "plans.h"

namespace lipkern::python {
namespace {

// Fills in the layer's shape. False if the kernels do not support this layout.
bool describe_sum(Layer& layer, const LinePlan::Entry& entry, const TensorView& weight,
                  py::handle variance_object, py::handle patterns_object) {
  if (weight.rank() != entry.rank) {
    weight.fail("must have " + std::to_string(entry.rank) + " dimensions, got " +
                weight.format_shape());
  }
  if (weight.shape(0) % entry.groups != 0) {
    weight.fail("of shape " + weight.format_shape() + " does not split into " +
                std::to_string(entry.groups) + " groups");
  }
  layer.sum = entry.sum;
  layer.eps = entry.eps;
  layer.squares = entry.squares;
  layer.rows = weight.shape(0);

  if (entry.sum == Sum::diagonal) {
    const TensorView variance(variance_object, Name::of_layer("the running variance", layer.slot));
    variance.require_device(weight.device);
    variance.require_shape_of(weight);
    layer.variances = variance.data;
    layer.variance_dtype = variance.dtype();
    return weight.is_contiguous() && variance.is_contiguous();
  }

  if (entry.sum == Sum::all) {
    layer.rows = 1;
    layer.channels = weight.size;
    return weight.is_dense();
  }

  int64_t taps = 1;
  for (int axis = 2; axis < entry.rank; ++axis) taps *= weight.shape(axis);
  if (taps > INT32_MAX) weight.fail("has more than 2**31 kernel taps");
  layer.channels = weight.shape(1);
  layer.channels_last = !weight.is_contiguous();

  if (entry.rank == 2 && layer.channels_last) {  // A transposed matrix's rows are columns.
    std::swap(layer.rows, layer.channels);
    layer.sum = entry.sum == Sum::rows ? Sum::columns : Sum::rows;
    layer.channels_last = false;
    return weight.is_dense();
  }
  if (entry.sum == Sum::rows) {
    layer.channels *= taps;
  } else {
    layer.groups = entry.groups;
    layer.rows /= entry.groups;
    if (!patterns_object.is_none()) {
      const TensorView patterns(patterns_object, Name::of_layer("the tap patterns", layer.slot));
      layer.pattern_table = reinterpret_cast<const TapCount*>(patterns.data);
      layer.patterns = int32_t(patterns.shape(0));
      layer.pattern_length = int32_t(patterns.shape(1));
      layer.disjoint_patterns = entry.disjoint_patterns;
    }
    if (layer.channels_last && !layer.pattern_table) {  // Taps are then additional rows.
      layer.rows *= taps;
    } else {
      layer.taps = int32_t(taps);
      if (!layer.pattern_table) layer.pattern_length = layer.taps;
    }
  }
  return weight.is_contiguous() || weight.is_channels_last();
}

// Rewrites the columns of a depthwise or one-row layer in a form that has longer runs.
void simplify_columns(Layer& layer) {
  if (layer.sum != Sum::columns) return;
  if (layer.rows == 1 && !layer.channels_last) layer.channels *= std::exchange(layer.groups, 1);
  if (layer.pattern_table || (layer.channels != 1 && (layer.rows != 1 || layer.taps == 1))) return;
  layer.sum = Sum::rows;
  const int64_t line_length = layer.rows * layer.taps;
  layer.rows = std::exchange(layer.groups, 1) * layer.channels;
  layer.channels = line_length;
  layer.taps = layer.pattern_length = 1;
}

double get_largest_value(Dtype dtype) {
  return dtype == Dtype::float16    ? 0x1.ffcp15
         : dtype == Dtype::bfloat16 ? 0x1.fep127
         : dtype == Dtype::float32  ? FLT_MAX
                                    : DBL_MAX;
}

// `caps` is None, a list of numbers, or a CapTable.
std::optional<Caps> read_caps(py::handle caps) {
  if (caps.is_none()) return std::nullopt;
  const bool is_table = PyList_Check(caps.ptr()) && !PyList_CheckExact(caps.ptr());
  return Caps{caps.cast<std::vector<double>>(),
              is_table ? get_attribute(caps, LK_NAME("tensor")) : py::object()};
}

}  // namespace

LineCall LinePlan::describe(const py::list& weights, const py::list& variances,
                            const py::list& patterns, const std::optional<Caps>& caps,
                            py::handle norms_object, py::handle counts_object,
                            py::handle skip_object, bool measure) {
  const size_t count = weights.size();
  if (entries_) require_length("weights", count, entries_->size());
  if (entries_) require_length("variances", variances.size(), count);
  if (entries_) require_length("patterns", patterns.size(), count);
  if (caps) require_length("caps", caps->values.size(), count);

  const TensorView norms(norms_object, {"norms"});
  norms.require_size(int64_t(count));
  norms.require_contiguous();
  const ScalarView skip(skip_object, {"skip"});
  if (!skip.is_readable_on(norms.device)) {
    throw py::value_error("skip must be on the weights' device");
  }
  LineCall call{norms.device,
                std::vector<Layer>(count),
                {norms.data, norms.dtype(), entries_ && measure, caps ? method_ : Method::none,
                 nullptr, skip.scalar, nullptr},
                {}};
  if (!counts_object.is_none()) {
    const TensorView counts(counts_object, {"counts"});
    counts.require_int64();
    counts.require_size(2 * int64_t(count));
    counts.require_contiguous();
    counts.require_device(norms.device);
    call.projection.counts = reinterpret_cast<int64_t*>(counts.data);
  }
  if (caps && caps->tensor && get_kernels(norms.device)) {
    const TensorView table(caps->tensor, {"caps"});
    table.require_dtype(Dtype::float64);
    table.require_size(int64_t(count));
    table.require_contiguous();
    table.require_device(norms.device);
    call.projection.caps = reinterpret_cast<const double*>(table.data);
  }

  const Kernels* kernels = get_kernels(norms.device);
  std::vector<Extent> extents;
  extents.reserve(count);
  for (int64_t i = 0; i < int64_t(count); ++i) {
    const TensorView weight(PyList_GET_ITEM(weights.ptr(), i), Name::of_layer("the weight", i));
    weight.require_device(norms.device);
    Layer& layer = call.layers[i];
    layer.weight = weight.data;
    layer.dtype = weight.dtype();
    layer.slot = int32_t(i);
    layer.groups = layer.channels = layer.taps = layer.patterns = layer.pattern_length = 1;
    layer.rows = weight.size;
    const bool is_regular =
        entries_ ? describe_sum(layer, (*entries_)[i], weight, PyList_GET_ITEM(variances.ptr(), i),
                                PyList_GET_ITEM(patterns.ptr(), i))
                 : weight.is_dense();
    simplify_columns(layer);
    const bool is_too_large = layer.taps > kMaxTaps || layer.patterns > kMaxPatterns;
    if (!is_regular || !kernels || is_too_large) call.unsupported.push_back(i);
    if (!caps) continue;

    layer.cap = caps->values[i];
    if (!(layer.cap > 0)) {
      Name::of_layer("the cap", i)
          .throw_error(false,
                       "must be positive, got " + std::string(py::repr(py::float_(layer.cap))));
    }
    layer.equality = equality_;
    if (equality_ && layer.cap > get_largest_value(layer.dtype)) {
      Name::of_layer("the cap", i)
          .throw_error(false, "must be finite in the weight's dtype with equality=True, got " +
                                  std::string(py::repr(py::float_(layer.cap))));
    }
    if (!is_regular) weight.require_no_self_overlap();
    if (kernels && is_regular) {
      extents.push_back(
          {weight.data, weight.data + weight.size * get_element_size(layer.dtype), i});
    }
  }
  if (extents.size() > 1) {
    for (const int64_t i : overlap_check_.find_overlaps(std::move(extents))) {
      call.unsupported.push_back(i);
    }
  }
  return call;
}

LineCall describe_lines(py::handle arguments, py::handle skip, bool measure) {
  const auto to_list = [](py::handle object) { return py::reinterpret_borrow<py::object>(object); };
  return LK_FIELD(arguments, "plan")
      .cast<LinePlan&>()
      .describe(to_list(LK_FIELD(arguments, "weights")), to_list(LK_FIELD(arguments, "variances")),
                to_list(LK_FIELD(arguments, "patterns")), read_caps(LK_FIELD(arguments, "caps")),
                LK_FIELD(arguments, "norms"), LK_FIELD(arguments, "counts"), skip, measure);
}

bool LineCall::launch() const {
  if (!unsupported.empty()) return false;
  if (layers.empty()) return true;
  const Kernels* kernels = get_kernels(device);
  run_on_device(device,
                [&](const Context& context) { kernels->project(context, layers, projection); });
  return true;
}

bool LineCall::reflect(const py::list& weights, const py::list& starts, const py::list& momenta,
                       const py::list& preconditioners, const py::list& noise_variances) const {
  if (!unsupported.empty()) return false;
  std::vector<ReflectedLayer> tasks;
  for (size_t i = 0; i < layers.size(); ++i) {
    const TensorView weight(weights[i], Name::of_layer("the weight", i));
    weight.require_dtype(get_compute_dtype(weight.dtype()));
    const auto get_data = [&](py::handle object) -> void* {
      if (object.is_none()) return nullptr;
      const TensorView state(object, Name::of_layer("the sampler's state", i));
      state.require_device(device);
      state.require_dtype(weight.dtype());
      state.require_shape_of(weight);
      if (!state.has_layout_of(weight)) state.fail("must have the strides of the weight");
      return state.data;
    };
    const ScalarView variance(noise_variances[i], {"the noise's variance"});
    if (!variance.is_readable_on(device)) weight.fail("is not on the device of lr and temperature");
    tasks.push_back({layers[i], get_data(starts[i]), get_data(momenta[i]),
                     get_data(preconditioners[i]), variance.scalar});
  }
  run_on_device(device, [&](const Context& context) {
    get_kernels(device)->reflect(context, tasks, projection.caps);
  });
  return true;
}

void bind_line_plan(py::module_& module) {
  py::enum_<Sum>(module, "Sum")
      .value("ROWS", Sum::rows)
      .value("COLUMNS", Sum::columns)
      .value("DIAGONAL", Sum::diagonal)
      .value("ALL", Sum::all);
  py::enum_<Method>(module, "Method")
      .value("RESCALE", Method::rescale)
      .value("NEAREST", Method::nearest);
  py::class_<LinePlan::Entry>(module, "LineEntry")
      .def(py::init<Sum, int, int64_t, double, bool, bool>(), py::arg("sum"), py::arg("rank"),
           py::arg("groups"), py::arg("eps"), py::arg("squares"), py::arg("disjoint_patterns"));
  py::class_<LineCall>(module, "LineCall")
      .def_readonly("unsupported", &LineCall::unsupported)
      .def("launch", &LineCall::launch)
      .def("reflect", &LineCall::reflect);
  py::class_<LinePlan>(module, "LinePlan")
      .def(py::init<std::optional<std::vector<LinePlan::Entry>>, Method, bool>());
  module.def("project_lines", [](py::handle arguments, py::handle skip) {
    if (!describe_lines(arguments, skip).launch()) return false;
    call_function(get_torch().increment_version, LK_FIELD(arguments, "weights"));
    return true;
  });
  module.def("describe_lines", describe_lines, py::arg("arguments"), py::arg("skip") = py::none(),
             py::arg("measure") = true);
}

}  // namespace lipkern::python
