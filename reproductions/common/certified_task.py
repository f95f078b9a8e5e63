"""The data, the networks and the evaluation for certified accuracy on Fashion-MNIST."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import lipkern
from examples.common.image_data import Split, load_fashion_mnist, scale_pixels
from lipkern.nn import GroupSort

CLASS_COUNT = 10

type Loss = Callable[[Tensor, Tensor], Tensor]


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


def build_cnn(
    width: int,
    linear: Callable[[int, int], nn.Module],
    activation: Callable[[], nn.Module],
    convolution: Callable[..., nn.Module],
    pixel_count: int,
) -> nn.Sequential:
    """Two stages each halve the image's sides, and an MLP with one hidden layer follows."""
    layers = []
    for input_count, output_count in ((1, 8), (8, 32)):
        layers += [convolution(input_count, output_count, 2, stride=2, padding=0), activation()]
        layers += [convolution(output_count, output_count, 3, padding=1), activation()]
    hidden = linear(32 * pixel_count // 16, width), activation()
    return nn.Sequential(*layers, nn.Flatten(), *hidden, linear(width, CLASS_COUNT))


def take_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, loss: Loss, data: Split, batch: Tensor
) -> None:
    optimizer.zero_grad()
    loss(model(data.images.index_select(0, batch)), data.labels[batch]).backward()
    optimizer.step()


@torch.no_grad()
def certify_images(model: nn.Module, data: Split, p: float) -> Tensor:
    """Returns each image's certified radius, or 0 if it is misclassified."""
    certificate = lipkern.certify(model.eval(), data.images[:1], p, search_steps=0, progress=False)
    logits = torch.cat([model(images) for images in data.images.split(250)])
    return certificate.compute_radii(logits).where(logits.argmax(1) == data.labels, 0)
