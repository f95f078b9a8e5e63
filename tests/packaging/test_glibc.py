"""The required nvcc compiles against glibc 2.42, which declares C23's `rsqrt`."""

import os
import subprocess
import sysconfig
from pathlib import Path

import pytest

NVCC = Path(sysconfig.get_path("platlib"), "nvidia/cu13/bin/nvcc")
MOCK_HEADERS = {
    "features.h": """
#include_next <features.h>
#undef __GLIBC_MINOR__
#define __GLIBC_MINOR__ 42
""",
    "bits/mathcalls.h": """
#include_next <bits/mathcalls.h>
__MATHCALL(rsqrt, , (_Mdouble_ __x));
""",
}


@pytest.mark.skipif(not NVCC.exists(), reason="requires the nvcc of the test extra")
def test_nvcc_accepts_the_rsqrt_declaration_of_glibc(tmp_path):
    (tmp_path / "bits").mkdir()
    for name, text in MOCK_HEADERS.items():
        (tmp_path / name).write_text(text)
    source = tmp_path / "kernel.cu"
    source.write_text("__global__ void compute_rsqrt(double* x) { *x = rsqrt(*x); }\n")
    command = [NVCC, "-ccbin=c++", "-isystem", tmp_path, "-c", source, "-o", os.devnull]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
