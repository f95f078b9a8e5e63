// Spectral normalisation on CUDA. Each stage is one launch for many layers, and every sum has a
// fixed order.
#include "launch.h"

namespace lipkern::cuda {
namespace {

constexpr int kWeightsPerLaunch = 64;
constexpr int kWarps = kThreads / kWarp;
constexpr int kElementsPerThread = 16, kElementsPerBlock = kThreads * kElementsPerThread;
constexpr int kMaxWarpWidth = 2048;  // A longer row takes a block instead of a warp.
// One block adds a layer's partial sums, so these limit their number.
constexpr int kMaxRowChunks = 16, kMaxDotBlocks = 256;

struct Batch {
  NormalizedLayer layers[kWeightsPerLaunch];
  void* partials[kWeightsPerLaunch];
  uint32_t first_blocks[kWeightsPerLaunch];
  int count;

  // Returns the layer that this block works on, and the block's index within that layer.
  __device__ __forceinline__ int find_layer(uint32_t& block) const {
    const int owner = find_owner(blockIdx.x, count, [this](int i) { return first_blocks[i]; });
    block = blockIdx.x - first_blocks[owner];
    return owner;
  }
};

LK_INLINE int count_block_rows(const NormalizedLayer& layer) {
  return layer.width() <= kMaxWarpWidth ? kWarps : 1;
}
LK_INLINE int count_row_chunks(const NormalizedLayer& layer) {
  return int(min_int64(ceil_div(layer.rows, 32), kMaxRowChunks));
}
LK_INLINE int count_dot_blocks(const NormalizedLayer& layer) {
  return int(min_int64(ceil_div(layer.size(), kElementsPerBlock), kMaxDotBlocks));
}

// The index of a column's first element. Its others are `inner` apart.
__device__ __forceinline__ uint32_t locate_element(const NormalizedLayer& layer, uint32_t column) {
  if (layer.outer == 1) return column;
  return column + column / layer.inner * layer.inner * (layer.rows - 1);
}

template <class T>
__device__ __forceinline__ Compute<T> load_element(const void* array, uint32_t index) {
  return load_value(assume_global(static_cast<const T*>(array))[index]);
}

// Every thread gets the block's sum.
template <class S>
__device__ __forceinline__ S add_block(S value) {
  __shared__ S sums[kWarps];
  value = add_across(value, kWarp);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = value;
  __syncthreads();
  S total = 0;
  LK_UNROLL
  for (int i = 0; i < kWarps; ++i) total += sums[i];
  return total;
}

template <class T>
__global__ void __launch_bounds__(kThreads) gather_columns(const __grid_constant__ Batch batch) {
  uint32_t block;
  const NormalizedLayer& layer = batch.layers[batch.find_layer(block)];
  const int column = block * kThreads + threadIdx.x;
  if (column >= layer.width()) return;
  const Saved<Compute<T>> saved(layer);
  const int index = layer.locate_column(column);
  saved.columns[column] = saved.v[index] = load_element<T>(layer.v, index);
}

// y = W v, in place of u.
template <class T>
__global__ void __launch_bounds__(kThreads) multiply_rows(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  uint32_t block;
  const NormalizedLayer& layer = batch.layers[batch.find_layer(block)];
  const Saved<S> saved(layer);
  const int rows = count_block_rows(layer), lanes = kThreads / rows;
  const int row = block * rows + threadIdx.x / lanes, width = row < layer.rows ? layer.width() : 0;
  S sum = 0;
#pragma unroll 8
  for (int column = threadIdx.x % lanes; column < width; column += lanes) {
    const uint32_t index = locate_element(layer, column) + row * layer.inner;
    sum += load_element<T>(layer.weight, index) * saved.columns[column];
  }
  sum = rows == 1 ? add_block(sum) : add_across(sum, kWarp);
  if (row < layer.rows && threadIdx.x % lanes == 0) saved.u[row] = sum;
}

// Each chunk of rows' share of z = W^T y.
template <class T>
__global__ void __launch_bounds__(kThreads) multiply_columns(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  uint32_t block;
  const int owner = batch.find_layer(block);
  const NormalizedLayer& layer = batch.layers[owner];
  const int chunks = count_row_chunks(layer), chunk = block % chunks;
  const int column = block / chunks * kThreads + threadIdx.x;
  if (column >= layer.width()) return;
  const S* const y = Saved<S>(layer).u;
  const uint32_t first = locate_element(layer, column);
  const int length = int(ceil_div(layer.rows, chunks));
  const int end = int(min_int64((chunk + 1) * length, layer.rows));
  S sum = 0;
#pragma unroll 8
  for (int row = chunk * length; row < end; ++row) {
    sum += load_element<T>(layer.weight, first + row * layer.inner) * y[row];
  }
  static_cast<S*>(batch.partials[owner])[chunk * layer.width() + column] = sum;
}

// One block for each layer: the new u, v and sigma.
template <class T>
__global__ void __launch_bounds__(kThreads) finish_iteration(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  const NormalizedLayer& layer = batch.layers[blockIdx.x];
  const Saved<S> saved(layer);
  const S* const partials = static_cast<const S*>(batch.partials[blockIdx.x]);
  const int width = layer.width(), chunks = count_row_chunks(layer);
  double y_square = 0, z_square = 0;
  for (int i = threadIdx.x; i < layer.rows; i += kThreads) {
    y_square += double{saved.u[i]} * saved.u[i];
  }
  for (int j = threadIdx.x; j < width; j += kThreads) {
    S z = 0;
#pragma unroll 8
    for (int chunk = 0; chunk < chunks; ++chunk) z += partials[chunk * width + j];
    saved.columns[j] = z;
    z_square += double{z} * z;
  }
  y_square = add_block(y_square);
  const PowerStep step(y_square, add_block(z_square), layer.eps);
  for (int i = threadIdx.x; i < layer.rows; i += kThreads) {
    saved.u[i] = S(saved.u[i] * step.u_factor);
  }
  for (int j = threadIdx.x; j < width; j += kThreads) {
    saved.v[layer.locate_column(j)] = saved.columns[j] = S(saved.columns[j] * step.v_factor);
  }
  if (threadIdx.x == 0) *saved.sigma = S(step.sigma);
}

// In place of finish_iteration, when u and v stay as they are.
template <class T>
__global__ void __launch_bounds__(kThreads) compute_sigma(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  const NormalizedLayer& layer = batch.layers[blockIdx.x];
  const Saved<S> saved(layer);
  double sum = 0;
  for (int i = threadIdx.x; i < layer.rows; i += kThreads) {
    const S y = saved.u[i];
    sum += double{y} * (saved.u[i] = load_element<T>(layer.u, i));
  }
  sum = add_block(sum);
  if (threadIdx.x == 0) *saved.sigma = S(sum);
}

// Writes f(index, input[index]) for this block's chunk. All loads precede the stores.
template <class T, class F>
__device__ __forceinline__ void map_chunk(const NormalizedLayer& layer, const void* input,
                                          uint32_t block, F f) {
  const uint32_t first = block * kElementsPerBlock + threadIdx.x, size = layer.size();
  Compute<T> values[kElementsPerThread];
  LK_UNROLL
  for (int k = 0; k < kElementsPerThread; ++k) {
    const uint32_t i = first + k * kThreads;
    if (i < size) values[k] = f(i, load_element<T>(input, i));
  }
  LK_UNROLL
  for (int k = 0; k < kElementsPerThread; ++k) {
    const uint32_t i = first + k * kThreads;
    if (i < size) static_cast<T*>(layer.result)[i] = to_storage<T>(values[k], kNearestDither);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) divide_weights(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  uint32_t block;
  const NormalizedLayer& layer = batch.layers[batch.find_layer(block)];
  const S factor = 1 / *Saved<S>(layer).sigma;
  map_chunk<T>(layer, layer.weight, block, [=](uint32_t, S weight) { return weight * factor; });
}

// Each block's share of <G, W>.
template <class T>
__global__ void __launch_bounds__(kThreads) add_products(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  uint32_t block;
  const int owner = batch.find_layer(block);
  const NormalizedLayer& layer = batch.layers[owner];
  const uint32_t size = layer.size(), stride = count_dot_blocks(layer) * kThreads;
  S sum = 0;
#pragma unroll 8
  for (uint32_t i = block * kThreads + threadIdx.x; i < size; i += stride) {
    sum += load_element<T>(layer.grad, i) * load_element<T>(layer.weight, i);
  }
  sum = add_block(sum);
  if (threadIdx.x == 0) static_cast<S*>(batch.partials[owner])[block] = sum;
}

// G / sigma - <G, W> / sigma^2 * u v^T
template <class T>
__global__ void __launch_bounds__(kThreads, 2)
    write_gradients(const __grid_constant__ Batch batch) {
  using S = Compute<T>;
  static_assert(kMaxDotBlocks <= kThreads);
  uint32_t block;
  const int owner = batch.find_layer(block);
  const NormalizedLayer& layer = batch.layers[owner];
  const Saved<S> saved(layer);
  const S* const partials = static_cast<const S*>(batch.partials[owner]);
  const S dot = add_block(int(threadIdx.x) < count_dot_blocks(layer) ? partials[threadIdx.x] : 0);
  const S factor = 1 / *saved.sigma, slope = dot * factor * factor;
  map_chunk<T>(layer, layer.grad, block, [&](uint32_t i, S grad) {
    const uint32_t run = i / layer.inner, outer = layer.outer == 1 ? 0 : run / layer.rows;
    const S share = slope * saved.u[run - outer * layer.rows];
    return grad * factor - saved.columns[i - (run - outer) * layer.inner] * share;
  });
}

// For layers with equal `iterations`.
template <class T>
void launch_batch(const Context& context, Batch& batch) {
  const auto launch_stage = [&](void (*kernel)(Batch), auto count_blocks) {
    int64_t blocks = 0;
    for (int i = 0; i < batch.count; ++i) {
      batch.first_blocks[i] = uint32_t(blocks);
      blocks += count_blocks(batch.layers[i]);
    }
    launch(context, kernel, blocks, kThreads, batch);
  };
  const auto count_chunks = [](const auto& layer) {
    return ceil_div(layer.size(), kElementsPerBlock);
  };
  const auto count_strips = [](const auto& layer) { return ceil_div(layer.width(), kThreads); };
  const auto count_rows = [](const auto& x) { return ceil_div(x.rows, count_block_rows(x)); };

  const NormalizedLayer& first = batch.layers[0];
  int64_t offsets[kWeightsPerLaunch + 1] = {};
  for (int i = 0; i < batch.count; ++i) {
    const NormalizedLayer& layer = batch.layers[i];
    offsets[i + 1] = offsets[i] + (layer.grad ? count_dot_blocks(layer)
                                              : int64_t{count_row_chunks(layer)} * layer.width());
  }
  auto* const scratch =
      static_cast<Compute<T>*>(context.allocate(offsets[batch.count] * sizeof(Compute<T>)));
  for (int i = 0; i < batch.count; ++i) batch.partials[i] = scratch + offsets[i];

  if (first.grad) {
    launch_stage(add_products<T>, [](const auto& layer) { return count_dot_blocks(layer); });
    return launch_stage(write_gradients<T>, count_chunks);
  }
  launch_stage(gather_columns<T>, count_strips);
  for (int i = 0; i < first.iterations; ++i) {
    launch_stage(multiply_rows<T>, count_rows);
    launch_stage(multiply_columns<T>,
                 [&](const auto& layer) { return count_strips(layer) * count_row_chunks(layer); });
    launch(context, finish_iteration<T>, batch.count, kThreads, batch);
  }
  if (first.iterations == 0) {
    launch_stage(multiply_rows<T>, count_rows);
    launch(context, compute_sigma<T>, batch.count, kThreads, batch);
  }
  launch_stage(divide_weights<T>, count_chunks);
}

}  // namespace

void normalize_weights(const Context& context, Dtype dtype,
                       const std::vector<NormalizedLayer>& layers) {
  const DeviceGuard guard(context.device);
  for (auto layer = layers.begin(); layer != layers.end();) {
    Batch batch{};
    do {
      batch.layers[batch.count++] = *layer++;
    } while (layer != layers.end() && batch.count < kWeightsPerLaunch &&
             layer->iterations == batch.layers[0].iterations);
    with_storage(dtype, [&](auto type) { launch_batch<decltype(type)>(context, batch); });
  }
}

}  // namespace lipkern::cuda
