// The rules (see rules.h) that sample the density proportional to exp(-loss / temperature). Their
// noise level is the temperature.
#pragma once

#include "rules.h"

namespace lipkern {

template <class T, class S = Compute<T>>
struct Sampler : RuleBase<T> {
  // Stochastic rounding would add to the samples' variance.
  static constexpr bool kHasResidual = is_16_bit<T>;
  static constexpr int kAnchor = 1;
  static constexpr double kMinLr = 0;  // The samplers take its square root.

  S localization;

  LK_INLINE Sampler(const StepInputs& step, double localization)
      : RuleBase<T>(step, std::sqrt(step.noise_level)), localization(S(localization)) {}

  LK_INLINE bool uses_slot(int slot) const {
    return slot == kAnchor ? localization != 0 : slot == this->kResidual && kHasResidual;
  }
  LK_INLINE bool is_constant(int slot) const { return slot == kAnchor; }

  // A residual beyond the rounding error of T is from before something else wrote the parameter.
  template <class V>
  LK_INLINE V add_residual(V param, V residual) const {
    if constexpr (kHasResidual) {
      constexpr S relative_error = std::is_same_v<T, BFloat16> ? 0x1p-8f : 0x1p-11f;
      constexpr S absolute_error = std::is_same_v<T, BFloat16> ? 0 : 0x1p-25f;
      const V bound = maximum(param, V{} - param) * relative_error + absolute_error;
      param -= maximum(V{} - maximum(residual, V{} - bound), V{} - bound);
    }
    return param;
  }

  // Adds the gradient of the quadratic that holds the parameter near its anchor.
  template <class V>
  LK_INLINE V localize(V grad, V param, V anchor) const {
    return localization != 0 ? grad + (param - anchor) * localization : grad;
  }
};

// SGLD's preconditioner stops adapting after the warm-up.
template <class T, class S = Compute<T>>
struct SGLD : Sampler<T> {
  static constexpr const char* kName = "sgld";
  static constexpr const char* kOptions[] = {"localization", "alpha", "eps", "warmup_steps",
                                             "preconditioned"};
  enum Slot { kSquareAvg };

  bool preconditioned, adapts;
  Average<S> average;
  S initial_weight, eps, rate, noise_scale;

  LK_INLINE SGLD(const StepInputs& step, double localization, double alpha, double eps,
                 double warmup_steps, bool preconditioned)
      : Sampler<T>(step, localization),
        preconditioned(preconditioned),
        adapts(double(step.count) <= warmup_steps),
        average(Average<S>::from_decay(alpha)),
        initial_weight(S(compute_power(alpha, adapts ? step.count : uint64_t(warmup_steps)))),
        eps(S(eps)),
        rate(S(step.lr)),
        noise_scale(S(std::sqrt(2 * step.lr))) {}

  LK_INLINE bool uses_slot(int slot) const {
    return slot == kSquareAvg ? preconditioned : Sampler<T>::uses_slot(slot);
  }
  LK_INLINE bool is_constant(int slot) const {
    return slot == kSquareAvg ? !adapts : Sampler<T>::is_constant(slot);
  }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    grad = this->localize(grad, param, state[this->kAnchor]);
    if (!preconditioned) return param + (xi * this->noise * noise_scale - grad * rate);
    if (adapts) state[kSquareAvg] = average.add_square(state[kSquareAvg], grad);
    const V root = Lanes<V>::rsqrt(square_root(state[kSquareAvg] + initial_weight) + eps);
    return param + (xi * this->noise * noise_scale - grad * root * rate) * root;
  }
};

// SGHMC uses Leimkuhler and Matthews's BAOAB splitting, whose variance on a Gaussian is exact at
// any stable step size. The stored momentum is the velocity over sqrt(lr), so it stays valid when
// lr changes.
template <class T, class S = Compute<T>>
struct SGHMC : Sampler<T> {
  static constexpr const char* kName = "sghmc";
  static constexpr const char* kOptions[] = {"localization", "momentum"};
  enum Slot { kMomentumBuffer };

  S momentum, time_step, noise_scale;

  LK_INLINE SGHMC(const StepInputs& step, double localization, double momentum)
      : Sampler<T>(step, localization),
        momentum(S(momentum)),
        time_step(S(std::sqrt(step.lr))),
        noise_scale(S(std::sqrt(1 - momentum * momentum))) {}

  LK_INLINE bool uses_slot(int slot) const {
    return slot == kMomentumBuffer || Sampler<T>::uses_slot(slot);
  }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    grad = this->localize(grad, param, state[this->kAnchor]);
    const V before = state[kMomentumBuffer] - grad * time_step;
    state[kMomentumBuffer] = before * momentum + xi * this->noise * noise_scale;
    return param + (before + state[kMomentumBuffer]) * (time_step / 2);
  }
};

}  // namespace lipkern
