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

type Window = tuple[tuple[Axis, int, int], ...]
"""Each spatial axis with its numbers of inputs and outputs. Empty if there is nothing to gather."""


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

    @property
    def vector_shape(self) -> tuple[int, int]:
        return self.groups, self.channels * self.inputs

    @property
    def is_matrix(self) -> bool:
        """Whether each group applies its flattened weight to its flattened input."""
        return all(
            outputs == axis.dilation == 1 and axis.before == 0 and inputs == axis.taps
            for axis, inputs, outputs in self.window
        )

    @property
    def block_shape(self) -> tuple[int, int, int]:
        """A matrix's top right singular vectors, with a spare row. A convolution has none."""
        width = self.channels * self.taps
        row_count = min(min(self.rows, width) // 4 * 4 + 4, MAX_BLOCK_ROWS)
        return self.groups, row_count * self.is_matrix, width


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
    rows = shape[0] // geometry.groups
    return Operator(geometry.groups, rows, shape[1], taps, inputs, outputs, window)


def _reduce_axis(axis: Axis, inputs: int, outputs: int) -> tuple[Axis, int, int]:
    """Windows that do not overlap repeat one matrix, so a 1×1 convolution reduces to one pixel."""
    if axis.before == axis.after == 0 and axis.stride >= axis.extent:
        return axis._replace(stride=1, dilation=1), axis.taps, 1
    return axis, inputs, outputs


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
