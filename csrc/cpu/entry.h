// The kernels of the instruction set being compiled for.
#pragma once

#include "../common/kernels.h"

namespace lipkern::LK_ISA {

void langevin_step(const Context&, const Step&);
void project(const Context&, const std::vector<Layer>&, const Projection&);
void reflect(const Context&, const std::vector<ReflectedLayer>&, const double* caps);
void lanczos(const Context&, Dtype, const std::vector<Operator>&, const LanczosConfig&);
void normalize_weight(const Context&, const Normalization&);
void permute_groups(const Context&, const GroupPermutation&);
void orthogonalize(const Context&, Dtype, std::vector<OrthogonalLayer>&, OrthogonalTask,
                   const OrthogonalLimits&);

// Applies the optimiser's update to elements [first, last) of a layer's weight.
using UpdateRange = std::function<void(size_t layer, int64_t first, int64_t last)>;

// Projects as `project` does. Unless it is empty, `update` is called once for each element, shortly
// before the projection reads it, so that the element is still in cache.
void project_layers(int threads, const std::vector<Layer>&, const Projection&,
                    const UpdateRange& update);

}  // namespace lipkern::LK_ISA
