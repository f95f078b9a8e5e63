#include "projection_plan.h"

#include <pybind11/stl.h>

#include <unordered_map>

#include "plans.h"

namespace lipkern::python {
namespace {

// The plans of `project_`, by the snapshot of their layers and options.
class PlanCache {
 public:
  explicit PlanCache(py::object kinds) : kinds_(std::move(kinds)) {}

  // `patterns` has each layer's tap patterns, None, or Ellipsis for a running variance. `norms` is
  // a template for the result.
  void store(py::handle layers, py::handle options, py::object plan, py::list patterns,
             py::object norms) {
    py::list tensors;
    const std::optional<std::string> key = create_key(layers, options, tensors);
    if (!key) return;
    if (entries_.size() == kMaxEntries) entries_.clear();
    py::list types;  // Alive, so that no other class takes their addresses.
    for (const py::handle layer : list_layers(layers)) types.append(py::type::of(layer));
    entries_[*key] = {plan, &plan.cast<LinePlan&>(), patterns, norms, types};
  }

  // Returns the norms, or None if no stored plan serves these arguments.
  py::object run(py::handle layers, py::handle max_norm, py::handle options) const {
    py::list tensors, weights, extras;
    const std::optional<std::string> key = create_key(layers, options, tensors);
    const auto found = key ? entries_.find(*key) : entries_.end();
    if (found == entries_.end()) return py::none();
    const Entry entry = found->second;  // Another thread may clear the cache.
    const std::optional<Caps> caps = read_max_norm(max_norm, entry.patterns.size());
    if (!caps) return py::none();
    size_t next = 0;
    for (const py::handle extra : entry.patterns) {
      weights.append(tensors[next++]);
      extras.append(extra.ptr() == Py_Ellipsis ? PyList_GET_ITEM(tensors.ptr(), next++) : extra);
    }
    const py::object norms = call_function(get_torch().empty_like, entry.norms);
    if (!entry.plan->describe(weights, extras, caps, norms, py::none(), py::none()).launch()) {
      return py::none();
    }
    call_function(get_torch().increment_version, weights);
    return norms;
  }

 private:
  static constexpr size_t kMaxEntries = 1024;

  struct Entry {
    py::object owner;
    LinePlan* plan;
    py::list patterns;
    py::object norms, types;
  };

  static bool is_sequence(py::handle object) {
    return PyList_Check(object.ptr()) || PyTuple_Check(object.ptr());
  }

  static std::vector<py::handle> list_layers(py::handle layers) {
    if (!is_sequence(layers)) return {layers};
    PyObject** const items = PySequence_Fast_ITEMS(layers.ptr());
    return {items, items + PySequence_Fast_GET_SIZE(layers.ptr())};
  }

  // Positive Python numbers only. Python converts or refuses any other.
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

  std::optional<std::string> create_key(py::handle layers, py::handle options,
                                        py::list& tensors) const {
    Snapshot snapshot(kinds_, 256);
    snapshot.add_value(options);
    snapshot.add_value(py::bool_(is_sequence(layers)));
    for (const py::handle layer : list_layers(layers)) {
      if (!snapshot.add_layer(layer, tensors)) return std::nullopt;
    }
    // A stream's first call runs in Python, which orders it after the upload of the tap patterns.
    snapshot.add_current_stream();
    return snapshot.release_bytes();
  }

  py::object kinds_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace

std::optional<std::string> ProjectionPlan::take_snapshot(py::handle model) const {
  Snapshot snapshot(kinds_, bytes_ ? bytes_->size() : 0);
  snapshot.add_model(model, is_exhaustive_);
  snapshot.add_ties(tie_check_);
  return snapshot.release_bytes();
}

bool ProjectionPlan::matches(py::handle model) const {
  return bytes_ && take_snapshot(model) == bytes_;
}

LineCall ProjectionPlan::describe(const py::tuple& arguments, py::handle skip) {
  return arguments[0].cast<LinePlan&>().describe(get_weights(arguments), arguments[2],
                                                 read_caps(arguments[3]), arguments[4],
                                                 arguments[5], skip);
}

std::optional<bool> ProjectionPlan::run(py::handle model, py::handle arguments,
                                        py::handle skip) const {
  if (!matches(model)) return std::nullopt;
  if (arguments.is_none()) return false;
  const auto fields = py::reinterpret_borrow<py::tuple>(arguments);
  if (!describe(fields, skip).launch()) return false;
  call_function(get_torch().increment_version, get_weights(fields));
  return true;
}

void bind_projection_plan(py::module_& module) {
  py::class_<ProjectionPlan>(module, "ProjectionPlan")
      .def(py::init<py::object, py::handle, bool>())
      .def("matches", &ProjectionPlan::matches)
      .def("run", &ProjectionPlan::run);
  py::class_<PlanCache>(module, "PlanCache")
      .def(py::init<py::object>())
      .def("store", &PlanCache::store)
      .def("run", &PlanCache::run);
}

}  // namespace lipkern::python
