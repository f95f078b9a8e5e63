// Spectral normalisation on CUDA: three launches for each power iteration, two without one, and two
// for the backward pass. Every sum has a fixed order.
#include "launch.h"

namespace lipkern::cuda {
namespace {

constexpr int kWarps = kThreads / kWarp;
constexpr int kElementsPerThread = 16, kElementsPerBlock = kThreads * kElementsPerThread;
constexpr int kMaxWarpWidth = 1024;  // A longer row takes a block instead of a warp.

LK_INLINE int count_block_rows(const Normalization& layer) {
  return layer.width() <= kMaxWarpWidth ? kWarps : 1;
}

// These three return the number of blocks of a kernel in which each block writes a partial sum.
LK_INLINE int count_row_blocks(const Normalization& layer) {
  return int(min_int64(ceil_div(layer.rows, count_block_rows(layer)), kMaxPartialSums));
}
LK_INLINE int count_column_blocks(const Normalization& layer) {
  return int(min_int64(ceil_div(layer.width(), kWarp), kMaxPartialSums));
}
LK_INLINE int count_dot_blocks(const Normalization& layer) {
  return int(min_int64(ceil_div(layer.size(), kElementsPerBlock), kMaxPartialSums));
}

// Returns the index of a column's first element. Its other elements are `inner` apart.
__device__ __forceinline__ uint32_t locate_element(const Normalization& layer, uint32_t column) {
  if (layer.outer == 1) return column;
  return column + column / layer.inner * layer.inner * (layer.rows - 1);
}

template <class T>
__device__ __forceinline__ Compute<T> load_element(const void* array, uint32_t index) {
  return load_value(static_cast<const T*>(array)[index]);
}

// Every thread gets the sum over the block's warps of the values in its own lane.
template <class S>
__device__ __forceinline__ S add_warps(S value) {
  __shared__ S values[kThreads];
  __syncthreads();
  values[threadIdx.x] = value;
  __syncthreads();
  S total = 0;
  LK_UNROLL
  for (int i = 0; i < kWarps; ++i) total += values[i * kWarp + threadIdx.x % kWarp];
  return total;
}

// Every thread of the warp gets the sum of the partial sums, or of their squares.
template <class Sum, class S>
__device__ __forceinline__ Sum add_partials(const S* partials, int count, bool squares) {
  Sum sum = 0;
  for (int i = threadIdx.x % kWarp; i < count; i += kWarp) {
    sum += squares ? Sum{partials[i]} * partials[i] : partials[i];
  }
  return add_across(sum, kWarp);
}

// Writes y = W v to saved.u. A block's partial sum is the norm of its part of y, whose square could
// overflow, or without iterations its part of u^T y.
template <class T>
__global__ void __launch_bounds__(kThreads) multiply_rows(const Normalization layer) {
  using S = Compute<T>;
  const Saved<S> saved(layer);
  const int block_rows = count_block_rows(layer), lanes = kThreads / block_rows;
  double total = 0;
  for (int first = blockIdx.x * block_rows; first < layer.rows; first += gridDim.x * block_rows) {
    const int row = first + threadIdx.x / lanes, width = row < layer.rows ? layer.width() : 0;
    S y = 0;
#pragma unroll 8
    for (int column = threadIdx.x % lanes; column < width; column += lanes) {
      y += load_element<T>(layer.weight, locate_element(layer, column) + row * layer.inner) *
           load_element<T>(layer.v, layer.locate_column(column));
    }
    y = add_across(block_rows == 1 ? add_warps(y) : y, kWarp);
    if (row < layer.rows && threadIdx.x % lanes == 0) {
      saved.u[row] = y;
      total += double{y} * (layer.iterations ? y : load_element<T>(layer.u, row));
    }
  }
  total = add_warps(total);
  if (threadIdx.x == 0) saved.row_partials[blockIdx.x] = S(layer.iterations ? sqrt(total) : total);
}

// Writes z = W^T y to saved.v. A block's partial sum is the norm of its part of z.
template <class T>
__global__ void __launch_bounds__(kThreads) multiply_columns(const Normalization layer) {
  using S = Compute<T>;
  const Saved<S> saved(layer);
  double total = 0;
  for (int first = blockIdx.x * kWarp; first < layer.width(); first += gridDim.x * kWarp) {
    const int column = first + threadIdx.x % kWarp, rows = column < layer.width() ? layer.rows : 0;
    const uint32_t start = locate_element(layer, column);
    S z = 0;
#pragma unroll 16
    for (int row = threadIdx.x / kWarp; row < rows; row += kWarps) {
      z += load_element<T>(layer.weight, start + row * layer.inner) * saved.u[row];
    }
    z = add_warps(z);
    if (column < layer.width() && threadIdx.x < kWarp) {
      saved.v[layer.locate_column(column)] = z;
      total += double{z} * z;
    }
  }
  if (threadIdx.x < kWarp) total = add_across(total, kWarp);
  if (threadIdx.x == 0) saved.column_partials[blockIdx.x] = S(sqrt(total));
}

// Writes f(index, input[index]) for this block's chunk. All loads precede the stores.
template <class T, class F>
__device__ __forceinline__ void map_chunk(const Normalization& layer, const void* input, F f) {
  const uint32_t first = blockIdx.x * kElementsPerBlock + threadIdx.x, size = layer.size();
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

// Normalises y and z into u and v, or without iterations saves the u and v of the buffers. Then it
// writes W / sigma, unless the result is null.
template <class T>
__global__ void __launch_bounds__(kThreads) divide_weight(const Normalization layer) {
  using S = Compute<T>;
  const Saved<S> saved(layer);
  const bool iterates = layer.iterations > 0;
  __shared__ S u_factor, v_factor, sigma;
  if (threadIdx.x < kWarp) {  // One warp does this, since most GPUs are slow in float64.
    const auto row_sum =
        add_partials<double>(saved.row_partials, count_row_blocks(layer), iterates);
    const int column_blocks = iterates ? count_column_blocks(layer) : 0;
    const PowerStep step(row_sum, add_partials<double>(saved.column_partials, column_blocks, true),
                         layer.eps);
    if (threadIdx.x == 0) {
      u_factor = S(step.u_factor), v_factor = S(step.v_factor);
      sigma = S(iterates ? step.sigma : row_sum);
      if (blockIdx.x == 0) *saved.sigma = sigma;
    }
  }
  __syncthreads();
  const auto finish_vector = [&](S* vector, void* buffer, int size, S factor) {
    for (int i = blockIdx.x * kThreads + threadIdx.x; i < size; i += gridDim.x * kThreads) {
      const S value = vector[i] = iterates ? vector[i] * factor : load_element<T>(buffer, i);
      if (iterates) static_cast<T*>(buffer)[i] = to_storage<T>(value, kNearestDither);
    }
  };
  finish_vector(saved.u, layer.u, layer.rows, u_factor);
  finish_vector(saved.v, layer.v, layer.width(), v_factor);
  const S factor = 1 / sigma;
  if (layer.result) map_chunk<T>(layer, layer.weight, [=](uint32_t, S w) { return w * factor; });
}

// A block's partial sum is its part of <G, W>.
template <class T>
__global__ void __launch_bounds__(kThreads) add_products(const Normalization layer) {
  using S = Compute<T>;
  const uint32_t size = layer.size();
  S sum = 0;
#pragma unroll 8
  for (uint32_t i = blockIdx.x * kThreads + threadIdx.x; i < size; i += gridDim.x * kThreads) {
    sum += load_element<T>(layer.grad, i) * load_element<T>(layer.weight, i);
  }
  sum = add_across(add_warps(sum), kWarp);
  if (threadIdx.x == 0) Saved<S>(layer).row_partials[blockIdx.x] = sum;
}

// Writes G / sigma - <G, W> / sigma^2 * u v^T.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) write_gradient(const Normalization layer) {
  using S = Compute<T>;
  const Saved<S> saved(layer);
  const S dot = add_partials<S>(saved.row_partials, count_dot_blocks(layer), false);
  const S factor = 1 / *saved.sigma, slope = dot * factor * factor;
  map_chunk<T>(layer, layer.grad, [&](uint32_t i, S grad) {
    const uint32_t run = i / layer.inner, outer = layer.outer == 1 ? 0 : run / layer.rows;
    const S v = saved.v[layer.locate_column(i - (run - outer) * layer.inner)];
    return grad * factor - v * (slope * saved.u[run - outer * layer.rows]);
  });
}

template <class T>
void launch_pass(const Context& context, const Normalization& layer) {
  const int64_t chunk_count = ceil_div(layer.size(), kElementsPerBlock);
  if (layer.grad) {
    launch(context, add_products<T>, count_dot_blocks(layer), kThreads, layer);
    return launch(context, write_gradient<T>, chunk_count, kThreads, layer);
  }
  const auto launch_iteration = [&](const Normalization& arguments, int64_t division_blocks) {
    launch(context, multiply_rows<T>, count_row_blocks(layer), kThreads, arguments);
    if (layer.iterations) {
      launch(context, multiply_columns<T>, count_column_blocks(layer), kThreads, arguments);
    }
    launch(context, divide_weight<T>, division_blocks, kThreads, arguments);
  };
  Normalization without_result = layer;
  without_result.result = nullptr;
  const int64_t vector_blocks = ceil_div(layer.rows + layer.width(), kElementsPerBlock);
  for (int i = 1; i < layer.iterations; ++i) launch_iteration(without_result, vector_blocks);
  launch_iteration(layer, chunk_count);
}

}  // namespace

void normalize_weight(const Context& context, const Normalization& layer) {
  const DeviceGuard guard(context.device);
  with_storage(layer.dtype, [&](auto type) { launch_pass<decltype(type)>(context, layer); });
}

}  // namespace lipkern::cuda
