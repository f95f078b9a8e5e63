"""`project_` on resolved layers, and the cache that lets the extension repeat a call alone."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._core.errors import LayerError
from .._core.geometry import Layer, Norm
from .._layers.registry import KINDS
from .._projections.base import Projection, create_batches
from .._projections.norms import merge_norms
from .._utils.capture import is_capturing
from .._utils.compat import is_tracing

PLAN_CACHE = _C.PlanCache(KINDS)


def project_layers_(
    layers: Sequence[Layer], caps: list[float], p: Norm, method: str
) -> tuple[Tensor, Projection | None]:
    """Returns the norms, and the projection if one served all layers."""
    batches, results = create_batches(layers, p, method), []
    try:
        if len(batches) > 1 and not is_tracing():  # Before the first batch is written.
            for indices, projection in batches:  # noqa: B007
                projection.check()
        for indices, projection in batches:
            results.append((indices, projection.project([caps[i] for i in indices], None, None)))
    except LayerError as error:
        error.relabel(indices)
        raise
    return merge_norms(results), batches[0][1] if len(batches) == 1 else None


def store_plan(sources: Any, options: Any, projection: Projection, norms: Tensor) -> None:
    """Later calls with layers like `sources` and equal `options` then skip Python."""
    # During a capture, the stored tensor would keep the graph's memory pool alive.
    if is_capturing(norms.device) or (plan := projection.get_line_plan()) is None:
        return
    extras: list[Any] = plan.list_extras(projection.weights, projection.variances)
    for i in plan.diagonal:
        extras[i] = ...
    PLAN_CACHE.store(sources, options, plan.native, extras, torch.empty_like(norms))
