// Stands in for CUDA's header, so that a host compiler takes csrc/cuda/*.cu as they are. Blocks run
// one after another, and a block's threads are fibers (fibers.cpp) or threads (threads.cpp).
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <set>

#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
#define __shared__ static
#define LK_DYNAMIC_SHARED(name) double* const name = emulator::dynamic_shared

struct dim3 {
  constexpr dim3(unsigned size = 1) : x(size) {}
  unsigned x;
};

inline dim3 gridDim, blockDim;
inline thread_local dim3 blockIdx, threadIdx;

namespace emulator {

constexpr unsigned kWarp = 32, kMaxThreads = 1024;

// Runs `kernel` as each thread of the grid. False if a barrier was not reached by all its threads.
bool run_grid(const std::function<void()>& kernel);
void sync_block();
void sync_warp();

// Shuffles take the two rows in turn, so each needs one barrier: a lane can be at most one ahead.
inline unsigned char shuffle_rows[kMaxThreads];
inline std::mutex one_launch;
inline int64_t launches = 0;
inline double* dynamic_shared = nullptr;
// As on an RTX GPU, whose limit is lower than an H100's.
constexpr int kDefaultSharedBytes = 48 << 10, kMaxSharedBytes = 99 << 10;
inline std::set<const void*> large_shared_kernels;

// There are two devices. A context is the address of its device's flag.
inline std::atomic<bool> has_context[2];
inline thread_local std::atomic<bool>* current_context = nullptr;

}  // namespace emulator

inline void __syncthreads() { emulator::sync_block(); }

inline int __syncthreads_or(int predicate) {
  static std::atomic<bool> any;
  if (threadIdx.x == 0) any.store(false, std::memory_order_relaxed);
  __syncthreads();
  if (predicate) any.store(true, std::memory_order_relaxed);
  __syncthreads();
  const bool result = any.load(std::memory_order_relaxed);
  __syncthreads();
  return result;
}

// Blocks run one after another, so nothing is ordered between them or waited for.
inline void __threadfence() {}
inline void __nanosleep(unsigned) { __builtin_trap(); }

inline unsigned atomicAdd(unsigned* address, unsigned value) {
  return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

inline void atomicMax(unsigned long long* address, unsigned long long value) {
  auto old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED,
                                                     __ATOMIC_RELAXED)) {
  }
}

template <class T>
T __shfl_xor_sync(unsigned /* the whole warp */, T value, int gap) {
  static T values[2][emulator::kMaxThreads];
  const unsigned thread = threadIdx.x;
  T* row = values[emulator::shuffle_rows[thread] ^= 1];
  row[thread] = value;
  emulator::sync_warp();
  return row[thread ^ gap];
}

enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorLaunchFailure };
using cudaStream_t = struct CUstream_st*;
struct cudaFuncAttributes {};
enum { cudaEnableDefault };
enum { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaFuncAttributeMaxDynamicSharedMemorySize };

inline const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorInvalidConfiguration ? "invalid configuration argument"
                                                 : "some threads did not reach a barrier";
}

// As since CUDA 12, this creates the device's context. The CPU's tensors have the index 0 or -1.
inline cudaError_t cudaSetDevice(int device) {
  emulator::current_context = &emulator::has_context[device > 0];
  *emulator::current_context = true;
  return cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* device) {
  *device = emulator::current_context == &emulator::has_context[1];
  return cudaSuccess;
}

inline cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, int, int,
                                                    void*) {
  const auto get = [](void** context) { return *context = emulator::current_context, 0; };
  const auto set = [](void* context) {
    return emulator::current_context = static_cast<std::atomic<bool>*>(context), 0;
  };
  *function = strcmp(name, "cuCtxGetCurrent") == 0 ? reinterpret_cast<void*>(+get)
                                                   : reinterpret_cast<void*>(+set);
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
  *value = emulator::kMaxSharedBytes;
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel kernel, int, int bytes) {
  const std::lock_guard lock(emulator::one_launch);
  emulator::large_shared_kernels.insert(reinterpret_cast<const void*>(kernel));
  return bytes <= emulator::kMaxSharedBytes ? cudaSuccess : cudaErrorInvalidConfiguration;
}

inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  memset(memory, value, bytes);
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernel(void (*kernel)(Arguments), dim3 grid, dim3 block, void** pointers,
                             size_t shared_bytes, cudaStream_t) {
  if (grid.x == 0 || block.x == 0 || block.x > emulator::kMaxThreads) {
    return cudaErrorInvalidConfiguration;
  }
  const auto& arguments = *static_cast<const Arguments*>(pointers[0]);
  const std::lock_guard lock(emulator::one_launch);
  const bool is_large = emulator::large_shared_kernels.count(reinterpret_cast<const void*>(kernel));
  if (int(shared_bytes) > (is_large ? emulator::kMaxSharedBytes : emulator::kDefaultSharedBytes)) {
    return cudaErrorInvalidConfiguration;
  }
  // Exactly its size, for AddressSanitizer, and full of NaN.
  const std::unique_ptr<char[]> shared(new char[shared_bytes]);
  emulator::dynamic_shared = static_cast<double*>(memset(shared.get(), 0xff, shared_bytes));
  ++emulator::launches;
  gridDim = grid;
  blockDim = block;
  memset(emulator::shuffle_rows, 0, sizeof emulator::shuffle_rows);
  return emulator::run_grid([&] { kernel(arguments); }) ? cudaSuccess : cudaErrorLaunchFailure;
}
