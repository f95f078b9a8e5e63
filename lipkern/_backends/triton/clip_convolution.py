"""`clip_convolution` of the reference, after `multiply_forward` of the Ritz vector."""

import triton
import triton.language as tl

from . import table as fields
from .products import accumulate_dot, add_splits, get_split, unravel_term
from .table import (
    CHUNK_SIZE,
    LIMITS,
    TILE_ROWS,
    TILE_TERMS,
    get_region,
    get_search_iteration,
    get_width,
    load_field,
    load_pointer,
    load_program,
)
from .vectors import compute_vector_norm, get_key, safe_divide, sum_partials
from .weights import get_weight, locate_chunk, subtract_from_weight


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
    inputs, outputs = load_field(program, fields.INPUTS), load_field(program, fields.OUTPUTS)
    row = (program.tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    term = program.column_tile * TILE_TERMS + tl.arange(0, TILE_TERMS)[None, :]
    channel, tap = unravel_term(program, term)
    splits, image_size = load_field(program, fields.FORWARD_SPLITS), rows.to(tl.int64) * outputs
    image, x = get_region(program, fields.IMAGE), get_region(program, fields.BASIS)
    gather = load_pointer(program, fields.GATHER, tl.int32)
    inverse_norm = 1 / tl.load(get_region(program, fields.ESTIMATE))

    start, end = get_split(program, fields.GRADIENT_SPLIT_SIZE, outputs)
    tile = tl.zeros((TILE_ROWS, TILE_TERMS), workspace.dtype.element_ty)
    while start < end:
        output = start + tl.arange(0, PIXELS)
        image_mask = (row < rows) & (output < end)[None, :]
        y = add_splits(image + row * outputs + output[None, :], image_mask, splits, image_size)
        gather_mask = (output < end)[:, None] & (term < width)
        pixel = tl.load(gather + tap * outputs + output[:, None], gather_mask, -1)
        patches = tl.load(x + channel * inputs + pixel, pixel >= 0, 0.0)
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
    size, element = locate_chunk(program)
    splits = load_field(program, fields.GRADIENT_SPLITS)
    gradient = get_region(program, fields.GRADIENT) + element
    total, split = tl.zeros((CHUNK_SIZE,), dtype), 0
    while split < splits:
        total += tl.load(gradient + split * size, element < size, 0.0)
        split += 1
    if splits > 1:
        tl.store(gradient, total, element < size)
    tl.store(get_region(program, fields.GRADIENT_SQUARES) + program.tile, tl.sum(total * total))
    weight = get_weight(program, WEIGHT_DTYPE) + element
    inverse_norm = 1 / tl.load(get_region(program, fields.ESTIMATE))
    scaled = tl.load(weight, element < size, 0.0).to(dtype) * inverse_norm
    tl.store(get_region(program, fields.GRADIENT_DOTS) + program.tile, tl.sum(total * scaled))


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
    size, element = locate_chunk(program)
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

    change = factor * tl.load(get_region(program, fields.GRADIENT) + element, element < size, 0.0)
    weight, key = load_pointer(program, fields.WEIGHT, WEIGHT_DTYPE), get_key(step_count, iteration)
    subtract_from_weight(weight, program.group * size + element, element < size, change, key)
