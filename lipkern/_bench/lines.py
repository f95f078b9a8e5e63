"""Projections of one weight in plain PyTorch. A line is a row or column of the layer's matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.reference.lines import has_row_lines
from .._core.geometry import Layer
from .._core.taps import get_tap_patterns

TOLERANCE = 1e-5
_MAX_ITERATIONS = 50


class Lines(NamedTuple):
    """Weights as `[layer, 1, line, element, 1]`, or `[layer, group, element, channel, tap]`."""

    weight: Tensor
    cap: Tensor
    """`[layer, 1, 1, 1, 1]`, in at least float32."""
    is_row_wise: bool
    phases: tuple[Tensor, ...] = ()
    """For columns with several taps, the tap indices of each line of a channel."""
    same_phase: Tensor | None = None
    """`[tap, tap]`: 1 where two taps are in the same line."""


def get_lines(layer: Layer, p: float, cap: float) -> Lines:
    """Any padding is treated as zeros, which is the cheapest mode."""
    weight, geometry = layer.weight.detach(), layer.geometry._replace(padding_mode="zeros")
    dtype = torch.promote_types(weight.dtype, torch.float32)
    caps = weight.new_full((1, 1, 1, 1, 1), cap, dtype=dtype)
    if weight.dim() == 2 and weight.stride(1) > weight.stride(0):  # Stored as (in, out).
        weight, p = weight.T, math.inf if p == 1 else 1
    if has_row_lines(geometry, p):
        rows = weight if weight.is_contiguous() else weight.movedim(1, -1)
        return Lines(rows.view(1, 1, len(weight), -1, 1), caps, True)
    tap_count = math.prod(weight.shape[2:])
    columns = weight.view(1, geometry.groups, -1, weight.shape[1], tap_count)
    if tap_count == 1:
        return Lines(columns, caps, False)
    patterns = get_tap_patterns(geometry, weight.shape)
    indices = [range(tap_count)] if patterns is None else [x[x[:, 1] > 0, 0] for x in patterns]
    phases = tuple(torch.tensor(taps, device=weight.device) for taps in indices)
    same_phase = caps.new_zeros(tap_count, tap_count)
    for taps in phases:
        same_phase[taps[:, None], taps] = 1
    return Lines(columns, caps, False, phases, same_phase)


def sum_lines(lines: Lines, values: Tensor) -> Tensor:
    """The sum of `values` over each line, in a shape that broadcasts against them."""
    if lines.is_row_wise:
        return values.sum(3, keepdim=True)
    sums = values.sum(2, keepdim=True)
    if lines.same_phase is None:
        return sums
    return (sums.unsqueeze(-2) * lines.same_phase).sum(-1)


def _get_magnitudes(lines: Lines) -> Tensor:
    return lines.weight.abs().to(lines.cap.dtype)


def soft_threshold_(weight: Tensor, threshold: Tensor) -> None:
    threshold = threshold.to(weight.dtype)
    weight.sub_(weight.clamp(-threshold, threshold))


def _sort_threshold(rows: Tensor, cap: Tensor) -> Tensor:
    """Along the last dimension. The threshold is the largest of the candidates."""
    sums = rows.sort(descending=True).values.cumsum(-1)
    counts = torch.arange(1, rows.shape[-1] + 1, device=rows.device)
    return sums.sub_(cap).div_(counts).amax(-1, keepdim=True).clamp_(min=0)


def project_by_sorting_(lines: Lines) -> None:
    magnitudes, cap = _get_magnitudes(lines), lines.cap[..., 0]
    if lines.is_row_wise:
        threshold = _sort_threshold(magnitudes[..., 0], cap)[..., None]
    elif not lines.phases:
        threshold = _sort_threshold(magnitudes[..., 0].mT.contiguous(), cap)[:, :, None]
    else:
        threshold = torch.zeros_like(magnitudes[:, :, :1])
        for taps in lines.phases:
            rows = magnitudes.transpose(2, 3).index_select(4, taps).flatten(3)
            threshold[..., taps] = _sort_threshold(rows, cap)[:, :, None]
    soft_threshold_(lines.weight, threshold)


def start_threshold(lines: Lines, magnitudes: Tensor) -> Tensor:
    """The first iteration, in which every element is active."""
    length: int | Tensor = magnitudes.shape[3 if lines.is_row_wise else 2]
    if lines.same_phase is not None:
        length = length * lines.same_phase.sum(0)
    return ((sum_lines(lines, magnitudes) - lines.cap) / length).clamp_(min=0)


def advance_threshold(lines: Lines, magnitudes: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    """Michelot's iteration. Also returns each line's excess over its cap at `threshold`."""
    remainders = (magnitudes - threshold).clamp_(min=0)
    excess = (sum_lines(lines, remainders) - lines.cap).clamp_(min=0)
    return threshold + excess / sum_lines(lines, remainders.sign_()).clamp_(min=1), excess


def project_by_fixed_iterations_(lines: Lines, iterations: int) -> None:
    magnitudes = _get_magnitudes(lines)
    threshold = start_threshold(lines, magnitudes)
    for _ in range(iterations - 1):
        threshold, _ = advance_threshold(lines, magnitudes, threshold)
    soft_threshold_(lines.weight, threshold)


def _start_search(lines: Lines) -> tuple[Tensor, Tensor]:
    magnitudes = _get_magnitudes(lines)
    return magnitudes, start_threshold(lines, magnitudes)


def _continue_search(lines: Lines, magnitudes: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    threshold, excess = advance_threshold(lines, magnitudes, threshold)
    return threshold, (excess > TOLERANCE * lines.cap).any()


def make_converging_projection(wrap: Callable = lambda f: f) -> Callable[[Lines], None]:
    """Iterates until every line is within its cap. `wrap` compiles the parts between the checks."""
    start, advance, finish = map(wrap, (_start_search, _continue_search, soft_threshold_))

    def project_(lines: Lines) -> None:
        magnitudes, threshold = start(lines)
        for _ in range(_MAX_ITERATIONS):
            threshold, has_excess = advance(lines, magnitudes, threshold)
            if not has_excess:
                break
        finish(lines.weight, threshold)

    return project_


def count_iterations(lines: Lines) -> int:
    """The fewest iterations that give the nearest point, to `TOLERANCE` of the largest element."""
    magnitudes, threshold = _start_search(lines)
    thresholds, limit = [threshold], TOLERANCE * magnitudes.max()
    for _ in range(_MAX_ITERATIONS):
        thresholds.append(advance_threshold(lines, magnitudes, thresholds[-1])[0])
        if (thresholds[-1] - thresholds[-2]).max() <= limit / 10:
            break
    return 1 + sum(bool((thresholds[-1] - each).max() > limit) for each in thresholds)


def rescale_by_norm_(weight: Tensor, norm: Tensor, cap: Tensor | float) -> None:
    weight.mul_((cap / norm).clamp_(max=1).to(weight.dtype))


def rescale_(lines: Lines) -> None:
    sums = sum_lines(lines, lines.weight.abs())
    rescale_by_norm_(lines.weight, sums.amax((1, 2, 3, 4), keepdim=True), lines.cap)


def rescale_units_(lines: Lines) -> None:
    """Rescaling in the (2, inf) norm."""
    norms = torch.linalg.vector_norm(lines.weight, dim=3, keepdim=True)
    rescale_by_norm_(lines.weight, norms.amax(2, keepdim=True), lines.cap)


def project_units_(lines: Lines) -> None:
    """The nearest point in the (2, inf) norm."""
    norms = torch.linalg.vector_norm(lines.weight, dim=3, keepdim=True)
    rescale_by_norm_(lines.weight, norms, lines.cap)
