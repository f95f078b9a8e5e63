// What the tests reach through ctypes.
#include "cuda/launch.h"

#pragma GCC visibility push(default)
extern "C" {

const lipkern::Kernels* emulated_kernels() { return &lipkern::cuda::kernels; }
int64_t emulated_launches() { return emulator::launches; }

// Enters and leaves a DeviceGuard on this thread, after selecting `initial_device` unless it is -1.
// Writes the device within the guard and after it, or -1 for none, and whether GPU 0 has a context.
void run_device_guard(int initial_device, int device, int* result) {
  const auto get_device = [] {
    return emulator::current_context ? int(emulator::current_context - emulator::has_context) : -1;
  };
  emulator::current_context = nullptr;
  emulator::has_context[0] = false;
  if (initial_device >= 0) cudaSetDevice(initial_device);
  {
    const lipkern::cuda::DeviceGuard guard(device);
    result[0] = get_device();
  }
  result[1] = get_device();
  result[2] = emulator::has_context[0];
}
}
#pragma GCC visibility pop
