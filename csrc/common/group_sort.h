// GroupSort: each group's values, permuted by the stable ascending order of its keys.
#pragma once

#include "storage.h"

namespace lipkern {

// Three dense arrays of [groups][size][inner].
struct GroupPermutation {
  const void *keys, *values;
  void* result;
  int64_t groups, inner;
  int32_t size;
  Dtype dtype;
  bool inverse;  // Whether to undo the sort, as the gradient does.
};

// The work per element grows with the group's size, so larger groups are left to torch.sort.
constexpr int kMaxGroupSize = 64;

// As in torch.sort, NaN is last. This has no branches, so that loops over it are vectorised.
template <class S>
LK_INLINE bool sorts_before(S a, S b) {
  return !(a >= b) & (a == a);
}

// Values are moved as bits, since a compiler does not vectorise a choice between structs.
template <class T>
using Bits = std::conditional_t<is_16_bit<T>, uint16_t, T>;

template <class T>
LK_INLINE Compute<T> load_key(Bits<T> bits) {
  return load_value(T{bits});
}

// Permutes a group whose elements are `stride` apart. With a constant size it stays in registers,
// and selections replace indexing, so that loops over groups are vectorised.
template <class T, int size, bool inverse>
LK_INLINE void permute_small_group(const Bits<T>* keys, const Bits<T>* values, Bits<T>* result,
                                   int64_t stride) {
  if constexpr (size == 2) {  // GCC turns the general form into branches.
    const bool swaps = sorts_before(load_key<T>(keys[stride]), load_key<T>(keys[0]));
    const Bits<T> first = values[0], second = values[stride];
    result[0] = swaps ? second : first;
    result[stride] = swaps ? first : second;
    return;
  }
  int ranks[size] = {};
  Bits<T> inputs[size];
  LK_UNROLL
  for (int i = 0; i < size; ++i) {
    inputs[i] = values[i * stride];
    LK_UNROLL
    for (int j = 0; j < i; ++j) {
      const bool swaps = sorts_before(load_key<T>(keys[i * stride]), load_key<T>(keys[j * stride]));
      ranks[j] += swaps;
      ranks[i] += !swaps;
    }
  }
  LK_UNROLL
  for (int i = 0; i < size; ++i) {
    Bits<T> output = inputs[0];
    LK_UNROLL
    for (int j = 1; j < size; ++j) {
      const Bits<T> input = inputs[j];  // Under the condition, nvcc would index by the rank.
      output = (inverse ? ranks[i] == j : ranks[j] == i) ? input : output;
    }
    result[i * stride] = output;
  }
}

template <class T>
LK_INLINE void permute_group(const Bits<T>* keys, const Bits<T>* values, Bits<T>* result,
                             int64_t stride, int size, bool inverse) {
  LK_NO_UNROLL
  for (int i = 0; i < size; ++i) {
    const Compute<T> key = load_key<T>(keys[i * stride]);
    int rank = 0;
    for (int j = 0; j < size; ++j) {
      const Compute<T> other = load_key<T>(keys[j * stride]);
      rank += j < i ? !sorts_before(key, other) : sorts_before(other, key);
    }
    result[(inverse ? i : rank) * stride] = values[(inverse ? rank : i) * stride];
  }
}

// Calls `visit_groups(size, f)`, which must call f(first element, stride) for its groups.
template <class T, class Visit>
LK_INLINE void permute_visited(const GroupPermutation& p, Visit visit_groups) {
  const auto* const keys = static_cast<const Bits<T>*>(p.keys);
  const auto* const values = static_cast<const Bits<T>*>(p.values);
  auto* const result = static_cast<Bits<T>*>(p.result);
  const auto permute_small = [=](auto size, auto inverse) {
    visit_groups(size, [=](int64_t i, int64_t stride) {
      permute_small_group<T, decltype(size)::value, decltype(inverse)::value>(keys + i, values + i,
                                                                              result + i, stride);
    });
  };
  const std::integral_constant<int, 4> four;
  if (p.size == 2) {  // A swap is its key inverse.
    permute_small(std::integral_constant<int, 2>{}, std::false_type{});
  } else if (p.size == 4) {
    p.inverse ? permute_small(four, std::true_type{}) : permute_small(four, std::false_type{});
  } else {
    visit_groups(p.size, [=](int64_t i, int64_t stride) {
      permute_group<T>(keys + i, values + i, result + i, stride, p.size, p.inverse);
    });
  }
}

}  // namespace lipkern
