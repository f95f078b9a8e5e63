// Runs every CUDA kernel on awkward shapes, for the sanitizers to watch. Each array is a heap block
// of exactly its size, so that a step outside it is seen. Values are checked by the Python tests.
#include <algorithm>
#include <cstdio>
#include <memory>

#include "common/kernels.h"
#include "cuda_runtime.h"

namespace lipkern {
namespace {

constexpr Dtype kDtypes[] = {Dtype::float32, Dtype::float64, Dtype::bfloat16, Dtype::float16};

std::vector<std::unique_ptr<char[]>> blocks;

void* allocate(int64_t bytes) { return blocks.emplace_back(new char[bytes]).get(); }

const Context context{0, nullptr, 1, allocate};

// Starts `shift` elements after a 16-byte boundary.
void* create_ones(Dtype dtype, int64_t size, int shift = 0) {
  return with_storage(dtype, [&](auto type) -> void* {
    using T = decltype(type);
    T* data = static_cast<T*>(allocate((shift + size) * sizeof(T))) + shift;
    for (int64_t i = 0; i < size; ++i) data[i] = to_storage<T>(1);
    return data;
  });
}

bool uses_slot(const Step& step, int slot) {
  bool is_used = false;
  with_storage(step.dtype, [&]<class T>(T) {
    with_rule<T>(step.rule_index, [&]<class Rule>() {
      is_used = step.groups[0].create_rule<Rule>({1, 0, 0, 0}).uses_slot(slot);
    });
  });
  return is_used;
}

void run_step(const char* rule, std::initializer_list<double> options, Dtype dtype,
              const std::vector<int64_t>& sizes) {
  Step step{get_rule_index(rule), dtype, {}, {}, {StepGroup{}}, {}, {}, {}};
  step.grad_scale.value = 1;
  step.groups[0].lr.value = step.groups[0].noise_level.value = step.groups[0].weight_decay = 0.1;
  std::ranges::copy(options, step.groups[0].rule_options);
  for (const int64_t size : sizes) {
    // Aligned, misaligned, and a shard that spans two chunks with a gradient of another dtype.
    const int kind = step.jobs.size() % 3;
    StepJob job{};
    job.param = create_ones(dtype, size, kind == 1);
    job.grad_dtype = kind == 2 ? kDtypes[(int(dtype) + 2) % 4] : dtype;
    job.grad = create_ones(job.grad_dtype, size);
    job.size = size;
    job.layer = -1;
    job.offset = kind == 2 ? 2047 : 0;
    for (int slot = 0; slot < kSlots; ++slot) {
      if (uses_slot(step, slot)) job.state[slot] = create_ones(get_compute_dtype(dtype), size);
    }
    job.step = static_cast<double*>(create_ones(Dtype::float64, 1));
    step.jobs.push_back(job);
  }
  cuda::kernels.langevin_step(context, step);
}

void run_steps() {
  const std::vector<int64_t> sizes = {4099, 7, 6, 0, 1, 4, 8};
  for (const bool all_slots : {false, true}) {
    const double momentum = all_slots ? 0.9 : 0, flag = all_slots;
    run_step("adam", {0.9, 0.99, 1e-8, flag}, kDtypes[all_slots], sizes);
    run_step("rmsprop", {0.99, momentum, 1e-8, flag}, kDtypes[2 + all_slots], sizes);
    run_step("adadelta", {0.9, 1e-6}, kDtypes[all_slots], sizes);
    run_step("sgd", {momentum, 0, flag}, kDtypes[2 + all_slots], sizes);
    run_step("sgld", {momentum, 0.99, 1e-8, 10, flag}, kDtypes[2 * all_slots], sizes);
    run_step("sghmc", {momentum, 0.9}, kDtypes[1 + 2 * all_slots], sizes);
  }
  std::vector<int64_t> many(400, 0);  // More tensors than one launch takes.
  many.front() = many[192] = many.back() = 5;
  run_step("adam", {0.9, 0.99, 1e-8, 1}, Dtype::float32, many);
}

struct Shape {
  Sum sum;
  int64_t groups, rows, channels;
  int32_t taps = 1;
  int shift = 0;
};

Layer create_layer(const Shape& shape, Dtype dtype) {
  Layer layer{};
  layer.sum = shape.sum;
  layer.groups = shape.groups;
  layer.rows = shape.rows;
  layer.channels = shape.channels;
  layer.taps = shape.taps;
  layer.patterns = layer.pattern_length = shape.taps > 1 ? 2 : 1;
  layer.dtype = dtype;
  layer.weight = create_ones(dtype, layer.size(), shape.shift);
  if (shape.sum == Sum::diagonal) layer.variances = create_ones(layer.variance_dtype, layer.size());
  return layer;
}

// With `is_fused`, as part of a step of SGD.
void run_projection(const std::vector<Shape>& shapes, int variant, Method method, bool is_fused) {
  static const TapCount overlapping[2][2] = {{{0, 1}, {2, 2}}, {{1, 1}, {2, 1}}};
  static const TapCount disjoint[2][2] = {{{0, 1}, {2, 1}}, {{1, 1}, {0, 0}}};
  std::vector<float> norms(shapes.size());
  std::vector<int64_t> counts(2 * shapes.size());
  Step step{get_rule_index("sgd"),
            kDtypes[variant],
            {},
            {},
            {StepGroup{}},
            {},
            {},
            {norms.data(), Dtype::float32, true, method, counts.data(), {}, nullptr}};
  step.grad_scale.value = step.groups[0].lr.value = step.groups[0].noise_level.value = 1;
  for (const Shape& shape : shapes) {
    Layer layer = create_layer(shape, step.dtype);
    layer.slot = int32_t(step.layers.size());
    layer.channels_last = variant % 2 && shape.taps > 1;
    layer.disjoint_patterns = variant / 2 && shape.taps > 1;
    layer.squares = variant == 3 && shape.sum != Sum::diagonal;
    layer.cap = 0.5 * double(shape.sum == Sum::diagonal ? 1 : std::max(shape.rows, shape.channels));
    if (shape.taps > 1) layer.pattern_table = *(layer.disjoint_patterns ? disjoint : overlapping);
    step.jobs.push_back({layer.weight,
                         create_ones(layer.dtype, layer.size()),
                         {},
                         static_cast<double*>(create_ones(Dtype::float64, 1)),
                         layer.size(),
                         0,
                         0,
                         0,
                         layer.slot,
                         layer.dtype});
    step.layers.push_back(layer);
  }
  if (is_fused) return cuda::kernels.langevin_step(context, step);
  cuda::kernels.project(context, step.layers, step.projection);
}

// Every weight moves from 0 to 1, beyond its cap.
void run_reflection(Dtype dtype) {
  static const TapCount phases[] = {{0, 1}, {2, 1}, {1, 1}, {0, 0}};
  std::vector<ReflectedLayer> tasks;
  for (const Shape& shape : {Shape{Sum::rows, 1, 9, 37}, Shape{Sum::columns, 2, 35, 3, 3},
                             Shape{Sum::diagonal, 1, 9, 1}}) {
    Layer layer = create_layer(shape, dtype);
    layer.cap = shape.sum == Sum::diagonal ? 0.5 : 20;
    layer.squares = dtype == Dtype::float64 && shape.sum != Sum::diagonal;
    if (shape.taps > 1) layer.pattern_table = phases;
    const auto create = [&] { return create_ones(dtype, layer.size()); };
    tasks.push_back({layer,
                     memset(create(), 0, layer.size() * get_element_size(dtype)),
                     create(),
                     create(),
                     {}});
    tasks.back().noise_variance.value = 1;
    if (layer.squares) tasks.back().layer.cap = 4;
  }
  cuda::kernels.reflect(context, tasks, nullptr);
}

void run_projections() {
  for (int variant = 0; variant < 4; ++variant) {
    run_projection({{Sum::rows, 1, 2, 2056},
                    {Sum::rows, 1, 19, 37},
                    {Sum::rows, 1, 3, 5, 1, 1},
                    {Sum::columns, 1, 131, 24},
                    {Sum::columns, 2, 17, 11, 3},
                    {Sum::diagonal, 1, 259, 1},
                    {Sum::rows, 1, 0, 4}},
                   variant, variant == 1 ? Method::rescale : Method::nearest, variant == 2);
  }
  // Lines that span several tiles.
  run_projection({{Sum::rows, 1, 1, 26001}}, 0, Method::nearest, false);
  run_projection({{Sum::rows, 1, 2, 8193}, {Sum::columns, 1, 700, 5, 3, 1}}, 1, Method::rescale,
                 true);
  std::vector<Shape> many(130, {Sum::rows, 1, 0, 4});  // More layers than one launch takes.
  many.front().rows = many[127].rows = many.back().rows = 3;
  run_projection(many, 0, Method::rescale, false);
}

// Each shape is {outer, rows, inner, taps}.
void run_normalization(Dtype dtype, int iterations) {
  static const int shapes[][4] = {{1, 67, 70, 1}, {1, 2, 2051, 1}, {3, 5, 7, 1}, {1, 9, 6, 3}};
  const auto create = [&](int64_t size) { return create_ones(dtype, size); };
  for (const auto& [outer, rows, inner, taps] : shapes) {
    const int width = outer * inner, size = rows * width;
    Normalization layer{create(size), nullptr,    create(size), create(rows), create(width),
                        nullptr,      dtype,      outer,        rows,         inner,
                        taps,         iterations, 1e-12};
    layer.saved = create_ones(get_compute_dtype(dtype), layer.count_saved());
    cuda::kernels.normalize_weight(context, layer);
    layer.grad = create(size);
    cuda::kernels.normalize_weight(context, layer);
  }
}

void run_group_sort(Dtype dtype, int size, int inner) {
  const auto create = [&] { return create_ones(dtype, 345 * size * inner); };
  cuda::kernels.permute_groups(context,
                               {create(), create(), create(), 345, inner, size, dtype, size > 2});
}

}  // namespace
}  // namespace lipkern

int main() {
  lipkern::run_projections();
  lipkern::run_steps();
  for (const int i : {0, 1}) {
    lipkern::run_normalization(lipkern::kDtypes[2 * i], i);
    lipkern::run_reflection(lipkern::kDtypes[i]);
    lipkern::run_group_sort(lipkern::kDtypes[2 * i], 2 + i, 3 - 2 * i);
  }
  printf("%d launches\n", int(emulator::launches));
}
