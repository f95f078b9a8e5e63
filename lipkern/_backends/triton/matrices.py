"""AᵀA q for a plain matrix, as one partial sum in COLUMNS for each split of its rows.

If a row fits in registers, a program computes both products from one load of the weight. Longer
rows take two launches. Weights are divided by SCALE as they are loaded, to keep squares in range.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from . import table as fields
from .table import (
    BAND_ROWS,
    MAX_BAND_WIDTH,
    WIDE_COLUMNS,
    WIDE_ROWS,
    Program,
    align_count,
    align_pointer,
    get_region,
    get_search_iteration,
    get_split,
    get_width,
    load_field,
    load_program,
)
from .vectors import get_band_stride, safe_divide
from .weights import get_weight, is_aligned, locate_chunk

# The tile widths are MAX_BAND_WIDTH divided by each power of 2 up to BAND_ROWS.
_WIDTH_COUNT = tl.constexpr(BAND_ROWS.value.bit_length())


@triton.jit
def measure_scale(
    table: tl.tensor, programs: tl.tensor, workspace: tl.tensor, WEIGHT_DTYPE: tl.constexpr
) -> None:
    """SCALE is the weight's largest magnitude, which does not depend on the programs' order."""
    program = load_program(table, programs, workspace)
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            size, element = locate_chunk(program, WEIGHT_DTYPE, ALIGNED)
            w = tl.load(get_weight(program, WEIGHT_DTYPE, ALIGNED) + element, element < size, 0.0)
            magnitude = tl.max(tl.abs(w.to(workspace.dtype.element_ty)))
            tl.atomic_max(get_region(program, fields.SCALE), magnitude, sem="relaxed")


class _Operands(NamedTuple):
    """What a product's loop reads. Triton does not hoist loads out of a `while` loop."""

    weight: tl.tensor
    x: tl.tensor
    rows: tl.tensor
    width: tl.tensor
    inverse_scale: tl.tensor


@triton.jit
def _get_operands(
    program: Program, iteration: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> _Operands:
    return _Operands(
        get_weight(program, DTYPE, ALIGNED),
        align_pointer(get_region(program, fields.BASIS, iteration), ALIGNED),
        load_field(program, fields.ROWS),
        align_count(get_width(program), DTYPE, ALIGNED),
        safe_divide(1.0, tl.load(get_region(program, fields.SCALE))),
    )


@triton.jit
def _load_weights(operands: _Operands, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """The tile `[row, column]` divided by SCALE, with zeros outside the matrix."""
    pointers = operands.weight + row.to(tl.int64)[:, None] * operands.width + column[None, :]
    w = tl.load(pointers, (row < operands.rows)[:, None] & (column < operands.width)[None, :], 0.0)
    return w.to(operands.inverse_scale.dtype) * operands.inverse_scale


@triton.jit
def _load_vector(operands: _Operands, column: tl.tensor) -> tl.tensor:
    return tl.load(operands.x + column, column < operands.width, 0.0)


@triton.jit
def _store_partial_sums(
    program: Program, column: tl.tensor, products: tl.tensor, x: tl.tensor, index: tl.tensor
) -> None:
    """Stores the column sums of `products`, and their dot product with `x` at `index` of DOTS."""
    sums, stride = tl.sum(products, 0), get_band_stride(program)
    columns = align_pointer(get_region(program, fields.COLUMNS), True)
    tl.store(columns + program.split.to(tl.int64) * stride + column, sums, column < stride)
    tl.store(get_region(program, fields.DOTS) + index, tl.sum(sums * x))


@triton.jit
def _multiply_band(program: Program, operands: _Operands, WIDTH: tl.constexpr) -> None:
    ROWS: tl.constexpr = MAX_BAND_WIDTH // WIDTH
    column = tl.arange(0, WIDTH)
    x = _load_vector(operands, column)
    start, end = get_split(program, fields.ADJOINT_SPLIT_SIZE, operands.rows)
    products = tl.zeros((ROWS, WIDTH), x.dtype)
    while start < end:
        w = _load_weights(operands, start + tl.arange(0, ROWS), column)
        products += w * tl.sum(w * x[None, :], 1)[:, None]
        start += ROWS
    _store_partial_sums(program, column, products, x, program.split)


@triton.jit(do_not_specialize=["iteration"])
def multiply_bands(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Computes both products. A tile's shape is a constant, so each width has its own branch."""
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) < 0:
        return
    tile_width = load_field(program, fields.BAND_WIDTH)
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            operands = _get_operands(program, iteration, WEIGHT_DTYPE, ALIGNED)
            for shift in tl.static_range(_WIDTH_COUNT):
                if tile_width == MAX_BAND_WIDTH >> shift:
                    _multiply_band(program, operands, MAX_BAND_WIDTH >> shift)


@triton.jit(do_not_specialize=["iteration"])
def multiply_wide_forward(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Stores a tile of the image, summed over one split of the columns."""
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) < 0:
        return
    rows, row = load_field(program, fields.ROWS), program.tile * WIDE_ROWS + tl.arange(0, WIDE_ROWS)
    image = get_region(program, fields.IMAGE) + program.split.to(tl.int64) * rows
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            operands = _get_operands(program, iteration, WEIGHT_DTYPE, ALIGNED)
            start, end = get_split(program, fields.FORWARD_SPLIT_SIZE, operands.width)
            products = tl.zeros((WIDE_ROWS, WIDE_COLUMNS), workspace.dtype.element_ty)
            while start < end:
                column = align_count(start, WEIGHT_DTYPE, ALIGNED) + tl.arange(0, WIDE_COLUMNS)
                x = _load_vector(operands, column)
                products += _load_weights(operands, row, column) * x[None, :]
                start += WIDE_COLUMNS
            tl.store(image + row, tl.sum(products, 1), row < rows)


@triton.jit(do_not_specialize=["iteration"])
def multiply_wide_adjoint(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) < 0:
        return
    rows, split = load_field(program, fields.ROWS), tl.arange(0, fields.MAX_WIDE_SPLITS)[:, None]
    image = get_region(program, fields.IMAGE) + split.to(tl.int64) * rows
    split_mask = split < load_field(program, fields.FORWARD_SPLITS)
    column = program.tile * WIDE_COLUMNS + tl.arange(0, WIDE_COLUMNS)
    index = program.tile * load_field(program, fields.ADJOINT_SPLITS) + program.split
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            operands = _get_operands(program, iteration, WEIGHT_DTYPE, ALIGNED)
            start, end = get_split(program, fields.ADJOINT_SPLIT_SIZE, rows)
            products = tl.zeros((WIDE_ROWS, WIDE_COLUMNS), workspace.dtype.element_ty)
            while start < end:
                row = start + tl.arange(0, WIDE_ROWS)
                w = _load_weights(operands, row, column)
                y = tl.load(image + row[None, :], (row < rows)[None, :] & split_mask, 0.0)
                products += w * tl.sum(y, 0)[:, None]
                start += WIDE_ROWS
            x = _load_vector(operands, column)
            _store_partial_sums(program, column, products, x, index)
