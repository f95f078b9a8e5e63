// The optimisers' update rules, apart from any traversal of memory.
//
// A rule is a struct with its Options, its state slots, the Coefficients of one step, and
// `precondition`, which advances the state and returns the direction of the update.
#pragma once

#include "noise.h"
#include "storage.h"

namespace lipkern {

constexpr int kSlots = 3;

// Exponentiation by squaring: the exponent is an integer, and a GPU's pow() is several hundred
// instructions.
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

template <class V>
struct Preconditioned {
  V direction;
  // The square root of the preconditioner. It is 0 where the second moment is 0, so an element that
  // has never had a gradient gets no noise.
  V noise_scale;
};

struct Adam {
  static constexpr const char* kName = "adam";
  enum Slot { kExpAvg, kExpAvgSq, kMaxExpAvgSq };

  struct Options {
    double beta1, beta2, eps;
    bool amsgrad;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("beta1"), get("beta2"), get("eps"), get("amsgrad") != 0};
  }

  template <class S>
  struct Coefficients {
    Average<S> mean, square;
    S correction, eps, noise_eps;
    bool amsgrad;

    LK_INLINE bool uses_slot(int slot) const { return slot != kMaxExpAvgSq || amsgrad; }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t step, double noise_eps,
                                           double& rate) {
    rate /= 1 - compute_power(o.beta1, step);
    return {Average<S>::from_decay(o.beta1),
            Average<S>::from_decay(o.beta2),
            S(1 / std::sqrt(1 - compute_power(o.beta2, step))),
            S(o.eps),
            S(o.eps > noise_eps ? o.eps : noise_eps),
            o.amsgrad};
  }

  template <class V, class S>
  static LK_INLINE Preconditioned<V> precondition(const Coefficients<S>& c, V grad,
                                                  V (&state)[kSlots]) {
    state[kExpAvg] = c.mean.add(state[kExpAvg], grad);
    V square = state[kExpAvgSq] = c.square.add_square(state[kExpAvgSq], grad);
    if (c.amsgrad) square = state[kMaxExpAvgSq] = maximum(state[kMaxExpAvgSq], square);
    const V root = square_root(square) * c.correction;
    return {state[kExpAvg] / (root + c.eps),
            mask_where_zero(Lanes<V>::rsqrt(root + c.noise_eps), square)};
  }
};

struct RMSprop {
  static constexpr const char* kName = "rmsprop";
  enum Slot { kSquareAvg, kMomentumBuffer, kGradAvg };

  struct Options {
    double alpha, momentum, eps;
    bool centered;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("alpha"), get("momentum"), get("eps"), get("centered") != 0};
  }

  template <class S>
  struct Coefficients {
    Average<S> average;
    S momentum, eps, noise_eps;
    bool has_momentum, centered;

    LK_INLINE bool uses_slot(int slot) const {
      return slot == kSquareAvg || (slot == kMomentumBuffer ? has_momentum : centered);
    }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t, double noise_eps, double&) {
    return {Average<S>::from_decay(o.alpha),          S(o.momentum),   S(o.eps),
            S(o.eps > noise_eps ? o.eps : noise_eps), o.momentum != 0, o.centered};
  }

  template <class V, class S>
  static LK_INLINE Preconditioned<V> precondition(const Coefficients<S>& c, V grad,
                                                  V (&state)[kSlots]) {
    V variance = state[kSquareAvg] = c.average.add_square(state[kSquareAvg], grad);
    if (c.centered) {
      state[kGradAvg] += (grad - state[kGradAvg]) * c.average.weight;
      variance -= state[kGradAvg] * state[kGradAvg];
      variance = maximum(V{}, variance);  // Rounding can make it negative.
    }
    const V root = square_root(variance);
    V direction = grad / (root + c.eps);
    if (c.has_momentum) {
      direction = state[kMomentumBuffer] = state[kMomentumBuffer] * c.momentum + direction;
    }
    return {direction, mask_where_zero(Lanes<V>::rsqrt(root + c.noise_eps), state[kSquareAvg])};
  }
};

struct Adadelta {
  static constexpr const char* kName = "adadelta";
  enum Slot { kSquareAvg, kAccDelta };

  struct Options {
    double rho, eps;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("rho"), get("eps")};
  }

  template <class S>
  struct Coefficients {
    Average<S> average;
    S eps;
    S noise_variance;  // Where the preconditioner is 1. begin_step sets it.

    LK_INLINE bool uses_slot(int slot) const { return slot <= kAccDelta; }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t, double, double&) {
    return {Average<S>::from_decay(o.rho), S(o.eps), 0};
  }

  template <class V, class S>
  static LK_INLINE Preconditioned<V> precondition(const Coefficients<S>& c, V grad,
                                                  V (&state)[kSlots]) {
    const V square = state[kSquareAvg] = c.average.add_square(state[kSquareAvg], grad);
    const V preconditioner = square_root(state[kAccDelta] + c.eps) / square_root(square + c.eps);
    const V direction = preconditioner * grad;
    // As in Bras's code, the noise counts as part of the update.
    state[kAccDelta] = c.average.add_square(state[kAccDelta], direction) +
                       preconditioner * (c.noise_variance * c.average.weight);
    return {direction, mask_where_zero(square_root(preconditioner), square)};
  }
};

struct SGD {
  static constexpr const char* kName = "sgd";
  enum Slot { kMomentumBuffer };

  struct Options {
    double momentum, dampening;
    bool nesterov;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("momentum"), get("dampening"), get("nesterov") != 0};
  }

  template <class S>
  struct Coefficients {
    Average<S> velocity;
    bool has_momentum, nesterov;

    LK_INLINE bool uses_slot(int slot) const { return slot == kMomentumBuffer && has_momentum; }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t step, double, double&) {
    // torch initialises the momentum buffer with the gradient, without dampening.
    return {{S(o.momentum), S(step == 1 ? 1 : 1 - o.dampening)}, o.momentum != 0, o.nesterov};
  }

  template <class V, class S>
  static LK_INLINE Preconditioned<V> precondition(const Coefficients<S>& c, V grad,
                                                  V (&state)[kSlots]) {
    if (!c.has_momentum) return {grad, V{} + S(1)};
    const V velocity = state[kMomentumBuffer] = c.velocity.add(state[kMomentumBuffer], grad);
    return {c.nesterov ? grad + velocity * c.velocity.decay : velocity, V{} + S(1)};
  }
};

}  // namespace lipkern
