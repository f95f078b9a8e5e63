"""The description of the machine and the commit in the JSON. It has no host name and no path."""

import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

import lipkern
from lipkern._backends.dispatch import get_backend


def get_machine_info(device: torch.device) -> dict[str, Any]:
    cpu_info = Path("/proc/cpuinfo")
    match = cpu_info.exists() and re.search(r"model name\s*: (.*)", cpu_info.read_text())
    return {
        "cpu": match[1] if match else platform.machine(),
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "backend": get_backend(device),
        "threads": torch.get_num_threads(),
        "lipkern": lipkern.__version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
    }


def get_commit_info() -> dict[str, Any]:
    """`LIPKERN_COMMIT` names the commit for a copy of the source that has no git metadata."""
    if commit := os.environ.get("LIPKERN_COMMIT"):
        return {"id": commit}
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return {
            "id": subprocess.check_output(command, cwd=Path(__file__).parent, text=True).strip()
        }
    except (OSError, subprocess.CalledProcessError):
        return {"id": "unknown"}
