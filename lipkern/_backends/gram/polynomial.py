"""Bounds a matrix's norm by powers of its Gram matrix, and combines them into its correction.

For a matrix W of m ≤ n rows, G = W Wᵀ is squared seven times. With Frobenius norms,
U = ‖G¹²⁸‖^(1/256) is an upper bound on the norm of W, and L = (‖G¹²⁸‖ / ‖G⁶⁴‖)^(1/128) is a lower
one. The norm is at most ((1 + √m) / 2)^(1/256) · L, which is below 1.0152 · L for m ≤ 8192.

If L exceeds the cap, W − Σⱼ cⱼ (G / V²)^(2ʲ) W is within the cap, where V and the cⱼ are the first
row of `COEFFICIENTS` with V ≥ U. If U is beyond the last row, that row clips W at a multiple of the
cap, and the result is divided by that multiple.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._utils.upload import Upload, acquire_uploads
from ..lanczos_config import BELOW_CAP
from .coefficients import COEFFICIENTS
from .products import multiply_batches

POWER_COUNT = 8

GRAM_SCALE = 2.0**15
"""No element of a stored power exceeds this, which is half of float16's range."""

POLYNOMIAL_SCALE = 2.0**12
"""The polynomial is stored times this, which keeps a small correction from underflowing."""

_MAX_SIZE_FOR_ALTERNATE_NORMALIZATION = 1024
"""Underflow changes a power of size m by a relative m³ / 2⁴⁰ if only every second is normalised."""


class Correction(NamedTuple):
    """Each tensor has one entry for each matrix."""

    norms: Tensor
    """The lower bound on the norm. One that is within the resolution is reported below the cap."""
    polynomials: Tensor
    """This is 0 or not finite for a matrix that is not written."""
    scales: Tensor
    """The largest absolute element, or 0 for a matrix that is not written."""
    remaining_ratios: Tensor
    """This is at least 1, and bounds a written matrix's corrected norm divided by its cap."""


class _Tables(NamedTuple):
    log_limits: Tensor
    """−∞, then log(V / cap) of each row of `COEFFICIENTS` but the last."""
    rows: Tensor
    """A row that writes nothing, then log(V / cap) and the scaled cⱼ of each row."""
    exponents: Tensor
    """The power of a singular value in each power of the Gram matrix."""
    log_weights: Tensor
    """Maps the logarithms of the measured norms to those of each power's unit, of U and of L."""
    log_offsets: Tensor
    """What the scaling of the stored powers adds to each of those logarithms."""
    zero: Tensor
    one: Tensor


def _list_measured_levels(interval: int) -> list[int]:
    """All but the last of these powers are normalised."""
    return [*range(0, POWER_COUNT - 1, interval), POWER_COUNT - 1]


@functools.lru_cache(maxsize=64)
def _upload_tables(interval: int, length: int, dtype: torch.dtype, device: torch.device) -> Upload:
    table = np.array(COEFFICIENTS)
    rows = np.column_stack([np.log(table[:, 0]), table[:, 1:] * POLYNOMIAL_SCALE / GRAM_SCALE])
    exponents = 2.0 ** np.arange(1, POWER_COUNT + 1)
    # The last norm is the matrix's largest absolute element.
    units = np.triu(np.ones(POWER_COUNT) / exponents[:, None])[_list_measured_levels(interval)]
    units = np.vstack([units, np.ones(POWER_COUNT)])
    upper, previous = units[:, -1], units[:, -2]
    log_weights = np.column_stack([units[:, :-1], previous, upper, 2 * upper - previous])
    tables = (
        np.append(-np.inf, rows[:-1, 0]),
        np.vstack([[np.inf, *[0] * POWER_COUNT], rows]),
        exponents,
        log_weights,
        math.log(length) / 2 - math.log(GRAM_SCALE) * log_weights[:-1].sum(0),
        np.zeros(1),
        np.ones(1),
    )
    return Upload([torch.tensor(x, dtype=dtype, device="cpu").numpy() for x in tables], device)


def _square_repeatedly_(powers: Tensor, interval: int, zero: Tensor) -> Tensor:
    """Returns the measured powers' Frobenius norms, before they are scaled to `GRAM_SCALE`."""
    levels = _list_measured_levels(interval)
    norms = powers.new_empty((len(levels), powers.shape[1], 1, 1), dtype=torch.float32)
    level_norms = dict(zip(levels, norms.unbind(), strict=True))
    previous = None
    for level, power in enumerate(powers.unbind()):
        if previous is not None:
            multiply_batches(previous, previous, 1 / GRAM_SCALE, power)
        if (norm := level_norms.get(level)) is not None:
            torch.linalg.vector_norm(power, 2, (1, 2), True, dtype=torch.float32, out=norm)
            if level < POWER_COUNT - 1:
                torch.addcdiv(zero, power, norm, value=GRAM_SCALE, out=power)
        previous = power
    return norms.flatten(1)


def compute_correction(
    powers: Tensor,
    length: int,
    scales: Tensor,
    caps: Tensor,
    resolution: float,
    skip: Tensor | None,
) -> Correction:
    """Overwrites `powers`, whose shape is `[POWER_COUNT, matrix, m, m]`.

    `powers[0]` holds H Hᵀ · GRAM_SCALE / `length`, where H is each matrix divided by its entry in
    `scales`, and `length` is at least n. The arithmetic on scalars has the dtype of `caps`.
    """
    _, count, size, _ = powers.shape
    interval = 2 if size <= _MAX_SIZE_FOR_ALTERNATE_NORMALIZATION else 1
    acquire_uploads(upload := _upload_tables(interval, length, caps.dtype, caps.device))
    tables = _Tables(*upload.tables)

    power_norms = _square_repeatedly_(powers, interval, tables.zero[0])
    logs = caps.new_empty(len(power_norms) + 1, count)
    torch.log(power_norms, out=logs[:-1])
    torch.log(scales, out=logs[-1])
    log_bounds = torch.mm(logs.T, tables.log_weights).add_(tables.log_offsets)
    log_units, log_upper, log_lower = log_bounds.split([POWER_COUNT, 1, 1], dim=1)

    # The bounds of a matrix that is zero or not finite are NaN, and its scale is its norm.
    caps, scales = caps[:, None], scales[:, None]
    norms = torch.fmax(log_lower.exp(), scales, out=torch.empty_like(scales))
    exceeds = norms > caps * (1 + resolution)
    is_written = exceeds & (norms < torch.inf)
    if skip is not None:
        is_written &= skip.reshape(()) == 0
    reported = torch.where(exceeds, norms, norms.minimum(caps * BELOW_CAP))

    log_caps = caps.log()
    log_ratios = log_upper - log_caps
    indices = torch.bucketize(log_ratios, tables.log_limits).mul_(is_written)
    log_limits, coefficients = tables.rows[indices[:, 0]].split([1, POWER_COUNT], dim=1)
    log_divisors = torch.maximum(log_upper, log_caps + log_limits)
    factors = (log_units - log_divisors).mul_(tables.exponents).exp_()
    weights = torch.mul(factors, coefficients, out=powers.new_empty(count, POWER_COUNT))
    polynomials = powers.new_empty(count, size, size)
    terms = powers.flatten(2).transpose(0, 1)
    multiply_batches(weights[:, None], terms, 1, polynomials.view(count, 1, -1))
    scales = scales.where(is_written, 0)
    ratios = (log_ratios - log_limits).exp_().fmax(tables.one)
    return Correction(reported[:, 0], polynomials, scales[:, 0], ratios[:, 0])
