"""A constraint's l2 step, which the kernels follow. Unlike them, it synchronises at each test."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._core.layout import get_compute_dtype, round_to_dtype
from ..._core.linear_operator import Operator
from ..gram.chunks import can_defer
from ..lanczos_config import BELOW_CAP, CONTINUE, TEST_OR_CLIP, Estimates, LanczosConfig, get_limits
from .clipping import clip_convolution, clip_matrix
from .lanczos import (
    KrylovBasis,
    apply_gram,
    collect_estimates,
    find_scale,
    get_key,
    get_matrices,
    hash_indices,
    perturb,
)


def track_layers_(
    operators: Sequence[Operator],
    weights: Sequence[Tensor],
    vectors: Sequence[Tensor],
    blocks: Sequence[Tensor],
    config: LanczosConfig,
) -> tuple[Estimates, list[int]]:
    """Also returns the deferred layers: matrices that still exceed their caps, for Gram powers."""
    assert config.caps is not None
    layers = zip(operators, weights, vectors, blocks or vectors, config.caps, strict=True)
    results, deferred = [], []
    for index, layer in enumerate(layers):  # Each tracker holds a copy of its weight.
        tracker = _LayerTracker(*layer, config)
        results.append(tracker.run_schedule())
        if tracker.is_deferred:
            deferred.append(index)
    return collect_estimates(results), deferred


@dataclasses.dataclass
class _LayerTracker:
    operator: Operator
    weight: Tensor
    vector: Tensor
    block: Tensor
    cap: float
    config: LanczosConfig

    def __post_init__(self) -> None:
        self.limits = get_limits(self.weight.dtype)
        self.is_writable = self.config.skip is None or not self.config.skip.item()
        self.results = self.vector.new_zeros(self.operator.groups, 2)
        self.clip_counts = self.vector.new_zeros(self.operator.groups, dtype=torch.int64)
        # Each group's matrix and norm from before its last clipping.
        self.previous_matrices = get_matrices(self.operator, self.weight).clone()
        self.previous_norms = self.previous_matrices.new_zeros(self.operator.groups)
        self.is_saturated = self.clip_counts.bool()
        self.is_deferred = False
        rank = self.operator.short_side if can_defer(self.operator) else 1
        matrix_share = self.limits.matrix_remainder_share / math.sqrt(rank)
        self.remainder_share = min(self.config.remainder_share, matrix_share)

    def run_schedule(self) -> Tensor:
        """Groups that are clipped at the same iteration share their next search."""
        all_groups = torch.ones(self.operator.groups, dtype=torch.bool, device=self.vector.device)
        pending = {0: all_groups} if self.weight.numel() else {}
        while pending:
            first_iteration = min(pending)
            for restart, groups in self._search(first_iteration, pending.pop(first_iteration)):
                pending[restart] = pending.get(restart, groups) | groups
        return self.results

    def _search(self, first_iteration: int, active: Tensor) -> Iterator[tuple[int, Tensor]]:
        """Yields the groups that it clips, with the index of their next iteration."""
        config, limits, cap = self.config, self.limits, self.cap
        matrices = get_matrices(self.operator, self.weight)
        scale = torch.stack(list(map(find_scale, matrices)))
        scaled = matrices / scale[:, None, None]
        start = perturb(self.vector, config.jitter, get_key(config.step_count, first_iteration))
        basis = KrylovBasis(start, limits.floor)
        is_retried = (self.clip_counts > 0) & can_defer(self.operator)
        is_last = is_retried & (self.clip_counts == limits.max_block_clips)
        deferred_excess = cap * config.min_deferred_excess
        for index, action in enumerate(config.schedule[first_iteration:], first_iteration):
            if len(basis.alphas) < config.max_iterations:
                basis.extend(apply_gram(self.operator, scaled, basis.vectors[-1]))
            if action == CONTINUE:
                continue
            value, residual, vector = basis.compute_ritz_pair(limits.squarings)
            norm = value.sqrt() * scale
            is_valid = (value > 0) & norm.isfinite()
            exceeds = is_valid & (norm > cap * (1 + limits.resolution))
            first_norm = self.results[:, 0].to(norm.dtype)
            remainder = (first_norm - cap) * self.remainder_share
            remainder = remainder.clamp(max=cap * limits.max_remainder)
            remainder = torch.where(is_last, remainder.clamp(min=deferred_excess), remainder)
            needs_clipping = exceeds & (norm - cap > remainder)
            needs_clipping &= self.is_writable and TEST_OR_CLIP in config.schedule[index:]
            bound = torch.where(exceeds, norm, cap) * (1 + config.tolerance)
            is_done = ~is_valid | (basis.compute_growth((bound / scale).square()) >= limits.growth)
            is_done |= len(basis.alphas) == config.max_iterations
            finished = active & is_done & ~needs_clipping
            clipped = active & needs_clipping & (action == TEST_OR_CLIP)

            stopped = finished | clipped
            reported = torch.where(exceeds | ~is_valid, norm, norm.clamp(max=cap * BELOW_CAP))
            results = torch.stack([reported.maximum(first_norm), residual], dim=1)
            self.results[stopped] = results[stopped].to(self.results.dtype)
            if self.is_writable:
                self.vector[stopped & is_valid] = vector[stopped & is_valid].to(self.vector.dtype)
            is_far = norm - cap > remainder.clamp(min=deferred_excess)
            fell_short = stopped & is_retried & exceeds & (needs_clipping | is_far)
            reverted = fell_short & (self.previous_norms <= cap * limits.max_shrinkage)
            if reverted.any():
                self._write_groups(reverted, self.previous_matrices, 0)
            deferred = fell_short & is_far & (is_last | finished | self.is_saturated)
            self.is_deferred |= bool(deferred.any())
            finished, clipped = finished & ~deferred, clipped & ~deferred
            if self.is_writable and config.writes_weights and (finished & exceeds).any():
                factors = (cap / norm * BELOW_CAP)[:, None, None]
                self._write_groups(finished & exceeds, matrices * factors, 0)
            if clipped.any():
                self.previous_matrices[clipped & ~reverted] = matrices[clipped & ~reverted]
                self.previous_norms[clipped & ~reverted] = norm[clipped & ~reverted]
                key = get_key(config.step_count, index + 1)
                for attempt in self.clip_counts[clipped].unique().tolist():
                    self._clip_groups(clipped & (self.clip_counts == attempt), key, attempt)
                self.clip_counts += clipped
                yield index + 1, clipped
            if not (active := active & ~stopped).any():
                return

    def _clip_groups(self, groups: Tensor, key: Tensor, attempt: int) -> None:
        matrices, norm, limits = self.previous_matrices, self.previous_norms, self.limits
        result, vector = matrices.clone(), self.vector[groups].to(matrices.dtype)
        if self.operator.is_matrix:
            jitter = limits.refresh_jitter if attempt > 1 else limits.block_jitter
            block = perturb(self.block, jitter, key ^ 0xFFFFFFFF)[groups]
            block[:, -1] = vector
            if self.operator.block_rows > self.operator.short_side:
                attempt = 2  # A block that spans the matrix is exact once it is well conditioned.
            iterations = (1, limits.retry_iterations, limits.refresh_iterations)[min(attempt, 2)]
            result[groups], block = clip_matrix(
                matrices[groups], block, iterations, norm[groups], self.cap, limits
            )
            self.block[groups] = block.to(self.block.dtype)
            level = (self.cap / norm[groups]).clamp(min=1 / limits.max_shrinkage)
            self.is_saturated[groups] = torch.linalg.svdvals(block)[:, -1] > level
        else:
            options = self.cap, self.config.max_overshoot, limits
            result[groups] = clip_convolution(
                self.operator, matrices[groups], vector, norm[groups], *options
            )
        self._write_groups(groups, result, hash_indices(result, key ^ 0x55555555) >> 16)

    def _write_groups(self, groups: Tensor, matrices: Tensor, dither: Tensor | int) -> None:
        weight = self.weight.detach()
        rounded = round_to_dtype(matrices.to(get_compute_dtype(weight)), weight.dtype, dither)
        merged = torch.where(groups[:, None, None], rounded, weight.reshape(matrices.shape))
        weight.copy_(merged.view(weight.shape))
