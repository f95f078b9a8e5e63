"""The timing data files: an environment, and one line for each row.

A row has `case`, which identifies it, `commit`, and `timings`, which maps each way to its median
in microseconds and its spread (half the interquartile range, over the median).
"""

import json
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import torch

import lipkern
from lipkern._backends.dispatch import get_backend
from lipkern._bench.timing import Timing

ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = ROOT / "docs" / "data" / "timings"
LIPKERN, BARE_ADAM = "lipkern", "bare_adam"
UNTRANSPOSED = "linear"
PLAIN = "plain"
"""A model without the feature, whose time is subtracted from the others'."""

type Row = dict[str, Any]


def get_environment(device: torch.device) -> dict[str, Any]:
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


def get_commit() -> str:
    """`LIPKERN_COMMIT` names it for a copy of the source that has no git metadata."""
    if commit := os.environ.get("LIPKERN_COMMIT"):
        return commit
    try:
        command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
        return subprocess.check_output(command, cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


class ResultFile:
    """Saves after each row. A row replaces an earlier one of the same case."""

    def __init__(self, path: Path, environment: dict[str, Any]) -> None:
        self.path, self.environment, self.commit = path, environment, get_commit()
        data = json.loads(path.read_text()) if path.exists() else {}
        if data.get("environment", environment) != environment:
            raise ValueError(
                f"{path} has the environment {data['environment']}, but this run has "
                f"{environment}: delete it, or pass another --output"
            )
        self.rows: list[Row] = data.get("rows", [])
        path.parent.mkdir(parents=True, exist_ok=True)

    def save_row(self, case: dict[str, Any], timings: dict[str, Timing]) -> None:
        values = {way: [round(1e6 * t.median, 2), round(t.spread, 3)] for way, t in timings.items()}
        index = next((i for i, row in enumerate(self.rows) if row["case"] == case), len(self.rows))
        self.rows[index : index + 1] = [{"case": case, "commit": self.commit, "timings": values}]
        rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in self.rows)
        environment, temporary = json.dumps(self.environment), self.path.with_suffix(".tmp")
        temporary.write_text(f'{{"environment": {environment}, "rows": [\n{rows}\n]}}\n')
        temporary.replace(self.path)
        print(*case.values(), {way: median for way, (median, _) in values.items()}, flush=True)


def load_results(directory: Path) -> dict[str, dict[str, Any]]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))}


def get_fastest_baseline(row: Row) -> str | None:
    ways = [way for way in row["timings"] if way not in (LIPKERN, BARE_ADAM, PLAIN, UNTRANSPOSED)]
    return min(ways, key=row["timings"].__getitem__, default=None)
