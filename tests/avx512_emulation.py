"""Compiles the AVX-512 kernels for a CPU with AVX2, through SIMDe."""

import ctypes

import pytest
from native_build import ROOT, build_binary

from lipkern import _C

NAME = "avx512_simde"
_FLAGS = ["-O1", "-mavx2", "-mfma", "-mf16c", "-fopenmp", "-fno-math-errno", "-fPIC"]
_FLAGS += ["-fvisibility=hidden", "-Wno-psabi", "-Wno-ignored-attributes"]


def register_backend():
    """Needs SIMDe's headers, which are Debian's libsimde-dev."""
    backends = _C.list_cpu_backends()
    if "avx2" not in backends:
        pytest.skip("needs an x86-64 CPU with AVX2")
    if NAME not in backends:
        sources = [ROOT / "tests/backends/simde/avx512.cpp"]
        library = ctypes.CDLL(str(build_binary(sources, _FLAGS, ["-shared", "-fopenmp"])))
        library.get_kernels.restype = ctypes.c_void_p
        _C.add_cpu_backend(NAME, library.get_kernels())
