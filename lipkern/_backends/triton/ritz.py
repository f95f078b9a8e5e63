"""The test that ends a group's search, as `_Layer._search` of the reference makes it."""

import torch
import triton
import triton.language as tl

from ..lanczos_config import get_limits
from ..reference.tracking import BELOW_CAP
from . import table as fields
from .table import (
    DONE,
    get_region,
    get_search_iteration,
    load_cap,
    load_field,
    locate_program,
)
from .vectors import compute_vector_norm, safe_divide

_SQUARINGS_32 = tl.constexpr(get_limits(torch.float32).squarings)
_SQUARINGS_64 = tl.constexpr(get_limits(torch.float64).squarings)
_GROWTH = tl.constexpr(get_limits(torch.float32).growth)
_REFRESH_RATIO = tl.constexpr(get_limits(torch.float32).refresh_ratio)
_MAX_REMAINDER = tl.constexpr(get_limits(torch.float32).max_remainder)
_BELOW_CAP = tl.constexpr(BELOW_CAP)


@triton.jit
def _compute_ritz_pair(
    alphas: tl.tensor, betas: tl.tensor, length: tl.tensor, MATRIX_SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The eigenvalue, the relative residual, and the eigenvector's image."""
    SQUARINGS: tl.constexpr = _SQUARINGS_64 if alphas.dtype == tl.float64 else _SQUARINGS_32
    row, column = tl.arange(0, MATRIX_SIZE)[:, None], tl.arange(0, MATRIX_SIZE)[None, :]
    tridiagonal = tl.where(row == column, alphas[:, None], 0.0)
    tridiagonal = tl.where(row == column + 1, betas[:, None], tridiagonal)
    tridiagonal = tl.where(row + 1 == column, betas[None, :], tridiagonal)

    power = tl.where((row < length) & (column < length), tridiagonal, 0.0)
    for _ in range(SQUARINGS):
        power *= safe_divide(1.0, tl.max(tl.abs(power)))
        power = tl.dot(power, power, input_precision="ieee", out_dtype=power.dtype)
    eigenvector = tl.sum(tl.where(column == 0, power, 0.0), 1)
    eigenvector = safe_divide(eigenvector, tl.max(tl.abs(eigenvector)))
    eigenvector = safe_divide(eigenvector, tl.sqrt(tl.sum(eigenvector * eigenvector)))
    image = tl.sum(tridiagonal * eigenvector[None, :], 1)
    eigenvalue = tl.sqrt(tl.sum(image * image))
    residual_vector = image - tl.sum(image * eigenvector) * eigenvector
    residual = safe_divide(tl.sqrt(tl.sum(residual_vector * residual_vector)), eigenvalue)
    return eigenvalue, residual, image


@triton.jit
def _has_grown(
    layer: tl.tensor,
    workspace: tl.tensor,
    group: tl.tensor,
    length: tl.tensor,
    last_beta: tl.tensor,
    point: tl.tensor,
) -> tl.tensor:
    """Whether `compute_growth` of the reference reaches its limit."""
    previous, previous_beta = tl.zeros((), point.dtype), tl.zeros((), point.dtype)
    current, total = previous + 1, previous + 1
    j = 0
    while (j < length) & (total < _GROWTH):
        alpha = tl.load(get_region(layer, workspace, fields.ALPHA, j) + group)
        beta_pointer = get_region(layer, workspace, fields.NORM, j + 1) + group
        beta = tl.where(j + 1 < length, tl.load(beta_pointer, j + 1 < length, 0.0), last_beta)
        following = safe_divide((point - alpha) * current - previous_beta * previous, beta)
        previous, current, previous_beta = current, following, beta
        total += tl.where(beta == 0, 2 * _GROWTH, current * current)
        j += 1
    return tl.where(total < _GROWTH, False, True)


@triton.jit(do_not_specialize=["iteration", "max_iterations", "next_clip"])
def evaluate_search(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    next_clip: tl.tensor,
    caps: tl.tensor,
    skip: tl.tensor,
    group_results: tl.tensor,
    tolerance: tl.float64,
    resolution: tl.float64,
    remainder_share: tl.float64,
    MATRIX_SIZE: tl.constexpr,
) -> None:
    """One group per program, before `iteration`. MATRIX_SIZE exceeds the length of any search.

    `next_clip` is the first iteration from this one on that a clipping may precede, or 0.
    """
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, group = locate_program(table, layer_indices, fields.FIRST_GROUP)
    elapsed = get_search_iteration(layer, workspace, group, iteration)
    if elapsed < 0:
        return
    length, i = tl.minimum(elapsed, max_iterations), tl.arange(0, MATRIX_SIZE)
    alphas = tl.load(get_region(layer, workspace, fields.ALPHA, i) + group, i < length, 0.0)
    betas = tl.load(get_region(layer, workspace, fields.NORM, i) + group, i < length, 0.0)
    last_beta = compute_vector_norm(layer, workspace, group, length)
    betas = tl.where(i == length, last_beta, betas)
    eigenvalue, residual, image = _compute_ritz_pair(alphas, betas, length, MATRIX_SIZE)
    scale = tl.load(get_region(layer, workspace, fields.SCALE, 0) + group)
    norm = tl.sqrt(eigenvalue) * scale

    result = group_results + 2 * (load_field(layer, fields.FIRST_GROUP) + group)
    first_norm = tl.load(result, elapsed < iteration, 0.0)
    cap = load_cap(caps, layer_indices).to(dtype)
    is_valid = (eigenvalue > 0) & (norm < float("inf"))
    exceeds = is_valid & (norm > cap * (1 + tl.full((), resolution, dtype)))
    is_writable = exceeds & (tl.load(skip) == 0)
    remainder = tl.where(exceeds, first_norm - cap, 0.0) * tl.full((), remainder_share, dtype)
    needs_clipping = (
        is_writable & (next_clip > 0) & (norm - cap > tl.minimum(remainder, cap * _MAX_REMAINDER))
    )
    bound = safe_divide(tl.where(exceeds, norm, cap) * (1 + tl.full((), tolerance, dtype)), scale)
    has_grown = _has_grown(layer, workspace, group, length, last_beta, bound * bound)
    is_done = tl.where(is_valid, has_grown | (length == max_iterations), True)
    if tl.where(needs_clipping, next_clip != iteration, is_done == 0):
        return

    tl.debug_barrier()  # Every warp has read the state that follows.
    start = tl.where(needs_clipping, tl.full((), iteration, dtype), DONE)
    tl.store(get_region(layer, workspace, fields.START, 0) + group, start)
    tl.store(get_region(layer, workspace, fields.LENGTH, 0) + group, length.to(dtype))
    tl.store(get_region(layer, workspace, fields.ESTIMATE, 0) + group, norm)
    is_far = (elapsed < iteration) | (norm > cap * _REFRESH_RATIO)
    tl.store(get_region(layer, workspace, fields.IS_REFRESHED, 0) + group, is_far.to(dtype))
    factor = tl.where(is_writable, safe_divide(cap, norm) * _BELOW_CAP, 1.0)
    tl.store(get_region(layer, workspace, fields.FACTOR, 0) + group, factor)
    # NaN coefficients keep the stored vector.
    coefficients = tl.where(
        is_valid, safe_divide(safe_divide(image, eigenvalue), betas), float("nan")
    )
    tl.store(get_region(layer, workspace, fields.COEFFICIENT, i) + group, coefficients, i <= length)
    within = tl.where(is_valid, tl.minimum(norm, cap * _BELOW_CAP), norm)
    tl.store(result, tl.maximum(tl.where(exceeds, norm, within), first_norm, tl.PropagateNan.ALL))
    tl.store(result + 1, residual)
