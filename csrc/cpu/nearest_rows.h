// The nearest point of each row. Up to eight rows are searched together, which hides the latency of
// the reductions and divisions between one pass and the next.
#pragma once

#include <bit>

#include "line_totals.h"

namespace lipkern::LK_ISA {

constexpr int kRowBatch = 8;
constexpr int64_t kBatchElements = 6144;

template <class T>
class RowProjector {
  using S = Compute<T>;
  using V = Vector<S>;
  static constexpr int lanes = kLanes<S>, kParts = kRowBatch / kLanes<double>;

 public:
  // `threads` share each row, if it is long. Unless null, `row_norms` receives the norms if not
  // `write`, and otherwise supplies them.
  RowProjector(const Layer& layer, bool write, int threads, double* row_norms)
      : weight_(static_cast<T*>(layer.weight)),
        width_(layer.width()),
        batch_(std::clamp<int64_t>(kBatchElements / width_, 1, kRowBatch)),
        tail_(int(width_ % lanes), weight_ + layer.size()),
        cap_(layer.cap),
        floor_(get_norm_floor(layer)),
        squares_(layer.squares),
        write_(write),
        threads_(threads),
        row_norms_(row_norms) {}

  // Returns how many rows are searched together. They fit the L1 cache, unless one row exceeds it.
  int64_t get_batch() const { return batch_; }

  // Returns the largest norm from before.
  LK_SINGLE_INSTANCE double project(int64_t first, int64_t last) const {
    Largest largest;
    for (; first < last; first += batch_) {
      project_batch(first, int(min_int64(batch_, last - first)), largest);
    }
    return largest.get();
  }

 private:
  static LK_INLINE Threshold<V> broadcast(double threshold) {
    const auto [high, low] = Threshold<S>::split(threshold);
    return {high - V{}, low - V{}};
  }

  LK_INLINE void sum_row(const T* row, double threshold, Doubles& sum, Doubles& count) const {
    const Threshold<V> split = broadcast(threshold);
    const Pass pass = select_pass(squares_, threshold != 0, split.low[0] != 0);
    const int64_t whole = width_ / lanes;
    const Contiguous<T> at{row};
    const auto prefetch_at = [=](int64_t i) {
      if (i % 2 == 0) __builtin_prefetch(row + i * lanes + 2048 / sizeof(T));
      return at(i);
    };
    // Squares have no further pass to prefetch in.
    Totals<S> totals = whole > kPiece ? sum_vectors<S>(at, 0, whole, pass, split, threads_)
                       : squares_     ? sum_piece<S>(prefetch_at, 0, whole, Pass::squares, split)
                                      : sum_piece<S>(at, 0, whole, pass, split);
    if (width_ % lanes != 0) {
      const auto at_tail = [&](int64_t) { return tail_(row + whole * lanes); };
      if (squares_) {
        totals.add_wide_squares(at_tail, 0, 1);
      } else {
        totals.template add_terms<Pass::high_and_low>(at_tail, 0, 1, split);
      }
    }
    sum = totals.add_halves();
    count = fold_to_doubles(totals.get_counts());
  }

  LK_INLINE void shrink_row(T* row, double threshold, double factor) const {
    if (threshold == 0 && !is_factor_in_range<S>(factor)) {
      return scale_in_double(row, width_, 1, factor);
    }
    const Threshold<V> split = broadcast(threshold);
    const V by = S(factor) - V{};
    const int64_t whole = width_ / lanes;
    const int64_t ahead = min_int64(batch_ * width_, kBatchElements);  // The next batch.
    // The tail is read first, since the read would otherwise wait for the stores before it.
    const V rest = width_ % lanes != 0 ? tail_(row + whole * lanes) : V{};
    const auto shrink_vectors = [=](int, int64_t first,
                                    int64_t last) __attribute__((always_inline)) {
      const auto run = [=, end = row + last * lanes](bool has_low) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (T* at = row + first * lanes; at < end; at += lanes) {
          __builtin_prefetch(at + ahead);
          store(at, shrink(load(at), split, by, has_low));
        }
      };
      split.low[0] == 0 && threshold >= 0 ? run(false) : run(true);
    };
    if (whole > kPiece) {
      // The threads get a copy, so that a short row's operands stay in registers.
      parallel_runs(threads_, whole, decltype(shrink_vectors){shrink_vectors});
    } else {
      shrink_vectors(0, 0, whole);
    }
    if (width_ % lanes == 0) return;
    store_partial(row + whole * lanes, shrink(rest, split, by, true), int(width_ % lanes));
  }

  LK_INLINE void project_batch(int64_t first, int count, Largest& largest) const {
    T* const rows = weight_ + first * width_;
    Doubles sums[kRowBatch], counts[kRowBatch], norms[kParts] = {}, thresholds[kParts] = {};
    for (int r = count; r < kRowBatch; ++r) sums[r] = counts[r] = Doubles{};
    const auto get_lane = [](const Doubles* parts, int r) {
      return reinterpret_cast<const double*>(parts)[r];
    };
    const int parts = int(ceil_div(count, kLanes<double>));
    unsigned active = (1u << count) - 1;
    if (row_norms_ && write_) {
      active = 0;
      memcpy(norms, row_norms_ + first, count * sizeof(double));
      for (const Doubles part : norms) largest.add(part);
    }
    for (bool is_first = true; active != 0; is_first = false) {
      for (unsigned rest = active; rest != 0; rest &= rest - 1) {
        const int r = std::countr_zero(rest);
        sum_row(rows + r * width_, get_lane(thresholds, r), sums[r], counts[r]);
      }
      active = 0;
      for (int part = 0; part < parts; ++part) {
        const int r = part * kLanes<double>;
        norms[part] = squares_ ? square_root(add_across(sums + r)) : add_across(sums + r);
        if (is_first) largest.add(norms[part]);
        if (squares_ || !write_) continue;
        const Doubles step =
            compute_threshold_step<S>(norms[part], add_across(counts + r), thresholds[part], cap_);
        thresholds[part] += step;
        active |= mask_positive(step) << r;
      }
    }
    if (row_norms_ && !write_) memcpy(row_norms_ + first, norms, count * sizeof(double));
    if (!write_) return;
    Doubles factors[kParts];
    for (int part = 0; part < parts; ++part) {
      if (floor_ != 0 && !squares_) {
        const Doubles raising = compute_raising_threshold<S>(norms[part], double(width_), cap_);
        thresholds[part] = (needs_raising(norms[part], floor_) & (thresholds[part] == 0))
                               ? raising
                               : thresholds[part];
      }
      factors[part] = compute_line_factor<S>(norms[part], thresholds[part], cap_, floor_);
    }
    for (int r = 0; r < count; ++r) {
      const double threshold = get_lane(thresholds, r), factor = get_lane(factors, r);
      if (threshold != 0 || factor != 1) shrink_row(rows + r * width_, threshold, factor);
    }
  }

  T* weight_;
  int64_t width_, batch_;
  Tail<T> tail_;
  double cap_, floor_;
  bool squares_, write_;
  int threads_;
  double* row_norms_;
};

}  // namespace lipkern::LK_ISA
