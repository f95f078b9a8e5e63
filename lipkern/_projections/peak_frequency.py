"""On a large input, a convolution's top singular vector is nearly a wave of its peak frequency.

Lanczos separates neighbouring frequencies slowly, so a converged search starts from that wave.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from .._core.geometry import Axis
from .._core.linear_operator import Operator
from .._core.windows import WindowAxis, has_borders

_SAMPLES_PER_LAG = 16
_REFINEMENT_COUNT = 3
_REFINEMENT_OFFSETS = torch.linspace(-1, 1, 9, dtype=torch.float64, device="cpu")
_MAX_RESPONSE_ENTRIES = 2**23


def _count_samples(axis: Axis) -> int:
    return max(_SAMPLES_PER_LAG * ((axis.extent - 1) // axis.stride), 1)


@functools.lru_cache(maxsize=4096)
def has_useful_peak(operator: Operator) -> bool:
    """Whether the input is large enough, and finding the peak costs less than a restart."""
    axes = [x.axis for x in operator.window]
    if operator.is_matrix or any(x.parts or has_borders(x.axis) for x in operator.window):
        return False
    if any(x.outputs < 2 * _count_samples(x.axis) > 2 for x in operator.window):
        return False
    sample_count = math.prod(map(_count_samples, axes)) + _REFINEMENT_COUNT * 9 ** len(axes)
    rows, columns = operator.rows, operator.channels * math.prod(x.stride for x in axes)
    # Both costs are in multiply-adds at the kernels' speed, as fitted to timings.
    svd_cost = 100_000 + 100 * rows * columns * min(rows, columns, 16)
    svd_cost += 40 * rows * columns * min(rows, columns)
    restart_cost = 30 * (rows + 16) * operator.channels * operator.taps * operator.outputs
    entry_count = operator.groups * sample_count * rows * columns
    return sample_count * svd_cost < restart_cost and 0 < entry_count <= _MAX_RESPONSE_ENTRIES


def create_peak_vector(operator: Operator, weight: Tensor) -> Tensor:
    """A unit vector for each group, on the CPU. It is zero if the weight has no finite peak."""
    axes = [x.axis for x in operator.window]
    kernel = weight.detach().to("cpu").double().reshape(operator.groups, operator.rows, -1)
    kernel = (kernel / kernel.abs().amax((1, 2), keepdim=True)).nan_to_num(0)
    kernel = kernel.unflatten(2, (operator.channels, operator.taps))
    peaks = _find_peaks(kernel, axes)
    response = _compute_response(kernel, axes, peaks)[:, 0]
    vector = torch.linalg.svd(response, full_matrices=False).Vh[:, 0].conj()
    vector = vector.view(operator.groups, operator.channels, -1)
    for axis, peak in zip(operator.window, peaks, strict=True):
        wave = _create_wave(axis, peak)
        vector = torch.einsum("gcpr,gpj->gcjr", vector.unflatten(2, (wave.shape[1], -1)), wave)
        vector = vector.flatten(1, 2)
    real, imaginary = torch.view_as_real(vector.flatten(1)).unbind(2)
    is_real = real.norm(dim=1, keepdim=True) >= imaginary.norm(dim=1, keepdim=True)
    return torch.nn.functional.normalize(torch.where(is_real, real, imaginary))


def _find_peaks(kernel: Tensor, axes: list[Axis]) -> list[Tensor]:
    """For each axis, `[group, 1]` frequencies. A grid is refined around its largest norm."""
    counts = list(map(_count_samples, axes))
    steps = [2 * math.pi / count for count in counts]
    grids = [
        (step * torch.arange(count, dtype=torch.float64, device="cpu")).expand(len(kernel), -1)
        for count, step in zip(counts, steps, strict=True)
    ]
    for _ in range(_REFINEMENT_COUNT + 1):
        norms = torch.linalg.matrix_norm(_compute_response(kernel, axes, grids), 2)
        indices = np.unravel_index(norms.argmax(1).numpy(), [grid.shape[1] for grid in grids])
        peaks = [x[range(len(x)), index, None] for x, index in zip(grids, indices, strict=True)]
        grids = [x + step * _REFINEMENT_OFFSETS for x, step in zip(peaks, steps, strict=True)]
        steps = [step / 4 for step in steps]
    return peaks


def _delay_phases(positions: Tensor, stride: int, frequencies: Tensor) -> Tensor:
    """`[group, frequency, phase, position]`: a wave on each phase of the stride."""
    is_in_phase = positions % stride == torch.arange(stride, device="cpu")[:, None]
    return is_in_phase * torch.exp(1j * frequencies[..., None, None] * (positions // stride))


def _compute_response(kernel: Tensor, axes: list[Axis], grids: list[Tensor]) -> Tensor:
    """`[group, frequency, row, channel and phase]`, from `[group, row, channel, tap]`."""
    response = kernel.to(torch.complex128)[:, None]
    for axis, grid in zip(axes, grids, strict=True):
        positions = torch.arange(axis.taps, device="cpu") * axis.dilation
        delays = _delay_phases(positions, axis.stride, grid)
        response = response.unflatten(4, (axis.taps, -1))
        response = torch.einsum("gnoctr,gfpt->gnfocpr", response, delays)
        response = response.flatten(4, 5).flatten(1, 2)
    return response[..., 0]


def _create_wave(window_axis: WindowAxis, peak: Tensor) -> Tensor:
    """`[group, phase, pixel]`, under the sine window that loses the least at the borders."""
    axis, pixel_count = window_axis.axis, window_axis.inputs
    pixels = torch.arange(pixel_count, device="cpu")
    envelope = torch.sin(math.pi * (pixels.double() + 1) / (pixel_count + 1))
    return _delay_phases(pixels + axis.before, axis.stride, peak)[:, 0] * envelope
