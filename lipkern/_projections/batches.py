"""Chooses each layer's strategy, and groups the layers that one call can project."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.geometry import is_spectral
from .._core.taps import compute_norm_factor
from .base import Batch, ConstraintSet, is_orthogonal
from .lines import LineProjection
from .orthogonal import OrthogonalProjection
from .spectral import SpectralProjection, select_spectral_method


def create_batches(constraint_set: ConstraintSet, keys: Sequence[Hashable] = ()) -> list[Batch]:
    """Layers whose entries in `keys` differ are in different batches."""
    weights, _, geometries, p, equality, method, _ = constraint_set
    groups: dict[tuple[Any, ...], list[int]] = {}
    for i, (weight, geometry) in enumerate(zip(weights, geometries, strict=True)):
        strategy: tuple[Any, ...] = LineProjection, method, None
        if is_spectral(geometry, p) and is_orthogonal(p, method, equality):
            strategy = OrthogonalProjection, method, weight.dtype
        elif is_spectral(geometry, p):
            layer_method = select_spectral_method(method, weight, geometry)
            strategy = SpectralProjection, layer_method, weight.dtype
        groups.setdefault((*strategy, weight.device, keys[i] if keys else None), []).append(i)
    return [
        Batch(indices, strategy_type(constraint_set.select(indices)._replace(method=method)))
        for (strategy_type, method, *_), indices in groups.items()
    ]


def list_norm_factors(constraint_set: ConstraintSet) -> list[float]:
    """A strategy takes each layer's cap divided by this, and its norm is multiplied by it."""
    if constraint_set.p in (1, math.inf):
        return [1.0] * len(constraint_set.weights)
    pairs = zip(constraint_set.geometries, constraint_set.weights, strict=True)
    return [compute_norm_factor(g, weight.shape, constraint_set.p) for g, weight in pairs]


def apply_norm_factors(norms: Tensor, factors: list[float]) -> Tensor:
    if factors.count(1) == len(factors):
        return norms
    return torch.stack([norms[i] * factor for i, factor in enumerate(factors)])
