"""The vector operations of the Lanczos iteration, one block per program.

A reduction over a vector is stored as one partial sum per block, and each consumer sums those in
order. Basis vectors are therefore stored unnormalised, and divided by their norm when loaded.
"""

import torch
import triton
import triton.language as tl

from ..lanczos_config import get_limits
from . import table as fields
from .table import (
    BLOCK_SIZE,
    get_region,
    get_search_iteration,
    load_field,
    load_pointer,
    locate_program,
)

_FLOOR_32 = tl.constexpr(get_limits(torch.float32).floor)
_FLOOR_64 = tl.constexpr(get_limits(torch.float64).floor)


@triton.jit
def safe_divide(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    return tl.where(divisor == 0, 0.0, x / tl.where(divisor == 0, 1.0, divisor))


@triton.jit
def restrict_mask(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition` for a scalar `condition`.

    Triton's interpreter broadcasts a scalar comparison in the dtype of its operands, so `&` would
    produce a mask that is not boolean, which loads and stores reject.
    """
    return tl.where(condition, mask, False)


@triton.jit
def _get_vector_size(layer: tl.tensor) -> tl.tensor:
    return load_field(layer, fields.CHANNELS) * load_field(layer, fields.INPUTS)


@triton.jit
def _count_blocks(layer: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.cdiv(_get_vector_size(layer), BLOCK_SIZE), 1)


@triton.jit
def sum_values(values: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.zeros((128,), values.dtype.element_ty)
    start = 0
    while start < count:
        index = start + tl.arange(0, 128)
        total += tl.load(values + index, index < count, 0.0)
        start += 128
    return tl.sum(total)


@triton.jit
def _sum_partials(
    layer: tl.tensor,
    workspace: tl.tensor,
    partials: tl.constexpr,
    group: tl.tensor,
    iteration: tl.tensor,
) -> tl.tensor:
    block_count = _count_blocks(layer)
    sums = get_region(layer, workspace, partials, iteration) + group * block_count
    return sum_values(sums, block_count)


@triton.jit
def compute_vector_norm(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, iteration: tl.tensor
) -> tl.tensor:
    """A basis vector's norm, or 0 if it is only rounding error."""
    FLOOR: tl.constexpr = _FLOOR_64 if workspace.dtype.element_ty == tl.float64 else _FLOOR_32
    alpha = tl.load(
        get_region(layer, workspace, fields.ALPHA, iteration - 1) + group, iteration > 0, 0.0
    )
    beta = tl.load(
        get_region(layer, workspace, fields.NORM, iteration - 1) + group, iteration > 1, 0.0
    )
    norm = tl.sqrt(_sum_partials(layer, workspace, fields.SQUARES, group, iteration))
    return tl.where(norm <= (alpha + beta) * FLOOR, 0.0, norm)


@triton.jit
def _locate_block(table: tl.tensor, layer_indices: tl.tensor) -> tuple[tl.tensor, ...]:
    """Maps this program to a block of a vector.

    Returns the layer, the program's index in it, the group, whether the block is the group's first,
    the elements' offsets in the layer and in the group, and their bounds mask.
    """
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_BLOCK)
    size = _get_vector_size(layer)
    block_count = _count_blocks(layer)
    group = program_index // block_count
    group_offset = program_index % block_count * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    layer_offset = group.to(tl.int64) * size + group_offset
    is_first_block, mask = program_index % block_count == 0, group_offset < size
    return layer, program_index, group, is_first_block, layer_offset, group_offset, mask


@triton.jit
def get_key(step_count: tl.tensor, first_iteration: tl.tensor) -> tl.tensor:
    """This and the next two are those of the reference, with 32-bit arithmetic that wraps."""
    step_key = (tl.load(step_count) & 0x7FFFFFFF).to(tl.uint32) * 0x7FEB352D
    return step_key + tl.full((), first_iteration, tl.uint32) * 0x2C1B3C6D


@triton.jit
def hash_indices(indices: tl.tensor, key: tl.tensor) -> tl.tensor:
    spread = indices.to(tl.uint32) * 0x9E3779B9 + key
    return (spread ^ (spread >> 16) ^ key) * 0x846CA68B


@triton.jit
def perturb(
    values: tl.tensor, indices: tl.tensor, size: tl.tensor, length: tl.tensor, key: tl.tensor
) -> tl.tensor:
    uniform = (hash_indices(indices, key) >> 8).to(values.dtype) * 2.0**-23 - (1 - 2.0**-24)
    amplitude = tl.sqrt(3 / tl.maximum(size, 1).to(values.dtype))
    return values + tl.full((), length, values.dtype) * amplitude * uniform


@triton.jit(do_not_specialize=["iteration"])
def initialize_basis(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    jitter: tl.float64,
) -> None:
    """Starts a search for all groups, or after iteration 0 for those that were just clipped."""
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, program_index, group, is_first_block, layer_offset, _, mask = _locate_block(
        table, layer_indices
    )
    if iteration == 0:
        tl.store(get_region(layer, workspace, fields.START, 0) + group, 0.0, is_first_block)
    elif get_search_iteration(layer, workspace, group, iteration) != 0:
        return
    stored = tl.load(load_pointer(layer, fields.VECTOR, dtype) + layer_offset, mask, 0.0)
    key = get_key(step_count, iteration)
    x = tl.where(mask, perturb(stored, layer_offset, _get_vector_size(layer), jitter, key), 0.0)
    tl.store(get_region(layer, workspace, fields.BASIS, 0) + layer_offset, x, mask)
    tl.store(get_region(layer, workspace, fields.SQUARES, 0) + program_index, tl.sum(x * x))
    tl.store(get_region(layer, workspace, fields.SCALE, 0) + group, 0.0, is_first_block)


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def fold_columns(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
) -> None:
    """Sums, for each input pixel, the columns that read it."""
    layer, program_index, group, is_first_block, layer_offset, group_offset, mask = _locate_block(
        table, layer_indices
    )
    iteration = get_search_iteration(layer, workspace, group, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    inputs = load_field(layer, fields.INPUTS)
    slots = load_field(layer, fields.SLOTS)
    splits = load_field(layer, fields.ADJOINT_SPLITS)
    channel_stride = load_field(layer, fields.TAPS) * load_field(layer, fields.OUTPUTS)
    split_stride = load_field(layer, fields.CHANNELS).to(tl.int64) * channel_stride
    columns = get_region(layer, workspace, fields.COLUMNS, 0) + group * splits * split_stride
    columns += group_offset // inputs * channel_stride
    scatter = load_pointer(layer, fields.SCATTER, tl.int32) + group_offset % inputs

    z = tl.zeros((BLOCK_SIZE,), workspace.dtype.element_ty)
    terms = splits * tl.maximum(slots, 1)
    start = 0
    while start < terms:
        for term in tl.static_range(4):  # Unrolled, so that the loads overlap.
            term_mask = restrict_mask(mask, start + term < terms)
            slot = ((start + term) // splits).to(tl.int64)
            source = tl.load(scatter + slot * inputs, restrict_mask(term_mask, slots > 0), 0)
            split = (start + term) % splits
            z += tl.load(columns + split * split_stride + source, term_mask & (source >= 0), 0.0)
        start += 4

    norm = compute_vector_norm(layer, workspace, group, iteration)
    z *= safe_divide(1.0, norm)
    q = tl.load(get_region(layer, workspace, fields.BASIS, iteration) + layer_offset, mask, 0.0)
    q *= safe_divide(1.0, norm)
    tl.store(get_region(layer, workspace, fields.BASIS, iteration + 1) + layer_offset, z, mask)
    tl.store(get_region(layer, workspace, fields.DOTS, iteration) + program_index, tl.sum(z * q))
    tl.store(get_region(layer, workspace, fields.NORM, iteration) + group, norm, is_first_block)


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def orthogonalize_vector(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
) -> None:
    layer, program_index, group, is_first_block, layer_offset, _, mask = _locate_block(
        table, layer_indices
    )
    iteration = get_search_iteration(layer, workspace, group, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    alpha = _sum_partials(layer, workspace, fields.DOTS, group, iteration)
    beta = tl.load(get_region(layer, workspace, fields.NORM, iteration) + group)
    previous_beta = tl.load(
        get_region(layer, workspace, fields.NORM, iteration - 1) + group, iteration > 0, 0.0
    )
    z = get_region(layer, workspace, fields.BASIS, iteration + 1) + layer_offset
    q = tl.load(get_region(layer, workspace, fields.BASIS, iteration) + layer_offset, mask, 0.0)
    previous_pointers = get_region(layer, workspace, fields.BASIS, iteration - 1) + layer_offset
    remainder = tl.load(z, mask, 0.0) - safe_divide(alpha, beta) * q
    previous_q = tl.load(previous_pointers, restrict_mask(mask, iteration > 0), 0.0)
    remainder -= safe_divide(beta, previous_beta) * previous_q
    tl.store(z, remainder, mask)
    tl.store(
        get_region(layer, workspace, fields.SQUARES, iteration + 1) + program_index,
        tl.sum(remainder * remainder),
    )
    tl.store(get_region(layer, workspace, fields.ALPHA, iteration) + group, alpha, is_first_block)


@triton.jit
def _store_ritz_vector(
    layer: tl.tensor,
    workspace: tl.tensor,
    group: tl.tensor,
    layer_offset: tl.tensor,
    mask: tl.tensor,
    is_writable: tl.tensor,
) -> tl.tensor:
    dtype: tl.constexpr = workspace.dtype.element_ty
    length = tl.load(get_region(layer, workspace, fields.LENGTH, 0) + group).to(tl.int32)
    ritz_vector = tl.zeros((BLOCK_SIZE,), dtype)
    j = 0
    while j <= length:
        coefficient = tl.load(get_region(layer, workspace, fields.COEFFICIENT, j) + group)
        q = tl.load(get_region(layer, workspace, fields.BASIS, j) + layer_offset, mask, 0.0)
        ritz_vector += coefficient * q
        j += 1
    store_mask = restrict_mask(mask & (ritz_vector == ritz_vector), is_writable)
    tl.store(load_pointer(layer, fields.VECTOR, dtype) + layer_offset, ritz_vector, store_mask)
    return ritz_vector


@triton.jit(do_not_specialize=["iteration"])
def prepare_clipping(
    table: tl.tensor, layer_indices: tl.tensor, workspace: tl.tensor, iteration: tl.tensor
) -> None:
    """The Ritz vector of a group to be clipped also becomes its first basis vector."""
    layer, program_index, group, _first, layer_offset, _, mask = _locate_block(table, layer_indices)
    if get_search_iteration(layer, workspace, group, iteration) != 0:
        return
    x = _store_ritz_vector(layer, workspace, group, layer_offset, mask, iteration > 0)
    tl.store(get_region(layer, workspace, fields.BASIS, 0) + layer_offset, x, mask)
    tl.store(get_region(layer, workspace, fields.SQUARES, 0) + program_index, tl.sum(x * x))


@triton.jit
def store_results(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    skip: tl.tensor,
    group_results: tl.tensor,
    norms: tl.tensor,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, program_index, group, _first, layer_offset, _, mask = _locate_block(table, layer_indices)
    _store_ritz_vector(layer, workspace, group, layer_offset, mask, tl.load(skip) == 0)

    if program_index == 0:
        groups = load_field(layer, fields.GROUPS)
        max_norms = tl.zeros((BLOCK_SIZE,), dtype)
        start = 0
        while start < groups:
            group_index = start + tl.arange(0, BLOCK_SIZE)
            group_norms = tl.load(
                group_results + 2 * (load_field(layer, fields.FIRST_GROUP) + group_index),
                group_index < groups,
                0.0,
            )
            max_norms = tl.maximum(max_norms, group_norms, tl.PropagateNan.ALL)
            start += BLOCK_SIZE
        # tl.max ignores NaN, so a sum propagates it.
        nan_or_zero = tl.sum(tl.where(max_norms == max_norms, 0.0, max_norms))
        tl.store(norms + tl.load(layer_indices + tl.program_id(0)), tl.max(max_norms) + nan_or_zero)
