// `clip_matrix` of lipkern/_backends/reference/clipping.py.
//
// Threads share each product by its outputs, so the result does not depend on them.
#pragma once

#include "buffer.h"
#include "group.h"
#include "square.h"

namespace lipkern::LK_ISA {

template <class T>
class MatrixClipper {
  using S = Compute<T>;

 public:
  // `vector` is the stored one, [channel][tap]. `attempt` counts the step's earlier clippings.
  void clip(const Group<T>& group, const S* vector, int attempt, double norm, uint32_t key,
            const LanczosLimits& limits) {
    const Operator& op = group.op;
    size_ = int(op.block_rows);
    pitch_ = get_pitch<S>(group.get_width());
    S* const block = block_.reserve_zeros(size_ * pitch_);
    S* const product = product_.reserve_zeros(size_ * pitch_);
    image_.reserve_zeros(op.rows * kMaxPixels);
    load_block(group, vector, attempt > 1 ? limits.refresh_jitter : limits.block_jitter, ~key);
    Square<S> gram(size_), inverse(size_);
    const int iterations[] = {1, limits.retry_iterations, limits.refresh_iterations};
    for (int i = 0; i < iterations[std::min(attempt, 2)]; ++i) {
      inverse = iterate_block(group, S(1 / norm), limits.ridge);
    }

    dot_rows<S>({block, size_, pitch_}, block, pitch_, size_, gram.data);
    const auto [shrinkage, rank] = compute_shrinkage(gram, group.cap / norm, limits);
    is_saturated_ = rank > size_ - 0.5;
    Square<S> mixing(size_);  // inverse^T times shrinkage.
    accumulate_rows(shrinkage.as_matrix(), inverse.data, mixing.data, kMaxPixels, size_, true);
    combine_rows<S>(mixing.data, size_, {block, size_, pitch_}, product);
    subtract_product(group, S(norm), key);
    store_block(group);
  }

  // Returns whether the last `clip` lowered every singular value of its block.
  bool is_saturated() const { return is_saturated_; }

  // Adds back what the last `clip` subtracted from `group`. `norm` is that call's.
  void revert(const Group<T>& group, double norm, uint32_t key) {
    subtract_product(group, S(-norm), ~key);
  }

 private:
  static constexpr int kUpdateRows = 16;

  // The stored block is [channel][tap], and `block_` is in the order of the weight's memory.
  void load_block(const Group<T>& group, const S* vector, double jitter, uint32_t key) {
    const int64_t width = group.get_width(), taps = group.op.channels_last ? group.op.taps : 1;
    for (int row = 0; row < size_; ++row) {
      const int64_t first = (group.index * size_ + row) * width;
      perturb(static_cast<const S*>(group.op.block) + first, width, first, jitter, key,
              product_.data());
      transpose(row + 1 < size_ ? product_.data() : vector, width / taps, taps,
                block_.data() + row * pitch_);
    }
  }

  void store_block(const Group<T>& group) const {
    const int64_t width = group.get_width(), taps = group.op.channels_last ? group.op.taps : 1;
    S* const stored = static_cast<S*>(group.op.block) + group.index * size_ * width;
    for (int row = 0; row < size_; ++row) {
      transpose(block_.data() + row * pitch_, taps, width / taps, stored + row * width);
    }
  }

  // The rows of the result times image^T are orthonormal, and the block becomes their product with
  // W.
  Square<S> iterate_block(const Group<T>& group, S unscale, double ridge) const {
    S* const product = product_.data();
    multiply_forward(group, unscale);
    Square<S> gram(size_);
    multiply_adjoint(Matrix<S>{image_.data(), group.op.rows, kMaxPixels}, 1, gram.data, kMaxPixels);
    const Square<S> inverse = invert_cholesky_factor(gram, ridge);
    multiply_adjoint(group.get_matrix(), group.threads, product, pitch_);
    for (int64_t i = 0; i < size_ * pitch_; ++i) product[i] *= unscale;
    combine_rows<S>(inverse.data, size_, {product, size_, pitch_}, block_.data());
    return inverse;
  }

  // Computes image = W block^T * unscale
  void multiply_forward(const Group<T>& group, S unscale) const {
    const int64_t bands = ceil_div(group.op.rows, kMaxBand);
    parallel_runs(group.threads, bands, [&](int, int64_t first, int64_t last) {
      for (int64_t top = first * kMaxBand; top < last * kMaxBand; top += kMaxBand) {
        const Matrix<T> band = group.get_matrix().get_band(top, kMaxBand);
        S* const image = image_.data() + top * kMaxPixels;
        dot_rows(band, block_.data(), pitch_, size_, image);
        multiply_images(image, band.rows, size_, unscale);
      }
    });
  }

  // Computes result = image^T matrix. The block's size is a multiple of the register tile's.
  template <class U>
  void multiply_adjoint(const Matrix<U>& matrix, int threads, S* result, int64_t pitch) const {
    parallel_runs(threads, size_ / 4, [&](int, int64_t first, int64_t last) {
      for (int64_t top = 0; top < matrix.rows && first < last; top += kMaxBand) {
        accumulate_rows(matrix.get_band(top, kMaxBand),
                        image_.data() + top * kMaxPixels + 4 * first, result + 4 * first * pitch,
                        pitch, int(4 * (last - first)), top == 0);
      }
    });
  }

  // Computes W -= factor * image product.
  void subtract_product(const Group<T>& group, S factor, uint32_t key) {
    const int64_t rows = group.op.rows, band_size = kUpdateRows * pitch_;
    S* const changes = changes_.reserve(band_size * group.threads);
    const auto update_bands = [&](int thread, int64_t first, int64_t last) {
      S* const change = changes + band_size * thread;
      for (int64_t top = first * kUpdateRows; top < last * kUpdateRows; top += kUpdateRows) {
        const int count = int(min_int64(kUpdateRows, rows - top));
        combine_rows<S>(image_.data() + top * kMaxPixels, count, {product_.data(), size_, pitch_},
                        change);
        for (int r = 0; r < count; ++r) {
          group.subtract_from_row(top + r, change + r * pitch_, factor, key);
        }
      }
    };
    parallel_runs(group.threads, ceil_div(rows, kUpdateRows), update_bands);
  }

  int size_;
  bool is_saturated_;
  int64_t pitch_;
  Buffer<S> block_, product_;  // [size_][pitch_]
  Buffer<S> image_;            // [row][kMaxPixels]
  Buffer<S> changes_;
};

}  // namespace lipkern::LK_ISA
