"""`clip_matrix` of the reference, in a few launches for any number of matrices.

A tile's part of a Gram matrix is stored, and one program for each group sums the parts in order.
"""

import torch
import triton
import triton.language as tl

from ..lanczos_config import get_limits
from . import table as fields
from .products import accumulate_dot, unravel_index, unravel_term
from .square import compute_shrinkage, invert_cholesky_factor, multiply_exactly
from .table import (
    RANK,
    TILE_ROWS,
    get_region,
    get_search_iteration,
    get_width,
    load_cap,
    load_estimate,
    load_field,
    load_pointer,
    locate_program,
)
from .vectors import get_key, perturb, restrict_mask
from .weights import subtract_from_weight

_BLOCK_JITTER = tl.constexpr(get_limits(torch.float32).block_jitter)
_REFRESH_JITTER = tl.constexpr(get_limits(torch.float32).refresh_jitter)
_MIN_LEVEL = tl.constexpr(1 / get_limits(torch.float32).max_shrinkage)
_STEP = tl.constexpr(16)  # Of a product's reduction.


@triton.jit
def _get_square_offsets() -> tl.tensor:
    return tl.arange(0, RANK)[:, None] * RANK + tl.arange(0, RANK)[None, :]


@triton.jit
def _get_grams(layer: tl.tensor, workspace: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Pointers to the group's first part."""
    part_count = tl.cdiv(tl.maximum(load_field(layer, fields.ROWS), get_width(layer)), TILE_ROWS)
    grams = get_region(layer, workspace, fields.GRAMS, 0)
    return grams + group.to(tl.int64) * part_count * RANK * RANK + _get_square_offsets()


@triton.jit
def _sum_grams(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, size: tl.tensor
) -> tl.tensor:
    grams = _get_grams(layer, workspace, group)
    total, part = tl.zeros((RANK, RANK), workspace.dtype.element_ty), 0
    while part < tl.cdiv(size, TILE_ROWS):
        total += tl.load(grams + part * RANK * RANK)
        part += 1
    return total


@triton.jit
def _get_mixing(layer: tl.tensor, workspace: tl.tensor, group: tl.tensor) -> tl.tensor:
    mixing = get_region(layer, workspace, fields.MIXING, 0)
    return mixing + group.to(tl.int64) * RANK * RANK + _get_square_offsets()


@triton.jit
def _locate_image(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, row: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Pointers to `[row, block row]` of the weight's product with the block, and their mask."""
    rows, rank = load_field(layer, fields.ROWS), tl.arange(0, RANK)[None, :]
    offset = (group.to(tl.int64) * rows + row[:, None]) * RANK + rank
    return get_region(layer, workspace, fields.BLOCK_IMAGE, 0) + offset, (row < rows)[:, None]


@triton.jit
def _locate_block(layer: tl.tensor, group: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, ...]:
    """Offsets of `[term, block row]` in the stored block, their mask, and each term's column."""
    size, width = load_field(layer, fields.BLOCK_ROWS), get_width(layer)
    channel, tap = unravel_term(layer, term[:, None])
    column, rank = channel * load_field(layer, fields.TAPS) + tap, tl.arange(0, RANK)[None, :]
    offset = (group.to(tl.int64) * size + rank) * width + column
    return offset, (term < width)[:, None] & (rank < size), column


@triton.jit
def _locate_weight(
    layer: tl.tensor, group: tl.tensor, row: tl.tensor, term: tl.tensor
) -> tuple[tl.tensor, ...]:
    rows, width = load_field(layer, fields.ROWS), get_width(layer)
    return (group.to(tl.int64) * rows + row) * width + term, (row < rows) & (term < width)


@triton.jit
def _is_refreshed(layer: tl.tensor, workspace: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.load(get_region(layer, workspace, fields.IS_REFRESHED, 0) + group) != 0


@triton.jit
def _is_iterated(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, iteration: tl.tensor, power: tl.tensor
) -> tl.tensor:
    """Whether the group is a matrix that is being clipped, and has this power iteration."""
    is_clipped = get_search_iteration(layer, workspace, group, iteration) == 0
    is_matrix = load_field(layer, fields.BLOCK_ROWS) > 0
    return is_clipped & is_matrix & ((power == 0) | _is_refreshed(layer, workspace, group))


@triton.jit(do_not_specialize=["iteration", "power"])
def multiply_block(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
    step_count: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_ROW_TILE)
    tile_count, width = tl.cdiv(load_field(layer, fields.ROWS), TILE_ROWS), get_width(layer)
    group, tile = program_index // tile_count, program_index % tile_count
    if _is_iterated(layer, workspace, group, iteration, power) == 0:
        return
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE)
    block = load_pointer(layer, fields.BLOCK, dtype)
    vector = load_pointer(layer, fields.VECTOR, dtype) + group.to(tl.int64) * width
    # Only the first power iteration adds the Ritz vector and the random ones.
    is_last = tl.arange(1, RANK + 1)[None, :] == load_field(layer, fields.BLOCK_ROWS)
    is_last = restrict_mask(is_last, power == 0)
    jitter = tl.where(_is_refreshed(layer, workspace, group), _REFRESH_JITTER, _BLOCK_JITTER)
    jitter = tl.where(power == 0, jitter, 0.0)
    key, row = (
        get_key(step_count, iteration) ^ 0xFFFFFFFF,
        tile * TILE_ROWS + tl.arange(0, TILE_ROWS),
    )
    image, start = tl.zeros((TILE_ROWS, RANK), dtype), 0
    while start < width:
        term = start + tl.arange(0, _STEP)
        offset, mask, column = _locate_block(layer, group, term)
        right = perturb(tl.load(block + offset, mask, 0.0), offset, width, jitter, key)
        right = tl.where(is_last, tl.load(vector + column, (term < width)[:, None], 0.0), right)
        weight_offset, weight_mask = _locate_weight(layer, group, row[:, None], term[None, :])
        w = tl.load(weight + weight_offset, weight_mask, 0.0).to(dtype)
        image = accumulate_dot(w, tl.where(mask, right, 0.0), image)
        start += _STEP
    image *= 1 / load_estimate(layer, workspace, group)
    pointers, image_mask = _locate_image(layer, workspace, group, row)
    tl.store(pointers, image, image_mask)
    gram = multiply_exactly(tl.trans(image), image)
    tl.store(_get_grams(layer, workspace, group) + tile * RANK * RANK, gram)


@triton.jit(do_not_specialize=["iteration", "power"])
def orthonormalize_image(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
) -> None:
    layer, group = locate_program(table, layer_indices, fields.FIRST_GROUP)
    if _is_iterated(layer, workspace, group, iteration, power):
        gram = _sum_grams(layer, workspace, group, load_field(layer, fields.ROWS))
        inverse = invert_cholesky_factor(gram, load_field(layer, fields.BLOCK_ROWS))
        tl.store(_get_mixing(layer, workspace, group), inverse)


@triton.jit(do_not_specialize=["iteration", "power"])
def update_block(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    power: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_COLUMN_TILE)
    tile_count = tl.cdiv(get_width(layer), TILE_ROWS)
    group, tile = program_index // tile_count, program_index % tile_count
    if _is_iterated(layer, workspace, group, iteration, power) == 0:
        return
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE)
    term = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    product, start = tl.zeros((TILE_ROWS, RANK), dtype), 0
    while start < load_field(layer, fields.ROWS):
        row = start + tl.arange(0, _STEP)
        weight_offset, weight_mask = _locate_weight(layer, group, row[None, :], term[:, None])
        w = tl.load(weight + weight_offset, weight_mask, 0.0).to(dtype)
        pointers, image_mask = _locate_image(layer, workspace, group, row)
        product = accumulate_dot(w, tl.load(pointers, image_mask, 0.0), product)
        start += _STEP
    product *= 1 / load_estimate(layer, workspace, group)
    right = multiply_exactly(product, tl.trans(tl.load(_get_mixing(layer, workspace, group))))
    offset, mask, _ = _locate_block(layer, group, term)
    tl.store(load_pointer(layer, fields.BLOCK, dtype) + offset, right, mask)
    gram = multiply_exactly(tl.trans(right), right)
    tl.store(_get_grams(layer, workspace, group) + tile * RANK * RANK, gram)


@triton.jit(do_not_specialize=["iteration"])
def shrink_block(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    caps: tl.tensor,
) -> None:
    layer, group = locate_program(table, layer_indices, fields.FIRST_GROUP)
    if _is_iterated(layer, workspace, group, iteration, 0):
        norm = load_estimate(layer, workspace, group)
        cap = load_cap(caps, layer_indices).to(norm.dtype)
        level = tl.maximum(cap / norm, _MIN_LEVEL)
        gram = _sum_grams(layer, workspace, group, get_width(layer))
        shrinkage = compute_shrinkage(gram / (level * level))
        pointers = _get_mixing(layer, workspace, group)
        mixing = multiply_exactly(tl.trans(tl.load(pointers)), shrinkage)
        tl.debug_barrier()  # Every warp has read what this replaces.
        tl.store(pointers, mixing)


@triton.jit(do_not_specialize=["iteration"])
def subtract_block(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_UPDATE_TILE)
    row_tiles = tl.cdiv(load_field(layer, fields.ROWS), TILE_ROWS)
    group, row_tile, term_tile = unravel_index(
        program_index, row_tiles, tl.cdiv(get_width(layer), TILE_ROWS)
    )
    if get_search_iteration(layer, workspace, group, iteration) != 0:
        return
    row = row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    term = term_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    pointers, image_mask = _locate_image(layer, workspace, group, row)
    mixing = tl.load(_get_mixing(layer, workspace, group))
    left = accumulate_dot(
        tl.load(pointers, image_mask, 0.0), mixing, tl.zeros((TILE_ROWS, RANK), dtype)
    )
    offset, mask, _ = _locate_block(layer, group, term)
    right = tl.load(load_pointer(layer, fields.BLOCK, dtype) + offset, mask, 0.0)
    change = accumulate_dot(left, tl.trans(right), tl.zeros((TILE_ROWS, TILE_ROWS), dtype))
    change *= load_estimate(layer, workspace, group)
    weight, key = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE), get_key(step_count, iteration)
    weight_offset, weight_mask = _locate_weight(layer, group, row[:, None], term[None, :])
    subtract_from_weight(weight, weight_offset, weight_mask, change, key)
