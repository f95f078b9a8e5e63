"""Operator norms and projection, as functions."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._core.errors import check_flag
from .._core.geometry import Layer, Norm, check_method, check_norm
from .._distributed.fsdp import has_fsdp, refuse_fsdp1, refuse_fsdp_copies
from .._layers.dense import require_zero_padding
from .._layers.registry import KINDS
from .._layers.resolution import (
    InputSize,
    LayerLike,
    has_plain_map,
    require_stored_weight,
    resolve_layer,
)
from .._projections.base import Batch, ConstraintSet, merge_norms, run_batches, select_items
from .._projections.batches import apply_norm_factors, list_norm_factors
from .._projections.lines import LineProjection
from .._projections.spectral import SpectralProjection
from .._utils.compat import has_tangent, is_capturing, is_distributed, is_tracing
from .adapters import create_adapted_batches, measure_batches
from .caps import check_cap, require_finite_caps

_PLAN_CACHE = _C.PlanCache(KINDS)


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


def _compute_norms(layers: list[Layer], p: Norm) -> Tensor:
    # torch would give a custom op's result a tangent of zero.
    if any(has_tangent(layer.weight) for layer in layers):
        raise NotImplementedError("operator norms have no forward-mode derivative: use backward()")
    constraint_set = ConstraintSet.from_layers(layers, p)
    return measure_batches(constraint_set, create_adapted_batches(constraint_set))


def operator_norm(layer: LayerLike, p: Norm, *, input_size: InputSize = None) -> Tensor:
    """The operator norm of a layer as it really acts, differentiable in its weight.

    `layer` is a module with one linear map, or a bare weight. `p` is as in `Constraint`.
    `input_size` is a convolution's spatial input size. Without it, the result is a bound that holds
    at every size.

    >>> operator_norm(torch.tensor([[1.0, -2.0], [3.0, 4.0]]), 1)
    tensor(6.)
    """
    p = check_norm(p)
    return _compute_norms([resolve_layer(layer, input_size, p)], p)[0]


def operator_norms(
    layers: Iterable[LayerLike], p: Norm, *, input_sizes: Sequence[InputSize] | None = None
) -> Tensor:
    """`operator_norm` of each layer, in one batched call, as a 1-d tensor."""
    p = check_norm(p)
    return _compute_norms(_resolve_layers(_list_sources(layers), input_sizes, p), p)


def project_(
    layers: LayerLike | Iterable[LayerLike],
    max_norm: float | Sequence[float] | Tensor,
    p: Norm,
    *,
    method: str = "nearest",
    equality: bool = False,
    input_sizes: Sequence[InputSize] | None = None,
) -> Tensor:
    """Brings each weight within its cap, in place, and returns the norms from before.

    `method` and `equality` are as in `Constraint`. The result is 0-d for one layer, and
    1-d for a list.

    >>> weight = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    >>> project_(weight, 4.0, 1), weight
    (tensor(6.), tensor([[ 1.0000, -1.0000],
            [ 3.0000,  3.0000]]))
    """
    options = p, method, equality, input_sizes
    is_cacheable = not (is_tracing() or (is_distributed() and has_fsdp()))
    if is_cacheable and (norms := _PLAN_CACHE.run(layers, max_norm, options)) is not None:
        return norms
    return _plan_and_project(layers, max_norm, options, is_cacheable)


@torch.no_grad()  # With gradients on, torch.compile would scale copies and then copy them back.
def _plan_and_project(layers: Any, max_norm: Any, options: Any, is_cacheable: bool) -> Tensor:
    p, method, equality, input_sizes = options
    p, sources = check_norm(p), _list_sources(layers)
    check_method(method)
    check_flag("equality", equality)
    resolved = _resolve_layers(sources, input_sizes, p)
    if is_distributed():
        refuse_fsdp1(layer.weight for layer in resolved)
    for i, source in enumerate(sources):
        require_stored_weight(source, i)
    if is_distributed() and not torch.compiler.is_compiling():
        refuse_fsdp_copies([layer.weight for layer in resolved], range(len(resolved)))
    given = max_norm.tolist() if isinstance(max_norm, Tensor) else max_norm
    caps = [check_cap(given)] * len(sources) if _is_single(given) else list(map(check_cap, given))
    if len(caps) != len(sources):
        raise ValueError(f"max_norm has {len(caps)} entries for {len(sources)} layers")
    if equality:
        require_finite_caps(caps)
        for source in sources:
            require_zero_padding(source, p, method)

    constraint_set = ConstraintSet.from_layers(resolved, p, method, equality)
    factors = list_norm_factors(constraint_set)
    constraint_set = constraint_set._replace(
        caps=[x / y for x, y in zip(caps, factors, strict=True)]
    )
    batches = create_adapted_batches(constraint_set)
    norms = apply_norm_factors(_project_batches_(batches), factors)
    norms = norms[0] if _is_single(layers) else norms
    # During a capture, the stored norms would keep the graph's memory pool alive.
    if is_cacheable and not is_capturing(norms.device) and set(factors) == {1}:
        is_direct = all(isinstance(x, (LineProjection, SpectralProjection)) for _, x in batches)
        if is_direct and all(map(has_plain_map, sources)):
            _PLAN_CACHE.store(layers, options, _FunctionalPlan(batches, norms))
    return norms


def _project_batches_(batches: list[Batch]) -> Tensor:
    if len(batches) > 1 and not is_tracing():  # Every batch is checked before any is written.
        run_batches(batches, lambda projection: projection.check())
    return merge_norms(batches, run_batches(batches, lambda x: x.project_(None, None)))


class _FunctionalPlan:
    """Repeats a call of `project_` on layers of the same kinds and shapes, and keeps no weight."""

    def __init__(self, batches: list[Batch], norms: Tensor) -> None:
        self._batches = [
            (indices, type(x), x.constraint_set._replace(weights=[], variances=[]))
            for indices, x in batches
        ]
        self.norms = torch.empty_like(norms)
        arguments = (
            batches[0].projection.get_line_arguments(norms, None) if len(batches) == 1 else None
        )
        self.line_plan = arguments.plan if arguments else None
        self.patterns = arguments.patterns if arguments else []
        """With these, the extension projects without calling `project_`."""

    @torch.no_grad()
    def project_(self, weights: list[Tensor], variances: list[Any], caps: list[float]) -> Tensor:
        batches = []
        for indices, strategy_type, template in self._batches:
            lists = {"weights": weights, "variances": variances, "caps": caps}
            selected: Any = {name: select_items(x, indices) for name, x in lists.items()}
            batches.append(Batch(indices, strategy_type(template._replace(**selected))))
        return _project_batches_(batches).view(self.norms.shape)
