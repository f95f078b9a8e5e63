"""Wraps the strategies for weights that they cannot read directly, such as shards."""

import functools
from collections.abc import Hashable, Sequence

from torch import Tensor

from .._core.geometry import Layer, is_spectral
from .._distributed.fsdp import refuse_fsdp1
from .._distributed.gathering import GatheredProjection
from .._distributed.lines import ShardedLineProjection
from .._ops.projections import dispatch_if_needed, measure_differentiably
from .._projections.base import (
    Batch,
    ConstraintSet,
    Projection,
    merge_norms,
    run_batches,
    select_items,
)
from .._projections.batches import apply_norm_factors, create_batches, list_norm_factors
from .._projections.layer_state import LayerState
from .._projections.lines import LineProjection
from .._utils.compat import has_dtensor, is_distributed


def _adapt_strategy(strategy: Projection) -> Projection:
    if is_distributed():
        refuse_fsdp1(weights := strategy.constraint_set.weights)
        if has_dtensor(weights) and isinstance(strategy, LineProjection):
            return ShardedLineProjection(strategy.constraint_set)
        if has_dtensor(weights):
            return GatheredProjection(strategy, {})
    return dispatch_if_needed(strategy)


def create_adapted_batches(constraint_set: ConstraintSet) -> list[Batch]:
    return [Batch(i, _adapt_strategy(x)) for i, x in create_batches(constraint_set)]


def list_layers(states: Sequence[LayerState]) -> list[Layer]:
    """A map whose parameter is gathered before it is viewed has that parameter as its weight."""
    return [
        Layer(x.get_parameter(), x.spec.geometry) if x.needs_gathering() else x.get_layer()
        for x in states
    ]


def create_state_batches(
    states: Sequence[LayerState], constraint_set: ConstraintSet, keys: Sequence[Hashable] = ()
) -> list[Batch]:
    """As `create_batches`, for a constraint set that has the layers of `list_layers(states)`."""
    # Lines of shards need no gathering, so those of views have their own batch. An equality can
    # raise a norm, so one batch must then have all layers of a tied parameter.
    p, gathered = constraint_set.p, {x.get_parameter() for x in states if x.needs_gathering()}
    joins_views = [
        x.get_parameter() in gathered if constraint_set.equality else x.needs_gathering()
        for x in states
    ]
    keys = [
        (joins_views[i] and not is_spectral(x.spec.geometry, p), keys and keys[i])
        for i, x in enumerate(states)
    ]
    batches = []
    for indices, strategy in create_batches(constraint_set, keys):
        views = {
            j: functools.partial(state.spec.get_layer, state.module)
            for j, state in enumerate(select_items(states, indices))
            if state.needs_gathering()
        }
        adapted = GatheredProjection(strategy, views) if views else _adapt_strategy(strategy)
        batches.append(Batch(indices, adapted))
    return batches


def measure_batches(constraint_set: ConstraintSet, batches: list[Batch]) -> Tensor:
    norms = merge_norms(batches, run_batches(batches, measure_differentiably))
    return apply_norm_factors(norms, list_norm_factors(constraint_set))
