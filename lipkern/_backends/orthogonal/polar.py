"""Moves a batch of wide matrices toward orthonormal rows, by Newton-Schulz iterations.

With X Xᵀ = I + E, one iteration is X ← (I - E / 2) X. It maps each eigenvalue e of E to
-3e²/4 + e³/4, so no singular value exceeds 1 afterwards, if none exceeded 2. Further iterations
need only E, so the long side is read by two products however many there are.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_START_EIGENVALUE = 2.5
"""X is scaled so that X Xᵀ has none above it. An iteration maps 3 to zero."""


class Gram(NamedTuple):
    """X Xᵀ as `mean · I + deviation`. `mean` has the shape `[matrix, 1, 1]`."""

    mean: Tensor
    deviation: Tensor


def get_diagonals(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)


def compute_frobenius_norms(matrices: Tensor) -> Tensor:
    return torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)


def center_grams_(grams: Tensor) -> Gram:
    diagonals = get_diagonals(grams)
    diagonals.sub_(mean := diagonals.mean(1, keepdim=True))
    return Gram(mean[:, None], grams)


def estimate_norms(mean: Tensor, deviation: Tensor) -> Tensor:
    """Returns a lower bound on each X's norm, from one Rayleigh quotient of `deviation`."""
    vector = deviation[:, :1]
    for _ in range(2):
        previous = vector / compute_frobenius_norms(vector)
        vector = torch.bmm(previous, deviation)
    vector.addcmul_(previous, compute_frobenius_norms(vector))  # This cancels the lowest value.
    vector.div_(compute_frobenius_norms(vector))
    quotient = torch.bmm(torch.bmm(vector, deviation), vector.mT).nan_to_num_(0, 0, 0)
    return quotient.clamp_(min=0).add_(mean).sqrt_()


def compute_factors(gram: Gram, iteration_count: int, max_error: float = 0) -> tuple[Tensor, bool]:
    """Returns the matrices that the iterations multiply X by. It overwrites `gram`.

    A positive `max_error` waits for the device. The iterations then end once each singular value
    is within it of 1, and the second result says whether they did.
    """
    mean, error = gram
    scale = torch.maximum(mean, compute_frobenius_norms(error).add_(mean) / _MAX_START_EIGENVALUE)
    scale.clamp_(min=torch.finfo(scale.dtype).tiny)
    typical = mean / scale  # The eigenvalue that `mean` has become.
    get_diagonals(error.div_(scale)).add_((typical - 1)[:, 0])
    factor = None
    for index in range(iteration_count):
        is_last = index == iteration_count - 1 and not max_error
        if index > 0 and not is_last:
            # After an outlier has scaled the others down, this gain restores them the fastest: the
            # step then maps `typical` and 1 to the same value. It is 1 if they are equal.
            gain = 3 / (1 + typical.sqrt() + typical).clamp_(min=3 / _MAX_START_EIGENVALUE)
            get_diagonals(error.mul_(gain)).add_((gain - 1)[:, 0])
            scale, typical = scale / gain, typical * gain
        step = error * -0.5
        get_diagonals(step).add_(1)
        # A step leaves an error of 3e²/8 in a singular value, or with a quadratic term 5e³/16.
        if not (is_done := _is_below(error, math.sqrt(max_error * 2.5))):
            square = torch.bmm(error, error)
            if is_done := is_last or _is_below(square, (max_error * 2.5) ** (2 / 3)):
                step.add_(square, alpha=0.375)
            else:
                error = torch.baddbmm(square, square, error, beta=-0.75, alpha=0.25)
                typical = (3 - typical).square_().mul_(typical).div_(4)
        factor = step if factor is None else torch.bmm(step, factor)
        if is_done:
            break
    assert factor is not None
    return factor.mul_(scale.rsqrt_()), is_done


def _is_below(matrices: Tensor, limit: float) -> bool:
    return limit > 0 and compute_frobenius_norms(matrices).max().item() <= limit


def multiply_in_layout(factors: Tensor, matrices: Tensor) -> Tensor:
    """Returns `factors @ matrices` in the memory order of `matrices`."""
    if matrices.stride(2) == 1:
        return torch.bmm(factors, matrices)
    return torch.bmm(matrices.mT, factors.mT).mT
