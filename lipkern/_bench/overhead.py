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
from .torch_projections import make_eager_projections
from .torch_steps import make_eager_step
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
    parser.add_argument(
        "--method", default=METHODS[0], choices=METHODS, help="the projection method"
    )
    parser.add_argument(
        "--batch", type=int, help="a built-in model's batch size (default: its paper's)"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.set_defaults(run=_run_benchmark)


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
    """Returns one row for each part of a training step, in seconds."""
    seconds = time_calls({_PASSES: _make_passes(model, batch)}, device, max_time=1)[_PASSES]
    model.zero_grad()
    rows: list[dict[str, Any]] = [{"part": _PASSES, "lipkern": seconds, "torch": seconds}]
    for part in tqdm(["optimiser step", *_NORMS], leave=False, disable=None):
        if part in _NORMS:
            workload = Workload(model, batch, _NORMS[part], method)
            call, setup = workload.make_constraint().project, workload.make_reset()
            baselines = make_eager_projections(workload)
        else:
            workload = Workload(model, batch, method="rescale")
            call, setup = workload.make_optimizer(optimizer).step, None
            baselines = {
                name: make_eager_step(workload.clone(), name == "foreach", optimizer)
                for name in ("loop", "foreach")
            }
        times = time_calls({"lipkern": call, **baselines}, device, setup)
        rows.append({"part": part, "lipkern": times.pop("lipkern"), "torch": min(times.values())})

    for side in ("lipkern", "torch"):
        unprojected = rows[0][side] + rows[1][side]
        for row in rows:
            total = unprojected + (row[side] if row["part"] in _NORMS else 0)
            row[f"{side}_share"] = row[side] / total
    return rows


def _run_benchmark(options: argparse.Namespace) -> int:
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
    backend, threads = get_backend(device), torch.get_num_threads()
    settings = f"{options.model}, Langevin{options.optimizer}, {options.method}"
    print(f"{settings}, on {device_name} ({backend}, {threads} threads)\n")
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
        result = {key: vars(options)[key] for key in ("model", "optimizer", "method")}
        result |= {"lipkern": __version__, "torch": torch.__version__, "backend": backend}
        result |= {"device": device_name, "threads": threads, "seconds": rows}
        options.json.write_text(json.dumps(result, indent=2) + "\n")
    return 0
