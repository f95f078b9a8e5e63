"""Upper bounds on the ℓ2 norm of a dense layer or a convolution.

Along each axis a convolution is either an explicit matrix, or embedded in a
circular convolution, which the Fourier transform splits into one small block per frequency. The
bound is the largest singular value of any block.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import CONV_TRANSPOSE, Axis, Layer
from .lag_gram import FrequencyGrid, compute_max_squared_norms, raise_max_eigenvalue
from .rounding import LINALG_ERROR, round_up
from .weights import compute_max_abs, group_weight, scale_output_channels

# A layer may spend this many multiply-adds, about 0.2 s, on explicit matrices, which are exact.
EXPLICIT_MATRIX_BUDGET = 2**30 + 2**28
# It may spend this multiple if every axis is then explicit, so that the whole bound is exact.
_EXACT_BUDGET_FACTOR = 4
# A long axis samples this many frequencies per pixel of kernel width, which loosens it by 0.12%.
OVERSAMPLING = 32
# With fewer output channels, a block's own Gram product is as cheap as a sum over lags.
MIN_LAG_GRAM_CHANNELS = 32
# This limits the memory of one batch of blocks.
_MAX_BATCH_ENTRIES = 2**21


class _AxisBlocks(NamedTuple):
    """An axis as independent blocks, whose norm times `factor` bounds the axis's."""

    shape: tuple[int, int, int]
    """The number of blocks, and the number of rows and of columns in each."""
    coefficients: Callable[[], Tensor]
    """Returns what each tap adds to each entry, as `[block, row, column, tap]`."""
    factor: float = 1.0
    grid: FrequencyGrid | None = None
    """The blocks' frequencies, unless the axis is an explicit matrix."""


def compute_spectral_bounds(layer: Layer, channel_scales: Sequence[Tensor] = ()) -> list[float]:
    """The bound of `layer`, then its bound with the output channels scaled by each vector."""
    shape = group_weight(layer).shape[:3] + (layer.weight[0, 0].numel(),)
    axis_blocks = _decompose_axes(layer, shape) if layer.geometry.is_conv else []
    uses_lag_gram = _suits_lag_gram(layer, axis_blocks)
    # A transposed convolution's output channels are the blocks' columns, not their rows.
    if uses_lag_gram and layer.geometry.kind != CONV_TRANSPOSE:
        return _bound_lag_grams(layer.weight, channel_scales, axis_blocks)
    layers = [layer, *(scale_output_channels(layer, scales) for scales in channel_scales)]
    if uses_lag_gram:
        return [_bound_lag_grams(x.weight, [], axis_blocks)[0] for x in layers]
    return [_bound_blocks(x.weight.reshape(shape), axis_blocks) for x in layers]


def _suits_lag_gram(layer: Layer, axis_blocks: list[_AxisBlocks]) -> bool:
    """Whether there are many wide blocks, so that they share most of their Gram products."""
    if not axis_blocks or layer.geometry.groups > 1 or any(x.grid is None for x in axis_blocks):
        return False
    count, _, phase_count = (math.prod(part.shape[i] for part in axis_blocks) for i in range(3))
    outputs, inputs = layer.weight.shape[:2]
    return (
        MIN_LAG_GRAM_CHANNELS <= outputs <= inputs * phase_count
        and 1 < layer.weight[0, 0].numel() ** 2 <= 2 * count * phase_count**2
    )


def _bound_lag_grams(
    weight: Tensor, channel_scales: Sequence[Tensor], axis_blocks: list[_AxisBlocks]
) -> list[float]:
    weight_scale = compute_max_abs(weight)
    if not 0 < weight_scale < math.inf:
        return [weight_scale] * (1 + len(channel_scales))
    scales = torch.stack([weight.new_ones(len(weight)), *channel_scales]).abs()
    largest = scales.amax(1)
    grids = [part.grid for part in axis_blocks if part.grid is not None]
    normalized = (scales / largest[:, None]).nan_to_num(0)
    squares = compute_max_squared_norms(weight / weight_scale, grids, normalized)
    factor = math.prod(part.factor for part in axis_blocks)
    return [
        round_up(math.sqrt(square) * factor * weight_scale * scale)
        for square, scale in zip(squares, largest.tolist(), strict=True)
    ]


def _bound_blocks(weight: Tensor, axis_blocks: list[_AxisBlocks]) -> float:
    """`weight` is `[group, output, input, tap]`."""
    scale = compute_max_abs(weight)
    if not 0 < scale < math.inf:
        return scale
    weight, largest = weight / scale, 0.0  # This keeps squares in range.
    for blocks in _iterate_blocks(weight, axis_blocks):
        rows, columns = blocks.shape[1:]
        grams = blocks @ blocks.mH if rows <= columns else blocks.mH @ blocks
        largest = raise_max_eigenvalue(grams, largest)
    # These terms cover rounding in the Gram product and its factorisation, then in the blocks.
    bound = math.sqrt(largest * (1 + rows * columns * LINALG_ERROR))
    bound += weight.shape[3] ** 1.5 * LINALG_ERROR * torch.linalg.vector_norm(weight).item()
    return round_up(bound * math.prod(part.factor for part in axis_blocks) * scale)


def _iterate_blocks(weight: Tensor, axis_blocks: list[_AxisBlocks]) -> Iterator[Tensor]:
    """Batches of doubling size in shuffled order, so that few blocks raise the maximum."""
    if not axis_blocks:
        yield weight[..., 0]
        return
    tables = [part.coefficients() for part in axis_blocks]
    if any(table.is_complex() for table in tables):
        weight = weight.to(torch.complex128)
    counts = [len(table) for table in tables]
    order = torch.randperm(math.prod(counts), generator=torch.Generator().manual_seed(0))
    entries = math.prod(part.shape[1] * part.shape[2] for part in axis_blocks)
    limit = max(1, _MAX_BATCH_ENTRIES // (entries * max(weight[..., 0].numel(), weight.shape[3])))
    offset = 0
    while offset < len(order):
        batch = order[offset : offset + min(limit, offset + 1)]
        offset += len(batch)
        taps = weight.new_ones(len(batch), 1, 1, 1)
        for table, index in zip(tables, torch.unravel_index(batch, counts), strict=True):
            taps = torch.einsum("nabs,ncdt->nacbdst", taps, table[index].to(taps.dtype))
            taps = taps.flatten(5, 6).flatten(3, 4).flatten(1, 2)
        blocks = torch.einsum("nabt,goit->ngaobi", taps, weight)
        yield blocks.flatten(4, 5).flatten(2, 3).flatten(0, 1)


def _decompose_axes(layer: Layer, shape: Sequence[int]) -> list[_AxisBlocks]:
    """Uses explicit matrices for as many axes as the budget allows, loosest axes first."""
    groups, outputs, inputs, taps = shape

    def estimate_cost(axis_blocks: list[_AxisBlocks]) -> int:
        blocks, rows, columns = (math.prod(part.shape[i] for part in axis_blocks) for i in range(3))
        channels = groups * outputs * inputs
        gram = channels * min(rows * outputs, columns * inputs)
        # Filling in an entry is bound by memory, and takes as long as some 32 multiply-adds.
        return blocks * rows * columns * (gram + 32 * (channels + taps))

    # A transposed convolution is the adjoint of the plain one, and has the same norm.
    sizes = layer.geometry.get_sizes(layer.weight.shape)
    axes = list(zip(layer.geometry.get_axes(layer.weight.shape), *sizes, strict=True))
    axis_blocks = [_make_circulant_blocks(*axis) for axis in axes]
    inexact = [
        i for i, axis in enumerate(axes) if axis_blocks[i].factor > 1 or not _is_circulant(*axis)
    ]
    exact = [
        _make_explicit_blocks(*axes[i]) if i in inexact else x for i, x in enumerate(axis_blocks)
    ]
    is_affordable = estimate_cost(exact) <= _EXACT_BUDGET_FACTOR * EXPLICIT_MATRIX_BUDGET
    for i in sorted(inexact, key=lambda i: (-axis_blocks[i].factor, axes[i][1])):
        candidate = [*axis_blocks[:i], exact[i], *axis_blocks[i + 1 :]]
        if is_affordable or estimate_cost(candidate) <= EXPLICIT_MATRIX_BUDGET:
            axis_blocks = candidate
    # The weight is real, so negating every frequency conjugates a block, which keeps its norm.
    longest = max(range(len(axes)), key=lambda i: axis_blocks[i].shape[0])
    if axis_blocks[longest].grid is not None:
        axis_blocks[longest] = _make_circulant_blocks(*axes[longest], omits_conjugates=True)
    return axis_blocks


def _is_circulant(axis: Axis, inputs: int, outputs: int) -> bool:
    """Whether the circular convolution that embeds the axis has the same norm."""
    return axis.taps == 1 or (axis.mode == "circular" and outputs * axis.stride == inputs)


def _compute_tap_indices(axis: Axis, inputs: int, outputs: int) -> tuple[Tensor, Tensor]:
    """The 1-based pixel at each padded index (0 for zeros), and the index per output and tap."""
    pixels = torch.arange(1, inputs + 1, dtype=torch.float64).view(1, 1, -1)
    mode = "constant" if axis.mode == "zeros" else axis.mode
    padded = F.pad(pixels, (axis.before, axis.after), mode).view(-1).long()
    indices = torch.arange(outputs)[:, None] * axis.stride + torch.arange(axis.taps) * axis.dilation
    return padded, indices


def count_coinciding_taps(layer: Layer) -> int:
    """The largest number of one output's taps that read the same pixel, through the padding."""
    geometry, shape, count = layer.geometry, layer.weight.shape, 1
    for axis in zip(geometry.get_axes(shape), *geometry.get_sizes(shape), strict=True):
        padded, indices = _compute_tap_indices(*axis)
        pixels = padded[indices]
        count *= int((pixels == pixels.mode(1, keepdim=True).values).sum(1).max())
    return count


def _make_explicit_blocks(axis: Axis, inputs: int, outputs: int) -> _AxisBlocks:
    def coefficients() -> Tensor:
        padded, indices = _compute_tap_indices(axis, inputs, outputs)
        return (padded[indices][None, :, None] == torch.arange(1, inputs + 1)[:, None]).double()

    return _AxisBlocks((1, outputs, inputs), coefficients)


def _make_circulant_blocks(
    axis: Axis, inputs: int, outputs: int, omits_conjugates: bool = False
) -> _AxisBlocks:
    padded, indices = _compute_tap_indices(axis, inputs, outputs)
    active_taps = (padded[indices] > 0).any(0).nonzero().view(-1).tolist()
    if not active_taps:  # The stride skips every input pixel.
        return _AxisBlocks((1, 1, 1), lambda: torch.zeros(1, 1, 1, axis.taps, dtype=torch.float64))
    periodic = axis.mode == "circular" and inputs % axis.stride == 0
    before, repeats = axis.before, 1
    if periodic:
        repeats = -(-outputs * axis.stride // inputs)
    elif axis.mode != "zeros":  # The padding, which repeats pixels, is a separate map.
        inputs, before = len(padded), 0
        repeats = int(padded[indices.unique()].bincount().max())

    # With a stride, each phase of the input is a channel of its own, which a tap shifts.
    tap_offsets = {tap: divmod(tap * axis.dilation - before, axis.stride) for tap in active_taps}
    first = {phase: shift for shift, phase in reversed(tap_offsets.values())}
    lags = {tap: shift - first[phase] for tap, (shift, phase) in tap_offsets.items()}
    step = math.gcd(*lags.values()) or 1
    degree = max(lags.values()) // step

    length = -(-inputs // axis.stride)
    if periodic:
        count, frequency_offset = length // math.gcd(length, step), 0
    else:
        # The period is long enough that out-of-range taps read zeros. The extension is
        # antiperiodic, which keeps 0 and π, where kernels tend to peak, off the grid.
        shifts = [shift for shift, _ in tap_offsets.values()]
        length = max(length - min(0, *shifts), outputs + max(0, *shifts))
        count, frequency_offset = 2 * -(-length // (2 * step)), 1
    factor = math.sqrt(repeats)
    if count > OVERSAMPLING * degree:  # A factor bounds the peak between fewer samples.
        count, frequency_offset = max(1, OVERSAMPLING * degree), 0
        factor /= math.cos(math.pi * degree / (2 * count))

    taps = {tap: (phase, lags[tap] // step) for tap, (_, phase) in tap_offsets.items()}
    block_count = count // 2 + 1 - frequency_offset if omits_conjugates else count
    grid = FrequencyGrid(2 * torch.arange(block_count) + frequency_offset, count, taps)

    def coefficients() -> Tensor:
        table = torch.zeros(block_count, 1, len(first), axis.taps, dtype=torch.complex128)
        columns = {phase: column for column, phase in enumerate(first)}
        for tap, (phase, lag) in taps.items():
            table[:, 0, columns[phase], tap] = torch.exp(1j * grid.compute_angles(lag))
        return table if count > 1 else table.real

    return _AxisBlocks((count, 1, len(first)), coefficients, factor, grid)
