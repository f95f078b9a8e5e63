"""What an optimiser's step does to kernels that are nearly orthogonal, in torch's operations.

It is the specification of csrc/cpu/orthogonal.cpp. All functions take the tensors of
`read_kernels`, and a number for each group has the shape `[group, 1, 1]`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .form import KernelForm
from .overlaps import Correlator
from .polar import (
    center_grams_,
    compute_factors,
    compute_frobenius_norms,
    estimate_norms,
    get_diagonals,
)


class StepLimits(NamedTuple):
    max_matrix_error: float = 1e-3
    """On a CPU, the fraction by which a matrix's singular values may differ from the cap."""
    max_iterations: int = 8
    """Of a matrix on a CPU. They suffice after a change whose norm is 16 times the cap."""
    fixed_iterations: int = 4
    """Of a matrix on an accelerator. They suffice after a change whose norm is the cap."""
    max_rates: tuple[float, ...] = (1.0, 3.0)
    """For each iteration of a convolution, the largest multiple of Newton-Schulz's change."""
    max_variation: float = 0.5
    """A random square kernel has 1, and from there the iterations end in a local minimum."""
    squarings: int = 3
    """They bound the norm of an m × m matrix to a factor of m^(1/16)."""


LIMITS = StepLimits()


class Iteration(NamedTuple):
    kernels: Tensor
    """Their squared singular values have a mean of about 1."""
    variations: Tensor
    """The standard deviation of the squared singular values from before, divided by their mean."""
    mean: Tensor
    deviations: Tensor
    """The overlaps from before, less `mean` · I at lag 0."""


def normalize_kernels(kernels: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each group by its largest absolute element, which is the second result."""
    scales = kernels.abs().amax((1, 2), keepdim=True)
    return kernels.div(scales).nan_to_num_(0, 0, 0), scales


def iterate_convolutions(form: KernelForm, kernels: Tensor, max_rate: float) -> Iteration:
    """Takes a step of Newton-Schulz, cropped to the kernel, which is a gradient step on ‖E‖².

    Its length is Polyak's, which would remove E if that were linear in the kernel. That is longer
    where cropping weakens the step, and shorter where a large singular value would overshoot.
    """
    correlator = Correlator(form, kernels)
    deviations = correlator.compute_overlaps()
    mean = center_grams_(deviations[:, deviations.shape[1] // 2]).mean
    change = correlator.multiply(deviations)
    spread = torch.linalg.vector_norm(deviations, dim=(1, 2, 3)).view_as(mean)
    rate = torch.fmin((spread / compute_frobenius_norms(change)).square_(), max_rate / mean)
    result = torch.addcmul(kernels, change, rate, value=-0.5).mul_(mean.rsqrt())
    return Iteration(
        result.nan_to_num_(0, 0, 0), spread / mean / form.short_side**0.5, mean, deviations
    )


def restore_kernels(form: KernelForm, kernels: Tensor, caps: Tensor) -> tuple[Tensor, Tensor]:
    """Takes a fixed number of iterations. Also returns a lower bound on each norm from before."""
    normalized, scales = normalize_kernels(kernels)
    if form.has_overlaps:
        result, norms, _ = _restore_convolutions(form, normalized)
        return result.mul_(caps), norms * scales
    correlator = Correlator(form, normalized)
    gram = center_grams_(correlator.compute_overlaps()[:, 0])
    norms = estimate_norms(*gram) * scales
    factors, _ = compute_factors(gram, LIMITS.fixed_iterations)
    return correlator.multiply(factors[:, None]).mul_(caps), norms


def try_restoring_kernels(
    form: KernelForm, kernels: Tensor, caps: Tensor
) -> tuple[Tensor, Tensor] | None:
    """As `restore_kernels`, but it waits for the device, and iterates a matrix only as needed.

    It returns None if a group is too far from orthogonal, or is zero or not finite.
    """
    if not _has_moderate_size(kernels):
        kernels = kernels / caps
        restored = _has_moderate_size(kernels) and try_restoring_kernels(form, kernels, caps)
        return (restored[0], restored[1] * caps) if restored else None
    if form.has_overlaps:
        result, norms, variations = _restore_convolutions(form, kernels)
        return (result.mul_(caps), norms) if variations.max() < LIMITS.max_variation else None
    correlator = Correlator(form, kernels)
    gram = center_grams_(correlator.compute_overlaps()[:, 0])
    norms = estimate_norms(*gram)
    factors, has_converged = compute_factors(gram, LIMITS.max_iterations, LIMITS.max_matrix_error)
    return (correlator.multiply(factors.mul_(caps)[:, None]), norms) if has_converged else None


def _has_moderate_size(kernels: Tensor) -> bool:
    """Whether the squares of a change, which is cubic in the kernel, are normal float32 numbers."""
    low, high = map(float, compute_frobenius_norms(kernels).aminmax())
    return 1e-3 < low <= high < 1e5


def _restore_convolutions(form: KernelForm, kernels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The norms are estimated on a constant input, whose Gram matrix is the overlaps' sum."""
    kernels, variations, mean, deviations = iterate_convolutions(form, kernels, LIMITS.max_rates[0])
    norms = estimate_norms(mean, deviations.sum(1))
    for max_rate in LIMITS.max_rates[1:]:
        kernels = iterate_convolutions(form, kernels, max_rate).kernels
    return kernels, norms, variations


def compute_normal_component(form: KernelForm, kernels: Tensor, gradients: Tensor) -> Tensor:
    """Returns the part of `gradients` that changes the overlaps, or 0 where it is not finite."""
    correlator = Correlator(form, kernels)
    # The kernel's own scale replaces the cap, which may have changed since the last projection.
    divisors = compute_frobenius_norms(kernels).square_().mul_(2 / form.short_side)
    overlaps = correlator.compute_overlaps(gradients).div_(divisors[:, None])
    return correlator.multiply(overlaps).nan_to_num_(0, 0, 0)


def bound_deviations(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns, for each group, a bound on the distance of every squared singular value from 1.

    With E for the overlaps less I, that distance is at most ‖Σ E[l] zˡ‖ for some |z| = 1. By Cauchy
    and Schwarz, its square is at most (Σ c[l]) · ‖Σ E[l]ᵀ E[l] / c[l]‖ for any positive c. With the
    Frobenius norms as c, this is about half of Σ ‖E[l]‖ for unrelated lags.
    """
    overlaps = Correlator(form, kernels).compute_overlaps()
    get_diagonals(overlaps[:, overlaps.shape[1] // 2]).sub_(1)
    sizes = compute_frobenius_norms(overlaps).clamp_(min=1e-12)
    stacked = (overlaps * sizes.rsqrt()).flatten(1, 2)
    power, square = torch.bmm(stacked.mT, stacked), sizes.sum(1)
    for index in range(LIMITS.squarings + 1):
        size = compute_frobenius_norms(power).clamp_(min=1e-12)
        square *= size ** (0.5**index)
        if index < LIMITS.squarings:
            power = torch.bmm(power.div_(size), power)
    return square.sqrt_()
