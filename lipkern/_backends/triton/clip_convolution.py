"""`clip_convolution` of the reference, after `multiply_forward` of the Ritz vector."""

import torch
import triton
import triton.language as tl

from ..lanczos_config import get_limits
from . import table as fields
from .products import accumulate_dot, add_splits, unravel_index, unravel_term
from .table import (
    CHUNK_SIZE,
    TILE_ROWS,
    TILE_TERMS,
    get_region,
    get_search_iteration,
    get_width,
    load_cap,
    load_estimate,
    load_field,
    load_pointer,
    locate_program,
)
from .vectors import compute_vector_norm, get_key, safe_divide, sum_values
from .weights import locate_chunk, subtract_from_weight

_OVERSHOOT_SHARE = tl.constexpr(get_limits(torch.float32).overshoot_share)
_MAX_STEP = tl.constexpr(get_limits(torch.float32).max_step)


@triton.jit(do_not_specialize=["iteration"])
def fold_gradient(
    table: tl.tensor, layer_indices: tl.tensor, workspace: tl.tensor, iteration: tl.tensor
) -> None:
    """A tile of the sum, over one split of the output pixels, of the image times the patch."""
    PIXELS: tl.constexpr = 16
    layer, program_index = locate_program(table, layer_indices, fields.FIRST_GRADIENT_TILE)
    rows, width = load_field(layer, fields.ROWS), get_width(layer)
    inputs, outputs = load_field(layer, fields.INPUTS), load_field(layer, fields.OUTPUTS)
    splits = load_field(layer, fields.GRADIENT_SPLITS)
    group_split, row_tile, term_tile = unravel_index(
        program_index, tl.cdiv(rows, TILE_ROWS), tl.cdiv(width, TILE_TERMS)
    )
    group = (group_split // splits).to(tl.int64)
    if get_search_iteration(layer, workspace, group, iteration) != 0:
        return
    row = (row_tile * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    term = term_tile * TILE_TERMS + tl.arange(0, TILE_TERMS)[None, :]
    channel, tap = unravel_term(layer, term)
    image_splits, image_size = load_field(layer, fields.FORWARD_SPLITS), rows.to(tl.int64) * outputs
    image = get_region(layer, workspace, fields.IMAGE, 0) + group * image_splits * image_size
    x = get_region(layer, workspace, fields.BASIS, 0)
    x += group * load_field(layer, fields.CHANNELS) * inputs
    gather = load_pointer(layer, fields.GATHER, tl.int32)
    unscale = 1 / load_estimate(layer, workspace, group)

    split_size = load_field(layer, fields.GRADIENT_SPLIT_SIZE)
    start = group_split % splits * split_size
    end = tl.minimum(start + split_size, outputs)
    tile = tl.zeros((TILE_ROWS, TILE_TERMS), workspace.dtype.element_ty)
    while start < end:
        output = start + tl.arange(0, PIXELS)
        image_mask = (row < rows) & (output < end)[None, :]
        y = add_splits(
            image + row * outputs + output[None, :], image_mask, image_splits, image_size
        )
        gather_mask = (output < end)[:, None] & (term < width)
        pixel = tl.load(gather + tap * outputs + output[:, None], gather_mask, -1)
        patches = tl.load(x + channel * inputs + pixel, pixel >= 0, 0.0)
        tile = accumulate_dot(y * unscale, patches, tile)
        start += PIXELS
    gradient = get_region(layer, workspace, fields.GRADIENT, 0)
    gradient += (group_split.to(tl.int64) * rows + row) * width + term
    tl.store(gradient, tile, (row < rows) & (term < width))


@triton.jit
def _is_clipped(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, iteration: tl.tensor
) -> tl.tensor:
    is_convolution = load_field(layer, fields.BLOCK_ROWS) == 0
    return is_convolution & (get_search_iteration(layer, workspace, group, iteration) == 0)


@triton.jit(do_not_specialize=["iteration"])
def measure_gradient(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Adds a chunk's splits into the first, and stores its products with itself and the weight.

    The latter sum to the image's squared length.
    """
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, group, size, chunk_count, chunk, element = locate_chunk(table, layer_indices)
    if _is_clipped(layer, workspace, group, iteration) == 0:
        return
    splits = load_field(layer, fields.GRADIENT_SPLITS)
    gradient = get_region(layer, workspace, fields.GRADIENT, 0) + group * size * splits + element
    total, split = tl.zeros((CHUNK_SIZE,), dtype), 0
    while split < splits:
        total += tl.load(gradient + split * size, element < size, 0.0)
        split += 1
    if splits > 1:
        tl.store(gradient, total, element < size)
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE) + group * size + element
    unscale = 1 / load_estimate(layer, workspace, group)
    scaled = tl.load(weight, element < size, 0.0).to(dtype) * unscale
    sums = get_region(layer, workspace, fields.GRADIENT_SUMS, 0) + 2 * group * chunk_count + chunk
    tl.store(sums, tl.sum(total * total))
    tl.store(sums + chunk_count, tl.sum(total * scaled))


@triton.jit(do_not_specialize=["iteration"])
def subtract_gradient(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    step_count: tl.tensor,
    caps: tl.tensor,
    max_overshoot: tl.float64,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, group, size, chunk_count, _, element = locate_chunk(table, layer_indices)
    if _is_clipped(layer, workspace, group, iteration) == 0:
        return
    sums = get_region(layer, workspace, fields.GRADIENT_SUMS, 0) + 2 * group * chunk_count
    image_length = tl.sqrt(tl.maximum(sum_values(sums + chunk_count, chunk_count), 0.0))
    vector_length = compute_vector_norm(layer, workspace, group, iteration * 0)
    norm = load_estimate(layer, workspace, group)
    gain = safe_divide(image_length, vector_length) * norm
    cap = load_cap(caps, layer_indices).to(dtype)
    excess = tl.maximum(gain - cap, 0.0)
    share = tl.full((), _OVERSHOOT_SHARE, dtype)  # A Python scalar would be rounded to float32.
    overshoot = tl.minimum(share * excess, tl.full((), max_overshoot, dtype) * cap)
    distance = tl.minimum(excess + overshoot, gain * _MAX_STEP)
    factor = distance * safe_divide(image_length * vector_length, sum_values(sums, chunk_count))

    gradient = get_region(layer, workspace, fields.GRADIENT, 0)
    gradient += group * size * load_field(layer, fields.GRADIENT_SPLITS)
    change = factor * tl.load(gradient + element, element < size, 0.0)
    weight, key = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE), get_key(step_count, iteration)
    subtract_from_weight(weight, group * size + element, element < size, change, key)
