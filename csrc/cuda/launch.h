// All that the kernels ask of the CUDA runtime, and what they share.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "../common/kernels.h"

#ifndef LK_DYNAMIC_SHARED
#define LK_DYNAMIC_SHARED(name) extern __shared__ double name[]
#endif

namespace lipkern::cuda {

constexpr int kThreads = 256;
constexpr int kMaxThreads = 512;
constexpr int kStaticSharedBytes = 1 << 10, kDefaultSharedBytes = (48 << 10) - kStaticSharedBytes;
constexpr int kWarp = 32;
constexpr int kMaxArgumentBytes = 32764;

// Two blocks of kMaxThreads allow 64 registers a thread, which is too few for doubles.
template <class T>
constexpr int kMinBlocks = sizeof(T) == 8 ? 1 : 2;

struct Error : std::runtime_error {
  const char* reason;  // A constant of the runtime.

  explicit Error(const char* reason)
      : std::runtime_error(std::string("CUDA error: ") + reason), reason(reason) {}
};

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw Error(cudaGetErrorString(status));
}

template <class Function>
Function* find_driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr));
  return reinterpret_cast<Function*>(function);
}

// Makes a device current, and then restores the thread's context, which may be none. Restoring with
// cudaSetDevice would create a context on GPU 0, which a new thread reports as its device.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) {
    get_driver().get_context(&previous_);
    int current = -1;
    if (previous_) check(cudaGetDevice(&current));
    is_switched_ = current != device;
    if (is_switched_) check(cudaSetDevice(device));
  }
  ~DeviceGuard() {
    if (is_switched_) get_driver().set_context(previous_);
  }
  DeviceGuard(const DeviceGuard&) = delete;

 private:
  struct Driver {
    int (*get_context)(void**) = find_driver_function<int(void**)>("cuCtxGetCurrent");
    int (*set_context)(void*) = find_driver_function<int(void*)>("cuCtxSetCurrent");
  };

  static const Driver& get_driver() {
    static const Driver driver;
    return driver;
  }

  void* previous_ = nullptr;
  bool is_switched_;
};

// Returns the dynamic shared bytes that a block may use, so that two blocks fit an H100's SM.
inline int get_shared_limit(const Context& context) {
  int bytes = 0;
  check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.device));
  return int(min_int64(bytes, 112 << 10)) - kStaticSharedBytes;
}

// Every kernel takes one struct. The driver copies it at the launch, so no table on the device
// outlives a call and there is nothing to wait for.
template <class Arguments>
void launch(const Context& context, void (*kernel)(Arguments), int64_t blocks, int threads,
            const Arguments& arguments, int shared_bytes = 0) {
  static_assert(sizeof(Arguments) <= kMaxArgumentBytes);
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("too many elements for one launch");
  if (shared_bytes > kDefaultSharedBytes) {
    // The value is always the same, since another thread may be launching this kernel too.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               get_shared_limit(context)));
  }
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  check(cudaLaunchKernel(kernel, dim3(unsigned(blocks)), dim3(unsigned(threads)), pointers,
                         shared_bytes, static_cast<cudaStream_t>(context.stream)));
}

// Returns the last i in [0, count) whose first block is not after `block`.
template <class FirstBlock>
__device__ __forceinline__ int find_owner(uint32_t block, int count, FirstBlock first_block) {
  int low = 0;
  for (int high = count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (first_block(middle) <= block ? low : high) = middle;
  }
  return low;
}

// Every one of `lanes` neighbouring threads gets their sum. The whole warp must call this.
template <class V>
__device__ __forceinline__ V add_across(V value, int lanes) {
  for (int gap = lanes / 2; gap > 0; gap /= 2) value += __shfl_xor_sync(~0u, value, gap);
  return value;
}

// Elements that move in one instruction, or in two for four doubles.
template <class T, int count>
struct alignas(sizeof(T) * count < 16 ? sizeof(T) * count : 16) Pack {
  T at[count];
};

template <class T, int count>
__device__ __forceinline__ void store_pack(T* to, const Pack<T, count>& pack) {
#ifdef __CUDA_ARCH__
  // This uses an intrinsic, since the compiler would merge a plain store with the scalar stores
  // beside it.
  using Word = std::conditional_t<sizeof pack == 8, uint2, uint4>;
  const auto words = bit_cast<Pack<Word, sizeof pack / sizeof(Word)>>(pack);
  LK_UNROLL
  for (size_t i = 0; i < sizeof pack / sizeof(Word); ++i) {
    __stwb(reinterpret_cast<Word*>(to) + i, words.at[i]);
  }
#else
  *reinterpret_cast<Pack<T, count>*>(to) = pack;
#endif
}

// A pointer that was read from memory would otherwise be used with slower generic instructions.
template <class T>
__device__ __forceinline__ T* assume_global(T* pointer) {
#ifdef __CUDA_ARCH__
  __builtin_assume(__isGlobal(pointer));
#endif
  return pointer;
}

template <class P>
LK_INLINE bool is_aligned(const void* pointer) {
  return reinterpret_cast<uintptr_t>(pointer) % alignof(P) == 0;
}

void langevin_step(const Context&, const Step&);
void project(const Context&, const std::vector<Layer>&, const Projection&);
void reflect(const Context&, const std::vector<ReflectedLayer>&, const double* caps);
void normalize_weight(const Context&, const Normalization&);
void permute_groups(const Context&, const GroupPermutation&);

}  // namespace lipkern::cuda
