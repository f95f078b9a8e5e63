#include "launch.h"

namespace lipkern::cuda {
namespace {

__global__ void probe(int) {}

}  // namespace

const Kernels kernels = {langevin_step, project, nullptr, normalize_weights, permute_groups};

const char* get_device_error(int device) {
  int previous = device;
  cudaFuncAttributes attributes;
  cudaError_t status = cudaGetDevice(&previous);
  if (status == cudaSuccess) status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, probe);
  if (previous != device) cudaSetDevice(previous);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

}  // namespace lipkern::cuda
