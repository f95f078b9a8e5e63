"""Products for groups of one channel, which would waste a tile. Nine taps load at once."""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    STRIP_SIZE,
    get_region,
    get_search_iteration,
    load_estimate,
    load_field,
    load_pointer,
    locate_program,
)
from .vectors import restrict_mask, safe_divide


@triton.jit
def _locate_strip(
    table: tl.tensor, layer_indices: tl.tensor, first_program_field: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The layer, the program's index in it, the group, and the strip's output pixels."""
    layer, program_index = locate_program(table, layer_indices, first_program_field)
    strip_count = tl.cdiv(load_field(layer, fields.OUTPUTS), STRIP_SIZE)
    output = program_index % strip_count * STRIP_SIZE + tl.arange(0, STRIP_SIZE)
    return layer, program_index, (program_index // strip_count).to(tl.int64), output


@triton.jit
def _gather_tap(layer: tl.tensor, x: tl.tensor, tap: tl.tensor, output: tl.tensor) -> tl.tensor:
    outputs = load_field(layer, fields.OUTPUTS)
    mask = restrict_mask(output < outputs, tap < load_field(layer, fields.TAPS))
    pixel = tl.load(load_pointer(layer, fields.GATHER, tl.int32) + tap * outputs + output, mask, -1)
    return tl.load(x + pixel, pixel >= 0, 0.0)


@triton.jit
def _apply_filter(
    layer: tl.tensor, weight: tl.tensor, x: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The image, and the largest magnitude of a tap."""
    dtype: tl.constexpr = x.dtype.element_ty
    taps = load_field(layer, fields.TAPS)
    image, scale, start = tl.zeros((STRIP_SIZE,), dtype), tl.zeros((), dtype), 0
    while start < taps:
        for tap in tl.static_range(9):
            w = tl.load(weight + start + tap, start + tap < taps, 0.0).to(dtype)
            image += w * _gather_tap(layer, x, start + tap, output)
            scale = tl.maximum(scale, tl.abs(w))
        start += 9
    return image, scale


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_depthwise(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Both products of an iteration."""
    dtype: tl.constexpr = workspace.dtype.element_ty
    layer, _, group, output = _locate_strip(table, layer_indices, fields.FIRST_STRIP)
    iteration = get_search_iteration(layer, workspace, group, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    outputs, taps = load_field(layer, fields.OUTPUTS), load_field(layer, fields.TAPS)
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE) + group * taps
    x = get_region(layer, workspace, fields.BASIS, iteration)
    image, scale = _apply_filter(
        layer, weight, x + group * load_field(layer, fields.INPUTS), output
    )
    tl.store(get_region(layer, workspace, fields.SCALE, 0) + group, scale, tl.min(output) == 0)

    inverse_scale = safe_divide(1.0, scale)
    columns = get_region(layer, workspace, fields.COLUMNS, 0) + group * taps * outputs + output
    start = 0
    while start < taps:
        for tap in tl.static_range(9):
            weight_mask = start + tap < taps
            w = tl.load(weight + start + tap, weight_mask, 0.0).to(dtype) * inverse_scale
            tl.store(
                columns + (start + tap) * outputs,
                w * (image * inverse_scale),
                restrict_mask(output < outputs, weight_mask),
            )
        start += 9


@triton.jit(do_not_specialize=["iteration"])
def fold_depthwise_gradient(
    table: tl.tensor,
    layer_indices: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """As `fold_gradient`, with a split for each strip."""
    layer, program_index, group, output = _locate_strip(
        table, layer_indices, fields.FIRST_GRADIENT_STRIP
    )
    if get_search_iteration(layer, workspace, group, iteration) != 0:
        return
    taps = load_field(layer, fields.TAPS)
    weight = load_pointer(layer, fields.WEIGHT, WEIGHT_DTYPE) + group * taps
    x = get_region(layer, workspace, fields.BASIS, 0) + group * load_field(layer, fields.INPUTS)
    image, _ = _apply_filter(layer, weight, x, output)
    image *= 1 / load_estimate(layer, workspace, group)
    gradient = get_region(layer, workspace, fields.GRADIENT, 0) + program_index.to(tl.int64) * taps
    tap = 0
    while tap < taps:
        tl.store(gradient + tap, tl.sum(image * _gather_tap(layer, x, tap, output)))
        tap += 1
