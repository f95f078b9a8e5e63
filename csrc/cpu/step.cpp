// The optimiser step on the CPU: one pass over all tensors, a block at a time.
#include <algorithm>

#include "block_noise.h"
#include "entry.h"
#include "parallel.h"

namespace lipkern::LK_ISA {
namespace {

// One call updates this many blocks if it has no noise to generate and no gradient to convert.
constexpr int64_t kNoiselessBlocks = 2048;

// The time of a block with noise, relative to one without.
constexpr int64_t kNoiseCost = 2;

// Below this cost, in noiseless elements, waking a thread costs more than it saves.
constexpr int64_t kParallelCost = 1 << 15;

// Two vectors of elements are updated together, to cover the latency of roots and divisions.
template <class T>
constexpr int kStride = 2 * kLanes<Compute<T>>;

template <class T>
struct Span {
  T* param;
  const T* grad;
  Compute<T>* state[kSlots];
  const float* wide_grad;  // It replaces a 16-bit parameter's `grad` of another dtype.
};

// Prefetches `count` elements from `first`, of the states for which `uses_slot` holds. Unless it is
// inlined early, GCC removes a function of prefetches as having no effect.
template <int count, class T, class UsesSlot>
LK_INLINE void prefetch(const Span<T>& span, int64_t first, UsesSlot uses_slot) {
  LK_UNROLL
  for (int i = 0; i < count; i += 64 / sizeof(Compute<T>)) {
    __builtin_prefetch(span.param + first + i);
    __builtin_prefetch(span.grad + first + i);
    LK_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      if (uses_slot(k)) __builtin_prefetch(span.state[k] + first + i);
    }
  }
}

template <class Rule, class T>
LK_INLINE void update_loop(const Rule& rule, const Span<T>& span, int64_t count, const float* noise,
                           int64_t element) {
  using S = Compute<T>;
  using V = VectorPair<Vector<S>>;
  constexpr int lanes = kLanes<S>;
  const auto load_pair = [](const auto* from) { return V{load(from), load(from + lanes)}; };
  const auto load_noise = [](const float* from) {
    return convert<S>(load_raw<Like<float, Vector<S>>>(from));
  };
  const auto load_grad = [&](int64_t i) {
    if constexpr (is_16_bit<T>) {
      if (span.wide_grad) return load_pair(span.wide_grad + i);
    }
    return load_pair(span.grad + i);
  };
  const auto lane = iota<uint32_t>() + uint32_t(element);
  VectorPair<Vector<uint32_t>> index = {lane, lane + lanes};
  for (int64_t i = 0; i < count; i += kStride<T>, index += uint32_t{kStride<T>}) {
    V state[kSlots] = {}, xi = {};
    LK_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      if (rule.uses_slot(k)) state[k] = load_pair(span.state[k] + i);
    }
    if (rule.has_noise) {
      xi = {load_noise(noise + i), load_noise(noise + i + lanes)};
    } else {
      prefetch<kStride<T>>(span, i + 2048 / sizeof(S), [&](int k) { return rule.uses_slot(k); });
    }
    const V param = update_parameter(rule, load_pair(span.param + i), load_grad(i), state, xi);
    const auto dither = Rule::kHasResidual ? decltype(index){} + kNearestDither
                                           : rule.dither.at(index, uint32_t(element >> 32));
    store(span.param + i, param.first, dither.first);
    store(span.param + i + lanes, param.second, dither.second);
    if constexpr (Rule::kHasResidual) state[Rule::kResidual] = param - load_pair(span.param + i);
    LK_UNROLL
    for (int k = 0; k < kSlots; ++k) {
      if (!rule.uses_slot(k) || rule.is_constant(k)) continue;
      store(span.state[k] + i, state[k].first);
      store(span.state[k] + i + lanes, state[k].second);
    }
  }
}

// Updates whole strides. Body and tail must round identically, or an element's value would depend
// on where its shard ends.
template <class Rule, class T>
LK_SINGLE_INSTANCE void update_vectors(const AnyRule<T>& any_rule, const Span<T> span,
                                       int64_t count, const float* noise, int64_t element) {
  // A copy cannot alias the stores, so it stays in registers.
  const Rule rule = any_rule.template get<Rule>();
  // The compiler knows the flags within each branch, and emits the common loops without tests.
  if (!Rule::kHasResidual && rule.uses_slot(kSlots - 1)) {
    update_loop(rule, span, count, noise, element);
  } else if (rule.has_noise) {
    update_loop(rule, span, count, noise, element);
  } else {
    update_loop(rule, span, count, noise, element);
  }
}

// One tensor's update in this step. Only `kernel` is compiled for each rule.
template <class T>
struct Updater {
  AnyRule<T> rule;
  decltype(&update_vectors<Adam<T>, T>) kernel;

  const Traversal& get_traversal() const { return rule.template get<Traversal>(); }
};

template <class T>
Span<T> get_span(const StepJob& job, int64_t i) {
  Span<T> span{static_cast<T*>(job.param) + i, static_cast<const T*>(job.grad) + i, {}, nullptr};
  for (int k = 0; k < kSlots; ++k) {
    if (job.state[k]) span.state[k] = static_cast<Compute<T>*>(job.state[k]) + i;
  }
  return span;
}

// Updates less than a stride, through padded copies.
template <class T>
void update_tail(const Updater<T>& updater, const Span<T>& span, int64_t first, int count,
                 const float* noise, int64_t element) {
  T param[kStride<T>] = {}, grad[kStride<T>] = {};
  Compute<T> state[kSlots][kStride<T>] = {};
  std::copy_n(span.param + first, count, param);
  if (!span.wide_grad) std::copy_n(span.grad + first, count, grad);
  for (int k = 0; k < kSlots; ++k) {
    if (span.state[k]) std::copy_n(span.state[k] + first, count, state[k]);
  }
  const float* wide_grad = span.wide_grad ? span.wide_grad + first : nullptr;
  updater.kernel(updater.rule, {param, grad, {state[0], state[1], state[2]}, wide_grad}, 1,
                 noise + first, element + first);
  std::copy_n(param, count, span.param + first);
  for (int k = 0; k < kSlots; ++k) {
    if (span.state[k]) std::copy_n(state[k], count, span.state[k] + first);
  }
}

// Updates elements [first, last) of the job's tensors.
template <class T>
LK_SINGLE_INSTANCE void update_range(const Updater<T>& updater, const StepJob& job, int64_t first,
                                     int64_t last) {
  alignas(64) float noise[kBlock + kStride<T>];
  alignas(64) Compute<T> converted_grad[kBlock + kStride<T>];
  const Traversal& traversal = updater.get_traversal();
  const bool converts = job.grad_dtype != kDtype<T>;
  const int64_t alignment = traversal.has_noise || converts ? kBlock : kNoiselessBlocks * kBlock;
  for (int64_t count; first < last; first += count) {
    const int64_t element = job.offset + first;
    count = min_int64(last - first, alignment - (element & (alignment - 1)));
    Span<T> span = get_span<T>(job, first);
    if (converts) {
      convert_elements(converted_grad, job.grad, job.grad_dtype, first, count);
      if constexpr (is_16_bit<T>) {
        span.wide_grad = converted_grad;
      } else {
        span.grad = converted_grad;
      }
    }
    const int skipped = int(element % kBlock);
    if (traversal.has_noise) {
      // Memory would be idle while the noise is generated, so the block is prefetched then.
      const auto fetch = [&](int i) __attribute__((always_inline)) {
        prefetch<16>(span, i, [&](int k) { return span.state[k] != nullptr; });
      };
      generate_noise(traversal.stream, element / kBlock, skipped, int(skipped + count), noise,
                     fetch);
    }
    const int64_t body = count - count % kStride<T>;
    if (body != 0) updater.kernel(updater.rule, span, body, noise + skipped, element);
    if (body == count) continue;
    // Uninitialised padding could hold subnormal numbers, which are slow.
    if (traversal.has_noise) std::fill_n(noise + skipped + count, kStride<T>, 0.f);
    if (converts) std::fill_n(converted_grad + count, kStride<T>, Compute<T>(0));
    update_tail(updater, span, body, int(count - body), noise + skipped, element);
  }
}

template <class T>
void update_tensors(int threads, const Step& step) {
  const std::vector<StepJob>& jobs = step.jobs;
  std::vector<Updater<T>> updaters(jobs.size());
  std::vector<size_t> layer_jobs(step.layers.size());
  // The cost of the jobs without a layer that precede each job, in noiseless elements.
  std::vector<int64_t> starts(jobs.size() + 1);
  const auto get_cost = [&](size_t j) {
    return updaters[j].get_traversal().has_noise ? kNoiseCost : 1;
  };
  for (size_t j = 0; j < jobs.size(); ++j) {
    const StepJob& job = jobs[j];
    if (job.step) {
      with_rule<T>(step.rule_index, [&]<class Rule>() {
        begin_step<Rule>(step.groups[job.group], job, step.grad_scale.get(), updaters[j].rule);
        updaters[j].kernel = update_vectors<Rule, T>;
      });
    } else {
      updaters[j] = updaters[j - 1];
    }
    if (job.layer >= 0) layer_jobs[job.layer] = j;
    starts[j + 1] = starts[j] + (job.layer < 0 ? job.size * get_cost(j) : 0);
  }

  // A thread gets the same elements at every step, so a small model stays in that core's caches.
  const int64_t total = starts.back();
  parallel_runs(total < kParallelCost ? 1 : threads, total, [&](int, int64_t begin, int64_t end) {
    size_t j = std::upper_bound(starts.begin(), starts.end(), begin) - starts.begin() - 1;
    for (; starts[j] < end; ++j) {
      if (jobs[j].layer >= 0) continue;
      const auto get_element = [&](int64_t cost) {
        if (cost >= starts[j + 1]) return jobs[j].size;
        return max_int64(cost - starts[j], 0) / get_cost(j) / kBlock * kBlock;
      };
      update_range(updaters[j], jobs[j], get_element(begin), get_element(end));
    }
  });
  if (step.layers.empty()) return;
  project_layers(threads, step.layers, step.projection,
                 [&](size_t layer, int64_t first, int64_t last) {
                   update_range(updaters[layer_jobs[layer]], jobs[layer_jobs[layer]], first, last);
                 });
}

}  // namespace

void langevin_step(const Context& context, const Step& step) {
  if (step.found_inf.get() != 0) return;
  with_storage(step.dtype,
               [&](auto type) { update_tensors<decltype(type)>(context.threads, step); });
}

}  // namespace lipkern::LK_ISA
