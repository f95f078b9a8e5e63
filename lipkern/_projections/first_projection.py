"""A constraint's first l2 projection, whose weights may be anywhere. It synchronises."""

import torch
from torch import Tensor

from .._backends import spectral
from .._backends.lanczos_config import TrackingOptions, create_tracking_config
from .._backends.scale import check_weights, count_hits_, scale_
from .._core.layout import find_owners
from .._utils.compat import increment_versions
from .base import ConstraintSet, Projection
from .clipping import clip_layers_, list_ratios

_MIN_PRODUCT_COUNT = 2**18
"""A convolution with fewer multiply-adds is projected to convergence, within about 50 ms."""

_CLIP_COUNT = 4
"""The gradient steps of a larger one. Each lowers only one of its very many singular values."""


@torch.no_grad()
def project_first_(projection: Projection, counts: Tensor, skip: Tensor | None) -> Tensor:
    """As `project_`, except that a large convolution has only the tolerance of a step."""
    constraint_set = projection.constraint_set
    weights, _, geometries, *_, caps = constraint_set
    operators, owners = spectral.get_plan(weights, geometries).operators, find_owners(weights)
    is_large = [not x.is_matrix and x.product_count >= _MIN_PRODUCT_COUNT for x in operators]
    if not any(is_large):
        return projection.project_(counts, skip)
    check_weights(weights, caps, counts, skip)
    large_owners = {owner for owner, flag in zip(owners, is_large, strict=True) if flag}
    large = [i for i, owner in enumerate(owners) if owner in large_owners]
    large_norms = _project_to_tolerance_(constraint_set.select(large), skip)
    norms = large_norms.new_empty(len(weights))
    norms[large] = large_norms
    if others := [i for i, owner in enumerate(owners) if owner not in large_owners]:
        norms[others] = type(projection)(constraint_set.select(others)).project_(None, skip)
    count_hits_(counts, norms, caps, skip)
    return norms


def _project_to_tolerance_(constraint_set: ConstraintSet, skip: Tensor | None) -> Tensor:
    weights, *_, equality, method, caps = constraint_set
    norms, vectors = estimate_norms(constraint_set, seed=-1)
    if method == "rescale":
        scale_(weights, norms, caps, None, skip, equality)
    elif skip is None or not skip.item():
        increment_versions(weights)
        clip_layers_(constraint_set, list_ratios(norms, caps), vectors, _CLIP_COUNT)
        owners = find_owners(weights)
        # Clipping one use of a weight can raise the norm of another.
        if tied := [i for i, owner in enumerate(owners) if owners.count(owner) > 1]:
            subset = constraint_set.select(tied)
            scale_(subset.weights, estimate_norms(subset, seed=-2)[0], subset.caps, None, None)
    return norms


def estimate_norms(constraint_set: ConstraintSet, seed: int) -> tuple[Tensor, list[Tensor]]:
    """A step's search, from a random start. A negative `seed` differs from that of any step."""
    weights, _, geometries, *_ = constraint_set
    caps = constraint_set.get_search_caps()
    plan = spectral.get_plan(weights, geometries)
    vectors = plan.allocate_vectors(weights[0])
    step_count = weights[0].new_full((), seed, dtype=torch.int64)
    config = create_tracking_config(TrackingOptions(), 0, caps, step_count, None)
    return plan.advance(weights, vectors, [], config).norms, vectors
