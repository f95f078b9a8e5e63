"""The two products of a convolution: `image = W · gather(q)` and `columns = Wᵀ · image`.

TILE_PIXELS is the number of output pixels in a tile.
"""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    MAX_SPLITS,
    TILE_ROWS,
    TILE_TERMS,
    Program,
    align_count,
    get_region,
    get_search_iteration,
    get_split,
    get_width,
    load_field,
    load_pointer,
    load_program,
)
from .vectors import restrict_mask, safe_divide
from .weights import get_weight, is_aligned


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
def gather_patches(program: Program, x: tl.tensor, term: tl.tensor, output: tl.tensor) -> tl.tensor:
    """The pixels of `x` that each `term` reads at each `output`, with zeros outside the layer."""
    inputs, outputs = load_field(program, fields.INPUTS), load_field(program, fields.OUTPUTS)
    channel, tap = unravel_term(program, term)
    gather = load_pointer(program, fields.GATHER, tl.int32) + tap * outputs + output
    pixel = tl.load(gather, (term < get_width(program)) & (output < outputs), -1)
    return tl.load(x + channel * inputs + pixel, pixel >= 0, 0.0)


@triton.jit
def _apply_convolution(
    program: Program,
    x: tl.tensor,
    row: tl.tensor,
    output: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A tile of the image, summed over one split of the terms."""
    dtype: tl.constexpr = x.dtype.element_ty
    TERMS: tl.constexpr = TILE_TERMS // 2 if dtype == tl.float64 else TILE_TERMS
    rows, width = load_field(program, fields.ROWS), align_count(get_width(program), DTYPE, ALIGNED)
    weight = get_weight(program, DTYPE, ALIGNED) + row.to(tl.int64) * width
    start, end = get_split(program, fields.FORWARD_SPLIT_SIZE, width)
    tile = tl.zeros((TILE_ROWS, output.shape[1]), dtype)
    while start < end:
        term = align_count(start, DTYPE, ALIGNED) + tl.arange(0, TERMS)
        w = tl.load(weight + term[None, :], (row < rows) & (term < width)[None, :], 0.0)
        tile = accumulate_dot(w.to(dtype), gather_patches(program, x, term[:, None], output), tile)
        start += TERMS
    return tile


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
    rows, outputs = load_field(program, fields.ROWS), load_field(program, fields.OUTPUTS)
    row = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = program.column_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[None, :]
    x = get_region(program, fields.BASIS, iteration)
    if is_aligned(program, WEIGHT_DTYPE):
        tile = _apply_convolution(program, x, row, output, WEIGHT_DTYPE, True)
    else:
        tile = _apply_convolution(program, x, row, output, WEIGHT_DTYPE, False)
    image = get_region(program, fields.IMAGE) + (program.split.to(tl.int64) * rows + row) * outputs
    tl.store(image + output, tile, (row < rows) & (output < outputs))
    # The first image's largest entry is close enough to the norm to keep all squares in range. A
    # maximum does not depend on the programs' execution order.
    if iteration == 0:
        tl.atomic_max(get_region(program, fields.SCALE), tl.max(tl.abs(tile)), sem="relaxed")


@triton.jit
def add_splits(
    image: tl.tensor, mask: tl.tensor, splits: tl.tensor, stride: tl.tensor
) -> tl.tensor:
    accumulator = tl.load(image, mask, 0.0)
    if splits > 1:
        for split in tl.static_range(1, MAX_SPLITS):  # Unrolled, so that the loads overlap.
            accumulator += tl.load(image + stride * split, restrict_mask(mask, splits > split), 0.0)
    return accumulator


@triton.jit
def _apply_adjoint(
    program: Program,
    term: tl.tensor,
    output: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """A tile of the columns divided by SCALE², summed over one split of the rows."""
    dtype: tl.constexpr = program.workspace.dtype.element_ty
    rows, width = load_field(program, fields.ROWS), align_count(get_width(program), DTYPE, ALIGNED)
    outputs = load_field(program, fields.OUTPUTS)
    weight, image = get_weight(program, DTYPE, ALIGNED), get_region(program, fields.IMAGE)
    splits, image_size = load_field(program, fields.FORWARD_SPLITS), rows.to(tl.int64) * outputs
    inverse_scale = safe_divide(1.0, tl.load(get_region(program, fields.SCALE)))
    start, end = get_split(program, fields.ADJOINT_SPLIT_SIZE, rows)
    tile = tl.zeros((TILE_ROWS, output.shape[1]), dtype)
    while start < end:
        row = (start + tl.arange(0, TILE_TERMS)).to(tl.int64)
        w = tl.load(
            weight + term + row[None, :] * width, (term < width) & (row < end)[None, :], 0.0
        )
        mask = (row < end)[:, None] & (output < outputs)
        y = add_splits(image + output + row[:, None] * outputs, mask, splits, image_size)
        tile = accumulate_dot(w.to(dtype), y * inverse_scale, tile)
        start += TILE_TERMS
    return tile * inverse_scale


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
    program = load_program(table, programs, workspace)
    iteration = get_search_iteration(program, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    width, outputs = get_width(program), load_field(program, fields.OUTPUTS)
    term = program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    output = program.column_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[None, :]
    if is_aligned(program, WEIGHT_DTYPE):
        tile = _apply_adjoint(program, term, output, WEIGHT_DTYPE, True)
    else:
        tile = _apply_adjoint(program, term, output, WEIGHT_DTYPE, False)
    channel, tap = unravel_term(program, term)
    offset = (channel * load_field(program, fields.TAPS) + tap) * outputs + output
    columns = get_region(program, fields.COLUMNS) + program.split.to(tl.int64) * width * outputs
    tl.store(columns + offset, tile, (term < width) & (output < outputs))

    # The image's squared length is equal, but would not share the tensor cores' rounding with z.
    patches = gather_patches(program, get_region(program, fields.BASIS, iteration), term, output)
    index = program.split * tl.cdiv(width, TILE_ROWS) + program.tile
    index = index * tl.cdiv(outputs, TILE_PIXELS) + program.column_tile
    tl.store(get_region(program, fields.DOTS) + index, tl.sum(tile * patches))
