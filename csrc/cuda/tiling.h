// How a layer is divided into tiles, each of which one block holds in shared memory.
//
// A tile has some of a group's rows or channels, called `lines` here, and one chunk of
// their length. The tiling depends on the layer's shape and the method alone, so a projection gives
// the same bits inside a step and outside one.
#pragma once

#include "launch.h"

namespace lipkern::cuda {

// The arrays in a block's dynamic shared memory, as byte offsets.
struct SharedLayout {
  int thresholds, norms;  // double [line][unit], after the sums: double [line][pattern][part]
  int values;             // Compute<T> [line][tap][pitch]
  int counts;             // float [line][pattern][part]
  int active;             // bool [line][unit]
  int bytes;
};

struct Tiling {
  int lines, length;  // The extent of one tile.
  int pitch;          // The distance between two taps' runs of `length` values in shared memory.
  int strips, chunks;
  int lanes, parts;  // A sum over one tile is split into `parts`, each taken by `lanes` threads.
  SharedLayout shared;
};

LK_INLINE bool has_columns(const Layer& layer) { return layer.sum == Sum::columns; }
LK_INLINE int64_t count_lines(const Layer& layer) {
  return has_columns(layer) ? layer.channels : layer.rows;
}
LK_INLINE int64_t get_line_length(const Layer& layer) {
  return has_columns(layer) ? layer.rows : layer.channels;
}

inline SharedLayout arrange_shared(const Layer& layer, int lines, int pitch, int parts) {
  const int sums = lines * layer.patterns * parts, units = lines * layer.count_units();
  SharedLayout layout;
  layout.thresholds = 8 * sums;
  layout.norms = layout.thresholds + 8 * units;
  layout.values = layout.norms + 8 * units;
  const int value_bytes = int(get_element_size(get_compute_dtype(layer.dtype)));
  layout.counts = layout.values + value_bytes * lines * layer.taps * pitch;
  layout.active = layout.counts + 4 * sums;
  layout.bytes = layout.active + units;
  return layout;
}

// Returns the smallest power of two that is at least `count`, up to `limit`.
LK_INLINE int round_up_lanes(int64_t count, int limit) {
  int lanes = 1;
  while (lanes < count && lanes < limit) lanes *= 2;
  return lanes;
}

inline Tiling create_tiling(const Layer& layer, int64_t lines, int64_t length) {
  Tiling tiling{int(lines),
                int(length),
                int(length | 1),
                int(ceil_div(count_lines(layer), lines)),
                int(ceil_div(get_line_length(layer), length)),
                1,
                1,
                {}};
  tiling.lanes = round_up_lanes(ceil_div(length, 8), kWarp);
  const int64_t idle_warps = kThreads / kWarp / (lines * layer.patterns);
  tiling.parts = int(max_int64(min_int64(idle_warps, length / (8 * kWarp)), 1));
  tiling.shared = arrange_shared(layer, tiling.lines, tiling.pitch, tiling.parts);
  return tiling;
}

constexpr int kSectorBytes = 32;  // The unit of an access to global memory.

inline Tiling plan_tiles(const Layer& layer, Method method, int shared_limit) {
  // An ordinary tile is small enough that several blocks share an SM and overlap their searches.
  const int64_t capacity = 24576 / get_element_size(get_compute_dtype(layer.dtype));
  const int64_t line_count = count_lines(layer), length = get_line_length(layer);
  // Returns how many lines make a row's segment a multiple of 4 elements, and at least `bytes`.
  const auto get_multiple = [&](int64_t bytes) {
    const int64_t width = layer.channels_last ? 1 : layer.taps;
    int64_t multiple = 1;
    while (has_columns(layer) && (multiple * width % 4 != 0 ||
                                  multiple * width * get_element_size(layer.dtype) < bytes)) {
      multiple *= 2;
    }
    return multiple;
  };
  const int64_t max_lines = min_int64(
      line_count, max_int64(min_int64(kThreads / layer.patterns, capacity / layer.taps), 1));
  const auto fit_lines = [&](int64_t lines, int64_t segment_bytes) {
    const int64_t multiple = get_multiple(segment_bytes);
    return min_int64(max_int64(lines / multiple, 1) * multiple, max_lines);
  };

  // Only the nearest point needs whole lines, and only columns lose by them.
  if (method == Method::nearest || !has_columns(layer)) {
    const int64_t limit = method == Method::nearest ? shared_limit : kDefaultSharedBytes;
    // If whole lines fit only in a strip narrower than a sector, that strip is used: a search in
    // several chunks would read the weight again in each round.
    for (const int64_t segment_bytes : {kSectorBytes, 0}) {
      if (length * layer.taps > limit) break;
      const int64_t lines = fit_lines(capacity / (length * layer.taps), segment_bytes);
      const Tiling whole = create_tiling(layer, lines, length);
      if (whole.shared.bytes <= limit) return whole;
    }
  }
  const int64_t columns = method == Method::nearest ? 32 : 64;
  const int64_t lines = has_columns(layer) ? fit_lines(columns / layer.taps, kSectorBytes) : 1;
  const int64_t chunk = min_int64(max_int64(capacity / (lines * layer.taps), 1), length);
  return create_tiling(layer, lines,
                       has_columns(layer) && chunk < length ? (chunk - 1) | 1 : chunk);
}

}  // namespace lipkern::cuda
