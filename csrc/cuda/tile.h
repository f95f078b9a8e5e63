// One block's work on a tile: moving it through shared memory, summing its lines, and shrinking
// them.
#pragma once

#include <cstddef>

#include "../common/threshold.h"
#include "tiling.h"

namespace lipkern::cuda {

// Four consecutive elements from `first`, of which those in [begin, end) belong to this block.
struct Quad {
  int64_t first;
  int begin, end;
  int shared_index;
  bool is_packed;  // Whether all four belong to the block, and the arrays are aligned.

  __device__ __forceinline__ bool contains(int j) const { return j >= begin && j < end; }

  template <class T>
  __device__ __forceinline__ Pack<T, 4> load(const void* array) const {
    const T* from = assume_global(static_cast<const T*>(array)) + first;
    if (is_packed) return *reinterpret_cast<const Pack<T, 4>*>(from);
    Pack<T, 4> pack = {};
    LK_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (contains(j)) pack.at[j] = from[j];
    }
    return pack;
  }

  template <class T>
  __device__ __forceinline__ void store(void* array, const Pack<T, 4>& pack) const {
    T* to = assume_global(static_cast<T*>(array)) + first;
    if (is_packed) return store_pack(to, pack);
    LK_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (contains(j)) to[j] = pack.at[j];
    }
  }
};

// A tile's elements in global memory: `count` segments of `length` elements, `stride` apart.
struct Segments {
  int64_t first, stride;
  int count, length;
  // Element b of segment a is at a / period * outer + a % period * middle + b * inner in shared
  // memory.
  int period, outer, middle, inner;
};

// Segments, divided into quads that start at a multiple of 4, counted from `-phase`.
struct QuadLayout : Segments {
  int phase, quads;
  int segment_step, quad_step;  // The distance from a thread's quad to its next one.
  bool is_aligned;
};

__device__ __forceinline__ QuadLayout divide_into_quads(const Segments& segments, int phase,
                                                        bool is_aligned) {
  const bool is_regular =
      (segments.first + phase) % 4 == 0 && (segments.stride % 4 == 0 || segments.count == 1);
  const int quads = (segments.length + (is_regular ? 3 : 6)) / 4;
  return {segments, phase, quads, int(blockDim.x) / quads, int(blockDim.x) % quads, is_aligned};
}

// Iterates over one thread's quads.
class QuadCursor {
 public:
  explicit __device__ __forceinline__ QuadCursor(const QuadLayout& segments)
      : segments_(segments),
        segment_(threadIdx.x / segments.quads),
        quad_(threadIdx.x % segments.quads) {}

  __device__ __forceinline__ bool is_valid() const { return segment_ < segments_.count; }
  __device__ __forceinline__ void advance() {
    segment_ += segments_.segment_step, quad_ += segments_.quad_step;
    if (quad_ >= segments_.quads) ++segment_, quad_ -= segments_.quads;
  }

  // Returns an empty quad past the end.
  __device__ __forceinline__ Quad get() const {
    const QuadLayout& s = segments_;
    const int64_t start = s.first + segment_ * s.stride;
    const int b = 4 * quad_ - (int(start + s.phase) & 3), length = is_valid() ? s.length : 0;
    const int a = s.period == 1 ? segment_ * s.outer
                                : segment_ / s.period * s.outer + segment_ % s.period * s.middle;
    return {start + b, -b, length - b, a + b * s.inner, s.is_aligned && b >= 0 && b + 4 <= length};
  }

 private:
  const QuadLayout& segments_;
  int segment_, quad_;
};

// A layer's row in the table on the device.
struct LayerTask {
  Layer layer;
  Tiling tiling;
  // Only a layer with several chunks uses these three, and only its nearest point the last two.
  double* partials;  // The sums and then the counts, each [line][pattern][chunk].
  double* search;    // The thresholds and the norms, each [line][unit].
  unsigned* queues;  // A Queue for each strip.
  // The bits of the largest line's norm, which order as the numbers do, with NaN above them all.
  unsigned long long norm;

  LK_INLINE int64_t count_sums() const {
    return layer.groups * count_lines(layer) * layer.patterns;
  }
  __device__ __forceinline__ void raise_norm(double value) {
    const auto bits = bit_cast<unsigned long long>(std::fabs(value));
    if (bits != 0) atomicMax(&norm, bits);
  }
};

// Lane 0 gets the maximum of the warp's first `count` lanes. The whole warp must call this.
__device__ __forceinline__ double reduce_warp_maximum(double value, int count) {
  LK_NO_UNROLL
  for (int gap = round_up_lanes(count, kWarp) / 2; gap > 0; gap /= 2) {
    value = max_propagate_nan(value, __shfl_xor_sync(~0u, value, gap));
  }
  return value;
}

struct TileLocation {
  int64_t first_line;  // The index among the lines of all groups.
  int lines, length, chunk;
  QuadLayout segments;
};

__device__ __forceinline__ TileLocation locate_tile(const LayerTask& task, uint32_t strip_index,
                                                    int chunk, int phase, bool is_aligned) {
  const Layer& layer = task.layer;
  const Tiling& tiling = task.tiling;
  const int64_t group = strip_index / tiling.strips;
  const int64_t line = int64_t{strip_index % tiling.strips} * tiling.lines;
  const int64_t start = int64_t{chunk} * tiling.length;
  const int lines = int(min_int64(tiling.lines, count_lines(layer) - line));
  const int length = int(min_int64(tiling.length, get_line_length(layer) - start));
  const int64_t first_row = (group * layer.rows + start) * layer.width();
  const int taps = layer.taps, pitch = tiling.pitch;
  const Segments segments =
      !has_columns(layer)
          ? Segments{line * layer.channels + start, layer.channels, lines, length, 1, pitch, 0, 1}
      : layer.channels_last
          ? Segments{first_row + line, layer.channels, length * taps, lines, taps, 1, pitch,
                     taps * pitch}
          : Segments{first_row + line * taps, layer.width(), length, lines * taps, 1, 1, 0, pitch};
  return {group * count_lines(layer) + line, lines, length, chunk,
          divide_into_quads(segments, phase, is_aligned)};
}

// The arrays that a SharedLayout describes.
template <class S>
struct Workspace {
  double *sums, *thresholds, *norms;
  S* values;
  float* counts;
  bool* active;

  __device__ __forceinline__ Workspace(double* memory, const SharedLayout& layout) : sums(memory) {
    char* const bytes = reinterpret_cast<char*>(memory);
    thresholds = reinterpret_cast<double*>(bytes + layout.thresholds);
    norms = reinterpret_cast<double*>(bytes + layout.norms);
    values = reinterpret_cast<S*>(bytes + layout.values);
    counts = reinterpret_cast<float*>(bytes + layout.counts);
    active = reinterpret_cast<bool*>(bytes + layout.active);
  }
};

// Unless noted, all threads of the block call each method.
template <class T>
struct Tile {
  using S = Compute<T>;

  const Layer& layer;
  const Tiling& tiling;
  const TileLocation& at;
  Workspace<S> shared;

  __device__ __forceinline__ Tile(const LayerTask& task, const TileLocation& location,
                                  double* memory)
      : layer(task.layer), tiling(task.tiling), at(location), shared(memory, tiling.shared) {}

  __device__ __forceinline__ int count_tile_units() const { return at.lines * layer.count_units(); }

  // Copies one quad to shared memory. A thread may call this alone.
  __device__ __forceinline__ void put(const Quad& quad, const Pack<T, 4>& pack) const {
    const int stride = at.segments.inner;
    LK_UNROLL
    for (int j = 0; j < 4; ++j) {
      if (quad.contains(j)) shared.values[quad.shared_index + j * stride] = load_value(pack.at[j]);
    }
  }

  __device__ __forceinline__ void load() const {
    constexpr int together = 3;  // Independent loads keep memory busy.
    for (QuadCursor cursor(at.segments); cursor.is_valid();) {
      Quad quads[together];
      Pack<T, 4> packs[together];
      LK_UNROLL
      for (int k = 0; k < together; ++k, cursor.advance()) {
        quads[k] = cursor.get();
        packs[k] = quads[k].template load<T>(layer.weight);
      }
      LK_UNROLL
      for (int k = 0; k < together; ++k) put(quads[k], packs[k]);
    }
  }

  __device__ __forceinline__ void store() const {
    const int stride = at.segments.inner;
    LK_NO_UNROLL
    for (QuadCursor cursor(at.segments); cursor.is_valid(); cursor.advance()) {
      const Quad quad = cursor.get();
      Pack<T, 4> pack = {};
      LK_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (quad.contains(j))
          pack.at[j] = to_storage<T>(shared.values[quad.shared_index + j * stride]);
      }
      quad.store(layer.weight, pack);
    }
  }

  // Ends with a barrier, after which the values are visible too.
  __device__ __forceinline__ void begin_search() const {
    LK_NO_UNROLL
    for (int unit = threadIdx.x; unit < count_tile_units(); unit += blockDim.x) {
      shared.thresholds[unit] = 0;
      shared.active[unit] = true;
    }
    __syncthreads();
  }

  // Adds one thread's share of a run. Sums of eight stay in the weight's precision, since most GPUs
  // have little double-precision hardware.
  __device__ __forceinline__ void sum_run(const S* run, int first, int stride,
                                          const Threshold<S>& threshold, double& sum,
                                          int& count) const {
    const int length = at.length;
    if (layer.squares) {
      for (int i = first; i < length; i += stride) sum += double(run[i]) * double(run[i]);
      return;
    }
    LK_NO_UNROLL
    for (int i = first; i < length; i += 8 * stride) {
      S terms[8];
      LK_UNROLL
      for (int k = 0; k < 8; ++k) {
        const S value = i + k * stride < length ? run[i + k * stride] : S(0);
        terms[k] = subtract_threshold(std::fabs(value), threshold);
        count += terms[k] > 0;
      }
      sum += ((terms[0] + terms[1]) + (terms[2] + terms[3])) +
             ((terms[4] + terms[5]) + (terms[6] + terms[7]));
    }
  }

  // Sums each pattern of each active unit. Ends with a barrier.
  __device__ __forceinline__ void sum_lines() const {
    const int lanes = tiling.lanes, parts = tiling.parts, total = at.lines * layer.patterns * parts;
    const int warp_first = threadIdx.x / kWarp * kWarp / lanes;
    LK_NO_UNROLL
    for (int base = 0; base + warp_first < total; base += blockDim.x / lanes) {
      const int item = base + threadIdx.x / lanes, part = item % parts;
      const int line = item / parts / layer.patterns, pattern = item / parts % layer.patterns;
      const int unit = layer.disjoint_patterns ? item / parts : line;
      const bool is_active = item < total && shared.active[unit];
      double sum = 0;
      float count = 0;
      LK_NO_UNROLL
      for (int i = 0; is_active && i < layer.pattern_length; ++i) {
        const TapCount use = layer.get_tap(pattern, i);
        double run_sum = 0;
        int run_count = 0;
        sum_run(shared.values + (line * layer.taps + use.tap) * tiling.pitch,
                part * lanes + threadIdx.x % lanes, parts * lanes,
                Threshold<S>::split(shared.thresholds[unit]), run_sum, run_count);
        sum += run_sum * use.count;
        count += float(run_count) * float(use.count);
      }
      sum = add_across(sum, lanes);
      count = add_across(count, lanes);
      if (is_active && threadIdx.x % lanes == 0)
        shared.sums[item] = sum, shared.counts[item] = count;
    }
    __syncthreads();
  }

  // Adds the parts of line `index / patterns` under one pattern. A thread may call this alone.
  __device__ __forceinline__ void add_parts(int index, int parts, double& sum,
                                            double& count) const {
    sum = count = 0;
    LK_NO_UNROLL
    for (int i = index * parts; i < (index + 1) * parts; ++i) {
      sum += shared.sums[i];
      count += shared.counts[i];
    }
  }

  // Sets each active unit's norm and, if `search`, takes a Newton step. Returns this thread's
  // largest norm, and whether one of its units is still active.
  __device__ __forceinline__ bool update_units(int parts, bool search, double& largest) const {
    const int patterns = layer.patterns / layer.count_units();
    bool is_active = false;
    LK_NO_UNROLL
    for (int unit = threadIdx.x; unit < count_tile_units(); unit += blockDim.x) {
      if (!shared.active[unit]) continue;
      double norm = 0, step = 0, sum, count;
      LK_NO_UNROLL
      for (int i = unit * patterns; i < (unit + 1) * patterns; ++i) {
        add_parts(i, parts, sum, count);
        norm = max_propagate_nan(norm, sum);
        if (!search || layer.squares || layer.sum == Sum::diagonal) continue;
        step = maximum(step,
                       compute_threshold_step<S>(sum, count, shared.thresholds[unit], layer.cap));
      }
      if (layer.squares) norm = std::sqrt(norm);
      if (layer.sum == Sum::diagonal) {
        norm = compute_diagonal_gain(
            layer, norm, read(layer.variances, layer.variance_dtype, at.first_line + unit));
      }
      if (search && layer.equality && !layer.squares && layer.sum != Sum::diagonal &&
          shared.thresholds[unit] == 0 && needs_raising(norm, get_norm_floor(layer))) {
        step = -HUGE_VAL;
        LK_NO_UNROLL
        for (int i = unit * patterns; i < (unit + 1) * patterns; ++i) {
          add_parts(i, parts, sum, count);
          count = layer.count_terms(i % layer.patterns);
          step = maximum(step, compute_raising_threshold<S>(sum, count, layer.cap));
        }
      }
      shared.norms[unit] = norm;
      shared.thresholds[unit] += step;
      is_active |= shared.active[unit] = step > 0;
      largest = max_propagate_nan(largest, norm);
    }
    return is_active;
  }

  // Applies the thresholds in shared memory. Returns whether any value changed, after a barrier.
  __device__ __forceinline__ bool shrink_lines() const {
    const auto* table = layer.pattern_table;
    const int runs = layer.disjoint_patterns ? layer.pattern_length : layer.taps;
    const int lanes =
        tiling.lanes * (tiling.parts > 1 ? round_up_lanes(tiling.parts, kThreads / kWarp) : 1);
    LK_NO_UNROLL
    for (int unit = threadIdx.x; unit < count_tile_units(); unit += blockDim.x) {
      const double norm = shared.norms[unit];
      shared.norms[unit] = layer.sum == Sum::diagonal
                               ? compute_scale_factor<S>(layer, norm)
                               : compute_line_factor<S>(norm, shared.thresholds[unit], layer.cap,
                                                        get_norm_floor(layer));
    }
    __syncthreads();
    bool is_changed = false;
    LK_NO_UNROLL
    for (int item = threadIdx.x / lanes; item < count_tile_units() * runs;
         item += blockDim.x / lanes) {
      const int unit = item / runs, line = unit / layer.count_units();
      const TapCount use = layer.disjoint_patterns ? table[item % (layer.patterns * runs)]
                                                   : TapCount{item % runs, 1};
      const auto threshold = Threshold<S>::split(shared.thresholds[unit]);
      const S factor = S(shared.norms[unit]);
      if (use.count == 0 || (threshold.high == 0 && factor == 1)) continue;
      is_changed = true;
      S* const run = shared.values + (line * layer.taps + use.tap) * tiling.pitch;
      const int first = threadIdx.x % lanes;
      if (threshold.high == 0 && !is_factor_in_range<S>(shared.norms[unit])) {
        scale_in_double(run + first, (at.length - first + lanes - 1) / lanes, lanes,
                        shared.norms[unit]);
        continue;
      }
      for (int i = first; i < at.length; i += lanes) {
        run[i] = std::copysign(subtract_threshold(std::fabs(run[i]), threshold) * factor,
                               get_sign_source(run[i], threshold));
      }
    }
    return __syncthreads_or(is_changed);
  }

  __device__ __forceinline__ void store_partials(const LayerTask& task, bool with_counts) const {
    double* const partials =
        task.partials + at.first_line * layer.patterns * tiling.chunks + at.chunk;
    LK_NO_UNROLL
    for (int i = threadIdx.x; i < at.lines * layer.patterns; i += blockDim.x) {
      double sum, count;
      add_parts(i, tiling.parts, sum, count);
      partials[int64_t{i} * tiling.chunks] = sum;
      if (with_counts) partials[(task.count_sums() + i) * tiling.chunks] = count;
    }
  }

  // Sums the values in shared memory. Raises the layer's norm in `global` unless that is null, or
  // stores partial sums if the lines have other chunks. If `search`, moves each line to its
  // nearest point, and returns whether that changed any.
  __device__ __forceinline__ bool process(const LayerTask& task, LayerTask* global,
                                          bool search) const {
    begin_search();
    for (bool is_first = true;; is_first = false) {
      sum_lines();
      if (tiling.chunks > 1) return store_partials(task, false), false;
      double largest = 0;
      const bool is_active = update_units(tiling.parts, search, largest);
      if (is_first && global && int(threadIdx.x / kWarp * kWarp) < count_tile_units()) {
        largest = reduce_warp_maximum(largest, count_tile_units());
        if (threadIdx.x % kWarp == 0) global->raise_norm(largest);
      }
      if (!search) return false;
      if (!__syncthreads_or(is_active)) return shrink_lines();
    }
  }
};

// Copies the first `bytes` of a struct to shared memory, where it takes no registers. It is visible
// after a barrier.
template <class Struct>
__device__ __forceinline__ void copy_to_shared(Struct& to, const Struct& from,
                                               size_t bytes = sizeof(Struct)) {
  static_assert(sizeof(Struct) % 4 == 0 && sizeof(Struct) <= 4 * kThreads);
  if (threadIdx.x >= bytes / 4) return;
  memcpy(reinterpret_cast<uint32_t*>(&to) + threadIdx.x,
         reinterpret_cast<const uint32_t*>(&from) + threadIdx.x, 4);
}

// Copies all fields but the norm, which other blocks are raising.
__device__ __forceinline__ void copy_layer(LayerTask& to, const LayerTask& from) {
  copy_to_shared(to, from, offsetof(LayerTask, norm));
}

}  // namespace lipkern::cuda
