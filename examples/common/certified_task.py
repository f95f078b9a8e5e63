"""The data, the network and the evaluation for certified accuracy on Fashion-MNIST."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import lipkern
from lipkern.nn import GroupSort

from .image_data import Split, load_fashion_mnist

CLASS_COUNT = 10

type Loss = Callable[[Tensor, Tensor], Tensor]


def scale_pixels(data: Split) -> Split:
    """Scales to the range from 0 to 1, in which radii are usually quoted."""
    return Split((data.images + 1) * (128 / 255), data.labels)


def load_splits(directory: Path | None) -> list[Split]:
    """Returns the training and the test set."""
    return list(map(scale_pixels, load_fashion_mnist(directory)))


def build_mlp(
    width: int,
    linear: Callable[[int, int], nn.Module] = nn.Linear,
    activation: Callable[[], nn.Module] = GroupSort,
    pixel_count: int = 784,
) -> nn.Sequential:
    hidden = linear(pixel_count, width), activation(), linear(width, width), activation()
    return nn.Sequential(nn.Flatten(), *hidden, linear(width, CLASS_COUNT))


def take_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Loss, data: Split, batch: Tensor
) -> None:
    optimizer.zero_grad()
    loss(model(data.images.index_select(0, batch)), data.labels[batch]).backward()
    optimizer.step()


@torch.no_grad()
def compute_correct_radii(
    certificate: lipkern.Certificate, model: nn.Module, data: Split
) -> Tensor:
    """Returns each image's radius, or 0 if it is misclassified. `model` must be in eval mode."""
    logits = model(data.images)
    return certificate.compute_radii(logits).where(logits.argmax(1) == data.labels, 0)


def certify_images(model: nn.Module, data: Split, p: float) -> Tensor:
    """Certifies `model`, and returns `compute_correct_radii`."""
    certificate = lipkern.certify(model, data.images[:1], p, search_steps=0, progress=False)
    return compute_correct_radii(certificate, model.eval(), data)
