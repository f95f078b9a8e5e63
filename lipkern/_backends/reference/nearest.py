"""The nearest point within a cap, line by line. csrc/common/threshold.h explains the search."""

import math

import torch
from torch import Tensor

from ..._core.geometry import DIAGONAL, TWO_TO_INF, Geometry, Layer, Norm
from ..._core.layout import get_compute_dtype, get_margin, get_widest_dtype, round_to_dtype
from .lines import has_disjoint_patterns, has_row_lines, sum_lines, sum_patterns
from .scale import scale_


class LineSearch:
    """The thresholds of lines that run down `[group, row, channel, tap]`.

    The rows may be spread over several ranks, which add up their `sum_rows` before each `advance`.
    """

    def __init__(
        self, geometry: Geometry, p: Norm, patterns: Tensor | None, cap: float, like: Tensor
    ) -> None:
        self.patterns, self.cap, self.squares = patterns, cap, p == TWO_TO_INF
        self.is_disjoint = patterns is not None and has_disjoint_patterns(geometry)
        self.dtype = get_widest_dtype(like.device)
        self.thresholds = self.norms = torch.zeros((), dtype=self.dtype, device=like.device)

    def _expand_to_taps(self, values: Tensor, groups: slice | Tensor, taps: int) -> Tensor:
        """From `[group, channel, line]` to `[group, 1, channel, tap]`."""
        if values.dim() == 0:
            return values
        values = values[groups]
        if self.patterns is not None and self.is_disjoint:
            shares = (values[..., None] * self.patterns[..., 1]).flatten(2)
            indices = self.patterns[..., 0].flatten()
            values = values.new_zeros(*values.shape[:2], taps).index_add(2, indices, shares)
        return values[:, None]

    def _subtract_thresholds(self, blocks: Tensor, groups: slice | Tensor) -> Tensor:
        thresholds = self._expand_to_taps(self.thresholds, groups, blocks.shape[3])
        return (blocks.abs().to(self.dtype) - thresholds).clamp(min=0)

    def sum_rows(self, blocks: Tensor, groups: slice) -> Tensor:
        """`[sum or count, group, channel, tap]` of what remains after the thresholds."""
        excess = self._subtract_thresholds(blocks, groups)
        sums = (excess.square() if self.squares else excess).sum(1)
        return torch.stack([sums, (excess > 0).sum(1, dtype=self.dtype)])

    def advance(self, totals: Tensor) -> Tensor:
        """Takes one Newton step. Returns whether any line needs another."""
        sums, counts = (sum_patterns(part, self.patterns) for part in totals)
        eps = torch.finfo(self.dtype).eps
        target = ((sums + counts * self.thresholds) * (64 * eps)).clamp(min=self.cap)
        steps = (sums * (1 - 16 * eps) - target) / counts
        is_active = (sums > target * (1 + 32 * eps)) & (steps > self.thresholds * eps)
        steps = steps.where(is_active & sums.isfinite().all() & (not self.squares), 0)
        if not self.is_disjoint:
            sums, steps = sums.amax(2, keepdim=True), steps.amax(2, keepdim=True)
        self.norms, self.thresholds = sums.sqrt() if self.squares else sums, self.thresholds + steps
        return (steps > 0).any()

    def shrink(self, blocks: Tensor, groups: slice | Tensor) -> Tensor:
        """The projected blocks, in their own dtype. All are unchanged if any is not finite."""
        limit = self.cap * (1 - get_margin(blocks))
        is_changed = (self.norms > self.cap) | (self.thresholds > 0)
        factors = (limit / self.norms).clamp(max=1).where(is_changed, 1)
        sizes = self._subtract_thresholds(blocks, groups)
        sizes = sizes * self._expand_to_taps(factors, groups, blocks.shape[3])
        result = round_to_dtype(sizes.to(get_compute_dtype(blocks)).copysign(blocks), blocks.dtype)
        return result.where(self.norms.isfinite().all(), blocks)


def shrink_(
    layer: Layer, p: Norm, patterns: Tensor | None, cap: float, allowed: Tensor | bool
) -> None:
    weight, geometry, _ = layer
    if not weight.numel():
        return
    if geometry.kind == DIAGONAL:
        gains = sum_lines(layer, p, None)
        scale_(weight, gains, cap, gains.isfinite().all() & allowed)
        return
    if has_row_lines(geometry, p):
        blocks = weight.reshape(len(weight), -1, 1, 1)
    else:
        blocks = weight.reshape(geometry.groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    search, groups = LineSearch(geometry, p, patterns, cap, weight), slice(None)
    while search.advance(search.sum_rows(blocks, groups)):
        pass
    result = search.shrink(blocks, groups).reshape(weight.shape)
    weight.copy_(result.where(torch.as_tensor(allowed, device=weight.device), weight))
