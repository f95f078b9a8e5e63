"""The largest singular value of A(ω) = Σₜ Wₜ · exp(iω · lagₜ) over a grid of frequencies.

A(ω)A(ω)ᴴ is a trigonometric polynomial too. Its coefficients, one matrix for each difference of two
lags, are computed once, and then a frequency costs a weighted sum instead of a matrix product.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .rounding import LINALG_ERROR

# A batch of frequencies with this many matrix entries stays in the cache.
_MAX_BATCH_ENTRIES = 2**18
# This exceeds the error of any product that underflows, for weights and scales of at most 1.
_UNDERFLOW_ERROR = 2.0**-450


class FrequencyGrid(NamedTuple):
    """One axis's frequencies, π · k / denominator for k in `numerators`."""

    numerators: Tensor
    denominator: int
    taps: dict[int, tuple[int, int]]
    """The stride phase and the lag of each tap that reads an input."""

    def compute_angles(self, lag: int) -> Tensor:
        """ω · lag at each frequency, reduced exactly to [0, 2π)."""
        return (self.numerators * lag % (2 * self.denominator)).double() * (
            math.pi / self.denominator
        )


def compute_max_squared_norms(
    weight: Tensor, grids: Sequence[FrequencyGrid], scales: Tensor
) -> list[float]:
    """For each row d of `scales`, an upper bound on ‖diag(d) · A(ω)‖² over the grid.

    `weight` is `[output, input, *taps]`. Its entries, and those of `scales`, are within [-1, 1].
    """
    lags, terms = _compute_gram_terms(weight, grids)
    waves, size = _compute_waves(lags, grids), len(weight)
    outer_scales = scales[:, :, None] * scales[:, None, :]

    def compute_grams(frequencies: Tensor) -> Tensor:
        real, imaginary = (
            wave[frequencies] @ term for wave, term in zip(waves, terms, strict=True)
        )
        return torch.complex(real, imaginary).view(-1, size, size)

    # The largest Frobenius norms come first, so that few later frequencies raise a maximum.
    frobenius = torch.stack([_bound_frobenius_norms(waves, terms, x) for x in outer_scales])
    maxima = [
        torch.linalg.eigvalsh(compute_grams(index[None]) * outer).max().item()
        for index, outer in zip(frobenius.argmax(1), outer_scales, strict=True)
    ]
    priorities = (frobenius / frobenius.amax(1, keepdim=True)).nan_to_num(0).amax(0)
    for batch in priorities.argsort(descending=True).split(max(1, _MAX_BATCH_ENTRIES // size**2)):
        current = scales.new_tensor(maxima)[:, None]
        grams = compute_grams(batch[~(frobenius[:, batch] <= current).all(0)])
        # G ≤ maximum / d² for every d at once: one factorisation clears most frequencies.
        limits = (current / scales.square()).nan_to_num(1e300, 1e300)
        grams = select_exceeding(grams, limits.amin(0))
        for k, outer in enumerate(outer_scales if len(grams) else ()):
            maxima[k] = raise_max_eigenvalue(grams * outer, maxima[k])

    # An entry of the Gram matrix is off by a multiple of the norms of its two rows of taps.
    tap_count = weight[0, 0].numel()
    entry_error = tap_count * (weight[0].numel() + len(lags)) * LINALG_ERROR
    squared_norms = scales.square() @ torch.linalg.vector_norm(weight.flatten(1), dim=1).square()
    return [
        max(maximum, 0) * (1 + size**2 * LINALG_ERROR) + entry_error * norm + _UNDERFLOW_ERROR
        for maximum, norm in zip(maxima, squared_norms.tolist(), strict=True)
    ]


def select_exceeding(grams: Tensor, limit: Tensor | float) -> Tensor:
    """The Hermitian matrices G for which diag(limit) - G has no Cholesky factor."""
    gap = -grams
    gap.diagonal(dim1=1, dim2=2).add_(limit)
    return grams[torch.linalg.cholesky_ex(gap.mT).info != 0]  # `mT` has LAPACK's layout.


def raise_max_eigenvalue(grams: Tensor, current_max: float) -> float:
    """The largest eigenvalue in a batch, or `current_max` if that is larger."""
    if current_max > 0:  # Factorising is several times cheaper than computing eigenvalues.
        grams = select_exceeding(grams, current_max)
    if len(grams) == 0:
        return current_max
    return max(current_max, torch.linalg.eigvalsh(grams).max().item())


def _compute_gram_terms(
    weight: Tensor, grids: Sequence[FrequencyGrid]
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Each difference l of lags, and the flattened coefficients of cos(ωl) and of i · sin(ωl)."""
    taps = [
        (*zip(*(grid.taps[i] for grid, i in zip(grids, index, strict=True)), strict=True), index)
        for index in itertools.product(*(grid.taps for grid in grids))
    ]
    matrices = [weight[(..., *index)].contiguous() for *_, index in taps]
    sums: dict[tuple[int, ...], Tensor] = {}
    for t, s in itertools.combinations_with_replacement(range(len(taps)), 2):
        if taps[t][0] == taps[s][0]:  # Different stride phases are different input channels.
            lag = tuple(a - b for a, b in zip(taps[s][1], taps[t][1], strict=True))
            if lag not in sums:
                sums[lag] = weight.new_zeros(len(weight), len(weight))
            sums[lag].addmm_(matrices[s], matrices[t].T, alpha=0.5 if t == s else 1)
    stacked = torch.stack(list(sums.values()))
    cosine_terms, sine_terms = stacked + stacked.mT, stacked - stacked.mT
    return torch.tensor(list(sums)), (cosine_terms.flatten(1), sine_terms.flatten(1))


def _compute_waves(lags: Tensor, grids: Sequence[FrequencyGrid]) -> tuple[Tensor, Tensor]:
    """cos(ω · l) and sin(ω · l), as `[frequency, lag]`."""
    angles = torch.zeros(1, len(lags), dtype=torch.float64)
    for grid, axis_lags in zip(grids, lags.T.tolist(), strict=True):
        axis_angles = torch.stack([grid.compute_angles(lag) for lag in axis_lags], 1)
        angles = (angles[:, None] + axis_angles).flatten(0, 1)
    return angles.cos(), angles.sin()


def _bound_frobenius_norms(
    waves: Sequence[Tensor], terms: Sequence[Tensor], outer_scales: Tensor
) -> Tensor:
    """Bounds the Frobenius norm, and so the eigenvalues, of each frequency's scaled Gram matrix."""
    squares = waves[0].new_zeros(len(waves[0]))
    for wave, term in zip(waves, terms, strict=True):
        scaled = term * outer_scales.view(-1)
        products = scaled @ scaled.T
        error = len(term) * sum(term.shape) * LINALG_ERROR * products.trace()
        squares += ((wave @ products) * wave).sum(1) + error
    return squares.sqrt_()
