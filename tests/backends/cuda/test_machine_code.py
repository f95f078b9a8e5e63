"""The machine code that nvcc generates for an H100. No GPU is needed."""

import functools
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from native_build import CSRC

pytestmark = pytest.mark.extended

# The most state arrays of any rule: `kSlots` in csrc/common.
STATE_COUNT = 3
# By mangled type: the 16-byte accesses that move four parameters, and four values of state.
ACCESSES = {"f": (1, 1), "d": (2, 2), "NS_8BFloat16E": (0, 1), "NS_7Float16E": (0, 1)}


def find_tool(name, wheel_directory):
    toolkit = [f"{home}/bin"] if (home := os.environ.get("CUDA_HOME")) else []
    directories = [*(f"{directory}/{wheel_directory}" for directory in sys.path), *toolkit]
    tool = shutil.which(name, path=os.pathsep.join(directories)) or shutil.which(name)
    return tool or pytest.skip(f"needs {name}")


@functools.cache
def compile_source(source):
    """ptxas's report, and each kernel's machine code by its mangled name."""
    nvcc = find_tool("nvcc", "nvidia/cu13/bin")
    nvdisasm = find_tool("nvdisasm", "triton/backends/nvidia/bin")
    with tempfile.TemporaryDirectory() as directory:
        cubin = Path(directory, "kernels.cubin")
        flags = ["-std=c++20", "-O3", "-gencode=arch=compute_75,code=sm_90", "-Xptxas=-v", "-cubin"]
        command = [nvcc, "-ccbin=c++", *flags, CSRC / "cuda" / source, "-o", cubin]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        listing = subprocess.check_output([nvdisasm, "--print-code", cubin], text=True)
    _, *parts = re.split(r"^\.text\.(\w+):", listing, flags=re.MULTILINE)
    return result.stderr, dict(zip(parts[::2], parts[1::2], strict=True))


def count_wide_accesses(source, name):
    """The numbers of 16-byte loads and stores in the one kernel whose name contains `name`."""
    (code,) = (code for kernel, code in compile_source(source)[1].items() if name in kernel)
    return [len(re.findall(rf"\b{op}G?\.E(?:\.\w+)*?\.128\b", code)) for op in ("LD", "ST")]


@pytest.mark.parametrize(
    "source", ["step.cu", "project.cu", "reflection.cu", "spectral_norm.cu", "group_sort.cu"]
)
def test_no_kernel_spills_or_keeps_a_stack(source):
    report, kernels = compile_source(source)
    pattern = r"for (\w+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill"
    usage = {name: sum(map(int, sizes)) for name, *sizes in re.findall(pattern, report)}
    assert kernels
    assert {name: usage[name] for name in kernels} == dict.fromkeys(kernels, 0)


@pytest.mark.parametrize("dtype", ACCESSES)
def test_the_step_moves_every_array_16_bytes_at_a_time(dtype):
    """All rules share one kernel's loads and stores."""
    loads, stores = count_wide_accesses("step.cu", f"update_tensorsI{dtype}E")
    parameter, state = ACCESSES[dtype]
    assert loads >= 2 * parameter + STATE_COUNT * state
    assert stores >= parameter + STATE_COUNT * state


def test_the_projection_moves_weights_16_bytes_at_a_time():
    for dtype, (accesses, _) in ACCESSES.items():
        loads, stores = count_wide_accesses("project.cu", f"process_tilesI{dtype}E")
        assert loads >= 3 * accesses and stores >= accesses  # Three loads are in flight together.
        assert min(count_wide_accesses("project.cu", f"finish_layersI{dtype}E")) >= 4
