// The optimiser step on CUDA. One small launch increments the step counts and turns each tensor's
// options into coefficients; one large launch then makes a single pass over all the tensors, in
// which a capped weight goes through shared memory to be summed or projected.
#include "project.h"

namespace lipkern::cuda {
namespace {

// Elements per block: few enough that a small model still fills the GPU, enough to hide the search
// for the block's tensor.
constexpr int kChunk = 4096;
constexpr int kJobsPerLaunch = 192;
constexpr int kGroupsPerLaunch = 64;

// A kernel serves every rule, since their arithmetic is a small part of its code. All threads of a
// launch take the same branch.
template <class F>
__device__ __forceinline__ void with_rule_at(int index, F f) {
  find_rule([&](auto rule, int i) { return i == index && (f(rule), true); });
}

template <class T>
struct Task {
  StepJob job;
  AnyCoefficients<Compute<T>> coefficients;
  bool aligned;
};

template <class T>
struct Pass {
  int rule_index;
  Task<T>* tasks;
  uint32_t* first_blocks;
  int count;
  Scalar found_inf;
  LayerTask* layers;
  bool is_nearest;
};

template <class T>
struct Preparation {
  Pass<T> pass;
  Scalar grad_scale;
  int first;  // The index of jobs[0] in the pass.
  StepGroup groups[kGroupsPerLaunch];
  StepJob jobs[kJobsPerLaunch];
  uint32_t first_blocks[kJobsPerLaunch];
};

template <class T>
__device__ bool is_vectorizable(const StepJob& job) {
  bool aligned = job.offset % 4 == 0 && is_aligned<Pack<T, 4>>(job.param);
  for (const void* state : job.state) aligned = aligned && is_aligned<Pack<Compute<T>, 4>>(state);
  return aligned && with_storage(job.grad_dtype, [&](auto type) {
           return is_aligned<Pack<decltype(type), 4>>(job.grad);
         });
}

// One parameter per block: the lanes of a warp would read their arguments serially.
template <class T>
__global__ void prepare_step(const __grid_constant__ Preparation<T> p) {
  if (p.pass.found_inf.get() != 0) return;
  unsigned i = blockIdx.x;
  const StepJob& job = p.jobs[i];
  if (!job.step) return;
  auto& coefficients = p.pass.tasks[p.first + i].coefficients;
  const double grad_scale = p.grad_scale.get();
  with_rule_at(p.pass.rule_index, [&](auto rule) {
    coefficients.set(begin_step<decltype(rule), T>(p.groups[job.group], job, grad_scale));
  });
  do {
    Task<T>& task = p.pass.tasks[p.first + i];
    task.job = p.jobs[i];
    if (i != blockIdx.x) task.coefficients = coefficients;
    task.aligned = is_vectorizable<T>(p.jobs[i]);
    p.pass.first_blocks[p.first + i] = p.first_blocks[i];
  } while (++i < gridDim.x && !p.jobs[i].step);
}

// Updates the state in global memory, and returns the new parameters.
template <class T>
__device__ __forceinline__ Pack<T, 4> update_quad(int rule_index, const Task<T>& task,
                                                  const Quad& quad) {
  using S = Compute<T>;
  const StepJob& job = task.job;
  const Traversal& c = task.coefficients.get_traversal();
  const int64_t element = job.offset + quad.first;

  // The loads are in flight while the noise is generated.
  auto param = quad.load<T>(job.param);
  Pack<T, 4> stored_grad = {};
  if (job.grad_dtype == kDtype<T>) stored_grad = quad.load<T>(job.grad);
  Pack<S, 4> states[kSlots] = {};
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) {
    if (c.reads[k]) states[k] = quad.load<S>(job.state[k]);
  }
  float xi[4] = {};
  if (c.has_noise) {
    const uint64_t counter = get_counter(element);
    const bool is_second_half = element & kNoiseGroup / 2;
    uint32_t word[4];
    c.stream.draw(uint32_t(counter), uint32_t(counter >> 32), word);
    compute_normal_pair(is_second_half ? word[2] : word[0], xi[0], xi[1]);
    compute_normal_pair(is_second_half ? word[3] : word[1], xi[2], xi[3]);
  }
  S grad[4];
  const auto convert_gradient = [&](const auto& pack) {
    LK_UNROLL
    for (int j = 0; j < 4; ++j) grad[j] = S(load_value(pack.at[j]));
  };
  if (job.grad_dtype == kDtype<T>) {
    convert_gradient(stored_grad);
  } else {
    with_storage(job.grad_dtype,
                 [&](auto type) { convert_gradient(quad.load<decltype(type)>(job.grad)); });
  }

  S next[4] = {};
  with_rule_at(rule_index, [&](auto rule) {
    const auto& coefficients = task.coefficients.template get<decltype(rule)>();
    LK_UNROLL
    for (int j = 0; j < 4; ++j) {
      S state[kSlots] = {states[0].at[j], states[1].at[j], states[2].at[j]};
      next[j] = update_parameter(coefficients, load_value(param.at[j]), grad[j], state, S(xi[j]));
      LK_UNROLL
      for (int k = 0; k < kSlots; ++k) states[k].at[j] = state[k];
    }
  });
  LK_UNROLL
  for (int j = 0; j < 4; ++j) {
    const uint32_t dither = c.dither.at(uint32_t(element + j), uint32_t(element >> 32));
    param.at[j] = to_storage<T>(next[j], c.has_residual ? kNearestDither : dither);
    if (is_16_bit<T> && c.has_residual) {
      states[Sampler::kResidual].at[j] = next[j] - load_value(param.at[j]);
    }
  }
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) {
    if (c.writes[k]) quad.store(job.state[k], states[k]);
  }
  return param;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks<T>) update_tensors(const Pass<T> pass) {
  LK_DYNAMIC_SHARED(memory);
  __shared__ Uninitialized<Task<T>> shared_task;
  __shared__ LayerTask layer;
  __shared__ TileLocation location;
  static_assert(sizeof shared_task + sizeof layer + sizeof location <= kStaticSharedBytes);
  if (pass.found_inf.get() != 0) return;
  // Backwards: the last layers have the largest tiles, which should not run last. The first layers
  // then remain in the L2 cache, for the scaling and for the next forward pass.
  uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int owner = find_owner(block, pass.count, [&](int i) { return pass.first_blocks[i]; });
  block -= pass.first_blocks[owner];
  const StepJob& job = pass.tasks[owner].job;
  LayerTask* const global_layer = job.layer < 0 ? nullptr : pass.layers + job.layer;
  copy_to_shared(shared_task.get(), pass.tasks[owner]);
  if (global_layer) copy_layer(layer, *global_layer);
  if (threadIdx.x == blockDim.x - 1) {
    const int phase = int(job.offset % 4);
    const bool aligned = pass.tasks[owner].aligned;
    if (global_layer) {
      const int chunks = global_layer->tiling.chunks;
      location = locate_tile(*global_layer, block / chunks, block % chunks, phase, aligned);
    } else {
      const int64_t first = int64_t{block} * kChunk;
      const int length = int(min_int64(kChunk, job.size - first));
      location.segments = divide_into_quads({first, 0, 1, length, 1, 0, 0, 0}, phase, aligned);
    }
  }
  __syncthreads();

  const Task<T>& task = shared_task.get();
  const bool search = global_layer && pass.is_nearest && layer.tiling.chunks == 1;
  LK_NO_UNROLL
  for (QuadCursor cursor(location.segments); cursor.is_valid(); cursor.advance()) {
    const Quad quad = cursor.get();
    const Pack<T, 4> param = update_quad(pass.rule_index, task, quad);
    if (task.job.layer >= 0) Tile<T>(layer, location, memory).put(quad, param);
    if (!search) quad.store(task.job.param, param);
  }
  if (task.job.layer < 0) return;
  const Tile<T> tile(layer, location, memory);
  tile.process(layer, pass.layers + task.job.layer, search);
  if (search) tile.store();
}

template <class T>
void launch_step(const Context& context, const Step& step) {
  const int count = int(step.jobs.size());
  const ProjectionLauncher projection(context, step.layers, step.projection);
  auto* tasks = static_cast<Task<T>*>(context.allocate(count * (sizeof(Task<T>) + 4)));
  int rule_index = 0;
  find_rule([&](auto rule, int i) { return rule_index = i, strcmp(step.rule, rule.kName) == 0; });
  const Pass<T> pass{rule_index,
                     tasks,
                     reinterpret_cast<uint32_t*>(tasks + count),
                     count,
                     step.found_inf,
                     projection.get_table().tasks,
                     step.projection.method == Method::nearest};

  int64_t blocks = 0;
  Preparation<T> preparation{pass, step.grad_scale, 0, {}, {}, {}};
  while (preparation.first < count) {
    const int first_group = step.jobs[preparation.first].group;
    int i = 0;
    for (; i < kJobsPerLaunch && preparation.first + i < count; ++i) {
      StepJob& job = preparation.jobs[i] = step.jobs[preparation.first + i];
      if (job.group - first_group >= kGroupsPerLaunch) break;
      if (job.step && i + kMaxJobParts > kJobsPerLaunch) break;  // Parts stay in one launch.
      preparation.groups[job.group - first_group] = step.groups[job.group];
      job.group -= first_group;
      preparation.first_blocks[i] = uint32_t(blocks);
      blocks += job.layer < 0 ? ceil_div(job.size, kChunk) : projection.count_tiles(job.layer);
    }
    launch(context, prepare_step<T>, i, 1, preparation);
    preparation.first += i;
  }
  launch(context, update_tensors<T>, blocks, projection.get_threads(), pass,
         projection.get_shared_bytes());
  projection.launch(true);
}

}  // namespace

void langevin_step(const Context& context, const Step& step) {
  const DeviceGuard guard(context.device);
  with_storage(step.dtype, [&](auto type) { launch_step<decltype(type)>(context, step); });
}

}  // namespace lipkern::cuda
