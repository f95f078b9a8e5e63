"""Projections of one weight in plain PyTorch. A line is a row or column of the layer's matrix."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._backends.reference.lines import has_row_lines
from .._core.geometry import Layer
from .._core.taps import get_tap_patterns

_TOLERANCE = 1e-5
_MAX_ITERATIONS = 50


class Lines(NamedTuple):
    """Weights as `[layer, 1, line, element, 1]`, or `[layer, group, element, channel, tap]`."""

    weight: Tensor
    cap: Tensor
    """The caps have the shape `[layer, 1, 1, 1, 1]`, and at least float32's precision."""
    is_row_wise: bool
    phases: tuple[Tensor, ...] = ()
    """For columns with several taps, these are the tap indices of each line of a channel."""
    same_phase: Tensor | None = None
    """This `[tap, tap]` matrix is 1 where two taps are in the same line."""


def get_lines(layer: Layer, p: float, cap: float) -> Lines:
    """Returns a view of the weight. Any padding is treated as zeros, the cheapest mode."""
    weight, geometry = layer.weight.detach(), layer.geometry._replace(padding_mode="zeros")
    dtype = torch.promote_types(weight.dtype, torch.float32)
    caps = weight.new_full((1, 1, 1, 1, 1), cap, dtype=dtype)
    if weight.dim() == 2 and weight.stride(1) > weight.stride(0):  # Its layout is (in, out).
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
    """Sums `values` over each line, in a shape that broadcasts against them."""
    if lines.is_row_wise:
        return values.sum(3, keepdim=True)
    sums = values.sum(2, keepdim=True)
    if lines.same_phase is None:
        return sums
    return (sums.unsqueeze(-2) * lines.same_phase).sum(-1)


def get_magnitudes(lines: Lines) -> Tensor:
    return lines.weight.abs().to(lines.cap.dtype)


def soft_threshold_(weight: Tensor, threshold: Tensor) -> None:
    threshold = threshold.to(weight.dtype)
    weight.sub_(weight.clamp(-threshold, threshold))


def _start_search(lines: Lines) -> tuple[Tensor, Tensor]:
    """Returns the magnitudes, and the first threshold, for which every element is active."""
    magnitudes = get_magnitudes(lines)
    length: int | Tensor = magnitudes.shape[3 if lines.is_row_wise else 2]
    if lines.same_phase is not None:
        length = length * lines.same_phase.sum(0)
    return magnitudes, ((sum_lines(lines, magnitudes) - lines.cap) / length).clamp_(min=0)


def _advance_threshold(
    lines: Lines, magnitudes: Tensor, threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """Takes one of Michelot's iterations. Also returns each line's excess at `threshold`."""
    remainders = (magnitudes - threshold).clamp_(min=0)
    excess = (sum_lines(lines, remainders) - lines.cap).clamp_(min=0)
    return threshold + excess / sum_lines(lines, remainders.sign_()).clamp_(min=1), excess


def project_by_fixed_iterations_(lines: Lines, iterations: int) -> None:
    magnitudes, threshold = _start_search(lines)
    for _ in range(iterations - 1):
        threshold, _ = _advance_threshold(lines, magnitudes, threshold)
    soft_threshold_(lines.weight, threshold)


def _continue_search(lines: Lines, magnitudes: Tensor, threshold: Tensor) -> tuple[Tensor, Tensor]:
    threshold, excess = _advance_threshold(lines, magnitudes, threshold)
    return threshold, (excess > _TOLERANCE * lines.cap).any()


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
    """Counts the iterations that reach the nearest point, to `_TOLERANCE` of the largest weight."""
    magnitudes, threshold = _start_search(lines)
    thresholds, limit = [threshold], _TOLERANCE * magnitudes.max()
    for _ in range(_MAX_ITERATIONS):
        thresholds.append(_advance_threshold(lines, magnitudes, thresholds[-1])[0])
        if (thresholds[-1] - thresholds[-2]).max() <= limit / 10:
            break
    return 1 + sum(bool((thresholds[-1] - each).max() > limit) for each in thresholds)


def rescale_by_norm_(weight: Tensor, norm: Tensor, cap: Tensor | float) -> None:
    weight.mul_((cap / norm).clamp_(max=1).to(weight.dtype))


def rescale_(lines: Lines) -> None:
    sums = sum_lines(lines, lines.weight.abs())
    rescale_by_norm_(lines.weight, sums.amax((1, 2, 3, 4), keepdim=True), lines.cap)
