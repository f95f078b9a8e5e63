"""`python -m lipkern bench`: what the step and each projection add to training a model."""

import argparse
import json
import math
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from .. import __version__
from .._backends.dispatch import get_backend
from .._layers.input_sizes import call_model
from .._utils.compat import tree_leaves, tree_map_only
from .._utils.table import format_table
from .models import MODELS
from .timing import Call, time_calls
from .torch_projections import is_eager, list_projection_implementations, make_torch_projection
from .torch_steps import STEP_IMPLEMENTATIONS, make_torch_step
from .workload import METHODS, OPTIMIZERS, Workload

_NORMS = {"l1 projection": 1, "l2 projection": 2, "linf projection": math.inf}
_PASSES = "forward and backward"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        default="mnist_net",
        help=f"one of {', '.join(MODELS)}; or module:function, where the function takes no "
        "arguments and returns (model, a batch of input)",
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--optimizer", default="Adam", choices=OPTIMIZERS)
    parser.add_argument("--method", default=METHODS[0], choices=METHODS, help="of the projections")
    parser.add_argument("--batch", type=int, help="for a built-in model; by default its paper's")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.set_defaults(run=run)


def _load_model(name: str, batch: int | None) -> tuple[nn.Module, Any]:
    if name in MODELS:
        if batch is not None and batch < 1:
            raise ValueError(f"--batch must be positive, got {batch}")
        build, (default_batch, *shape) = MODELS[name]
        return build(), torch.randn(batch or default_batch, *shape)
    if ":" not in name:
        raise ValueError(f"the model must be module:function or one of {', '.join(MODELS)}")
    if batch is not None:
        raise ValueError("--batch is for built-in models; your function returns its own batch")
    result = pkgutil.resolve_name(name)()
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], nn.Module)):
        raise ValueError(f"{name} must return (model, input), got {type(result).__name__}")
    return result


def _make_passes(model: nn.Module, batch: Any) -> Call:
    def call() -> None:
        model.zero_grad()
        outputs = [x for x in tree_leaves(call_model(model, batch)) if isinstance(x, Tensor)]
        torch.autograd.backward([x.square().mean() for x in outputs if x.requires_grad])

    return call


def measure_overhead(
    model: nn.Module, batch: Any, optimizer: str, method: str, device: torch.device
) -> list[dict[str, Any]]:
    """One row for each part of a training step, in seconds."""
    rows: list[dict[str, Any]] = []
    for part in tqdm([_PASSES, "optimiser step", *_NORMS], leave=False, disable=None):
        if part == _PASSES:
            seconds = time_calls({part: _make_passes(model, batch)}, device, max_time=1)[part]
            model.zero_grad()
            rows.append({"part": part, "lipkern": seconds, "torch": seconds})
            continue
        if part in _NORMS:
            workload = Workload(model, batch, _NORMS[part], method)
            constraint = workload.make_constraint()
            # Sorting is always slower than the other implementations.
            names = [x for x in list_projection_implementations(workload) if "sort" not in x]
            calls = {x: make_torch_projection(workload, x) for x in filter(is_eager, names)}
            times = time_calls(
                {"lipkern": constraint.project, **calls}, device, workload.make_reset()
            )
        else:
            workload = Workload(model, batch, method="rescale")
            names = list(filter(is_eager, STEP_IMPLEMENTATIONS))
            calls = {x: make_torch_step(workload.clone(), x, optimizer) for x in names}
            times = time_calls(
                {"lipkern": workload.make_optimizer(optimizer).step, **calls}, device
            )
        seconds = times.pop("lipkern")
        rows.append({"part": part, "lipkern": seconds, "torch": min(times.values())})

    for side in ("lipkern", "torch"):
        unprojected = rows[0][side] + rows[1][side]
        for row in rows:
            total = unprojected + (row[side] if row["part"] in _NORMS else 0)
            row[f"{side}_share"] = row[side] / total
    return rows


def run(options: argparse.Namespace) -> int:
    try:
        device = torch.empty(0, device=options.device).device
        if options.json and not options.json.parent.is_dir():
            raise ValueError(f"--json: there is no directory {options.json.parent}")
        model, batch = _load_model(options.model, options.batch)
    except (AssertionError, AttributeError, ImportError, RuntimeError, ValueError) as error:
        print(f"python -m lipkern bench: {error}", file=sys.stderr)
        return 2
    batch = tree_map_only(Tensor, lambda x: x.to(device), batch)
    rows = measure_overhead(model.to(device), batch, options.optimizer, options.method, device)

    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    threads = torch.get_num_threads()
    print(
        f"{options.model}, Langevin{options.optimizer}, {options.method}, on {device_name}", end=" "
    )
    print(f"({get_backend(device)}, {threads} threads)\n")
    cells = [
        [
            row["part"],
            *(f"{1e3 * row['lipkern']:,.3f}", f"{row['lipkern_share']:.2%}"),
            *(f"{1e3 * row['torch']:,.3f}", f"{row['torch_share']:.2%}"),
            "" if row["part"] == _PASSES else f"{row['torch'] / row['lipkern']:.1f}x",
        ]
        for row in rows
    ]
    print(format_table(["", "lipkern, ms", "share", "PyTorch, ms", "share", "speed-up"], cells))
    print("\nA share is of one training step. Every cap binds, which is the most that it can cost.")
    print("PyTorch is the fastest implementation without torch.compile.")
    print("Its l2 projection of a convolutional model is 4 power iterations, which bound no norm.")
    if options.json:
        settings = {
            "model": options.model,
            "optimizer": options.optimizer,
            "method": options.method,
        }
        versions = {
            "lipkern": __version__,
            "torch": torch.__version__,
            "backend": get_backend(device),
        }
        result = {
            **settings,
            **versions,
            "device": device_name,
            "threads": threads,
            "seconds": rows,
        }
        options.json.write_text(json.dumps(result, indent=2) + "\n")
    return 0
