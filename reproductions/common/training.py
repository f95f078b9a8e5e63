"""One training run of the papers' networks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lipkern
from examples.common.cap_search import compute_largest_norms, make_max_norm
from examples.common.image_data import Split, compute_accuracy, iterate_batches, load_data_set
from examples.common.networks import build_cnn, build_mlp, initialize_glorot
from lipkern import optim

from .bras_adadelta import BrasAdadelta

type Result = dict[str, Any]

OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Adam": (optim.LangevinAdam, {}),
    "AMSGrad": (optim.LangevinAdam, {"amsgrad": True}),
    "RMSprop": (optim.LangevinRMSprop, {"alpha": 0.9}),
    "Adadelta": (optim.LangevinAdadelta, {"rho": 0.95}),
    "Bras's Adadelta": (BrasAdadelta, {"rho": 0.95}),
}
LR_DECAY_START = 0.8
NORM_NAMES = {"1": "ℓ1", "2": "ℓ2", "inf": "ℓ∞"}


@dataclass(frozen=True)
class Setup:
    """These fields and the seed determine a run's result."""

    data: str
    steps: int
    batch: int
    examples: int | None = None
    """Training uses this many examples, or with None all that are not held out."""
    depth: int | None = None
    """The MLP has this many hidden layers. None selects the CNN."""
    full_size: bool = False
    """If False, the CNN's convolutions have a quarter of the channels, on images pooled 2 × 2."""
    dropout: bool = False
    batch_norm: bool = False
    optimizer: str = "Adam"
    lr: float = 1e-3
    """The last fifth of the steps uses a tenth of this."""
    sigma: float = 0.0
    fraction: float = 1.0
    """This fraction of the layers gets noise."""
    noise_until: float = LR_DECAY_START
    """This fraction of the steps gets noise."""
    p: str = "inf"
    cap: float | tuple[tuple[str, float], ...] | None = None
    """This is one cap for all layers, or (kind, cap) pairs with `cap_search.LAYER_KINDS`."""
    method: Literal["nearest", "rescale"] = "nearest"
    checks: int = 1
    """The held-out accuracy is measured this many times."""
    held_out_examples: int | None = None
    test_examples: int | None = None
    """This many images of the split are evaluated. None is all, and 0 omits the measure."""


@cache
def load_splits(data: str) -> tuple[Split, Split, Split]:
    """Returns training, held-out and test data. The last twelfth of the first is held out."""
    (images, labels), test = load_data_set(data)
    end = len(labels) - len(labels) // 12
    return Split(images[:end], labels[:end]), Split(images[end:], labels[end:]), test


@cache
def load_pooled_splits(data: str) -> tuple[Split, ...]:
    return tuple(Split(F.avg_pool2d(split.images, 2), split.labels) for split in load_splits(data))


def select_examples(data: Split, indices: Tensor | slice) -> Split:
    return Split(data.images[indices], data.labels[indices])


@contextmanager
def flush_denormals() -> Iterator[None]:
    """The moments of dead units decay into denormal numbers, which are slow on many CPUs."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


@flush_denormals()
def run_training(setup: Setup, seed: int) -> Result:
    """The seed determines the initial weights, batches, dropout masks and noise."""
    is_pooled = setup.depth is None and not setup.full_size
    training, held_out, test = (load_pooled_splits if is_pooled else load_splits)(setup.data)
    held_out = select_examples(held_out, slice(setup.held_out_examples))
    test = select_examples(test, slice(setup.test_examples))
    size = training.images.shape[-1]
    torch.manual_seed(seed)
    examples = torch.randperm(setup.examples or len(training.labels))
    if setup.depth is None:
        widths = (64, 128) if setup.full_size else (16, 32)
        model = build_cnn(size, widths, setup.dropout, setup.batch_norm)
        model.apply(initialize_glorot).to(memory_format=torch.channels_last)
    else:
        model = build_mlp(setup.depth, size * size)

    optimizer_type, options = OPTIMIZERS[setup.optimizer]
    groups = optim.layer_langevin(model, setup.fraction)
    # The noise has a separate seed, so that it does not change torch's generator or the batches.
    optimizer = optimizer_type(groups, lr=setup.lr, sigma=setup.sigma, seed=seed, **options)
    schedulers: list[Any] = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [int(LR_DECAY_START * setup.steps)], 0.1),
        optim.SigmaScheduler(optimizer, lambda step: float(step < setup.noise_until * setup.steps)),
    ]
    if setup.cap is not None:
        max_norm = make_max_norm(dict(setup.cap)) if isinstance(setup.cap, tuple) else setup.cap
        lipkern.Constraint(
            model, max_norm, float(setup.p), method=setup.method, example_input=training.images[:1]
        ).attach(optimizer)

    curve: list[float] = []
    batches = iterate_batches(len(examples), setup.batch)
    for step in range(1, setup.steps + 1):
        batch = examples[next(batches)]
        optimizer.zero_grad()
        F.cross_entropy(model(training.images[batch]), training.labels[batch]).backward()
        optimizer.step()
        for scheduler in schedulers:
            scheduler.step()
        if len(held_out.labels) and step * setup.checks // setup.steps > len(curve):
            curve.append(compute_accuracy(model, held_out))

    training_sample = select_examples(training, examples[:500])
    result: Result = {"train": compute_accuracy(model, training_sample)}
    if curve:
        result |= {"held_out": curve[-1], "curve": curve}
    if len(test.labels):
        result["test"] = compute_accuracy(model, test)
    if setup.depth is None and setup.cap is None and curve:
        result["norms"] = {}  # A search for caps starts from these.
        for p in NORM_NAMES:
            norms = compute_largest_norms(model, float(p), training.images[:1])
            result["norms"][p] = {kind: float(f"{norm:.3g}") for kind, norm in norms.items()}
    if is_pooled:
        result |= describe_hidden_layer(model, training_sample.images)
    return result


@torch.no_grad()
def describe_hidden_layer(model: nn.Sequential, images: Tensor) -> Result:
    """Describes the CNN's hidden dense layer. A unit is dead if none of `images` activates it."""
    is_dead = model.eval()[:-1](images).amax(0) == 0
    row_sums = next(layer for layer in model if isinstance(layer, nn.Linear)).weight.abs().sum(1)
    return {
        "dead": round(100 * is_dead.double().mean().item(), 1),
        "dead_row_sum": round(row_sums[is_dead].mean().nan_to_num().item(), 2),
        "live_row_sum": round(row_sums[~is_dead].mean().nan_to_num().item(), 2),
    }
