"""The sdist's contents and the versions that pyproject.toml requires."""

import importlib.metadata
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).resolve().parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def parse_requirements(lines):
    return {requirement.name: requirement for requirement in map(Requirement, lines)}


BUILD_REQUIREMENTS = parse_requirements(PYPROJECT["build-system"]["requires"])
TEST_REQUIREMENTS = parse_requirements(PYPROJECT["project"]["optional-dependencies"]["test"])


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="requires a git checkout")
def test_the_sdist_contains_every_tracked_file(tmp_path):
    tracked_files = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    # Built from a copy: setuptools would add the files that a stale egg-info directory lists.
    for name in tracked_files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    script = "from setuptools import build_meta; build_meta.build_sdist('dist')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    (archive_path,) = tmp_path.glob("dist/*.tar.gz")
    with tarfile.open(archive_path) as archive:
        archived_files = {name.partition("/")[2] for name in archive.getnames()}
    assert "CHANGELOG.md" in archived_files
    assert set(tracked_files) - archived_files == set()


def test_python_version_is_the_minimum_required_version():
    python_version = (ROOT / ".python-version").read_text().strip()
    assert PYPROJECT["project"]["requires-python"] == f">={python_version}"


def test_the_tests_use_the_same_tools_as_the_build():
    for name in ("setuptools", "pybind11", "ninja", "apache-tvm-ffi"):
        assert TEST_REQUIREMENTS[name] == BUILD_REQUIREMENTS[name]
    for name in ("nvidia-cuda-nvcc", "nvidia-cuda-cccl", "nvidia-cuda-crt", "nvidia-nvvm"):
        assert TEST_REQUIREMENTS[name].specifier == BUILD_REQUIREMENTS["cuda-toolkit"].specifier


@pytest.mark.skipif(sys.platform != "linux", reason="torch requires cuda-toolkit only on Linux")
def test_the_build_uses_the_cuda_toolkit_that_torch_pins():
    (torch_floor,) = parse_requirements(PYPROJECT["project"]["dependencies"])["torch"].specifier
    torch = importlib.metadata.distribution("torch")
    if Version(torch.version) != Version(torch_floor.version):
        pytest.skip(f"requires the default build of torch {torch_floor.version}")
    (toolkit_pin,) = parse_requirements(torch.requires)["cuda-toolkit"].specifier
    assert toolkit_pin.version in BUILD_REQUIREMENTS["cuda-toolkit"].specifier
