"""The networks of the two papers."""

import itertools

from torch import nn


def initialize_glorot(module: nn.Module) -> None:
    """Applies Keras's default initialisation, which both papers use, in `nn.Module.apply`."""
    if isinstance(module, nn.Linear | nn.Conv2d):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)


def build_mlp(depth: int, input_count: int, width: int = 64) -> nn.Sequential:
    """Bras's deep ReLU network, with Glorot's initialisation."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise([input_count, *[width] * depth, 10]):
        layers += [nn.Linear(fan_in, fan_out).apply(initialize_glorot), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def build_cnn(
    image_size: int,
    widths: tuple[int, int] = (64, 128),
    dropout: bool = False,
    batch_norm: bool = False,
) -> nn.Sequential:
    """Gouk et al.'s (Fashion-)MNIST network. `widths` are its convolutions' channel counts."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in itertools.pairwise([1, *widths]):
        layers += [nn.Conv2d(fan_in, fan_out, 5, padding=2)]
        layers += [nn.BatchNorm2d(fan_out)] * batch_norm + [nn.Dropout(0.2)] * dropout
        # ReLU commutes with dropout and max pooling, and has a quarter of the elements after them.
        layers += [nn.MaxPool2d(2), nn.ReLU()]
    layers += [nn.Flatten(), nn.Linear(widths[1] * (image_size // 4) ** 2, 128)]
    layers += [nn.BatchNorm1d(128)] * batch_norm + [nn.ReLU()] + [nn.Dropout(0.5)] * dropout
    return nn.Sequential(*layers, nn.Linear(128, 10))
