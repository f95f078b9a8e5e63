"""Functions of a block's Gram matrix, as in csrc/cpu/square.h."""

import triton
import triton.language as tl

from .table import LIMITS, RANK


@triton.jit
def multiply_exactly(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee", out_dtype=a.dtype)


@triton.jit
def _create_identity(dtype: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, RANK)[:, None] == tl.arange(0, RANK)[None, :]).to(dtype)


@triton.jit
def invert_cholesky_factor(gram: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Runs Gaussian elimination on the first `size` rows of `gram`, whose other rows are zero."""
    index, identity = tl.arange(0, RANK), _create_identity(gram.dtype)
    diagonal = tl.sum(gram * identity, 1)
    floors = tl.where(diagonal > 0, diagonal * tl.full((), LIMITS.value.ridge, gram.dtype), 1.0)
    gram += identity * floors[:, None]
    inverse, i = identity, 0
    while i < size:
        is_pivot_row = (index == i)[:, None]
        row = tl.sum(tl.where(is_pivot_row, gram, 0.0), 0)
        normalizer = 1 / tl.sqrt(tl.sum(tl.where(index == i, tl.maximum(row, floors), 0.0)))
        row *= normalizer
        inverse_row = tl.sum(tl.where(is_pivot_row, inverse, 0.0), 0) * normalizer
        factors = tl.where(index > i, row, 0.0)[:, None]
        gram -= factors * row[None, :]
        inverse -= factors * inverse_row[None, :]
        inverse = tl.where(is_pivot_row, inverse_row[None, :], inverse)
        i += 1
    return inverse


@triton.jit
def _get_cubic(lower: tl.tensor) -> tuple[tl.tensor, ...]:
    """a and b of the a·x + b·x³ that brings [lower, 1] closest to 1, and the new lower end."""
    scale = tl.sqrt(3 / (1 + lower + lower * lower))
    linear, cubic = 1.5 * scale, -0.5 * scale * scale * scale
    return linear, cubic, lower * (linear + cubic * lower * lower)


@triton.jit
def compute_shrinkage(gram: tl.tensor) -> tl.tensor:
    """I − max(gram, I)^(−1/2), where max(gram, I) = I + (E + sign(E) · E) / 2 for E = gram − I."""
    identity = _create_identity(gram.dtype)
    excess = gram - identity
    bound = 1.01 * tl.maximum(tl.max(tl.sum(tl.abs(excess), 1)), 0.01)
    # The scalars are float64, so that their rounding cannot keep a loop from ending.
    sign, lower = excess / bound, tl.full((), LIMITS.value.sign_resolution, tl.float64)
    while 1 - lower > LIMITS.value.sign_error:
        linear, cubic, lower = _get_cubic(lower)
        factor = multiply_exactly(sign, sign) * cubic.to(gram.dtype)
        sign = multiply_exactly(sign, factor + identity * linear.to(gram.dtype))
    root = (multiply_exactly(0.5 * (sign + identity), excess) + identity) / (1 + bound)
    inverse_root, lower = identity, 1 / tl.sqrt(1 + bound.to(tl.float64))
    normalizer = lower.to(gram.dtype)
    while (1 - lower > LIMITS.value.sign_error) & (lower > 0):
        linear, cubic, lower = _get_cubic(lower)
        factor = multiply_exactly(inverse_root, root) * cubic.to(gram.dtype)
        factor += identity * linear.to(gram.dtype)
        root = multiply_exactly(root, factor)
        inverse_root = multiply_exactly(factor, inverse_root)
    return identity - inverse_root * normalizer
