"""The commands that setup.py runs and the errors that it reports, with fake compilers."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD_VARIABLES = ("CXX", "CUDA_HOME", "NVCC_CCBIN", "TORCH_CUDA_ARCH_LIST", "LIPKERN_CUDA")

FAKE_COMPILER = """
[ "$1" = -dumpmachine ] && exec echo "${TARGET:-x86_64}-linux-gnu"
echo "${0##*/} $*" >>"$COMMAND_LOG"
while [ $# -gt 0 ]; do
  [ "$1" = -o ] && : >"$2"
  shift
done
"""
# Like nvcc, it runs one executable as the host compiler: gcc, unless -ccbin names another.
FAKE_NVCC = """
[ "$1" = --list-gpu-code ] && exec echo sm_75 sm_80 sm_86 sm_90 sm_100 sm_120
host_compiler=gcc
for argument; do
  case $argument in -ccbin=*) host_compiler=${argument#-ccbin=} ;; esac
done
exec "$host_compiler" "$@"
"""
FAILURE = "exit 1"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CUDA build requires Linux")


class FakeToolchain:
    def __init__(self, directory):
        self.directory = directory
        self.log_path = directory / "commands.log"
        (directory / "bin").mkdir()
        self.write_program("nvcc", FAKE_NVCC)
        self.write_program("gcc", FAILURE)
        self.write_program("ccache", 'exec "$@"')
        for name in ("c++", "clang++"):
            self.write_program(name, FAKE_COMPILER)

    def write_program(self, name, script):
        path = self.directory / "bin" / name
        path.write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)

    def run_build(self, **variables):
        environment = {k: v for k, v in os.environ.items() if k not in BUILD_VARIABLES}
        environment["PATH"] = f"{self.directory}/bin:{environment['PATH']}"
        environment |= {"CUDA_HOME": self.directory, "COMMAND_LOG": self.log_path, **variables}
        command = [sys.executable, "setup.py", "build_ext"]
        command += [f"--build-{name}={self.directory / name}" for name in ("lib", "temp")]
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    def get_commands(self, source_pattern):
        """The logged commands that compile a source matching `source_pattern`."""
        commands = map(shlex.split, self.log_path.read_text().splitlines())
        return [
            command
            for command in commands
            if "-c" in command and any(x.match(source_pattern) for x in self.list_sources(command))
        ]

    def list_sources(self, command):
        """The files that the command's translation unit includes."""
        text = (self.directory / "temp" / command[-3]).read_text()
        return [Path(name) for name in re.findall(r'#include "(.*)"', text)]


@pytest.fixture
def toolchain(tmp_path):
    return FakeToolchain(tmp_path)


@pytest.mark.parametrize(
    ("variables", "expected_prefix"),
    [
        ({}, ["c++"]),
        ({"CXX": ""}, ["c++"]),
        ({"CXX": "clang++"}, ["clang++"]),
        ({"CXX": "ccache clang++"}, ["clang++"]),
        ({"CXX": "clang++ --sysroot=/sysroot"}, ["clang++", "--sysroot=/sysroot"]),
        ({"CXX": "c++", "NVCC_CCBIN": "clang++"}, ["clang++"]),
    ],
    ids=str,
)
def test_nvcc_uses_the_selected_host_compiler(toolchain, variables, expected_prefix):
    result = toolchain.run_build(**variables)
    assert result.returncode == 0, result.stdout + result.stderr
    commands = toolchain.get_commands("*.cu")
    assert commands
    assert all(command[: len(expected_prefix)] == expected_prefix for command in commands)


def test_every_source_is_compiled(toolchain):
    assert toolchain.run_build().returncode == 0
    sources = {path for path in ROOT.glob("csrc/**/*") if path.suffix in (".cpp", ".cu")}
    commands = toolchain.get_commands("*")
    assert {path for command in commands for path in toolchain.list_sources(command)} == sources


@pytest.mark.parametrize(
    ("target", "expected"), [("x86_64", ["avx2", "avx512", "baseline"]), ("aarch64", ["baseline"])]
)
def test_the_instruction_sets_are_those_of_the_compilers_target(toolchain, target, expected):
    assert toolchain.run_build(TARGET=target).returncode == 0
    flags = [flag for command in toolchain.get_commands("cpu/*") for flag in command]
    assert sorted(re.findall(r"-DLK_ISA=(\w+)", " ".join(flags))) == expected


def test_a_build_without_a_gpu_has_machine_code_for_each_architecture(toolchain):
    """Drivers that are older than the toolkit run machine code, but cannot compile its PTX."""
    assert toolchain.run_build(CUDA_VISIBLE_DEVICES="").returncode == 0
    (command,) = toolchain.get_commands("*.cu")
    assert "-gencode=arch=compute_75,code=[sm_75,sm_80,sm_90,sm_100,sm_120,compute_75]" in command


@pytest.mark.parametrize("directory", ["bindings", "plan", "cpu", "cuda"])
def test_only_the_binding_layers_get_the_python_headers(toolchain, directory):
    assert toolchain.run_build().returncode == 0
    commands = toolchain.get_commands(f"{directory}/*")
    assert commands
    for command in commands:
        assert "-std=c++20" in command
        has_python_headers = f"-isystem{sysconfig.get_path('include')}" in command
        assert has_python_headers == (directory in ("bindings", "plan"))


@pytest.mark.parametrize(
    ("broken_program", "variables", "expected_text"),
    [
        ("clang++", {"NVCC_CCBIN": "clang++"}, "set CXX or NVCC_CCBIN"),
        ("nvcc", {}, "nvcc does not run"),
        (None, {"CUDA_HOME": "/missing"}, "CUDA_HOME=/missing has no bin/nvcc"),
        (None, {"TORCH_CUDA_ARCH_LIST": "6.1"}, "TORCH_CUDA_ARCH_LIST=6.1 names no GPU"),
        (None, {"TORCH_CUDA_ARCH_LIST": "Hopper"}, "got 'Hopper'"),
    ],
    ids=["host compiler", "nvcc", "CUDA_HOME", "unsupported architecture", "invalid architecture"],
)
def test_a_cuda_failure_names_a_remedy_that_works(
    toolchain, broken_program, variables, expected_text
):
    if broken_program:
        toolchain.write_program(broken_program, FAILURE)
    result = toolchain.run_build(**variables)
    assert result.returncode != 0
    last_line = result.stderr.splitlines()[-1]
    assert expected_text in last_line
    assert "LIPKERN_CUDA=0" in last_line
    assert toolchain.run_build(**variables, LIPKERN_CUDA="0").returncode == 0


def test_a_cpu_only_failure_does_not_mention_cuda(toolchain):
    toolchain.write_program("c++", FAILURE)
    result = toolchain.run_build(LIPKERN_CUDA="0")
    assert result.returncode != 0
    assert "the build failed" in result.stderr
    assert "LIPKERN_CUDA" not in result.stderr


def test_a_missing_compiler_is_named(toolchain):
    result = toolchain.run_build(CXX="missing-c++")
    assert result.returncode != 0
    assert "missing-c++ was not found" in result.stderr.splitlines()[-1]
