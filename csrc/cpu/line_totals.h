// The two passes of the nearest-point projection over a sequence of vectors.
#pragma once

#include <utility>
#include <vector>

#include "../common/threshold.h"
#include "abs_sums.h"
#include "parallel.h"

namespace lipkern::LK_ISA {

// Bit i is set if lane i is positive.
LK_INLINE unsigned mask_positive(Doubles v) {
#if defined(__AVX512F__)
  return _mm512_cmp_pd_mask(v, Doubles{}, _CMP_GT_OQ);
#elif defined(LK_X86)
  return LK_X86(movemask_pd)(Doubles(v > 0));
#else
  unsigned mask = 0;
  for (int i = 0; i < kLanes<double>; ++i) mask |= unsigned(v[i] > 0) << i;
  return mask;
#endif
}

// What a pass sums: squares, or magnitudes less no threshold, its high part, or both parts.
enum class Pass { squares, magnitudes, high, high_and_low };

LK_INLINE Pass select_pass(bool squares, bool has_threshold, bool has_low) {
  if (squares) return Pass::squares;
  return !has_threshold ? Pass::magnitudes : has_low ? Pass::high_and_low : Pass::high;
}

// Each lane holds the sum of max(|w| - threshold, 0) and the count of its non-zero terms, or the
// sum of squares.
template <class S>
struct Totals {
  static constexpr int kHalves = kLanes<S> / kLanes<double>;
  using V = Vector<S>;

  Doubles sums[kHalves] = {};
  decltype(V{} > V{}) negated_counts = {};

  template <class F>
  static LK_INLINE void for_each_half(V v, F f) {
    if constexpr (kHalves == 2) {
      f(0, to_doubles<0>(v));
      f(1, to_doubles<1>(v));
    } else {
      f(0, v);
    }
  }

  LK_INLINE void add(const Totals& other) {
    for (int half = 0; half < kHalves; ++half) sums[half] += other.sums[half];
    negated_counts += other.negated_counts;
  }
  LK_INLINE Doubles add_halves() const {
    return add_tree<kHalves>([&](int half) { return sums[half]; });
  }
  LK_INLINE V get_counts() const { return convert<S>(-negated_counts); }

  // Adds the vectors at(first) ... at(last - 1).
  template <Pass pass, class At>
  LK_INLINE void add_terms(At at, int64_t first, int64_t last, const Threshold<V>& threshold) {
    Totals copy = *this;  // A copy cannot alias the elements, so it stays in registers.
    const auto add_sum = [&](V v) {
      for_each_half(v, [&](int half, Doubles part) { copy.sums[half] += part; });
    };
    const auto get_term = [&](int i) {
      const V size = magnitude(at(first + i));
      if constexpr (pass == Pass::magnitudes) return size;
      if constexpr (pass == Pass::squares) return size * size;
      const V excess = pass == Pass::high ? maximum(V{}, size - threshold.high)
                                          : subtract_threshold(size, threshold);
      copy.negated_counts += excess > 0;
      return excess;
    };
    // Counting zeros too only shortens Newton's first step.
    if constexpr (pass == Pass::magnitudes) copy.negated_counts -= int(last - first);
    // Each sum is converted one iteration late, which shortens the chain of dependent operations.
    V pending = {};
    for (; first + 8 <= last; first += 8) add_sum(std::exchange(pending, add_tree<8>(get_term)));
    add_sum(pending);
    if (first != last) add_sum(add_few(V{}, get_term, int(last - first)));
    *this = copy;
  }

  // Returns false if a square may have overflowed or underflowed.
  LK_INLINE bool is_in_float_range() const {
    unsigned mask = ~0u;
    for (const Doubles sum : sums)
      mask &= mask_positive(sum - 0x1p-90) & mask_positive(0x1p140 - sum);
    return mask == (1u << kLanes<double>)-1;
  }

  // Adds squares in double precision, for values whose squares leave the range of a float, and for
  // a row's tail, which is too short to be worth a test of its range.
  template <class At>
  LK_INLINE void add_wide_squares(At at, int64_t first, int64_t last) {
    for (; first < last; ++first) {
      for_each_half(at(first), [&](int half, Doubles part) { sums[half] += part * part; });
    }
  }
};

// One thread sums this many vectors at a time. The sums of such pieces are added in a fixed order.
constexpr int64_t kPiece = 1 << 12;

template <class S, class At>
LK_INLINE Totals<S> sum_piece(At at, int64_t first, int64_t last, Pass pass,
                              const Threshold<Vector<S>> threshold) {
  Totals<S> totals;
  if (pass == Pass::high) {
    totals.template add_terms<Pass::high>(at, first, last, threshold);
  } else if (pass == Pass::magnitudes) {
    totals.template add_terms<Pass::magnitudes>(at, first, last, threshold);
  } else if (pass == Pass::high_and_low) {
    totals.template add_terms<Pass::high_and_low>(at, first, last, threshold);
  } else {
    totals.template add_terms<Pass::squares>(at, first, last, threshold);
    if (sizeof(S) == 8 || totals.is_in_float_range()) return totals;
    totals = {};
    totals.add_wide_squares(at, first, last);
  }
  return totals;
}

// Loads consecutive vectors.
template <class T>
struct Contiguous {
  const T* first;

  LK_INLINE auto operator()(int64_t i) const { return load(first + i * kLanes<Compute<T>>); }
};

// This is sum_piece for any number of vectors.
template <class S, class At>
LK_SINGLE_INSTANCE Totals<S> sum_vectors(const At& at, int64_t first, int64_t last, Pass pass,
                                         const Threshold<Vector<S>>& threshold, int threads) {
  if (last - first <= kPiece) return sum_piece<S>(at, first, last, pass, threshold);
  std::vector<Totals<S>> pieces(ceil_div(last - first, kPiece));
  parallel_runs(threads, int64_t(pieces.size()), [&](int, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t start = first + i * kPiece;
      pieces[i] = sum_vectors<S>(at, start, min_int64(last, start + kPiece), pass, threshold, 1);
    }
  });
  Totals<S> totals;
  for (const Totals<S>& piece : pieces) totals.add(piece);
  return totals;
}

// Returns sign(w) max(|w| - threshold, 0) factor. A negative threshold needs `has_low`.
template <class V>
LK_INLINE V shrink(V w, const Threshold<V>& threshold, V factor, bool has_low) {
  if (!has_low)
    return (w - Lanes<V>::minimum(maximum(w, -threshold.high), threshold.high)) * factor;
  using Bits = std::conditional_t<sizeof(w[0]) == 4, uint32_t, uint64_t>;
  const V size = subtract_threshold(magnitude(w), threshold) * factor;
  return V(bits_as<Bits>(size) | (bits_as<Bits>(get_sign_source(w, threshold)) & ~(~Bits{0} >> 1)));
}

// Stores the first `count` lanes.
template <class T>
LK_INLINE void store_partial(T* to, Vector<Compute<T>> v, int count) {
  constexpr int lanes = kLanes<Compute<T>>;
  T values[lanes];
  store(values, v);
  int done = 0;
  LK_UNROLL
  for (int size = lanes / 2; size > 0; size /= 2) {
    if (count & size) memcpy(to + done, values + done, size * sizeof(T));
    done += count & size;
  }
}

}  // namespace lipkern::LK_ISA
