"""Generates the table of polynomials with which Gram powers clip a matrix's singular values.

    python -m reproductions.l2_coefficients > lipkern/_backends/gram/coefficients.py

Each row solves a linear program for one upper bound V on the norm, under a cap of 1. The polynomial
lowers a singular value σ by σ · Σⱼ cⱼ (σ / V)^(2ʲ⁺¹). No σ from 0 to V may end more than 0.1% above
the cap, and the weighted mean distance from exact clipping is minimal.
"""

import argparse

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import linprog

EXPONENTS = 2 ** np.arange(1, 9)
# Beyond 3, a polynomial with these exponents is farther from clipping than a rescaled one.
LIMITS = (1 + np.geomspace(2e-3, 2, 120)).round(6)
# The rounding error of the result is proportional to V · Σⱼ |cⱼ|, which is at most this.
MAX_AMPLIFICATION = 8
# A polynomial cannot follow the corner at the cap. With this slack, it leaves a singular value at
# the cap in place while the largest excess is below about 15 times as much.
MAX_EXCESS = 1e-3

HEADER = '''"""`python -m reproductions.l2_coefficients` generates this file."""

# Each row has an upper bound V on a norm divided by its cap, and the coefficients c₀ to c₇.
# fmt: off
COEFFICIENTS = ('''


def fit_coefficients(limit: float) -> NDArray[np.float64]:
    """Works in units of the largest excess, so that the solver's tolerances are relative to it."""
    excess = limit - 1
    grids = np.linspace(0, limit, 400), limit * np.exp(-np.geomspace(1e-4, 1, 400)), [1]
    values = np.unique(np.concatenate(grids))
    basis = values[:, None] * (values[:, None] / limit) ** EXPONENTS
    # The singular values of a trained matrix accumulate near the cap, and one is often near V.
    weights = np.gradient(values) * (1 / limit + 1 / (np.abs(values - 1) + excess))
    weights /= weights.sum()
    weights[values == 1] += 0.25 * min(15 * MAX_EXCESS / excess, 1) ** 2
    weights[-1] += 0.01
    slacks = ((1 - values).clip(min=0) + MAX_EXCESS) / excess
    # The variables are the positive and negative parts of the coefficients, then of the errors.
    count, identity = 2 * len(EXPONENTS), sparse.eye_array(len(values))
    solution = linprog(
        np.concatenate([np.full(count, 1e-6), weights, weights]),
        A_ub=[[limit * excess] * count + [0] * 2 * len(values)],
        b_ub=[MAX_AMPLIFICATION],
        A_eq=sparse.hstack([basis, -basis, -identity, identity]),
        b_eq=(values - 1).clip(min=0) / excess,
        bounds=[(0, None)] * (count + len(values)) + [(0, slack) for slack in slacks],
    )
    positive, negative = np.split(solution.x[:count], 2)
    return (positive - negative) * excess


def main() -> None:
    argparse.ArgumentParser(description=__doc__.splitlines()[0]).parse_args()
    print(HEADER)
    for limit in LIMITS:
        print(f"    ({', '.join(f'{x:.6f}' for x in (limit, *fit_coefficients(limit)))}),")
    print(")")


if __name__ == "__main__":
    main()
