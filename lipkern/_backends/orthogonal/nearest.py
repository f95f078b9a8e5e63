"""Finds an orthogonal kernel near any finite one. It waits for the device."""

from typing import Any

import torch
from torch import Tensor

from .polar import compute_factors, compute_gram, multiply_in_layout, orthogonalize
from .response import KernelForm, compute_response, crop_response
from .step import normalize_kernels

_MAX_ITERATION_COUNT = 100
"""Of a convolution. Its error falls only as a power of this count."""

_TRIAL_ITERATION_COUNT = 10

_MAX_TRIAL_DEVIATION = 0.2
"""Of a squared singular value from 1. A group beyond it after the trial is factorised instead."""

_MAX_CHANGE = 1e-5
"""The iterations end when one changes each group by less than this fraction of its norm."""


def find_orthogonal_kernels(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns kernels with singular values of 1. For a matrix, it is the nearest one."""
    kernels = normalize_kernels(kernels)[0]
    if not form.has_overlaps:
        return _compute_polar_factors(kernels)
    # Alternating projections with Nesterov's momentum. They cannot cross a zero singular value,
    # so they fail on most square kernels that are far from orthogonal.
    current = extrapolated = kernels
    for index in range(_MAX_ITERATION_COUNT):
        gram = compute_gram(response := compute_response(form, extrapolated))
        previous, current = current, crop_response(form, orthogonalize(response, gram, 1))
        change = torch.linalg.vector_norm(current - extrapolated, dim=(1, 2)).max().item()
        is_converged = change < _MAX_CHANGE * form.short_side**0.5
        extrapolated = current.lerp(previous, -index / (index + 3))
        if index == _TRIAL_ITERATION_COUNT or (is_converged and index < _TRIAL_ITERATION_COUNT):
            response = compute_response(form, current)
            eigenvalues = torch.linalg.eigvalsh(response @ response.mH).view(len(kernels), -1)
            if (has_failed := (eigenvalues - 1).abs().amax(1) > _MAX_TRIAL_DEVIATION).any():
                factorized = factorize_kernels(form, kernels[has_failed])
                current[has_failed] = extrapolated[has_failed] = factorized
        if is_converged:
            break
    return current


def _compute_polar_factors(matrices: Tensor) -> Tensor:
    """The SVD also completes a matrix of low rank. It takes float64 to resolve one of high rank."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    factors, has_converged = compute_factors(compute_gram(wide), 4, 4 * torch.finfo(wide.dtype).eps)
    if has_converged:
        result = multiply_in_layout(factors, wide)
    else:
        left, _, right = torch.linalg.svd(wide.mT, full_matrices=False)
        result = (left @ right).mT
    return result.mT if is_tall else result


def factorize_kernels(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns exactly orthogonal kernels: an orthogonal matrix, and a factor for each later lag.

    A factor delays a subspace of the long side by one lag along one axis, which is an orthogonal
    map. Each is chosen so that undoing it keeps the most of the kernel's energy in one lag fewer.
    For a depthwise kernel this keeps the largest tap, which is the nearest result. Taps beyond the
    last whole lag become zero.
    """
    counts = [taps // phases for taps, phases in zip(form.taps, form.phases, strict=True)]
    rank, is_tall = len(counts), form.rows > form.columns
    pairs = list(zip(counts, form.phases, strict=True))
    result = kernels.new_zeros(len(kernels), form.rows, form.channels, *form.taps)
    window: Any = ..., *(slice(count * phases) for count, phases in pairs)
    shape = *result.shape[:3], *(size for pair in pairs for size in pair)
    row_axes, column_axes = [1], [2, *range(4, 3 + 2 * rank, 2)]
    sides = row_axes + column_axes if is_tall else column_axes + row_axes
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

    product = _compute_polar_factors(remainder.flatten(2)).reshape(remainder.shape)
    for axis, projector in reversed(factors):
        delayed = _apply_matrices(projector, product)
        zeros = torch.zeros_like(product.narrow(axis, 0, 1))
        product = torch.cat([product - delayed, zeros], axis) + torch.cat([zeros, delayed], axis)
    restored = product.reshape(permuted.shape).movedim(list(range(len(order))), order)
    result[window] = restored.reshape(result[window].shape)
    return result.flatten(2)


def _apply_matrices(matrices: Tensor, kernels: Tensor) -> Tensor:
    return (matrices @ kernels.flatten(2)).view(kernels.shape)
