"""Compiles C++ for the tests. Objects and binaries are cached by content in build/emulator."""

import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

ROOT = Path(__file__).resolve().parents[1]
CSRC = ROOT / "csrc"
CACHE = ROOT / "build/emulator"
COMPILER = shlex.split(os.environ.get("CXX", "c++"))


def _run_compiler(options, inputs, headers=()):
    """Returns the output's path. The lock lets pytest's workers share one compilation."""
    digest = hashlib.sha256(repr(COMPILER + options).encode())
    for path in [*inputs, *headers]:
        digest.update(path.read_bytes())
    CACHE.mkdir(parents=True, exist_ok=True)
    target = CACHE / digest.hexdigest()[:16]
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            temporary_path = target.with_suffix(".tmp")
            language = ["-xc++"] if "-c" in options else []
            command = [*COMPILER, *language, *inputs, *options, "-o", temporary_path]
            subprocess.run(command, check=True)
            temporary_path.rename(target)
    return target


def build_binary(sources, compile_flags, link_flags, include_directories=()):
    """Compiles `sources` in parallel, links them in their order, and returns the binary's path."""
    if sys.platform != "linux" or not shutil.which(COMPILER[0]):
        pytest.skip("needs Linux and a C++ compiler")
    directories = [*include_directories, CSRC]
    options = ["-c", "-std=c++20", "-pthread", "-Wall", "-Wextra", *compile_flags]
    options += [f"-I{directory}" for directory in directories]

    def compile_source(source):
        roots, patterns = (source.parent, *directories), ("*.h", "cpu/*.cpp")
        included = [
            x for root in roots for pattern in patterns for x in sorted(root.rglob(pattern))
        ]
        return _run_compiler(options, [source], included)

    with ThreadPoolExecutor(len(sources)) as pool:
        objects = list(pool.map(compile_source, sources))
    return _run_compiler(["-pthread", *link_flags], objects)
