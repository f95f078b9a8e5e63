// Clips a matrix with a short side through its own Gram matrix. The result is that of
// `clip_matrix`, whose block would span the whole matrix, in fewer passes and without the stored
// block.
#pragma once

#include "group.h"
#include "square.h"

namespace lipkern::LK_ISA {

template <class T>
class ThinClipper {
  using S = Compute<T>;
  static constexpr int kPitch = Square<S>::kPitch;

 public:
  static bool accepts(const Operator& op) {
    return op.block_rows > min_int64(op.rows, op.channels * op.taps);
  }

  ThinClipper(const Group<T>& group, double norm)
      : group_(group),
        weight_(group.get_matrix()),
        norm_(norm),
        is_tall_(weight_.rows > weight_.width),
        size_(int(min_int64(weight_.rows, weight_.width))),
        length_(max_int64(weight_.rows, weight_.width)) {}

  // The tiles' Gram matrices are added in order, so the result does not depend on the threads.
  void clip(uint32_t key, const LanczosLimits& limits) const {
    const int64_t part_count = ceil_div(length_, kPartLength);
    std::vector<Square<S>> parts(part_count, Square<S>(size_));
    parallel_tasks(group_.threads, part_count, [&](int64_t part) {
      for_each_tile(part, [&](const Matrix<S>& tile, int64_t) {
        Square<S> gram(size_);
        is_tall_ ? accumulate_rows(tile, tile.data, gram.data, kPitch, size_, true)
                 : dot_rows(tile, tile.data, tile.width, size_, gram.data);
        add(parts[part].data, gram.data, size_ * kPitch);
      });
    });
    for (int64_t part = 1; part < part_count; ++part) {
      add(parts[0].data, parts[part].data, size_ * kPitch);
    }
    const Square<S> shrinkage = compute_shrinkage(parts[0], group_.cap / norm_, limits).matrix;
    parallel_tasks(group_.threads, part_count, [&](int64_t part) {
      for_each_tile(part, [&](const Matrix<S>& tile, int64_t first) {
        S change[kPitch * kTileWidth];
        is_tall_ ? combine_rows(tile.data, int(tile.rows), shrinkage.as_matrix(), change)
                 : combine_rows(shrinkage.data, size_, tile, change);
        const int64_t count = count_columns(first);
        for (int64_t r = 0; r < tile.rows; ++r) {
          group_.subtract(get_index(first, r), count, change + r * tile.width, S(norm_), key);
        }
      });
    });
  }

 private:
  static constexpr int kTileWidth = 144;
  static constexpr int64_t kPartLength = 64 * kTileWidth;

  // These two describe the tile that starts at position `first` of the long side.
  int64_t count_columns(int64_t first) const {
    return is_tall_ ? size_ : min_int64(kTileWidth, length_ - first);
  }
  int64_t get_index(int64_t first, int64_t row) const {
    return is_tall_ ? (first + row) * weight_.width : row * weight_.width + first;
  }

  // Calls f(a zero-padded copy of a tile over the norm, its position on the long side).
  template <class F>
  void for_each_tile(int64_t part, F f) const {
    S values[kPitch * kTileWidth];
    const int64_t pitch = is_tall_ ? kPitch : kTileWidth;
    const S unscale = S(1 / norm_);
    const int64_t end = min_int64((part + 1) * kPartLength, length_);
    for (int64_t first = part * kPartLength; first < end; first += pitch) {
      const int64_t rows = is_tall_ ? min_int64(pitch, end - first) : size_;
      const int64_t count = count_columns(first);
      if (count < pitch) std::fill_n(values, rows * pitch, S{0});
      for (int64_t r = 0; r < rows; ++r) {
        const T* const from = weight_.data + get_index(first, r);
        for (int64_t c = 0; c < count; ++c) values[r * pitch + c] = load_value(from[c]) * unscale;
      }
      f(Matrix<S>{values, rows, pitch}, first);
    }
  }

  const Group<T>& group_;
  Matrix<T> weight_;
  double norm_;
  bool is_tall_;
  int size_;
  int64_t length_;
};

}  // namespace lipkern::LK_ISA
