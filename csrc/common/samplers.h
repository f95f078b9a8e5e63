// The rules that sample the density proportional to exp(-loss / temperature).
//
// A sampler is a rule (see rules.h) whose `compute_update` returns the whole change of the
// parameter, noise included. Its noise is sqrt(temperature) times a standard normal value.
#pragma once

#include "rules.h"

namespace lipkern {

struct Sampler {
  // The residual is what rounding to 16 bits took from the parameter, and is added back to it.
  static constexpr int kAnchor = 1, kResidual = 2;

  template <class S>
  struct Shared {
    S localization;
    bool has_residual;
    S relative_error, absolute_error;  // Of rounding to the stored type.

    // A residual beyond that error is from before something else wrote the parameter.
    template <class V>
    LK_INLINE V add_residual(V param, V residual) const {
      const V bound = maximum(param, V{} - param) * relative_error + absolute_error;
      return param - maximum(V{} - maximum(residual, V{} - bound), V{} - bound);
    }

    LK_INLINE bool uses_slot(int slot) const {
      return slot == kAnchor ? localization != 0 : slot == kResidual && has_residual;
    }
  };
};

template <class Rule>
constexpr bool is_sampler = std::is_base_of_v<Sampler, Rule>;

// With a preconditioner that stops adapting after the warm-up.
struct SGLD : Sampler {
  static constexpr const char* kName = "sgld";
  enum Slot { kSquareAvg };

  struct Options {
    double localization, alpha, eps, warmup_steps;
    bool preconditioned;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("localization"), get("alpha"), get("eps"), get("warmup_steps"),
            get("preconditioned") != 0};
  }

  template <class S>
  struct Coefficients : Shared<S> {
    Average<S> average;
    S initial_weight, eps, rate, noise_scale;
    bool preconditioned, adapts;

    LK_INLINE bool uses_slot(int slot) const {
      return slot == kSquareAvg ? preconditioned : Shared<S>::uses_slot(slot);
    }
    LK_INLINE bool is_constant(int slot) const {
      return slot == kAnchor || (slot == kSquareAvg && !adapts);
    }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t step, double, double& lr) {
    const bool adapts = double(step) <= o.warmup_steps;
    return {{S(o.localization), false, 0, 0},
            Average<S>::from_decay(o.alpha),
            S(compute_power(o.alpha, adapts ? step : uint64_t(o.warmup_steps))),
            S(o.eps),
            S(lr),
            S(std::sqrt(2 * lr)),
            o.preconditioned,
            adapts};
  }

  template <class V, class S>
  static LK_INLINE V compute_update(const Coefficients<S>& c, V grad, V (&state)[kSlots], V noise) {
    if (!c.preconditioned) return noise * c.noise_scale - grad * c.rate;
    if (c.adapts) state[kSquareAvg] = c.average.add_square(state[kSquareAvg], grad);
    const V root = Lanes<V>::rsqrt(square_root(state[kSquareAvg] + c.initial_weight) + c.eps);
    return (noise * c.noise_scale - grad * root * c.rate) * root;
  }
};

// Leimkuhler and Matthews's BAOAB splitting, whose variance on a Gaussian is exact at any stable
// step size. The stored momentum is the velocity over sqrt(lr), so it stays valid when lr changes.
struct SGHMC : Sampler {
  static constexpr const char* kName = "sghmc";
  enum Slot { kMomentumBuffer };

  struct Options {
    double localization, momentum;
  };
  template <class Get>
  static Options read_options(Get get) {
    return {get("localization"), get("momentum")};
  }

  template <class S>
  struct Coefficients : Shared<S> {
    S momentum, time_step, noise_scale;

    LK_INLINE bool uses_slot(int slot) const {
      return slot == kMomentumBuffer || Shared<S>::uses_slot(slot);
    }
    LK_INLINE bool is_constant(int slot) const { return slot == kAnchor; }
  };
  template <class S>
  static LK_INLINE Coefficients<S> prepare(const Options& o, uint64_t, double, double& lr) {
    return {{S(o.localization), false, 0, 0},
            S(o.momentum),
            S(std::sqrt(lr)),
            S(std::sqrt(1 - o.momentum * o.momentum))};
  }

  template <class V, class S>
  static LK_INLINE V compute_update(const Coefficients<S>& c, V grad, V (&state)[kSlots], V noise) {
    const V before = state[kMomentumBuffer] - grad * c.time_step;
    state[kMomentumBuffer] = before * c.momentum + noise * c.noise_scale;
    return (before + state[kMomentumBuffer]) * (c.time_step / 2);
  }
};

}  // namespace lipkern
