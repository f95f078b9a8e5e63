"""Compares techniques that keep a classifier 1-Lipschitz in ℓ2, by accuracy and training time.

    python -m reproductions.l2_accuracy [--networks 64 256 1024 cnn] [--techniques ...] [--seeds 3]

A number is the width of an MLP, certified at radius 0.5. The CNN sees images pooled to 14 × 14, and
is certified at 0.25. The technique "float16" is "nearest" in a GPU's arithmetic, and
"deel-torchlip" needs that package.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import lipkern
from examples.common.image_data import Split
from lipkern._bench.torch_clipping import make_torch_clipping
from lipkern.nn import GroupSort

from .common import certified_task as task
from .common.gpu_arithmetic import emulate_gpu_clipping
from .common.margin_training import MarginLoss, format_accuracy, train_one_cycle

METHODS = ("nearest", "rescale", "float16")
TECHNIQUES = (*METHODS, "eigh", "spectral_norm", "deel-torchlip")
LOSS = MarginLoss(scale=4, margin=0.5)


def build_cnn() -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out, stride in ((1, 32, 1), (32, 32, 2), (32, 32, 1), (32, 32, 1)):
        layers += [nn.Conv2d(fan_in, fan_out, 3, stride, 1), GroupSort()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def get_linear_factory(technique: str) -> Callable[[int, int], nn.Module]:
    if technique == "deel-torchlip":
        from deel.torchlip import SpectralLinear

        return SpectralLinear
    if technique == "spectral_norm":
        return lambda *sizes: nn.utils.parametrizations.spectral_norm(nn.Linear(*sizes))
    return nn.Linear


def make_projection(model: nn.Module, technique: str, example: Tensor) -> Callable[[], None]:
    """Also brings the model within its caps."""
    if technique not in (*METHODS, "eigh"):
        return lambda: None
    method = "rescale" if technique == "rescale" else "nearest"
    constraint = lipkern.Constraint(model, 1.0, p=2, method=method, example_input=example)
    constraint.project()
    if technique in METHODS:
        return constraint.project
    weights = [module.weight for module in model.modules() if isinstance(module, nn.Linear)]
    return make_torch_clipping(weights, [1.0] * len(weights), technique)


def run_task(
    network: str, technique: str, splits: list[Split], steps: int, seed: int
) -> tuple[Tensor, float, float]:
    """Returns the test set's radii, and the seconds of the training and of its projections."""
    torch.manual_seed(seed)
    training, test = splits
    example, start, durations = training.images[:1], time.perf_counter(), []
    model = (
        build_cnn()
        if network == "cnn"
        else task.build_mlp(int(network), get_linear_factory(technique))
    )
    project = make_projection(model, technique, example)

    def time_projection(*_: Any) -> None:
        durations.append(-time.perf_counter())
        project()
        durations[-1] += time.perf_counter()

    optimizer = (
        lipkern.optim.LangevinAdam(model.parameters(), sigma=0)
        if technique in METHODS
        else torch.optim.Adam(model.parameters(), fused=True)
    )
    optimizer.register_step_post_hook(time_projection)
    with emulate_gpu_clipping(technique == "float16"):
        train_one_cycle(model, optimizer, training, LOSS, steps)
    seconds = time.perf_counter() - start
    return task.certify_images(model, test, 2), seconds, sum(durations)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--networks", nargs="+", choices=("64", "256", "1024", "cnn"), default=["64", "256", "cnn"])
    add(
        "--techniques",
        nargs="+",
        choices=TECHNIQUES,
        default=TECHNIQUES[:-1],
        help="the CNN runs only with lipkern's",
    )
    add("--seeds", type=int, default=3, help="runs of each technique")
    add("--steps", type=int, default=1000)
    add("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    args = parser.parse_args()
    if args.seeds < 1 or args.steps < 1:
        parser.error("--seeds and --steps must be at least 1")
    try:
        splits = task.load_splits(args.data)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))

    pooled, rows = [Split(F.avg_pool2d(x, 2), y) for x, y in splits], []
    cases = [
        (n, technique)
        for n in args.networks
        for technique in args.techniques
        if n != "cnn" or technique in METHODS
    ]
    for network, technique in tqdm(cases, leave=False, disable=None):
        run_task("64", technique, splits, 1, 0)  # This keeps lazy imports out of the timings.
        run = functools.partial(
            run_task, network, technique, pooled if network == "cnn" else splits
        )
        radii, *seconds = zip(*(run(args.steps, seed) for seed in range(args.seeds)), strict=True)
        thresholds = 0, 0.25 if network == "cnn" else 0.5
        accuracies = [format_accuracy(torch.stack(radii), r) for r in thresholds]
        rows.append([network, technique, *accuracies, *(sum(s) / args.seeds for s in seconds)])
    header = ["Network", "Technique", "Clean, %", "Certified, %", "Training, s", "Projection, s"]
    print(tabulate(rows, header, "github", floatfmt=".1f"))


if __name__ == "__main__":
    main()
