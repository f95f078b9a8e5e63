// What the tests reach through ctypes.
#include "common/kernels.h"
#include "cuda_runtime.h"

#pragma GCC visibility push(default)
extern "C" {

const lipkern::Kernels* emulated_kernels() { return &lipkern::cuda::kernels; }
int64_t emulated_launches() { return emulator::launches; }
}
#pragma GCC visibility pop
