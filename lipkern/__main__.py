"""Prints lipkern's versions and back ends, and checks its kernels on each device."""

import argparse
import importlib.metadata
import platform
import sys
import textwrap
from collections.abc import Sequence

import torch

from . import _C, __version__
from ._bench import overhead
from ._ops import backends
from ._self_check import CHECKS
from ._table import format_table


def _devices() -> dict[torch.device, str]:
    """Every device that torch can use, with its name."""
    devices = {torch.device("cpu"): platform.machine()}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = getattr(torch.get_device_module(accelerator), "get_device_name", lambda _: "-")
        for index in range(torch.accelerator.device_count()):
            devices[torch.device(accelerator.type, index)] = name(index)
    return devices


def _versions() -> str:
    versions = f"lipkern {__version__}, Python {platform.python_version()}"
    versions += f", torch {torch.__version__}"
    try:
        return f"{versions}, Triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:
        return versions


def _describe(devices: dict[torch.device, str]) -> str:
    threads = torch.get_num_threads() if _C.threaded else "1 (built without OpenMP)"
    rows = [
        [str(device), name, backends.backend(device), backends.spectral_backend(device)]
        for device, name in devices.items()
    ]
    lines = [
        _versions(),
        f"CPU instruction set: {_C.cpu_backend()} (LIPKERN_CPU may name any of "
        f"{', '.join(_C.cpu_backends())})",
        f"CPU threads: {threads}",
        "",
        format_table(["device", "name", "step, l1, linf", "l2"], rows, left=4),
    ]
    for device in devices:
        if device.type != "cpu" and (reason := backends.why_no_kernels(device)):
            lines += ["", f"{device} runs in plain PyTorch: {reason}"]
    return "\n".join(lines)


def _passes(device: torch.device) -> bool:
    failures = []
    for name, check in CHECKS.items():
        try:
            check(device)
        except Exception as error:
            failures.append(f"{name}: {type(error).__name__}: {error}")
    print(f"self-check on {device}: {'FAILED' if failures else 'passed'}", flush=True)
    for failure in failures:
        print(textwrap.indent(failure, "  "))
    return not failures


def _report(_: argparse.Namespace) -> int:
    devices = _devices()
    print(_describe(devices), end="\n\n", flush=True)
    failed = [device for device in devices if not _passes(device)]
    return 1 if failed else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m lipkern", description=__doc__)
    parser.add_argument("--version", action="version", version=f"lipkern {__version__}")
    parser.set_defaults(run=_report)
    summary = "measure what the optimiser step and each projection add to training a model"
    commands = parser.add_subparsers(title="commands")
    overhead.add_arguments(commands.add_parser("bench", help=summary, description=summary))
    options = parser.parse_args(arguments)
    return options.run(options)


if __name__ == "__main__":
    sys.exit(main())
