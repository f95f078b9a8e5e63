// The input elements that a convolution reads at each output pixel, as the rows of a matrix.
#pragma once

#include "../common/kernels.h"
#include "products.h"

namespace lipkern::LK_ISA {

// Whether a row of the stored weight is [channel][tap], which differs from [tap][channel].
inline bool has_taps_last(const Operator& op) {
  return !op.channels_last && op.taps > 1 && op.channels > 1;
}

// Vectors are [input pixel][channel].
template <class S>
class Patches {
 public:
  Patches(const Operator& op, bool taps_last, int64_t pitch)
      : op_(op), taps_last_(taps_last), pitch_(pitch) {}

  // Row p of `columns` gets what the taps read at output pixel `first + p`, in the weight's order.
  LK_SINGLE_INSTANCE void gather(const S* x, int64_t first, int pixels, S* columns) const {
    const int64_t channels = op_.channels, taps = op_.taps;
    for (int p = 0; p < pixels; ++p, columns += pitch_) {
      for_each_tap(first + p, [&](int64_t tap, int64_t pixel, int64_t count) {
        const S* from = x + max_int64(pixel, 0) * channels;
        if (taps_last_) {
#pragma GCC unroll 4
          for (int64_t c = 0; c < count; ++c) columns[c * taps + tap] = pixel < 0 ? 0 : from[c];
        } else if (pixel < 0) {
          std::fill_n(columns + tap * channels, count, S{0});
        } else {
          copy(columns + tap * channels, from, count);
        }
      });
    }
  }

  // The adjoint of gather, added into `z`, which starts at input pixel `lowest`.
  LK_SINGLE_INSTANCE void scatter(const S* columns, int64_t first, int pixels, S* z,
                                  int64_t lowest) const {
    const int64_t channels = op_.channels, taps = op_.taps;
    for (int p = 0; p < pixels; ++p, columns += pitch_) {
      for_each_tap(first + p, [&](int64_t tap, int64_t pixel, int64_t count) {
        if (pixel < 0) return;
        S* to = z + (pixel - lowest) * channels;
        if (taps_last_) {
#pragma GCC unroll 4
          for (int64_t c = 0; c < count; ++c) to[c] += columns[c * taps + tap];
        } else {
          add(to, columns + tap * channels, count);
        }
      });
    }
  }

 private:
  // Calls f(first tap, its input pixel, elements) for output pixel `n`. Taps that read a run of
  // pixels are merged, unless the weight has its taps last.
  template <class F>
  LK_INLINE void for_each_tap(int64_t n, F f) const {
    const Axis& last_axis = op_.axes[2];
    const int64_t run = last_axis.dilation == 1 && !taps_last_ ? last_axis.taps : 1;
    const int64_t channels = op_.channels, outputs = op_.outputs;
    const int32_t* const pixels = op_.gather + n;
    for (int64_t tap = 0, taps = op_.taps; tap < taps; tap += run) {
      const int64_t pixel = pixels[tap * outputs];
      if (pixel >= 0 && pixels[(tap + run - 1) * outputs] == pixel + run - 1) {
        f(tap, pixel, run * channels);
      } else {
        for (int64_t t = tap; t < tap + run; ++t) f(t, int64_t{pixels[t * outputs]}, channels);
      }
    }
  }

  const Operator& op_;
  bool taps_last_;
  int64_t pitch_;
};

}  // namespace lipkern::LK_ISA
