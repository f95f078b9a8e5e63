"""Builds lipkern._C with ninja. The module does not link to torch, so torch is not needed here."""

import importlib.util
import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zlib
from pathlib import Path
from typing import override

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE_DIRECTORY = Path(__file__).resolve().parent / "csrc"
CXX_STANDARD = "-std=c++20"

# In ascending order, and linked in this order after the baseline: where objects share an inline
# function, the linker keeps the first copy, which must be the one that runs on every CPU.
X86_INSTRUCTION_SETS = {
    "avx2": ["-mavx2", "-mfma", "-mf16c"],
    "avx512": ["-mfma", *(f"-mavx512{x}" for x in ("f", "dq", "bw", "vl"))],
}

GCC_KERNEL_FLAGS = [
    # These two passes serialise the kernels' interleaved dependency chains.
    "-fno-tree-ter",
    "-fno-schedule-insns2",
    # These two duplicate code that the kernels spend no time in.
    "-fno-ipa-cp-clone",
    "--param=vect-epilogues-nomask=0",
]

# Code for x.0 also runs on x.6 and x.9; other GPUs compile the PTX when it is first loaded.
DEFAULT_ARCHITECTURES = "7.5+PTX 8.0 9.0 10.0 12.0"


class CudaBuildError(SystemExit):
    """A failure that a CPU-only build can avoid."""

    def __init__(self, message: str) -> None:
        super().__init__(f"lipkern: {message}. To build without CUDA kernels, set LIPKERN_CUDA=0.")


def find_package_directories(name: str) -> list[Path]:
    spec = importlib.util.find_spec(name)
    return [Path(path) for path in spec.submodule_search_locations or ()] if spec else []


def find_compiler() -> list[str]:
    command = os.environ.get("CXX", "").strip() or "c++"
    compiler = shlex.split(command)
    if not shutil.which(compiler[0]):
        raise SystemExit(f"lipkern: {command} was not found: install a C++ compiler, or set CXX")
    return compiler


def list_instruction_sets(compiler: list[str]) -> dict[str, list[str]]:
    """The flags of each instruction set of the compiler's target, whichever CPU runs the build."""
    target = subprocess.run([*compiler, "-dumpmachine"], capture_output=True, text=True).stdout
    return {"baseline": []} | (X86_INSTRUCTION_SETS if target.startswith("x86_64") else {})


def find_cuda_home() -> Path | None:
    if sys.platform != "linux" or os.environ.get("LIPKERN_CUDA") == "0":
        return None
    if cuda_home := os.environ.get("CUDA_HOME"):
        if not (Path(cuda_home) / "bin/nvcc").exists():
            raise CudaBuildError(f"CUDA_HOME={cuda_home} has no bin/nvcc: correct it or unset it")
        return Path(cuda_home)
    for directory in find_package_directories("nvidia"):
        if (directory / "cu13/bin/nvcc").exists():
            return directory / "cu13"
    raise CudaBuildError("nvcc was not found: set CUDA_HOME to a CUDA toolkit")


def list_gpu_codes(nvcc: Path) -> list[str]:
    try:
        return subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    except (OSError, subprocess.CalledProcessError) as error:
        raise CudaBuildError(f"{nvcc} does not run ({error})") from error


def make_architecture_flag(nvcc: Path) -> str:
    """Compiles every target from the oldest one's PTX: the kernels use no newer feature."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST") or DEFAULT_ARCHITECTURES
    supported_codes = list_gpu_codes(nvcc)
    capabilities, embed_ptx = set(), False
    for entry in re.split(r"[ ;,]+", requested.strip(" ;,")):
        match = re.fullmatch(r"(\d+)\.(\d)[af]?(\+PTX)?", entry)
        if not match:
            raise CudaBuildError(
                f"TORCH_CUDA_ARCH_LIST: expected entries like 8.6+PTX, got {entry!r}"
            )
        embed_ptx = embed_ptx or bool(match[3])
        if f"sm_{match[1]}{match[2]}" in supported_codes and int(match[1]) >= 7:
            capabilities.add(int(match[1] + match[2]))
        else:
            print(f"lipkern: {nvcc} cannot build for {entry}; skipping it", file=sys.stderr)
    if not capabilities:
        raise CudaBuildError(f"TORCH_CUDA_ARCH_LIST={requested} names no GPU that {nvcc} supports")
    ptx_code = f"compute_{min(capabilities)}"
    codes = [f"sm_{capability}" for capability in sorted(capabilities)] + [ptx_code] * embed_ptx
    return f"-gencode=arch={ptx_code},code=[{','.join(codes)}]"


def prepare_host_compiler(compiler: list[str], build_directory: Path) -> str:
    """The executable for nvcc's -ccbin, which accepts no launcher or arguments, unlike CXX."""
    if executable := os.environ.get("NVCC_CCBIN"):
        return executable
    if len(compiler) == 1:
        return compiler[0]
    script = f'#!/bin/sh\nexec {shlex.join(compiler)} "$@"\n'
    # The checksum changes nvcc's command line with CXX, so that ninja recompiles.
    wrapper = build_directory / f"host-compiler-{zlib.crc32(script.encode()):08x}"
    wrapper.write_text(script)
    wrapper.chmod(0o755)
    return str(wrapper)


def probe_flags(compiler: list[str], flags: list[str]) -> list[str]:
    """`flags` if `compiler` supports them, otherwise an empty list."""
    command = [*compiler, *flags, "-Werror", "-x", "c++", "-", "-o", os.devnull]
    result = subprocess.run(command, input=b"int main() {}", capture_output=True)
    return flags if result.returncode == 0 else []


def format_command(command: list[str]) -> str:
    return ninja.escape(shlex.join(command))


def write_translation_unit(path: Path, sources: list[Path]) -> None:
    """One file that includes `sources`, so that the headers that they share are compiled once."""
    text = "".join(f'#include "{source}"\n' for source in sources)
    if not path.exists() or path.read_text() != text:  # A newer file would be recompiled.
        path.write_text(text)


def write_ninja_file(build_directory: Path, cuda_home: Path | None) -> None:
    compiler = find_compiler()
    warnings_are_errors = os.environ.get("LIPKERN_WERROR") == "1"
    host_flags = ["-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra"]
    host_flags += ["-Werror"] * warnings_are_errors
    openmp_flags = probe_flags(compiler, ["-fopenmp"]) or ["-Wno-unknown-pragmas"]
    cxx_command = [*compiler, CXX_STANDARD, *host_flags, *openmp_flags]
    cxx_command += ["-fno-math-errno", "-ffp-contract=fast"]
    include_directories = [sysconfig.get_path("include"), pybind11.get_include()]
    include_directories += [path / "include" for path in find_package_directories("tvm_ffi")]
    binding_command = [*cxx_command, "-O2", *(f"-isystem{path}" for path in include_directories)]
    binding_command += ["-DLK_WITH_CUDA"] * bool(cuda_home)
    link_command = [*compiler, "-shared", *openmp_flags]
    link_command += ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-s"]
    libraries = []

    # Each translation unit's file name, its source directories, and its command.
    units = {"bindings.cpp": (["bindings", "plan"], binding_command)}
    if cuda_home:
        nvcc = cuda_home / "bin/nvcc"
        nvcc_command = [str(nvcc), f"-ccbin={prepare_host_compiler(compiler, build_directory)}"]
        nvcc_command += [CXX_STANDARD, "-O3", make_architecture_flag(nvcc), "--threads=0"]
        nvcc_command += ["-Xfatbin=-compress-all", f"-Xcompiler={','.join(host_flags)}"]
        nvcc_command += ["-Werror=all-warnings"] * warnings_are_errors
        units["cuda.cu"] = (["cuda"], nvcc_command)
        # A static, hidden runtime loads without a driver and cannot conflict with torch's copy.
        libraries = [f"-L{cuda_home}/lib64", f"-L{cuda_home}/lib", "-lcudart_static"]
        libraries += ["-ldl", "-lrt", "-pthread", "-Wl,--exclude-libs,ALL"]
    kernel_command = [*cxx_command, "-O3", *probe_flags(compiler, GCC_KERNEL_FLAGS)]
    for name, flags in list_instruction_sets(compiler).items():
        units[f"{name}.cpp"] = (["cpu"], [*kernel_command, *flags, f"-DLK_ISA={name}"])

    with (build_directory / "build.ninja").open("w") as file:
        writer = ninja.Writer(file)
        objects = []
        for file_name, (directories, command) in units.items():
            unit = build_directory / file_name
            sources = [SOURCE_DIRECTORY.glob(f"{name}/*{unit.suffix}") for name in directories]
            write_translation_unit(unit, sorted(itertools.chain(*sources)))
            line = f"{format_command(command)} -MD -MF $out.d -c $in -o $out"
            writer.rule(unit.stem, line, depfile="$out.d", deps="gcc")
            objects += writer.build(f"{unit.stem}.o", unit.stem, file_name)
        line = f"{format_command(link_command)} $in {format_command(libraries)} -o $out"
        writer.rule("link", line)
        writer.build("module.so", "link", objects)


def run_ninja(build_directory: Path, cuda_home: Path | None) -> None:
    job_flags = [f"-j{job_count}"] if (job_count := os.environ.get("MAX_JOBS")) else []
    executable = shutil.which("ninja", path=ninja.BIN_DIR) or "ninja"
    if subprocess.call([executable, "-C", build_directory, *job_flags]) == 0:
        return
    message = "the build failed, with the compiler errors above"
    if cuda_home:
        raise CudaBuildError(
            f"{message}. If they come from {cuda_home}/bin/nvcc, set CXX or NVCC_CCBIN to a host "
            "compiler that it supports, or CUDA_HOME to another toolkit"
        )
    raise SystemExit(f"lipkern: {message}")


class NinjaBuild(build_ext):
    @override
    def build_extension(self, ext: Extension) -> None:
        build_directory, cuda_home = Path(self.build_temp).resolve(), find_cuda_home()
        build_directory.mkdir(parents=True, exist_ok=True)
        write_ninja_file(build_directory, cuda_home)
        run_ninja(build_directory, cuda_home)

        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(build_directory / "module.so", target)


setup(ext_modules=[Extension("lipkern._C", sources=[])], cmdclass={"build_ext": NinjaBuild})
