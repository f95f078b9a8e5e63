// The optimisers' update rules, apart from any traversal of memory.
//
// A rule is a struct that holds the coefficients of one step on one parameter of type T. Its
// constructor gets the options that `kOptions` names, in that order. `uses_slot` says which state
// arrays it needs, and `update` advances their elements and returns the parameter's new element.
#pragma once

#include "noise.h"
#include "storage.h"

namespace lipkern {

constexpr int kSlots = 3;

// This uses exponentiation by squaring, since a GPU's pow() is several hundred instructions.
LK_INLINE double compute_power(double base, uint64_t exponent) {
  double result = 1;
  LK_NO_UNROLL
  for (; exponent != 0; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

// The weights of an exponential moving average.
template <class S>
struct Average {
  S decay, weight;

  static LK_INLINE Average from_decay(double decay) { return {S(decay), S(1 - decay)}; }

  template <class V>
  LK_INLINE V add(V average, V value) const {
    return average * decay + value * weight;
  }
  template <class V>
  LK_INLINE V add_square(V average, V value) const {
    return average * decay + (value * weight) * value;
  }
};

// The values that every rule's constructor gets. `count` is 1 at a parameter's first step.
struct StepInputs {
  uint64_t count;
  double lr, noise_level, noise_eps;
};

// The part of a rule that is read by code which is compiled once for all rules.
struct Traversal {
  NoiseStream stream;
  Dither dither;
  bool has_noise, has_residual;
  bool writes[kSlots];
};

// The coefficients that all rules have, and the behaviour that a rule inherits unless it hides it.
template <class T, class S = Compute<T>>
struct RuleBase : Traversal {
  // A rule with a residual rounds the parameter to the nearest value, not stochastically, and its
  // traversal stores the difference in the last slot.
  static constexpr bool kHasResidual = false;
  static constexpr int kResidual = kSlots - 1;
  // A tensor `lr` is not validated, so a lower value is raised to this one.
  static constexpr double kMinLr = -HUGE_VAL;

  S noise;                                    // The factor of the standard normal values.
  S grad_factor, weight_decay, param_factor;  // begin_step sets these and `has_weight_decay`.
  bool has_weight_decay;

  LK_INLINE RuleBase(const StepInputs& step, double noise) : noise(S(step.lr > 0 ? noise : 0)) {}

  // Returns whether the step reads the slot without writing it.
  LK_INLINE bool is_constant(int) const { return false; }

  // Returns the parameter's value at the precision in which the last step computed it.
  template <class V>
  LK_INLINE V add_residual(V param, V) const {
    return param;
  }
};

// The base of the rules that minimise the loss. Their noise level is `sigma`.
template <class T, class S = Compute<T>>
struct Optimizer : RuleBase<T> {
  S rate;

  LK_INLINE Optimizer(const StepInputs& step, double rate)
      : RuleBase<T>(step, step.noise_level * std::sqrt(step.lr)), rate(S(rate)) {}

  // `noise_scale` is the square root of the preconditioner. It is 0 where the second moment is 0,
  // so an element that has never had a gradient gets no noise.
  template <class V>
  LK_INLINE V descend(V param, V direction, V xi, V noise_scale) const {
    param -= direction * rate;
    return this->has_noise ? param + (xi * noise_scale) * this->noise : param;
  }
};

template <class T, class S = Compute<T>>
struct Adam : Optimizer<T> {
  static constexpr const char* kName = "adam";
  static constexpr const char* kOptions[] = {"beta1", "beta2", "eps", "amsgrad"};
  enum Slot { kExpAvg, kExpAvgSq, kMaxExpAvgSq };

  Average<S> mean, second_moment;
  S correction, eps, noise_eps;
  bool amsgrad;

  LK_INLINE Adam(const StepInputs& step, double beta1, double beta2, double eps, bool amsgrad)
      : Optimizer<T>(step, step.lr / (1 - compute_power(beta1, step.count))),
        mean(Average<S>::from_decay(beta1)),
        second_moment(Average<S>::from_decay(beta2)),
        correction(S(1 / std::sqrt(1 - compute_power(beta2, step.count)))),
        eps(S(eps)),
        noise_eps(S(maximum(eps, step.noise_eps))),
        amsgrad(amsgrad) {}

  LK_INLINE bool uses_slot(int slot) const { return slot != kMaxExpAvgSq || amsgrad; }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    state[kExpAvg] = mean.add(state[kExpAvg], grad);
    V square = state[kExpAvgSq] = second_moment.add_square(state[kExpAvgSq], grad);
    if (amsgrad) square = state[kMaxExpAvgSq] = maximum(state[kMaxExpAvgSq], square);
    const V root = square_root(square) * correction;
    return this->descend(param, state[kExpAvg] / (root + eps), xi,
                         mask_where_zero(Lanes<V>::rsqrt(root + noise_eps), square));
  }
};

template <class T, class S = Compute<T>>
struct RMSprop : Optimizer<T> {
  static constexpr const char* kName = "rmsprop";
  static constexpr const char* kOptions[] = {"alpha", "momentum", "eps", "centered"};
  enum Slot { kSquareAvg, kMomentumBuffer, kGradAvg };

  Average<S> average;
  S momentum, eps, noise_eps;
  bool has_momentum, centered;

  LK_INLINE RMSprop(const StepInputs& step, double alpha, double momentum, double eps,
                    bool centered)
      : Optimizer<T>(step, step.lr),
        average(Average<S>::from_decay(alpha)),
        momentum(S(momentum)),
        eps(S(eps)),
        noise_eps(S(maximum(eps, step.noise_eps))),
        has_momentum(momentum != 0),
        centered(centered) {}

  LK_INLINE bool uses_slot(int slot) const {
    return slot == kSquareAvg || (slot == kMomentumBuffer ? has_momentum : centered);
  }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    V variance = state[kSquareAvg] = average.add_square(state[kSquareAvg], grad);
    if (centered) {
      state[kGradAvg] += (grad - state[kGradAvg]) * average.weight;
      variance -= state[kGradAvg] * state[kGradAvg];
      variance = maximum(V{}, variance);  // Rounding can make it negative.
    }
    const V root = square_root(variance);
    V direction = grad / (root + eps);
    if (has_momentum) {
      direction = state[kMomentumBuffer] = state[kMomentumBuffer] * momentum + direction;
    }
    return this->descend(param, direction, xi,
                         mask_where_zero(Lanes<V>::rsqrt(root + noise_eps), state[kSquareAvg]));
  }
};

template <class T, class S = Compute<T>>
struct Adadelta : Optimizer<T> {
  static constexpr const char* kName = "adadelta";
  static constexpr const char* kOptions[] = {"rho", "eps"};
  enum Slot { kSquareAvg, kAccDelta };

  Average<S> average;
  S eps;

  LK_INLINE Adadelta(const StepInputs& step, double rho, double eps)
      : Optimizer<T>(step, step.lr), average(Average<S>::from_decay(rho)), eps(S(eps)) {}

  LK_INLINE bool uses_slot(int slot) const { return slot <= kAccDelta; }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    const V square = state[kSquareAvg] = average.add_square(state[kSquareAvg], grad);
    const V preconditioner = square_root(state[kAccDelta] + eps) / square_root(square + eps);
    const V direction = preconditioner * grad;
    // As in Bras's code, the noise counts as part of the update.
    state[kAccDelta] = average.add_square(state[kAccDelta], direction) +
                       preconditioner * (this->noise * this->noise * average.weight);
    return this->descend(param, direction, xi,
                         mask_where_zero(square_root(preconditioner), square));
  }
};

template <class T, class S = Compute<T>>
struct SGD : Optimizer<T> {
  static constexpr const char* kName = "sgd";
  static constexpr const char* kOptions[] = {"momentum", "dampening", "nesterov"};
  enum Slot { kMomentumBuffer };

  Average<S> average;
  bool has_momentum, nesterov;

  // torch initialises the momentum buffer with the gradient, without dampening.
  LK_INLINE SGD(const StepInputs& step, double momentum, double dampening, bool nesterov)
      : Optimizer<T>(step, step.lr),
        average{S(momentum), S(step.count == 1 ? 1 : 1 - dampening)},
        has_momentum(momentum != 0),
        nesterov(nesterov) {}

  LK_INLINE bool uses_slot(int slot) const { return slot == kMomentumBuffer && has_momentum; }

  template <class V>
  LK_INLINE V update(V param, V grad, V (&state)[kSlots], V xi) const {
    if (has_momentum) {
      const V velocity = state[kMomentumBuffer] = average.add(state[kMomentumBuffer], grad);
      grad = nesterov ? grad + velocity * average.decay : velocity;
    }
    return this->descend(param, grad, xi, V{} + S(1));
  }
};

}  // namespace lipkern
