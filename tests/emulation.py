"""Compiles csrc/cuda/*.cu for the host, against the mock runtime in backends/cuda/emulator."""

import ctypes
import functools

import torch
from native_build import CSRC, ROOT, build_binary

from lipkern import _C

EMULATOR = ROOT / "tests/backends/cuda/emulator"

# Forced inlining would triple the compile time.
_COMMON_FLAGS = ["-Dalways_inline=", "-Wno-unknown-pragmas", "-fno-math-errno"]
_COMMON_FLAGS += ["-fPIC", "-fvisibility=hidden"]
# Binaries with the same sanitizer share the kernels' object files.
_SANITIZER_FLAGS = {
    # A misaligned access is a fault on a GPU, so it is one here.
    "alignment": ["-O1", "-fsanitize-undefined-trap-on-error"],
    "thread": ["-O1", "-g1"],
    "address,undefined": ["-O0", "-g1", "-fno-sanitize-recover=all"],
}


def build_kernels(emulator_sources, sanitizer, link_flags=(), replacements=()):
    """Links the kernels with `emulator_sources`, and returns the binary's path.

    Each file in `replacements` replaces the kernel source of the same name. It is linked first, so
    that its inline functions take precedence.
    """
    replaced_names = {path.name for path in replacements}
    kernels = [path for path in sorted(CSRC.glob("cuda/*.cu")) if path.name not in replaced_names]
    sources = [*replacements, *kernels, *(EMULATOR / name for name in emulator_sources)]
    flags = [*_COMMON_FLAGS, f"-fsanitize={sanitizer}", *_SANITIZER_FLAGS[sanitizer]]
    return build_binary(sources, flags, link_flags, [EMULATOR])


@functools.cache
def _load_library(counts_traffic=False):
    sources, sanitizer = ["fibers.cpp", "library.cpp"], "alignment"
    if counts_traffic:  # traffic.cpp replaces ThreadSanitizer's runtime.
        sources, sanitizer = [*sources, "traffic.cpp"], "thread"
    library = ctypes.CDLL(str(build_kernels(sources, sanitizer, ["-shared"])))
    library.emulated_kernels.restype = ctypes.c_void_p
    library.emulated_launches.restype = ctypes.c_int64
    return library


def register_backend():
    """Makes the CUDA kernels the CPU back end called "emulated"."""
    if "emulated" not in _C.list_cpu_backends():
        _C.add_cpu_backend("emulated", _load_library().emulated_kernels())


def get_launch_count():
    """How many kernels the emulated back end has launched so far."""
    return _load_library().emulated_launches()


def run_device_guard(initial_device, device):
    """The current device within and after a guard (-1 for none), and if GPU 0 has a context."""
    result = (ctypes.c_int * 3)()
    _load_library().run_device_guard(initial_device, device, result)
    return result[0], result[1], bool(result[2])


def count_traffic(call, tensors):
    """Runs `call` on the emulated kernels, and returns each tensor's bytes read and written."""
    library = _load_library(counts_traffic=True)
    if "traffic" not in _C.list_cpu_backends():
        _C.add_cpu_backend("traffic", library.emulated_kernels())
    arrays = torch.tensor([[t.data_ptr(), t.data_ptr() + t.nbytes, 0, 0] for t in tensors])
    library.watch_arrays(ctypes.c_void_p(arrays.data_ptr()), len(arrays))
    previous_backend = _C.get_cpu_backend()
    _C.select_cpu_backend("traffic")
    try:
        call()
    finally:
        _C.select_cpu_backend(previous_backend)
        library.watch_arrays(None, 0)
    return [tuple(row) for row in arrays[:, 2:].tolist()]
