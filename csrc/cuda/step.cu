// The optimiser step on CUDA. One small launch increments the step counts and turns each tensor's
// options into coefficients; one large launch then makes a single pass over all the tensors, in
// which a capped weight goes through shared memory to be summed or projected.
#include "project.h"

namespace lipkern::cuda {
namespace {

// A block takes few enough elements that a small model still fills the GPU, and enough to hide the
// search for the block's tensor.
constexpr int kChunk = 4096;
constexpr int kJobsPerLaunch = 192;
constexpr int kGroupsPerLaunch = 64;

template <class T>
struct Task {
  StepJob job;
  AnyRule<T> rule;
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

// A block takes one parameter, since the lanes of a warp would read their arguments serially.
template <class T>
__global__ void prepare_step(const __grid_constant__ Preparation<T> p) {
  if (p.pass.found_inf.get() != 0) return;
  unsigned i = blockIdx.x;
  const StepJob& job = p.jobs[i];
  if (!job.step) return;
  AnyRule<T>& rule = p.pass.tasks[p.first + i].rule;
  const double grad_scale = p.grad_scale.get();
  with_rule<T>(p.pass.rule_index,
               [&]<class Rule>() { begin_step<Rule>(p.groups[job.group], job, grad_scale, rule); });
  do {
    Task<T>& task = p.pass.tasks[p.first + i];
    task.job = p.jobs[i];
    if (i != blockIdx.x) task.rule = rule;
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
  const Traversal& traversal = task.rule.template get<Traversal>();
  const int64_t element = job.offset + quad.first;

  // The loads are in flight while the noise is generated.
  auto param = quad.load<T>(job.param);
  Pack<T, 4> stored_grad = {};
  if (job.grad_dtype == kDtype<T>) stored_grad = quad.load<T>(job.grad);
  Pack<S, 4> states[kSlots] = {};
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) {
    if (job.state[k]) states[k] = quad.load<S>(job.state[k]);
  }
  float xi[4] = {};
  if (traversal.has_noise) {
    const uint64_t counter = get_counter(element);
    const bool is_second_half = element & kNoiseGroup / 2;
    uint32_t word[4];
    traversal.stream.draw(uint32_t(counter), uint32_t(counter >> 32), word);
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
  // One kernel serves every rule, since their arithmetic is a small part of its code. All threads
  // of a launch take the same branch.
  with_rule<T>(rule_index, [&]<class Rule>() {
    const Rule& rule = task.rule.template get<Rule>();
    LK_UNROLL
    for (int j = 0; j < 4; ++j) {
      S state[kSlots] = {states[0].at[j], states[1].at[j], states[2].at[j]};
      next[j] = update_parameter(rule, load_value(param.at[j]), grad[j], state, S(xi[j]));
      LK_UNROLL
      for (int k = 0; k < kSlots; ++k) states[k].at[j] = state[k];
    }
  });
  LK_UNROLL
  for (int j = 0; j < 4; ++j) {
    const uint32_t dither = traversal.dither.at(uint32_t(element + j), uint32_t(element >> 32));
    param.at[j] = to_storage<T>(next[j], traversal.has_residual ? kNearestDither : dither);
    if (is_16_bit<T> && traversal.has_residual) {
      states[RuleBase<T>::kResidual].at[j] = next[j] - load_value(param.at[j]);
    }
  }
  LK_UNROLL
  for (int k = 0; k < kSlots; ++k) {
    if (traversal.writes[k]) quad.store(job.state[k], states[k]);
  }
  return param;
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, kMinBlocks<T>) update_tensors(const Pass<T> pass) {
  LK_DYNAMIC_SHARED(memory);
  __shared__ Task<T> task;
  __shared__ LayerTask layer;
  __shared__ TileLocation location;
  static_assert(sizeof task + sizeof layer + sizeof location <= kStaticSharedBytes);
  if (pass.found_inf.get() != 0) return;
  // Blocks go backwards, since the last layers have the largest tiles, which should not run last.
  // The first layers then remain in the L2 cache, for the scaling and for the next forward pass.
  uint32_t block = gridDim.x - 1 - blockIdx.x;
  const int job_index = find_owner(block, pass.count, [&](int i) { return pass.first_blocks[i]; });
  block -= pass.first_blocks[job_index];
  const StepJob& job = pass.tasks[job_index].job;
  LayerTask* const global_layer = job.layer < 0 ? nullptr : pass.layers + job.layer;
  copy_to_shared(task, pass.tasks[job_index]);
  if (global_layer) copy_layer(layer, *global_layer);
  if (threadIdx.x == blockDim.x - 1) {
    const int phase = int(job.offset % 4);
    const bool aligned = pass.tasks[job_index].aligned;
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
  const Pass<T> pass{step.rule_index,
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
