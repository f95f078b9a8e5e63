"""Searches for the pair of inputs with the largest difference quotient.

Gradients only choose the search direction. The result is a difference quotient, since a gradient
at a non-differentiable point, or from a custom backward, need not be a slope of the function.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .linear_maps import TensorFunction, compute_vjp
from .norm_pair import NormPair
from .rounding import get_dual_order, round_down

# This trades the number of starting points against convergence from each.
_STEPS_PER_RESTART = 24
# The perturbation's radius decays between these fractions of the input's scale.
_INITIAL_RADIUS, _FINAL_RADIUS = 0.3, 0.003
# A search of at most this many steps omits evaluations that would add half to its cost.
SHORT_SEARCH_STEPS = 3
# The assumed rounding error of an output, in units in the last place.
_OUTPUT_ERROR_ULPS = 32


def search_max_slope(
    make_function: Callable[[torch.dtype], TensorFunction],
    example: Tensor,
    norms: NormPair,
    steps: int,
    precision: torch.dtype = torch.float64,
    on_step: Callable[[], object] = lambda: None,
) -> float:
    """`make_function(dtype)` maps vectors to vectors; in float64 it is accurate to `precision`."""
    if steps == 0:
        return 0.0
    f64, eps = make_function(torch.float64), torch.finfo(precision).eps
    scale = _compute_norm(example, 2) / math.sqrt(len(example)) or 1.0
    generator = torch.Generator().manual_seed(0)
    f32, best = make_function(torch.float32), 0.0
    for first_step in range(0, steps, _STEPS_PER_RESTART):
        noise, gradient = torch.randn(2, len(example), dtype=torch.float64, generator=generator)
        # Start at the example, then at large and small scales: most slopes peak near zero.
        start = (
            noise * scale * (3, 0.01, 1, 0.1)[first_step // _STEPS_PER_RESTART % 4]
            if first_step
            else example
        )
        step_count = min(_STEPS_PER_RESTART, steps - first_step)
        pair = _maximize_slope(
            f32, start.float(), gradient.float(), scale, norms, step_count, on_step
        )
        if pair is None:  # The difference overflowed or vanished in float32.
            pair = _maximize_slope(f64, start, gradient, scale, norms, step_count, lambda: None)
        if pair is not None:
            x, h = (vector.double() for vector in pair)
            for size in (1,) if steps <= SHORT_SEARCH_STEPS else (1, 1e-3):
                a, b = x + size * h, x - size * h
                best = max(best, compute_slope(a, b, f64(a), f64(b), norms, eps))
    return round_down(best)


def _maximize_slope(
    f: TensorFunction,
    x: Tensor,
    gradient: Tensor,
    scale: float,
    norms: NormPair,
    steps: int,
    on_step: Callable[[], object],
) -> tuple[Tensor, Tensor] | None:
    """Maximises ‖f(x + h) - f(x - h)‖ / ‖2h‖ by power iteration in h and gradient ascent in x."""
    p, q = norms
    best, pair = 0.0, None
    for step in range(steps):
        decay = (_FINAL_RADIUS / _INITIAL_RADIUS) ** (step / max(1, steps - 1))
        radius = scale * _INITIAL_RADIUS * decay
        direction = _compute_ascent_direction(gradient, p) if step else gradient
        h = direction * (radius / _compute_norm(direction, math.inf))
        on_step()
        if pair is not None and step == steps - 1 and steps <= SHORT_SEARCH_STEPS:
            return x, h  # The search is far from convergence, so the last pair is the best.
        (y_plus, vjp_plus), (y_minus, vjp_minus) = compute_vjp(f, x + h), compute_vjp(f, x - h)
        distance = _compute_output_distance(y_plus, y_minus, q, torch.finfo(x.dtype).eps)
        slope = distance / _compute_norm(2 * h, p)
        if best < slope < math.inf:
            best, pair = slope, (x, h)
        if step == steps - 1:
            break
        u = _compute_ascent_direction(y_plus - y_minus, get_dual_order(q))
        grad_plus, grad_minus = vjp_plus(u), vjp_minus(u)
        if 0 < _compute_norm(grad_plus + grad_minus, math.inf) < math.inf:
            gradient = grad_plus + grad_minus
        if 0 < (size := _compute_norm(grad_plus - grad_minus, math.inf)) < math.inf:
            x = x + (grad_plus - grad_minus) / size * (2 * radius)
    return pair


def compute_slope(
    a: Tensor, b: Tensor, f_a: Tensor, f_b: Tensor, norms: NormPair, eps: float
) -> float:
    """The difference quotient minus an allowance for rounding at `eps`, or 0 if not finite."""
    p, q = norms
    input_distance = _compute_norm(a - b, p) + eps * (_compute_norm(a, p) + _compute_norm(b, p))
    slope = _compute_output_distance(f_a, f_b, q, _OUTPUT_ERROR_ULPS * eps) / input_distance
    return slope if math.isfinite(slope) else 0.0


def _compute_output_distance(a: Tensor, b: Tensor, p: float, noise: float) -> float:
    changed = a != b  # This also excludes outputs that a mask sets to infinity.
    return _compute_norm(
        ((a - b).abs() - noise * torch.maximum(a.abs(), b.abs())).relu()[changed], p
    )


def _compute_ascent_direction(gradient: Tensor, p: float) -> Tensor:
    """The ℓp steepest-ascent direction for `gradient`, scaled to an ℓ∞ norm of 1."""
    gradient = gradient.nan_to_num(0)
    if p == 2:
        return gradient / (_compute_norm(gradient, math.inf) or 1)
    signs = torch.ones_like(gradient).copysign(gradient)
    if p == math.inf:
        return signs
    return signs * (torch.arange(len(gradient)) == gradient.abs().argmax())


def _compute_norm(x: Tensor, p: float) -> float:
    largest = x.abs().max().item() if len(x) else 0.0
    if p == math.inf or not 0 < largest < math.inf:
        return largest
    return largest * torch.linalg.vector_norm(x.double() / largest, p).item()
