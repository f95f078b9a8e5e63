"""A layer's weight as a kernel of stride 1, with the same singular values on an infinite input.

Each phase of a stride counts as further input channels, which leaves fewer taps, called lags. A
dilation only rescales the frequencies. A dense layer, or one whose windows do not overlap, has a
single lag, and so is one matrix for each group.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.geometry import Geometry
from ..._core.layout import get_compute_dtype
from ..._core.windows import get_effective_stride
from ..._utils.compat import copy_tensors_


class KernelForm(NamedTuple):
    """The shape of one group's kernel. `taps` and `phases` have one entry for each axis."""

    rows: int
    channels: int
    taps: tuple[int, ...]
    phases: tuple[int, ...]

    @property
    def has_overlaps(self) -> bool:
        return self.taps != self.phases

    @property
    def columns(self) -> int:
        return self.channels * math.prod(self.phases)

    @property
    def short_side(self) -> int:
        return min(self.rows, self.columns)

    @property
    def is_tall(self) -> bool:
        """Whether its columns are made orthonormal, rather than its rows."""
        return self.rows > self.columns

    @property
    def lag_counts(self) -> tuple[int, ...]:
        pairs = zip(self.taps, self.phases, strict=True)
        return tuple([-(-taps // phases) for taps, phases in pairs])


def get_kernel_form(geometry: Geometry, shape: Sequence[int]) -> KernelForm:
    axes = geometry.get_axes(shape)
    phases = tuple([min(get_effective_stride(axis), axis.taps) for axis in axes])
    return KernelForm(shape[0] // geometry.groups, shape[1], tuple(shape[2:]), phases)


def read_kernels(form: KernelForm, tensors: Sequence[Tensor]) -> Tensor:
    """Returns `[group, row, channel and tap]` of all tensors. It may be a view of a single one."""
    stacked = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
    length = form.channels * math.prod(form.taps)
    return stacked.to(get_compute_dtype(stacked)).reshape(-1, form.rows, length)


def write_kernels_(tensors: Sequence[Tensor], kernels: Tensor) -> None:
    """The inverse of `read_kernels`, for tensors of one shape. It rounds to nearest."""
    copy_tensors_(list(tensors), kernels.reshape(-1, *tensors[0].shape).unbind())


def orient_matrices(form: KernelForm, matrices: Tensor) -> Tensor:
    """Makes `[…, row, column]` wide. It is its own inverse."""
    return matrices.mT if form.is_tall else matrices
