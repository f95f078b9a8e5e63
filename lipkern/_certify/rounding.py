"""Arithmetic on bounds that never rounds inwards and never overflows."""

import decimal
import functools
import math
from collections.abc import Iterable
from decimal import Decimal

# This covers a float64 sum of 2**23 terms of one sign in the worst case, and any short formula.
RELATIVE_MARGIN = 2.0**-30
# The error per term of an inner product is below 32 float64 roundings, even in complex arithmetic.
LINALG_ERROR = 2.0**-48


def make_context(digits: int, rounding: str) -> decimal.Context:
    return decimal.Context(digits, rounding, decimal.MIN_EMIN, decimal.MAX_EMAX, traps=[])


CEILING_CONTEXT = make_context(34, decimal.ROUND_CEILING)
_FLOOR_CONTEXT = make_context(34, decimal.ROUND_FLOOR)


def round_up(value: float) -> float:
    """Increases a float64 result by more than its rounding error."""
    return value * (1 + RELATIVE_MARGIN)


def round_down(value: float) -> float:
    return value * (1 - RELATIVE_MARGIN)


def compute_ones_norm(count: int, p: float) -> float:
    """The ℓp norm of `count` ones, rounded up."""
    return float(count) if count <= 1 or p == 1 else 1.0 if p == math.inf else round_up(count**0.5)


def get_dual_order(p: float) -> float:
    return {1: math.inf, 2: 2.0, math.inf: 1.0}[p]


def multiply(bound: Decimal, gain: float | Decimal) -> Decimal:
    return CEILING_CONTEXT.multiply(
        bound, gain if isinstance(gain, Decimal) else Decimal.from_float(gain)
    )


def compute_sqrt(value: Decimal) -> Decimal:
    # Decimal's square root rounds to nearest, regardless of the context's rounding mode.
    root = CEILING_CONTEXT.sqrt(value)
    return root if _FLOOR_CONTEXT.multiply(root, root) >= value else CEILING_CONTEXT.next_plus(root)


def compute_norm(bounds: Iterable[Decimal], p: float) -> Decimal:
    values = list(bounds)
    if p == math.inf or len(values) <= 1:
        return max(values, default=Decimal(0))
    if p == 1:
        return functools.reduce(CEILING_CONTEXT.add, values)
    return compute_sqrt(compute_norm([multiply(value, value) for value in values], 1))


def round_up_to_float(bound: Decimal) -> float:
    nearest = float(bound)
    return nearest if Decimal.from_float(nearest) >= bound else math.nextafter(nearest, math.inf)
