"""The norms that are the largest sum over a line: l1, l-infinity, 2→∞, 1→2, a diagonal layer's,
and the Frobenius norm, whose only line is the whole weight.

"nearest" minimises ‖W' - W‖ in the Frobenius norm subject to the cap, which changes only the lines
that exceed it. "rescale" is `W ← W / max(1, ‖W‖ / cap)`. With `equality`, lines or weights below
the cap are raised to it too, unless they are zero.
"""

import functools
from typing import override

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._backends.dispatch import uses_reference
from .._backends.reference import lines as reference
from .._backends.reference.nearest import shrink_
from .._backends.scale import LineArguments, count_hits_
from .._core.errors import LayerValueError
from .._core.geometry import (
    DIAGONAL,
    FROBENIUS,
    LINE_NORMS,
    Geometries,
    Geometry,
    Layer,
    Norm,
    check_method,
    has_squares,
)
from .._core.layout import allocate_norms, find_owners, require_writable
from .._core.taps import get_tap_patterns
from .._utils.compat import increment_versions
from .._utils.upload import Upload, acquire_uploads, upload_indices
from .base import ConstraintSet, Projection


class LineProjection(Projection):
    @functools.cached_property
    def patterns(self) -> list[Tensor | None]:
        """Each layer's table of tap patterns, or None if a line has every tap once."""
        weights, _, geometries, p, *_ = self.constraint_set
        pairs = zip(geometries, weights, strict=True)
        return [upload_patterns(g, p, x.shape, x.device) if g.stride else None for g, x in pairs]

    @override
    def get_line_arguments(self, norms: Tensor, counts: Tensor | None) -> LineArguments:
        weights, variances, geometries, p, equality, method, caps = self.constraint_set
        plan = _get_plan(geometries, p, equality, method)
        return LineArguments(plan, weights, variances, self.patterns, caps, norms, counts)

    def _describe_measurement(self, norms: Tensor) -> _C.LineCall:
        return _C.describe_lines(self.get_line_arguments(norms, None)._replace(caps=None))

    def _copy_irregular(self, indices: list[int]) -> "LineProjection":
        """Returns the projection with contiguous copies of the tensors of these layers."""
        weights, variances = list(self.constraint_set.weights), list(self.constraint_set.variances)
        for i in indices:
            weights[i], variance = weights[i].detach().contiguous(), variances[i]
            variances[i] = None if variance is None else variance.contiguous()
        return LineProjection(self.constraint_set._replace(weights=weights, variances=variances))

    @override
    def check_geometry(self) -> None:
        self._describe_measurement(allocate_norms(self.constraint_set.weights))

    @override
    def check(self) -> None:
        super().check()
        if self.constraint_set.equality and not self.constraint_set.is_rescaled:
            require_same_lines(self.constraint_set, find_owners(self.constraint_set.weights))

    @override
    def measure(self) -> Tensor:
        constraint_set, norms = self.constraint_set, allocate_norms(self.constraint_set.weights)
        if (call := self._describe_measurement(norms)).launch():
            return norms
        copies = self._copy_irregular(call.unsupported)  # They must outlive the launch.
        if uses_reference(norms.device) or not copies._describe_measurement(norms).launch():
            for i, patterns in enumerate(self.patterns):
                norms[i] = reference.compute_norm(
                    constraint_set.get_layer(i), constraint_set.p, patterns
                )
        return norms

    @override
    def measure_for_gradient(self) -> tuple[Tensor, list[Tensor]]:
        # A forward pass changes running variances without incrementing their versions.
        return self.measure(), [x.clone() for x in self.constraint_set.variances if x is not None]

    @override
    def compute_gradients(self, saved: list[Tensor]) -> list[Tensor]:
        weights, variances, geometries, p, *_ = self.constraint_set
        remaining = iter(saved)
        variances = [None if variance is None else next(remaining) for variance in variances]
        layers = zip(map(Layer, weights, geometries, variances), self.patterns, strict=True)
        return [reference.compute_gradient(layer, p, patterns) for layer, patterns in layers]

    def _launch(
        self, norms: Tensor, counts: Tensor | None, skip: Tensor | None, measure: bool
    ) -> list[int]:
        """Runs the kernels, unless it returns the indices of layers that they do not take."""
        weights = self.constraint_set.weights
        require_writable(weights, "weight")
        call = _C.describe_lines(self.get_line_arguments(norms, counts), skip, measure)
        increment_versions(weights if counts is None else [*weights, counts])
        return [] if call.launch() else sorted(set(call.unsupported))

    @override
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        norms = allocate_norms(self.constraint_set.weights)
        is_unsupported = self._launch(norms, counts, skip, measure=True)
        return super().project_(counts, skip) if is_unsupported else norms

    @override
    def reduce_(self, norms: Tensor, counts: Tensor | None, skip: Tensor | None) -> None:
        weights, _, _, p, equality, _, caps = constraint_set = self.constraint_set
        if constraint_set.is_rescaled:
            return super().reduce_(norms, counts, skip)
        if not (unsupported := self._launch(norms, counts, skip, measure=False)):
            return None
        selected = select_projected_layers(constraint_set, find_owners(weights))
        norms = norms.detach().flatten()
        if supported := sorted(selected.difference(unsupported)):
            subset = LineProjection(constraint_set.select(supported))
            subset._launch(norms[upload_indices(supported, norms.device)], None, skip, False)
        for i in sorted(selected.intersection(unsupported)):
            single = LineProjection(constraint_set.select([i]))._copy_irregular([0])
            layer = single.constraint_set.get_layer(0)
            if uses_reference(norms.device) or single._launch(norms[i : i + 1], None, skip, False):
                allowed = norms[i].isfinite() & (True if skip is None else skip.reshape(()) == 0)
                shrink_(layer, p, self.patterns[i], caps[i], equality, allowed)
            weights[i].detach().copy_(layer.weight)
        return count_hits_(counts, norms, caps, skip)


def require_same_lines(constraint_set: ConstraintSet, owners: list[int]) -> None:
    """`owners` has, for each layer, the index of the first that has the same weight."""
    weights, geometries = constraint_set.weights, constraint_set.geometries
    for i, owner in enumerate(owners):
        views = [(weights[j].shape, weights[j].stride(), geometries[j]) for j in (i, owner)]
        if views[0] != views[1] and weights[i].numel():  # Empty weights share an address.
            problem = (
                "is tied to a layer with other lines, and equality=True cannot hold for the lines "
                "of both. Constrain only one of them, or use method='rescale'"
            )
            raise LayerValueError("the weight", i, problem)


def select_projected_layers(constraint_set: ConstraintSet, owners: list[int]) -> set[int]:
    """Returns the layers to project in turn, so that every cap of a tied weight holds afterwards.

    Without an equality no element grows, so these are all layers. With one, a weight is projected
    only onto its smallest cap.
    """
    indices = range(len(owners))
    if not constraint_set.equality:
        return set(indices)
    require_same_lines(constraint_set, owners)
    descending = sorted(indices, key=constraint_set.caps.__getitem__, reverse=True)
    return set({owners[i]: i for i in descending}.values())


@functools.lru_cache(maxsize=256)
def _get_plan(geometries: Geometries, p: Norm, equality: bool, method: str) -> _C.LinePlan:
    entries = []
    for g in geometries:
        is_diagonal = g.kind == DIAGONAL
        if not is_diagonal and p not in LINE_NORMS:
            raise ValueError(
                f"p must be 1, inf, (2, inf), (1, 2) or 'fro' for a norm over lines, got {p}"
            )
        line = _C.Sum.ROWS if reference.has_row_lines(g, p) else _C.Sum.COLUMNS
        entry = _C.LineEntry(
            sum=_C.Sum.DIAGONAL if is_diagonal else _C.Sum.ALL if p == FROBENIUS else line,
            rank=1 if is_diagonal else 2 + len(g.stride),
            groups=g.groups,
            eps=g.eps,
            squares=has_squares(g, p),
            disjoint_patterns=reference.has_disjoint_patterns(g),
        )
        entries.append(entry)
    is_nearest = check_method(method) == "nearest" and p != FROBENIUS
    return _C.LinePlan(entries, _C.Method.NEAREST if is_nearest else _C.Method.RESCALE, equality)


def upload_patterns(
    geometry: Geometry, p: Norm, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    is_uniform = geometry.padding_mode == "zeros" and max(geometry.stride, default=1) == 1
    if is_uniform or reference.has_row_lines(geometry, p):
        return None
    if (upload := _upload_patterns(geometry, shape, device)) is None:
        return None
    acquire_uploads(upload)
    return upload.tables[0]


# It never evicts, since a CUDA graph may read a table that it captured from a stored plan.
@functools.cache
def _upload_patterns(
    geometry: Geometry, shape: tuple[int, ...], device: torch.device
) -> Upload | None:
    if len(shape) != 2 + len(geometry.stride) or 0 in shape:
        return None
    table = get_tap_patterns(geometry, shape)
    return None if table is None else Upload([table.astype(np.int32)], device)
