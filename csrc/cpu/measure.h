// The l1, l-infinity and diagonal norms of one layer.
#pragma once

#include <algorithm>

#include "abs_sums.h"
#include "buffer.h"
#include "entry.h"
#include "parallel.h"

namespace lipkern::LK_ISA {

// A layer with at most this many elements is not worth sharing between threads.
constexpr int64_t kParallelThreshold = 1 << 17;

constexpr int64_t kUpdateBatch = 1 << 13;

// The number of columns whose sums stay in the L1 cache.
constexpr int64_t kStrip = 2048;

// The space for the zeros that sum_columns writes after its sums.
constexpr int kPadding = kLanes<float>;

// The optimiser's pending update of one layer, if there is one.
struct Update {
  const UpdateRange* range = nullptr;
  size_t layer = 0;

  explicit operator bool() const { return range != nullptr; }

  void run(int64_t first, int64_t last) const {
    if (range) (*range)(layer, first, last);
  }
  void run_all(int64_t size, int threads) const {
    if (!range) return;
    constexpr int64_t block = 512;
    parallel_runs(threads, ceil_div(size, block), [&](int, int64_t first, int64_t last) {
      run(first * block, min_int64(last * block, size));
    });
  }
  // Returns the largest f(first, last) over batches of rows, each updated just before.
  template <class F>
  double visit_rows(int64_t first, int64_t last, int64_t width, int64_t multiple, F f) const {
    // A batch is long enough to amortise its unaligned ends, and short enough for the L2 cache.
    const int64_t batch =
        range ? ceil_div(kUpdateBatch, width * multiple) * multiple : last - first;
    double largest = 0;
    for (int64_t next; first < last; first = next) {
      next = min_int64(first + batch, last);
      run(first * width, next * width);
      largest = max_propagate_nan(largest, f(first, next));
    }
    return largest;
  }
};

// Calls f(first, count, gains) with a diagonal layer's absolute gains, a vector at a time.
template <class F>
void visit_gains(const Layer& layer, F f) {
  constexpr int64_t chunk = 256;
  for (int64_t first = 0; first < layer.rows; first += chunk) {
    const int64_t count = min_int64(chunk, layer.rows - first);
    double weights[chunk + kLanes<double>], variances[chunk + kLanes<double>];
    convert_elements(weights, layer.weight, layer.dtype, first, count);
    convert_elements(variances, layer.variances, layer.variance_dtype, first, count);
    // The last vector's padding has a gain that is among the layer's.
    std::fill_n(weights + count, kLanes<double>, weights[0]);
    std::fill_n(variances + count, kLanes<double>, variances[0]);
    for (int64_t i = 0; i < count; i += kLanes<double>) {
      const Doubles gains = compute_diagonal_gain(layer, load(weights + i), load(variances + i));
      f(first + i, min_int64(kLanes<double>, count - i), magnitude(gains));
    }
  }
}

template <class T>
double measure_rows(const Layer& layer, int threads, const Update& update) {
  constexpr int64_t longest = 1 << 15;
  const T* const weight = static_cast<const T*>(layer.weight);
  const T* const end = weight + layer.size();
  const int64_t rows = layer.rows, width = layer.width();
  if (width <= longest) {
    return find_largest(threads, rows, [&](int64_t begin, int64_t stop) {
      // find_largest_row reads kStreams rows together.
      return update.visit_rows(begin, stop, width, kStreams, [=](int64_t first, int64_t last) {
        return find_largest_row<T>({weight + first * width, last - first, width, width, end});
      });
    });
  }
  update.run_all(layer.size(), threads);
  // A long row is summed in pieces, which threads can share.
  const int64_t pieces = ceil_div(width, longest);
  std::vector<double> partials(rows * pieces);
  parallel_runs(threads, rows * pieces, [&](int, int64_t first, int64_t last) {
    for (int64_t i = first; i < last; ++i) {
      const int64_t column = i % pieces * longest;
      partials[i] =
          sum_run(weight + i / pieces * width + column, min_int64(longest, width - column));
    }
  });
  return find_largest_row<double>({partials.data(), rows, pieces, pieces, &partials.back() + 1});
}

// `sums` has a column sum for each tap of `count` channels, in the weight's order.
double find_largest_channel(const Layer& layer, const double* sums, int64_t count) {
  const int64_t taps = layer.taps;
  if (!layer.pattern_table) {
    if (taps == 1) return find_maximum(sums, count);
    return find_largest_row<double>({sums, count, taps, taps, sums + count * taps + kPadding});
  }
  const auto* use = layer.pattern_table;
  const int64_t channel_stride = layer.channels_last ? 1 : taps;
  const int64_t tap_stride = layer.channels_last ? count : 1;
  double totals[kStrip + kPadding], largest = 0;
  for (int pattern = 0; pattern < layer.patterns; ++pattern) {
    std::fill_n(totals, count + kPadding, 0.);
    for (const TapCount* end = use + layer.pattern_length; use < end; ++use) {
      const double *tap = sums + use->tap * tap_stride, times = use->count;
      for (int64_t i = 0; i < count; ++i) totals[i] += tap[i * channel_stride] * times;
    }
    largest = max_propagate_nan(largest, find_maximum(totals, count));
  }
  return largest;
}

// Sums a strip of whole channels at a time. Unless it is null, `column_sums` gets the sums of a
// layer with one tap.
template <class T>
double measure_strips(const Layer& layer, const T* weight, int64_t rows, int threads,
                      double* column_sums) {
  const int64_t width = layer.width(), taps = layer.taps;
  const int64_t strip = std::clamp<int64_t>(kStrip / taps, 1, layer.channels);
  const int64_t strips = ceil_div(layer.channels, strip);
  const T* const end = weight + layer.groups * rows * width;
  return find_largest(threads, layer.groups * strips, [&](int64_t first, int64_t last) {
    Buffer<double> buffer;
    double *const sums = buffer.reserve(strip * taps + kPadding), largest = 0;
    for (int64_t i = first; i < last; ++i) {
      const int64_t channel = i % strips * strip,
                    count = min_int64(strip, layer.channels - channel);
      const T* group = weight + i / strips * rows * width;
      if (layer.channels_last) {
        for (int64_t tap = 0; tap < taps; ++tap) {
          sum_columns<T>({group + tap * layer.channels + channel, rows, count, width, end},
                         sums + tap * count);
        }
      } else {
        sum_columns<T>({group + channel * taps, rows, count * taps, width, end}, sums);
      }
      if (column_sums) std::copy_n(sums, count, column_sums + i / strips * width + channel);
      largest = max_propagate_nan(largest, find_largest_channel(layer, sums, count));
    }
    return largest;
  });
}

// Sums a large layer in at least two bands of rows, so that threads mostly sum what they then
// project, and then sums the bands.
template <class T>
double measure_bands(const Layer& layer, int threads, const Update& update, double* column_sums) {
  const T* const weight = static_cast<const T*>(layer.weight);
  const int64_t width = layer.width(), tile_width = min_int64(width, kStrip);
  const int64_t height = min_int64((1 << 18) / tile_width, ceil_div(layer.rows, 2));
  const int64_t down = ceil_div(layer.rows, height), across = ceil_div(width, tile_width);
  Buffer<double> buffer;
  double* const partials = buffer.reserve(layer.groups * down * width);
  parallel_runs(threads, layer.groups * down * across, [&](int, int64_t first, int64_t last) {
    alignas(64) double sums[kStrip + kPadding];
    for (int64_t i = first; i < last; ++i) {
      const int64_t band = i / across, row = band % down * height, column = i % across * tile_width;
      const int64_t rows = min_int64(height, layer.rows - row);
      const int64_t columns = min_int64(tile_width, width - column);
      const int64_t start = (band / down * layer.rows + row) * width + column;
      if (across == 1) update.run(start, start + rows * width);
      for (int64_t r = 0; across > 1 && r < rows; ++r) {
        update.run(start + r * width, start + r * width + columns);
      }
      sum_columns<T>({weight + start, rows, columns, width, weight + layer.size()}, sums);
      std::copy_n(sums, columns, partials + band * width + column);
    }
  });
  return measure_strips<double>(layer, partials, down, threads, column_sums);
}

template <class T>
double measure_layer(const Layer& layer, int threads, const Update& update, double* column_sums) {
  if (layer.sum == Sum::rows) return measure_rows<T>(layer, threads, update);
  if (layer.sum == Sum::columns && layer.rows * layer.width() > kParallelThreshold &&
      layer.rows >= 32) {
    return measure_bands<T>(layer, threads, update, column_sums);
  }
  update.run_all(layer.size(), threads);
  if (layer.sum == Sum::columns) {
    return measure_strips(layer, static_cast<const T*>(layer.weight), layer.rows, threads,
                          column_sums);
  }
  if (layer.squares) {
    double sum = 0;
    visit_gains(layer, [&](int64_t, int64_t count, Doubles gains) {
      for (int lane = 0; lane < count; ++lane) sum += gains[lane] * gains[lane];
    });
    return std::sqrt(sum);
  }
  Largest largest;
  visit_gains(layer, [&](int64_t, int64_t, Doubles gains) { largest.add(gains); });
  return largest.get();
}

}  // namespace lipkern::LK_ISA
