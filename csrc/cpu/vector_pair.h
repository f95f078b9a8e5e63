// A lane type of two vectors.
#pragma once

#include "simd.h"

namespace lipkern {

// Interleaves two chains of dependent operations, since one chain would fill the core's
// scheduler without using its execution units.
template <class V>
struct VectorPair {
  V first, second;
};

#define LK_PAIR_OPERATOR(op)                                              \
  template <class V>                                                      \
  LK_INLINE VectorPair<V> operator op(VectorPair<V> a, VectorPair<V> b) { \
    return {a.first op b.first, a.second op b.second};                    \
  }                                                                       \
  template <class V, class S>                                             \
  LK_INLINE VectorPair<V> operator op(VectorPair<V> a, S b) {             \
    return {a.first op b, a.second op b};                                 \
  }                                                                       \
  template <class V, class B>                                             \
  LK_INLINE void operator op## = (VectorPair<V> & a, B b) {               \
    a = a op b;                                                           \
  }
LK_PAIR_OPERATOR(+)
LK_PAIR_OPERATOR(-)
LK_PAIR_OPERATOR(*)
LK_PAIR_OPERATOR(/)
LK_PAIR_OPERATOR(&)
LK_PAIR_OPERATOR(^)
LK_PAIR_OPERATOR(<<)
LK_PAIR_OPERATOR(>>)
#undef LK_PAIR_OPERATOR

template <class V>
struct Lanes<VectorPair<V>> {
  template <class T>
  using Of = VectorPair<Like<T, V>>;

  template <class T>
  static LK_INLINE Of<T> convert(VectorPair<V> v) {
    return {lipkern::convert<T>(v.first), lipkern::convert<T>(v.second)};
  }
  template <class T>
  static LK_INLINE Of<T> bits_as(VectorPair<V> v) {
    return {lipkern::bits_as<T>(v.first), lipkern::bits_as<T>(v.second)};
  }
  static LK_INLINE VectorPair<V> sqrt(VectorPair<V> v) {
    return {square_root(v.first), square_root(v.second)};
  }
  static LK_INLINE VectorPair<V> rsqrt(VectorPair<V> v) {
    return {Lanes<V>::rsqrt(v.first), Lanes<V>::rsqrt(v.second)};
  }
  static LK_INLINE VectorPair<V> maximum(VectorPair<V> a, VectorPair<V> b) {
    return {Lanes<V>::maximum(a.first, b.first), Lanes<V>::maximum(a.second, b.second)};
  }
  static LK_INLINE void multiply_wide(VectorPair<V> v, uint32_t factor, VectorPair<V>& high,
                                      VectorPair<V>& low) {
    Lanes<V>::multiply_wide(v.first, factor, high.first, low.first);
    Lanes<V>::multiply_wide(v.second, factor, high.second, low.second);
  }
};

template <class V>
LK_INLINE VectorPair<V> mask_where_zero(VectorPair<V> v, VectorPair<V> test) {
  return {mask_where_zero(v.first, test.first), mask_where_zero(v.second, test.second)};
}

}  // namespace lipkern
