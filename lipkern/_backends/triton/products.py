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
    get_region,
    get_search_iteration,
    get_width,
    load_field,
    load_pointer,
    locate_program,
)
from .vectors import restrict_mask, safe_divide


@triton.jit
def unravel_index(
    index: tl.tensor, middle_size: tl.tensor, inner_size: tl.tensor
) -> tuple[tl.tensor, ...]:
    return (
        index // (middle_size * inner_size),
        index // inner_size % middle_size,
        index % inner_size,
    )


@triton.jit
def unravel_term(layer: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, ...]:
    """Terms are numbered in the weight's memory order, so that its loads coalesce."""
    channels_last = load_field(layer, fields.CHANNELS_LAST) != 0
    inner_size = tl.where(
        channels_last, load_field(layer, fields.CHANNELS), load_field(layer, fields.TAPS)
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
def get_operands(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, WEIGHT_DTYPE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The group's weight, and the first of its partial images."""
    rows = group.to(tl.int64) * load_field(layer, fields.ROWS)
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE)
    weight += rows * load_field(layer, fields.CHANNELS) * load_field(layer, fields.TAPS)
    splits = load_field(layer, fields.FORWARD_SPLITS)
    image = get_region(layer, workspace, fields.IMAGE, 0)
    return weight, image + rows * splits * load_field(layer, fields.OUTPUTS)


@triton.jit
def _multiply_forward_tile(
    layer: tl.tensor,
    program_index: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    HEIGHT: tl.constexpr = TILE_ROWS if TILE_PIXELS > 1 else FORWARD_ROWS
    dtype: tl.constexpr = workspace.dtype.element_ty
    rows = load_field(layer, fields.ROWS)
    outputs = load_field(layer, fields.OUTPUTS)
    inputs = load_field(layer, fields.INPUTS)
    width = get_width(layer)
    split_size = load_field(layer, fields.FORWARD_SPLIT_SIZE)
    pixel_tile_count = tl.cdiv(outputs, TILE_PIXELS)
    splits = load_field(layer, fields.FORWARD_SPLITS)
    group_split, row_tile, pixel_tile = unravel_index(
        program_index, tl.cdiv(rows, HEIGHT), pixel_tile_count
    )
    group, split = group_split // splits, group_split % splits
    iteration = get_search_iteration(layer, workspace, group, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return

    weight, image = get_operands(layer, workspace, group, WEIGHT_DTYPE)
    x = (
        get_region(layer, workspace, fields.BASIS, iteration)
        + group.to(tl.int64) * load_field(layer, fields.CHANNELS) * inputs
    )
    row = row_tile * HEIGHT + tl.arange(0, HEIGHT)
    weight += row.to(tl.int64)[:, None] * width
    image += (split.to(tl.int64) * rows + row) * outputs
    start, end = split * split_size, tl.minimum(split * split_size + split_size, width)

    if TILE_PIXELS > 1:
        TERMS: tl.constexpr = TILE_TERMS // 2 if dtype == tl.float64 else TILE_TERMS
        gather = load_pointer(layer, fields.GATHER, tl.int32)
        output = pixel_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
        tile = tl.zeros((HEIGHT, TILE_PIXELS), dtype)
        while start < end:
            term = start + tl.arange(0, TERMS)
            channel, tap = unravel_term(layer, term)
            gather_mask = (term < end)[:, None] & (output < outputs)[None, :]
            pixel = tl.load(gather + tap[:, None] * outputs + output[None, :], gather_mask, -1)
            w = tl.load(weight + term[None, :], (row < rows)[:, None] & (term < end)[None, :], 0.0)
            values = tl.load(x + channel[:, None] * inputs + pixel, pixel >= 0, 0.0)
            tile = accumulate_dot(w.to(dtype), values, tile)
            start += TERMS
        mask = (row < rows)[:, None] & (output < outputs)[None, :]
        tl.store(image[:, None] + output[None, :], tile, mask)
        max_magnitude = tl.max(tl.abs(tile))
    else:
        products = tl.zeros((HEIGHT, FORWARD_COLUMNS), dtype)
        while start < end:
            term = start + tl.arange(0, FORWARD_COLUMNS)
            w = tl.load(weight + term[None, :], (row < rows)[:, None] & (term < end)[None, :], 0.0)
            products += w.to(dtype) * tl.load(x + term, term < end, 0.0)[None, :]
            start += FORWARD_COLUMNS
        sums = tl.sum(products, 1)
        tl.store(image, sums, row < rows)
        max_magnitude = tl.max(tl.abs(sums))

    # The first image's largest entry is close enough to the norm to keep all squares in range. A
    # maximum does not depend on the programs' execution order.
    if iteration == 0:
        tl.atomic_max(
            get_region(layer, workspace, fields.SCALE, 0) + group, max_magnitude, sem="relaxed"
        )


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_forward(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_FORWARD)
    if TILE_PIXELS > 1 and tl.load(layer + fields.GATHER) != 0:
        _multiply_forward_tile(
            layer, program_index, workspace, iteration, max_iterations, WEIGHT_DTYPE, TILE_PIXELS
        )
    else:
        _multiply_forward_tile(
            layer, program_index, workspace, iteration, max_iterations, WEIGHT_DTYPE, 1
        )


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
def _multiply_adjoint_tile(
    layer: tl.tensor,
    program_index: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    TERMS: tl.constexpr = TILE_ROWS if TILE_PIXELS > 1 else ADJOINT_COLUMNS
    dtype: tl.constexpr = workspace.dtype.element_ty
    rows = load_field(layer, fields.ROWS)
    outputs = load_field(layer, fields.OUTPUTS)
    taps = load_field(layer, fields.TAPS)
    width = load_field(layer, fields.CHANNELS) * taps
    split_size = load_field(layer, fields.ADJOINT_SPLIT_SIZE)
    splits = load_field(layer, fields.ADJOINT_SPLITS)
    image_splits = load_field(layer, fields.FORWARD_SPLITS)
    group_split, term_tile, pixel_tile = unravel_index(
        program_index, tl.cdiv(width, TERMS), tl.cdiv(outputs, TILE_PIXELS)
    )
    group, split = group_split // splits, group_split % splits
    iteration = get_search_iteration(layer, workspace, group, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return

    weight, image = get_operands(layer, workspace, group, WEIGHT_DTYPE)
    columns = (
        get_region(layer, workspace, fields.COLUMNS, 0) + group_split.to(tl.int64) * width * outputs
    )
    inverse_scale = safe_divide(1.0, tl.load(get_region(layer, workspace, fields.SCALE, 0) + group))
    image_size = rows.to(tl.int64) * outputs
    term = term_tile * TERMS + tl.arange(0, TERMS)
    start, end = split * split_size, tl.minimum(split * split_size + split_size, rows)

    if TILE_PIXELS > 1:
        output = pixel_tile * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
        tile = tl.zeros((TERMS, TILE_PIXELS), dtype)
        while start < end:
            row = (start + tl.arange(0, TILE_TERMS)).to(tl.int64)
            weight_mask = (term < width)[:, None] & (row < end)[None, :]
            w = tl.load(weight + row[None, :] * width + term[:, None], weight_mask, 0.0)
            mask = (row < end)[:, None] & (output < outputs)[None, :]
            image_pointers = image + row[:, None] * outputs + output[None, :]
            y = add_splits(image_pointers, mask, image_splits, image_size)
            tile = accumulate_dot(w.to(dtype), y * inverse_scale, tile)
            start += TILE_TERMS
        channel, tap = unravel_term(layer, term)
        store_mask = (term < width)[:, None] & (output < outputs)[None, :]
        columns += (channel * taps + tap)[:, None] * outputs + output[None, :]
        tl.store(columns, tile * inverse_scale, store_mask)
    else:
        products = tl.zeros((ADJOINT_ROWS, TERMS), dtype)
        while start < end:
            row = (start + tl.arange(0, ADJOINT_ROWS)).to(tl.int64)
            weight_mask = (row < end)[:, None] & (term < width)[None, :]
            w = tl.load(weight + row[:, None] * width + term[None, :], weight_mask, 0.0)
            y = tl.zeros((ADJOINT_ROWS,), dtype)
            image_split = 0
            while image_split < image_splits:
                y += add_splits(
                    image + image_split * image_size + row,
                    row < end,
                    image_splits - image_split,
                    image_size,
                )
                image_split += MAX_SPLITS
            products += w.to(dtype) * (y * inverse_scale)[:, None]
            start += ADJOINT_ROWS
        tl.store(columns + term, tl.sum(products, 0) * inverse_scale, term < width)


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_adjoint(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
) -> None:
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_ADJOINT)
    if TILE_PIXELS > 1 and tl.load(layer + fields.GATHER) != 0:
        _multiply_adjoint_tile(
            layer, program_index, workspace, iteration, max_iterations, WEIGHT_DTYPE, TILE_PIXELS
        )
    else:
        _multiply_adjoint_tile(
            layer, program_index, workspace, iteration, max_iterations, WEIGHT_DTYPE, 1
        )
