"""Moves a batch of wide matrices toward orthonormal rows, by Newton-Schulz iterations.

With X Xᴴ = I + E, one iteration is X ← (I - E / 2) X. It maps each eigenvalue e of E to
-3e²/4 + e³/4, so no singular value exceeds 1 afterwards, if none exceeded 2. Further iterations
need only E, so the long side is read by two products however many there are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_START_EIGENVALUE = 2.5
"""X is scaled so that X Xᴴ has none above it. An iteration maps 3 to zero."""


class Gram(NamedTuple):
    """X Xᴴ as `mean · I + deviation`, with one number for each matrix in `mean` and `spread`."""

    mean: Tensor
    deviation: Tensor
    spread: Tensor
    """The Frobenius norm of `deviation`."""


def get_diagonals(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def compute_frobenius_norms(matrices: Tensor) -> Tensor:
    """The result keeps the two axes. torch's norm of complex numbers is many times as slow."""
    if matrices.is_complex():
        matrices = torch.view_as_real(matrices).flatten(-2)
    return torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)


def compute_gram(matrices: Tensor) -> Gram:
    gram = torch.bmm(matrices, matrices.mH)
    diagonals = get_diagonals(gram)
    mean = diagonals.real.mean(1, keepdim=True)
    diagonals.sub_(mean)
    return Gram(mean[:, None], gram, compute_frobenius_norms(gram))


def estimate_norms(gram: Gram) -> Tensor:
    """Returns a lower bound on each X's norm, from one Rayleigh quotient of `deviation`."""
    deviation = gram.deviation / gram.spread
    first = torch.bmm(deviation, deviation.sum(2, keepdim=True).add_(deviation[:, :, :1]))
    second = torch.bmm(deviation, first)
    # The sum of these unit vectors cancels the most negative eigenvalue.
    vector = first / compute_frobenius_norms(first) + second / compute_frobenius_norms(second)
    quotient = torch.bmm(vector.mH, torch.bmm(gram.deviation, vector)).real
    quotient = quotient.div_(compute_frobenius_norms(vector).square_()).nan_to_num_(0, 0, 0)
    return quotient.clamp_(min=0).add_(gram.mean).sqrt_()


def orthogonalize(matrices: Tensor, gram: Gram, iteration_count: int) -> Tensor:
    """Returns matrices whose singular values are nearer to 1, and at most 1. It alters `gram`."""
    return multiply_in_layout(compute_factors(gram, iteration_count)[0], matrices)


def compute_factors(gram: Gram, iteration_count: int, max_error: float = 0) -> tuple[Tensor, bool]:
    """Returns the matrices that the iterations multiply X by. It consumes `gram`.

    A positive `max_error` waits for the device. The iterations then end once each singular value
    is within it of 1, and the second result says whether they did.
    """
    mean, error, spread = gram
    scale = torch.maximum(mean, (mean + spread).div_(_MAX_START_EIGENVALUE))
    scale.clamp_(min=torch.finfo(scale.dtype).tiny)
    get_diagonals(error.div_(scale)).add_((mean / scale).sub_(1)[:, 0])
    factor = None
    for index in range(iteration_count):
        is_last = index == iteration_count - 1 and not max_error
        step = error * -0.5
        get_diagonals(step).add_(1)
        # A step leaves 3e²/8 of a singular value, and with a quadratic term at most e³/3.
        is_done = _is_below(error, math.sqrt(max_error * 2.5)) or (is_last and index == 0)
        if not is_done:
            square = torch.bmm(error, error)
            if is_done := is_last or _is_below(square, (max_error * 2.5) ** (2 / 3)):
                step.add_(square, alpha=0.375)
            else:
                error = torch.baddbmm(square, square, error, beta=-0.75, alpha=0.25)
        factor = step if factor is None else torch.bmm(step, factor)
        if is_done:
            break
    assert factor is not None
    return factor.mul_(scale.rsqrt_()), is_done


def _is_below(matrices: Tensor, limit: float) -> bool:
    return limit > 0 and compute_frobenius_norms(matrices).max().item() <= limit


def multiply_in_layout(factors: Tensor, matrices: Tensor) -> Tensor:
    """Returns `factors @ matrices` in the memory order of `matrices`."""
    if matrices.is_contiguous():
        return torch.bmm(factors, matrices)
    return torch.bmm(matrices.mT, factors.mT).mT
