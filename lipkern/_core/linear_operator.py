"""The l2 back ends' form of a layer: for each group, a matrix product after a gather of pixels."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._C import MAX_BLOCK_ROWS
from .._utils.upload import Upload, acquire_uploads
from .geometry import DIAGONAL, Axis, Geometry
from .taps import combine_tables, get_source_pixels


class WindowAxis(NamedTuple):
    axis: Axis
    inputs: int
    outputs: int


type Window = tuple[WindowAxis, ...]
"""A convolution's spatial axes. It is empty if there is nothing to gather."""


class Operator(NamedTuple):
    """`y[row, output] = Σ weight[row, channel, tap] · x[channel, gather[tap, output]]`.

    A transposed convolution has the norm of the plain one whose adjoint it is, and appears as that.
    """

    groups: int
    rows: int
    channels: int
    taps: int
    inputs: int
    outputs: int
    window: Window
    is_matrix: bool
    """Whether each group applies its flattened weight to its flattened input."""
    vector_shape: tuple[int, int]
    block_rows: int
    """The number of a matrix's top right singular vectors that are kept, with a spare one."""
    block_shape: tuple[int, int, int]


@functools.lru_cache(maxsize=4096)
def get_operator(geometry: Geometry, shape: tuple[int, ...]) -> Operator:
    if geometry.kind == DIAGONAL:
        raise ValueError("a batch norm has the same norm for every p: use abs_norms")
    if len(shape) != 2 + len(geometry.stride) or shape[0] % geometry.groups or 0 in shape[2:]:
        raise ValueError(f"a weight of shape {tuple(shape)} does not fit {geometry}")
    window: Window = ()
    if geometry.is_conv:
        window = tuple(map(_reduce_axis, geometry.get_axes(shape), *geometry.get_sizes(shape)))
    taps = math.prod(shape[2:])
    inputs, outputs = math.prod(n for _, n, _ in window), math.prod(n for _, _, n in window)
    if max(inputs, taps * outputs) * max(shape[1], 1) >= 2**31 or taps * outputs >= 2**28:
        raise ValueError(
            f"a weight of shape {tuple(shape)} at input size {geometry.input_size} is too large "
            "for l2: input channels × taps × output pixels must be below 2**31, and taps × output "
            "pixels below 2**28"
        )
    if taps == inputs == outputs == 1 and not any(axis.before for axis, _, _ in window):
        window = ()
    groups, rows, channels = geometry.groups, shape[0] // geometry.groups, shape[1]
    is_matrix = all(
        x.outputs == x.axis.dilation == 1 and x.axis.before == 0 and x.inputs == x.axis.taps
        for x in window
    )
    block_rows = min(min(rows, channels * taps) // 4 * 4 + 4, MAX_BLOCK_ROWS) * is_matrix
    return Operator(
        groups, rows, channels, taps, inputs, outputs, window, is_matrix,
        (groups, channels * inputs), block_rows, (groups, block_rows, channels * taps),
    )  # fmt: skip


def _reduce_axis(axis: Axis, inputs: int, outputs: int) -> WindowAxis:
    """Windows that do not overlap repeat one matrix, so a 1×1 convolution reduces to one pixel."""
    if axis.before == axis.after == 0 and axis.stride >= axis.extent:
        return WindowAxis(axis._replace(stride=1, dilation=1), axis.taps, 1)
    return WindowAxis(axis, inputs, outputs)


@functools.lru_cache(maxsize=64)
def get_gather_table(window: Window) -> NDArray[np.int32]:
    """`[tap, output]`: the input pixel, or -1 for a zero."""
    table = np.zeros((1, 1), np.int64)
    for axis, inputs, outputs in window:
        pixels = get_source_pixels(axis, inputs, outputs)
        inside = combine_tables(np.minimum, table, pixels) >= 0
        table = np.where(inside, combine_tables(np.add, table * inputs, pixels), -1)
    return table.astype(np.int32)


@functools.lru_cache(maxsize=64)
def get_scatter_table(window: Window) -> NDArray[np.int32]:
    """`[slot, input]`: the indices in the flat gather table that read this pixel, then -1.

    With it the adjoint is a gather too, which needs no atomics and so has a fixed order.
    """
    pixels = get_gather_table(window).ravel()
    indices = np.argsort(pixels, kind="stable")[np.count_nonzero(pixels < 0) :]
    sorted_pixels = pixels[indices]
    slots = np.arange(len(indices)) - np.searchsorted(sorted_pixels, sorted_pixels)
    inputs = math.prod(inputs for _, inputs, _ in window)
    table = np.full((slots.max(initial=0) + 1, inputs), -1, np.int32)
    table[slots, sorted_pixels] = indices
    return table


@functools.lru_cache(maxsize=64)
def list_tap_sets(window: Window) -> list[list[int]]:
    """The maximal sets of taps that read distinct pixels at one output, and zeros otherwise."""
    table = get_gather_table(window)
    ordered = np.sort(table, axis=0)
    has_repeat = ((ordered[1:] == ordered[:-1]) & (ordered[1:] >= 0)).any(0)
    masks = np.unique(table[:, ~has_repeat].T >= 0, axis=0)
    is_maximal = [(masks >= mask).all(1).sum() == 1 and mask.any() for mask in masks]
    return [np.flatnonzero(mask).tolist() for mask in masks[np.array(is_maximal, bool)]]


@functools.lru_cache(maxsize=64)
def upload_window_tables(window: Window, device: torch.device) -> Upload:
    """The gather and the scatter table on a device."""
    return Upload([get_gather_table(window), get_scatter_table(window)], device)


def get_window_tables(window: Window, device: torch.device) -> list[Tensor]:
    """The tables of `upload_window_tables`, for the current stream."""
    acquire_uploads(upload := upload_window_tables(window, device))
    return upload.tables
