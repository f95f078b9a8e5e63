"""A recipe for certified accuracy: a centred input, capped hidden layers, and a pairwise margin.

The last layer needs no cap. Scaling it scales the margins and their slopes alike, so the radii stay
the same.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lipkern

from .certified_task import CLASS_COUNT, Loss, build_mlp, take_step
from .image_data import Split, iterate_batches

WIDTH = 256
# The learning rate rises for this fraction of the steps, and then falls linearly to zero.
WARMUP_FRACTION = 0.1
ADAM_BETAS = (0.8, 0.95)
# This is the loss's exponent q. From about 0.8, training can stop fitting whole classes.
SATURATION = 0.4


class Settings(NamedTuple):
    learning_rate: float
    batch_size: int
    logit_scale: float
    """This is the loss's inverse temperature."""
    margin: float
    """The loss targets this radius. A larger one trades clean for certified accuracy."""
    head_rate_factor: float = 1.0
    """This multiplies the last layer's learning rate."""


TARGET_RADII = {2: 0.5, math.inf: 2 / 255}
DEFAULT_SETTINGS = {
    2: Settings(1e-2, 1024, 2.7, 0.55),
    math.inf: Settings(3e-3, 128, 1.3, 0.009, head_rate_factor=3),
}


class Center(nn.Module):
    """Subtracts the mean image, which speeds up training and changes no distance."""

    def __init__(self, images: Tensor) -> None:
        super().__init__()
        self.mean = nn.Buffer(images.mean(0))

    def forward(self, x: Tensor) -> Tensor:
        return x - self.mean


def create_orthogonal_linear(input_count: int, output_count: int) -> nn.Linear:
    layer = nn.Linear(input_count, output_count)
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def create_pair_margin_loss(head: nn.Linear, p: float, settings: Settings) -> Loss:
    """Returns a loss on each image's signed radius against each other class.

    It is (1 - probability^q) / q for q = `SATURATION`. Unlike cross-entropy, its limit at q = 0,
    that is bounded, so images that the network cannot certify have almost no gradient.
    """
    identity = torch.eye(CLASS_COUNT)

    def compute_loss(logits: Tensor, labels: Tensor) -> Tensor:
        slopes = torch.cdist(head.weight, head.weight, 1 if p == math.inf else 2) + identity
        radii = (logits.gather(1, labels[:, None]) - logits) / slopes.index_select(0, labels)
        violations = (1 - radii / settings.margin).scatter(1, labels[:, None], 0)
        entropies = F.cross_entropy(settings.logit_scale * violations, labels, reduction="none")
        return -torch.expm1(-SATURATION * entropies).mean() / SATURATION

    return compute_loss


def build_classifier(
    images: Tensor,
    activation: Callable[[], nn.Module],
    linear: Callable[[int, int], nn.Module] = create_orthogonal_linear,
    head: Callable[[int, int], nn.Module] = create_orthogonal_linear,
) -> nn.Sequential:
    body = build_mlp(WIDTH, linear, activation, images[0].numel())[:-1]
    return nn.Sequential(Center(images), *body, head(WIDTH, CLASS_COUNT))


def group_parameters(model: nn.Sequential, settings: Settings) -> list[dict]:
    rate = settings.learning_rate
    return [
        {"params": model[:-1].parameters(), "lr": rate},
        {"params": model[-1].parameters(), "lr": rate * settings.head_rate_factor},
    ]


def run_schedule(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss: Loss,
    data: Split,
    batch_size: int,
    progress: Iterable[float],
) -> None:
    """Takes one step for each item of `progress`, which rises from 0 to 1."""
    peak_rates = [group["lr"] for group in optimizer.param_groups]
    batches = iterate_batches(len(data.labels), batch_size)
    for fraction, batch in zip(progress, batches, strict=False):
        factor = min(fraction / WARMUP_FRACTION, (1 - fraction) / (1 - WARMUP_FRACTION))
        for group, rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = rate * factor
        take_step(model, optimizer, loss, data, batch)


@torch.no_grad()
def remove_stretching(layers: nn.Sequential) -> None:
    """Removes the part of each gradient that would stretch an orthogonal weight.

    The ℓ2 cap would undo that part, but only after it had taken up most of Adam's step.
    """
    for layer in layers:
        if isinstance(layer, nn.Linear):
            overlap = layer.weight.grad @ layer.weight.T
            layer.weight.grad.addmm_(overlap + overlap.T, layer.weight, alpha=-0.5)


def train_capped(
    data: Split, p: float, settings: Settings, progress: Iterable[float]
) -> nn.Sequential:
    """Trains a classifier whose hidden layers are capped at 1 in `p`."""
    model = build_classifier(data.images, lipkern.nn.GroupSort)
    groups = group_parameters(model, settings)
    optimizer = lipkern.optim.LangevinAdam(groups, betas=ADAM_BETAS, sigma=0)
    constraint = lipkern.Constraint(model[:-1], 1.0, p=p)
    constraint.project()
    constraint.attach(optimizer)
    if p == 2:
        optimizer.register_step_pre_hook(lambda *_: remove_stretching(model[:-1]))
    loss = create_pair_margin_loss(model[-1], p, settings)
    run_schedule(model, optimizer, loss, data, settings.batch_size, progress)
    return model.eval()
