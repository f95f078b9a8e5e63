"""Tables that correlate two kernels in few matrix products.

The overlap of kernels A and B at lag l is Σₜ A[t + l] B[t]ᵀ. A kernel is orthogonal exactly if its
overlaps with itself are I at lag 0, and zero at the others. As in Winograd's convolution, each
product here multiplies one combination of A's lags by one of B's, and the overlaps are combinations
of the products. A 3 × 3 kernel takes 25 products for 81 pairs of taps. With A = B it takes 13,
since the others are their transposes.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[np.float64]

_MAX_POLYNOMIAL_LAGS = 3
"""Real points need 2L - 1 products, but amplify rounding errors about 4^L times. Roots of unity
need 3L - 2, and do not amplify them."""


class Correlation[T](NamedTuple):
    """The overlaps are ordered by their lag, so that reversing them negates it."""

    left: T
    """`[product, lag]`: the combinations of A."""
    right: T
    """`[product, lag]`: the combinations of B."""
    overlaps: T
    """`[overlap, product]`."""
    half_overlaps: T
    """For A = B and the first products: the Q with overlap[l] = Q[l] + Q[-l]ᵀ."""


def count_products(lag_counts: tuple[int, ...]) -> int:
    return math.prod([2 * n - 1 if n <= _MAX_POLYNOMIAL_LAGS else 3 * n - 2 for n in lag_counts])


def count_table_elements(lag_counts: tuple[int, ...]) -> int:
    """Of the largest table."""
    return count_products(lag_counts) * math.prod([2 * n - 1 for n in lag_counts])


def _correlate_axis(count: int) -> tuple[Array, Array, NDArray[np.intp]]:
    """Returns `left`, `overlaps`, and for each product the row of `left` that combines B."""
    size, lags = 2 * count - 1, np.arange(1 - count, count)
    if count <= _MAX_POLYNOMIAL_LAGS:  # The points cos / sin are closed under inversion.
        angles = np.pi / 4 + np.pi * lags[:, None] / size
        left, powers = (
            np.cos(angles) ** np.arange(n) * np.sin(angles) ** np.arange(n)[::-1]
            for n in (count, size)
        )
        return left, np.linalg.inv(powers), np.arange(size)[::-1]
    # A complex product is three real ones, of the projections on directions 120° apart.
    index = np.arange(2, 3 * count)
    frequencies, turns = 2 * np.pi / size * (index // 3), np.where(index > 2, index % 3 - 1, 0)
    directions = 2 * np.pi / 3 * turns
    left = np.cos(np.outer(frequencies, np.arange(count)) + directions[:, None])
    overlaps = (
        np.cos(np.outer(lags, frequencies) - directions) * np.where(index > 2, 8 / 3, 1) / size
    )
    return left, overlaps, index - 2 - 2 * turns


@functools.lru_cache(maxsize=32)
def get_correlation(lag_counts: tuple[int, ...]) -> Correlation[Array]:
    left, overlaps, partners = _correlate_axis(1)
    for axis_left, axis_overlaps, axis_partners in map(_correlate_axis, lag_counts):
        left, overlaps = np.kron(left, axis_left), np.kron(overlaps, axis_overlaps)
        partners = np.add.outer(partners * len(axis_partners), axis_partners).ravel()
    indices = np.arange(len(partners))
    half = indices[indices <= partners]
    order = np.concatenate([half, indices[indices > partners]])
    half_overlaps = overlaps[:, half] * np.where(half == partners[half], 0.5, 1)
    return Correlation(left[order], left[partners[order]], overlaps[:, order], half_overlaps)


def list_tap_positions(taps: tuple[int, ...], phases: tuple[int, ...]) -> NDArray[np.intp]:
    """Returns `[2, tap]`: the index of each tap's lag, and of its phase."""
    positions = np.zeros((2, 1), np.intp)
    for count, phase_count in zip(taps, phases, strict=True):
        sizes = np.array([-(-count // phase_count), phase_count])[:, None, None]
        steps = np.array(np.divmod(np.arange(count), phase_count))[:, None]
        positions = (positions[..., None] * sizes + steps).reshape(2, -1)
    return positions
