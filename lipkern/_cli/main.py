"""Prints lipkern's versions and back ends, and checks its kernels on each device."""

import argparse
import importlib.metadata
import platform
import textwrap
from collections.abc import Sequence

import torch

from .. import _C, __version__
from .._backends import dispatch
from .._bench import overhead
from .._utils.table import format_table
from .self_check import CHECKS


def _list_devices() -> dict[torch.device, str]:
    """Returns every device that torch can use, with its name."""
    devices = {torch.device("cpu"): platform.machine()}
    if accelerator := torch.accelerator.current_accelerator(check_available=True):
        name = getattr(torch.get_device_module(accelerator), "get_device_name", lambda _: "-")
        for index in range(torch.accelerator.device_count()):
            devices[torch.device(accelerator.type, index)] = name(index)
    return devices


def _format_versions() -> str:
    versions = f"lipkern {__version__}, Python {platform.python_version()}"
    versions += f", torch {torch.__version__}"
    try:
        return f"{versions}, Triton {importlib.metadata.version('triton')}"
    except importlib.metadata.PackageNotFoundError:
        return versions


def _format_devices(devices: dict[torch.device, str]) -> str:
    threads = torch.get_num_threads() if _C.has_openmp else "1 (built without OpenMP)"
    rows = [
        [str(device), name, dispatch.get_backend(device), dispatch.get_spectral_backend(device)]
        for device, name in devices.items()
    ]
    lines = [
        _format_versions(),
        f"CPU instruction set: {_C.get_cpu_backend()} (LIPKERN_CPU may name any of "
        f"{', '.join(_C.list_cpu_backends())})",
        f"CPU threads: {threads}",
        "",
        format_table(["device", "name", "step, l1, linf", "l2"], rows, left=4),
    ]
    for device in devices:
        if device.type != "cpu" and (reason := dispatch.get_fallback_reason(device)):
            lines += ["", f"{device} runs in plain PyTorch: {reason}"]
    return "\n".join(lines)


def _run_checks(device: torch.device) -> bool:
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


def _print_report(_: argparse.Namespace) -> int:
    devices = _list_devices()
    print(_format_devices(devices), end="\n\n", flush=True)
    failed = [device for device in devices if not _run_checks(device)]
    return 1 if failed else 0


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m lipkern", description=__doc__)
    parser.add_argument("--version", action="version", version=f"lipkern {__version__}")
    parser.set_defaults(run=_print_report)
    summary = "measure what the optimiser step and each projection add to training a model"
    commands = parser.add_subparsers(title="commands")
    overhead.add_arguments(commands.add_parser("bench", help=summary, description=summary))
    options = parser.parse_args(arguments)
    return options.run(options)
