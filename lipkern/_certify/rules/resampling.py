"""Gains of pooling, padding, upsampling and indexing.

Where it can, a gain is measured by running torch's own operation, so that it follows every option
and border case without restating them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

import torch

from ..graph import NoBoundError, Step
from ..linear_maps import TensorFunction, compute_nonnegative_bound, compute_vjp
from ..rounding import compute_ones_norm, round_up
from .base import get_only_operand
from .selections import count_reduced_elements

AVERAGE_OPS = (
    *("sum", "mean"),
    *(f"{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in (1, 2, 3)),
)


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


def _list_windows(step: Step) -> list[list[list[int]]]:
    """For each axis of a pooling operation, the pixels in each of its windows."""

    def get_option(name: str, axis: int) -> int:
        values = step.args.get(name, [1]) or step.args["kernel_size"]  # The stride may be empty.
        return values[axis % len(values)]

    def get_window(axis: int, index: int, inputs: int, outputs: int) -> range:
        if "adaptive" in step.name:
            return range(index * inputs // outputs, -(-(index + 1) * inputs // outputs))
        start = index * get_option("stride", axis) - get_option("padding", axis)
        dilation = get_option("dilation", axis)
        return range(start, start + dilation * get_option("kernel_size", axis), dilation)

    rank = int(step.name.split("pool")[1][0])
    sizes = zip(get_only_operand(step).shape[-rank:], step.shape[-rank:], strict=True)
    return [
        [
            [pixel for pixel in get_window(axis, index, inputs, outputs) if 0 <= pixel < inputs]
            for index in range(outputs)
        ]
        for axis, (inputs, outputs) in enumerate(sizes)
    ]


def bound_max_pool(step: Step, p: float) -> float:
    """From the largest number of windows that share a pixel."""
    counts = (Counter(itertools.chain(*windows)).values() for windows in _list_windows(step))
    return compute_ones_norm(math.prod(max(x, default=0) for x in counts), p)


def bound_power_mean(step: Step, p: float, order: float) -> float:
    """The gain of x -> A(|x|^order)^(1 / order), where `step`, one of `AVERAGE_OPS`, applies A."""
    shape = get_only_operand(step).shape
    row_sums, adjoint = compute_vjp(_make_function(step), torch.ones(shape, dtype=torch.float64))
    if (row_sums < 0).any():
        raise NoBoundError("it is the root of an average with a negative divisor_override")
    if p >= order:  # The Riesz-Thorin theorem bounds the norm of A in ℓ(p / order).
        column_sum = adjoint(torch.ones_like(row_sums)).max().item()
        return round_up(column_sum ** (1 / p) * row_sums.max().item() ** (1 / order - 1 / p))
    sizes = torch.tensor(count_reduced_elements(step))
    if "pool" in step.name:
        sizes = torch.tensor(1)
        for windows in _list_windows(step):
            sizes = sizes[..., None] * torch.tensor([len(window) for window in windows])
    # A row's nonzero entries are equal, so this sums each column's entries to the power p / order.
    factors = ((row_sums / sizes) ** (p / order - 1)).nan_to_num(0, 0)
    return round_up(adjoint(factors).max().item() ** (1 / p))
