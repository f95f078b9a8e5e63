"""The vector operations of the Lanczos iteration, one block per program.

A reduction over a vector is stored as one partial sum per block, and each consumer sums those in
order. Basis vectors are therefore stored unnormalised, and divided by their norm when loaded.
"""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    BLOCK_SIZE,
    LIMITS,
    LIMITS_64,
    REGION_ALIGNMENT,
    Program,
    align_pointer,
    get_region,
    get_search_iteration,
    get_width,
    load_field,
    load_pointer,
    load_program,
)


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
def sum_partials(program: Program, region: tl.constexpr, iteration: tl.tensor) -> tl.tensor:
    values = get_region(program, region, iteration)
    count = load_field(program, fields.REGION_COUNT + region)
    total = tl.zeros((BLOCK_SIZE,), values.dtype.element_ty)
    start = 0
    while start < count:
        index = start + tl.arange(0, BLOCK_SIZE)
        total += tl.load(values + index, index < count, 0.0)
        start += BLOCK_SIZE
    return tl.sum(total)


@triton.jit
def compute_vector_norm(program: Program, iteration: tl.tensor) -> tl.tensor:
    """A basis vector's norm, or 0 if it is only rounding error."""
    limits: tl.constexpr = LIMITS_64 if program.workspace.dtype.element_ty == tl.float64 else LIMITS
    alpha = tl.load(get_region(program, fields.ALPHA, iteration - 1), iteration > 0, 0.0)
    beta = tl.load(get_region(program, fields.NORM, iteration - 1), iteration > 1, 0.0)
    norm = tl.sqrt(sum_partials(program, fields.SQUARES, iteration))
    return tl.where(norm <= (alpha + beta) * limits.value.floor, 0.0, norm)


@triton.jit
def _locate_block(program: Program) -> tuple[tl.tensor, ...]:
    """The offsets of the program's block in the group's and the layer's vector, and their mask."""
    size = load_field(program, fields.REGION_COUNT + fields.BASIS)
    offset = program.tile * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    return offset, program.group * size + offset, offset < size


@triton.jit
def get_key(step_count: tl.tensor, first_iteration: tl.tensor) -> tl.tensor:
    """`get_key`, `hash_indices` and `perturb` equal the reference's, in wrapping arithmetic."""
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
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    jitter: tl.float64,
) -> None:
    """Starts a search for all groups, or after iteration 0 for those that were just clipped."""
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if iteration == 0:
        tl.store(get_region(program, fields.START), 0.0, program.tile == 0)
    elif get_search_iteration(program, iteration) != 0:
        return
    offset, layer_offset, mask = _locate_block(program)
    size = load_field(program, fields.REGION_COUNT + fields.BASIS)
    stored = tl.load(load_pointer(program, fields.VECTOR, dtype) + layer_offset, mask, 0.0)
    key = get_key(step_count, iteration)
    x = tl.where(mask, perturb(stored, layer_offset, size, jitter, key), 0.0)
    tl.store(get_region(program, fields.BASIS) + offset, x, mask)
    tl.store(get_region(program, fields.SQUARES) + program.tile, tl.sum(x * x))
    tl.store(get_region(program, fields.SCALE), 0.0, program.tile == 0)


@triton.jit
def get_band_stride(program: Program) -> tl.tensor:
    """The stride of a plain matrix's partial sums in COLUMNS, which are padded with zeros."""
    return (get_width(program) + (REGION_ALIGNMENT - 1)) // REGION_ALIGNMENT * REGION_ALIGNMENT


@triton.jit
def _add_bands(program: Program, offset: tl.tensor) -> tl.tensor:
    """Sums a plain matrix's partial sums."""
    STEP: tl.constexpr = 8
    splits, stride = load_field(program, fields.ADJOINT_SPLITS), get_band_stride(program)
    columns = align_pointer(get_region(program, fields.COLUMNS), True) + offset[None, :]
    z = tl.zeros((BLOCK_SIZE,), columns.dtype.element_ty)
    start = 0
    while start < splits:
        split = (start + tl.arange(0, STEP)).to(tl.int64)[:, None]
        mask = (split < splits) & (offset < stride)[None, :]
        z += tl.sum(tl.load(columns + split * stride, mask, 0.0), 0)
        start += STEP
    return z


@triton.jit
def _fold_columns(program: Program, offset: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Sums, for each input pixel of a convolution, the columns that read it."""
    inputs = load_field(program, fields.INPUTS)
    splits = load_field(program, fields.ADJOINT_SPLITS)
    channel_stride = load_field(program, fields.TAPS) * load_field(program, fields.OUTPUTS)
    split_stride = load_field(program, fields.CHANNELS).to(tl.int64) * channel_stride
    columns = get_region(program, fields.COLUMNS) + (offset // inputs).to(tl.int64) * channel_stride
    scatter = load_pointer(program, fields.SCATTER, tl.int32) + offset % inputs

    z = tl.zeros((BLOCK_SIZE,), columns.dtype.element_ty)
    terms = splits * load_field(program, fields.SLOTS)
    start = 0
    while start < terms:
        for term in tl.static_range(4):  # Unrolled, so that the loads overlap.
            slot, split = ((start + term) // splits).to(tl.int64), (start + term) % splits
            source = tl.load(scatter + slot * inputs, restrict_mask(mask, start + term < terms), -1)
            z += tl.load(columns + split * split_stride + source, source >= 0, 0.0)
        start += 4
    return z


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def extend_basis(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
) -> None:
    """Sums z = AᵀA q from COLUMNS, and orthogonalises it against the last two basis vectors.

    The products stored the terms of z · q in DOTS, so this needs no reduction over z.
    """
    program = load_program(table, programs, workspace)
    iteration = get_search_iteration(program, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    beta = compute_vector_norm(program, iteration)
    inverse_beta = safe_divide(1.0, beta)
    alpha = sum_partials(program, fields.DOTS, 0) * inverse_beta * inverse_beta
    previous_beta = tl.load(get_region(program, fields.NORM, iteration - 1), iteration > 0, 0.0)
    tl.store(get_region(program, fields.NORM, iteration), beta, program.tile == 0)
    tl.store(get_region(program, fields.ALPHA, iteration), alpha, program.tile == 0)

    size, block = load_field(program, fields.REGION_COUNT + fields.BASIS), program.tile
    while block < load_field(program, fields.REGION_COUNT + fields.SQUARES):
        offset = block * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
        mask = offset < size
        if load_field(program, fields.SLOTS) == 0:
            z = _add_bands(program, offset)
        else:
            z = _fold_columns(program, offset, mask)
        q = tl.load(get_region(program, fields.BASIS, iteration) + offset, mask, 0.0)
        previous_pointers = get_region(program, fields.BASIS, iteration - 1) + offset
        previous_q = tl.load(previous_pointers, restrict_mask(mask, iteration > 0), 0.0)
        remainder = z * inverse_beta - alpha * inverse_beta * q
        remainder -= safe_divide(beta, previous_beta) * previous_q
        tl.store(get_region(program, fields.BASIS, iteration + 1) + offset, remainder, mask)
        squares = get_region(program, fields.SQUARES, iteration + 1)
        tl.store(squares + block, tl.sum(remainder * remainder))
        block += fields.MAX_BASIS_PROGRAMS


@triton.jit
def _store_ritz_vector(program: Program, is_writable: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = program.workspace.dtype.element_ty
    offset, layer_offset, mask = _locate_block(program)
    length = tl.load(get_region(program, fields.LENGTH)).to(tl.int32)
    ritz_vector = tl.zeros((BLOCK_SIZE,), dtype)
    j = 0
    while j <= length:
        coefficient = tl.load(get_region(program, fields.COEFFICIENT, j))
        q = tl.load(get_region(program, fields.BASIS, j) + offset, mask, 0.0)
        ritz_vector += coefficient * q
        j += 1
    store_mask = restrict_mask(mask & (ritz_vector == ritz_vector), is_writable)
    tl.store(load_pointer(program, fields.VECTOR, dtype) + layer_offset, ritz_vector, store_mask)
    return ritz_vector


@triton.jit(do_not_specialize=["iteration"])
def prepare_clipping(
    table: tl.tensor, programs: tl.tensor, workspace: tl.tensor, iteration: tl.tensor
) -> None:
    """The Ritz vector of a group to be clipped also becomes its first basis vector."""
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    offset, _, mask = _locate_block(program)
    x = _store_ritz_vector(program, iteration > 0)
    tl.store(get_region(program, fields.BASIS) + offset, x, mask)
    tl.store(get_region(program, fields.SQUARES) + program.tile, tl.sum(x * x))


@triton.jit
def store_results(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    skip: tl.tensor,
    group_results: tl.tensor,
    norms: tl.tensor,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    _store_ritz_vector(program, tl.load(skip) == 0)

    if (program.group == 0) & (program.tile == 0):
        groups = load_field(program, fields.GROUPS)
        max_norms = tl.zeros((BLOCK_SIZE,), dtype)
        start = 0
        while start < groups:
            group_index = start + tl.arange(0, BLOCK_SIZE)
            group_norms = tl.load(
                group_results + 2 * (load_field(program, fields.FIRST_GROUP) + group_index),
                group_index < groups,
                0.0,
            )
            max_norms = tl.maximum(max_norms, group_norms, tl.PropagateNan.ALL)
            start += BLOCK_SIZE
        # tl.max ignores NaN, so a sum propagates it.
        nan_or_zero = tl.sum(tl.where(max_norms == max_norms, 0.0, max_norms))
        tl.store(norms + program.layer_index, tl.max(max_norms) + nan_or_zero)
