"""Products for groups of one channel, which would waste a tile. They load nine taps at once."""

import triton
import triton.language as tl

from . import table as fields
from .table import (
    STRIP_SIZE,
    Program,
    get_region,
    get_search_iteration,
    load_field,
    load_pointer,
    load_program,
)
from .vectors import restrict_mask, safe_divide
from .weights import get_weight


@triton.jit
def _gather_tap(program: Program, x: tl.tensor, tap: tl.tensor, output: tl.tensor) -> tl.tensor:
    outputs = load_field(program, fields.OUTPUTS)
    mask = restrict_mask(output < outputs, tap < load_field(program, fields.TAPS))
    gather = load_pointer(program, fields.GATHER, tl.int32)
    pixel = tl.load(gather + tap * outputs + output, mask, -1)
    return tl.load(x + pixel, pixel >= 0, 0.0)


@triton.jit
def _apply_filter(
    program: Program, weight: tl.tensor, x: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The image, and the largest magnitude of a tap."""
    dtype: tl.constexpr = x.dtype.element_ty
    taps = load_field(program, fields.TAPS)
    image, scale, start = tl.zeros((STRIP_SIZE,), dtype), tl.zeros((), dtype), 0
    while start < taps:
        for tap in tl.static_range(9):
            w = tl.load(weight + start + tap, start + tap < taps, 0.0).to(dtype)
            image += w * _gather_tap(program, x, start + tap, output)
            scale = tl.maximum(scale, tl.abs(w))
        start += 9
    return image, scale


@triton.jit(do_not_specialize=["iteration", "max_iterations"])
def multiply_depthwise(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    max_iterations: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Computes both products of an iteration."""
    dtype: tl.constexpr = workspace.dtype.element_ty
    program = load_program(table, programs, workspace)
    iteration = get_search_iteration(program, iteration)
    if (iteration < 0) | (iteration >= max_iterations):
        return
    outputs, taps = load_field(program, fields.OUTPUTS), load_field(program, fields.TAPS)
    output = program.tile * STRIP_SIZE + tl.arange(0, STRIP_SIZE)
    weight, x = get_weight(program, WEIGHT_DTYPE), get_region(program, fields.BASIS, iteration)
    image, scale = _apply_filter(program, weight, x, output)
    tl.store(get_region(program, fields.SCALE), scale, program.tile == 0)

    inverse_scale = safe_divide(1.0, scale)
    image *= inverse_scale
    tl.store(get_region(program, fields.DOTS) + program.tile, tl.sum(image * image))
    columns = get_region(program, fields.COLUMNS) + output
    start = 0
    while start < taps:
        for tap in tl.static_range(9):
            weight_mask = start + tap < taps
            w = tl.load(weight + start + tap, weight_mask, 0.0).to(dtype) * inverse_scale
            tl.store(
                columns + (start + tap) * outputs,
                w * image,
                restrict_mask(output < outputs, weight_mask),
            )
        start += 9


@triton.jit(do_not_specialize=["iteration"])
def fold_depthwise_gradient(
    table: tl.tensor,
    programs: tl.tensor,
    workspace: tl.tensor,
    iteration: tl.tensor,
    WEIGHT_DTYPE: tl.constexpr,
) -> None:
    """Computes the same sum as `fold_gradient`, with a split for each strip."""
    program = load_program(table, programs, workspace)
    if get_search_iteration(program, iteration) != 0:
        return
    taps = load_field(program, fields.TAPS)
    output = program.tile * STRIP_SIZE + tl.arange(0, STRIP_SIZE)
    weight, x = get_weight(program, WEIGHT_DTYPE), get_region(program, fields.BASIS)
    image, _ = _apply_filter(program, weight, x, output)
    image *= 1 / tl.load(get_region(program, fields.ESTIMATE))
    gradient = get_region(program, fields.GRADIENT) + program.tile.to(tl.int64) * taps
    tap = 0
    while tap < taps:
        tl.store(gradient + tap, tl.sum(image * _gather_tap(program, x, tap, output)))
        tap += 1
