// What a back end offers. Kernels know nothing of Python or torch, and get checked input only.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "group_sort.h"
#include "orthogonal.h"
#include "reflection.h"
#include "spectral_norm.h"
#include "step.h"
#include "sums.h"

namespace lipkern {

struct Context {
  int device;
  void* stream;
  int threads;
  // Scratch memory on the device, good for all work that this call puts on the stream.
  std::function<void*(int64_t bytes)> allocate;
};

// One spatial axis of a convolution.
struct Axis {
  int64_t taps, stride, dilation, outputs;

  // Returns the number of padded input pixels from the first that is read to the last.
  int64_t span() const { return (outputs - 1) * stride + (taps - 1) * dilation + 1; }
};

// y[row, output] = sum of weight[row, channel, tap] * x[channel, gather[tap, output]], per group.
struct Operator {
  int64_t groups, rows, channels, taps, inputs, outputs;
  std::array<Axis, 3> axes;  // Those that a layer lacks come first, as all ones.
  const int32_t* gather;     // -1 reads a zero. Null for a plain matrix.
  int64_t block_rows;        // 0 unless each group applies its weight as a matrix.
  bool can_defer;            // Whether the caller can clip it if its block does not suffice.
  void* weight;
  void* vector;  // [groups][channels][inputs]
  void* block;   // [groups][block_rows][channels][taps]
  bool channels_last;
};

// More iterations between restarts converge faster on a clustered spectrum, but take memory.
constexpr int kMaxIterations = 31;

// The maximum number of singular values of a matrix that are clipped at once.
constexpr int kMaxBlockRows = 32;

enum class Action : char { proceed, test, test_or_clip };

// The fields of these two are described in lipkern/_backends/lanczos_config.py.
struct LanczosLimits {
  double floor, resolution, growth, max_remainder, overshoot_share, max_step, block_jitter,
      matrix_remainder_share, refresh_jitter, ridge, max_shrinkage, sign_resolution, sign_error,
      guaranteed_growth, max_integer_error, max_confirmed_excess, max_overestimate;
  int squarings, retry_iterations, refresh_iterations, max_block_clips;
};

struct LanczosConfig {
  int64_t step_count;
  double jitter;
  std::string schedule;  // One Action for each iteration.
  int max_iterations;
  std::vector<double> caps;  // The list is empty if there are no caps.
  double tolerance, max_overshoot, remainder_share, min_deferred_excess;
  bool skip;
  LanczosLimits limits;
  void* norms;
  void* groups;
  char* is_deferred;  // For each layer: set if it has a group that the caller must clip.
};

struct Kernels {
  void (*langevin_step)(const Context&, const Step&);
  void (*project)(const Context&, const std::vector<Layer>&, const Projection&);
  // `caps` is as in Projection.
  void (*reflect)(const Context&, const std::vector<ReflectedLayer>&, const double* caps);
  // CPU only; the GPU's is in Triton.
  void (*lanczos)(const Context&, Dtype, const std::vector<Operator>&, const LanczosConfig&);
  // The backward pass if `grad` is set, otherwise the forward pass.
  void (*normalize_weight)(const Context&, const Normalization&);
  void (*permute_groups)(const Context&, const GroupPermutation&);
  // CPU only; a GPU uses torch's products. The dtype is float32 or float64.
  void (*orthogonalize)(const Context&, Dtype, std::vector<OrthogonalLayer>&, OrthogonalTask,
                        const OrthogonalLimits&);
};

// The CPU's sources are compiled once for each of these namespaces.
namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace cuda {
extern const Kernels kernels;
// Null if the kernels can run on the device, otherwise the CUDA runtime's reason.
const char* get_device_error(int device);
}  // namespace cuda

}  // namespace lipkern
