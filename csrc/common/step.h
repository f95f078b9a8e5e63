// The descriptors of an optimiser step, and the part of the update that all rules share.
#pragma once

#include <new>
#include <vector>

#include "samplers.h"
#include "sums.h"

namespace lipkern {

// Calls f(rule, index) for each rule until it returns true. False if it never does.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
LK_INLINE bool find_rule(F&& f) {
  return f(Adam{}, 0) || f(RMSprop{}, 1) || f(Adadelta{}, 2) || f(SGD{}, 3) || f(SGLD{}, 4) ||
         f(SGHMC{}, 5);
}

// Calls `f` with the rule of this name. False if there is none.
template <class F>
bool with_rule(const char* name, F&& f) {
  return find_rule(
      [&](auto rule, int) { return strcmp(name, rule.kName) == 0 && (f(rule), true); });
}

// The options of one parameter group.
struct StepGroup {
  Scalar lr;
  Scalar sigma;  // A sampler's temperature.
  double weight_decay, noise_eps;
  uint64_t seed;
  bool maximize, decoupled_weight_decay;
  char rule_options[40];  // The bytes of the rule's Options.

  template <class Rule>
  LK_INLINE typename Rule::Options get_options() const {
    typename Rule::Options options;
    static_assert(sizeof options <= sizeof rule_options);
    memcpy(&options, rule_options, sizeof options);
    return options;
  }
  template <class Options>
  void set_options(const Options& options) {
    memcpy(rule_options, &options, sizeof options);
  }
};

// One parameter, or the part of one that is a layer. All arrays are dense and in the same memory
// order.
struct StepJob {
  void* param;
  const void* grad;
  void* state[kSlots];  // Null where the rule does not use the slot.
  double* step;         // Null in a parameter's later parts, which directly follow its first.
  int64_t size;
  int64_t offset;  // Of the first element in the unsharded parameter.
  uint32_t index;  // Selects the noise stream.
  int32_t group;
  int32_t layer;  // The index in Step::layers of the layer whose weight this is, or -1.
  Dtype grad_dtype;
};

// The most parts of one parameter.
constexpr int kMaxJobParts = 16;

// A step on parameters of one device and dtype.
struct Step {
  const char* rule;
  Dtype dtype;
  Scalar grad_scale, found_inf;  // From GradScaler.
  std::vector<StepGroup> groups;
  std::vector<StepJob> jobs;
  // Projected as part of the step, with the bits that a separate projection would give.
  std::vector<Layer> layers;
  Projection projection;
};

template <class Rule>
bool uses_slot(const StepGroup& group, int slot) {
  double rate = 0;
  return Rule::template prepare<float>(group.get_options<Rule>(), 1, 0, rate).uses_slot(slot);
}

// What a traversal needs of a step, whichever its rule.
struct Traversal {
  NoiseStream stream;
  Dither dither;
  bool has_noise, has_residual;
  bool reads[kSlots], writes[kSlots];
};

// What the update of each element needs, computed once per tensor in double precision.
template <class Rule, class S>
struct Coefficients : Traversal {
  typename Rule::template Coefficients<S> rule;
  S grad_factor, weight_decay, param_factor, rate, noise;
  bool has_weight_decay;

  LK_INLINE bool writes_slot(int slot) const {
    if constexpr (is_sampler<Rule>) {
      if (rule.is_constant(slot)) return false;
    }
    return rule.uses_slot(slot);
  }
};

// Holds any rule's Coefficients, so that a traversal is compiled once for all rules.
template <class S>
struct AnyCoefficients {
  alignas(S) char bytes[18 * sizeof(S) + sizeof(Traversal)];

  template <class Rule>
  LK_INLINE void set(const Coefficients<Rule, S>& coefficients) {
    static_assert(sizeof coefficients <= sizeof bytes);
    new (bytes) Coefficients<Rule, S>(coefficients);
  }
  template <class Rule>
  LK_INLINE const Coefficients<Rule, S>& get() const {
    return *reinterpret_cast<const Coefficients<Rule, S>*>(bytes);
  }
  LK_INLINE const Traversal& get_traversal() const {
    return *reinterpret_cast<const Traversal*>(bytes);
  }
};

// A 16-bit parameter of a sampler is rounded to the nearest value, and its traversal stores the
// difference as the residual. Stochastic rounding would add to the samples' variance.
template <class Rule, class T>
constexpr bool has_residual = is_sampler<Rule> && is_16_bit<T>;

// Increments the parameter's step count and returns that step's coefficients.
template <class Rule, class T>
LK_INLINE Coefficients<Rule, Compute<T>> begin_step(const StepGroup& group, const StepJob& job,
                                                    double grad_scale) {
  using S = Compute<T>;
  const double count = *job.step += 1;
  const uint64_t step = count >= 1 && count < 0x1p63 ? uint64_t(count) : 1;
  const double lr = is_sampler<Rule> && group.lr.get() < 0 ? 0 : group.lr.get();
  double rate = lr;

  Coefficients<Rule, S> c;
  c.rule = Rule::template prepare<S>(group.get_options<Rule>(), step, group.noise_eps, rate);
  c.rate = S(rate);
  c.grad_factor = S((group.maximize ? -1 : 1) / grad_scale);
  c.has_weight_decay = group.weight_decay != 0;
  c.weight_decay = S(group.decoupled_weight_decay ? 0 : group.weight_decay);
  c.param_factor = S(group.decoupled_weight_decay ? 1 - lr * group.weight_decay : 1);
  const double sigma = group.sigma.get();
  c.noise = S(!(lr > 0) ? 0 : is_sampler<Rule> ? std::sqrt(sigma) : sigma * std::sqrt(lr));
  c.has_noise = c.noise != 0;
  if constexpr (std::is_same_v<Rule, Adadelta>) c.rule.noise_variance = c.noise * c.noise;
  c.stream = NoiseStream::create(group.seed, job.index, step);
  c.dither = is_16_bit<T> && !is_sampler<Rule> ? Dither::create(c.stream) : Dither{};
  if constexpr (has_residual<Rule, T>) {
    c.rule.has_residual = true;
    c.rule.relative_error = std::is_same_v<T, BFloat16> ? 0x1p-8f : 0x1p-11f;
    c.rule.absolute_error = std::is_same_v<T, BFloat16> ? 0 : 0x1p-25f;
  }
  c.has_residual = has_residual<Rule, T>;
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) c.reads[k] = c.rule.uses_slot(k), c.writes[k] = c.writes_slot(k);
  return c;
}

// Returns the new parameter and updates `state`. `xi` is standard normal if c.has_noise, and
// otherwise 0.
template <class Rule, class V, class S>
LK_INLINE V update_parameter(const Coefficients<Rule, S>& c, V param, V grad, V (&state)[kSlots],
                             V xi) {
  if constexpr (is_sampler<Rule>) {
    if (c.rule.has_residual) param = c.rule.add_residual(param, state[Sampler::kResidual]);
  }
  grad *= c.grad_factor;
  if (c.has_weight_decay) {
    grad += param * c.weight_decay;
    param *= c.param_factor;
  }
  if constexpr (is_sampler<Rule>) {
    if (c.rule.localization != 0) grad += (param - state[Sampler::kAnchor]) * c.rule.localization;
    return param + Rule::compute_update(c.rule, grad, state, xi * c.noise);
  } else {
    const Preconditioned<V> result = Rule::precondition(c.rule, grad, state);
    param -= result.direction * c.rate;
    return c.has_noise ? param + (xi * result.noise_scale) * c.noise : param;
  }
}

}  // namespace lipkern
