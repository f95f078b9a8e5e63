"""A layer's frequency response: for each group and frequency, one matrix.

Each phase of a stride counts as further input channels, which leaves a kernel of stride 1 with
fewer taps, called lags. A dilation only rescales the frequencies. The layer is orthogonal on an
infinite or periodic input exactly if each matrix has orthonormal rows, or columns if it is tall.
The Gram matrix of L lags is a polynomial with 2L - 1 coefficients, the kernel's overlaps, so that
many frequencies determine it. Only one of two opposite frequencies is kept, since they are
conjugate. A dense layer, or one whose windows do not overlap, has a single real matrix.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.geometry import Geometry
from ..._core.layout import get_compute_dtype
from ..._core.windows import get_effective_stride
from ..._utils.compat import copy_tensors_
from ..._utils.upload import Upload, acquire_uploads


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
    def lag_counts(self) -> list[int]:
        return [-(-taps // phases) for taps, phases in zip(self.taps, self.phases, strict=True)]

    @property
    def frequency_count(self) -> int:
        return (math.prod([2 * count - 1 for count in self.lag_counts]) + 1) // 2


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
    if len(tensors) == 1:
        tensors[0].copy_(kernels.reshape(tensors[0].shape))
    else:
        copy_tensors_(list(tensors), kernels.reshape(-1, *tensors[0].shape).unbind())


class _Transforms(NamedTuple):
    analysis: Tensor
    """`[frequency and phase, tap]`."""
    synthesis: Tensor
    """`[tap, frequency and phase]`. It drops the lags that lie outside the kernel."""
    overlaps: Tensor
    """`[lag, frequency]`, for lag 0 and then one of each two opposite lags."""


@functools.lru_cache(maxsize=64)
def _upload_transforms(
    taps: tuple[int, ...], phases: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Upload:
    form = KernelForm(1, 1, taps, phases)
    sizes = 2 * np.array(form.lag_counts) - 1
    grid = np.array(list(itertools.product(*(range(1 - n, n) for n in form.lag_counts))))
    half = grid[len(grid) // 2 :]
    weights = np.where(half.any(1), 2, 1) / len(grid)
    lags, tap_phases = np.divmod(np.array(list(np.ndindex(*taps))), phases)
    is_in_phase = np.arange(math.prod(phases))[:, None] == np.ravel_multi_index(
        tap_phases.T, phases
    )
    analysis = np.exp(-2j * np.pi * (half / sizes) @ lags.T)[:, None] * is_in_phase
    synthesis = (analysis.conj() * weights[:, None, None]).reshape(-1, len(lags)).T
    overlaps = np.exp(2j * np.pi * (half / sizes) @ half.T) * weights
    tables = analysis.reshape(-1, len(lags)), synthesis, overlaps
    complex_type = np.complex128 if dtype == torch.float64 else np.complex64
    return Upload([table.astype(complex_type) for table in tables], device)


def _get_transforms(form: KernelForm, like: Tensor) -> _Transforms:
    upload = _upload_transforms(form.taps, form.phases, like.dtype.to_real(), like.device)
    acquire_uploads(upload)
    return _Transforms(*upload.tables)


def compute_response(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns `[group and frequency, short side, long side]`, which may be a view of `kernels`."""
    if not form.has_overlaps:
        return kernels.mT if form.rows > form.columns else kernels
    analysis = _get_transforms(form, kernels).analysis
    by_tap = kernels.unflatten(2, (form.channels, -1)).permute(0, 3, 2, 1)
    by_tap = by_tap.to(analysis.dtype, memory_format=torch.contiguous_format).flatten(2)
    response = (analysis @ by_tap).view(-1, form.columns, form.rows)
    return response if form.rows > form.columns else response.mT


def crop_response(form: KernelForm, response: Tensor) -> Tensor:
    """Returns the kernels whose response is nearest to `response`."""
    if not form.has_overlaps:
        return response.mT if form.rows > form.columns else response
    synthesis = _get_transforms(form, response).synthesis
    response = response if form.rows > form.columns else response.mT
    by_tap = synthesis @ response.reshape(-1, synthesis.shape[1], form.channels * form.rows)
    return by_tap.real.unflatten(2, (form.channels, -1)).permute(0, 3, 2, 1).flatten(2)


def compute_overlaps(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns `[group, lag, short side, short side]`. An opposite lag has the transpose."""
    response = compute_response(form, kernels)
    grams = torch.bmm(response, response.mH)
    if not form.has_overlaps:
        return grams[:, None]
    overlaps = _get_transforms(form, kernels).overlaps @ grams.view(
        -1, form.frequency_count, grams[0].numel()
    )
    return overlaps.real.unflatten(2, grams.shape[1:]).contiguous()
