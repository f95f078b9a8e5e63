// Compiler vectors as lane types, at the width of the instruction set being compiled for.
#pragma once

#include <utility>

#if defined(__SSE2__)
// GCC 12 warns about its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "../common/storage.h"

// A function that is never inlined or cloned, so that it is compiled once and all its callers get
// the same rounding.
#ifdef __clang__
#define LK_SINGLE_INSTANCE __attribute__((noinline))
#else
#define LK_SINGLE_INSTANCE __attribute__((noipa))
#endif

namespace lipkern {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define LK_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define LK_X86(name) _mm256_##name
#else
constexpr int kVectorBytes = 16;
#if defined(__SSE2__)
#define LK_X86(name) _mm_##name
#endif
#endif

template <class T, int count>
struct VectorOf {
  typedef T type __attribute__((vector_size(count * sizeof(T))));
};

template <class T>
constexpr int kLanes = kVectorBytes / int{sizeof(T)};

template <class T>
using Vector = typename VectorOf<T, kLanes<T>>::type;

// Lane i of the result is lane `Pick::at(i)` of a and b laid end to end.
template <class Pick, class V, int... i>
LK_INLINE V shuffle(V a, V b, std::integer_sequence<int, i...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(i)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pick::at(i)...});
#endif
}

template <class Pick, class V>
LK_INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

// Picks the low or high halves of 64-bit lanes: in each 16 bytes, a's two and then b's.
template <int lanes, int high>
struct Halves {
  static constexpr int at(int i) { return i / 4 * 4 + i % 2 * 2 + high + i % 4 / 2 * lanes; }
};

template <class V>
struct Lanes<V, std::enable_if_t<!std::is_arithmetic_v<V> && !std::is_class_v<V>>> {
  using Element = std::decay_t<decltype(std::declval<V>()[0])>;
  static constexpr int count = sizeof(V) / sizeof(Element);

  template <class T>
  using Of = typename VectorOf<T, count>::type;

  template <class T>
  static LK_INLINE Of<T> convert(V v) {
    return __builtin_convertvector(v, Of<T>);
  }

  template <class T>
  static LK_INLINE Of<T> bits_as(V v) {
    return Of<T>(v);
  }

  static LK_INLINE V sqrt(V v) {
#ifdef LK_X86
    if constexpr (sizeof(Element) == 4) {
      return LK_X86(sqrt_ps)(v);
    } else {
      return LK_X86(sqrt_pd)(v);
    }
#else
    for (int i = 0; i < count; ++i) v[i] = std::sqrt(v[i]);
    return v;
#endif
  }

  // Floats take an estimate and one Newton step, good to 3e-7: the divider is Adam's bottleneck.
  static LK_INLINE V rsqrt(V v) {
#ifdef LK_X86
    if constexpr (sizeof(Element) == 4) {
      const V finite = minimum(V{} + 1e38f, v);
#ifdef __AVX512F__
      const V estimate = _mm512_rsqrt14_ps(finite);
#else
      const V estimate = LK_X86(rsqrt_ps)(finite);
#endif
      return estimate * (1.5f - (finite * estimate) * (estimate * 0.5f));
    }
#endif
    return 1 / sqrt(v);
  }

  // GCC emits a comparison and a mask for these if an operand is constant.
  static LK_INLINE V maximum(V a, V b) {
#ifdef LK_X86
    if constexpr (std::is_same_v<V, Vector<float>>) return LK_X86(max_ps)(a, b);
#endif
    return a > b ? a : b;
  }
  static LK_INLINE V minimum(V a, V b) {
#ifdef LK_X86
    if constexpr (std::is_same_v<V, Vector<float>>) return LK_X86(min_ps)(a, b);
#endif
    return a < b ? a : b;
  }

  // Even and odd lanes are multiplied apart, and one shuffle joins them: of every four lanes, the
  // middle two are swapped.
  static LK_INLINE void multiply_wide(V v, uint32_t factor, V& high, V& low) {
    using Wide = Vector<uint64_t>;
    const auto product = [=](Wide x) {
#ifdef LK_X86
      using Integers = decltype(LK_X86(set1_epi32)(0));
      return Vector<float>(LK_X86(mul_epu32)(Integers(x), LK_X86(set1_epi32)(int(factor))));
#else
      return Vector<float>((x & 0xffffffffu) * uint64_t{factor});
#endif
    };
    const auto even = product(Wide(v)), odd = product(Wide(v) >> 32);
    high = V(shuffle<Halves<count, 1>>(even, odd));
    low = V(shuffle<Halves<count, 0>>(even, odd));
  }
};

namespace LK_ISA {

// Unlike memcpy, which GCC may split in halves and pass through the stack, this is one instruction.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V>
LK_INLINE V load_raw(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
LK_INLINE void store_raw(void* to, V v) {
  static_cast<Unaligned<V>*>(to)->value = v;
}

// Loads one vector of the type that T is computed in.
template <class T>
LK_INLINE Vector<Compute<T>> load(const T* from) {
  if constexpr (is_16_bit<T>) {
    const auto halves = load_raw<Like<uint16_t, Vector<float>>>(from);
#ifdef __AVX2__
    // GCC splits the portable conversion into four instructions, and knows nothing of F16C.
    using Packed = VectorOf<long long, kVectorBytes / 16>::type;
    if constexpr (std::is_same_v<T, Float16>) return LK_X86(cvtph_ps)(Packed(halves));
    return widen<T>(Vector<uint32_t>(LK_X86(cvtepu16_epi32)(Packed(halves))));
#else
    return widen<T>(convert<uint32_t>(halves));
#endif
  } else {
    return load_raw<Vector<T>>(from);
  }
}

// Stores the low half of each lane. The high halves must be zero.
LK_INLINE void store_halves(void* to, Vector<uint32_t> wide) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  store_raw(to, _mm_packus_epi32(_mm256_castsi256_si128(__m256i(wide)),
                                 _mm256_extracti128_si256(__m256i(wide), 1)));
#else
  store_raw(to, convert<uint16_t>(wide));
#endif
}

// 16-bit types round stochastically.
template <class T>
LK_INLINE void store(T* to, Vector<Compute<T>> v, Vector<uint32_t> dither) {
#ifdef __AVX2__
  if constexpr (std::is_same_v<T, Float16>) {
    // The dither is added as a share of float16's spacing, and F16C then rounds toward zero.
    using V = Vector<float>;
    const auto bits = bits_as<uint32_t>(v);
    const V power =
        Lanes<V>::minimum(maximum(V(bits & 0x7f800000u), V{} + 0x1p-14f), V{} + 0x1p15f);
    const V share = convert<float>(bits_as<int32_t>(dither >> 3)) * 0x1p-23f;
    const V moved = v + V(bits_as<uint32_t>(power) | (bits & 0x80000000u)) * share;
    // That alone would never reach infinity. This does from 65536 on.
    return store_raw(to, LK_X86(cvtps_ph)(moved * 0x1p112f * 0x1p-112f, _MM_FROUND_TO_ZERO));
  }
#endif
  if constexpr (is_16_bit<T>) {
    store_halves(to, narrow<T>(v, dither));
  } else {
    store_raw(to, v);
  }
}

// 16-bit types round toward zero, and the value must be within their range.
template <class T>
LK_INLINE void store(T* to, Vector<Compute<T>> v) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_halves(to, bits_as<uint32_t>(v) >> 16);
#ifdef __AVX2__
  } else if constexpr (std::is_same_v<T, Float16>) {
    store_raw(to, LK_X86(cvtps_ph)(v, _MM_FROUND_TO_ZERO));
#endif
  } else {
    store(to, v, Vector<uint32_t>{});
  }
}

// Converts `count` elements of an array of `dtype`, from index `first`.
template <class S>
LK_SINGLE_INSTANCE void convert_elements(S* to, const void* data, Dtype dtype, int64_t first,
                                         int64_t count) {
  with_storage(dtype, [=](auto type) {
    const auto* from = static_cast<const decltype(type)*>(data) + first;
    for (int64_t i = 0; i < count; ++i) to[i] = S(load_value(from[i]));
  });
}

// Stops the compiler from loading a value anew at each use, or from rewriting the loop around it.
template <class V>
LK_INLINE V pin_to_register(V v) {
#ifdef LK_X86
  asm("" : "+v"(v));
#endif
  return v;
}

// Returns the vector 0, 1, 2, ...
template <class T>
LK_INLINE Vector<T> iota() {
  Vector<T> v{};
  LK_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) v[i] = T(i);
  return v;
}

template <class V>
LK_INLINE V magnitude(V v) {
  using Bits = std::conditional_t<sizeof(v[0]) == 4, uint32_t, uint64_t>;
  return bit_cast<V>(bits_as<Bits>(v) & ~Bits{0} >> 1);
}

template <int half, class V>
LK_INLINE auto extract_half(V v) {
  using Half = typename VectorOf<typename Lanes<V>::Element, Lanes<V>::count / 2>::type;
  return load_raw<Half>(reinterpret_cast<const char*>(&v) + half * sizeof(Half));
}

// Converts the lower or upper half of a float vector to double precision.
template <int half>
LK_INLINE Vector<double> to_doubles(Vector<float> v) {
#ifdef __AVX2__
  return LK_X86(cvtps_pd)(extract_half<half>(v));
#else
  return convert<double>(extract_half<half>(v));
#endif
}

template <class V>
LK_INLINE auto add_lanes(V v) {
  if constexpr (Lanes<V>::count == 2) {
    return v[0] + v[1];
  } else {
    return add_lanes(extract_half<0>(v) + extract_half<1>(v));
  }
}

// Picks `width` lanes of a, then of b, from the lower or upper half of each run of four lanes.
template <int lanes, int width, int upper>
struct Interleave {
  static constexpr int at(int i) {
    return i / 4 * 4 + 2 * upper + (i / width % 2) * lanes + (width == 1 ? i % 4 / 2 : i % 2);
  }
};

// Returns the lane sums of four vectors, in a third of the instructions of four separate sums.
template <class V>
LK_INLINE auto add_lanes(V a, V b, V c, V d) {
  constexpr int n = Lanes<V>::count;
  const auto merge = [](auto width, V x, V y) {
    return shuffle<Interleave<n, width(), 0>>(x, y) + shuffle<Interleave<n, width(), 1>>(x, y);
  };
  constexpr std::integral_constant<int, 1> singles;
  const V sums =
      merge(std::integral_constant<int, 2>{}, merge(singles, a, b), merge(singles, c, d));
  if constexpr (n == 4) {
    return sums;
  } else if constexpr (n == 8) {
    return extract_half<0>(sums) + extract_half<1>(sums);
  } else {
    const auto eight = extract_half<0>(sums) + extract_half<1>(sums);
    return extract_half<0>(eight) + extract_half<1>(eight);
  }
}

// Exchanges the odd runs of `width` lanes of a with the even ones of b, and picks the new a or b.
template <int lanes, int width, int second>
struct Exchange {
  static constexpr int at(int i) { return i + second * width + (i & width ? lanes - width : 0); }
};

template <int width, class V, int lanes>
LK_INLINE void transpose_lanes(V (&rows)[lanes]) {
  LK_UNROLL
  for (int i = 0; i < lanes; ++i) {
    if (i & width) continue;
    const V a = rows[i], b = rows[i + width];
    rows[i] = shuffle<Exchange<lanes, width, 0>>(a, b);
    rows[i + width] = shuffle<Exchange<lanes, width, 1>>(a, b);
  }
  if constexpr (width > 1) transpose_lanes<width / 2>(rows);
}

// Stores the transpose of the square block whose rows are get_row(0), get_row(1) and so on.
template <class S, class F>
LK_INLINE void transpose_block(F get_row, S* to, int64_t pitch) {
  Vector<S> rows[kLanes<S>];
  LK_UNROLL
  for (int i = 0; i < kLanes<S>; ++i) rows[i] = get_row(i);
  transpose_lanes<kLanes<S> / 2>(rows);
  LK_UNROLL
  for (int i = 0; i < kLanes<S>; ++i) store(to + i * pitch, rows[i]);
}

}  // namespace LK_ISA
}  // namespace lipkern
