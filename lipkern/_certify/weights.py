"""Operations on a layer's weight that depend on its channel layout."""

import torch
from torch import Tensor

from .._core.geometry import CONV_TRANSPOSE, Layer


def group_weight(layer: Layer) -> Tensor:
    """`[group, output, input, *taps]`; in a transposed convolution, inputs come before outputs."""
    return layer.weight.unflatten(0, (layer.geometry.groups, -1))


def scale_output_channels(layer: Layer, scales: Tensor) -> Layer:
    grouped = group_weight(layer)
    shape = [len(grouped)] + [1] * (grouped.dim() - 1)
    shape[2 if layer.geometry.kind == CONV_TRANSPOSE else 1] = -1
    return layer._replace(weight=(grouped * scales.view(shape)).flatten(0, 1))


def get_output_rows(layer: Layer) -> Tensor:
    """The weight as a matrix with one row for each output channel."""
    grouped = group_weight(layer)
    if layer.geometry.kind == CONV_TRANSPOSE:
        grouped = grouped.transpose(1, 2)
    return grouped.flatten(0, 1).flatten(1)


def compute_max_abs(tensor: Tensor) -> float:
    """NaN if an element is. Unlike `abs().max()`, it allocates no copy."""
    low, high = torch.aminmax(tensor)
    return torch.maximum(low.abs(), high.abs()).item()
