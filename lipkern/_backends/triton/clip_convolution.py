"""`clip_convolution` of the reference, after `multiply_forward` of the Ritz vector."""

import triton
import triton.language as tl

from . import table as fields
from .convolutions import accumulate_dot, add_splits, gather_patches
from .table import (
    CHUNK_SIZE,
    LIMITS,
    TILE_ROWS,
    TILE_TERMS,
    align_pointer,
    get_region,
    get_search_iteration,
    get_split,
    get_width,
    load_field,
    load_program,
)
from .vectors import compute_vector_norm, get_key, safe_divide, sum_partials
from .weights import get_weight, is_aligned, locate_chunk, subtract_from_weight


@triton.jit(do_not_specialize=["iteration"])
def fold_gradient(
    table: tl.tensor, programs: tl.tensor, workspace: tl.tensor, iteration: tl.tensor
) -> None:
    """Stores a tile of the image times the patch, summed over one split of the output pixels."""
    PIXELS: tl.constexpr = 16
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    rows, width = load_field(program, fields.ROWS), get_width(program)
    outputs = load_field(program, fields.OUTPUTS)
    row = (program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    term = program.column_tile * TILE_TERMS + tl.arange(0, TILE_TERMS)[None, :]
    splits, image_size = load_field(program, fields.FORWARD_SPLITS), rows.to(tl.int64) * outputs
    image, x = get_region(program, fields.IMAGE), get_region(program, fields.BASIS)
    inverse_norm = 1 / tl.load(get_region(program, fields.ESTIMATE))

    start, end = get_split(program, fields.GRADIENT_SPLIT_SIZE, outputs)
    tile = tl.zeros((TILE_ROWS, TILE_TERMS), workspace.dtype.element_ty)
    while start < end:
        output = start + tl.arange(0, PIXELS)
        image_mask = (row < rows) & (output < end)[None, :]
        y = add_splits(image + row * outputs + output[None, :], image_mask, splits, image_size)
        patches = gather_patches(program, x, term, output[:, None])
        tile = accumulate_dot(y * inverse_norm, patches, tile)
        start += PIXELS
    gradient = get_region(program, fields.GRADIENT)
    gradient += (program.split.to(tl.int64) * rows + row) * width + term
    tl.store(gradient, tile, (row < rows) & (term < width))


@triton.jit(do_not_specialize=["iteration"])
def measure_gradient(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Adds a chunk's splits into the first, and stores its products with itself and the weight.

    The latter sum to the image's squared length.
    """
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    splits = load_field(program, fields.GRADIENT_SPLITS)
    inverse_norm = 1 / tl.load(get_region(program, fields.ESTIMATE))
    squares = get_region(program, fields.GRADIENT_SQUARES) + program.tile
    dots = get_region(program, fields.GRADIENT_DOTS) + program.tile
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            size, element = locate_chunk(program, WEIGHT_DTYPE, ALIGNED)
            gradient = align_pointer(get_region(program, fields.GRADIENT), ALIGNED) + element
            total, split = tl.zeros((CHUNK_SIZE,), dtype), 0
            while split < splits:
                total += tl.load(gradient + split * size, element < size, 0.0)
                split += 1
            if splits > 1:
                tl.store(gradient, total, element < size)
            tl.store(squares, tl.sum(total * total))
            w = tl.load(get_weight(program, WEIGHT_DTYPE, ALIGNED) + element, element < size, 0.0)
            tl.store(dots, tl.sum(total * (w.to(dtype) * inverse_norm)))


@triton.jit(do_not_specialize=["iteration"])
def subtract_gradient(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    caps: tl.tensor,
    max_overshoot: tl.float64,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    image_length = tl.sqrt(tl.maximum(sum_partials(program, fields.GRADIENT_DOTS, 0), 0.0))
    vector_length = compute_vector_norm(program, iteration * 0)
    norm = tl.load(get_region(program, fields.ESTIMATE))
    gain = safe_divide(image_length, vector_length) * norm
    cap = tl.load(caps + program.layer_index).to(dtype)
    excess = tl.maximum(gain - cap, 0.0)
    # A Python scalar would be rounded to float32.
    share = tl.full((), LIMITS.value.overshoot_share, dtype)
    overshoot = tl.minimum(share * excess, tl.full((), max_overshoot, dtype) * cap)
    distance = tl.minimum(excess + overshoot, gain * LIMITS.value.max_step)
    gradient_square = sum_partials(program, fields.GRADIENT_SQUARES, 0)
    factor = distance * safe_divide(image_length * vector_length, gradient_square)

    key = get_key(step_count, iteration)
    for ALIGNED in tl.static_range(2):
        if is_aligned(program, WEIGHT_DTYPE) == ALIGNED:
            size, element = locate_chunk(program, WEIGHT_DTYPE, ALIGNED)
            gradient = align_pointer(get_region(program, fields.GRADIENT), ALIGNED) + element
            weight, mask = get_weight(program, WEIGHT_DTYPE, ALIGNED) + element, element < size
            change = factor * tl.load(gradient, mask, 0.0)
            subtract_from_weight(weight, program.group * size + element, mask, change, key)
