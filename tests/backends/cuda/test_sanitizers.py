"""The CUDA kernels on the CPU's threads, under the host compiler's sanitizers."""

import os
import re
import shutil
import subprocess

import emulation
import pytest
from native_build import CSRC

pytestmark = pytest.mark.extended

ADDRESS, THREAD = "address,undefined", "thread"


def run_driver(sanitizer, replacements=()):
    sources, link_flags = ["threads.cpp", "driver.cpp"], [f"-fsanitize={sanitizer}"]
    command = [emulation.build_kernels(sources, sanitizer, link_flags, replacements)]
    # Older sanitizer runtimes cannot start under the address randomisation of newer kernels.
    if shutil.which("setarch") and subprocess.run(["setarch", "-R", "true"]).returncode == 0:
        command = ["setarch", "-R", *command]
    options = {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    return subprocess.run(
        command, env=os.environ | options, capture_output=True, text=True, timeout=600
    )


@pytest.mark.parametrize("sanitizer", [ADDRESS, THREAD])
def test_the_kernels_are_clean(sanitizer):
    result = run_driver(sanitizer)
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"[1-9]\d* launches\n", result.stdout)


@pytest.mark.parametrize(
    ("sanitizer", "file", "right", "wrong", "report"),
    [
        (THREAD, "tile.h", "    }\n    __syncthreads();\n  }", "    }\n  }", "data race"),
        (
            ADDRESS,
            "project.cu",
            "i < count; i += kThreads",
            "i <= count; i += kThreads",
            "heap-buffer-overflow",
        ),
    ],
    ids=["missing barrier", "overrun"],
)
def test_a_planted_fault_is_caught(tmp_path, sanitizer, file, right, wrong, report):
    """Both faults are in the projection, so only project.cu is compiled again."""
    directory = shutil.copytree(CSRC, tmp_path / "csrc") / "cuda"
    source = directory / file
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong, 1))
    result = run_driver(sanitizer, [directory / "project.cu"])
    assert result.returncode != 0
    assert report in result.stderr
