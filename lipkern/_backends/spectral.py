"""l2 norms, converged or tracked.

The weights of one call share a device and a dtype. A layer's vector has its operator's
`vector_shape`, and the dtype of the norms.
"""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C
from .._core.geometry import Geometries
from .._core.layout import find_owners, get_compute_dtype, require_writable
from .._core.linear_operator import Operator, get_gather_table, get_operator
from .._utils.capture import refuse_capture
from .._utils.compat import increment_versions
from . import dispatch
from .caps import select_caps
from .convergence import converge_norms
from .lanczos_config import (
    Estimates,
    LanczosConfig,
    TrackingOptions,
    create_schedule,
    create_tracking_config,
    get_limits,
)
from .reference import lanczos as reference
from .reference.tracking import track_layers_
from .scale import scale_, upload_indices


class SpectralPlan:
    """A batch's operators, in the form that the extension takes."""

    def __init__(self, operators: tuple[Operator, ...]) -> None:
        self.operators = operators
        self._group_count = sum(operator.groups for operator in operators)
        self._tables = [get_gather_table(op.window) if op.window else None for op in operators]
        self.native = _C.OperatorPlan(
            [
                (
                    (*op[:6], op.block_shape[1]),
                    _list_axes(op),
                    0 if table is None else table.ctypes.data,
                )
                for op, table in zip(operators, self._tables, strict=True)
            ]
        )

    def advance(
        self,
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """Runs the schedule. `blocks` is empty unless that writes the weights."""
        call = self.native.describe(weights, vectors, blocks, config.step_count, config.skip)
        if blocks and (call.has_overlap or call.irregular):
            owners = find_owners(weights)
            if len(set(owners)) < len(owners):
                return self._advance_tied(owners, weights, vectors, blocks, config)
        if irregular := call.irregular:
            copies = [
                _copy_contiguous(w, config) if i in irregular else w for i, w in enumerate(weights)
            ]
            estimates = self.advance(copies, vectors, blocks, config)
            for i in irregular if blocks else ():
                weights[i].detach().copy_(copies[i].detach())
            return estimates
        backend = dispatch.get_spectral_backend(weights[0].device, warn=True)
        if backend == dispatch.REFERENCE:
            refuse_capture(weights[0].device, "track l2 norms without Triton", "that synchronises")
            with torch.no_grad():
                if config.caps is None:
                    return reference.run_lanczos_(self.operators, weights, vectors, config)
                return track_layers_(self.operators, weights, vectors, blocks, config)
        like, dtype = vectors[0], weights[0].dtype
        out = Estimates(like.new_empty(len(weights)), like.new_empty(self._group_count, 2))
        if backend == "triton":
            from .triton.lanczos import run_lanczos_

            run_lanczos_(self.operators, call.get_addresses(), dtype, config, out)
        else:
            call.launch(config, get_limits(dtype), *out)
        return out

    def advance_subset(
        self,
        indices: list[int],
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """`advance` for the layers at `indices`. Only `weights` is already limited to those."""
        plan = get_plan(tuple(select_items(self.operators, indices)))
        config = config._replace(caps=config.caps and select_caps(config.caps, indices))
        own_vectors, own_blocks = (x and select_items(x, indices) for x in (vectors, blocks))
        return plan.advance(weights, own_vectors, own_blocks, config)

    def _advance_tied(
        self,
        owners: list[int],
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """The uses of a weight take turns. One can raise another's norm, so all are then scaled."""
        assert config.caps is not None
        norms = vectors[0].new_empty(len(weights))
        for indices in list_turns(owners):
            own = select_items(weights, indices)
            estimates = self.advance_subset(indices, own, vectors, blocks, config)
            norms[upload_indices(indices, norms.device)] = estimates.norms
        use_counts = Counter(owners)
        tied = [i for i, owner in enumerate(owners) if use_counts[owner] > 1]
        own, caps = select_items(weights, tied), select_caps(config.caps, tied)
        schedule, _ = create_schedule(TrackingOptions(1, config.tolerance), 0)
        config = config._replace(schedule=schedule, max_iterations=len(schedule))
        remaining = self.advance_subset(tied, own, vectors, [], config)
        scale_(own, remaining.norms, caps, None, config.skip)
        return remaining._replace(norms=norms)


def list_turns(owners: list[int]) -> list[list[int]]:
    """The indices of every weight's first use, then those of the second uses, and so on."""
    turns: dict[int, list[int]] = {}
    use_counts: Counter[int] = Counter()
    for i, owner in enumerate(owners):
        turns.setdefault(use_counts[owner], []).append(i)
        use_counts[owner] += 1
    return list(turns.values())


_contiguous_copies = WeakIdKeyDictionary()


def _copy_contiguous(weight: Tensor, config: LanczosConfig) -> Tensor:
    """A step reuses its buffer, since a new address would make Triton upload a new table."""
    if config.caps is None or dispatch.get_spectral_backend(weight.device) != "triton":
        return weight.contiguous()
    copy = _contiguous_copies.get(weight)
    description = weight.shape, weight.dtype, weight.device
    if copy is None or (copy.shape, copy.dtype, copy.device) != description:
        refuse_capture(weight.device, "allocate a weight's contiguous copy")
        with torch.inference_mode(False):
            copy = _contiguous_copies[weight] = weight.new_empty(weight.shape)
    return copy.copy_(weight.detach())


def select_items(items: Sequence[Any], indices: Sequence[int]) -> list[Any]:
    return [items[i] for i in indices]


def _list_axes(operator: Operator) -> list[tuple[int, ...]]:
    """As in `Operator` of csrc/common/kernels.h."""
    axes = [(axis.taps, axis.stride, axis.dilation, n) for axis, _, n in operator.window]
    return [*[(1, 1, 1, 1)] * (3 - len(axes)), *axes]


def list_operators(weights: Sequence[Tensor], geometries: Geometries) -> tuple[Operator, ...]:
    if not weights or len(geometries) != len(weights):
        raise ValueError(f"the geometry describes {len(geometries)} weights, got {len(weights)}")
    shapes = (tuple(map(int, weight.shape)) for weight in weights)
    return tuple(map(get_operator, geometries, shapes))


get_plan = functools.lru_cache(maxsize=64)(SpectralPlan)


def allocate_vectors(operators: Sequence[Operator], weight: Tensor) -> list[Tensor]:
    dtype = get_compute_dtype(weight)
    return [weight.new_zeros(operator.vector_shape, dtype=dtype) for operator in operators]


def compute_norms(
    weights: list[Tensor], geometries: Geometries, for_gradient: bool
) -> tuple[Tensor, list[Tensor]]:
    operators = list_operators(weights, geometries)
    plan, vectors = get_plan(operators), allocate_vectors(operators, weights[0])

    def advance(layers: list[int], config: LanczosConfig) -> Estimates:
        return plan.advance_subset(layers, select_items(weights, layers), vectors, [], config)

    return converge_norms(advance, vectors, for_gradient), vectors


def check_caps(caps: list[float], layer_count: int) -> None:
    if len(caps) != layer_count or not all(cap > 0 for cap in caps):
        raise ValueError(f"caps must have {layer_count} positive entries, got {caps}")


def track_norms_(
    weights: list[Tensor],
    geometries: Geometries,
    vectors: list[Tensor],
    caps: list[float],
    iterations: int,
    tolerance: float,
    step_count: Tensor,
    skip: Tensor | None,
) -> Tensor:
    require_writable(vectors, "vector")
    plan = get_plan(list_operators(weights, geometries))
    check_caps(caps, len(weights))
    config = create_tracking_config(
        TrackingOptions(iterations, tolerance), 0, caps, step_count, skip
    )
    norms = plan.advance(weights, vectors, [], config).norms
    increment_versions(vectors)
    return norms


def compute_gradients(
    weights: list[Tensor], geometries: Geometries, vectors: list[Tensor]
) -> list[Tensor]:
    plan = get_plan(list_operators(weights, geometries))
    plan.native.describe(weights, vectors, [], None, None)
    return list(map(reference.compute_gradient, plan.operators, weights, vectors))
