"""Which kernel taps read which pixels, as tables for the back ends."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .geometry import ONE_TO_TWO, TWO_TO_INF, Axis, Geometry, Norm
from .windows import compute_size_factor

type Table = NDArray[np.int64]

# Reflect, replicate and circular padding have about extent² patterns an axis. Past these sizes an
# axis gets one pattern that covers them all, which is looser but costs no more than a plain sum.
_MAX_EXACT_EXTENT = 64
_MAX_PATTERNS = 1024


def get_source_pixels(axis: Axis, inputs: int, outputs: int) -> Table:
    """`[tap, output]`: the input pixel that the tap reads there, or -1 for a zero."""
    pixel = np.add.outer(np.arange(axis.taps) * axis.dilation, np.arange(outputs) * axis.stride)
    pixel -= axis.before
    if axis.mode == "reflect":
        return inputs - 1 - abs(inputs - 1 - abs(pixel))
    if axis.mode == "replicate":
        return pixel.clip(0, inputs - 1)
    if axis.mode == "circular":
        return pixel % inputs
    return np.where((pixel >= 0) & (pixel < inputs), pixel, -1)


def get_tap_patterns(geometry: Geometry, weight_shape: Sequence[int]) -> Table | None:
    """`[pattern, entry] = (tap, count)`: how often each tap can read one input pixel.

    Short patterns are padded with counts of 0. None means one pattern, with every tap once.
    """
    axes = geometry.get_axes(weight_shape)
    sizes = geometry.get_sizes(weight_shape)[0] if geometry.input_size else [None] * len(axes)
    per_axis = [_get_axis_patterns(axis, size) for axis, size in zip(axes, sizes, strict=True)]
    for i in reversed(range(len(axes))):
        if _repeats_pixels(axes[i]) and math.prod(map(len, per_axis)) > _MAX_PATTERNS:
            per_axis[i] = _to_entries(_get_covering_pattern(axes[i]))

    taps, counts = np.zeros((1, 1), np.int64), np.ones((1, 1), np.int64)
    for axis, entries in zip(axes, per_axis, strict=True):
        taps = combine_tables(np.add, taps * axis.taps, entries[..., 0])
        counts = combine_tables(np.multiply, counts, entries[..., 1])
    if counts.shape == (1, math.prod(weight_shape[2:])) and (counts == 1).all():
        return None
    return np.stack([taps, counts], axis=-1)


def compute_norm_factor(geometry: Geometry, weight_shape: Sequence[int], p: Norm) -> float:
    """The factor from the norm that a back end measures to a bound on the layer's norm.

    Taps of one output that read the same pixel add their weights. If up to m do so, that raises
    the l2 norm of a row or a column by up to sqrt(m). An absolute sum cannot grow, and "fro" is a
    norm of the weight alone.
    """
    if p == 2:
        return compute_size_factor(geometry, weight_shape)
    if p not in (TWO_TO_INF, ONE_TO_TWO) or geometry.padding_mode == "zeros":
        return 1.0
    count = 1
    for i, axis in enumerate(geometry.get_axes(weight_shape)):
        size = geometry.input_size[i] if geometry.input_size else None
        count *= _count_coincident_taps(axis, size) if _repeats_pixels(axis) else 1
    return math.sqrt(count)


def _count_coincident_taps(axis: Axis, size: int | None) -> int:
    """A bound on how many taps of one output read one pixel, at `size` or else at every size."""
    smallest = size or axis.smallest_input
    if axis.mode == "replicate":
        edge_reads = max(axis.before, axis.after) // axis.dilation + 1
        return axis.taps if smallest == 1 else min(axis.taps, edge_reads)
    if axis.mode == "circular":  # The padded input has at most three copies of each pixel.
        return 1 + max(
            sum(offset < axis.extent and offset % axis.dilation == 0 for offset in (n, 2 * n))
            for n in range(smallest, (size or max(smallest, axis.extent)) + 1)
        )
    # Pixel x is also read at -x and at 2 (n - 1) - x. These differ by even numbers, and all three
    # are distinct only if n is at least 3.
    spans_both_reflections = axis.extent > 2 * (max(smallest, 3) - 1)
    same_parity_taps = (axis.taps + 1) // 2 if axis.dilation % 2 else axis.taps
    return min(same_parity_taps, 3 if spans_both_reflections else 2)


def combine_tables(combine: np.ufunc, a: Table, b: Table) -> Table:
    """Extends a table over some axes by a table over the next: the Kronecker product's layout."""
    return combine(a[:, None, :, None], b[None, :, None, :]).reshape(len(a) * len(b), -1)


def _repeats_pixels(axis: Axis) -> bool:
    return axis.mode != "zeros" and axis.before + axis.after > 0


def _get_axis_patterns(axis: Axis, size: int | None) -> Table:
    if not _repeats_pixels(axis):
        # A pixel is read by the taps of one phase of the stride.
        period = axis.stride // math.gcd(axis.stride, axis.dilation)
        taps = np.add.outer(np.arange(min(period, axis.taps)), np.arange(0, axis.taps, period))
        return np.stack([taps % axis.taps, taps < axis.taps], axis=-1)
    padded_extent = axis.extent + max(axis.before, axis.after)
    if padded_extent > _MAX_EXACT_EXTENT or axis.stride > _MAX_EXACT_EXTENT:
        return _to_entries(_get_covering_pattern(axis))

    # Once the two borders are apart, sizes that differ by the stride have the same patterns.
    periodic_size = 2 * (padded_extent + axis.stride)
    if size is None:
        sizes: Sequence[int] = range(axis.smallest_input, periodic_size + axis.stride)
    else:
        sizes = [min(size, periodic_size + (size - periodic_size) % axis.stride)]
    counts = np.unique(np.concatenate([count_tap_reads(axis, n) for n in sizes]), axis=0)
    maximal_patterns = []
    while len(counts):  # Drop each pattern that another one exceeds at every tap.
        maximal_patterns.append(counts[counts.sum(1).argmax()])
        counts = counts[(counts > maximal_patterns[-1]).any(1)]
    return _to_entries(np.array(maximal_patterns))


def count_tap_reads(axis: Axis, inputs: int) -> Table:
    """`[pixel, tap]`: the number of outputs at which the tap reads the pixel."""
    pairs = (
        get_source_pixels(axis, inputs, axis.count_outputs(inputs)) * axis.taps
        + np.arange(axis.taps)[:, None]
    )
    return np.bincount(pairs.ravel(), minlength=inputs * axis.taps).reshape(inputs, axis.taps)


def _get_covering_pattern(axis: Axis) -> Table:
    """A tap reads a pixel once inside, and again for each read of the padding that repeats it."""
    start = np.arange(axis.taps) * axis.dilation
    padding_overlaps = np.stack([axis.before - start, axis.after - start[::-1]]).clip(0)
    padding_reads = -(-padding_overlaps // axis.stride)
    return 1 + (padding_reads if axis.mode == "replicate" else padding_reads > 0).sum(
        0, keepdims=True
    )


def _to_entries(counts: Table) -> Table:
    return np.stack(np.broadcast_arrays(np.arange(counts.shape[1]), counts), axis=-1)
