"""Scales each weight whose given norm exceeds its cap, or under an equality differs from it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _C
from .._core.errors import LayerValueError
from .._core.layout import find_owners, get_widest_dtype, is_dense, require_writable
from .._utils.compat import increment_versions
from .._utils.upload import upload_indices
from .caps import upload_caps
from .dispatch import uses_reference
from .reference import scale as reference

_PLANS = {equality: _C.LinePlan(None, _C.Method.RESCALE, equality) for equality in (False, True)}


class LineArguments(NamedTuple):
    """Everything that the extension needs to project a batch without Python."""

    plan: _C.LinePlan
    weights: list[Tensor]
    variances: list[Tensor | None]
    patterns: list[Tensor | None]
    caps: list[float] | None
    norms: Tensor
    counts: Tensor | None


def _describe(
    weights: list[Tensor],
    norms: Tensor,
    caps: list[float],
    counts: Tensor | None,
    skip: Tensor | None,
    equality: bool = False,
) -> _C.LineCall:
    require_writable(weights, "weight")
    return _C.describe_lines(
        LineArguments(_PLANS[equality], weights, [], [], caps, norms, counts), skip
    )


def check_weights(
    weights: list[Tensor],
    caps: list[float] | None = None,
    counts: Tensor | None = None,
    skip: Tensor | None = None,
    equality: bool = False,
) -> None:
    """Raises what `scale_` would."""
    norms = weights[0].new_empty(len(weights), dtype=torch.float32)
    caps = [1.0] * len(weights) if caps is None else caps
    if _describe(weights, norms, caps, counts, skip, equality).unsupported:
        find_owners(weights)


def scale_(
    weights: list[Tensor],
    norms: Tensor,
    caps: list[float],
    counts: Tensor | None,
    skip: Tensor | None,
    equality: bool = False,
) -> None:
    if not _describe(weights, norms, caps, counts, skip, equality).launch():
        _scale_irregular([w.detach() for w in weights], norms.detach(), caps, skip, equality)
        count_hits_(counts, norms.detach(), caps, skip)
    increment_versions(weights if counts is None else [*weights, counts])


def _scale_irregular(
    weights: list[Tensor], norms: Tensor, caps: list[float], skip: Tensor | None, equality: bool
) -> None:
    """Scales tied weights, weights with gaps, and weights on a device without a kernel."""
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
            reference.scale_(weights[i], largest[i], 1.0, equality, allowed)
    call = _describe(supported, largest, [1.0] * len(weights), None, skip, equality)
    if not call.launch() and not uses_reference(device):
        raise LayerValueError("the weight", call.unsupported[0], "shares part of its memory")


def count_hits_(
    counts: Tensor | None, norms: Tensor, caps: list[float], skip: Tensor | None
) -> None:
    if counts is None:
        return
    # The kernel counts in one launch, and has no element to scale.
    if _describe([norms.new_empty(0)] * len(caps), norms, caps, counts, skip).launch():
        increment_versions([counts])
    else:
        hits = reference.exceeds_cap(_divide_by_caps(norms, caps), 1.0)
        increments = torch.stack([hits, torch.ones_like(hits)], dim=1)
        counts.view(-1, 2).add_(
            increments if skip is None else increments & (skip.reshape(()) == 0)
        )


def _divide_by_caps(norms: Tensor, caps: list[float]) -> Tensor:
    dtype = get_widest_dtype(norms.device)
    return norms.flatten().to(dtype) / upload_caps(caps, dtype, norms.device)
