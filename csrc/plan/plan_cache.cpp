// Lets a repeated call of `project_` skip the analysis of its layers.
#include <pybind11/stl.h>

#include <unordered_map>

#include "line_plan.h"
#include "plans.h"
#include "snapshot.h"

namespace lipkern::python {
namespace {

// The plans of `project_`, by the snapshot of their layers and options.
class PlanCache {
 public:
  explicit PlanCache(py::object kinds) : kinds_(std::move(kinds)) {}

  // `plan` is a FunctionalPlan.
  void store(py::handle layers, py::handle options, py::object plan) {
    py::list weights, variances;
    const std::optional<std::string> key = create_key(layers, options, weights, variances);
    if (!key) return;
    if (entries_.size() == kMaxEntries) entries_.clear();
    py::list types;  // The references keep other classes from taking their addresses.
    for (const py::handle layer : list_layers(layers)) types.append(py::type::of(layer));
    const py::object line_plan = plan.attr("line_plan");
    entries_[*key] = {plan, line_plan.is_none() ? nullptr : &line_plan.cast<LinePlan&>(), types};
  }

  // Returns the norms, or None if no stored plan serves these arguments.
  py::object run(py::handle layers, py::handle max_norm, py::handle options) const {
    py::list weights, variances;
    const std::optional<std::string> key = create_key(layers, options, weights, variances);
    const auto found = key ? entries_.find(*key) : entries_.end();
    if (found == entries_.end()) return py::none();
    const auto [plan, line_plan, types] = found->second;  // Another thread may clear the cache.
    const std::optional<Caps> caps = read_max_norm(max_norm, weights.size());
    if (!caps) return py::none();
    if (line_plan) {
      const py::list patterns = get_attribute(plan, LK_NAME("patterns"));
      const py::object norms =
          call_function(get_torch().empty_like, get_attribute(plan, LK_NAME("norms")));
      if (line_plan->describe(weights, variances, patterns, caps, norms, py::none(), py::none())
              .launch()) {
        call_function(get_torch().increment_version, weights);
        return norms;
      }
    }
    return get_attribute(plan, LK_NAME("project_"))(weights, variances, caps->values);
  }

 private:
  static constexpr size_t kMaxEntries = 1024;

  struct Entry {
    py::object plan;
    LinePlan* line_plan;
    py::object types;
  };

  static bool is_sequence(py::handle object) {
    return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  }

  static std::vector<py::handle> list_layers(py::handle layers) {
    if (!is_sequence(layers)) return {layers};
    PyObject** const items = PySequence_Fast_ITEMS(layers.ptr());
    return {items, items + PySequence_Fast_GET_SIZE(layers.ptr())};
  }

  // Takes only positive Python numbers. Python converts or refuses any other.
  static std::optional<Caps> read_max_norm(py::handle max_norm, size_t count) {
    std::vector<double> caps;
    for (const py::handle cap : list_layers(max_norm)) {
      if (!PyFloat_CheckExact(cap.ptr()) && !PyLong_CheckExact(cap.ptr())) return std::nullopt;
      caps.push_back(cap.cast<double>());
      if (!(caps.back() > 0)) return std::nullopt;
    }
    if (!is_sequence(max_norm)) caps.resize(count, caps[0]);
    if (caps.size() != count) return std::nullopt;
    return Caps{std::move(caps), {}};
  }

  std::optional<std::string> create_key(py::handle layers, py::handle options, py::list& weights,
                                        py::list& variances) const {
    Snapshot snapshot(kinds_, 256);
    snapshot.add_value(options);
    snapshot.add_value(py::bool_(is_sequence(layers)));
    for (const py::handle layer : list_layers(layers)) {
      if (!snapshot.add_layer(layer, weights, variances)) return std::nullopt;
    }
    // A stream's first call runs in Python, which orders it after the upload of the tap patterns.
    snapshot.add_current_stream();
    return snapshot.release_bytes();
  }

  py::object kinds_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace

void bind_plan_cache(py::module_& module) {
  py::class_<PlanCache>(module, "PlanCache")
      .def(py::init<py::object>())
      .def("store", &PlanCache::store)
      .def("run", &PlanCache::run);
}

}  // namespace lipkern::python
