// The AVX-512 kernels for a CPU with AVX2. SIMDe supplies the intrinsics.
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <immintrin.h>
#include <simde/x86/avx512/cmp.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/avx512/mul.h>
#include <simde/x86/avx512/set1.h>
#include <simde/x86/avx512/sqrt.h>

#include <bit>

template <class Half>
struct Halves {
  Half low, high;
};

template <class Result, class Half, class V, class F>
Result apply_to_halves(V value, F f) {
  const auto [low, high] = std::bit_cast<Halves<Half>>(value);
  return std::bit_cast<Result>(Halves<decltype(f(low))>{f(low), f(high)});
}

// The intrinsics that SIMDe 0.7 lacks. A conversion is its 256-bit form on each half.
#define DEFINE_BY_HALVES(name, Result, Half, Argument)                                          \
  inline Result emulate_##name(Argument value) {                                                \
    return apply_to_halves<Result, Half>(value, [](Half half) { return _mm256_##name(half); }); \
  }
DEFINE_BY_HALVES(cvtph_ps, __m512, __m128i, __m256i)
DEFINE_BY_HALVES(cvtepu16_epi32, __m512i, __m128i, __m256i)
DEFINE_BY_HALVES(cvtps_pd, __m512d, __m128, __m256)

template <int rounding>
__m256i emulate_cvtps_ph(__m512 value) {
  return apply_to_halves<__m256i, __m256>(
      value, [](__m256 half) { return _mm256_cvtps_ph(half, rounding); });
}

#undef _mm512_madd_epi16  // The alias of SIMDe 0.7 has the wrong parameters.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtps_ph
#define _mm512_cvtph_ps emulate_cvtph_ps
#define _mm512_cvtepu16_epi32 emulate_cvtepu16_epi32
#define _mm512_cvtps_pd emulate_cvtps_pd
#define _mm512_stream_ps(address, value) (*reinterpret_cast<__m512*>(address) = (value))
#define _mm512_cvtps_ph(value, rounding) emulate_cvtps_ph<rounding>(value)
// With the largest error that the instruction may have.
#define _mm512_rsqrt14_ps(value) ((1 - 0x1p-14f) / _mm512_sqrt_ps(value))

#define __AVX512F__ 1
#define asm(...)  // pin_to_register: no register holds 64 bytes.
#define LK_ISA avx512
#include "cpu/entry.cpp"
#include "cpu/group_sort.cpp"
#include "cpu/lanczos.cpp"
#include "cpu/orthogonal.cpp"
#include "cpu/parallel.cpp"
#include "cpu/project.cpp"
#include "cpu/reflection.cpp"
#include "cpu/spectral_norm.cpp"
#include "cpu/step.cpp"

static_assert(lipkern::kVectorBytes == 64);

extern "C" __attribute__((visibility("default"))) const lipkern::Kernels* get_kernels() {
  return &lipkern::avx512::kernels;
}
