// Lanczos on the CPU, as lipkern/_backends/reference/tracking.py specifies it. A layer takes all of
// its iterations before the next one starts, so its weight comes from memory once.
#include <atomic>

#include "clip_convolution.h"
#include "clip_matrix.h"
#include "clip_thin.h"
#include "entry.h"
#include "gram.h"
#include "tridiagonal.h"

namespace lipkern::LK_ISA {
namespace {

// One thread's memory, and the steps for one group of one layer at a time.
template <class T>
class Solver {
  using S = Compute<T>;
  static constexpr int kCacheLine = 64 / sizeof(S);

 public:
  explicit Solver(const LanczosConfig& config)
      : config_(config), last_clip_(int(config.schedule.rfind(char(Action::test_or_clip)))) {}

  // Writes the group's norm and residual. Without caps, `cap` is infinite. Returns whether the
  // group is deferred, so that it still exceeds its cap.
  bool solve(const Operator& op, int64_t index, double cap, int threads, S* result) {
    size_ = op.channels * op.inputs;
    result[0] = result[1] = 0;
    if (size_ == 0 || op.rows == 0) return false;
    // Each basis vector is zero-padded to a cache line, and by the extra pixel that Gram needs.
    padded_ = ceil_div(size_, kCacheLine) * kCacheLine;
    stride_ = get_pitch<S>(padded_ + (op.gather ? op.channels : 0));
    basis_.reserve((config_.max_iterations + 1) * stride_);
    const Group<T> group{op, index, cap, threads};
    S* const stored = static_cast<S*>(op.vector) + index * size_;
    const double deferred_excess = cap * config_.min_deferred_excess;
    double largest = 0, clipped_norm = 0;
    for (int first = 0, clip_count = 0;; ++clip_count) {
      const bool is_last = op.can_defer && clip_count == config_.limits.max_block_clips;
      const double remainder =
          std::max(get_remainder(op, largest, cap), is_last ? deferred_excess : 0);
      const Estimate estimate = estimate_norm(group, stored, first, remainder);
      const bool is_valid = estimate.norm > 0 && std::isfinite(estimate.norm);
      const double reported =
          estimate.exceeds || !is_valid ? estimate.norm : std::min(estimate.norm, cap * kBelowCap);
      largest = max_propagate_nan(largest, reported);
      result[0] = S(largest);
      result[1] = S(estimate.ritz.residual);
      if (config_.skip || !is_valid) return false;
      transpose(get_basis_vector(0), op.inputs, op.channels, stored);
      const bool is_far = estimate.norm - cap > std::max(remainder, deferred_excess);
      const bool fell_short =
          op.can_defer && clip_count > 0 && estimate.exceeds && (estimate.needs_clipping || is_far);
      if (fell_short && clipped_norm <= cap * config_.limits.max_shrinkage) {
        matrix_clipper_.revert(group, clipped_norm, get_key(first));
      } else {
        clipped_norm = estimate.norm;
      }
      const bool can_retry = estimate.needs_clipping && !is_last;
      if (fell_short && is_far && (!can_retry || matrix_clipper_.is_saturated())) return true;
      if (!estimate.needs_clipping) {
        if (estimate.exceeds && last_clip_ >= 0) group.scale(cap / estimate.norm * kBelowCap);
        return false;
      }
      first = estimate.iteration + 1;
      if (ThinClipper<T>::accepts(op)) {
        ThinClipper<T>(group, estimate.norm).clip(get_key(first), config_.limits);
      } else if (op.block_rows) {
        matrix_clipper_.clip(group, stored, clip_count, clipped_norm, get_key(first),
                             config_.limits);
      } else {
        convolution_clipper_.clip(group, get_basis_vector(0), estimate.norm, get_key(first),
                                  config_);
      }
    }
  }

 private:
  static constexpr double kBelowCap = 1 - 0x1p-22;

  struct Estimate {
    Ritz ritz;
    double norm;
    int iteration;  // The index in the schedule.
    bool exceeds, needs_clipping, is_out_of_range;
    bool is_inconclusive = false;  // Whether the search ended without its guarantee.
  };

  uint32_t get_key(int first_iteration) const {
    return uint32_t(config_.step_count & 0x7FFFFFFF) * 0x7FEB352Du + first_iteration * 0x2C1B3C6Du;
  }

  // Returns the excess that may be scaled away.
  double get_remainder(const Operator& op, double first_norm, double cap) const {
    const double rank = op.can_defer ? min_int64(op.rows, op.channels * op.taps) : 1;
    const double share =
        std::min(config_.remainder_share, config_.limits.matrix_remainder_share / std::sqrt(rank));
    return std::min((first_norm - cap) * share, cap * config_.limits.max_remainder);
  }

  // Leaves the Ritz vector as the first basis vector. It tries integer weights, then the weight as
  // it is, and then the scaled weight: finding a scale would cost every weight a pass.
  Estimate estimate_norm(const Group<T>& group, const S* stored, int first, double remainder) {
    const auto run_search = [&](double integer_error, double known_scale) {
      // Winograd's rounding can reach 1e-4, which is too much for a converged norm's last product.
      const bool allow_winograd = !config_.caps.empty();
      gram_.bind(group, {config_.max_iterations, allow_winograd, integer_error, get_key(first)});
      initialize_basis(group.op, stored, group.index * size_, get_key(first));
      const Estimate estimate = search(first, group.cap, remainder, known_scale);
      combine_basis(estimate.ritz);
      return estimate;
    };
    const double max_error =
        std::isfinite(group.cap) ? config_.limits.max_integer_error * group.cap : 0;
    Estimate estimate = run_search(max_error, 0);
    if (gram_.get_error_bound() > 0 && !confirm_estimate(estimate, group.cap)) {
      estimate = run_search(0, 0);
    }
    if (!estimate.is_out_of_range) return estimate;
    const double scale = group.find_max_abs_weight();
    if (scale == 0 || !std::isfinite(scale)) return {{}, scale, first, false, false, false};
    return run_search(0, std::max<double>(scale, std::numeric_limits<S>::min()));
  }

  // Returns whether an estimate from integer weights can be used. Their rounding raises the top of
  // a flat spectrum, which also ends a search early, so an excess is confirmed with the stored
  // weight.
  bool confirm_estimate(const Estimate& estimate, double cap) {
    if (estimate.is_out_of_range || estimate.is_inconclusive) return false;
    const LanczosLimits& limits = config_.limits;
    if (!estimate.exceeds) return true;
    // A clipping measures the gain itself.
    const bool may_be_flat = !estimate.needs_clipping && tridiagonal_.size < config_.max_iterations;
    if (!may_be_flat && estimate.norm > cap * (1 + limits.max_confirmed_excess)) return true;
    return gram_.compute_gain(get_basis_vector(0)) >= estimate.norm * (1 - limits.max_overestimate);
  }

  // Iterates until the group is to be clipped or is done. If `known_scale` is 0, it tries 1.
  Estimate search(int first, double cap, double remainder, double known_scale) {
    const LanczosLimits& limits = config_.limits;
    const double scale = known_scale ? known_scale : 1;
    Tridiagonal& t = tridiagonal_;
    t.size = 0;
    bool is_exhausted = false;
    for (int iteration = first;; ++iteration) {
      if (!is_exhausted) is_exhausted = !extend_basis(S(1 / scale));
      const Action action = Action(config_.schedule[iteration]);
      if (action == Action::proceed) continue;
      const bool is_finite = std::isfinite(t.beta[t.size - 1]);
      const Ritz ritz = is_finite ? t.compute_ritz_pair(limits.squarings) : Ritz{HUGE_VAL, 0, {}};
      const double norm = std::sqrt(ritz.value) * scale;
      const bool exceeds = is_finite && norm > cap * (1 + limits.resolution);
      const bool needs_clipping =
          exceeds && !config_.skip && iteration <= last_clip_ && norm - cap > remainder;
      const bool is_out_of_range = !known_scale && !(ritz.value > 1e-8 && ritz.value < 1e12);
      Estimate estimate{ritz, norm, iteration, exceeds, needs_clipping, is_out_of_range};
      if (is_out_of_range || (needs_clipping && action == Action::test_or_clip)) return estimate;
      if (needs_clipping) continue;
      const double limit = (exceeds ? norm : cap) * (1 + config_.tolerance);
      const double bound = (limit - gram_.get_error_bound()) / scale;
      const double growth = t.compute_growth(bound * bound);
      estimate.is_inconclusive = !(growth >= limits.guaranteed_growth);
      if (is_exhausted || growth >= limits.growth) return estimate;
    }
  }

  S* get_basis_vector(int j) const { return basis_.data() + j * stride_; }

  void clear_padding(S* vector) const { std::fill(vector + size_, vector + stride_, S{0}); }

  void multiply(S* vector, double factor) const {
    for (int64_t i = 0; i < padded_; i += kLanes<S>)
      store(vector + i, load(vector + i) * S(factor));
  }

  void initialize_basis(const Operator& op, const S* stored, int64_t first, uint32_t key) {
    S *const jittered = get_basis_vector(1), *const q = get_basis_vector(0);
    perturb(stored, size_, first, config_.jitter, key, jittered);
    transpose(jittered, op.channels, op.inputs, q);
    clear_padding(q);
    const double square = sum_products(q, q, padded_);
    multiply(q, square == 0 ? 0 : 1 / std::sqrt(square));
  }

  // Returns false if no iteration can follow.
  bool extend_basis(S unscale) {
    auto& [alpha, beta, size] = tridiagonal_;
    const int j = size++;
    const S *q = get_basis_vector(j), *previous = get_basis_vector(j ? j - 1 : 0);
    S* const z = get_basis_vector(j + 1);
    gram_.apply(q, z, unscale);
    clear_padding(z);
    alpha[j] = sum_products(q, z, padded_);
    const S a = S(alpha[j]), b = j ? S(beta[j - 1]) : 0;
    beta[j] = std::sqrt(sum_terms<S>(padded_, [=](int64_t i) {
      const Vector<S> residual = load(z + i) - a * load(q + i) - b * load(previous + i);
      store(z + i, residual);
      return residual * residual;
    }));
    if (!std::isfinite(beta[j])) return false;
    if (beta[j] <= config_.limits.floor * (a + b)) {
      beta[j] = 0;
      return false;
    }
    multiply(z, 1 / beta[j]);
    return size < config_.max_iterations;
  }

  void combine_basis(const Ritz& ritz) {
    S* const ritz_vector = get_basis_vector(0);
    multiply(ritz_vector, ritz.coefficients[0]);
    // A strip stays in the L1 cache.
    for (int64_t first = 0; first < padded_; first += kDenseStrip) {
      const int64_t last = min_int64(first + kDenseStrip, padded_);
      for (int j = 1; j <= tridiagonal_.size; ++j) {
        const S *q = get_basis_vector(j), coefficient = S(ritz.coefficients[j]);
        for (int64_t i = first; i < last; i += kLanes<S>)
          store(ritz_vector + i, load(ritz_vector + i) + coefficient * load(q + i));
      }
    }
  }

  const LanczosConfig& config_;
  const int last_clip_;  // The last iteration that may clip, or -1.
  Gram<T> gram_;
  MatrixClipper<T> matrix_clipper_;
  ConvolutionClipper<T> convolution_clipper_;
  Tridiagonal tridiagonal_;
  Buffer<S> basis_;
  int64_t size_, padded_, stride_;
};

// A run of groups of one layer.
struct Task {
  const Operator* op;
  int64_t first, last, result, cost;
};

template <class T>
void solve_all(int threads, const std::vector<Operator>& operators, const LanczosConfig& config) {
  using S = Compute<T>;
  std::vector<Task> tasks;
  int64_t total = 0, groups = 0;
  for (const Operator& op : operators) {
    // The cost is in multiply-adds, with the gather counted as 16 rows.
    const int64_t cost = (op.rows + 16) * op.channels * op.taps * (op.outputs + 2) + 4096;
    const int64_t groups_per_task = max_int64((1 << 17) / cost, 1);
    for (int64_t first = 0; first < op.groups; first += groups_per_task) {
      const int64_t last = min_int64(first + groups_per_task, op.groups);
      tasks.push_back({&op, first, last, groups, cost * (last - first)});
    }
    total += cost * op.groups;
    groups += op.groups;
  }
  std::sort(tasks.begin(), tasks.end(),
            [](const Task& a, const Task& b) { return a.cost > b.cost; });

  S* const results = static_cast<S*>(config.groups);
  const auto run_task = [&](Solver<T>& solver, const Task& task, int thread_count) {
    const int64_t layer = task.op - operators.data();
    const double cap = config.caps.empty() ? HUGE_VAL : config.caps[layer];
    for (int64_t group = task.first; group < task.last; ++group) {
      if (solver.solve(*task.op, group, cap, thread_count, results + 2 * (task.result + group))) {
        // Several threads may have groups of this layer.
        __atomic_store_n(config.is_deferred + layer, 1, __ATOMIC_RELAXED);
      }
    }
  };
  // A task is split between threads only if it would otherwise leave threads idle.
  std::atomic<size_t> next = 0;
  for (Solver<T> solver(config); next < tasks.size(); ++next) {
    const int64_t cost = tasks[next].cost;
    if (cost < (1 << 21) || cost * threads * 2 < total) break;
    run_task(solver, tasks[next], threads);
  }
  const int64_t workers = total < (1 << 16) ? 1 : min_int64(threads, int64_t(tasks.size() - next));
  parallel_tasks(threads, workers, [&](int64_t) {
    Solver<T> solver(config);
    for (size_t i; (i = next++) < tasks.size();) run_task(solver, tasks[i], 1);
  });

  const S* result = results;
  for (size_t i = 0; i < operators.size(); ++i) {
    double norm = 0;
    for (int64_t g = 0; g < operators[i].groups; ++g, result += 2)
      norm = max_propagate_nan(norm, *result);
    static_cast<S*>(config.norms)[i] = S(norm);
  }
}

}  // namespace

void lanczos(const Context& context, Dtype dtype, const std::vector<Operator>& operators,
             const LanczosConfig& config) {
  with_storage(dtype,
               [&](auto type) { solve_all<decltype(type)>(context.threads, operators, config); });
}

}  // namespace lipkern::LK_ISA
