"""The two papers' networks, and other well-known shapes."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn


def build_mlp() -> nn.Sequential:
    """Bras's deep ReLU network, with Glorot's initialisation."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in itertools.pairwise([784, *[64] * 30, 10]):
        linear = nn.Linear(fan_in, fan_out)
        nn.init.xavier_uniform_(linear.weight)
        nn.init.zeros_(linear.bias)
        layers += [linear, nn.ReLU()]
    return nn.Sequential(*layers[:-1])


def build_mnist_net() -> nn.Sequential:
    """Gouk et al.'s network for 28 × 28 greyscale images."""
    layers: list[nn.Module] = []
    for fan_in, fan_out in ((1, 64), (64, 128)):
        layers += [nn.Conv2d(fan_in, fan_out, 5, padding="same"), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Flatten(), nn.Linear(128 * 7 * 7, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, 10))


def build_vgg19() -> nn.Sequential:
    """VGG19 for 32 × 32 colour images."""
    layers: list[nn.Module] = []
    channels = 3
    for width, count in ((64, 2), (128, 2), (256, 4), (512, 4), (512, 4)):
        for _ in range(count):
            layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU()]
            channels = width
        layers.append(nn.MaxPool2d(2))
    head = [nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    return nn.Sequential(*layers, nn.Flatten(), *head)


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x) + self.shortcut(x)


def _make_conv(fan_in: int, fan_out: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(fan_in, fan_out, size, stride, size // 2, groups=groups, bias=False)


def _make_conv_norm(
    fan_in: int, fan_out: int, size: int, stride: int = 1, groups: int = 1
) -> nn.Sequential:
    return nn.Sequential(_make_conv(fan_in, fan_out, size, stride, groups), nn.BatchNorm2d(fan_out))


def _make_stages(
    make_block: Callable[[int, int, int], nn.Module],
    fan_in: int,
    stages: list[tuple[int, int, int]],
) -> list[nn.Module]:
    """Each stage is (width, blocks, the first block's stride)."""
    blocks = []
    for width, count, stride in stages:
        for i in range(count):
            blocks.append(make_block(fan_in, width, 1 if i else stride))
            fan_in = width
    return blocks


def _make_head(fan_in: int, classes: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(fan_in, classes)]


def _make_resnet_block(
    branch: list[nn.Module], fan_in: int, fan_out: int, stride: int
) -> nn.Module:
    shortcut = nn.Identity() if fan_in == fan_out else _make_conv_norm(fan_in, fan_out, 1, stride)
    return nn.Sequential(Residual(nn.Sequential(*branch), shortcut), nn.ReLU())


def build_resnet20() -> nn.Sequential:
    def make_block(fan_in: int, fan_out: int, stride: int) -> nn.Module:
        branch = [
            _make_conv_norm(fan_in, fan_out, 3, stride),
            nn.ReLU(),
            _make_conv_norm(fan_out, fan_out, 3),
        ]
        return _make_resnet_block(branch, fan_in, fan_out, stride)

    blocks = _make_stages(make_block, 16, [(16, 3, 1), (32, 3, 2), (64, 3, 2)])
    return nn.Sequential(_make_conv_norm(3, 16, 3), nn.ReLU(), *blocks, *_make_head(64, 10))


def build_resnet50() -> nn.Sequential:
    def make_block(fan_in: int, fan_out: int, stride: int) -> nn.Module:
        bottleneck_width = fan_out // 4
        branch = [
            _make_conv_norm(fan_in, bottleneck_width, 1),
            nn.ReLU(),
            _make_conv_norm(bottleneck_width, bottleneck_width, 3, stride),
            nn.ReLU(),
        ]
        return _make_resnet_block(
            [*branch, _make_conv_norm(bottleneck_width, fan_out, 1)], fan_in, fan_out, stride
        )

    blocks = _make_stages(make_block, 64, [(256, 3, 1), (512, 4, 2), (1024, 6, 2), (2048, 3, 2)])
    stem = [_make_conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(*stem, *blocks, *_make_head(2048, 1000))


def build_wrn16_10() -> nn.Sequential:
    def make_block(fan_in: int, fan_out: int, stride: int) -> nn.Module:
        first = [nn.BatchNorm2d(fan_in), nn.ReLU(), _make_conv(fan_in, fan_out, 3, stride)]
        second = [nn.BatchNorm2d(fan_out), nn.ReLU(), _make_conv(fan_out, fan_out, 3)]
        shortcut = nn.Identity() if fan_in == fan_out else _make_conv(fan_in, fan_out, 1, stride)
        return Residual(nn.Sequential(*first, *second), shortcut)

    blocks = _make_stages(make_block, 16, [(160, 2, 1), (320, 2, 2), (640, 2, 2)])
    return nn.Sequential(
        _make_conv(3, 16, 3), *blocks, nn.BatchNorm2d(640), nn.ReLU(), *_make_head(640, 10)
    )


def build_mobilenet_v2() -> nn.Sequential:
    def make_block(fan_in: int, fan_out: int, stride: int) -> nn.Module:
        hidden_width = 6 * fan_in
        expand = [
            _make_conv_norm(fan_in, hidden_width, 1),
            nn.ReLU6(),
            _make_conv_norm(hidden_width, hidden_width, 3, stride, hidden_width),
        ]
        branch = nn.Sequential(*expand, nn.ReLU6(), _make_conv_norm(hidden_width, fan_out, 1))
        return Residual(branch, nn.Identity()) if fan_in == fan_out else branch

    stem = [_make_conv_norm(3, 32, 3, 2), nn.ReLU6(), _make_conv_norm(32, 32, 3, 1, 32), nn.ReLU6()]
    stages = [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]
    top = [_make_conv_norm(320, 1280, 1), nn.ReLU6(), *_make_head(1280, 1000)]
    return nn.Sequential(
        *stem, _make_conv_norm(32, 16, 1), *_make_stages(make_block, 16, stages), *top
    )


class _SumOfThirds(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (3, -1)).sum(-2)


def build_gpt2_matrices() -> nn.Sequential:
    """The 48 matrices of GPT-2's blocks, chained without attention."""
    layers: list[nn.Module] = []
    for _ in range(12):
        layers += [nn.Linear(768, 2304), _SumOfThirds(), nn.Linear(768, 768)]
        layers += [nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)]
    return nn.Sequential(*layers)


class Model(NamedTuple):
    build: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    """The shape includes the batch size that the model's paper trains at."""


MODELS = {
    "mlp30": Model(build_mlp, (512, 784)),
    "mnist_net": Model(build_mnist_net, (100, 1, 28, 28)),
    "resnet20": Model(build_resnet20, (512, 3, 32, 32)),
    "vgg19": Model(build_vgg19, (100, 3, 32, 32)),
    "wrn16_10": Model(build_wrn16_10, (50, 3, 32, 32)),
    "resnet50": Model(build_resnet50, (32, 3, 224, 224)),
    "mobilenet_v2": Model(build_mobilenet_v2, (32, 3, 224, 224)),
    "gpt2": Model(build_gpt2_matrices, (1024, 768)),
}
