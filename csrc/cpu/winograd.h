// z = A^T A x for a convolution of stride 1, in Winograd's domain, with a half to a sixth of the
// multiplications. Each of a tile's points has a matrix of its own, and the outputs are formed only
// between the two products.
//
// Threads share each stage by channels, points or rows, so the result does not depend on them.
#pragma once

#include <functional>

#include "../common/kernels.h"
#include "buffer.h"
#include "parallel.h"
#include "products.h"
#include "toom_cook.h"

namespace lipkern::LK_ISA {

template <class S>
class Winograd {
  using V = Vector<S>;
  static constexpr int kCacheLine = 64 / sizeof(S);

 public:
  // Writes a row of the weight as [tap][channel], with taps `pitch` apart.
  using ReadRow = std::function<void(int64_t row, S* to, int64_t pitch)>;

  // Returns false if the plain sums would be as fast. The tiles are planned once for each layer.
  LK_SINGLE_INSTANCE bool bind(const Operator& op, int threads, ReadRow read_row) {
    threads_ = threads;
    read_row_ = std::move(read_row);
    packed_scale_ = 0;
    if (&op == op_) return method_;
    op_ = &op;
    channels_ = ceil_div(op.channels, kLanes<S>) * kLanes<S>;
    double min_cost = estimate_cost(op.outputs, op.taps * op.channels, 1);
    method_ = nullptr;
    select_if_cheaper<1, 3>(min_cost);
    select_if_cheaper<3, 3>(min_cost);
    select_if_cheaper<3, 3, 2>(min_cost);
    select_if_cheaper<1, 5>(min_cost);
    select_if_cheaper<5, 5>(min_cost);
    sources_.clear();
    return method_;
  }

  void apply(const S* x, S* z, S unscale) { (this->*method_)(x, z, unscale); }

 private:
  // Returns an iteration's cost in multiply-adds, as fitted to timings of random shapes: the
  // products, their sums over lanes, the gather or transforms, and packing and reading the weight.
  double estimate_cost(int64_t tiles, int64_t width, int points) const {
    const double weights = double(points) * op_->rows * width,
                 padded_tiles = ceil_div(tiles, 4) * 4.;
    const double overhead =
        points * padded_tiles * (20. * op_->rows + (points > 1 ? 16. : 10.) * width);
    if (points == 1) return 1.1 * (weights * (padded_tiles + 2) + overhead);
    return weights * (padded_tiles + (weights > 3e6 ? 10 : 4)) + overhead;
  }

  // The sizes of a ToomCook, for the code that need not be compiled for each one.
  struct TileAxis {
    int taps, outputs, points;
  };

  template <class Transform>
  static constexpr TileAxis kAxis = {Transform::taps, Transform::outputs, Transform::points};

  int64_t count_tiles(TileAxis vertical, TileAxis horizontal) const {
    const int64_t height = vertical.taps > 1 ? op_->axes[1].outputs : 1;
    const int64_t length = op_->axes[2].outputs;
    return op_->outputs / (height * length) * ceil_div(height, vertical.outputs) *
           ceil_div(length, horizontal.outputs);
  }

  template <int vertical_taps, int horizontal_taps, int tile_side = 4>
  void select_if_cheaper(double& min_cost) {
    using Y = ToomCook<vertical_taps, tile_side>;
    using X = ToomCook<horizontal_taps, tile_side>;
    const auto is_supported = [](const Axis& axis, int taps) {
      return axis.taps == taps && axis.stride == 1 && axis.dilation == 1;
    };
    if (!is_supported(op_->axes[2], horizontal_taps) ||
        (vertical_taps > 1 && !is_supported(op_->axes[1], vertical_taps)))
      return;
    const int64_t width = op_->taps / (vertical_taps * horizontal_taps) * channels_;
    const double cost =
        estimate_cost(count_tiles(kAxis<Y>, kAxis<X>), width, Y::points * X::points);
    if (cost < min_cost) min_cost = cost, method_ = &Winograd::apply_tiles<Y, X>;
  }

  LK_SINGLE_INSTANCE void plan_tiles(TileAxis vertical, TileAxis horizontal) {
    const int points = vertical.points * horizontal.points,
              outputs = vertical.outputs * horizontal.outputs;
    stacked_ = op_->taps / (vertical.taps * horizontal.taps);
    width_ = stacked_ * channels_;
    pitch_ = get_pitch<S>(width_);
    tiles_ = ceil_div(count_tiles(vertical, horizontal), 4) * 4;
    // A small weight stays in the L2 cache beside a small block.
    const int max_block = points * op_->rows * width_ * sizeof(S) <= (1 << 18) ? 16 : kMaxPixels;
    block_ = int(ceil_div(tiles_, ceil_div(tiles_, max_block) * 4) * 4);
    weight_stride_ = get_pitch<S>(op_->rows * width_);
    column_stride_ = get_pitch<S>(block_ * pitch_);
    image_stride_ = get_pitch<S>(op_->rows * kMaxPixels);
    weights_.reserve(points * weight_stride_);
    columns_.reserve(points * column_stride_);
    images_.reserve_zeros(points * image_stride_);
    const int64_t padded = (op_->inputs + 1) * channels_;
    x_.reserve_zeros(padded);
    z_.reserve(padded);

    // Tiles extend past the edges, where their outputs are masked.
    sources_.assign(tiles_ * stacked_ * points, 0);
    output_mask_.assign(outputs * tiles_ + kLanes<S>, 0);
    const int64_t height = vertical.taps > 1 ? op_->axes[1].outputs : 1,
                  length = op_->axes[2].outputs;
    int64_t tile = 0;
    for (int64_t plane = 0; plane < op_->outputs; plane += height * length) {
      for (int64_t top = 0; top < height; top += vertical.outputs) {
        for (int64_t left = 0; left < length; left += horizontal.outputs) {
          index_tile(vertical, horizontal, tile++, plane + top * length + left,
                     int(min_int64(vertical.outputs, height - top)),
                     int(min_int64(horizontal.outputs, length - left)));
        }
      }
    }
  }

  // Indexes a tile of `height` by `width` outputs from `first_output` on. Pixel 0 is the padding.
  void index_tile(TileAxis vertical, TileAxis horizontal, int64_t tile, int64_t first_output,
                  int height, int width) {
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x)
        output_mask_[(y * horizontal.outputs + x) * tiles_ + tile] = 1;
    }
    for (int64_t level = 0; level < stacked_; ++level) {
      int32_t* sources = &sources_[(tile * stacked_ + level) * vertical.points * horizontal.points];
      for (int y = 0; y < height + vertical.taps - 1; ++y) {
        for (int x = 0; x < width + horizontal.taps - 1; ++x) {
          const int out_y = std::min(y, height - 1), out_x = std::min(x, width - 1);
          const int64_t tap = (level * vertical.taps + y - out_y) * horizontal.taps + x - out_x;
          const int64_t output = first_output + out_y * op_->axes[2].outputs + out_x;
          sources[y * horizontal.points + x] = op_->gather[tap * op_->outputs + output] + 1;
        }
      }
    }
  }

  template <class Y, class X>
  void pack_weights(S unscale) {
    parallel_runs(threads_, op_->rows, [&](int, int64_t first, int64_t last) {
      std::vector<S> taps(op_->taps * channels_);
      for (int64_t row = first; row < last; ++row) {
        read_row_(row, taps.data(), channels_);
        for (int64_t level = 0; level < stacked_; ++level) {
          for (int64_t c = 0; c < channels_; c += kLanes<S>) {
            const S* from = &taps[level * Y::taps * X::taps * channels_ + c];
            S* to = weights_.data() + row * width_ + level * channels_ + c;
            transform_tile<typename Y::Filter, typename X::Filter, S>(
                [=, step = channels_](int tap) { return load(from + tap * step) * unscale; },
                [=, step = weight_stride_](int point, V v) { store(to + point * step, v); });
          }
        }
      }
    });
    packed_scale_ = unscale;
  }

  // Calls f(a point's sources, its first column, channel) for each vector of the block's columns.
  template <int points, class F>
  void for_each_column(int64_t first_tile, int tiles, F f) {
    parallel_runs(threads_, ceil_div(channels_, kCacheLine), [&](int, int64_t first, int64_t last) {
      const int32_t* sources = &sources_[first_tile * stacked_ * points];
      for (int tile = 0; tile < tiles; ++tile) {
        for (int64_t level = 0; level < stacked_; ++level, sources += points) {
          S* const columns = columns_.data() + tile * pitch_ + level * channels_;
          for (int64_t c = first * kCacheLine; c < min_int64(last * kCacheLine, channels_);
               c += kLanes<S>) {
            f(sources, columns + c, c);
          }
        }
      }
    });
  }

  // Multiplies each point's columns by its matrix, or with `is_adjoint` its images by the
  // transpose.
  LK_SINGLE_INSTANCE void multiply_points(int points, int tiles, bool is_adjoint) {
    parallel_runs(threads_, points, [&](int, int64_t first, int64_t last) {
      for (int64_t point = first; point < last; ++point) {
        const Matrix<S> matrix{weights_.data() + point * weight_stride_, op_->rows, width_};
        S* const columns = columns_.data() + point * column_stride_;
        for (int64_t top = 0; top < op_->rows; top += kMaxBand) {
          const Matrix<S> band = matrix.get_band(top, kMaxBand);
          S* const images = images_.data() + point * image_stride_ + top * kMaxPixels;
          const Prefetcher prefetcher = make_prefetcher(band, tiles);
          if (is_adjoint) {
            accumulate_rows(band, images, columns, pitch_, tiles, top == 0, prefetcher);
          } else {
            dot_rows(band, columns, pitch_, tiles, images, prefetcher);
          }
        }
      }
    });
  }

  // Transforms the products to the outputs that exist, and back by the adjoint.
  template <class Y, class X>
  void mask_outputs(int64_t first_tile, int tiles) {
    parallel_runs(threads_, op_->rows, [&](int, int64_t first, int64_t last) {
      const int64_t step = image_stride_, mask_step = tiles_;
      for (int64_t row = first; row < last; ++row) {
        for (int tile = 0; tile < tiles; tile += kLanes<S>) {
          S* const images = images_.data() + row * kMaxPixels + tile;
          const S* const mask = &output_mask_[first_tile + tile];
          V outputs[Y::outputs * X::outputs];
          transform_tile<typename Y::Output, typename X::Output, S>(
              [=](int point) { return load(images + point * step); },
              [&](int i, V v) { outputs[i] = v * load(mask + i * mask_step); });
          transform_tile<Transposed<typename Y::Output>, Transposed<typename X::Output>, S>(
              [&](int i) { return outputs[i]; },
              [=](int point, V v) { store(images + point * step, v); });
        }
      }
    });
  }

  template <class Y, class X>
  void apply_tiles(const S* x, S* z, S unscale) {
    constexpr int points = Y::points * X::points;
    if (sources_.empty()) plan_tiles(kAxis<Y>, kAxis<X>);
    if (packed_scale_ != unscale) pack_weights<Y, X>(unscale);
    const int64_t channels = channels_, step = column_stride_;
    S *const in = x_.data(), *const out = z_.data();
    for (int64_t n = 0; n < op_->inputs; ++n) {
      std::copy_n(x + n * op_->channels, op_->channels, in + (n + 1) * channels);
    }
    std::fill_n(out, (op_->inputs + 1) * channels, S{0});

    for (int64_t first = 0; first < tiles_; first += block_) {
      const int tiles = int(min_int64(block_, tiles_ - first));
      for_each_column<points>(first, tiles, [=](const int32_t* sources, S* column, int64_t c) {
        transform_tile<typename Y::Input, typename X::Input, S>(
            [=](int i) { return load(in + sources[i] * channels + c); },
            [=](int point, V v) { store(column + point * step, v); });
      });
      multiply_points(points, tiles, /*is_adjoint=*/false);
      mask_outputs<Y, X>(first, tiles);
      multiply_points(points, tiles, /*is_adjoint=*/true);
      for_each_column<points>(first, tiles, [=](const int32_t* sources, S* column, int64_t c) {
        transform_tile<Transposed<typename Y::Input>, Transposed<typename X::Input>, S>(
            [=](int point) { return load(column + point * step); },
            [=](int i, V v) {
              S* const to = out + sources[i] * channels + c;
              store(to, load(to) + v);
            });
      });
    }
    for (int64_t n = 0; n < op_->inputs; ++n) {
      std::copy_n(out + (n + 1) * channels, op_->channels, z + n * op_->channels);
    }
  }

  const Operator* op_ = nullptr;
  ReadRow read_row_;
  void (Winograd::*method_)(const S*, S*, S);
  int threads_, block_;
  S packed_scale_;    // The scale that is in weights_, or 0.
  int64_t channels_;  // The channel count, rounded up to whole vectors.
  int64_t stacked_;   // The number of taps along the axes that are not transformed.
  int64_t width_, pitch_, tiles_, weight_stride_, column_stride_, image_stride_;
  std::vector<int32_t> sources_;  // [tile][stacked][point]: an input pixel, from 1.
  std::vector<S> output_mask_;    // [output][tile]: 1 or 0.
  Buffer<S> weights_;             // [point][row][stacked][channel]
  Buffer<S> columns_;             // [point][tile][stacked][channel]
  Buffer<S> images_;              // [point][row][tile]
  Buffer<S> x_, z_;
};

}  // namespace lipkern::LK_ISA
