// Line norms and their projections on CUDA.
#include "project.h"

namespace lipkern::cuda {
namespace {

template <class T>
__device__ __forceinline__ TileLocation locate_weight_tile(const LayerTask& task, uint32_t strip,
                                                           int chunk) {
  return locate_tile(task, strip, chunk, 0, is_aligned<Pack<T, 4>>(task.layer.weight));
}

constexpr int kLayersPerLaunch = 128;
constexpr int kScaleChunk = 8192;  // Elements per block when scaling.
constexpr int kMaxBlocksPerStrip = 256;

struct TableRows {
  LayerTable table;
  int first;
  LayerTask tasks[kLayersPerLaunch];
  uint32_t first_blocks[kLayersPerLaunch][kStages];
};

// A block takes one layer, since the lanes of a warp would read their arguments serially.
__global__ void write_table(const __grid_constant__ TableRows rows) {
  const LayerTable& table = rows.table;
  const int i = rows.first + blockIdx.x;
  LayerTask& task = table.tasks[i] = rows.tasks[blockIdx.x];
  if (table.projection.caps) task.layer.cap = table.projection.caps[task.layer.slot];
  if (!table.projection.measure) {
    const double norm = read(table.projection.norms, table.projection.norms_dtype, task.layer.slot);
    task.norm = bit_cast<unsigned long long>(norm);
  }
  for (int stage = 0; stage < kStages; ++stage) {
    table.first_blocks[stage * table.count + i] = rows.first_blocks[blockIdx.x][stage];
  }
}

__device__ __forceinline__ bool needs_search(const LayerTable& table, const LayerTask& task) {
  return table.projection.skip.get() == 0 &&
         needs_line_search(task.layer, bit_cast<double>(task.norm));
}

struct TilePass {
  LayerTable table;
  bool search;  // The pass measures if this is false.
};

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks<T>) process_tiles(const TilePass pass) {
  LK_DYNAMIC_SHARED(memory);
  __shared__ LayerTask layer;
  __shared__ TileLocation location;
  // A search starts where the measuring ended, which is still in the L2 cache.
  uint32_t block = pass.search ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  LayerTask& task = pass.table.tasks[pass.table.find_layer(kTiles, block)];
  const int chunks = task.tiling.chunks;
  if (pass.search && (chunks > 1 || !needs_search(pass.table, task))) return;
  copy_layer(layer, task);
  if (threadIdx.x == blockDim.x - 1)
    location = locate_weight_tile<T>(task, block / chunks, block % chunks);
  __syncthreads();
  const Tile<T> tile(layer, location, memory);
  tile.load();
  if (tile.process(layer, pass.search ? nullptr : &task, pass.search)) tile.store();
}

// Every one of `lanes` threads gets the sum of row `index` of the partial sums, or 0 if `index` is
// negative. The whole warp must call this.
__device__ __forceinline__ double add_chunks(const LayerTask& task, int64_t index, int lanes) {
  const volatile double* const partials = task.partials;
  const int chunks = task.tiling.chunks;
  double sum = 0;
  for (int i = threadIdx.x % lanes; index >= 0 && i < chunks; i += lanes) {
    sum += partials[index * chunks + i];
  }
  return add_across(sum, lanes);
}

LK_INLINE int count_chunk_lanes(const Tiling& tiling) {
  return round_up_lanes(tiling.chunks / 4, kWarp);
}

LK_INLINE bool sums_gains(const Layer& layer) {
  return layer.sum == Sum::diagonal && layer.squares;
}

// Every thread gets the sum of a diagonal layer's squared gains. The whole warp must call this.
__device__ __forceinline__ double add_squared_gains(const Layer& layer) {
  double sum = 0;
  LK_NO_UNROLL
  for (int64_t i = threadIdx.x % kWarp; i < layer.rows; i += kWarp) {
    const double gain = compute_diagonal_gain(layer, read(layer.weight, layer.dtype, i),
                                              read(layer.variances, layer.variance_dtype, i));
    sum += gain * gain;
  }
  return add_across(sum, kWarp);
}

// Computes the norm of a layer whose lines span several tiles. The tiles of a diagonal layer have
// raised its norm to the largest gain, which the Frobenius norm is at least.
__global__ void __launch_bounds__(kThreads) reduce_chunks(const LayerTable table) {
  uint32_t block = blockIdx.x;
  LayerTask& task = table.tasks[table.find_layer(kChunks, block)];
  const int lanes = count_chunk_lanes(task.tiling);
  const int64_t index = (int64_t{block} * kThreads + threadIdx.x) / lanes;
  const double sum = sums_gains(task.layer)
                         ? add_squared_gains(task.layer)
                         : add_chunks(task, index < task.count_sums() ? index : -1, lanes);
  const double largest = reduce_warp_maximum(sum, kWarp);
  if (threadIdx.x % kWarp == 0) task.raise_norm(task.layer.squares ? std::sqrt(largest) : largest);
}

// The work on one strip of long lines. A ticket is one chunk in one round; the block that completes
// a round takes its Newton step. A block waits only for tickets that running blocks hold, so the
// blocks need not all be resident.
struct Queue {
  unsigned next_ticket, completed;
  unsigned status;  // Twice the round that may start, plus 1 if that is the one that writes.
};

// Finds the nearest point of lines that span several tiles.
template <class T>
__global__ void __launch_bounds__(kThreads, kMinBlocks<T>)
    search_long_lines(const LayerTable table) {
  LK_DYNAMIC_SHARED(memory);
  __shared__ TileLocation location;
  __shared__ unsigned round, status;
  uint32_t block = blockIdx.x;
  const LayerTask& task = table.tasks[table.find_layer(kLongLines, block)];
  if (!needs_search(table, task)) return;
  const unsigned chunks = task.tiling.chunks, strip = block / min_int64(chunks, kMaxBlocksPerStrip);
  Queue& queue = reinterpret_cast<Queue*>(task.queues)[strip];
  const Tile<T> tile(task, location, memory);

  while (true) {
    __syncthreads();
    if (threadIdx.x == 0) {
      const unsigned ticket = atomicAdd(&queue.next_ticket, 1u);
      location = locate_weight_tile<T>(task, strip, ticket % chunks);
      round = ticket / chunks;
      while ((status = atomicAdd(&queue.status, 0u)) < 2 * round && status % 2 == 0)
        __nanosleep(100);
      __threadfence();
    }
    __syncthreads();
    if (status < 2 * round) return;
    const int units = tile.count_tile_units();
    volatile double* const search =
        task.search + 2 * location.first_line * task.layer.count_units();
    LK_NO_UNROLL
    for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
      tile.shared.thresholds[unit] = search[unit];
      tile.shared.norms[unit] = search[units + unit];
      tile.shared.active[unit] = tile.shared.thresholds[unit] >= 0;  // A negative one is final.
    }
    tile.load();
    __syncthreads();
    if (status % 2 == 1) {
      if (tile.shrink_lines()) tile.store();
      continue;
    }
    tile.sum_lines();
    tile.store_partials(task, true);
    __threadfence();
    __syncthreads();
    const bool is_last =
        threadIdx.x == 0 && atomicAdd(&queue.completed, 1u) + 1 == (round + 1) * chunks;
    if (!__syncthreads_or(is_last)) continue;

    __threadfence();
    const int lanes = count_chunk_lanes(task.tiling), sums = location.lines * task.layer.patterns;
    LK_NO_UNROLL
    for (int base = 0; base < sums; base += kThreads / lanes) {
      const int i = base + threadIdx.x / lanes;
      const int64_t index = location.first_line * task.layer.patterns + i;
      const double sum = add_chunks(task, i < sums ? index : -1, lanes);
      const double count = add_chunks(task, i < sums ? task.count_sums() + index : -1, lanes);
      if (i >= sums || threadIdx.x % lanes != 0) continue;
      tile.shared.sums[i] = sum;
      // The count is rounded up, since a low one could make the step overshoot.
      tile.shared.counts[i] = float(count * (1 + 0x1p-23));
    }
    __syncthreads();
    double largest = 0;
    const bool is_active = tile.update_units(1, true, largest);
    LK_NO_UNROLL
    for (int unit = threadIdx.x; unit < units; unit += blockDim.x) {
      search[unit] = tile.shared.thresholds[unit];
      search[units + unit] = tile.shared.norms[unit];
    }
    __threadfence();
    const bool is_converged = !__syncthreads_or(is_active);
    if (threadIdx.x == 0) atomicAdd(&queue.status, 2u + is_converged);
  }
}

template <class T>
__device__ void scale_chunk(T* weight, int count, Compute<T> factor) {
  constexpr int n = 16 / sizeof(T), together = 4;
  const int packed = is_aligned<Pack<T, n>>(weight) ? count - count % n : 0;
  LK_NO_UNROLL
  for (int first = threadIdx.x * n; first < packed; first += together * kThreads * n) {
    Pack<T, n> packs[together];
    LK_UNROLL
    for (int k = 0; k < together; ++k) {
      const int i = first + k * kThreads * n;
      if (i < packed) packs[k] = *reinterpret_cast<const Pack<T, n>*>(weight + i);
    }
    LK_UNROLL
    for (int k = 0; k < together; ++k) {
      const int i = first + k * kThreads * n;
      if (i >= packed) break;
      LK_UNROLL
      for (T& value : packs[k].at) value = to_storage<T>(load_value(value) * factor);
      store_pack(weight + i, packs[k]);
    }
  }
  LK_NO_UNROLL
  for (int i = packed + threadIdx.x; i < count; i += kThreads) {
    weight[i] = to_storage<T>(load_value(weight[i]) * factor);
  }
}

struct FinishPass {
  LayerTable table;
  bool is_fused;
};

// Records each layer's norm, and rescales.
template <class T>
__global__ void __launch_bounds__(kThreads) finish_layers(const FinishPass pass) {
  const LayerTable& table = pass.table;
  const Projection& projection = table.projection;
  if (pass.is_fused && projection.skip.get() != 0) return;  // A skipped step measured nothing.
  uint32_t block = blockIdx.x;
  const LayerTask& task = table.tasks[table.find_layer(kFinish, block)];
  const Layer& layer = task.layer;
  const double norm = bit_cast<double>(task.norm);
  if (block == 0 && threadIdx.x == 0) record_norm(projection, layer, norm);
  if (projection.method != Method::rescale || projection.skip.get() != 0) return;
  const double factor = compute_scale_factor<Compute<T>>(layer, norm);
  if (factor == 1) return;
  const int64_t start = int64_t{block} * kScaleChunk;
  T* const chunk = static_cast<T*>(layer.weight) + start;
  const int count = int(min_int64(kScaleChunk, layer.size() - start));
  if (is_factor_in_range<Compute<T>>(factor)) return scale_chunk(chunk, count, Compute<T>(factor));
  scale_in_double(chunk + threadIdx.x, ceil_div(count - int(threadIdx.x), kThreads), kThreads,
                  factor);
}

}  // namespace

ProjectionLauncher::ProjectionLauncher(const Context& context, const std::vector<Layer>& layers,
                                       const Projection& projection)
    : context_(context) {
  if (layers.empty()) return;
  const int count = int(layers.size()), shared_limit = get_shared_limit(context);
  const bool is_nearest = projection.method == Method::nearest;
  dtype_ = layers[0].dtype;

  // The scratch memory, in doubles: the searches, which start as zeros, and then the partial sums.
  struct Row {
    Tiling tiling;
    int64_t search, queues, partials;
    uint32_t first_blocks[kStages];
  };
  std::vector<Row> plan(count);
  int64_t search_size = 0, partials_size = 0;
  tile_counts_.resize(count);
  for (int i = 0; i < count; ++i) {
    const Layer& layer = layers[i];
    Row& row = plan[i];
    for (int stage = 0; stage < kStages; ++stage)
      row.first_blocks[stage] = uint32_t(blocks_[stage]);
    const bool scales = projection.method == Method::rescale;
    blocks_[kFinish] += scales ? max_int64(ceil_div(layer.size(), kScaleChunk), 1) : 1;
    if (layer.size() == 0 || !(projection.measure || is_nearest)) continue;
    const Tiling& tiling = row.tiling = plan_tiles(layer, projection.method, shared_limit);
    const int64_t strips = layer.groups * tiling.strips, lines = layer.groups * count_lines(layer);
    blocks_[kTiles] += tile_counts_[i] = strips * tiling.chunks;
    shared_bytes_ = int(max_int64(shared_bytes_, tiling.shared.bytes));
    blocks_[kChunks] += sums_gains(layer);
    if (tiling.chunks == 1) continue;
    blocks_[kChunks] += ceil_div(lines * layer.patterns * count_chunk_lanes(tiling), kThreads);
    row.partials = partials_size;
    partials_size += lines * layer.patterns * tiling.chunks * (is_nearest ? 2 : 1);
    if (!is_nearest) continue;
    blocks_[kLongLines] += strips * min_int64(tiling.chunks, kMaxBlocksPerStrip);
    row.search = search_size;
    row.queues = row.search + 2 * lines * layer.count_units();
    search_size = row.queues + ceil_div(strips * sizeof(Queue), sizeof(double));
  }

  const int64_t table_bytes = count * (sizeof(LayerTask) + kStages * sizeof(uint32_t));
  auto* const scratch =
      static_cast<double*>(context.allocate(8 * (search_size + partials_size) + table_bytes));
  auto* const tasks = reinterpret_cast<LayerTask*>(scratch + search_size + partials_size);
  table_ = {projection, tasks, reinterpret_cast<uint32_t*>(tasks + count), count};
  if (search_size != 0) {
    check(cudaMemsetAsync(scratch, 0, 8 * search_size, static_cast<cudaStream_t>(context.stream)));
  }
  TableRows rows{table_, 0, {}, {}};
  for (; rows.first < count; rows.first += kLayersPerLaunch) {
    const int batch = int(min_int64(kLayersPerLaunch, count - rows.first));
    for (int i = 0; i < batch; ++i) {
      const Row& row = plan[rows.first + i];
      rows.tasks[i] = {layers[rows.first + i],
                       row.tiling,
                       scratch + search_size + row.partials,
                       scratch + row.search,
                       reinterpret_cast<unsigned*>(scratch + row.queues),
                       0};
      memcpy(rows.first_blocks[i], row.first_blocks, sizeof row.first_blocks);
    }
    cuda::launch(context, write_table, batch, 1, rows);
  }
}

void ProjectionLauncher::launch(bool is_fused) const {
  if (table_.count == 0) return;
  const Projection& projection = table_.projection;
  with_storage(dtype_, [&](auto type) {
    using T = decltype(type);
    const auto launch_tiles = [&](bool search) {
      cuda::launch(context_, process_tiles<T>, blocks_[kTiles], get_threads(),
                   TilePass{table_, search}, shared_bytes_);
    };
    if (projection.measure && !is_fused) launch_tiles(false);
    if (projection.measure)
      cuda::launch(context_, reduce_chunks, blocks_[kChunks], kThreads, table_);
    if (projection.method == Method::nearest && !is_fused) launch_tiles(true);
    cuda::launch(context_, search_long_lines<T>, blocks_[kLongLines], kThreads, table_,
                 shared_bytes_);
    cuda::launch(context_, finish_layers<T>, blocks_[kFinish], kThreads,
                 FinishPass{table_, is_fused});
  });
}

void project(const Context& context, const std::vector<Layer>& layers,
             const Projection& projection) {
  const DeviceGuard guard(context.device);
  for (const Dtype dtype : {Dtype::float32, Dtype::float64, Dtype::bfloat16, Dtype::float16}) {
    std::vector<Layer> dtype_layers;
    for (const Layer& layer : layers) {
      if (layer.dtype == dtype) dtype_layers.push_back(layer);
    }
    ProjectionLauncher(context, dtype_layers, projection).launch(false);
  }
}

}  // namespace lipkern::cuda
