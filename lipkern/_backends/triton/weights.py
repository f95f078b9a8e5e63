"""Accessing weights: their alignment, their rounding, and the scaling that ends a projection."""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    CHUNK_SIZE,
    VECTOR_BYTES,
    Program,
    align_count,
    align_pointer,
    get_region,
    get_width,
    load_pointer,
    load_program,
)
from .vectors import hash_indices


@triton.jit
def get_weight(program: Program, DTYPE: tl.constexpr, ALIGNED: tl.constexpr = False) -> tl.tensor:
    """A pointer to the group's weight."""
    size = tl.load(program.layer + fields.ROWS) * get_width(program)
    return align_pointer(
        load_pointer(program, fields.WEIGHT, DTYPE) + program.group * size, ALIGNED
    )


@triton.jit
def is_aligned(program: Program, DTYPE: tl.constexpr) -> tl.tensor:
    """1 if every row of the layer's weight starts at a multiple of VECTOR_BYTES, and otherwise 0.

    A kernel has one branch for each value, which it passes on as the constant ALIGNED.
    """
    row_bytes = get_width(program).to(tl.int64) * (DTYPE.primitive_bitwidth // 8)
    return ((tl.load(program.layer + fields.WEIGHT) | row_bytes) % VECTOR_BYTES == 0).to(tl.int32)


@triton.jit
def _round_to_dtype(values: tl.tensor, dither: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Adds the fraction `dither` of the 16-bit spacing to the magnitude, and rounds toward zero."""
    if DTYPE.primitive_bitwidth == 16:
        EPSILON: tl.constexpr = 2.0**-10 if tl.float16 == DTYPE else 2.0**-7
        SMALLEST_POWER: tl.constexpr = 2.0**-14 if tl.float16 == DTYPE else 2.0**-100
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.maximum(power, SMALLEST_POWER) * EPSILON
        magnitude = tl.floor(tl.abs(values) / spacing + dither) * spacing
        values = tl.where(values < 0, -magnitude, magnitude)
    return values.to(DTYPE)


@triton.jit
def subtract_from_weight(
    weight: tl.tensor, index: tl.tensor, mask: tl.tensor, change: tl.tensor, key: tl.tensor
) -> None:
    """A change to a 16-bit weight is often below its spacing, so it rounds stochastically.

    `index` is the index in the layer of each element that `weight` points to.
    """
    values = tl.load(weight, mask, 0.0).to(change.dtype) - change
    dither = (hash_indices(index, key ^ 0x55555555) >> 16).to(tl.float32) * 2.0**-16
    tl.store(weight, _round_to_dtype(values, dither, weight.dtype.element_ty), mask)


@triton.jit
def locate_chunk(
    program: Program, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The size of the group's weight, and the offsets of the program's chunk in it."""
    size = align_count(tl.load(program.layer + fields.ROWS) * get_width(program), DTYPE, ALIGNED)
    return size, program.tile.to(tl.int64) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)


@triton.jit
def scale_groups(
    table: tl.tensor, programs: tl.tensor, workspace: tl.tensor, WEIGHT_DTYPE: tl.constexpr
) -> None:
    program = load_program(table, programs, workspace)
    factor = tl.load(get_region(program, fields.FACTOR))
    if factor == 1:
        return
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            size, element = locate_chunk(program, WEIGHT_DTYPE, ALIGNED)
            weight = get_weight(program, WEIGHT_DTYPE, ALIGNED) + element
            values = tl.load(weight, element < size, 0.0).to(factor.dtype) * factor
            tl.store(weight, _round_to_dtype(values, 0.0, WEIGHT_DTYPE), element < size)
