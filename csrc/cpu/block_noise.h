// The noise for a block of elements. Philox and Box-Muller each get a short loop whose iterations
// the core can overlap, and their results wait in the L1 cache.
#pragma once

#include "../common/noise.h"
#include "vector_pair.h"

namespace lipkern::LK_ISA {

// Blocks are aligned in the unsharded parameter, so none straddles a multiple of 2^32.
constexpr int kBlock = 512;

constexpr int kFloats = kLanes<float>;

// Stores the 8 elements of each counter in `words`. Lane k of every 16 bytes becomes one vector.
LK_INLINE void store_normals(const Vector<uint32_t> (&words)[4], float* to) {
  using U = Vector<uint32_t>;
  using Lower = Interleave<kFloats, 1, 0>;
  using Upper = Interleave<kFloats, 1, 1>;
  const auto interleave = [](U a, U b) {
    return VectorPair<U>{shuffle<Lower>(a, b), shuffle<Upper>(a, b)};
  };
  VectorPair<VectorPair<Vector<float>>> cosine, sine;
  compute_normal_pair(
      VectorPair<VectorPair<U>>{interleave(words[0], words[1]), interleave(words[2], words[3])},
      cosine, sine);
  const auto store_lanes = [=](int half, int k0, int k1, Vector<float> c, Vector<float> s) {
    const auto locate = [=](int counter) {
      return to + counter / 4 * kNoiseGroup + counter % 4 * 4 + half * kNoiseGroup / 2;
    };
    store(locate(k0 * kFloats / 4), shuffle<Lower>(c, s));
    store(locate(k1 * kFloats / 4), shuffle<Upper>(c, s));
  };
  store_lanes(0, 0, 1, cosine.first.first, sine.first.first);
  store_lanes(0, 2, 3, cosine.first.second, sine.first.second);
  // Philox leaves the lanes of words 2 and 3 in the order 0, 2, 1, 3.
  store_lanes(1, 0, 2, cosine.second.first, sine.second.first);
  store_lanes(1, 1, 3, cosine.second.second, sine.second.second);
}

// Fills `noise` from element `first` of the block up to `last`, both rounded outward.
// `fetch(i)` is called for every sixteenth element i, at even intervals.
template <class Fetch>
void generate_noise(const NoiseStream stream, int64_t block, int first, int last, float* noise,
                    Fetch fetch) {
  using U = Vector<uint32_t>;
  constexpr int stride = 8 * kFloats;
  U words[kBlock / stride + 1][4];
  const int begin = first / stride, end = int(ceil_div(last, stride));
  int fetched = begin * stride;
  const auto fetch_half = [&] {
    for (int line = 0; line < stride / 32; ++line, fetched += 16) fetch(fetched);
  };

  const uint64_t counter = get_counter(block * kBlock + begin * stride);
  const U lane = iota<uint32_t>(), order = lane % 4 * (kFloats / 4) + lane / 4;
  VectorPair<U> low = VectorPair<U>{order, order + kFloats} + uint32_t(counter);
  for (int i = begin; i < end; i += 2, low += uint32_t{2 * kFloats}) {
    VectorPair<U> word[4];
    stream.draw(low, uint32_t(counter >> 32), word);
    for (int k = 0; k < 4; ++k) {
      words[i][k] = word[k].first;
      words[i + 1][k] = word[k].second;
    }
    fetch_half();
    if (i + 1 < end) fetch_half();
  }
  for (int i = begin; i < end; ++i) {
    store_normals(words[i], noise + i * stride);
    fetch_half();
  }
}

}  // namespace lipkern::LK_ISA
