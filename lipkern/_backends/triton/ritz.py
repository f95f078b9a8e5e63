"""The test that ends a group's search, which follows `_LayerTracker._search` of the reference."""

import triton
import triton.language as tl

from ..reference.tracking import BELOW_CAP
from . import table as fields
from .table import (
    DONE,
    LIMITS,
    LIMITS_64,
    Program,
    get_region,
    get_search_iteration,
    load_field,
    load_program,
)
from .vectors import compute_vector_norm, safe_divide

_BELOW_CAP = tl.constexpr(BELOW_CAP)


@triton.jit
def _compute_ritz_pair(
    alphas: tl.tensor, betas: tl.tensor, length: tl.tensor, MATRIX_SIZE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The eigenvalue, the relative residual, and the eigenvector's image."""
    limits: tl.constexpr = LIMITS_64 if alphas.dtype == tl.float64 else LIMITS
    row, column = tl.arange(0, MATRIX_SIZE)[:, None], tl.arange(0, MATRIX_SIZE)[None, :]
    tridiagonal = tl.where(row == column, alphas[:, None], 0.0)
    tridiagonal = tl.where(row == column + 1, betas[:, None], tridiagonal)
    tridiagonal = tl.where(row + 1 == column, betas[None, :], tridiagonal)

    power = tl.where((row < length) & (column < length), tridiagonal, 0.0)
    for _ in range(limits.value.squarings):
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
    program: Program, length: tl.tensor, last_beta: tl.tensor, point: tl.tensor
) -> tl.tensor:
    """Whether `compute_growth` of the reference reaches its limit."""
    previous, previous_beta = tl.zeros((), point.dtype), tl.zeros((), point.dtype)
    current, total = previous + 1, previous + 1
    j = 0
    while (j < length) & (total < LIMITS.value.growth):
        alpha = tl.load(get_region(program, fields.ALPHA, j))
        beta_pointer = get_region(program, fields.NORM, j + 1)
        beta = tl.where(j + 1 < length, tl.load(beta_pointer, j + 1 < length, 0.0), last_beta)
        following = safe_divide((point - alpha) * current - previous_beta * previous, beta)
        previous, current, previous_beta = current, following, beta
        total += tl.where(beta == 0, 2 * LIMITS.value.growth, current * current)
        j += 1
    return tl.where(total < LIMITS.value.growth, False, True)


@triton.jit(do_not_specialize=["iteration", "max_iterations", "next_clip"])
def evaluate_search(
    table: tl.tensor,
    programs: tl.tensor,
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
    """Tests one group per program, before `iteration`. MATRIX_SIZE exceeds any search's length.

    `next_clip` is the first iteration from this one on that a clipping may precede, or 0.
    """
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    elapsed = get_search_iteration(program, iteration)
    if elapsed < 0:
        return
    length, i = tl.minimum(elapsed, max_iterations), tl.arange(0, MATRIX_SIZE)
    alphas = tl.load(get_region(program, fields.ALPHA, i), i < length, 0.0)
    betas = tl.load(get_region(program, fields.NORM, i), i < length, 0.0)
    last_beta = compute_vector_norm(program, length)
    betas = tl.where(i == length, last_beta, betas)
    eigenvalue, residual, image = _compute_ritz_pair(alphas, betas, length, MATRIX_SIZE)
    scale = tl.load(get_region(program, fields.SCALE))
    norm = tl.sqrt(eigenvalue) * scale

    result = group_results + 2 * tl.program_id(0)
    first_norm = tl.load(result, elapsed < iteration, 0.0)
    cap = tl.load(caps + program.layer_index).to(dtype)
    is_valid = (eigenvalue > 0) & (norm < float("inf"))
    exceeds = is_valid & (norm > cap * (1 + tl.full((), resolution, dtype)))
    is_writable = exceeds & (tl.load(skip) == 0)
    remainder = tl.where(exceeds, first_norm - cap, 0.0) * tl.full((), remainder_share, dtype)
    max_excess = tl.minimum(remainder, cap * LIMITS.value.max_remainder)
    is_clippable = (next_clip > 0) & (load_field(program, fields.IS_CLIPPABLE) != 0)
    needs_clipping = is_writable & is_clippable & (norm - cap > max_excess)
    bound = safe_divide(tl.where(exceeds, norm, cap) * (1 + tl.full((), tolerance, dtype)), scale)
    has_grown = _has_grown(program, length, last_beta, bound * bound)
    is_done = tl.where(is_valid, has_grown | (length == max_iterations), True)
    if tl.where(needs_clipping, next_clip != iteration, is_done == 0):
        return

    tl.debug_barrier()  # Every warp has read the state that follows.
    start = tl.where(needs_clipping, tl.full((), iteration, dtype), DONE)
    tl.store(get_region(program, fields.START), start)
    tl.store(get_region(program, fields.LENGTH), length.to(dtype))
    tl.store(get_region(program, fields.ESTIMATE), norm)
    factor = tl.where(is_writable, safe_divide(cap, norm) * _BELOW_CAP, 1.0)
    tl.store(get_region(program, fields.FACTOR), factor)
    # NaN coefficients keep the stored vector.
    coefficients = tl.where(
        is_valid, safe_divide(safe_divide(image, eigenvalue), betas), float("nan")
    )
    tl.store(get_region(program, fields.COEFFICIENT, i), coefficients, i <= length)
    clamped_norm = tl.where(is_valid, tl.minimum(norm, cap * _BELOW_CAP), norm)
    reported_norm = tl.where(exceeds, norm, clamped_norm)
    tl.store(result, tl.maximum(reported_norm, first_norm, tl.PropagateNan.ALL))
    tl.store(result + 1, residual)
