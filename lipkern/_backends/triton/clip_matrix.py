"""`clip_matrix` of the reference, in a few launches for any number of matrices.

A tile's part of a Gram matrix is stored, and one program for each group sums the parts in order.
"""

import triton
import triton.language as tl

from . import table as fields
from .products import accumulate_dot, unravel_term
from .square import compute_shrinkage, invert_cholesky_factor, multiply_exactly
from .table import (
    LIMITS,
    RANK,
    TILE_ROWS,
    Program,
    get_region,
    get_search_iteration,
    get_width,
    load_field,
    load_pointer,
    load_program,
)
from .vectors import get_key, perturb, restrict_mask
from .weights import subtract_from_weight

_STEP = tl.constexpr(16)  # The number of terms that a product's loop reduces at once.


@triton.jit
def _get_square(program: Program, region: tl.constexpr) -> tl.tensor:
    """Pointers to the group's first RANK × RANK matrix in `region`."""
    offset = tl.arange(0, RANK)[:, None] * RANK + tl.arange(0, RANK)[None, :]
    return get_region(program, region) + offset


@triton.jit
def _sum_grams(program: Program, size: tl.tensor) -> tl.tensor:
    grams = _get_square(program, fields.GRAMS)
    total, part = tl.zeros((RANK, RANK), grams.dtype.element_ty), 0
    while part < tl.cdiv(size, TILE_ROWS):
        total += tl.load(grams + part * RANK * RANK)
        part += 1
    return total


@triton.jit
def _locate_image(program: Program, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Pointers to `[row, block row]` of the weight's product with the block, and their mask."""
    rows, rank = load_field(program, fields.ROWS), tl.arange(0, RANK)[None, :]
    offset = (program.group * rows + row[:, None]) * RANK + rank
    # With `get_region`, `subtract_block` needs over 128 registers, which halves its occupancy.
    images = program.workspace + tl.load(program.layer + fields.BLOCK_IMAGE)
    return images + offset, (row < rows)[:, None]


@triton.jit
def _locate_block(program: Program, term: tl.tensor) -> tuple[tl.tensor, ...]:
    """Offsets of `[term, block row]` in the stored block, their mask, and each term's column."""
    size, width = load_field(program, fields.BLOCK_ROWS), get_width(program)
    channel, tap = unravel_term(program, term[:, None])
    column, rank = channel * load_field(program, fields.TAPS) + tap, tl.arange(0, RANK)[None, :]
    offset = (program.group * size + rank) * width + column
    return offset, (term < width)[:, None] & (rank < size), column


@triton.jit
def _locate_weight(program: Program, row: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, ...]:
    rows, width = load_field(program, fields.ROWS), get_width(program)
    return (program.group * rows + row) * width + term, (row < rows) & (term < width)


@triton.jit
def _is_refreshed(program: Program) -> tl.tensor:
    return tl.load(get_region(program, fields.IS_REFRESHED)) != 0


@triton.jit
def _is_iterated(program: Program, iteration: tl.tensor, power: tl.tensor) -> tl.tensor:
    """Whether the group is being clipped, and has this power iteration."""
    is_clipped = get_search_iteration(program, iteration) == 0
    return is_clipped & ((power == 0) | _is_refreshed(program))


@triton.jit(do_not_specialize=["iteration", "power"])
def multiply_block(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
    step_count: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if _is_iterated(program, iteration, power) == 0:
        return
    weight = load_pointer(program, fields.WEIGHT, WEIGHT_DTYPE)
    block, width = load_pointer(program, fields.BLOCK, dtype), get_width(program)
    vector = load_pointer(program, fields.VECTOR, dtype) + program.group * width
    # Only the first power iteration adds the Ritz vector and the random ones.
    is_last = tl.arange(1, RANK + 1)[None, :] == load_field(program, fields.BLOCK_ROWS)
    is_last = restrict_mask(is_last, power == 0)
    is_refreshed = _is_refreshed(program)
    jitter = tl.where(is_refreshed, LIMITS.value.refresh_jitter, LIMITS.value.block_jitter)
    jitter = tl.where(power == 0, jitter, 0.0)
    key = get_key(step_count, iteration) ^ 0xFFFFFFFF
    row = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    image, start = tl.zeros((TILE_ROWS, RANK), dtype), 0
    while start < width:
        term = start + tl.arange(0, _STEP)
        offset, mask, column = _locate_block(program, term)
        right = perturb(tl.load(block + offset, mask, 0.0), offset, width, jitter, key)
        right = tl.where(is_last, tl.load(vector + column, (term < width)[:, None], 0.0), right)
        weight_offset, weight_mask = _locate_weight(program, row[:, None], term[None, :])
        w = tl.load(weight + weight_offset, weight_mask, 0.0).to(dtype)
        image = accumulate_dot(w, tl.where(mask, right, 0.0), image)
        start += _STEP
    image *= 1 / tl.load(get_region(program, fields.ESTIMATE))
    pointers, image_mask = _locate_image(program, row)
    tl.store(pointers, image, image_mask)
    gram = multiply_exactly(tl.trans(image), image)
    tl.store(_get_square(program, fields.GRAMS) + program.tile * RANK * RANK, gram)


@triton.jit(do_not_specialize=["iteration", "power"])
def orthonormalize_image(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
) -> None:
    program = load_program(table, programs, workspace)
    if _is_iterated(program, iteration, power):
        gram = _sum_grams(program, load_field(program, fields.ROWS))
        inverse = invert_cholesky_factor(gram, load_field(program, fields.BLOCK_ROWS))
        tl.store(_get_square(program, fields.MIXING), inverse)


@triton.jit(do_not_specialize=["iteration", "power"])
def update_block(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if _is_iterated(program, iteration, power) == 0:
        return
    weight = load_pointer(program, fields.WEIGHT, WEIGHT_DTYPE)
    term = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    product, start = tl.zeros((TILE_ROWS, RANK), dtype), 0
    while start < load_field(program, fields.ROWS):
        row = start + tl.arange(0, _STEP)
        weight_offset, weight_mask = _locate_weight(program, row[None, :], term[:, None])
        w = tl.load(weight + weight_offset, weight_mask, 0.0).to(dtype)
        pointers, image_mask = _locate_image(program, row)
        product = accumulate_dot(w, tl.load(pointers, image_mask, 0.0), product)
        start += _STEP
    product *= 1 / tl.load(get_region(program, fields.ESTIMATE))
    right = multiply_exactly(product, tl.trans(tl.load(_get_square(program, fields.MIXING))))
    offset, mask, _ = _locate_block(program, term)
    tl.store(load_pointer(program, fields.BLOCK, dtype) + offset, right, mask)
    gram = multiply_exactly(tl.trans(right), right)
    tl.store(_get_square(program, fields.GRAMS) + program.tile * RANK * RANK, gram)


@triton.jit(do_not_specialize=["iteration"])
def shrink_block(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    caps: tl.tensor,
) -> None:
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) == 0:
        norm = tl.load(get_region(program, fields.ESTIMATE))
        cap = tl.load(caps + program.layer_index).to(norm.dtype)
        level = tl.maximum(cap / norm, 1 / LIMITS.value.max_shrinkage)
        gram = _sum_grams(program, get_width(program))
        shrinkage = compute_shrinkage(gram / (level * level))
        pointers = _get_square(program, fields.MIXING)
        mixing = multiply_exactly(tl.trans(tl.load(pointers)), shrinkage)
        tl.debug_barrier()  # Every warp has read what this replaces.
        tl.store(pointers, mixing)


@triton.jit(do_not_specialize=["iteration"])
def subtract_block(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    row = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    term = program.column_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    pointers, image_mask = _locate_image(program, row)
    mixing = tl.load(_get_square(program, fields.MIXING))
    left = accumulate_dot(
        tl.load(pointers, image_mask, 0.0), mixing, tl.zeros((TILE_ROWS, RANK), dtype)
    )
    offset, mask, _ = _locate_block(program, term)
    right = tl.load(load_pointer(program, fields.BLOCK, dtype) + offset, mask, 0.0)
    change = accumulate_dot(left, tl.trans(right), tl.zeros((TILE_ROWS, TILE_ROWS), dtype))
    change *= tl.load(get_region(program, fields.ESTIMATE))
    weight, key = load_pointer(program, fields.WEIGHT, WEIGHT_DTYPE), get_key(step_count, iteration)
    weight_offset, weight_mask = _locate_weight(program, row[:, None], term[None, :])
    subtract_from_weight(weight, weight_offset, weight_mask, change, key)
