"""What an optimiser's step does to kernels that are nearly orthogonal.

All functions take the `[group, row, channel and tap]` tensors of `read_kernels`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .polar import (
    Gram,
    compute_factors,
    compute_frobenius_norms,
    compute_gram,
    estimate_norms,
    get_diagonals,
    multiply_in_layout,
    orthogonalize,
)
from .response import KernelForm, compute_overlaps, compute_response, crop_response

_MAX_MATRIX_ERROR = 1e-3
"""On a CPU, the fraction by which a matrix's singular values may differ from the cap."""

_MAX_ITERATION_COUNT = 8
"""They restore a singular value of a tenth of the cap. More would amplify the Gram's rounding."""

_FIXED_ITERATION_COUNT = 4
"""Of a matrix on an accelerator. They bring a singular value of 0.4 times the cap within 0.4%."""

_CROP_COUNT = 2
"""Of a convolution. Each iteration widens the kernel, so cropping it undoes a part."""

_MAX_VARIATION = 0.5
"""Of a convolution's squared singular values: their standard deviation divided by their mean.

A random square kernel has 1, and from there the iterations end in a local minimum.
"""

_SQUARING_COUNT = 2
"""Of the overlaps. The bound on the norm of an m × m one is then at most m^(1/8) too high."""


class StepResult(NamedTuple):
    kernels: Tensor
    norms: Tensor
    """A lower bound on each group's norm from before, on an infinite input."""
    variations: Tensor


def normalize_kernels(kernels: Tensor) -> tuple[Tensor, Tensor]:
    """Divides each group by its largest absolute element, which is the second result."""
    scales = kernels.abs().amax((1, 2), keepdim=True)
    return kernels.div(scales).nan_to_num_(0, 0, 0), scales


def restore_kernels(form: KernelForm, kernels: Tensor, caps: Tensor) -> StepResult:
    """Takes a fixed number of iterations. `caps` has the shape `[group, 1, 1]`."""
    result, scales = normalize_kernels(kernels)
    gram = compute_gram(matrices := compute_response(form, result))
    norms = estimate_norms(gram).view(len(kernels), 1, -1).amax(2, keepdim=True)
    variations = _compute_variations(form, gram)
    iteration_count = 1 if form.has_overlaps else _FIXED_ITERATION_COUNT
    result = crop_response(form, orthogonalize(matrices, gram, iteration_count))
    for _ in range(_CROP_COUNT - 1 if form.has_overlaps else 0):
        matrices = compute_response(form, result)
        result = crop_response(form, orthogonalize(matrices, compute_gram(matrices), 1))
    return StepResult(result * caps, norms * scales, variations)


def try_restoring_kernels(form: KernelForm, kernels: Tensor, caps: Tensor) -> StepResult | None:
    """As `restore_kernels`, but it waits for the device, and iterates a matrix only as needed.

    It returns None if a group is too far from orthogonal, or is zero or not finite.
    """
    if form.has_overlaps:
        result = restore_kernels(form, kernels, caps)
        return result if result.variations.max().item() < _MAX_VARIATION**2 else None
    gram = compute_gram(matrices := compute_response(form, kernels))
    low, high = map(float, gram.mean.aminmax())
    if not 1e-12 < low <= high < 1e12:  # The squares of the Gram's elements must be normal.
        return None
    norms = estimate_norms(gram)
    factors, has_converged = compute_factors(gram, _MAX_ITERATION_COUNT, _MAX_MATRIX_ERROR)
    if not has_converged:
        return None
    return StepResult(
        crop_response(form, multiply_in_layout(factors.mul_(caps), matrices)), norms, norms
    )


def _compute_variations(form: KernelForm, gram: Gram) -> Tensor:
    means, spreads = (x.view(-1, form.frequency_count) for x in (gram.mean, gram.spread))
    second_moments = torch.addcmul(means.square(), spreads, spreads, value=1 / form.short_side)
    return (second_moments.mean(1) / means.mean(1).square()).sub_(1)


def compute_normal_component(form: KernelForm, kernels: Tensor, gradients: Tensor) -> Tensor:
    """Returns the part of `gradients` that changes the overlaps, or 0 where it is not finite."""
    response = compute_response(form, kernels)
    products = torch.bmm(compute_response(form, gradients), response.mH)
    symmetric = products + products.mH
    # The kernel's own scale replaces the cap, which may have changed since the last projection.
    divisors = compute_frobenius_norms(kernels).square_().mul_(2 / form.short_side)
    real = torch.view_as_real(symmetric) if symmetric.is_complex() else symmetric
    real.view(len(kernels), 1, -1).div_(divisors).nan_to_num_(0, 0, 0)
    return crop_response(form, multiply_in_layout(symmetric, response))


def bound_deviations(form: KernelForm, kernels: Tensor) -> Tensor:
    """Returns, for each group, a bound on the distance of every squared singular value from 1.

    It holds at each frequency, since it is the sum over the lags of the norm of overlap - I.
    """
    overlaps = compute_overlaps(form, kernels)
    get_diagonals(overlaps[:, 0]).sub_(1)
    scales = compute_frobenius_norms(overlaps).clamp_(min=torch.finfo(overlaps.dtype).tiny)
    powers = overlaps.div_(scales).flatten(0, 1)
    for _ in range(_SQUARING_COUNT):
        powers = torch.bmm(powers, powers.mT)
    norms = compute_frobenius_norms(powers).pow_(0.5**_SQUARING_COUNT).view_as(scales).mul_(scales)
    return (2 * norms.sum(1) - norms[:, 0]).flatten()
