#include "launch.h"

namespace lipkern::cuda {
namespace {

__global__ void probe(int) {}

}  // namespace

const Kernels kernels = {langevin_step,    project,        reflect, nullptr,
                         normalize_weight, permute_groups, nullptr};

const char* get_device_error(int device) {
  try {
    const DeviceGuard guard(device);
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    return nullptr;
  } catch (const Error& error) {
    return error.reason;
  }
}

}  // namespace lipkern::cuda
