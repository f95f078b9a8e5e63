// The noise as a pure function of seed, parameter, step and element. docs/architecture.md gives the
// layout of the counter, which stored runs depend on.
#pragma once

#include "lanes.h"

namespace lipkern {

// Philox4x32-7, which passes BigCrush (Salmon et al., 2011). Each product moves from one pair of
// words to the other, so in vectors, words 0 and 1 keep their lanes and words 2 and 3 stay in
// multiply_wide's other order.
template <class U>
LK_INLINE void philox(U (&word)[4], uint32_t key0, uint32_t key1) {
  LK_UNROLL
  for (uint32_t round = 0; round < 7; ++round) {
    const U first = word[1] ^ (key0 + round * 0x9E3779B9u);
    const U second = word[3] ^ (key1 + round * 0xBB67AE85u);
    U high[2];
    Lanes<U>::multiply_wide(word[0], 0xD2511F53u, high[0], word[3]);
    Lanes<U>::multiply_wide(word[2], 0xCD9E8D57u, high[1], word[1]);
    word[0] = high[1] ^ first;
    word[2] = high[0] ^ second;
  }
}

// The random bits of one parameter at one step.
struct NoiseStream {
  uint32_t key0, key1, step_high, step_low, parameter;

  static LK_INLINE NoiseStream create(uint64_t seed, uint32_t parameter, uint64_t step) {
    return {uint32_t(seed), uint32_t(seed >> 32), uint32_t(step >> 32 & 0x7fff) << 16,
            uint32_t(step), parameter};
  }

  // Writes the four words of counter `low + 2^32 high`.
  template <class U>
  LK_INLINE void draw(U low, uint32_t high, U (&word)[4]) const {
    word[0] = low;
    word[1] = U{} + (high | step_high);
    word[2] = U{} + step_low;
    word[3] = U{} + parameter;
    philox(word, key0, key1);
  }
};

// A cheap keyed hash of a word, whose high bits are uniform.
template <class U>
LK_INLINE U scramble(U word, uint32_t shift, uint32_t mask) {
  const U spread = word * 0x9E3779B9u + shift;
  return (spread ^ (spread >> 16) ^ mask) * 0x846CA68Bu;
}

// The bits for stochastic rounding. Rounding needs each element's dither to be uniform and fresh at
// each step, and no more, so one Philox draw per tensor keys a two-multiply hash of the index. A
// second Philox per element would make a 16-bit step slower than a 32-bit one.
struct Dither {
  uint32_t shift, mask;

  static LK_INLINE Dither create(const NoiseStream& stream) {
    uint32_t word[4];
    stream.draw(0u, 0x80000000u, word);
    return {word[0], word[1]};
  }

  // Returns 16 bits for element `low + 2^32 high`.
  template <class U>
  LK_INLINE U at(U low, uint32_t high) const {
    return scramble(low, shift, mask + high * 0x7FEB352Du) >> 16;
  }
};

// A counter gives eight elements: words 0 and 1 give four consecutive ones in the first half of a
// group of 32, and words 2 and 3 the corresponding four in the second half.
constexpr int kNoiseGroup = 32;

LK_INLINE uint64_t get_counter(int64_t element) {
  return uint64_t(element) / kNoiseGroup * 4 + uint64_t(element) / 4 % 4;
}

// Box-Muller from one word a: radius sqrt(-2 ln u) with u = (a / 2 + 1/2) / 2^31, and angle
// 2 pi b / 2^32. With b = a times the golden ratio, the points (a, b) are a lattice that covers the
// square evenly, so radius and angle both have their full resolution. The polynomials are Chebyshev
// interpolants accurate to 7e-8, so every device computes the same values.
template <class U, class V>
LK_INLINE void compute_normal_pair(U a, V& cosine, V& sine) {
  const U b = a * 0x9E3779B9u;
  const V u = convert<float>(bits_as<int32_t>(a >> 1)) * 0x1p-31f + 0x1p-32f;
  // u = 2^exponent (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
  const U exponent = (bits_as<uint32_t>(u) - 0x3F3504F3u) & 0xFF800000u;  // This is scaled by 2^23.
  const V f = bits_as<float>(bits_as<uint32_t>(u) - exponent) - 1.f;
  const V log =
      f * polynomial(f, -1.99999995f, 0.999999928f, -0.666683866f, 0.500027044f, -0.399118667f,
                     0.331559858f, -0.299548026f, 0.285385164f, -0.170666261f);
  const V radius =
      square_root(convert<float>(bits_as<int32_t>(exponent)) * (-1.38629436f * 0x1p-23f) + log);

  // Dropping b's top bit folds the angle into x quarter turns, |x| <= 1; the half turn is a sign.
  const V x = convert<float>(bits_as<int32_t>(b << 1)) * 0x1p-31f;
  const V signed_radius =
      bits_as<float>(bits_as<uint32_t>(radius) ^ ((b + 0x40000000u) & 0x80000000u));
  const V square = x * x;
  cosine = signed_radius * polynomial(square, 0.999999953f, -1.2336982f, 0.253650674f,
                                      -0.0208105152f, 0.000858134467f);
  sine = (signed_radius * x) * polynomial(square, 1.57079632f, -0.64596376f, 0.0796899183f,
                                          -0.00467414384f, 0.000151671704f);
}

}  // namespace lipkern
