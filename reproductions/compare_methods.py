"""Compares method="nearest" with method="rescale" on a classifier that is 1-Lipschitz in ℓ∞.

    python -m reproductions.compare_methods [--seeds 3] [--plot FILE]

An MLP with GroupSort activations trains on Fashion-MNIST with every layer capped at 1.
"""

import argparse
import math
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import Tensor, nn

import lipkern
from examples.common.image_data import Split

from .common import certified_task as task
from .common.margin_training import MarginLoss, format_accuracy, train_one_cycle

METHODS = ("nearest", "rescale")
WIDTH, RADIUS = 64, 2 / 255
LOSS = MarginLoss(scale=32, margin=0.05)


def train_model(data: Split, method: str, step_count: int, seed: int) -> nn.Sequential:
    torch.manual_seed(seed)
    model = task.build_mlp(WIDTH)
    optimizer = lipkern.optim.LangevinAdam(model.parameters(), sigma=0)
    constraint = lipkern.Constraint(model, 1.0, p=math.inf, method=method)
    constraint.project()
    constraint.attach(optimizer)
    train_one_cycle(model, optimizer, data, LOSS, step_count)
    return model


def save_plot(radii: dict[str, Tensor], path: Path) -> None:
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes, grid = figure.subplots(), torch.linspace(0, 16, 129)
    for method, values in radii.items():
        accuracies = [100 * (values > radius / 255).float().mean() for radius in grid]
        axes.plot(grid, accuracies, label=f'method="{method}"')
    axes.set(xlabel="ℓ∞ radius × 255", ylabel="certified test accuracy (%)", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--plot", type=Path, help="where to save certified accuracy by radius")
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("--seeds must be at least 2, and --steps at least 1")
    try:
        training, test = task.load_splits(args.data)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))

    train_model(training, METHODS[0], 1, 0)  # This keeps lazy imports out of the timings.
    radii, rows = {}, []
    for method in METHODS:
        start = time.perf_counter()
        models = [train_model(training, method, args.steps, seed) for seed in range(args.seeds)]
        seconds = (time.perf_counter() - start) / args.seeds
        radii[method] = torch.stack(
            [task.certify_images(model, test, math.inf) for model in models]
        )
        accuracies = [format_accuracy(radii[method], radius) for radius in (0, RADIUS)]
        rows.append([method, *accuracies, seconds])
    header = ["method", "clean (%)", "certified at 2/255 (%)", "training (s)"]
    print(tabulate(rows, header, floatfmt=".1f"))
    if args.plot:
        save_plot(radii, args.plot)


if __name__ == "__main__":
    main()
