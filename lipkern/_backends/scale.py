"""Scales each weight whose given norm exceeds its cap."""

import torch
from torch import Tensor

from .. import _C
from .._core.errors import LayerValueError
from .._core.layout import find_owners, get_widest_dtype, is_dense, require_writable
from .._utils.compat import increment_versions
from .._utils.upload import upload_values
from .caps import upload_caps
from .dispatch import uses_reference
from .reference import scale as reference

_PLAN = _C.LinePlan(None, _C.Method.RESCALE)


def check_weights(weights: list[Tensor]) -> None:
    """Raises unless each weight can be written in place."""
    check_arguments(weights, [1.0] * len(weights), None, None)


def check_arguments(
    weights: list[Tensor], caps: list[float], counts: Tensor | None, skip: Tensor | None
) -> None:
    """Raises what `scale_` would."""
    require_writable(weights, "weight")
    norms = weights[0].new_empty(len(weights), dtype=torch.float32)
    if _PLAN.describe(weights, [], caps, norms, counts, skip).unsupported:
        find_owners(weights)


def scale_(
    weights: list[Tensor],
    norms: Tensor,
    caps: list[float],
    counts: Tensor | None,
    skip: Tensor | None,
) -> None:
    require_writable(weights, "weight")
    if not _PLAN.describe(weights, [], caps, norms, counts, skip).launch():
        _scale_irregular([w.detach() for w in weights], norms.detach(), caps, counts, skip)
    increment_versions(weights if counts is None else [*weights, counts])


def _scale_irregular(
    weights: list[Tensor],
    norms: Tensor,
    caps: list[float],
    counts: Tensor | None,
    skip: Tensor | None,
) -> None:
    """For tied weights, weights with gaps, and devices without a kernel."""
    device, owners = norms.device, find_owners(weights)
    # Each weight is scaled once, by the largest ratio of norm to cap among its uses.
    ratios = _divide_by_caps(norms, caps)
    indices = upload_indices(owners, device)
    largest = torch.zeros_like(ratios).scatter_reduce(0, indices, ratios, "amax")

    allowed = True if skip is None else skip.reshape(()) == 0
    supported = [weights[0].new_empty(0)] * len(weights)
    for i in set(owners):
        if is_dense(weights[i]) and not uses_reference(device):
            supported[i] = weights[i]
        else:
            reference.scale_(weights[i], largest[i], 1.0, allowed)
    call = _PLAN.describe(supported, [], [1.0] * len(weights), largest, None, skip)
    if not call.launch() and not uses_reference(device):
        raise LayerValueError("the weight", call.unsupported[0], "shares part of its memory")
    count_hits_(counts, norms, caps, skip)


def count_hits_(
    counts: Tensor | None, norms: Tensor, caps: list[float], skip: Tensor | None
) -> None:
    if counts is not None:
        hits = reference.exceeds_cap(_divide_by_caps(norms, caps), 1.0)
        increments = torch.stack([hits, torch.ones_like(hits)], dim=1)
        counts.view(-1, 2).add_(
            increments if skip is None else increments & (skip.reshape(()) == 0)
        )


def _divide_by_caps(norms: Tensor, caps: list[float]) -> Tensor:
    dtype = get_widest_dtype(norms.device)
    return norms.flatten().to(dtype) / upload_caps(caps, dtype, norms.device)


def upload_indices(indices: list[int], device: torch.device) -> Tensor:
    return upload_values(indices, torch.int64, device)
