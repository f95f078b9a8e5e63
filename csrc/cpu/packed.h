// Matrices that are packed, each with its transpose, for repeated products with a few columns.
//
// They hold either S or pairs of 16-bit integers, which take half of the bytes and two thirds of
// the time. Matrices and columns are rounded stochastically, so no input makes the errors add up.
#pragma once

#include <cmath>
#include <vector>

#include "../common/noise.h"
#include "buffer.h"
#include "parallel.h"
#include "products.h"

namespace lipkern::LK_ISA {

#ifdef LK_X86
template <class S>
constexpr bool kCanQuantize = sizeof(S) == 4;

// Multiplies the 16-bit integers of a and b, and adds both products of each lane to its sum.
LK_INLINE Vector<int32_t> add_pair_products(Vector<int32_t> sums, Vector<int32_t> a,
                                            Vector<int32_t> b) {
  using Integers = decltype(LK_X86(set1_epi32)(0));
  return pin_to_register(sums + Vector<int32_t>(LK_X86(madd_epi16)(Integers(a), Integers(b))));
}
#else
template <class S>
constexpr bool kCanQuantize = false;

// This is named only in branches that kCanQuantize discards.
Vector<int32_t> add_pair_products(Vector<int32_t>, Vector<int32_t>, Vector<int32_t>);
#endif

// The largest magnitude that is rounded to a 16-bit integer.
constexpr double kMaxQuantized = 32766;

// Rounds both vectors to 16-bit integers, and returns them as the halves of each lane.
template <class V>
LK_INLINE V round_to_pairs(V low, V high) {
  constexpr float shift = 0x1.8p23f;  // The sum has the rounded integer in its lowest bits.
  return V((bits_as<uint32_t>(low + shift) & 0xffff) | bits_as<uint32_t>(high + shift) << 16);
}

// Returns a uniform number between -1/2 and 1/2 for each of the indices from `first` on.
LK_INLINE Vector<float> draw_dither(int64_t first, uint32_t key) {
  key ^= 0x33333333u;  // The same key gives a search its start.
  const auto bits = scramble(uint32_t(first) + iota<uint32_t>(), key, key);
  return convert<float>(bits_as<int32_t>(bits)) * 0x1p-32f;
}

// Writes a row of the weight as [tap][channel], with taps `pitch` apart.
template <class S>
using ReadRow = FunctionRef<void(int64_t row, S* to, int64_t pitch)>;

// Returns the largest number of times that `indices` has one pixel, whose index is multiplied by
// `pitch`. The padding is negative, or pixel `pixel_count`.
template <class Index>
int count_max_reads(const Index* indices, int64_t count, int64_t pixel_count, int64_t pitch = 1) {
  std::vector<int> counts(pixel_count + 1);
  for (int64_t i = 0; i < count; ++i) ++counts[indices[i] < 0 ? pixel_count : indices[i] / pitch];
  return *std::max_element(counts.begin(), counts.end() - 1);
}

// Prefetches the next panels, `step` bytes for each iteration over the current ones.
struct Prefetcher {
  uintptr_t address, step;

  LK_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address += step), 0, 2);
  }
};

// A word is one S or one pair of integers. A panel has a vector of words for each word of a column,
// and gives one vector of the column's product.
template <class S>
class PackedMatrices {
  using V = Vector<S>;
  static constexpr int kLanes = lipkern::kLanes<S>;
  // The root mean square of a column's rounding error is at most this fraction of its length.
  static constexpr double kMaxColumnNoise = 1e-3;

 public:
  // Returns the side of the blocks that are packed, which must divide both sides of a matrix.
  static constexpr int get_block_side(bool is_quantized) { return kLanes << is_quantized; }

  static int64_t pad_to_blocks(int64_t count, bool is_quantized) {
    return ceil_div(count, get_block_side(is_quantized)) * get_block_side(is_quantized);
  }

  // `steps` has each matrix's spacing of integers, or zeros for matrices of S. `key` selects the
  // dither.
  void reserve(const std::vector<S>& steps, int64_t rows, int64_t width, uint32_t key) {
    steps_ = steps;
    rows_ = rows;
    width_ = width;
    key_ = key;
    is_quantized_ = steps[0] > 0;
    words_.reserve(2 * int64_t(steps.size()) * (rows * width >> is_quantized_));
  }

  // Packs the block at (top, left) of every matrix. Rows are `pitch` apart, and blocks `stride`.
  LK_SINGLE_INSTANCE void pack_blocks(const S* blocks, int64_t pitch, int64_t stride, int64_t top,
                                      int64_t left) {
    if constexpr (kCanQuantize<S>) {
      if (is_quantized_) return quantize_blocks(blocks, pitch, stride, top, left);
    }
    for (size_t matrix = 0; matrix < steps_.size(); ++matrix, blocks += stride) {
      S* const transposed = get_words(matrix, true) + left * rows_ + top * kLanes;
      const auto get_row = [=](int row) { return load(blocks + row * pitch); };
      for (int row = 0; row < kLanes; ++row) store(transposed + row * kLanes, get_row(row));
      transpose_block(get_row, get_words(matrix, false) + top * width_ + left * kLanes, kLanes);
    }
  }

  // Returns false if the matrices' integers leave too few bits for those of a column.
  bool finish_packing(int threads) {
    if constexpr (kCanQuantize<S>) {
      if (is_quantized_) return find_column_lengths(threads);
    }
    return true;
  }

  // Each product with A^T A needs a new dither, or a small element could always round to zero.
  void renew_column_dither() {
    if constexpr (kCanQuantize<S>) {
      if (!is_quantized_) return;
      const int64_t length = max_int64(rows_, width_);
      S* const dither = column_dither_.reserve(length);
      key_ += 0x9E3779B9u;
      for (int64_t i = 0; i < length; i += kLanes) store(dither + i, draw_dither(i, key_));
    }
  }

  // An array of columns, each of which is contiguous.
  struct Columns {
    S* data;
    int64_t pitch;
  };

  // Writes the products of at most kMaxPixels columns to `out`, and overwrites `in`.
  LK_SINGLE_INSTANCE void multiply(int matrix, bool is_transposed, Columns in, Columns out,
                                   int count) const {
    const S* const words = get_words(matrix, is_transposed);
    const int64_t length = is_transposed ? rows_ : width_, outputs = is_transposed ? width_ : rows_;
    if constexpr (kCanQuantize<S>) {
      if (is_quantized_) {
        S factors[kMaxPixels];
        quantize_columns(in, count, length, column_lengths_[2 * matrix + is_transposed],
                         steps_[matrix], factors);
        return multiply_panels<int32_t>(words, length / 2, outputs, in, out, count, factors);
      }
    }
    multiply_panels<S>(words, length, outputs, in, out, count, nullptr);
  }

 private:
  S* get_words(int64_t matrix, bool is_transposed) const {
    const int64_t index = is_transposed * int64_t(steps_.size()) + matrix;
    return words_.data() + index * (rows_ * width_ >> is_quantized_);
  }

  // Each element has its own dither, so the errors are independent and have mean zero. The two
  // elements of a pair are kLanes apart.
  void quantize_blocks(const S* blocks, int64_t pitch, int64_t stride, int64_t top, int64_t left) {
    constexpr int side = 2 * kLanes;
    V values[side][2];
    const int64_t row_panel = width_ / 2 * kLanes, column_panel = rows_ / 2 * kLanes;
    for (size_t matrix = 0; matrix < steps_.size(); ++matrix, blocks += stride) {
      const S factor = 1 / steps_[matrix];
      const int64_t first = (int64_t(matrix) * rows_ + top) * width_ + left * side;
      S* const plain = get_words(matrix, false) + top / kLanes * row_panel + left / 2 * kLanes;
      S* const transposed =
          get_words(matrix, true) + left / kLanes * column_panel + top / 2 * kLanes;
      for (int half = 0; half < 2; ++half) {
        LK_UNROLL
        for (int row = 0; row < kLanes; ++row) {
          for (const int r : {row, row + kLanes}) {
            const V dither = draw_dither(first + r * side + half * kLanes, key_);
            values[r][half] = load(blocks + r * pitch + half * kLanes) * factor + dither;
          }
          store(transposed + half * column_panel + row * kLanes,
                round_to_pairs(values[row][half], values[row + kLanes][half]));
        }
      }
      for (int half = 0; half < 2; ++half) {
        const auto* const rows = values + half * kLanes;
        transpose_block<S>([=](int row) { return round_to_pairs(rows[row][0], rows[row][1]); },
                           plain + half * row_panel, kLanes);
      }
    }
  }

  // Finds the length that a column may have, so that by Cauchy-Schwarz no 32-bit sum overflows.
  // Returns whether each of those lengths keeps the rounding within kMaxColumnNoise.
  LK_SINGLE_INSTANCE bool find_column_lengths(int threads) {
    column_lengths_.resize(2 * steps_.size());
    const auto find_lengths = [&](int64_t first, int64_t last) {
      double max_noise = 0;
      for (int64_t i = first; i < last; ++i) {
        const int64_t length = i % 2 ? rows_ : width_, panel = length / 2 * kLanes;
        const S* words = get_words(i / 2, i % 2);
        Vector<float> maxima = {};
        for (const S* end = words + rows_ * width_ / 2; words < end; words += panel) {
          Vector<float> squares[2] = {};
          for (int64_t k = 0; k < panel; k += 2 * kLanes) {
            LK_UNROLL
            for (int j = 0; j < 2; ++j) {
              const auto pairs = load_raw<Vector<int32_t>>(words + k + j * kLanes);
              squares[j] += convert<float>(add_pair_products(Vector<int32_t>{}, pairs, pairs));
            }
          }
          maxima = maximum(maxima, squares[0] + squares[1]);
        }
        float square = 1;
        for (int lane = 0; lane < kLanes; ++lane) square = std::max(square, maxima[lane]);
        // The margins cover the rounding of the sums of squares, and of the column's elements.
        const double limit =
            std::min(0.99 * 0x1p31 / std::sqrt(square) - std::sqrt(length), 0.99 * kMaxQuantized);
        column_lengths_[i] = S(limit);
        max_noise = std::max(max_noise, std::sqrt(length) / 2 / std::max(limit, 1.));
      }
      return max_noise;
    };
    return find_largest(threads, column_lengths_.size(), find_lengths) <= kMaxColumnNoise;
  }

  // Scales each column to `target_length` and rounds it in place. Each of `factors` then converts a
  // column's integer products to S.
  LK_INLINE void quantize_columns(Columns columns, int count, int64_t length, S target_length,
                                  S step, S* factors) const {
    const S* const dither = column_dither_.data();
    for (int first = 0; first < count; first += 4) {
      S* data[4];
      V squares[4] = {};
      for (int p = 0; p < 4; ++p) {
        data[p] = columns.data + std::min(first + p, count - 1) * columns.pitch;
      }
      for (int64_t k = 0; k < length; k += kLanes) {
        LK_UNROLL
        for (int p = 0; p < 4; ++p) squares[p] += load(data[p] + k) * load(data[p] + k);
      }
      // The constant covers elements whose squares underflow.
      auto lengths = add_lanes(squares[0], squares[1], squares[2], squares[3]) + 1e-30f;
      for (int p = 0; p < 4; ++p) lengths[p] = std::sqrt(lengths[p]);
      const auto scales = target_length / lengths;
      store_raw(factors + first, lengths * (step / target_length));
      for (int p = 0; p < std::min(4, count - first); ++p) {
        const S scale = scales[p];
        S* const column = columns.data + (first + p) * columns.pitch;
        for (int64_t k = 0; k < length; k += 2 * kLanes) {
          const auto get = [=](int64_t i) { return load(column + i) * scale + load(dither + i); };
          store(column + k / 2, round_to_pairs(get(k), get(k + kLanes)));
        }
      }
    }
  }

  template <class Word, int columns, int panels>
  static LK_INLINE void multiply_tile(const S* words, int64_t length, Columns in, Columns out,
                                      const S* factors, Prefetcher& prefetcher) {
    using Words = Vector<Word>;
    Words sums[columns][panels] = {};
#pragma GCC unroll 2
    for (int64_t k = 0; k < length; ++k) {
      prefetcher.advance();
      Words weights[panels];
      LK_UNROLL
      for (int v = 0; v < panels; ++v) {
        weights[v] = pin_to_register(load_raw<Words>(words + (v * length + k) * kLanes));
      }
      LK_UNROLL
      for (int p = 0; p < columns; ++p) {
        const Words value = load_raw<Word>(in.data + p * in.pitch + k) - Words{};
        LK_UNROLL
        for (int v = 0; v < panels; ++v) {
          if constexpr (std::is_same_v<Word, S>) {
            sums[p][v] += value * weights[v];
          } else {
            sums[p][v] = add_pair_products(sums[p][v], value, weights[v]);
          }
        }
      }
    }
    LK_UNROLL
    for (int p = 0; p < columns; ++p) {
      const S factor = std::is_same_v<Word, S> ? 1 : factors[p];
      LK_UNROLL
      for (int v = 0; v < panels; ++v) {
        store(out.data + p * out.pitch + v * kLanes, convert<S>(sums[p][v]) * factor);
      }
    }
  }

  // `length` is in words. Each pair of panels stays in the L1 cache for all of the columns.
  template <class Word>
  static LK_INLINE void multiply_panels(const S* words, int64_t length, int64_t outputs, Columns in,
                                        Columns out, int count, const S* factors) {
    const auto step = uintptr_t(2 * kVectorBytes / (count / 4 + count % 4));
    const auto multiply_columns = [&]<int panels>(int64_t output) __attribute__((always_inline)) {
      const S* const panel = words + output * length;
      Prefetcher prefetcher{uintptr_t(panel) + 2 * kVectorBytes * length + 1024, step};
      const auto multiply_from = [&]<int columns>(int p) __attribute__((always_inline)) {
        multiply_tile<Word, columns, panels>(panel, length, {in.data + p * in.pitch, in.pitch},
                                             {out.data + p * out.pitch + output, out.pitch},
                                             factors ? factors + p : factors, prefetcher);
      };
      int p = 0;
      for (; p + 4 <= count; p += 4) multiply_from.template operator()<4>(p);
      for (; p < count; ++p) multiply_from.template operator()<1>(p);
    };
    int64_t output = 0;
    for (; output + 2 * kLanes <= outputs; output += 2 * kLanes) {
      multiply_columns.template operator()<2>(output);
    }
    if constexpr (std::is_same_v<Word, S>) {
      if (output < outputs) multiply_columns.template operator()<1>(output);
    }
  }

  int64_t rows_, width_;
  uint32_t key_;
  bool is_quantized_;
  std::vector<S> steps_;
  std::vector<S> column_lengths_;  // [matrix][is_transposed]
  Buffer<S> column_dither_;
  Buffer<S> words_;  // [is_transposed][matrix][panel][word of a column][lane]
};

}  // namespace lipkern::LK_ISA
