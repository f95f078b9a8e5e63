// An optimiser step: from an optimiser's own groups and state, or from the op's flat lists.
#include <pybind11/stl.h>

#include <span>
#include <unordered_map>

#include "../bindings/backends.h"
#include "aliasing.h"
#include "line_plan.h"
#include "plans.h"
#include "scalar_copies.h"
#include "snapshot.h"

namespace lipkern::python {
namespace {

// A parameter group's RuleConfig, which Python has validated.
struct Group {
  Group(py::handle config, int rule_index)
      : lr(get_attribute(config, LK_NAME("lr")), {"lr"}),
        noise_level(get_attribute(config, LK_NAME("noise_level")), {"sigma or temperature"}),
        state_names(get_attribute(config, LK_NAME("state_names"))),
        residual_name(get_attribute(config, LK_NAME("residual_name"))) {
    const auto get = [&](const char* name) { return config.attr(name).cast<double>(); };
    const py::object seed = get_attribute(config, LK_NAME("seed"));
    options = {lr.scalar,
               noise_level.scalar,
               get("weight_decay"),
               get("noise_eps"),
               seed.is_none() ? 0 : PyLong_AsUnsignedLongLongMask(seed.ptr()),
               get("maximize") != 0,
               get("decoupled_weight_decay") != 0,
               {}};
    // With a 16-bit parameter, a rule also uses the slot of any residual.
    has_kernel = with_rule<BFloat16>(rule_index, [&]<class Rule>() {
      std::ranges::transform(Rule::kOptions, options.rule_options, get);
      const Rule rule = options.create_rule<Rule>({1, 0, 0, 0});
      size_t count = 0;
      for (int slot = 0; slot < kSlots; ++slot) {
        if (rule.uses_slot(slot)) slots[count++] = slot;
      }
      require_length("state_names", state_names.size(), count - Rule::kHasResidual);
      if (residual_name.is_none() == Rule::kHasResidual) {
        throw py::value_error("residual_name must be set if and only if the rule has a residual");
      }
    });
  }

  // Counts the buffers of `state_names`, and any residual.
  size_t count_buffers(Dtype dtype) const {
    return state_names.size() + (!residual_name.is_none() && get_element_size(dtype) == 2);
  }

  // False unless `state` has each of `state_names` as a plain tensor. Adds any residual.
  bool find_buffers(py::handle state, std::vector<py::handle>& buffers) const {
    buffers.clear();
    for (const py::handle name : state_names) buffers.push_back(find_item(state, name));
    const py::handle residual = residual_name.is_none() ? nullptr : find_item(state, residual_name);
    if (residual) buffers.push_back(residual);
    return std::ranges::all_of(buffers, [](py::handle x) { return x && is_plain_tensor(x); });
  }

  ScalarView lr, noise_level;
  py::list state_names;
  py::object residual_name;
  StepGroup options;
  int slots[kSlots];  // The slot of each state name.
  bool has_kernel;
};

constexpr size_t kNoJob = SIZE_MAX;

// The descriptors of one call.
class StepBuilder {
 public:
  StepBuilder(const std::string& rule, const py::list& configs, py::handle grad_scale,
              py::handle found_inf)
      : rule_index_(get_rule_index(rule.c_str())),
        grad_scale_(grad_scale, {"grad_scale"}, 1),
        found_inf_(found_inf, {"found_inf"}) {
    for (const py::handle config : configs) groups.emplace_back(config, rule_index_);
  }

  // Checks one parameter's tensors. False if no kernel takes them as they are.
  bool add_job(size_t group_index, int64_t index, int64_t offset, py::handle param_object,
               py::handle grad_object, py::handle step_object, std::span<const py::handle> states) {
    const Group& group = groups[group_index];
    const TensorView param(param_object, {"parameter", index});
    const Dtype dtype = param.dtype();
    bool is_regular = param.is_dense();
    if (!is_regular) param.require_no_self_overlap();
    const auto check_companion = [&](const TensorView& tensor) {
      tensor.require_device(param.device);
      tensor.require_shape_of(param);
      is_regular = is_regular && tensor.has_layout_of(param);
      return tensor.data;
    };

    StepJob job{param.data,           nullptr, {},   nullptr, param.size, offset, uint32_t(index),
                int32_t(group_index), -1,      dtype};
    const TensorView grad(grad_object, {"the gradient of parameter", index});
    job.grad = check_companion(grad);
    job.grad_dtype = grad.dtype();
    const size_t buffer_count = group.count_buffers(dtype);
    if (states.size() < buffer_count) param.fail("has no residual");
    for (size_t k = 0; k < buffer_count; ++k) {
      const TensorView state(states[k], {"the state of parameter", index});
      state.require_dtype(get_compute_dtype(dtype));
      char* const data = check_companion(state);
      if (!is_regular) state.require_no_self_overlap();
      if (group.has_kernel) job.state[group.slots[k]] = data;
    }
    const TensorView step(step_object, {"the step count of parameter", index});
    step.require_dtype(Dtype::float64);
    step.require_size(1);
    const Kernels* const kernels = get_kernels(param.device);
    if (kernels) step.require_device(param.device);
    job.step = reinterpret_cast<double*>(step.data);

    const bool is_supported = is_regular && kernels && group.has_kernel;
    if (is_supported) {
      extents.push_back({param.data, param.data + param.size * get_element_size(dtype),
                         int64_t(entries_.size())});
    }
    entries_.push_back({job, param.device, dtype, is_supported});
    return is_supported;
  }

  void reserve(size_t count) {
    entries_.reserve(count);
    extents.reserve(count);
  }
  int64_t get_last_size() const { return entries_.back().job.size; }

  py::handle get_found_inf(const Device& device) { return copies_.get_object(found_inf_, device); }

  void exclude_job(int64_t position) { entries_[position].is_pending = false; }

  // Gives each of the call's layers to the job that updates its weight, and leaves the others in
  // `call`. Consecutive layers that make up one parameter, such as an LSTM's gates, share its job.
  // `positions` has each layer's job at the last step, which is tried first.
  void fuse_layers(LineCall& call, std::vector<size_t>& positions) {
    std::unordered_map<const void*, size_t> by_address;
    positions.resize(call.layers.size());
    projection_ = call.projection;
    layers_.swap(call.layers);
    for (size_t i = 0; i < layers_.size();) {
      int parts = count_parts(positions[i], i, call.device);
      if (parts == 0) {
        for (size_t j = by_address.empty() ? 0 : entries_.size(); j < entries_.size(); ++j) {
          by_address[entries_[j].job.param] = j;
        }
        const auto found = by_address.find(layers_[i].weight);
        positions[i] = found == by_address.end() ? kNoJob : found->second;
        parts = count_parts(positions[i], i, call.device);
      }
      if (parts == 0) {
        positions[i] = kNoJob;
        call.layers.push_back(layers_[i++]);
        continue;
      }
      entries_[positions[i]].job.layer = int32_t(i);
      entries_[positions[i]].parts = parts;
      std::fill_n(positions.begin() + i, parts, size_t{positions[i]});
      i += parts;
    }
  }

  // One call of the kernel for each device and dtype.
  void launch() {
    Step step{rule_index_, {}, {}, {}, {}, {}, {}, projection_};
    step.layers.reserve(layers_.size());
    for (const Group& group : groups) step.groups.push_back(group.options);
    step.jobs.reserve(entries_.size());
    for (auto first = entries_.begin(); first != entries_.end(); ++first) {
      if (!first->is_pending) continue;
      step.dtype = first->dtype;
      step.grad_scale = copies_.get_scalar(grad_scale_, first->device);
      step.found_inf = copies_.get_scalar(found_inf_, first->device);
      step.jobs.clear();
      step.layers.clear();
      for (auto entry = first; entry != entries_.end(); ++entry) {
        if (!entry->is_pending || entry->device != first->device || entry->dtype != step.dtype) {
          continue;
        }
        const size_t group = entry->job.group;
        step.groups[group].lr = copies_.get_scalar(groups[group].lr, entry->device);
        step.groups[group].noise_level =
            copies_.get_scalar(groups[group].noise_level, entry->device);
        append_jobs(*entry, step);
        entry->is_pending = false;
      }
      const Kernels* const kernels = get_kernels(first->device);
      run_on_device(first->device,
                    [&](const Context& context) { kernels->langevin_step(context, step); });
    }
  }

  std::vector<Group> groups;
  std::vector<Extent> extents;

 private:
  struct Entry {
    StepJob job;
    Device device;
    Dtype dtype;
    bool is_pending;
    int parts = 0;  // The layers from `job.layer` on that make up the parameter.
  };

  // How many layers from `first` on make up the parameter at `position`, or 0 if they do not.
  int count_parts(size_t position, size_t first, const Device& device) const {
    if (position >= entries_.size() || entries_[position].device != device) return 0;
    const Entry& entry = entries_[position];
    const char* const param = static_cast<const char*>(entry.job.param);
    int64_t size = 0;
    for (size_t i = first; i < std::min(layers_.size(), first + kMaxJobParts); ++i) {
      const Layer& layer = layers_[i];
      const char* const expected = param + size * get_element_size(entry.dtype);
      if (layer.weight != expected || layer.dtype != entry.dtype || layer.size() == 0) break;
      if ((size += layer.size()) == entry.job.size) return int(i - first + 1);
    }
    return 0;
  }

  // The whole parameter, or one job for each of its layers.
  void append_jobs(const Entry& entry, Step& step) const {
    StepJob job = entry.job;
    if (entry.parts == 0) step.jobs.push_back(job);
    for (int part = 0; part < entry.parts; ++part) {
      job.layer = int32_t(step.layers.size());
      job.size = step.layers.emplace_back(layers_[entry.job.layer + part]).size();
      step.jobs.push_back(job);

      const auto advance = [&](const void* data, Dtype dtype) -> void* {
        return data ? static_cast<char*>(const_cast<void*>(data)) +
                          job.size * get_element_size(dtype)
                    : nullptr;
      };
      job.param = advance(job.param, entry.dtype);
      job.grad = advance(job.grad, job.grad_dtype);
      for (void*& state : job.state) state = advance(state, get_compute_dtype(entry.dtype));
      job.offset += job.size;
      job.step = nullptr;
    }
  }

  int rule_index_;
  ScalarView grad_scale_, found_inf_;
  ScalarCopies copies_;
  std::vector<Entry> entries_;
  std::vector<Layer> layers_;
  Projection projection_{};
};

// Returns the positions of the parameters that were checked but not updated: those that no kernel
// takes as they are, and those that share memory with an earlier one.
std::vector<int64_t> step_tensors(std::string rule, const py::list& configs,
                                  const std::vector<int64_t>& group_sizes, const py::list& params,
                                  const py::list& grads, const py::list& steps,
                                  const std::vector<py::handle>& states,
                                  const std::vector<int64_t>& indices,
                                  const std::vector<int64_t>& offsets, py::handle grad_scale,
                                  py::handle found_inf) {
  StepBuilder builder(rule, configs, grad_scale, found_inf);
  require_length("group_sizes", group_sizes.size(), configs.size());
  size_t param_count = 0;
  for (size_t group = 0; group < group_sizes.size(); ++group) {
    param_count += std::min(size_t(group_sizes[group]), params.size() + 1);
  }
  if (param_count != params.size()) {
    throw py::value_error("group_sizes must add up to the number of params");
  }
  require_length("grads", grads.size(), param_count);
  require_length("steps", steps.size(), param_count);
  require_length("indices", indices.size(), param_count);
  require_length("offsets", offsets.size(), param_count);

  std::vector<size_t> starts = {0};  // Where each parameter's buffers start in `states`.
  for (size_t group = 0, i = 0; group < group_sizes.size(); ++group) {
    for (const size_t end = i + group_sizes[group]; i < end; ++i) {
      const TensorView param(params[i], {"parameter", indices[i]});
      starts.push_back(starts[i] + builder.groups[group].count_buffers(param.dtype()));
    }
  }
  require_length("states", states.size(), starts.back());

  std::vector<int64_t> unsupported;
  for (size_t group = 0, i = 0; group < group_sizes.size(); ++group) {
    for (const size_t end = i + group_sizes[group]; i < end; ++i) {
      if (indices[i] >> 32 != 0) throw py::value_error("indices must be in [0, 2**32)");
      if (offsets[i] >> 48 != 0) throw py::value_error("offsets must be in [0, 2**48)");
      if (!builder.add_job(group, indices[i], offsets[i], params[i], grads[i], steps[i],
                           {states.data() + starts[i], states.data() + starts[i + 1]})) {
        unsupported.push_back(int64_t(i));
      }
    }
  }
  OverlapCheck check;
  for (const int64_t position : check.find_overlaps(std::move(builder.extents))) {
    builder.exclude_job(position);
    unsupported.push_back(position);
  }
  builder.launch();
  return unsupported;
}

// Looks up each parameter's state. Hashing a tensor runs Python code, but the entries are mostly
// in the order in which they are requested.
class StateCursor {
 public:
  explicit StateCursor(const py::dict& states) : states_(states) {}

  py::handle find(py::handle param) {
    PyObject *key, *value;
    Py_ssize_t next = position_;
    if (!PyDict_Next(states_.ptr(), &next, &key, &value) || key != param.ptr()) {
      return find_item(states_, param);
    }
    position_ = next;
    return value;
  }

 private:
  py::handle states_;
  Py_ssize_t position_ = 0;
};

// Whether `step` is the tensor in a StepRecord, and has not been written since it was recorded.
bool matches_record(py::handle step, py::handle record) {
  return step && step.is(LK_FIELD(record, "step")) &&
         get_version(step).equal(LK_FIELD(record, "version"));
}

class StepPlan {
 public:
  // Updates all parameters that have a gradient, or none if any needs Python: its state is missing
  // or was edited, or no kernel takes its tensors as they are.
  // Returns whether `fusion`, a Fusion or None, ran as part of the step; nothing if no step ran.
  std::optional<bool> run(std::string rule, const py::list& configs, const py::list& param_groups,
                          const py::dict& states, const py::list& records,
                          const std::vector<int64_t>& indices, py::handle grad_scale,
                          py::handle found_inf, py::handle fusion) {
    StepBuilder builder(rule, configs, grad_scale, found_inf);
    builder.reserve(records.size());
    py::list params;
    std::vector<py::object> grads;  // Alive while the kernels run without the GIL.
    StateCursor cursor(states);
    std::vector<py::handle> buffers;
    size_t parameter_count = 0;
    for (size_t group = 0; group < builder.groups.size(); ++group) {
      const py::list members = param_groups[group][LK_NAME("params")];
      for (const py::handle param : members) {
        const size_t position = parameter_count++;
        py::object grad = get_attribute(param, LK_NAME("grad"));
        if (grad.is_none()) continue;
        if (position >= records.size() || (!indices.empty() && position >= indices.size()))
          return {};
        const py::handle state = cursor.find(param), step = find_item(state, LK_NAME("step"));
        const py::handle record = PyList_GET_ITEM(records.ptr(), position);
        if (record.is_none() || !matches_record(step, record)) return {};
        if (!is_plain_tensor(param) || !is_plain_tensor(grad)) return {};
        try {
          const int64_t index = indices.empty() ? int64_t(position) : indices[position];
          if (!builder.groups[group].find_buffers(state, buffers)) return {};
          if (!builder.add_job(group, index, 0, param, grad, step, buffers)) return {};
        } catch (const py::builtin_exception&) {
          return {};  // Python converts the state, or raises the error.
        }
        // DLPack drops the flag of a lazily negated view, such as z.conj().imag. Such a view has
        // gaps, and so has already been refused, unless it has one element.
        if (builder.get_last_size() == 1 && call_predicate(grad, LK_NAME("is_neg"))) return {};
        params.append(param);
        grads.push_back(std::move(grad));
      }
    }
    if (!overlap_check_.find_overlaps(std::move(builder.extents)).empty()) return {};
    std::optional<LineCall> call = describe_fusion(fusion, builder);
    if (call) {
      builder.fuse_layers(*call, layer_positions_);
      const py::list weights =
          py::reinterpret_borrow<py::list>(LK_FIELD(LK_FIELD(fusion, "arguments"), "weights"));
      for (size_t i = 0; i < layer_positions_.size(); ++i) {
        PyObject* const weight = PyList_GET_ITEM(weights.ptr(), i);
        const size_t job = layer_positions_[i];
        if (job == kNoJob || PyList_GET_ITEM(params.ptr(), job) != weight) params.append(weight);
      }
    }
    builder.launch();
    if (call) call->launch();
    call_function(get_torch().increment_version, params);
    return call.has_value();
  }

 private:
  static std::optional<LineCall> describe_fusion(py::handle fusion, StepBuilder& builder) {
    if (fusion.is_none()) return {};
    const py::handle snapshot = LK_FIELD(fusion, "snapshot");
    if (!snapshot.cast<const ModelSnapshot&>().matches(LK_FIELD(fusion, "model"))) return {};
    try {
      const py::handle arguments = LK_FIELD(fusion, "arguments");
      const TensorView norms(LK_FIELD(arguments, "norms"), {"norms"});
      LineCall call = describe_lines(arguments, builder.get_found_inf(norms.device));
      if (call.unsupported.empty()) return call;
    } catch (const std::exception&) {
      // The constraint raises it again after the step, with the layer's name.
    }
    return {};
  }

  OverlapCheck overlap_check_;
  std::vector<size_t> layer_positions_;
};

}  // namespace

void bind_step_plan(py::module_& module) {
  module.def("step_tensors", step_tensors);
  py::class_<StepPlan>(module, "StepPlan").def(py::init()).def("run", &StepPlan::run);
}

}  // namespace lipkern::python
