// The arithmetic is written once, over a lane type: a scalar on the GPU, a compiler vector on the
// CPU. These are the few operations that the two spell differently.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __CUDACC__
#define LK_INLINE __host__ __device__ __forceinline__
#else
#define LK_INLINE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define LK_UNROLL _Pragma("unroll")
// nvcc unrolls most loops four times, which only lengthens the build where they are short.
#define LK_NO_UNROLL _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define LK_UNROLL
#define LK_NO_UNROLL
#else
#define LK_UNROLL _Pragma("GCC unroll 16")
#define LK_NO_UNROLL
#endif

namespace lipkern {

template <class To, class From>
LK_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// This primary template is for scalars, and cpu/simd.h adds the vectors.
template <class V, class = void>
struct Lanes {
  template <class T>
  using Of = T;

  template <class T>
  static LK_INLINE T convert(V v) {
    return static_cast<T>(v);
  }
  template <class T>
  static LK_INLINE T bits_as(V v) {
    return bit_cast<T>(v);
  }
  static LK_INLINE V sqrt(V v) { return std::sqrt(v); }
  static LK_INLINE V rsqrt(V v) {
#ifdef __CUDA_ARCH__
    return ::rsqrt(v);
#else
    return 1 / std::sqrt(v);
#endif
  }
  static LK_INLINE V maximum(V a, V b) { return a > b ? a : b; }
  // Computes both halves of a 32-bit lane's product with `factor`. Vectors may reorder their lanes,
  // in a way that a second product undoes.
  static LK_INLINE void multiply_wide(V v, uint32_t factor, V& high, V& low) {
    const uint64_t product = uint64_t{v} * factor;
    high = V(product >> 32);
    low = V(product);
  }
};

// The type with as many lanes as V, each of type T.
template <class T, class V>
using Like = typename Lanes<V>::template Of<T>;

template <class T, class V>
LK_INLINE Like<T, V> convert(V v) {
  return Lanes<V>::template convert<T>(v);
}

template <class T, class V>
LK_INLINE Like<T, V> bits_as(V v) {
  return Lanes<V>::template bits_as<T>(v);
}

template <class V>
LK_INLINE V square_root(V v) {
  return Lanes<V>::sqrt(v);
}

// Returns `b` if either is NaN.
template <class V>
LK_INLINE V maximum(V a, V b) {
  return Lanes<V>::maximum(a, b);
}

// Returns `v`, or 0 in the lanes where `test` is 0.
template <class V>
LK_INLINE V mask_where_zero(V v, V test) {
  return test == 0 ? V{} : v;
}

// Evaluates by Horner's rule. The coefficients start at the lowest power.
template <class V, class... Rest>
LK_INLINE V polynomial(V x, float c0, float c1, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return x * c1 + c0;
  } else {
    return polynomial(x, c1, rest...) * x + c0;
  }
}

LK_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
LK_INLINE constexpr int64_t min_int64(int64_t a, int64_t b) { return a < b ? a : b; }
LK_INLINE constexpr int64_t max_int64(int64_t a, int64_t b) { return a < b ? b : a; }

// A maximum that keeps NaN, so that a non-finite weight cannot report a finite norm.
LK_INLINE double max_propagate_nan(double a, double b) { return a > b || a != a ? a : b; }

}  // namespace lipkern
