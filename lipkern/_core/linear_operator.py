"""The l2 back ends' form of a layer: for each group, a matrix product after a gather of pixels."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._C import MAX_BLOCK_ROWS
from .._utils.upload import Upload, acquire_uploads
from .geometry import DIAGONAL, Geometry
from .taps import Table, combine_tables, get_source_pixels
from .windows import Window, WindowAxis, get_window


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

    @property
    def short_side(self) -> int:
        """The smaller dimension of one group's flattened weight."""
        return min(self.rows, self.channels * self.taps)

    @property
    def product_count(self) -> int:
        """The multiply-adds of one application."""
        return self.groups * self.rows * self.channels * self.taps * self.outputs


@functools.lru_cache(maxsize=4096)
def get_operator(geometry: Geometry, shape: tuple[int, ...]) -> Operator:
    if geometry.kind == DIAGONAL:
        raise ValueError("a batch norm has the same norm for every p: use abs_norms")
    if len(shape) != 2 + len(geometry.stride) or shape[0] % geometry.groups or 0 in shape[2:]:
        raise ValueError(f"a weight of shape {tuple(shape)} does not fit {geometry}")
    window, taps = get_window(geometry, shape), math.prod(shape[2:])
    inputs, outputs = math.prod(x.inputs for x in window), math.prod(x.outputs for x in window)
    _check_size(geometry, shape, inputs, taps * outputs)
    if taps == inputs == outputs == 1 and not any(x.axis.before for x in window):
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


def _check_size(geometry: Geometry, shape: tuple[int, ...], inputs: int, read_count: int) -> None:
    """`read_count` is the number of entries in the gather table."""
    is_too_large = max(inputs, read_count) * max(shape[1], 1) >= 2**31 or read_count >= 2**28
    if geometry.is_conv and geometry.input_size is None and (is_too_large or read_count >= 2**25):
        raise ValueError(
            f"a weight of shape {tuple(shape)} with dilation {geometry.dilation} and "
            f"{geometry.padding_mode} padding has too wide a kernel for an l2 norm that covers "
            "every input size: pass example_input to Constraint, or the input size to a function"
        )
    if is_too_large:
        raise ValueError(
            f"a weight of shape {tuple(shape)} at input size {geometry.input_size} is too large "
            "for l2: input channels × taps × output pixels must be below 2**31, and taps × output "
            "pixels below 2**28"
        )


def _get_axis_pixels(window_axis: WindowAxis) -> Table:
    axis, inputs, outputs, parts = window_axis
    if not parts:
        return get_source_pixels(axis, inputs, outputs)
    starts = itertools.accumulate((part.inputs for part in parts[:-1]), initial=0)
    return np.hstack([_get_axis_pixels(x) + start for x, start in zip(parts, starts, strict=True)])


@functools.lru_cache(maxsize=64)
def get_gather_table(window: Window) -> NDArray[np.int32]:
    """`[tap, output]`: the input pixel, or -1 for a zero."""
    table = np.zeros((1, 1), np.int64)
    for axis in window:
        pixels = _get_axis_pixels(axis)
        inside = combine_tables(np.minimum, table, pixels) >= 0
        table = np.where(inside, combine_tables(np.add, table * axis.inputs, pixels), -1)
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
    inputs = math.prod(axis.inputs for axis in window)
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
