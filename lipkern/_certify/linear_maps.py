"""Norms of a linear map that is given as a function, from float64 tensors of one shape."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .rounding import round_up

type TensorFunction = Callable[[Tensor], Tensor]

# Each step tightens the ℓ2 bound of a map without negative entries, and any count is sound.
_SCHUR_STEPS = 8
# This many steps come within 0.2% of a large convolution's norm, and converge on most small ones.
_LANCZOS_STEPS = 40


def compute_vjp(apply: TensorFunction, x: Tensor) -> tuple[Tensor, TensorFunction]:
    """`apply(x)`, and the transpose of its Jacobian there."""
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        y = apply(x)
    if not y.requires_grad:
        return y, lambda _: torch.zeros_like(x)
    return y.detach(), lambda u: torch.autograd.grad(
        y, x, u, retain_graph=True, materialize_grads=True
    )[0]


def compute_row_or_column_sums(apply: TensorFunction, shape: Sequence[int], p: float) -> Tensor:
    """The sums of the matrix's columns for p = 1, and of its rows for p = ∞."""
    rows, adjoint = compute_vjp(apply, torch.ones(shape, dtype=torch.float64))
    return adjoint(torch.ones_like(rows)) if p == 1 else rows


def compute_nonnegative_bound(apply: TensorFunction, shape: Sequence[int], p: float) -> float:
    """Bounds a map whose entries all have one sign: exactly in ℓ1 and ℓ∞, by Schur's test in ℓ2."""
    if p != 2:
        return round_up(compute_row_or_column_sums(apply, shape, p).abs().max().item())
    v, best = torch.ones(shape, dtype=torch.float64), math.inf
    for _ in range(_SCHUR_STEPS):
        y, adjoint = compute_vjp(apply, v)
        w = adjoint(y)
        ratio = (w / v).max().item()
        previous, best = best, min(best, ratio)
        if not 0 < best < 0.9999 * previous:
            break
        v = (w / ratio).clamp_min(1e-30)
    return round_up(math.sqrt(best))


def estimate_top_singular_vector(
    apply: TensorFunction, shape: Sequence[int], target: float = math.inf
) -> Tensor:
    """Runs Lanczos iteration on AᵀA, in float32. It stops early at a singular value of `target`."""
    size = math.prod(shape)
    steps = min(size, _LANCZOS_STEPS)
    basis = torch.empty(steps, size, dtype=torch.float32)
    projected = torch.zeros(steps, steps, dtype=torch.float64)
    w = torch.randn(size, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
    for k in range(steps):
        basis[k] = w / w.norm()
        y, adjoint = compute_vjp(apply, basis[k].view(shape))
        w, active_basis = adjoint(y).reshape(-1), basis[: k + 1]
        projected[k, : k + 1] = coefficients = active_basis @ w
        w = w - coefficients @ active_basis
        w -= (active_basis @ w) @ active_basis
        if w.norm() <= 1e-5 * coefficients.norm():
            break
        if target < math.inf and torch.linalg.eigvalsh(projected)[-1] >= target**2:
            break
    ritz = torch.linalg.eigh(projected[: k + 1, : k + 1]).eigenvectors[:, -1]
    return (ritz.float() @ active_basis).view(shape)
