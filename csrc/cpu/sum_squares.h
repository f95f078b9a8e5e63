// The l2 norms of lines that are too long to stay in cache: a layer's columns, or its whole weight.
// Both passes, the sum and the scaling, read the weight in memory order.
#pragma once

#include "line_totals.h"
#include "measure.h"

namespace lipkern::LK_ISA {

// Returns the Frobenius norm. Each piece is updated just before it is summed.
template <class T>
double measure_frobenius(const Layer& layer, int threads, const Update& update) {
  using S = Compute<T>;
  const T* const weight = static_cast<const T*>(layer.weight);
  const int64_t size = layer.size();
  std::vector<Totals<S>> pieces(ceil_div(size, kUpdateBatch));
  parallel_runs(threads, int64_t(pieces.size()), [&](int, int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i * kUpdateBatch, last = min_int64(first + kUpdateBatch, size);
      update.run(first, last);
      pieces[i] = sum_vectors<S>(Contiguous<T>{weight}, first / kLanes<S>, last / kLanes<S>,
                                 Pass::squares, Threshold<Vector<S>>{}, 1);
    }
  });
  Totals<S> totals;
  for (const Totals<S>& piece : pieces) totals.add(piece);
  const int remainder = int(size % kLanes<S>);
  const Tail<T> tail(remainder, weight + size);
  totals.add_wide_squares([&](int64_t) { return tail(weight + size - remainder); }, 0, 1);
  return std::sqrt(add_lanes(totals.add_halves()));
}

// Measures and scales lines that run down the columns. A tile is a band of one group's rows in a
// range of columns, and one thread sums or scales it.
template <class T>
class ColumnScaler {
  using S = Compute<T>;
  using V = Vector<S>;
  static constexpr int lanes = kLanes<S>;
  // Eight rows of this width, with their gradients and state, fit the L2 cache.
  static constexpr int64_t kMaxTileWidth = 4096;
  // A lower band gives more threads a tile, but has more partial sums for each element.
  static constexpr int64_t kMinTileHeight = 64, kMinTileSize = 1 << 15;

 public:
  ColumnScaler(const Layer& layer, int threads)
      : layer_(layer),
        weight_(static_cast<T*>(layer.weight)),
        width_(layer.width()),
        pitch_(ceil_div(width_, lanes) * lanes),
        height_(max_int64(kMinTileHeight, kMinTileSize / width_ / 8 * 8)),
        band_count_(ceil_div(layer.rows, height_)),
        tiles_per_band_(ceil_div(width_, kMaxTileWidth)),
        threads_(threads) {}

  // Returns the largest line's norm.
  double measure(const Update& update) {
    sums_.reserve(layer_.groups * band_count_ * pitch_);
    parallel_runs(threads_, count_tiles(), [&](int, int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) sum_tile(get_tile(i), update);
    });
    constexpr int64_t strip = 256;
    const int64_t strips = ceil_div(layer_.channels, strip);
    return find_largest(threads_, layer_.groups * strips, [&](int64_t first, int64_t last) {
      double largest = 0;
      for (int64_t i = first; i < last; ++i) {
        const int64_t channel = i % strips * strip;
        const int64_t end = min_int64(channel + strip, layer_.channels);
        largest = max_propagate_nan(largest, compute_norms(get_sums(i / strips), channel, end));
      }
      return largest;
    });
  }

  // Moves each line to its nearest point. It must follow `measure`.
  void project() {
    S* const factors = factors_.reserve(layer_.groups * pitch_);
    const double floor = get_norm_floor(layer_);
    bool is_changed = false;
    for (int64_t group = 0; group < layer_.groups; ++group) {
      for (int64_t first = 0; first < pitch_; first += kLanes<double>) {
        const Doubles norms = load(get_sums(group) + first);
        const Doubles values = compute_line_factor<S>(norms, Doubles{}, layer_.cap, floor);
        for (int lane = 0; lane < kLanes<double>; ++lane) {
          const bool is_in_range = is_factor_in_range<S>(values[lane]);
          factors[group * pitch_ + first + lane] = is_in_range ? S(values[lane]) : S(1);
          is_changed |= values[lane] != 1;
          if (is_in_range) continue;
          T* const column = weight_ + group * layer_.rows * width_ + first + lane;
          scale_in_double(column, layer_.rows, width_, values[lane]);
        }
      }
    }
    if (!is_changed) return;
    // A thread starts with the tiles that it summed last, which are likely in cache.
    parallel_runs(threads_, count_tiles(), [&](int, int64_t first, int64_t last) {
      while (last-- > first) scale_tile(get_tile(last));
    });
  }

 private:
  struct Tile {
    int64_t group, band, column;
    int64_t offset, row_count, column_count;
  };

  int64_t count_tiles() const { return layer_.groups * band_count_ * tiles_per_band_; }

  Tile get_tile(int64_t index) const {
    const int64_t group = index / tiles_per_band_ / band_count_;
    const int64_t band = index / tiles_per_band_ % band_count_, row = band * height_;
    const int64_t column = index % tiles_per_band_ * kMaxTileWidth;
    return {group,
            band,
            column,
            (group * layer_.rows + row) * width_ + column,
            min_int64(height_, layer_.rows - row),
            min_int64(kMaxTileWidth, width_ - column)};
  }

  // After `measure`, band 0 has the norm of each column's line.
  double* get_sums(int64_t group, int64_t band = 0) const {
    return sums_.data() + (group * band_count_ + band) * pitch_;
  }

  // Adds the squares of up to eight rows to `sums`.
  LK_INLINE void add_rows(const T* from, int row_count, int64_t column_count, double* sums,
                          bool is_first) const {
    const int64_t whole = column_count - column_count % lanes, stride = width_;
    const auto add = [&](int64_t i, auto load_vector) __attribute__((always_inline)) {
      const auto get_square = [&](int row) {
        const V values = load_vector(from + row * stride + i);
        return values * values;
      };
      const V sum = row_count == 8 ? add_tree<8>(get_square) : add_few(V{}, get_square, row_count);
      accumulate(sums + i, sum, is_first);
    };
    for (int64_t i = 0; i < whole; i += lanes) add(i, [](const T* at) { return load(at); });
    if (whole == column_count) return;
    add(whole, Tail<T>(int(column_count - whole), weight_ + layer_.size()));
  }

  LK_SINGLE_INSTANCE void sum_tile(const Tile tile, const Update& update) const {
    double* const sums = get_sums(tile.group, tile.band) + tile.column;
    const int64_t batch = ceil_div(kUpdateBatch, 8 * width_) * 8;
    for (int64_t row = 0; row < tile.row_count; row += 8) {
      const int64_t start = tile.offset + row * width_;
      const int row_count = int(min_int64(8, tile.row_count - row));
      if (tiles_per_band_ > 1) {
        for (int i = 0; i < row_count; ++i) {
          update.run(start + i * width_, start + i * width_ + tile.column_count);
        }
      } else if (row % batch == 0) {
        update.run(start, start + min_int64(batch, tile.row_count - row) * width_);
      }
      add_rows(weight_ + start, row_count, tile.column_count, sums, row == 0);
    }
    for (int64_t i = 0; sizeof(S) == 4 && i < tile.column_count; i += lanes) {
      Totals<S> totals;
      memcpy(totals.sums, sums + i, sizeof totals.sums);
      if (totals.is_in_float_range()) continue;
      const Tail<T> tail(int(min_int64(lanes, tile.column_count - i)), weight_ + layer_.size());
      totals = {};
      totals.add_wide_squares(
          [&](int64_t row) { return tail(weight_ + tile.offset + row * width_ + i); }, 0,
          tile.row_count);
      memcpy(sums + i, totals.sums, sizeof totals.sums);
    }
  }

  // Replaces the sums of channels [first, last) by their lines' norms, and returns the largest.
  LK_SINGLE_INSTANCE double compute_norms(double* sums, int64_t first, int64_t last) const {
    const Layer& layer = layer_;
    const int64_t channel_stride = layer.channels_last ? 1 : layer.taps;
    const int64_t tap_stride = layer.channels_last ? layer.channels : 1;
    for (int64_t band = 1; band < band_count_; ++band) {
      for (int64_t run = 0; run < width_; run += layer.channels * channel_stride) {
        for (int64_t i = run + first * channel_stride; i < run + last * channel_stride; ++i) {
          sums[i] += sums[band * pitch_ + i];
        }
      }
    }
    const int unit_count = layer.count_units(), patterns_per_unit = layer.patterns / unit_count;
    double largest = 0;
    for (int64_t channel = first; channel < last; ++channel) {
      double* const taps = sums + channel * channel_stride;
      for (int unit = 0; unit < unit_count; ++unit) {
        double largest_sum = 0;
        for (int k = 0; k < patterns_per_unit; ++k) {
          double sum = 0;
          for (int i = 0; i < layer.pattern_length; ++i) {
            const TapCount use = layer.get_tap(unit + k, i);
            if (use.count != 0) sum += taps[use.tap * tap_stride] * use.count;
          }
          largest_sum = max_propagate_nan(largest_sum, sum);
        }
        const double norm = std::sqrt(largest_sum);
        largest = max_propagate_nan(largest, norm);
        for (int i = 0; i < (layer.disjoint_patterns ? layer.pattern_length : layer.taps); ++i) {
          const TapCount use = layer.disjoint_patterns ? layer.get_tap(unit, i) : TapCount{i, 1};
          if (use.count != 0) taps[use.tap * tap_stride] = norm;
        }
      }
    }
    return largest;
  }

  LK_SINGLE_INSTANCE void scale_tile(const Tile tile) const {
    const S* const factors = factors_.data() + tile.group * pitch_ + tile.column;
    const int remainder = int(tile.column_count % lanes);
    const int64_t whole = tile.column_count - remainder, stride = width_;
    const Tail<T> tail(remainder, weight_ + layer_.size());
    T* row = weight_ + tile.offset;
    for (int64_t r = 0; r < tile.row_count; ++r, row += stride) {
      // The tail is read first, since the read would otherwise wait for the stores before it.
      const V rest = remainder != 0 ? tail(row + whole) : V{};
#pragma GCC unroll 4
      for (int64_t i = 0; i < whole; i += lanes) {
        __builtin_prefetch(row + i + 4096 / sizeof(T));
        store(row + i, load(row + i) * load(factors + i));
      }
      if (remainder != 0) store_partial(row + whole, rest * load(factors + whole), remainder);
    }
  }

  const Layer& layer_;
  T* weight_;
  int64_t width_, pitch_, height_, band_count_, tiles_per_band_;
  int threads_;
  Buffer<double> sums_;  // [group][band][pitch]
  Buffer<S> factors_;    // [group][pitch]
};

}  // namespace lipkern::LK_ISA
