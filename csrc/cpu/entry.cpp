#include "entry.h"

namespace lipkern::LK_ISA {

const Kernels kernels = {langevin_step,    project,        reflect,      lanczos,
                         normalize_weight, permute_groups, orthogonalize};

}  // namespace lipkern::LK_ISA
