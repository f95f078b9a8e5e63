"""The input on which a convolution's l2 norm is measured.

That is the layer's own input if its size is known. Otherwise it is a reference input, whose norm
times a factor below 1.04 bounds the norm at every size. Each axis is treated on its own, with the
others as part of its channels, so the axes' factors multiply.
"""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from .geometry import Axis, Geometry

MIN_NORM_SHARE = 0.963
"""The least ratio of the reference input's norm to the largest norm at any size."""


class WindowAxis(NamedTuple):
    axis: Axis
    inputs: int
    outputs: int
    parts: tuple["WindowAxis", ...] = ()
    """Independent inputs that are concatenated. If there are any, `axis` describes no overlap."""


type Window = tuple[WindowAxis, ...]
"""A convolution's spatial axes. It is empty if there is nothing to gather."""


def get_window(geometry: Geometry, shape: Sequence[int]) -> Window:
    if geometry.input_size is None or not geometry.is_conv:
        return tuple([axis for axis, _ in _list_reference_axes(geometry, shape)])
    return tuple(map(_reduce_axis, geometry.get_axes(shape), *geometry.get_sizes(shape)))


def compute_size_factor(geometry: Geometry, shape: Sequence[int]) -> float:
    """The factor from the norm on `get_window` to a bound on the layer's norm."""
    if geometry.input_size is not None or not geometry.is_conv:
        return 1.0
    return 1 / math.prod([share for _, share in _list_reference_axes(geometry, shape)])


def compute_spread_factor(geometry: Geometry, shape: Sequence[int]) -> float:
    """As `compute_size_factor`, for the root of the difference between the largest and least σ².

    For a layer with more outputs than inputs, that holds only on the input pixels that all of their
    windows read, which are fewer by the number of lags.
    """
    if geometry.input_size is not None or not is_shift_invariant(geometry, shape):
        return compute_size_factor(geometry, shape)
    pairs = zip(
        map(_count_lags, geometry.get_axes(shape)), get_window(geometry, shape), strict=True
    )
    return 1 / math.prod([_compute_share(lags, x.outputs - lags) for lags, x in pairs])


def is_shift_invariant(geometry: Geometry, shape: Sequence[int]) -> bool:
    """Whether the layer is part of one on an infinite or periodic input, whose norm bounds it."""
    axes = geometry.get_axes(shape)
    sizes = geometry.input_size or [0] * len(axes)
    pairs = zip(axes, sizes, strict=True)
    return all(not has_borders(x) or (size and _is_circulant(x, size)) for x, size in pairs)


def _reduce_axis(axis: Axis, inputs: int, outputs: int) -> WindowAxis:
    """Windows that do not overlap repeat one matrix, so a 1×1 convolution reduces to one pixel."""
    if axis.before == axis.after == 0 and axis.stride >= axis.extent:
        return WindowAxis(axis._replace(stride=1, dilation=1), axis.taps, 1)
    return WindowAxis(axis, inputs, outputs)


def _list_reference_axes(
    geometry: Geometry, shape: Sequence[int]
) -> list[tuple[WindowAxis, float]]:
    """Each axis, with the share of the largest norm that it is proven to reach."""
    axes = geometry.get_axes([operator.index(size) for size in shape])
    inexact_count = sum([has_borders(axis) or _count_lags(axis) > 0 for axis in axes])
    share = MIN_NORM_SHARE ** (1 / max(inexact_count, 1))
    return [(_cover_sizes if has_borders(x) else _cover_frequencies)(x, share) for x in axes]


def _is_circulant(axis: Axis, size: int) -> bool:
    """Whether the outputs are distinct rows of a convolution on a ring of `size` pixels."""
    is_regular = size % axis.stride == 0 and axis.count_outputs(size) * axis.stride <= size
    return axis.mode == "circular" and is_regular


def has_borders(axis: Axis) -> bool:
    """Whether the padding can raise the norm above that of an infinite input."""
    if axis.mode == "zeros" or axis.before == axis.after == 0:
        return False
    return axis.stride > 1 or not _is_circulant(axis, axis.smallest_input)


def get_effective_stride(axis: Axis) -> int:
    """On an infinite input, the axis has the norm of an undilated one with this stride."""
    # This is stride / gcd(stride, dilation), but torch.compile cannot trace math.gcd.
    return next(n for n in range(1, axis.stride + 1) if n * axis.dilation % axis.stride == 0)


def _count_lags(axis: Axis) -> int:
    """The degree of the axis's frequency response, with each phase of the input as a channel."""
    return (axis.taps - 1) // get_effective_stride(axis)


def _cover_frequencies(axis: Axis, share: float) -> tuple[WindowAxis, float]:
    """Consecutive outputs of an infinite input, whose norm is the frequency response's peak.

    At a distance θ from that peak, a response of degree n keeps at least 1 − n² sin²(θ / 2) of its
    square. A wave of the peak's frequency under a sine window of m outputs has a mean sin²(θ / 2)
    of sin²(π / (2m + 2)).
    """
    lag_count, stride = _count_lags(axis), get_effective_stride(axis)
    if lag_count <= 0:
        return WindowAxis(Axis(axis.taps, 1, 1, 0, 0, "zeros"), axis.taps, 1), 1.0
    outputs = math.ceil(math.pi / 2 / math.asin(math.sqrt(1 - share**2) / lag_count)) - 1
    reached = _compute_share(lag_count, outputs)
    plain = Axis(axis.taps, stride, 1, 0, 0, "zeros")
    return WindowAxis(plain, (outputs - 1) * stride + axis.taps, outputs), reached


def _compute_share(lag_count: int, outputs: int) -> float:
    return math.sqrt(1 - (lag_count * math.sin(math.pi / (2 * outputs + 2))) ** 2)


def _cover_sizes(axis: Axis, share: float) -> tuple[WindowAxis, float]:
    """Every short input, whose two borders interact, and a long one for each phase of the stride.

    An output reads pixels within `radius` of its centre. By Bernstein's inequality, cutting the
    axis into overlapping sine windows of `width` pixels therefore keeps at least
    1 − (π · radius / width)² / 2 of its norm, and each such window occurs in a long input. If the
    borders are half of that width apart, a quarter wave from each does the same, except on a ring.
    """
    radius = (axis.extent - 1) / 2
    width = max(math.ceil(math.pi * radius / math.sqrt(2 * (1 - share))), 1)
    # The outputs that read the padding have their centres within this distance of a border.
    margin = max(radius - 1, max(axis.before, axis.after) - radius)
    long_size = max(math.ceil(width + axis.stride + 2 * margin + 2), axis.smallest_input)
    short_limit = long_size if axis.mode == "circular" else math.ceil(width / 2 + 2 * margin + 1)
    sizes = [n for n in range(axis.smallest_input, short_limit) if not _is_circulant(axis, n)]
    sizes += range(long_size, long_size + axis.stride)
    parts = tuple([WindowAxis(axis, n, axis.count_outputs(n)) for n in sizes])
    disjoint = Axis(axis.taps, axis.extent, axis.dilation, 0, 0, "zeros")
    merged = WindowAxis(disjoint, sum(sizes), sum([part.outputs for part in parts]), parts)
    return merged, 1 - (math.pi * radius / width) ** 2 / 2
