"""Operator norms and projection, as functions."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.geometry import Layer, Norm, check_method, check_norm
from .._distributed.fsdp import has_fsdp, refuse_fsdp1, refuse_fsdp_copies
from .._distributed.ranks import is_active
from .._layers.resolution import (
    InputSize,
    LayerLike,
    has_plain_map,
    require_stored_weight,
    resolve_layer,
)
from .._plan.functional import PLAN_CACHE, project_layers_, store_plan
from .._projections.norms import apply_repeat_factors, compute_norms, list_repeat_factors
from .._utils.compat import is_tracing
from .caps import check_cap


def _is_single(value: object) -> bool:
    return isinstance(value, Tensor) or not isinstance(value, Iterable)


def _list_sources(layers: Any) -> list[LayerLike]:
    return [layers] if _is_single(layers) else list(layers)


def _resolve_layers(sources: list[LayerLike], input_sizes: Any, p: Norm) -> list[Layer]:
    if input_sizes is None:
        return [resolve_layer(source, None, p) for source in sources]
    if len(sources) == 1 and _is_single_size(input_sizes):
        input_sizes = [input_sizes]
    if not isinstance(input_sizes, Collection) or len(input_sizes) != len(sources):
        raise ValueError(
            f"input_sizes must have one entry for each of the {len(sources)} layers "
            f"(None for those that are not convolutions), got {input_sizes}"
        )
    return [resolve_layer(*pair, p) for pair in zip(sources, input_sizes, strict=True)]


def _is_single_size(sizes: Any) -> bool:
    return isinstance(sizes, int) or (
        isinstance(sizes, Sequence) and len(sizes) > 1 and isinstance(sizes[0], int)
    )


def operator_norm(layer: LayerLike, p: Norm, *, input_size: InputSize = None) -> Tensor:
    """The operator norm of a layer as it really acts, differentiable in its weight.

    `layer` is a module with one linear map, or a bare weight. `p` is 1, 2,
    `math.inf` or `(2, math.inf)`.
    `input_size` is a convolution's spatial input size, which l2 needs.

    >>> operator_norm(torch.tensor([[1.0, -2.0], [3.0, 4.0]]), 1)
    tensor(6.)
    """
    p = check_norm(p)
    return compute_norms([resolve_layer(layer, input_size, p)], p)[0]


def operator_norms(
    layers: Iterable[LayerLike], p: Norm, *, input_sizes: Sequence[InputSize] | None = None
) -> Tensor:
    """`operator_norm` of each layer, in one batched call, as a 1-d tensor."""
    p = check_norm(p)
    return compute_norms(_resolve_layers(_list_sources(layers), input_sizes, p), p)


def project_(
    layers: LayerLike | Iterable[LayerLike],
    max_norm: float | Sequence[float] | Tensor,
    p: Norm,
    *,
    method: str = "nearest",
    input_sizes: Sequence[InputSize] | None = None,
) -> Tensor:
    """Brings each weight within its cap, in place, and returns the norms from before.

    `method` is as in `Constraint`. The result is 0-d for one layer and 1-d for a list.

    >>> weight = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    >>> project_(weight, 4.0, 1), weight
    (tensor(6.), tensor([[ 1.0000, -1.0000],
            [ 3.0000,  3.0000]]))
    """
    options = p, method, input_sizes
    is_cacheable = not (is_tracing() or (is_active() and has_fsdp()))
    if is_cacheable and (norms := PLAN_CACHE.run(layers, max_norm, options)) is not None:
        return norms
    return _plan_and_project(layers, max_norm, options, is_cacheable)


@torch.no_grad()  # With gradients on, torch.compile would scale copies and then copy them back.
def _plan_and_project(layers: Any, max_norm: Any, options: Any, is_cacheable: bool) -> Tensor:
    p, method, input_sizes = options
    p, sources = check_norm(p), _list_sources(layers)
    check_method(method)
    resolved = _resolve_layers(sources, input_sizes, p)
    refuse_fsdp1(layer.weight for layer in resolved)
    for i, source in enumerate(sources):
        require_stored_weight(source, i)
    if not torch.compiler.is_compiling():
        refuse_fsdp_copies([layer.weight for layer in resolved], range(len(resolved)))
    given = max_norm.tolist() if isinstance(max_norm, Tensor) else max_norm
    caps = [check_cap(given)] * len(sources) if _is_single(given) else list(map(check_cap, given))
    if len(caps) != len(sources):
        raise ValueError(f"max_norm has {len(caps)} entries for {len(sources)} layers")

    factors = list_repeat_factors(resolved, p)
    caps = [cap / factor for cap, factor in zip(caps, factors, strict=True)]
    norms, projection = project_layers_(resolved, caps, p, method)
    norms = apply_repeat_factors(norms, factors)
    norms = norms[0] if _is_single(layers) else norms
    if is_cacheable and projection and max(factors) == 1 and all(map(has_plain_map, sources)):
        store_plan(layers, options, projection, norms)
    return norms
