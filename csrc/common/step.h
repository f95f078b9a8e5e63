// The descriptors of an optimiser step, and the part of the update that all rules share.
#pragma once

#include <new>
#include <utility>
#include <vector>

#include "samplers.h"
#include "sums.h"

namespace lipkern {

// Calls f<Rule>() with the rule at `index`, for parameters of type T. Returns whether it exists.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class T, class F>
LK_INLINE bool with_rule(int index, F&& f) {
  return (index == 0 && (f.template operator()<Adam<T>>(), true)) ||
         (index == 1 && (f.template operator()<RMSprop<T>>(), true)) ||
         (index == 2 && (f.template operator()<Adadelta<T>>(), true)) ||
         (index == 3 && (f.template operator()<SGD<T>>(), true)) ||
         (index == 4 && (f.template operator()<SGLD<T>>(), true)) ||
         (index == 5 && (f.template operator()<SGHMC<T>>(), true));
}

// Returns the index of the rule with this name, or -1.
inline int get_rule_index(const char* name) {
  const char* rule_name = nullptr;
  for (int i = 0; with_rule<float>(i, [&]<class Rule>() { rule_name = Rule::kName; }); ++i) {
    if (strcmp(name, rule_name) == 0) return i;
  }
  return -1;
}

// The options of one parameter group.
struct StepGroup {
  Scalar lr, noise_level;  // Each rule defines how its noise depends on these two.
  double weight_decay, noise_eps;
  uint64_t seed;
  bool maximize, decoupled_weight_decay;
  double rule_options[5];  // The values of the rule's kOptions.

  template <class Rule>
  LK_INLINE Rule create_rule(const StepInputs& inputs) const {
    constexpr size_t count = sizeof(Rule::kOptions) / sizeof(const char*);
    static_assert(count * sizeof(double) <= sizeof rule_options);
    return [&]<size_t... i>(std::index_sequence<i...>) {
      return Rule(inputs, rule_options[i]...);
    }(std::make_index_sequence<count>{});
  }
};

// One parameter, or the part of one that is a layer. All arrays are dense and in the same memory
// order.
struct StepJob {
  void* param;
  const void* grad;
  void* state[kSlots];  // A pointer is null if the rule does not use its slot.
  double* step;         // The count is null in a parameter's later parts, which follow its first.
  int64_t size;
  int64_t offset;  // The index of the first element in the unsharded parameter.
  uint32_t index;  // The parameter's index, which selects the noise stream.
  int32_t group;
  int32_t layer;  // The index in Step::layers of the layer whose weight this is, or -1.
  Dtype grad_dtype;
};

// The maximum number of jobs for one parameter.
constexpr int kMaxJobParts = 16;

// A step on parameters of one device and dtype.
struct Step {
  int rule_index;
  Dtype dtype;
  Scalar grad_scale, found_inf;  // GradScaler supplies these.
  std::vector<StepGroup> groups;
  std::vector<StepJob> jobs;
  // The step projects these layers, with the bits that a separate projection would give.
  std::vector<Layer> layers;
  Projection projection;
};

// Holds any rule, so that a traversal is compiled once for all rules.
template <class T>
struct AnyRule {
  alignas(Compute<T>) char bytes[16 * sizeof(Compute<T>) + sizeof(Traversal)];

  // `Rule` is the type that begin_step stored, or one of its bases.
  template <class Rule>
  LK_INLINE const Rule& get() const {
    return *reinterpret_cast<const Rule*>(bytes);
  }
};

// Increments the parameter's step count, and computes that step's coefficients in double precision.
template <class Rule, class T>
LK_INLINE void begin_step(const StepGroup& group, const StepJob& job, double grad_scale,
                          AnyRule<T>& result) {
  static_assert(sizeof(Rule) <= sizeof result.bytes);
  using S = Compute<T>;
  const double count = *job.step += 1;
  const uint64_t step = count >= 1 && count < 0x1p63 ? uint64_t(count) : 1;
  const double lr = maximum(Rule::kMinLr, group.lr.get());
  Rule& rule = *new (result.bytes) Rule(
      group.create_rule<Rule>({step, lr, group.noise_level.get(), group.noise_eps}));
  rule.grad_factor = S((group.maximize ? -1 : 1) / grad_scale);
  rule.has_weight_decay = group.weight_decay != 0;
  rule.weight_decay = S(group.decoupled_weight_decay ? 0 : group.weight_decay);
  rule.param_factor = S(group.decoupled_weight_decay ? 1 - lr * group.weight_decay : 1);
  rule.has_noise = rule.noise != 0;
  rule.has_residual = Rule::kHasResidual;
  rule.stream = NoiseStream::create(group.seed, job.index, step);
  rule.dither = is_16_bit<T> && !Rule::kHasResidual ? Dither::create(rule.stream) : Dither{};
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) rule.writes[k] = rule.uses_slot(k) && !rule.is_constant(k);
}

// Returns the new parameter and updates `state`. `xi` is standard normal if rule.has_noise, and
// otherwise 0.
template <class Rule, class V>
LK_INLINE V update_parameter(const Rule& rule, V param, V grad, V (&state)[kSlots], V xi) {
  param = rule.add_residual(param, state[Rule::kResidual]);
  grad *= rule.grad_factor;
  if (rule.has_weight_decay) {
    grad += param * rule.weight_decay;
    param *= rule.param_factor;
  }
  return rule.update(param, grad, state, xi);
}

}  // namespace lipkern
