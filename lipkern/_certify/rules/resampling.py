"""Gains of pooling, padding, upsampling and indexing.

Where it can, a gain is measured by running torch's own operation, so that it follows every option
and border case without restating them.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import torch

from ..graph import NoBoundError, Step
from ..linear_maps import TensorFunction, compute_nonnegative_bound, compute_vjp
from ..rounding import compute_ones_norm
from .base import get_only_operand


def _make_function(step: Step) -> TensorFunction:
    """The operation as a function of its first argument, padding with zeros if with a constant."""
    first = next(iter(step.args))
    fill = {"value": 0} if step.args.get("value") else {}
    return lambda x: step.call({**step.args, **fill, first: x})


def _count_max_copies(step: Step, shape: Sequence[int], dtype: torch.dtype) -> int:
    labels = torch.arange(1, math.prod(shape) + 1, dtype=dtype).view(shape)
    return int(_make_function(step)(labels).reshape(-1).long().bincount(minlength=2)[1:].max())


def bound_copy(step: Step, p: float) -> float:
    """Each element of the result is a constant or a copy of one element."""
    return compute_ones_norm(
        _count_max_copies(step, get_only_operand(step).shape, torch.float64), p
    )


def _get_upsample_input_shape(step: Step) -> tuple[int, ...]:
    """The shape of one input channel. Rejects scale factors on which torch's kernels differ."""
    shape = get_only_operand(step).shape[2:]
    fast_path_scales = (1, 2) if "nearest" in step.name else (1,)
    scales = step.args.get("scale_factors") or ()
    for scale, inputs, outputs in zip(scales, shape, step.shape[2:], strict=False):
        if scale not in fast_path_scales and outputs / inputs in fast_path_scales:
            raise NoBoundError(
                f"torch's kernels disagree on a scale_factor of {scale} that takes {inputs} pixels "
                f"to {outputs}: pass size, or recompute_scale_factor=True"
            )
    return (1, 1, *shape)


def bound_nearest(step: Step, p: float) -> float:
    """torch picks the pixel in floating point, so float32 may pick another than float64."""
    shape = _get_upsample_input_shape(step)
    dtypes = [torch.float64] + [torch.float32] * (math.prod(shape) <= 2**24)
    return compute_ones_norm(max(_count_max_copies(step, shape, dtype) for dtype in dtypes), p)


def bound_average(step: Step, p: float) -> float:
    """The operation is linear, and its weights have one sign."""
    return compute_nonnegative_bound(_make_function(step), get_only_operand(step).shape, p)


def bound_interpolation(step: Step, p: float) -> float:
    run, shape = _make_function(step), _get_upsample_input_shape(step)
    # The measurement relies on backward being forward's transpose. With antialiasing down to one
    # column, it is not.
    x = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    y, adjoint = compute_vjp(run, x)
    if not math.isclose((y * y).sum().item(), (x * adjoint(y)).sum().item(), rel_tol=1e-10):
        raise NoBoundError("torch's forward and backward kernels disagree at these sizes")
    return compute_nonnegative_bound(
        _make_absolute_bicubic(run, shape) if "bicubic" in step.name else run, shape, p
    )


def _make_absolute_bicubic(run: TensorFunction, shape: Sequence[int]) -> TensorFunction:
    """Bicubic interpolation with absolute weights, for positive inputs.

    An output reads four neighbours along each axis, so exactly one pixel of each period-4 mask.
    """
    masks = torch.zeros(16, *shape[1:], dtype=torch.float64)
    for mask, (row, column) in zip(masks, itertools.product(range(4), repeat=2), strict=True):
        mask[:, row::4, column::4] = 1
    return lambda x: run(x * masks).abs().sum(0)


def _compute_window_gain(
    step: Step, p: float, get_window: Callable[[int, int, int, int], range]
) -> float:
    """From the maximum overlap of `get_window(axis, index, inputs, outputs)` at one pixel."""
    rank = int(step.name.split("pool")[1][0])
    sizes = zip(get_only_operand(step).shape[-rank:], step.shape[-rank:], strict=True)
    overlap_count = 1
    for axis, (inputs, outputs) in enumerate(sizes):
        windows = (get_window(axis, index, inputs, outputs) for index in range(outputs))
        pixels = [pixel for pixels in windows for pixel in pixels if 0 <= pixel < inputs]
        overlap_count *= int(torch.tensor(pixels, dtype=torch.long).bincount(minlength=1).max())
    return compute_ones_norm(overlap_count, p)


def bound_max_pool(step: Step, p: float) -> float:
    def get_option(name: str, axis: int) -> int:
        values = step.args[name] or step.args["kernel_size"]  # an empty stride means the kernel's
        return values[axis % len(values)]

    def get_window(axis: int, index: int, inputs: int, outputs: int) -> range:
        start = index * get_option("stride", axis) - get_option("padding", axis)
        dilation = get_option("dilation", axis)
        return range(start, start + dilation * get_option("kernel_size", axis), dilation)

    return _compute_window_gain(step, p, get_window)


def bound_adaptive_max_pool(step: Step, p: float) -> float:
    def get_window(axis: int, index: int, inputs: int, outputs: int) -> range:
        return range(index * inputs // outputs, -(-(index + 1) * inputs // outputs))

    return _compute_window_gain(step, p, get_window)
