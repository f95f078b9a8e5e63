"""The norms that are the largest sum over a line: l1, l-infinity, 2→∞ and a diagonal layer's."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import _C
from .._core.geometry import DIAGONAL, METHODS, TWO_TO_INF, Geometries, Geometry, Norm
from .._core.layout import get_compute_dtype
from .._core.taps import get_tap_patterns
from .._utils.upload import Upload, acquire_uploads
from .dispatch import uses_reference
from .reference import lines as reference


class LinePlan(NamedTuple):
    native: _C.LinePlan
    geometries: Geometries
    diagonal: list[int]
    patterned: list[int]

    def list_extras(self, weights: list[Tensor], variances: list[Tensor]) -> list[Tensor | None]:
        """Each layer's running variance, its tap patterns or None."""
        if len(weights) != len(self.geometries) or len(variances) != len(self.diagonal):
            raise ValueError(
                f"the geometry describes {len(self.geometries)} weights and {len(self.diagonal)} "
                f"variances, got {len(weights)} and {len(variances)}"
            )
        extras: list[Tensor | None] = [None] * len(weights)
        for i, variance in zip(self.diagonal, variances, strict=True):
            extras[i] = variance
        for i in self.patterned:
            extras[i] = upload_patterns(self.geometries[i], weights[i].shape, weights[i].device)
        return extras


@functools.lru_cache(maxsize=256)
def get_plan(geometries: Geometries, p: Norm, method: str = "rescale") -> LinePlan:
    if method not in METHODS:
        raise ValueError(f"method must be one of {METHODS}, got {method!r}")
    entries, diagonal, patterned = [], [], []
    for i, g in enumerate(geometries):
        if g.kind == DIAGONAL:
            entries.append(_C.LineEntry(_C.Sum.DIAGONAL, 1, 1, g.eps, False, False))
            diagonal.append(i)
            continue
        if p not in (1, math.inf, TWO_TO_INF):
            raise ValueError(f"p must be 1, inf or (2, inf) for a norm over lines, got {p}")
        by_rows = reference.has_row_lines(g, p)
        kind = _C.Sum.ROWS if by_rows else _C.Sum.COLUMNS
        flags = p == TWO_TO_INF, reference.has_disjoint_patterns(g)
        entries.append(_C.LineEntry(kind, 2 + len(g.stride), g.groups, 0.0, *flags))
        if not by_rows and (g.padding_mode != "zeros" or max(g.stride, default=1) > 1):
            patterned.append(i)
    return LinePlan(
        _C.LinePlan(entries, getattr(_C.Method, method.upper())), geometries, diagonal, patterned
    )


def upload_patterns(
    geometry: Geometry, shape: tuple[int, ...], device: torch.device
) -> Tensor | None:
    if (upload := _upload_patterns(geometry, shape, device)) is None:
        return None
    acquire_uploads(upload)
    return upload.tables[0]


# Never evicted, since plans use the tables again without acquiring them, also in a CUDA graph.
@functools.cache
def _upload_patterns(
    geometry: Geometry, shape: tuple[int, ...], device: torch.device
) -> Upload | None:
    if len(shape) != 2 + len(geometry.stride) or 0 in shape:
        return None
    table = get_tap_patterns(geometry, shape)
    return None if table is None else Upload([table.astype(np.int32)], device)


def allocate_norms(weights: list[Tensor]) -> Tensor:
    if not weights:
        raise ValueError("weights must not be empty")
    return weights[0].new_empty(len(weights), dtype=get_compute_dtype(*weights))


def check_layers(
    weights: list[Tensor], variances: list[Tensor], geometries: Geometries, p: Norm
) -> list[Tensor | None]:
    """Raises unless the tensors fit the geometries. Returns the plan's extras."""
    plan = get_plan(geometries, p)
    extras = plan.list_extras(weights, variances)
    plan.native.describe(weights, extras, None, allocate_norms(weights), None, None)
    return extras


def compute_norms(
    weights: list[Tensor], variances: list[Tensor], geometries: Geometries, p: Norm
) -> Tensor:
    plan, norms = get_plan(geometries, p), allocate_norms(weights)
    extras = plan.list_extras(weights, variances)
    call = plan.native.describe(weights, extras, None, norms, None, None)
    if call.launch():
        return norms
    if not uses_reference(norms.device):
        weights = list(weights)
        for i in call.unsupported:
            weights[i] = weights[i].contiguous()
        extras = plan.list_extras(weights, [variance.contiguous() for variance in variances])
        if plan.native.describe(weights, extras, None, norms, None, None).launch():
            return norms
    for i, weight in enumerate(weights):
        norms[i] = reference.compute_norm(weight.detach(), geometries[i], p, extras[i])
    return norms


def compute_gradients(
    weights: list[Tensor], variances: list[Tensor], geometries: Geometries, p: Norm
) -> list[Tensor]:
    layers = zip(weights, geometries, check_layers(weights, variances, geometries, p), strict=True)
    return [reference.compute_gradient(weight, g, p, extra) for weight, g, extra in layers]
