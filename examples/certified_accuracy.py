"""Trains a capped classifier on Fashion-MNIST, and plots its certified accuracy against the radius.

    python examples/certified_accuracy.py [--norm 2 | inf] [--epochs 5] [--plot FILE]

An MLP with GroupSort activations trains with a margin loss, as common/certified_training.py
describes. `Certificate.compute_radii` gives each test image a radius, and PGD then attacks the
images. A ReLU network of the same size, with no cap and plain cross-entropy, is the comparison.
Radii are for pixels from 0 to 1.
"""

import argparse
import math
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.nn.functional as F
from common import certified_task as task
from common import certified_training as recipe
from common.certified_attack import find_robust_images
from common.image_data import Split, load_digits
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from tabulate import tabulate
from torch import nn
from tqdm import tqdm

import lipkern

NORM_NAMES = {2: "ℓ2", math.inf: "ℓ∞"}
# The table's radii are these multiples of the target radius.
RADIUS_FACTORS = (0, 0.5, 1, 2)


def train_uncapped(data: Split, batch_size: int, progress: Iterable[float]) -> nn.Module:
    model = recipe.build_classifier(data.images, nn.ReLU)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    recipe.run_schedule(model, optimizer, F.cross_entropy, data, batch_size, progress)
    return model.eval()


def report_accuracy(
    name: str, model: nn.Module, test: Split, p: float, radius: float, axes: Axes
) -> None:
    """Prints and plots the certified accuracy and the accuracy under attack."""
    certificate = lipkern.certify(model, test.images[:1], p)
    radii, rows = task.compute_correct_radii(certificate, model, test), []
    for size in tqdm([factor * radius for factor in RADIUS_FACTORS], desc="attack", leave=False):
        is_certified, is_robust = radii > size, find_robust_images(model, test, size, p)
        if (is_certified & ~is_robust).any():
            raise RuntimeError(f"the attack changed a prediction that is certified for {size:g}")
        rows.append([size, *(100 * x.float().mean().item() for x in (is_certified, is_robust))])
    header = ["radius", "certified (%)", "under attack (%)"]
    print(f"\n{name}\n{certificate}\n\n{tabulate(rows, header, floatfmt=('.3g', '.1f', '.1f'))}")

    grid = torch.linspace(0, 3 * radius, 200)
    curve = 100 * (radii > grid[:, None]).float().mean(1)
    (line,) = axes.plot(grid, curve, label=f"{name}: certified")
    sizes, _, attacked = zip(*rows, strict=True)
    axes.plot(sizes, attacked, "o:", color=line.get_color(), label=f"{name}: under attack")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    source.add_argument("--digits", action="store_true", help="use scikit-learn's small digits")
    parser.add_argument("--norm", type=float, choices=NORM_NAMES, default=2, help="the radius's p")
    parser.add_argument("--radius", type=float, help="the target (default: 0.5 in ℓ2, 2/255 in ℓ∞)")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, default=Path("certified_accuracy.png"))
    args = parser.parse_args()
    p, settings = args.norm, recipe.DEFAULT_SETTINGS[args.norm]
    radius = recipe.TARGET_RADII[p] if args.radius is None else args.radius
    if args.epochs < 1 or not 0 < radius < math.inf:
        parser.error("--epochs and --radius must be positive and finite")
    if not args.plot.parent.is_dir():
        parser.error(f"--plot: there is no directory {args.plot.parent}")
    try:
        training, test = (
            map(task.scale_pixels, load_digits()) if args.digits else task.load_splits(args.data)
        )
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))

    settings = settings._replace(margin=settings.margin * radius / recipe.TARGET_RADII[p])
    step_count = args.epochs * max(1, len(training.labels) // settings.batch_size)
    progress = [(step + 0.5) / step_count for step in range(step_count)]
    torch.manual_seed(args.seed)
    models = {
        "capped": recipe.train_capped(training, p, settings, tqdm(progress, "capped")),
        "no cap": train_uncapped(training, settings.batch_size, tqdm(progress, "no cap")),
    }
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, model in models.items():
        report_accuracy(name, model, test, p, radius, axes)
    axes.set(xlabel=f"{NORM_NAMES[p]} radius (pixels from 0 to 1)", ylabel="test accuracy (%)")
    axes.set(title="Digits" if args.digits else "Fashion-MNIST", ylim=(0, 100))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(args.plot, dpi=110)
    print(f"\nwrote {args.plot}")


if __name__ == "__main__":
    main()
