"""The two products of an iteration: `image = W · gather(q)` and `columns = Wᵀ · image`.

TILE_PIXELS is the width of a convolution's tile, or 1 if there are only plain matrices.
Loops with a run-time bound are `while` loops, since Triton 3.6's interpreter cannot run the others.
"""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    ADJOINT_COLUMNS,
    ADJOINT_ROWS,
    FORWARD_COLUMNS,
    FORWARD_ROWS,
    MAX_SPLITS,
    TILE_ROWS,
    TILE_TERMS,
    Program,
    get_region,
    get_search_iteration,
    get_width,
    load_field,
    load_pointer,
    load_program,
)
from .vectors import restrict_mask, safe_divide
from .weights import get_weight


@triton.jit
def unravel_term(program: Program, term: tl.tensor) -> tuple[tl.tensor, ...]:
    """The channel and tap. Terms are in the weight's memory order, so that its loads coalesce."""
    channels_last = load_field(program, fields.CHANNELS_LAST) != 0
    inner_size = tl.where(
        channels_last, load_field(program, fields.CHANNELS), load_field(program, fields.TAPS)
    )
    major = term // inner_size
    minor = term - major * inner_size
    return tl.where(channels_last, minor, major), tl.where(channels_last, major, minor)


@triton.jit
def accumulate_dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """Three TF32 products keep float32's accuracy on the tensor cores."""
    if accumulator.dtype == tl.float64:
        return tl.dot(a, b, accumulator, input_precision="ieee", out_dtype=tl.float64)
    else:
        return tl.dot(a, b, accumulator, input_precision="tf32x3")


@triton.jit
def get_split(program: Program, field: tl.constexpr, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The start and end of the program's split of `count` terms, whose size is in `field`."""
    split_size = load_field(program, field)
    start = program.split * split_size
    return start, tl.minimum(start + split_size, count)


@triton.jit
def _apply_convolution(
    program: Program, weight: tl.tensor, x: tl.tensor, TILE_PIXELS: tl.constexpr
) -> tl.tensor:
    """Stores a tile of the image, and returns its largest magnitude."""
    dtype: tl.constexpr = x.dtype.element_ty
    TERMS: tl.constexpr = TILE_TERMS // 2 if dtype == tl.float64 else TILE_TERMS
    rows, width = load_field(program, fields.ROWS), get_width(program)
    inputs, outputs = load_field(program, fields.INPUTS), load_field(program, fields.OUTPUTS)
    gather = load_pointer(program, fields.GATHER, tl.int32)
    row = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = program.column_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[None, :]
    weight += row.to(tl.int64) * width
    image = get_region(program, fields.IMAGE) + (program.split.to(tl.int64) * rows + row) * outputs
    start, end = get_split(program, fields.FORWARD_SPLIT_SIZE, width)
    tile = tl.zeros((TILE_ROWS, TILE_PIXELS), dtype)
    while start < end:
        term = start + tl.arange(0, TERMS)
        channel, tap = unravel_term(program, term)
        gather_mask = (term < end)[:, None] & (output < outputs)
        pixel = tl.load(gather + tap[:, None] * outputs + output, gather_mask, -1)
        w = tl.load(weight + term[None, :], (row < rows) & (term < end)[None, :], 0.0)
        values = tl.load(x + channel[:, None] * inputs + pixel, pixel >= 0, 0.0)
        tile = accumulate_dot(w.to(dtype), values, tile)
        start += TERMS
    tl.store(image + output, tile, (row < rows) & (output < outputs))
    return tl.max(tl.abs(tile))


@triton.jit
def _apply_matrix(program: Program, weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Stores a tile of the image, and returns its largest magnitude."""
    rows, width = load_field(program, fields.ROWS), get_width(program)
    row = program.tile * FORWARD_ROWS + tl.arange(0, FORWARD_ROWS)
    weight += row.to(tl.int64)[:, None] * width
    image = get_region(program, fields.IMAGE) + program.split.to(tl.int64) * rows
    start, end = get_split(program, fields.FORWARD_SPLIT_SIZE, width)
    products = tl.zeros((FORWARD_ROWS, FORWARD_COLUMNS), x.dtype.element_ty)
    while start < end:
        term = start + tl.arange(0, FORWARD_COLUMNS)
        w = tl.load(weight + term[None, :], (row < rows)[:, None] & (term < end)[None, :], 0.0)
        products += w.to(products.dtype) * tl.load(x + term, term < end, 0.0)[None, :]
        start += FORWARD_COLUMNS
    sums = tl.sum(products, 1)
    tl.store(image + row, sums, row < rows)
    return tl.max(tl.abs(sums))


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_forward(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    program = load_program(table, programs, workspace)
    iteration = get_search_iteration(program, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    weight, x = get_weight(program, WEIGHT_DTYPE), get_region(program, fields.BASIS, iteration)
    if TILE_PIXELS > 1 and tl.load(program.layer + fields.GATHER) != 0:
        max_magnitude = _apply_convolution(program, weight, x, TILE_PIXELS)
    else:
        max_magnitude = _apply_matrix(program, weight, x)
    # The first image's largest entry is close enough to the norm to keep all squares in range. A
    # maximum does not depend on the programs' execution order.
    if iteration == 0:
        tl.atomic_max(get_region(program, fields.SCALE), max_magnitude, sem="relaxed")


@triton.jit
def add_splits(
    image: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    accumulator = tl.load(image, mask, 0.0)
    if splits > 1:
        for split in tl.static_range(1, MAX_SPLITS):  # Unrolled, so that the loads overlap.
            accumulator += tl.load(image + stride * split, restrict_mask(mask, splits > split), 0.0)
    return accumulator


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_adjoint(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    iteration = get_search_iteration(program, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    rows, width = load_field(program, fields.ROWS), get_width(program)
    outputs = load_field(program, fields.OUTPUTS)
    weight, image = get_weight(program, WEIGHT_DTYPE), get_region(program, fields.IMAGE)
    splits, image_size = load_field(program, fields.FORWARD_SPLITS), rows.to(tl.int64) * outputs
    inverse_scale = safe_divide(1.0, tl.load(get_region(program, fields.SCALE)))
    start, end = get_split(program, fields.ADJOINT_SPLIT_SIZE, rows)

    # Triton requires different names for values of different shapes in the two branches.
    if TILE_PIXELS > 1 and tl.load(program.layer + fields.GATHER) != 0:
        term = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
        output = program.column_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[None, :]
        tile = tl.zeros((TILE_ROWS, TILE_PIXELS), dtype)
        while start < end:
            row = (start + tl.arange(0, TILE_TERMS)).to(tl.int64)
            weight_mask = (term < width) & (row < end)[None, :]
            w = tl.load(weight + term + row[None, :] * width, weight_mask, 0.0)
            mask = (row < end)[:, None] & (output < outputs)
            y = add_splits(image + output + row[:, None] * outputs, mask, splits, image_size)
            tile = accumulate_dot(w.to(dtype), y * inverse_scale, tile)
            start += TILE_TERMS
        channel, tap = unravel_term(program, term)
        offset = (channel * load_field(program, fields.TAPS) + tap) * outputs + output
        columns = get_region(program, fields.COLUMNS) + program.split.to(tl.int64) * width * outputs
        tl.store(columns + offset, tile * inverse_scale, (term < width) & (output < outputs))
    else:
        column = program.tile * ADJOINT_COLUMNS + tl.arange(0, ADJOINT_COLUMNS)
        products = tl.zeros((ADJOINT_ROWS, ADJOINT_COLUMNS), dtype)
        while start < end:
            row = (start + tl.arange(0, ADJOINT_ROWS)).to(tl.int64)
            weight_mask = (row < end)[:, None] & (column < width)[None, :]
            w = tl.load(weight + row[:, None] * width + column[None, :], weight_mask, 0.0)
            y = tl.zeros((ADJOINT_ROWS,), dtype)
            split = 0
            while split < splits:
                pointers = image + split * image_size + row
                y += add_splits(pointers, row < end, splits - split, image_size)
                split += MAX_SPLITS
            products += w.to(dtype) * (y * inverse_scale)[:, None]
            start += ADJOINT_ROWS
        columns = get_region(program, fields.COLUMNS) + program.split.to(tl.int64) * width * outputs
        tl.store(columns + column, tl.sum(products, 0) * inverse_scale, column < width)
