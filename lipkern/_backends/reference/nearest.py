"""The nearest point within a cap, line by line. csrc/common/threshold.h explains the search."""

import math

import torch
from torch import Tensor

from ..._core.geometry import DIAGONAL, Layer, Norm, has_squares
from ..._core.layout import (
    get_compute_dtype,
    get_margin,
    get_widest_dtype,
    needs_raising,
    round_to_dtype,
)
from .lines import has_disjoint_patterns, has_row_lines, sum_lines, sum_patterns
from .scale import scale_


class LineSearch:
    """The thresholds of lines that run down `[group, row, channel, tap]`.

    A group's `row_count` rows may be spread over several ranks, which add up their `sum_rows`
    before each `advance`. `layer` has this rank's rows.
    """

    def __init__(
        self,
        layer: Layer,
        p: Norm,
        patterns: Tensor | None,
        cap: float,
        equality: bool,
        row_count: int,
    ) -> None:
        like, geometry, _ = layer
        self.patterns, self.cap, self.squares = patterns, cap, has_squares(geometry, p)
        self.equality, self.row_count = equality, row_count
        self.limit = cap * (1 - get_margin(like))
        self.is_disjoint = patterns is not None and has_disjoint_patterns(geometry)
        self.dtype = get_widest_dtype(like.device)
        self.thresholds = self.norms = torch.zeros((), dtype=self.dtype, device=like.device)
        self.raising_thresholds = self.thresholds
        """For each l1 line, the negative threshold that would raise its sum to the cap."""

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

    def _subtract(self, thresholds: Tensor, blocks: Tensor, groups: slice | Tensor) -> Tensor:
        thresholds = self._expand_to_taps(thresholds, groups, blocks.shape[3])
        return (blocks.abs().to(self.dtype) - thresholds).clamp(min=0)

    def sum_rows(self, blocks: Tensor, groups: slice) -> Tensor:
        """`[sum or count, group, channel, tap]` of what remains after the thresholds."""
        excess = self._subtract(self.thresholds, blocks, groups)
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
        if self.equality and not self.squares:
            lengths = sum_patterns(torch.full_like(totals[0], self.row_count), self.patterns)
            raising = (sums - self.limit) / lengths
            self.raising_thresholds = raising if self.is_disjoint else raising.amax(2, keepdim=True)
        if not self.is_disjoint:
            sums, steps = sums.amax(2, keepdim=True), steps.amax(2, keepdim=True)
        self.norms, self.thresholds = sums.sqrt() if self.squares else sums, self.thresholds + steps
        return (steps > 0).any()

    def shrink(self, blocks: Tensor, groups: slice | Tensor) -> Tensor:
        """The projected blocks, in their own dtype. All are unchanged if any is not finite."""
        is_lowered = (self.norms > self.cap) | (self.thresholds > 0)
        factors = (self.limit / self.norms).clamp(max=1).where(is_lowered, 1)
        thresholds, signs = self.thresholds, blocks
        if self.equality:
            is_raised = needs_raising(self.norms, self.cap, blocks) & ~is_lowered
            if self.squares:
                factors = (self.limit / self.norms).where(is_raised, factors)
            else:
                thresholds = self.raising_thresholds.where(is_raised, thresholds)
                is_kept = self._expand_to_taps(thresholds, groups, blocks.shape[3]) >= 0
                signs = blocks.where(is_kept | (blocks != 0), 0)  # A raised zero is positive.
        sizes = self._subtract(thresholds, blocks, groups)
        sizes = sizes * self._expand_to_taps(factors, groups, blocks.shape[3])
        result = round_to_dtype(sizes.to(get_compute_dtype(blocks)).copysign(signs), blocks.dtype)
        return result.where(self.norms.isfinite().all(), blocks)


def shrink_(
    layer: Layer,
    p: Norm,
    patterns: Tensor | None,
    cap: float,
    equality: bool,
    allowed: Tensor | bool,
) -> None:
    weight, geometry, _ = layer
    if not weight.numel():
        return
    if geometry.kind == DIAGONAL:
        gains = sum_lines(layer, p, None)
        scale_(weight, gains, cap, equality, gains.isfinite().all() & allowed)
        return
    if has_row_lines(geometry, p):
        blocks = weight.reshape(len(weight), -1, 1, 1)
    else:
        blocks = weight.reshape(geometry.groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
    search, groups = LineSearch(layer, p, patterns, cap, equality, blocks.shape[1]), slice(None)
    while search.advance(search.sum_rows(blocks, groups)):
        pass
    result = search.shrink(blocks, groups).reshape(weight.shape)
    weight.copy_(result.where(torch.as_tensor(allowed, device=weight.device), weight))
