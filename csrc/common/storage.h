// The types that weights are stored in, and the way to and from the type they are computed in.
#pragma once

#include "lanes.h"

namespace lipkern {

enum class Dtype : uint8_t { float32, float64, bfloat16, float16 };

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class T>
constexpr bool is_16_bit = sizeof(T) == 2;

// The type of the arithmetic and of the optimiser's state.
template <class T>
using Compute = std::conditional_t<is_16_bit<T>, float, T>;

template <class T>
constexpr Dtype kDtype = std::is_same_v<T, float>      ? Dtype::float32
                         : std::is_same_v<T, double>   ? Dtype::float64
                         : std::is_same_v<T, BFloat16> ? Dtype::bfloat16
                                                       : Dtype::float16;

inline Dtype get_compute_dtype(Dtype dtype) {
  return dtype == Dtype::float64 ? dtype : Dtype::float32;
}

// Calls `f` with a value of the storage type.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class F>
LK_INLINE auto with_storage(Dtype dtype, F&& f) {
  if (dtype == Dtype::float32) return f(float{});
  if (dtype == Dtype::float64) return f(double{});
  if (dtype == Dtype::bfloat16) return f(BFloat16{});
  return f(Float16{});
}

LK_INLINE int64_t get_element_size(Dtype dtype) {
  return dtype == Dtype::float32 ? 4 : dtype == Dtype::float64 ? 8 : 2;
}

// Converts the 16-bit value in the low half of each 32-bit lane, exactly.
template <class T, class U>
LK_INLINE Like<float, U> widen(U bits) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return bits_as<float>(bits << 16);
  } else {
#ifdef __CUDA_ARCH__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(uint16_t(bits)));
    return value;
#else
    const auto size = bits_as<int32_t>(bits & 0x7fffu);
    const auto rebiased = (size << 13) + (112 << 23);
    const auto subnormal = bits_as<int32_t>(convert<float>(size) * 0x1p-24f);
    const auto wide = size < 0x400 ? subnormal : size < 0x7c00 ? rebiased : rebiased + (112 << 23);
    return bits_as<float>(bits_as<uint32_t>(wide) | (bits & 0x8000u) << 16);
#endif
  }
}

// The dither that rounds to the nearest value.
constexpr uint32_t kNearestDither = 0x8000;

// Rounds to 16 bits, away from zero with the probability that keeps the mean if `dither` is uniform
// on [0, 2^16), and toward zero if it is 0.
template <class T, class V>
LK_INLINE Like<uint32_t, V> narrow(V value, Like<uint32_t, V> dither) {
  using U = Like<uint32_t, V>;
  const U bits = bits_as<uint32_t>(value);
  if constexpr (std::is_same_v<T, BFloat16>) {
    return value == value ? (bits + dither) >> 16 : U{} + 0x7fc0u;
  } else {
    const V size = bits_as<float>(bits & 0x7fffffffu);
    const V small = size < 0x1p-14f ? size : V{};
    const U subnormal = (bits_as<uint32_t>(convert<int32_t>(small * 0x1p40f)) + dither) >> 16;
    const U normal = ((bits_as<uint32_t>(size) + (dither >> 3)) >> 13) - (112u << 10);
    const U rounded = size < 0x1p-14f ? subnormal : size < 65536.f ? normal : U{} + 0x7c00u;
    return value == value ? rounded | (bits >> 16 & 0x8000u) : U{} + 0x7e00u;
  }
}

template <class T>
LK_INLINE Compute<T> load_value(T stored) {
  if constexpr (is_16_bit<T>) {
    return widen<T>(uint32_t{stored.bits});
  } else {
    return stored;
  }
}

template <class T>
LK_INLINE T to_storage(Compute<T> value, uint32_t dither = 0) {
  if constexpr (is_16_bit<T>) {
    return T{uint16_t(narrow<T>(value, dither))};
  } else {
    return value;
  }
}

LK_INLINE double read(const void* data, Dtype dtype, int64_t i) {
  return with_storage(dtype, [=](auto type) -> double {
    return load_value(static_cast<const decltype(type)*>(data)[i]);
  });
}

// A number that the host knows, or one that a kernel must read on its device.
struct Scalar {
  union {
    double value = 0;
    const void* data;
  };
  Dtype dtype = Dtype::float64;
  bool on_device = false;

  LK_INLINE double get() const { return on_device ? read(data, dtype, 0) : value; }
};

}  // namespace lipkern
