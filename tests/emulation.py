"""Compiles csrc/cuda/*.cu for the host, against the mock runtime in backends/cuda/emulator."""

import ctypes
import functools
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from lipkern import _C

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
EMULATOR = ROOT / "tests/backends/cuda/emulator"
CACHE = ROOT / "build/emulator"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def build_kernels(sources, flags, csrc=CSRC):
    """Links the kernels in `csrc` with `sources`, unless the build is cached."""
    if sys.platform != "linux" or not shutil.which(COMPILER[0]):
        pytest.skip("running the CUDA kernels on the CPU needs Linux and a C++ compiler")
    kernels, sources = sorted(csrc.glob("cuda/*.cu")), [EMULATOR / name for name in sources]
    headers = sorted([*csrc.glob("common/*.h"), *csrc.glob("cuda/*.h")]) + [
        EMULATOR / "cuda_runtime.h"
    ]
    command = [*COMPILER, "-std=c++20", "-pthread", "-Wall", "-Wextra", "-Wno-unknown-pragmas"]
    digest = hashlib.sha256(repr(command + flags).encode())
    for path in kernels + sources + headers:
        digest.update(path.read_bytes())

    CACHE.mkdir(parents=True, exist_ok=True)
    target = CACHE / digest.hexdigest()[:16]
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            temporary_path = target.with_suffix(".draft")
            command += [*flags, f"-I{EMULATOR}", f"-I{csrc}", "-xc++", *kernels, *sources]
            subprocess.run([*command, "-o", temporary_path], check=True)
            temporary_path.rename(target)
    return target


@functools.cache
def _load_library(counts_traffic=False):
    sources = ["fibers.cpp", "library.cpp"]
    flags = ["-fno-math-errno", "-shared", "-fPIC", "-fvisibility=hidden"]
    if counts_traffic:
        sources += ["traffic.cpp"]
        flags += ["-O1", "-fsanitize=thread", "-nodefaultlibs", "-Wl,--no-as-needed"]
        flags += ["-lstdc++", "-lm", "-lc", "-lgcc_s"]
    else:
        # A misaligned access is a fault on a GPU, so it is one here.
        flags += ["-O2", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
    library = ctypes.CDLL(str(build_kernels(sources, flags)))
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
