"""Finds an orthogonal kernel near any finite one. It waits for the device."""

from typing import Any

import torch
from torch import Tensor

from .form import KernelForm, orient_matrices
from .overlaps import Correlator
from .polar import center_grams_, compute_factors, compute_frobenius_norms, multiply_in_layout
from .step import bound_deviations, iterate_convolutions, normalize_kernels

_MAX_ITERATION_COUNT = 200
"""Of a convolution. Its error falls only as a power of this count."""

_TRIAL_ITERATION_COUNT = 15

_MAX_VARIATION = 0.25
"""A kernel that starts within it, such as a trained orthogonal one, is never factorised."""

_NULL_SHARE = 1e-3
"""Of the mean squared norm of a filter. A direction below it counts as zero."""

_FILL_SHARE = 0.1
"""Of a filter's norm. Larger values would converge sooner, and move the other filters more."""

_MIN_VARIATION = 2e-4
"""The iterations end once each group is within it."""


def find_orthogonal_kernels(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns kernels with singular values of 1. For a matrix or one channel, the nearest ones."""
    kernels = normalize_kernels(kernels)[0]
    if not form.has_overlaps:
        return orient_matrices(form, _compute_polar_factors(orient_matrices(form, kernels)))
    if form.rows == form.columns == 1:
        return _factorize_kernels(form, kernels)
    kernels, is_far = _fill_null_space(form, kernels)
    current = extrapolated = iterate_convolutions(form, kernels, 1).kernels
    for index in range(_MAX_ITERATION_COUNT):
        if index == _TRIAL_ITERATION_COUNT:
            # The iterations cannot remove a zero singular value, which most square kernels have at
            # some frequency. A bound below 1 shows that there is none.
            is_regular = bound_deviations(form, current) < 0.9
            if (has_failed := (is_far & ~is_regular).flatten()).any():
                factorized = _factorize_kernels(form, kernels[has_failed])
                current[has_failed] = extrapolated[has_failed] = factorized
        previous, (current, variations, *_) = current, iterate_convolutions(form, extrapolated, 1)
        if variations.max() <= _MIN_VARIATION:
            break
        extrapolated = current.lerp(previous, -index / (index + 3))  # Nesterov's momentum.
    return current


def _fill_null_space(form: KernelForm, kernels: Tensor) -> tuple[Tensor, Tensor]:
    """The iterations keep a zero filter at zero, so it gets small values that depend on its shape.

    The second result says whether a group is far from orthogonal, apart from such filters.
    """
    overlaps = Correlator(form, kernels).compute_overlaps()
    center = overlaps.shape[1] // 2
    values, vectors = torch.linalg.eigh(overlaps[:, center])
    is_null = values <= _NULL_SHARE * values.mean(1, keepdim=True)
    ranks = form.short_side - is_null.sum(1)
    second_moments = ranks * overlaps.square().sum((1, 2, 3)) / values.sum(1).square()
    is_near = (second_moments <= 1 + _MAX_VARIATION**2) & (2 * ranks > form.short_side)
    if is_null.any():
        noise = torch.randn(
            kernels.shape[1:], generator=torch.Generator().manual_seed(0), device="cpu"
        )
        noise = (noise / noise.norm()).to(kernels).expand_as(kernels)
        scales = _FILL_SHARE * compute_frobenius_norms(kernels).clamp(min=1)
        overlaps.zero_()[:, center] = scales * (vectors * is_null[:, None] @ vectors.mT)
        kernels = kernels + Correlator(form, noise).multiply(overlaps)
    return kernels, ~is_near[:, None, None]


def sample_orthogonal_kernels(
    form: KernelForm, like: Tensor, generator: torch.Generator | None
) -> Tensor:
    """The iterations would only converge slowly for square kernels, or fail."""
    kernels = torch.empty_like(like).normal_(generator=generator)
    is_square = form.has_overlaps and form.rows == form.columns
    return (_factorize_kernels if is_square else find_orthogonal_kernels)(form, kernels)


def _compute_polar_factors(matrices: Tensor) -> Tensor:
    """The matrices are wide. The SVD is for those that are far from orthogonal, or of low rank."""
    gram = center_grams_(matrices @ matrices.mT)
    factors, has_converged = compute_factors(gram, 6, 4 * torch.finfo(matrices.dtype).eps)
    if has_converged:
        return multiply_in_layout(factors, matrices)
    left, _, right = torch.linalg.svd(matrices.mT, full_matrices=False)
    # A further iteration removes the SVD's rounding, which grows with the size on a GPU.
    result = (left @ right).mT
    return multiply_in_layout(compute_factors(center_grams_(result @ result.mT), 1)[0], result)


def _factorize_kernels(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns exactly orthogonal kernels: an orthogonal matrix, and a factor for each later lag.

    A factor delays a subspace of the long side by one lag along one axis, which is an orthogonal
    map. Each is chosen so that undoing it keeps the most of the kernel's energy in one lag fewer.
    For a depthwise kernel this keeps the largest tap, which is the nearest result. Taps beyond the
    last whole lag become zero.
    """
    counts = [taps // phases for taps, phases in zip(form.taps, form.phases, strict=True)]
    rank = len(counts)
    pairs = list(zip(counts, form.phases, strict=True))
    result = kernels.new_zeros(len(kernels), form.rows, form.channels, *form.taps)
    window: Any = ..., *(slice(count * phases) for count, phases in pairs)
    shape = *result.shape[:3], *(size for pair in pairs for size in pair)
    row_axes, column_axes = [1], [2, *range(4, 3 + 2 * rank, 2)]
    sides = row_axes + column_axes if form.is_tall else column_axes + row_axes
    order = 0, *sides, *range(3, 3 + 2 * rank, 2)
    permuted = kernels.reshape(result.shape)[window].reshape(shape).permute(order)
    # The axes are the group, the long side, the short side and the lags.
    remainder = permuted.reshape(len(kernels), -1, form.short_side, *counts)

    factors = []
    for step in range(1, max(counts)):
        for axis in [3 + i for i in range(rank) if counts[i] > step]:
            length = remainder.shape[axis] - 1
            early, late = remainder.narrow(axis, 0, length), remainder.narrow(axis, 1, length)
            first, last = (remainder.select(axis, i).flatten(2) for i in (0, -1))
            gains, vectors = torch.linalg.eigh(last @ last.mT - first @ first.mT)
            projector = vectors * (gains > 0)[:, None] @ vectors.mT
            remainder = early + _apply_matrices(projector, late - early)
            factors.append((axis, projector))

    product = _compute_polar_factors(remainder.flatten(2).mT).mT.reshape(remainder.shape)
    for axis, projector in reversed(factors):
        delayed = _apply_matrices(projector, product)
        zeros = torch.zeros_like(product.narrow(axis, 0, 1))
        product = torch.cat([product - delayed, zeros], axis) + torch.cat([zeros, delayed], axis)
    restored = product.reshape(permuted.shape).movedim(list(range(len(order))), order)
    result[window] = restored.reshape(result[window].shape)
    return result.flatten(2)


def _apply_matrices(matrices: Tensor, kernels: Tensor) -> Tensor:
    return (matrices @ kernels.flatten(2)).view(kernels.shape)
