"""The back ends that the tests run on. conftest.py derives each case's markers from these."""

import importlib.util

import avx512_emulation
import emulation
import torch

from lipkern import _C

HAS_GPU = torch.cuda.is_available()
CAN_INTERPRET = not HAS_GPU and importlib.util.find_spec("triton") is not None

# Back ends that the tests compile, each with the function that builds and registers it.
# "emulated" is the CUDA kernels compiled for the host, with the l2 norms in plain PyTorch.
COMPILED_BACKENDS = {
    "emulated": emulation.register_backend,
    avx512_emulation.NAME: avx512_emulation.register_backend,
}

# The extension lists the fastest back end first, and "reference" last.
CPU_BACKENDS = [*_C.list_cpu_backends(), *COMPILED_BACKENDS]
BEST_CPU_BACKEND = CPU_BACKENDS[0]

ALL_BACKENDS = [*CPU_BACKENDS, "cuda"]
# "float16" is the best CPU back end, with a GPU's clipping of matrices.
L2_BACKENDS = [*(name for name in ALL_BACKENDS if name != "emulated"), "float16"]
PRIMARY_BACKENDS = [BEST_CPU_BACKEND, "cuda"]
