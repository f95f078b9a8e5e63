// z = A^T A x for a convolution, in Winograd's domain, with a half to a sixth of the
// multiplications. Each of a tile's points is multiplied by a matrix, and the outputs are formed
// only between the two products.
//
// Threads share each stage by channels, points or rows, so the result does not depend on them.
#pragma once

#include "../common/kernels.h"
#include "group.h"
#include "packed.h"
#include "toom_cook.h"

namespace lipkern::LK_ISA {

// With at most this many output pixels, the plain sums read the weight in place.
constexpr int kMaxFewPixels = 24;

template <class S>
class Winograd {
  using V = Vector<S>;
  using Matrices = PackedMatrices<S>;
  static constexpr int kCacheLine = 64 / sizeof(S);

 public:
  // Selects the fastest tiles, or returns false if the plain sums would be as fast. Integers are
  // an option for tiles up to a sensitivity of `max_sensitivity`.
  LK_SINGLE_INSTANCE bool bind(const Operator& op, int threads, int max_iterations,
                               double max_sensitivity) {
    using Tile3 = ToomCook<3, 4>;
    using Tile5 = ToomCook<5, 4>;
    using SmallTile3 = ToomCook<3, 2>;
    using Identity = ToomCook<1, 1>;
    static constexpr Tiling tilings[] = {
        make_tiling<Toeplitz, Toeplitz>(),     make_tiling<Identity, Tile3>(),
        make_tiling<Tile3, Tile3>(),           make_tiling<SmallTile3, Tile3>(),
        make_tiling<SmallTile3, SmallTile3>(), make_tiling<Polyphase<4>, Polyphase<4>>(),
        make_tiling<Identity, Tile5>(),        make_tiling<Tile5, Tile5>()};
    const Tiling* best = nullptr;
    bool is_quantized = false;
    double min_cost = estimate_plain_cost(op, max_sensitivity > 0);
    for (const Tiling& tiling : tilings) {
      if (!supports(op, tiling)) continue;
      // With zero padding, a pixel is usually in four tiles.
      const bool can_quantize = tiling.get_sensitivity(4) <= max_sensitivity;
      for (int option = 0; option <= can_quantize; ++option) {
        const double cost = estimate_cost(op, tiling, option, max_iterations);
        if (cost < min_cost) min_cost = cost, best = &tiling, is_quantized = option;
      }
    }
    // The groups and the searches of a layer usually share a plan.
    if (best && (&op != op_ || best != tiling_ || is_quantized != is_quantized_)) {
      op_ = &op;
      threads_ = threads;
      tiling_ = best;
      is_quantized_ = is_quantized;
      plan_tiles();
    }
    return best;
  }

  bool is_quantized() const { return is_quantized_; }

  // Returns a bound on the length of a singular value's gradient with respect to the matrices, each
  // in units of its filter norm.
  double compute_sensitivity() const {
    return tiling_->get_sensitivity(
        count_max_reads(sources_.data(), sources_.size(), op_->inputs, channels_));
  }

  // Packs the weight times `unscale`, as integers if `step` is not 0. Returns whether that worked.
  LK_SINGLE_INSTANCE bool pack(ReadRow<S> read_row, S unscale, double step, uint32_t key) {
    const TileAxis &vertical = tiling_->vertical, &horizontal = tiling_->horizontal;
    std::vector<S> steps(tiling_->count_matrices());
    for (size_t i = 0; i < steps.size(); ++i) {
      steps[i] = S(step * vertical.filter_norms[i / horizontal.filters] *
                   horizontal.filter_norms[i % horizontal.filters]);
    }
    matrices_.reserve(steps, rows_, stacked_ * channels_, key);
    const int side = Matrices::get_block_side(is_quantized_);
    const int64_t row_size = op_->taps * channels_, block_stride = get_pitch<S>(side * side);
    const int64_t row_pitch = get_pitch<S>(row_size);
    const int64_t scratch_size = side * row_pitch + int64_t(steps.size()) * block_stride;
    scratch_.reserve(threads_ * scratch_size);
    parallel_runs(threads_, rows_ / side, [&](int thread, int64_t first, int64_t last) {
      S* const taps = scratch_.data() + thread * scratch_size;
      S* const blocks = taps + side * row_pitch;
      for (int64_t top = first * side; top < last * side; top += side) {
        for (int row = 0; row < side; ++row) {
          const bool is_padding = top + row >= op_->rows;
          if (is_padding || channels_ > op_->channels) {
            std::fill_n(taps + row * row_pitch, row_size, S{0});
          }
          if (!is_padding) read_row(top + row, taps + row * row_pitch, channels_);
        }
        for (int64_t level = 0; level < stacked_; ++level) {
          for (int64_t c = 0; c < channels_; c += side) {
            const S* const from = taps + level * tiling_->count_taps() * channels_ + c;
            (this->*tiling_->transform_filters)(from, side, unscale, blocks, block_stride);
            matrices_.pack_blocks(blocks, side, block_stride, top, level * channels_ + c);
          }
        }
      }
    });
    return matrices_.finish_packing(threads_);
  }

  // Both vectors are followed by one more pixel, which stands for the padding and is zero in x.
  LK_SINGLE_INSTANCE void apply(const S* x, S* z) {
    const int64_t size = (op_->inputs + 1) * channels_;
    S* const out = channels_ == op_->channels ? z : z_.reserve(size);
    std::fill_n(out, size, S{0});
    if (out != z) {
      for (int64_t n = 0; n < op_->inputs; ++n) {
        copy(x_.data() + n * channels_, x + n * op_->channels, op_->channels);
      }
      x = x_.data();
    }
    matrices_.renew_column_dither();
    for (int64_t first = 0; first < tiles_; first += block_) {
      const int tiles = int(min_int64(block_, tiles_ - first));
      (this->*tiling_->gather_inputs)(first, tiles, x);
      multiply_points(tiles, /*is_adjoint=*/false);
      (this->*tiling_->mask_outputs)(first, tiles);
      multiply_points(tiles, /*is_adjoint=*/true);
      (this->*tiling_->scatter_inputs)(first, tiles, out);
    }
    for (int64_t n = 0; out != z && n < op_->inputs; ++n) {
      copy(z + n * op_->channels, out + n * channels_, op_->channels);
    }
  }

 private:
  // A transform of toom_cook.h, for the code that need not be compiled for each one.
  struct TileAxis {
    int taps, stride, outputs, inputs, points, filters;
    double squared_sensitivity, filter_norms[8];
  };

  struct Tiling {
    TileAxis vertical, horizontal;
    void (Winograd::*transform_filters)(const S*, int, S, S*, int64_t) const;
    void (Winograd::*gather_inputs)(int64_t, int, const S*);
    void (Winograd::*mask_outputs)(int64_t, int);
    void (Winograd::*scatter_inputs)(int64_t, int, S*);
    uint8_t matrix_indices[81];  // The matrix that multiplies each point.

    int count_taps() const { return vertical.taps * horizontal.taps; }
    int count_points() const { return vertical.points * horizontal.points; }
    int count_matrices() const { return vertical.filters * horizontal.filters; }
    double get_sensitivity(int max_reads) const {
      return std::sqrt(vertical.squared_sensitivity * horizontal.squared_sensitivity * max_reads);
    }
  };

  template <class T>
  static constexpr TileAxis make_axis() {
    TileAxis axis = {T::taps,
                     T::stride,
                     T::outputs,
                     T::Input::columns,
                     T::points,
                     T::Filter::rows,
                     compute_squared_sensitivity<T>(),
                     {}};
    for (int i = 0; i < axis.filters; ++i) axis.filter_norms[i] = compute_filter_norm<T>(i);
    return axis;
  }

  template <class Y, class X>
  static constexpr Tiling make_tiling() {
    Tiling tiling = {make_axis<Y>(),
                     make_axis<X>(),
                     &Winograd::transform_filters<Y, X>,
                     &Winograd::gather_inputs<Y, X>,
                     &Winograd::mask_outputs<Y, X>,
                     &Winograd::scatter_inputs<Y, X>,
                     {}};
    for (int i = 0; i < Y::points * X::points; ++i) {
      tiling.matrix_indices[i] =
          Y::get_filter_row(i / X::points) * X::Filter::rows + X::get_filter_row(i % X::points);
    }
    return tiling;
  }

  static bool supports(const Operator& op, const Tiling& tiling) {
    const auto matches = [](const Axis& axis, const TileAxis& tile) {
      return tile.taps == 1 ||
             (axis.taps == tile.taps && axis.stride == tile.stride && axis.dilation == 1);
    };
    if (!matches(op.axes[1], tiling.vertical) || !matches(op.axes[2], tiling.horizontal)) {
      return false;
    }
    const bool skips_border = tiling.horizontal.points < tiling.horizontal.inputs;
    return !skips_border || is_one_tile_between_zeros(op);
  }

  // Returns whether 3 x 3 taps give 2 x 2 outputs, and the border of their 4 x 4 inputs is padding.
  static bool is_one_tile_between_zeros(const Operator& op) {
    if (op.taps != 9 || op.outputs != 4 || op.axes[1].outputs != 2 || op.axes[2].outputs != 2) {
      return false;
    }
    for (int tap = 0; tap < 9; ++tap) {
      for (int output = 0; output < 4; ++output) {
        const int y = tap / 3 + output / 2, x = tap % 3 + output % 2;
        if ((y % 3 == 0 || x % 3 == 0) && op.gather[tap * 4 + output] >= 0) return false;
      }
    }
    return true;
  }

  static int64_t count_tiles(const Operator& op, const Tiling& tiling) {
    const int64_t height = tiling.vertical.taps > 1 ? op.axes[1].outputs : 1;
    const int64_t length = op.axes[2].outputs;
    return op.outputs / (height * length) * ceil_div(height, tiling.vertical.outputs) *
           ceil_div(length, tiling.horizontal.outputs);
  }

  // These two return the cost of one product in multiply-adds, as fitted to timings.
  static double estimate_plain_cost(const Operator& op, bool is_quantized) {
    const double rows = op.rows, width = double(op.taps) * op.channels;
    const double pixels = ceil_div(op.outputs, 4) * 4.;
    if (op.outputs <= kMaxFewPixels) {
      return 1.1 * (rows * width * (pixels + 2) + pixels * (20 * rows + 10 * width));
    }
    const double elements = double(Matrices::pad_to_blocks(op.rows, is_quantized)) *
                            Matrices::pad_to_blocks(op.taps * op.channels, is_quantized);
    return pixels * (elements * (is_quantized ? 0.75 : 1) + 10 * width + 100 * op.taps);
  }

  static double estimate_cost(const Operator& op, const Tiling& tiling, bool is_quantized,
                              int max_iterations) {
    const double rows = Matrices::pad_to_blocks(op.rows, is_quantized);
    const double width =
        op.taps / tiling.count_taps() * Matrices::pad_to_blocks(op.channels, is_quantized);
    const int64_t tiles = count_tiles(op, tiling);
    const double columns = tiling.count_points() * (tiles + tiles % 4 * (is_quantized ? 0.5 : 1));
    const double elements = tiling.count_matrices() * rows * width;
    const double bytes = elements * (is_quantized ? 2 : sizeof(S));
    const double products = columns * rows * width * (is_quantized ? 0.7 : 1);
    // Two copies of more than 6 MB each come from memory and not from the L3 cache.
    const double reads =
        bytes * ceil_div(tiles, kMaxPixels) * (bytes > 6e6 ? 2.4 : 0.9) * 4 / sizeof(S);
    const double transforms = columns * (rows + width) * (is_quantized ? 18 : 14);
    const double packing = elements * (is_quantized ? 18 : 14) / max_iterations;
    return std::max(products, reads) + 0.2 * std::min(products, reads) + transforms + packing;
  }

  LK_SINGLE_INSTANCE void plan_tiles() {
    const TileAxis &vertical = tiling_->vertical, &horizontal = tiling_->horizontal;
    const int points = tiling_->count_points();
    channels_ = Matrices::pad_to_blocks(op_->channels, is_quantized_);
    rows_ = Matrices::pad_to_blocks(op_->rows, is_quantized_);
    stacked_ = op_->taps / tiling_->count_taps();
    const int64_t width = stacked_ * channels_;
    column_pitch_ = get_pitch<S>(width);
    image_pitch_ = get_pitch<S>(rows_);
    tiles_ = count_tiles(*op_, *tiling_);
    block_ = int(ceil_div(tiles_, ceil_div(tiles_, kMaxPixels) * 4) * 4);
    column_stride_ = get_pitch<S>(min_int64(block_, tiles_) * column_pitch_);
    image_stride_ = get_pitch<S>(min_int64(block_, tiles_) * image_pitch_);
    columns_.reserve(points * column_stride_);
    images_.reserve(points * image_stride_);
    if (channels_ > op_->channels) x_.reserve_zeros((op_->inputs + 1) * channels_);

    // Tiles extend past the edges, where their outputs are masked.
    sources_.assign(tiles_ * stacked_ * vertical.inputs * horizontal.inputs,
                    op_->inputs * channels_);
    output_mask_.assign(tiles_ * vertical.outputs * horizontal.outputs, 0);
    const int64_t height = vertical.taps > 1 ? op_->axes[1].outputs : 1,
                  length = op_->axes[2].outputs;
    int64_t tile = 0;
    for (int64_t plane = 0; plane < op_->outputs; plane += height * length) {
      for (int64_t top = 0; top < height; top += vertical.outputs) {
        for (int64_t left = 0; left < length; left += horizontal.outputs) {
          index_tile(tile++, plane + top * length + left,
                     int(min_int64(vertical.outputs, height - top)),
                     int(min_int64(horizontal.outputs, length - left)));
        }
      }
    }
  }

  // Indexes a tile of `height` by `width` outputs from `first_output` on.
  void index_tile(int64_t tile, int64_t first_output, int height, int width) {
    const TileAxis &vertical = tiling_->vertical, &horizontal = tiling_->horizontal;
    for (int y = 0; y < height; ++y) {
      std::fill_n(&output_mask_[(tile * vertical.outputs + y) * horizontal.outputs], width, S{1});
    }
    for (int64_t level = 0; level < stacked_; ++level) {
      int64_t* sources = &sources_[(tile * stacked_ + level) * vertical.inputs * horizontal.inputs];
      for (int y = 0; y < (height - 1) * vertical.stride + vertical.taps; ++y) {
        for (int x = 0; x < (width - 1) * horizontal.stride + horizontal.taps; ++x) {
          const int out_y = std::min(y / vertical.stride, height - 1),
                    out_x = std::min(x / horizontal.stride, width - 1);
          const int tap_y = y - out_y * vertical.stride, tap_x = x - out_x * horizontal.stride;
          const int64_t tap = (level * vertical.taps + tap_y) * horizontal.taps + tap_x;
          const int64_t output = first_output + out_y * op_->axes[2].outputs + out_x;
          const int32_t pixel = op_->gather[tap * op_->outputs + output];
          if (pixel >= 0) sources[y * horizontal.inputs + x] = pixel * channels_;
        }
      }
    }
  }

  // Transforms the taps of `side` rows and channels to a row-major block of each matrix.
  template <class Y, class X>
  void transform_filters(const S* taps, int side, S unscale, S* blocks, int64_t stride) const {
    const int64_t row_pitch = get_pitch<S>(op_->taps * channels_), tap_pitch = channels_;
    for (int row = 0; row < side; ++row, taps += row_pitch) {
      for (int c = 0; c < side; c += kLanes<S>, blocks += kLanes<S>) {
        transform_tile<typename Y::Filter, typename X::Filter, S>(
            [=](int tap) { return load(taps + c + tap * tap_pitch) * unscale; },
            [=](int matrix, V v) { store(blocks + matrix * stride, v); });
      }
    }
  }

  // Calls f(first element, last element) for each thread's run of cache lines of `count` elements.
  void share_elements(int64_t count, FunctionRef<void(int64_t, int64_t)> f) const {
    parallel_runs(threads_, ceil_div(count, kCacheLine), [&](int, int64_t first, int64_t last) {
      f(first * kCacheLine, min_int64(last * kCacheLine, count));
    });
  }

  // Calls f(a tile's sources, its first column, channel) for each vector of the block's columns.
  template <int inputs, class F>
  LK_INLINE void for_each_column(int64_t first_tile, int tiles, F f) {
    share_elements(channels_, [&](int64_t first, int64_t last) {
      const int64_t* sources = &sources_[first_tile * stacked_ * inputs];
      for (int tile = 0; tile < tiles; ++tile) {
        for (int64_t level = 0; level < stacked_; ++level, sources += inputs) {
          S* const columns = columns_.data() + tile * column_pitch_ + level * channels_;
          for (int64_t c = first; c < last; c += kLanes<S>) f(sources, columns + c, c);
        }
      }
    });
  }

  template <class Y, class X>
  void gather_inputs(int64_t first_tile, int tiles, const S* in) {
    for_each_column<Y::Input::columns * X::Input::columns>(
        first_tile, tiles,
        [in, step = column_stride_](const int64_t* sources, S* column, int64_t c) {
          transform_tile<typename Y::Input, typename X::Input, S>(
              [=, in = in + c](int i) { return load(in + sources[i]); },
              [=](int point, V v) { store(column + point * step, v); });
        });
  }

  template <class Y, class X>
  void scatter_inputs(int64_t first_tile, int tiles, S* out) {
    for_each_column<Y::Input::columns * X::Input::columns>(
        first_tile, tiles,
        [out, step = column_stride_](const int64_t* sources, S* column, int64_t c) {
          transform_tile<Transposed<typename Y::Input>, Transposed<typename X::Input>, S>(
              [=](int point) { return load(column + point * step); },
              [=, out = out + c](int i, V v) {
                S* const to = out + sources[i];
                store(to, load(to) + v);
              });
        });
  }

  // Multiplies each point's columns by its matrix, or with `is_adjoint` its images by the
  // transpose.
  LK_SINGLE_INSTANCE void multiply_points(int tiles, bool is_adjoint) {
    parallel_runs(threads_, tiling_->count_points(), [&](int, int64_t first, int64_t last) {
      for (int point = int(first); point < last; ++point) {
        const typename Matrices::Columns sides[] = {
            {columns_.data() + point * column_stride_, column_pitch_},
            {images_.data() + point * image_stride_, image_pitch_}};
        matrices_.multiply(tiling_->matrix_indices[point], is_adjoint, sides[is_adjoint],
                           sides[!is_adjoint], tiles);
      }
    });
  }

  // Transforms the products to the outputs that exist, and back by the adjoint.
  template <class Y, class X>
  void mask_outputs(int64_t first_tile, int tiles) {
    constexpr int output_count = Y::outputs * X::outputs;
    share_elements(rows_, [&](int64_t first, int64_t last) {
      const int64_t step = image_stride_;
      for (int tile = 0; tile < tiles; ++tile) {
        const S* const mask = &output_mask_[(first_tile + tile) * output_count];
        for (int64_t row = first; row < last; row += kLanes<S>) {
          S* const images = images_.data() + tile * image_pitch_ + row;
          V outputs[output_count];
          transform_tile<typename Y::Output, typename X::Output, S>(
              [=](int point) { return load(images + point * step); },
              [&](int i, V v) { outputs[i] = v * mask[i]; });
          transform_tile<Transposed<typename Y::Output>, Transposed<typename X::Output>, S>(
              [&](int i) { return outputs[i]; },
              [=](int point, V v) { store(images + point * step, v); });
        }
      }
    });
  }

  const Operator* op_ = nullptr;
  const Tiling* tiling_ = nullptr;
  bool is_quantized_ = false;
  int threads_, block_;
  int64_t channels_, rows_;  // These are rounded up to whole blocks of matrices_.
  int64_t stacked_;          // The number of taps along the axes that are not transformed.
  int64_t tiles_, column_pitch_, image_pitch_, column_stride_, image_stride_;
  std::vector<int64_t> sources_;  // [tile][stacked][input]: the offset of a pixel.
  std::vector<S> output_mask_;    // [tile][output]: 1 or 0.
  Matrices matrices_;             // Each is [row][stacked][channel].
  Buffer<S> columns_;             // [point][tile][stacked][channel]
  Buffer<S> images_;              // [point][tile][row]
  Buffer<S> x_, z_, scratch_;
};

}  // namespace lipkern::LK_ISA
