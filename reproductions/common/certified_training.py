"""How each library trains a classifier in certified_libraries.py.

All share the centred input, the fused Adam and the schedule. Each brings its layers, its activation
and its loss. With `PAIR_LOSS`, the last layer is a plain one, as that loss needs no cap on it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize

import lipkern
from examples.common.image_data import Split, iterate_batches

from . import certified_task as task
from .margin_training import MarginLoss

WIDTH = 256
# The learning rate rises for this fraction of the run, and then falls linearly to zero.
WARMUP_FRACTION = 0.1
ADAM_BETAS = (0.8, 0.95)
# Orthogonal convolutions have larger entries than the dense layers, and so a larger learning rate.
CONVOLUTION_RATE_FACTOR = 3
PAIR_LOSS = "PairMarginLoss"


class Settings(NamedTuple):
    loss: str
    learning_rate: float
    batch_size: int
    margin: float | None
    """This is None if the loss has no margin."""
    temperature: float | None
    """This is None if the loss has no temperature. For HKR, it weighs KR against the hinge."""
    head_rate_factor: float = 1.0
    """This multiplies the last layer's learning rate."""


class Library(NamedTuple):
    """These are factories of a library's 1-Lipschitz modules."""

    linear: Callable[[int, int], nn.Module]
    activation: Callable[[], nn.Module]
    convolution: Callable[..., nn.Module] = nn.Conv2d
    memory_format: torch.memory_format = torch.contiguous_format
    """This is the format in which the library's convolutional network trains faster."""


def load_library(name: str) -> Library:
    if name == "lipkern":
        return Library(nn.Linear, lipkern.nn.GroupSort, nn.Conv2d, torch.channels_last)
    if name == "deel-torchlip":
        from deel import torchlip

        factories = torchlip.SpectralLinear, torchlip.GroupSort2, torchlip.SpectralConv2d
        return Library(*factories, torch.channels_last)
    if name == "monotonicnetworks":
        import monotonicnetworks

        return Library(
            functools.partial(monotonicnetworks.LipschitzLinear, kind="inf"),
            functools.partial(monotonicnetworks.GroupSort, n_groups=WIDTH // 2),
        )
    from orthogonium import layers, reparametrizers

    options = {
        "orthogonium": reparametrizers.DEFAULT_ORTHO_PARAMS,
        "orthogonium (Cholesky)": reparametrizers.CHOLESKY_ORTHO_PARAMS,
    }[name]
    return Library(
        functools.partial(layers.OrthoLinear, ortho_params=options),
        layers.MaxMin,
        functools.partial(layers.AdaptiveOrthoConv2d, padding_mode="zeros", ortho_params=options),
    )


def create_loss(settings: Settings, head: nn.Linear, p: float) -> task.Loss:
    margin, temperature = settings.margin, settings.temperature
    if settings.loss == PAIR_LOSS:
        criterion = lipkern.nn.PairMarginLoss(margin, p, temperature=temperature)
        return lambda logits, labels: criterion(logits, labels, head.weight)
    if settings.loss == "MarginLoss":
        return MarginLoss(1 / temperature, margin)
    if settings.loss == "LossXent":
        from orthogonium.losses import LossXent

        return LossXent(task.CLASS_COUNT, margin, temperature)
    from deel import torchlip

    if settings.loss == "TauCrossEntropyLoss":
        return torchlip.TauCrossEntropyLoss(1 / temperature)
    if settings.loss == "HKRMulticlassLoss":
        criterion = torchlip.HKRMulticlassLoss(alpha=1 / (1 + temperature), min_margin=margin)
    else:
        criterion = torchlip.CategoricalHingeLoss(margin)
    return lambda logits, labels: criterion(logits, F.one_hot(labels, task.CLASS_COUNT))


class Center(nn.Module):
    """Subtracts the mean image, which speeds up training and changes no distance."""

    def __init__(self, images: Tensor, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.mean, self.memory_format = nn.Buffer(images.mean(0)), memory_format

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean).to(memory_format=self.memory_format)


def build_classifier(library: Library, network: str, images: Tensor) -> nn.Sequential:
    """`network` is "mlp" or "cnn"."""
    linear, activation, convolution, memory_format = library
    if network == "mlp":
        layers = task.build_mlp(WIDTH, linear, activation, images[0].numel())
        return nn.Sequential(Center(images, torch.contiguous_format), *layers)
    layers = task.build_cnn(WIDTH, linear, activation, convolution, images[0].numel())
    return nn.Sequential(Center(images, memory_format), *layers)


def group_parameters(model: nn.Sequential, settings: Settings) -> list[dict]:
    convolutions = nn.ModuleList(layer for layer in model if isinstance(layer, nn.Conv2d))
    dense_layers = nn.ModuleList(layer for layer in model[:-1] if layer not in convolutions)
    factors = {
        convolutions: CONVOLUTION_RATE_FACTOR,
        dense_layers: 1,
        model[-1]: settings.head_rate_factor,
    }
    return [
        {"params": layers.parameters(), "lr": factor * settings.learning_rate}
        for layers, factor in factors.items()
    ]


class Trainer:
    def __init__(
        self, library: str, network: str, p: float, settings: Settings, data: Split
    ) -> None:
        self.model = model = build_classifier(load_library(library), network, data.images)
        if settings.loss == PAIR_LOSS:
            model[-1] = lipkern.nn.init_orthogonal_(nn.Linear(WIDTH, task.CLASS_COUNT))
        groups = group_parameters(model, settings)
        if library == "lipkern":
            for layer in lipkern.nn.init_orthogonal_(model[:-1]):
                if isinstance(layer, nn.Conv2d) and layer.stride == (1, 1):
                    nn.init.dirac_(layer.weight)
            self.optimizer = lipkern.optim.LangevinAdam(groups, betas=ADAM_BETAS, sigma=0)
            constraint = lipkern.Constraint(model[:-1], 1.0, p=p, equality=p == 2)
            constraint.project()
            constraint.attach(self.optimizer)
        else:
            self.optimizer = torch.optim.Adam(groups, betas=ADAM_BETAS, fused=True)
        self.peak_rates = [group["lr"] for group in groups]
        self.loss = create_loss(settings, model[-1], p)
        self.data, self.batches = data, iterate_batches(len(data.labels), settings.batch_size)

    def take_step(self, progress: float) -> None:
        """`progress` is the fraction of the run that is over."""
        factor = min(progress / WARMUP_FRACTION, (1 - progress) / (1 - WARMUP_FRACTION))
        for group, rate in zip(self.optimizer.param_groups, self.peak_rates, strict=True):
            group["lr"] = rate * factor
        task.take_step(self.model, self.optimizer, self.loss, self.data, next(self.batches))

    def export_model(self) -> nn.Sequential:
        """Replaces each parametrisation with the weight that it computes, which ends training."""
        for layer in self.model.eval():
            if parametrize.is_parametrized(layer, "weight"):
                parametrize.remove_parametrizations(layer, "weight")
        return self.model
