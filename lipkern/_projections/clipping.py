"""Clips singular values from any weight, without a warm start. It synchronises with the device."""

from collections import Counter

import numpy as np
import torch
from torch import Tensor

from .._backends import spectral
from .._backends.lanczos_config import LanczosConfig, TrackingOptions, create_tracking_config
from .._backends.scale import check_weights, count_hits_, scale_
from .._core.layout import (
    find_owners,
    get_compute_dtype,
    get_margin,
    get_widest_dtype,
    round_to_dtype,
)
from .._core.linear_operator import Operator, list_tap_sets
from .._utils.compat import increment_versions
from .base import ConstraintSet, select_items
from .convergence import converge_norms

_CLIP_COUNT = 64
"""The most gradient steps on a convolution, before the remaining excess is scaled away."""

_MAX_START_RATIO = 1.3
"""Of a convolution's norm to its cap. From farther away, its gradient steps distort the weight."""

_MAX_GRAM_RATIO = 1e5
"""Of norm to cap. Beyond it, a float64 Gram matrix no longer resolves the cap."""


@torch.no_grad()
def clip_(constraint_set: ConstraintSet, counts: Tensor | None, skip: Tensor | None) -> Tensor:
    """Returns the norms from before. A weight whose norm is not finite is not written."""
    weights, _, geometries, *_, caps = constraint_set
    operators = spectral.get_plan(weights, geometries).operators
    check_weights(weights, caps, counts, skip)
    norms, vectors = converge_norms(constraint_set, for_gradient=False)
    count_hits_(counts, norms, caps, skip)
    increment_versions(weights)
    pairs = zip(norms.tolist(), caps, strict=True)
    ratios = [norm / cap if np.isfinite(norm) else 0 for norm, cap in pairs]
    exceeded = [i for i, ratio in enumerate(ratios) if ratio > 1]
    if not exceeded or (skip is not None and skip.item()):
        return norms

    for i in exceeded:
        _clip_windows_(operators[i], weights[i].detach(), caps[i], ratios[i])
    if convolutions := [i for i in exceeded if not operators[i].is_matrix]:
        _clip_convolutions_(
            constraint_set.select(convolutions), select_items(vectors, convolutions)
        )

    # A matrix is now exact, unless rounding or another use of its weight has changed it.
    owners = find_owners(weights)
    use_counts = Counter(owners)
    written = {owners[i] for i in (exceeded if weights[0].itemsize == 2 else convolutions)}
    written |= {owners[i] for i in exceeded if use_counts[owners[i]] > 1}
    if inexact := [i for i, owner in enumerate(owners) if owner in written]:
        subset = constraint_set.select(inexact)
        remaining, vectors = converge_norms(subset, for_gradient=False)
        for j, i in enumerate(inexact):
            if operators[i].groups > 1 and use_counts[owners[i]] == 1:
                _scale_groups_(subset.select([j]), [vectors[j]], cap_ratio=1, jitter=0)
                remaining[j] = 0
        scale_(subset.weights, remaining, subset.caps, None, None)
    return norms


def _scale_groups_(
    constraint_set: ConstraintSet, vectors: list[Tensor], cap_ratio: float, jitter: float
) -> None:
    """Scales each group to `cap_ratio` times its cap, by one search's estimate from `vectors`."""
    weights, _, geometries, *_, caps = constraint_set
    config = LanczosConfig(weights[0].new_zeros((), dtype=torch.int64), jitter)
    estimates = spectral.get_plan(weights, geometries).advance(weights, vectors, [], config)
    groups, group_caps = [], []
    for weight, vector, cap in zip(weights, vectors, caps, strict=True):
        groups += weight.detach().unflatten(0, (len(vector), -1)).unbind()
        group_caps += [cap * cap_ratio] * len(vector)
    scale_(groups, estimates.groups[:, 0].contiguous(), group_caps, None, None)


def _clip_windows_(operator: Operator, weight: Tensor, cap: float, ratio: float) -> None:
    """Each output pixel applies some taps as a matrix, whose norm is at most the layer's.

    A tap that is in several such matrices gets the mean of its clipped values.
    """
    shape = operator.groups, operator.rows, operator.channels, operator.taps
    wide = weight.to(get_widest_dtype(weight.device)).reshape(shape)
    total, counts = torch.zeros_like(wide), wide.new_zeros(operator.taps)
    is_changed = torch.zeros_like(wide, dtype=torch.bool)
    for taps in list_tap_sets(operator.window):
        part = wide[..., taps]
        clipped = _clip_matrices(part.flatten(2), cap * (1 - get_margin(weight)), ratio)
        total[..., taps] += clipped.reshape(part.shape)
        is_changed[..., taps] |= clipped.reshape(part.shape) != part
        counts[taps] += 1
    result = torch.where(is_changed, total / counts, wide).to(get_compute_dtype(weight))
    weight.copy_(round_to_dtype(result, weight.dtype).view(weight.shape))


def _clip_matrices(matrices: Tensor, cap: float, ratio: float) -> Tensor:
    """A matrix within the cap is returned unchanged. `ratio` bounds its norm over the cap."""
    if matrices.shape[1] > matrices.shape[2]:
        return _clip_matrices(matrices.mT, cap, ratio).mT
    if ratio > _MAX_GRAM_RATIO or matrices.dtype != torch.float64:
        left, values, right = torch.linalg.svd(matrices, full_matrices=False)
        clipped = left * values.clamp(max=cap)[:, None] @ right
        return torch.where(values[:, :1, None] > cap, clipped, matrices)
    scaled = matrices / cap
    eigenvalues, left = torch.linalg.eigh(scaled @ scaled.mT)
    count = int((eigenvalues > 1).sum(1).max())
    left, eigenvalues = (x[..., x.shape[-1] - count :] for x in (left, eigenvalues))
    shrinkage = 1 - eigenvalues.clamp(min=1).rsqrt()
    return matrices - left * shrinkage[:, None] @ (left.mT @ matrices)


def _clip_convolutions_(constraint_set: ConstraintSet, vectors: list[Tensor]) -> None:
    weights, _, geometries, *_, caps = constraint_set
    for indices in spectral.group_by_occurrence(find_owners(weights)):
        subset = constraint_set.select(indices)
        _scale_groups_(subset, select_items(vectors, indices), _MAX_START_RATIO, jitter=1)
    step_count = weights[0].new_zeros((), dtype=torch.int64)
    plan = spectral.get_plan(weights, geometries)
    config = create_tracking_config(TrackingOptions(), _CLIP_COUNT, caps, step_count, None)
    blocks = [vectors[0].new_empty(operator.block_shape) for operator in plan.operators]
    plan.advance(weights, vectors, blocks, config._replace(max_overshoot=0.0, remainder_share=0.0))
