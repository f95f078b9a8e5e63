"""The whole extension builds without warnings with Clang, and for aarch64."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ELF_MACHINE_AARCH64 = 183

pytestmark = pytest.mark.extended


def build_extension(directory, compiler, *flags):
    """Builds into `directory`/lipkern, and returns the module's path.

    Optimisation and further GPU architectures would only take longer.
    """
    if not shutil.which(compiler):
        if os.environ.get("CI"):
            pytest.fail(f"{compiler} is not installed")
        pytest.skip(f"needs {compiler}")
    wrapper = directory / "compiler"
    wrapper.write_text(f'#!/bin/sh\nexec {compiler} "$@" -O0 {" ".join(flags)}\n')
    wrapper.chmod(0o755)
    variables = {"CXX": str(wrapper), "LIPKERN_WERROR": "1", "TORCH_CUDA_ARCH_LIST": "7.5"}
    variables |= {"NVCC_APPEND_FLAGS": "-Ofc=max", "MAX_JOBS": "2"}
    command = [sys.executable, "setup.py", "build_ext", f"--build-lib={directory}"]
    command += [f"--build-temp={directory / 'temp'}"]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    (module,) = directory.glob("lipkern/_C.*")
    return module


def test_a_build_with_clang_passes_the_self_check(tmp_path):
    module = build_extension(tmp_path, "clang++-19")
    ignore = shutil.ignore_patterns("*.so")
    shutil.copytree(ROOT / "lipkern", module.parent, ignore=ignore, dirs_exist_ok=True)
    script = "import runpy, lipkern._C; print(lipkern._C.__file__)\n"
    script += "runpy.run_module('lipkern', run_name='__main__')"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output.startswith(f"{module}\n")
    assert "self-check on cpu: passed" in output


def test_the_extension_builds_for_aarch64(tmp_path):
    # An empty archive replaces the CUDA runtime, which is installed for this CPU only.
    (tmp_path / "libcudart_static.a").write_bytes(b"!<arch>\n")
    module = build_extension(tmp_path, "aarch64-linux-gnu-g++", f"-L{tmp_path}")
    assert int.from_bytes(module.read_bytes()[18:20], "little") == ELF_MACHINE_AARCH64
