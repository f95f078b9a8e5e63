"""A sampler's reflection at its caps. csrc/common/reflection.h explains it and its constants."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.geometry import DIAGONAL, FROBENIUS, Layer, Norm, has_squares
from ..._core.layout import get_widest_dtype
from .lines import has_row_lines, sum_lines

_MAX_REFLECTIONS, _MAX_BOUNDARY_PASSES = 256, 64


def _index_lines(layer: Layer, p: Norm, patterns: Tensor | None) -> Tensor:
    """Returns `[line, element]` indices of the flattened weight. Its size pads a short line."""
    weight, geometry, _ = layer
    indices = torch.arange(weight.numel(), device=weight.device)
    if geometry.kind == DIAGONAL or has_row_lines(geometry, p):
        return indices.view(1 if p == FROBENIUS else len(weight), -1)
    indices = indices.view(geometry.groups, len(weight) // geometry.groups, weight.shape[1], -1)
    if patterns is None:
        return indices.transpose(1, 2).flatten(2).flatten(0, 1)
    indices = indices[..., patterns[..., 0]].where(patterns[..., 1] > 0, weight.numel())
    return indices.movedim(1, 3).flatten(3).flatten(0, 2)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1, keepdim=True)


def reflect_(
    layer: Layer,
    p: Norm,
    patterns: Tensor | None,
    cap: float,
    start: Tensor,
    momentum: Tensor | None,
    preconditioner: Tensor | None,
    noise_variance: float | Tensor,
) -> None:
    if not (weight := layer.weight).numel():
        return
    indices, dtype = _index_lines(layer, p, patterns), get_widest_dtype(weight.device)

    def gather_lines(tensor: Tensor) -> Tensor:
        return F.pad(tensor.flatten().to(dtype), (0, 1))[indices]

    squares = has_squares(layer.geometry, p)
    get_normal, power = (torch.clone, 2) if squares else (torch.sign, 1)
    tolerance = 2.0**-44 if weight.itemsize == 8 else 2.0**-19
    limit: Tensor | float = cap**power
    if layer.variance is not None:
        limit = cap / sum_lines(layer._replace(weight=torch.ones_like(weight)), p, None)[:, None]
    point, end = gather_lines(start), gather_lines(weight)
    step = end - point
    velocity = torch.zeros_like(step) if momentum is None else gather_lines(momentum)
    metric = 1 if preconditioner is None else gather_lines(preconditioner)
    sums = _dot(get_normal(end), end)
    is_outside = (sums > limit) & sums.isfinite()
    squared_steps = (step**2 / metric).where(step != 0, 0).sum(1, keepdim=True)
    is_projected = is_outside & (squared_steps > float(noise_variance) * (2 * step.shape[1] + 40))
    is_outside, velocity = is_outside & ~is_projected, velocity.where(~is_projected, 0)
    is_on_edge = is_outside & (_dot(point == 0, step != 0) > 1) & (not squares)
    is_active = is_outside & ~is_on_edge
    for _ in range(_MAX_REFLECTIONS):
        time = torch.ones_like(sums)
        for _ in range(_MAX_BOUNDARY_PASSES):
            normal = get_normal(hit := point + time * step)
            excess, slope = _dot(normal, hit) - limit, _dot(normal, step)
            is_beyond = is_active & (excess > tolerance * limit) & (slope > 0) & (time > 0)
            if not is_beyond.any():
                break
            root = (slope**2 - _dot(step, step) * excess).clamp(min=0).sqrt() if squares else 0
            time = (time - excess / (slope + root)).clamp(min=0).where(is_beyond, time)
        is_active = is_active & (time < 1) & (excess < 8 * tolerance * limit)
        if not is_active.any():
            break
        direction = 2 * normal * metric / _dot(normal, normal * metric)
        point = hit.where(is_active, point)
        step = ((step - direction * slope) * (1 - time)).where(is_active, step)
        velocity = (velocity - direction * _dot(normal, velocity)).where(is_active, velocity)
    end = (point + step).where(is_outside, end)
    factors = (limit / _dot(get_normal(end), end)).clamp(max=1) ** (1 / power) * (1 - tolerance)
    end = (end * factors).where(is_on_edge | is_active, end)
    for tensor, lines in ((weight, end), (momentum, velocity)):
        if tensor is not None:
            flat = lines.new_zeros(weight.numel() + 1).index_put_((indices,), lines)
            tensor.copy_(flat[:-1].view(weight.shape))
