// Sums of absolute values along the rows or the columns of a matrix.
//
// Sums stay in the weight's precision for three levels of a tree and continue in double, which
// bounds the error at three roundings for a line of any length.
#pragma once

#include "tail.h"

namespace lipkern::LK_ISA {

using Doubles = Vector<double>;

// The largest of many lanes, or NaN if any was.
class Largest {
 public:
  LK_INLINE void add(Doubles v) {
    largest_ = maximum(largest_, v);
    has_nan_ |= v != v;
  }
  double get() const {
    double result = 0;
    for (int i = 0; i < kLanes<double>; ++i)
      result = max_propagate_nan(result, has_nan_[i] ? NAN : largest_[i]);
    return result;
  }

 private:
  Doubles largest_ = {};
  Like<int64_t, Doubles> has_nan_ = {};
};

// Returns at(first) + ... + at(first + count - 1), as a balanced tree.
template <int count, class At>
LK_INLINE auto add_tree(const At& at, int first = 0) {
  if constexpr (count == 1) {
    return at(first);
  } else {
    return add_tree<count / 2>(at, first) + add_tree<count / 2>(at, first + count / 2);
  }
}

// Adds up to seven terms to `sum`, smallest tree first, which is three levels too.
template <class V, class At>
LK_INLINE V add_few(V sum, const At& at, int count) {
  if (count & 1) sum += at(0);
  if (count & 2) sum += add_tree<2>(at, count & 1);
  if (count & 4) sum += add_tree<4>(at, count & 3);
  return sum;
}

template <class T>
struct Strided {
  const T* first;
  int64_t stride;

  LK_INLINE auto operator()(int i) const { return magnitude(load(first + i * stride)); }
};

template <class V>
LK_INLINE Doubles fold_to_doubles(V v) {
  if constexpr (sizeof(v[0]) == 4) {
    return to_doubles<0>(v) + to_doubles<1>(v);
  } else {
    return v;
  }
}

// Picks the first or the second of each two neighbouring blocks of lanes: a's, then b's.
template <int size, int second>
struct Blocks {
  static constexpr int at(int i) {
    return i / (2 * size) * (2 * size) + second * size + i % size + i / size % 2 * kLanes<double>;
  }
};

// Lane i gets the sum of the lanes of v[i].
template <int count = kLanes<double>>
LK_INLINE Doubles add_across(const Doubles* v) {
  if constexpr (count == 1) {
    return v[0];
  } else {
    const Doubles a = add_across<count / 2>(v), b = add_across<count / 2>(v + count / 2);
    return shuffle<Blocks<count / 2, 0>>(a, b) + shuffle<Blocks<count / 2, 1>>(a, b);
  }
}

// `count` rows of `width` elements, `pitch` apart, in an array that ends at `end`.
template <class T>
struct Rows {
  const T* first;
  int64_t count, width, pitch;
  const T* end;
};

// One core reads memory 50% faster in eight long streams than in one.
constexpr int kStreams = 8;

// Returns the largest row sum. Each stream reads its own range of rows, and the last ones may
// repeat rows.
template <class T>
LK_SINGLE_INSTANCE double find_largest_row(const Rows<T> rows) {
  Largest largest;
  constexpr int lanes = kLanes<Compute<T>>;
  const int64_t whole = (rows.width - 1) / (8 * lanes) * (8 * lanes);
  const int few = int((rows.width - whole - 1) / lanes);
  const Tail<T> tail(int(rows.width - whole - few * lanes), rows.end);
  const int64_t stream_length = ceil_div(rows.count, kStreams);
  const T* starts[kStreams];
  for (int r = 0; r < kStreams; ++r) {
    starts[r] = rows.first + min_int64(r * stream_length, rows.count - stream_length) * rows.pitch;
  }
  const auto iterate = [&](int64_t whole, int few) __attribute__((always_inline)) {
    for (int64_t at = 0; at < stream_length * rows.pitch; at += rows.pitch) {
      Doubles sums[kStreams];
      LK_UNROLL
      for (Doubles& sum : sums) sum = -Doubles{};  // Adding -0 costs nothing.
      for (int64_t i = 0; i < whole; i += 8 * lanes) {
        LK_UNROLL
        for (int r = 0; r < kStreams; ++r) {
          sums[r] += fold_to_doubles(add_tree<8>(Strided<T>{starts[r] + at + i, lanes}));
        }
      }
      LK_UNROLL
      for (int r = 0; r < kStreams; ++r) {
        const Strided<T> rest{starts[r] + at + whole, lanes};
        sums[r] += fold_to_doubles(add_few(magnitude(tail(rest.first + few * lanes)), rest, few));
      }
      LK_UNROLL
      for (int r = 0; r < kStreams; r += kLanes<double>) largest.add(add_across(sums + r));
    }
  };
  rows.width <= lanes       ? iterate(0, 0)
  : rows.width <= 2 * lanes ? iterate(0, 1)
                            : iterate(whole, few);
  return largest.get();
}

// Returns the sum of one run of `count` elements, which it reads in kStreams streams.
template <class T>
LK_INLINE double sum_run(const T* first, int64_t count) {
  constexpr int lanes = kLanes<Compute<T>>;
  const int64_t stream_length = count / (kStreams * lanes) * lanes;
  Doubles sums = {};
  for (int64_t i = 0; i < stream_length; i += lanes) {
    sums += fold_to_doubles(add_tree<kStreams>(Strided<T>{first + i, stream_length}));
  }
  double sum = add_lanes(sums);
  for (int64_t i = kStreams * stream_length; i < count; ++i) sum += std::fabs(load_value(first[i]));
  return sum;
}

// The `count` values must not be negative, and zeros must follow them up to a whole vector.
inline double find_maximum(const double* values, int64_t count) {
  Largest largest;
  for (int64_t i = 0; i < count; i += kLanes<double>) largest.add(load(values + i));
  return largest.get();
}

template <class V>
LK_INLINE void accumulate(double* sums, V v, bool first) {
  if constexpr (sizeof(v[0]) == 4) {
    accumulate(sums, to_doubles<0>(v), first);
    accumulate(sums + kLanes<double>, to_doubles<1>(v), first);
  } else {
    store(sums, first ? v : load(sums) + v);
  }
}

// Writes the sum of each column, and then zeros up to a whole vector of the weight's.
template <class T>
LK_SINGLE_INSTANCE void sum_columns(const Rows<T> rows, double* sums) {
  using V = Vector<Compute<T>>;
  constexpr int lanes = kLanes<Compute<T>>;
  const int64_t whole = rows.width - rows.width % lanes;
  const Tail<T> tail(int(rows.width - whole), rows.end);
  // Adds the rows `top`, `top + gap` and so on.
  const auto pass = [&](int64_t top, int64_t gap, auto add) {
    const T* from = rows.first + top * rows.pitch;
    const int64_t stride = gap * rows.pitch;
    for (int64_t i = 0; i < whole; i += lanes) {
      accumulate(sums + i, add(Strided<T>{from + i, stride}), top == 0);
    }
    if (whole == rows.width) return;
    const auto last = [&](int r) { return magnitude(tail(from + r * stride + whole)); };
    accumulate(sums + whole, add(last), top == 0);
  };
  const int64_t stream_length = rows.count / 8;
  for (int64_t top = 0; top < stream_length; ++top) {
    pass(top, stream_length, [](const auto& at) { return add_tree<8>(at); });
  }
  if (const int few = int(rows.count % 8)) {
    pass(8 * stream_length, 1, [=](const auto& at) { return add_few(V{}, at, few); });
  }
}

}  // namespace lipkern::LK_ISA
