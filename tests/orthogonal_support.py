"""Layers that can be orthogonal, and their singular values from their real Jacobians."""

import copy

import pytest
import torch
from oracles import compute_jacobian, randomize_parameters
from support import randn
from torch import nn

import lipkern


def _make_circular(kind, *arguments, **options):
    return kind(*arguments, padding_mode="circular", **options)


# At its size, each can have only singular values of 1.
ORTHOGONAL_LAYERS = {
    "wide": (nn.Linear(21, 9), None),
    "tall": (nn.Linear(5, 19), None),
    "square": (nn.Linear(16, 16), None),
    "one row": (nn.Linear(7, 1), None),
    "beyond the kernel": (nn.Linear(150, 131), None),
    "patches": (nn.Conv2d(2, 8, 2, stride=2), (4, 4)),
    "pointwise groups": (nn.Conv1d(6, 9, 1, groups=3), (2,)),
    "3 × 3": (_make_circular(nn.Conv2d, 4, 4, 3, padding=1), (6, 6)),
    "3 × 3, wide": (nn.Conv2d(9, 2, 3), (6, 6)),
    "3 × 3, tall": (nn.Conv2d(1, 10, 3, padding=2), (6, 6)),
    "strided": (_make_circular(nn.Conv2d, 3, 4, 3, stride=2, padding=1), (6, 6)),
    "strided, square": (_make_circular(nn.Conv2d, 2, 8, 4, stride=2, padding=1), (6, 6)),
    "strided, tall": (_make_circular(nn.Conv1d, 2, 11, 5, stride=2, padding=2), (12,)),
    "dilated groups": (_make_circular(nn.Conv2d, 6, 6, 3, 1, 2, 2, groups=2), (7, 7)),
    "dilated and strided": (_make_circular(nn.Conv1d, 3, 3, 3, 2, 2, 2), (14,)),
    "depthwise": (_make_circular(nn.Conv2d, 3, 3, 3, padding=1, groups=3), (6, 6)),
    "5 taps": (_make_circular(nn.Conv1d, 5, 5, 5, padding=2), (19,)),
    "3-d": (_make_circular(nn.Conv3d, 2, 2, (2, 3, 1), padding="same"), (4, 5, 2)),
    "transposed": (nn.ConvTranspose2d(4, 4, 4, stride=2, groups=2), (4, 4)),
}
every_orthogonal_layer = pytest.mark.parametrize("name", ORTHOGONAL_LAYERS)


def make_orthogonal_case(name, device="cpu", dtype=torch.float32):
    layer, size = ORTHOGONAL_LAYERS[name]
    return randomize_parameters(copy.deepcopy(layer)).to(device, dtype), size


def list_singular_values(layer, size=None):
    return torch.linalg.svdvals(compute_jacobian(layer, size))


def assert_orthogonal(layer, size=None, cap=1.0, below=1e-3, above=1e-3):
    values = list_singular_values(layer, size) / cap
    assert 1 - below <= values.min() <= values.max() <= 1 + above


def make_orthogonal_constraint(layer, size=None, cap=1.0, **options):
    example = size and layer.weight.new_zeros(1, layer.in_channels, *size)
    return lipkern.Constraint(layer, cap, 2, equality=True, example_input=example, **options)


@torch.no_grad()
def perturb_weight(weight, share, seed=1):
    """Adds noise whose Frobenius norm is `share` of the weight's."""
    noise = randn(*weight.shape, seed=seed).double()
    weight.add_((noise * (share * weight.double().norm().item() / noise.norm())).to(weight))
