"""Clips singular values from any weight, without a warm start. It synchronises with the device."""

from collections import Counter
from collections.abc import Iterator, Sequence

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
from .convergence import converge_norms, create_progress_bar

_MAX_CLIP_COUNT = 64
"""The most gradient steps on a convolution, before the remaining excess is scaled away."""

_MAX_START_RATIO = 1.3
"""Of a convolution's norm to its cap. From farther away, its gradient steps distort the weight."""

_ROUGH_OPTIONS = TrackingOptions(tolerance=1.0)
"""Of the search that finds that ratio."""

_CHUNK_PRODUCT_COUNT = 2**27
"""Convolutions with this many multiply-adds make one step of the progress bar."""

_MAX_GRAM_RATIO = 1e5
"""Of norm to cap. Beyond it, a float64 Gram matrix no longer resolves the cap."""

_MAX_FLOAT32_RATIO = 16
"""Of norm to cap. Up to it, a float32 Gram matrix is accurate enough for a convolution's start."""


@torch.no_grad()
def clip_(constraint_set: ConstraintSet, counts: Tensor | None, skip: Tensor | None) -> Tensor:
    """Returns the norms from before. A weight whose norm is not finite is not written."""
    weights, _, geometries, *_, caps = constraint_set
    operators = spectral.get_plan(weights, geometries).operators
    check_weights(weights, caps, counts, skip)
    norms, vectors = converge_norms(constraint_set, for_gradient=False)
    count_hits_(counts, norms, caps, skip)
    increment_versions(weights)
    ratios = list_ratios(norms, caps)
    exceeded = [i for i, ratio in enumerate(ratios) if ratio > 1]
    if not exceeded or (skip is not None and skip.item()):
        return norms

    clip_layers_(constraint_set, ratios, vectors, _MAX_CLIP_COUNT)
    convolutions = [i for i in exceeded if not operators[i].is_matrix]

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
                config = LanczosConfig(remaining.new_zeros((), dtype=torch.int64), jitter=0)
                _scale_groups_(subset.select([j]), [vectors[j]], 1, config)
                remaining[j] = 0
        scale_(subset.weights, remaining, subset.caps, None, None)
    return norms


def list_ratios(norms: Tensor, caps: list[float]) -> list[float]:
    """Of each norm to its cap. It is 0 for a norm that is not finite, which is never projected."""
    pairs = zip(norms.tolist(), caps, strict=True)
    return [norm / cap if np.isfinite(norm) else 0 for norm, cap in pairs]


def clip_layers_(
    constraint_set: ConstraintSet, ratios: list[float], vectors: list[Tensor], clip_count: int
) -> None:
    """Clips the layers whose ratio exceeds 1, and gives a convolution `clip_count` gradient steps.

    A convolution ends within the default tolerance, and `vectors` then has its top vector.
    """
    weights, _, geometries, *_, caps = constraint_set
    operators = spectral.get_plan(weights, geometries).operators
    exceeded = [i for i, ratio in enumerate(ratios) if ratio > 1]
    convolutions = [i for i in exceeded if not operators[i].is_matrix]
    with create_progress_bar("l2 clipping", len(exceeded) + len(convolutions)) as progress_bar:
        for i in exceeded:
            _clip_windows_(operators[i], weights[i].detach(), caps[i], ratios[i])
            progress_bar.update()
        for indices in _split_work(convolutions, operators, find_owners(weights)):
            subset = constraint_set.select(indices)
            _clip_convolutions_(subset, select_items(vectors, indices), clip_count)
            progress_bar.update(len(indices))


def _split_work(
    indices: list[int], operators: Sequence[Operator], owners: list[int]
) -> Iterator[list[int]]:
    """The uses of one weight stay in one chunk."""
    chunk: list[int] = []
    for i in sorted(indices, key=owners.__getitem__):
        is_full = sum(operators[j].product_count for j in chunk) >= _CHUNK_PRODUCT_COUNT
        if is_full and owners[i] != owners[chunk[-1]]:
            yield chunk
            chunk = []
        chunk.append(i)
    yield from [chunk] if chunk else []


def _scale_groups_(
    constraint_set: ConstraintSet, vectors: list[Tensor], cap_ratio: float, config: LanczosConfig
) -> None:
    """Scales each group to `cap_ratio` times its cap, by one search's estimate from `vectors`."""
    weights, _, geometries, *_, caps = constraint_set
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
    is_rough = not operator.is_matrix and ratio <= _MAX_FLOAT32_RATIO
    dtype = get_compute_dtype(weight) if is_rough else get_widest_dtype(weight.device)
    wide = weight.to(dtype).reshape(shape)
    total, counts = torch.zeros_like(wide), wide.new_zeros(operator.taps)
    is_changed = torch.zeros_like(wide, dtype=torch.bool)
    max_ratio = _MAX_GRAM_RATIO if dtype == torch.float64 else _MAX_FLOAT32_RATIO * is_rough
    for taps in list_tap_sets(operator.window):
        index = (..., slice(None) if len(taps) == operator.taps else taps)
        part = wide[index]
        clip = _clip_by_gram if ratio <= max_ratio else _clip_by_svd
        with torch.autocast(weight.device.type, enabled=False):
            clipped = clip(part.flatten(2), cap * (1 - get_margin(weight))).reshape(part.shape)
        total[index] += clipped
        is_changed[index] |= clipped != part
        counts[index] += 1
    result = torch.where(is_changed, total / counts, wide).to(get_compute_dtype(weight))
    weight.copy_(round_to_dtype(result, weight.dtype).view(weight.shape))


def _clip_by_svd(matrices: Tensor, cap: float) -> Tensor:
    """A matrix within the cap is returned unchanged."""
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    clipped = left * values.clamp(max=cap)[:, None] @ right
    return torch.where(values[:, :1, None] > cap, clipped, matrices)


def _clip_by_gram(matrices: Tensor, cap: float) -> Tensor:
    """As `_clip_by_svd`, in a fraction of its time."""
    if matrices.shape[1] > matrices.shape[2]:
        return _clip_by_gram(matrices.mT, cap).mT
    scaled = matrices / cap
    eigenvalues, left = torch.linalg.eigh(scaled @ scaled.mT)
    count = int((eigenvalues > 1).sum(1).max())
    left, eigenvalues = (x[..., x.shape[-1] - count :] for x in (left, eigenvalues))
    shrunk = left * (1 - eigenvalues.clamp(min=1).rsqrt())[:, None]
    if 2 * count > left.shape[1]:
        return matrices - shrunk @ left.mT @ matrices
    return matrices - shrunk @ (left.mT @ matrices)


def _clip_convolutions_(
    constraint_set: ConstraintSet, vectors: list[Tensor], clip_count: int
) -> None:
    weights, _, geometries, *_, caps = constraint_set
    step_count = weights[0].new_zeros((), dtype=torch.int64)
    for indices in spectral.group_by_occurrence(find_owners(weights)):
        subset = constraint_set.select(indices)
        rough = create_tracking_config(_ROUGH_OPTIONS, 0, subset.caps, step_count, None)
        _scale_groups_(subset, select_items(vectors, indices), _MAX_START_RATIO, rough)
    plan = spectral.get_plan(weights, geometries)
    config = create_tracking_config(TrackingOptions(), clip_count, caps, step_count, None)
    blocks = [vectors[0].new_empty(operator.block_shape) for operator in plan.operators]
    plan.advance(weights, vectors, blocks, config._replace(max_overshoot=0.0, remainder_share=0.0))
