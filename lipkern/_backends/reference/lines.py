"""The norms that are the largest sum over a line, and their gradients."""

import math

import torch
from torch import Tensor

from ..._core.geometry import (
    CONV_TRANSPOSE,
    DIAGONAL,
    FROBENIUS,
    ONE_TO_TWO,
    Geometry,
    Layer,
    Norm,
    has_squares,
)
from ..._core.layout import get_widest_dtype


def has_row_lines(geometry: Geometry, p: Norm) -> bool:
    """Whether a line of the layer's matrix has whole `weight[i]`, rather than a slice of each."""
    return p == FROBENIUS or (p in (1, ONE_TO_TWO)) == (geometry.kind == CONV_TRANSPOSE)


def has_disjoint_patterns(geometry: Geometry) -> bool:
    """Whether the tap patterns are the stride's phases, which share no tap."""
    return geometry.padding_mode == "zeros" or not any(map(any, geometry.padding))


def sum_patterns(per_tap: Tensor, patterns: Tensor | None) -> Tensor:
    """From `[group, channel, tap]` to `[group, channel, pattern]`."""
    if patterns is None:
        return per_tap.sum(2, keepdim=True)
    return (per_tap[:, :, patterns[..., 0]] * patterns[..., 1]).sum(3)


def sum_lines(layer: Layer, p: Norm, patterns: Tensor | None) -> Tensor:
    """Returns each line's norm."""
    weight, geometry, variance = layer
    size = weight.detach().abs().to(get_widest_dtype(weight.device))
    if variance is not None:
        size = size / (variance.to(size.dtype) + geometry.eps).sqrt()
    squares = has_squares(geometry, p)
    terms = size.square() if squares else size
    if p == FROBENIUS:
        sums = terms.sum()[None]
    elif variance is not None:
        sums = terms
    elif has_row_lines(geometry, p):
        sums = terms.flatten(1).sum(1)
    else:
        taps = math.prod(size.shape[2:])
        sums = sum_patterns(
            terms.reshape(geometry.groups, -1, size.shape[1], taps).sum(1), patterns
        )
    return sums.sqrt() if squares else sums


def compute_norm(layer: Layer, p: Norm, patterns: Tensor | None) -> Tensor:
    return (
        sum_lines(layer, p, patterns).max() if layer.weight.numel() else layer.weight.detach().sum()
    )


def compute_gradient(layer: Layer, p: Norm, patterns: Tensor | None) -> Tensor:
    """The gradient of the largest line. Lines that tie share the gradient, as in `torch.amax`."""
    weight, geometry, _ = layer
    if not weight.numel():
        return torch.zeros_like(weight)
    sums = sum_lines(layer, p, patterns)
    largest = (sums == sums.max()).to(sums.dtype)
    share = largest / largest.sum()
    squares = has_squares(geometry, p)
    if geometry.kind == DIAGONAL:
        scales = sum_lines(layer._replace(weight=torch.ones_like(weight)), 1, None)
        share = share * (scales.square() if squares else scales)
    elif has_row_lines(geometry, p):
        share = share.reshape(-1, *[1] * (weight.dim() - 1))
    else:
        if patterns is None:
            share = share.reshape(*share.shape[:2], *[1] * (weight.dim() - 2))
        else:
            per_tap = share.new_zeros(*share.shape[:2], math.prod(weight.shape[2:]))
            uses = (share[..., None] * patterns[..., 1]).flatten(2)
            share = per_tap.index_add(2, patterns[..., 0].flatten(), uses).unflatten(
                2, weight.shape[2:]
            )
        share = share.repeat_interleave(len(weight) // geometry.groups, dim=0)
    slope = (weight.to(sums.dtype) / sums.max()).where(weight != 0, 0) if squares else weight.sign()
    return torch.empty_like(weight).copy_(slope * share)
