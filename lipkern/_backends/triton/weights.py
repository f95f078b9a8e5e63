"""Writing weights: their rounding, and the scaling that ends a projection."""

import triton
import triton.language as tl

from . import table as fields
from .table import CHUNK_SIZE, get_region, get_width, load_pointer, locate_program
from .vectors import hash_indices


@triton.jit
def _round_to_dtype(values: tl.tensor, share: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Adds `share` of the 16-bit spacing to the magnitude, and rounds toward zero."""
    if DTYPE.primitive_bitwidth == 16:
        EPSILON: tl.constexpr = 2.0**-10 if tl.float16 == DTYPE else 2.0**-7
        SMALLEST_POWER: tl.constexpr = 2.0**-14 if tl.float16 == DTYPE else 2.0**-100
        power = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        spacing = tl.maximum(power, SMALLEST_POWER) * EPSILON
        magnitude = tl.floor(tl.abs(values) / spacing + share) * spacing
        values = tl.where(values < 0, -magnitude, magnitude)
    return values.to(DTYPE)


@triton.jit
def subtract_from_weight(
    weight: tl.tensor, offset: tl.tensor, mask: tl.tensor, change: tl.tensor, key: tl.tensor
) -> None:
    """A change to a 16-bit weight is often below its spacing, so it rounds stochastically."""
    values = tl.load(weight + offset, mask, 0.0).to(change.dtype) - change
    share = (hash_indices(offset, key ^ 0x55555555) >> 16).to(tl.float32) * 2.0**-16
    tl.store(weight + offset, _round_to_dtype(values, share, weight.dtype.element_ty), mask)


@triton.jit
def locate_chunk(table: tl.tensor, layer_indices: tl.tensor) -> tuple[tl.tensor, ...]:
    """The layer, the group, its size and chunk count, the chunk, and its elements in the group."""
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_CHUNK)
    size = tl.load(layer + fields.ROWS) * get_width(layer)
    chunk_count = tl.cdiv(size, CHUNK_SIZE).to(tl.int32)
    chunk = program_index % chunk_count
    element = chunk.to(tl.int64) * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    return layer, program_index // chunk_count, size, chunk_count, chunk, element


@triton.jit
def scale_groups(
    table: tl.tensor, layer_indices: tl.tensor, workspace: tl.tensor, WEIGHT_DTYPE: tl.constexpr
) -> None:
    layer, group, size, _count, _chunk, element = locate_chunk(table, layer_indices)
    factor = tl.load(get_region(layer, workspace, fields.FACTOR, 0) + group)
    if factor == 1:
        return
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE) + group * size + element
    values = tl.load(weight, element < size, 0.0).to(factor.dtype) * factor
    tl.store(weight, _round_to_dtype(values, 0.0, WEIGHT_DTYPE), element < size)
