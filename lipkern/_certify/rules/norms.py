"""Rules for vector norms, and for roots of sums of powers, such as ℓ2 pooling.

For weights aⱼ ≥ 0 and c ≥ 0, (Σ aⱼ·|xⱼ|^q + c)^(1/q) changes by at most (Σ aⱼ·|Δxⱼ|^q)^(1/q).
"""

import math
from collections.abc import Iterator

import torch

from ..graph import IncompletePatternError, NoBoundError, Step
from ..rounding import round_up
from .arithmetic import get_linear_factor, get_scalar
from .base import Gains, compute_broadcast_gain, get_only_operand
from .resampling import AVERAGE_OPS, bound_power_mean
from .selections import PERMUTATION_OPS, count_reduced_elements, is_same_value

NORM_OPS = ("linalg_vector_norm", "linalg_norm", "linalg_matrix_norm", "norm")
POWER_ERROR = (
    "a power has no global bound, except within a norm or a normalisation. If you can prove one "
    "for the module, register it with register_bound"
)
_FIXED_EXPONENTS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0}
_NONNEGATIVE_OPS = ("abs", "relu", "relu6", "sigmoid")


def get_norm_order(step: Step) -> float:
    """The q of the ℓq norm that one of `NORM_OPS` takes over the reduced elements."""
    order = step.args.get("ord", step.args.get("p"))
    if order is None or order == "fro":
        return 2.0
    axis_count = len(step.args.get("dim") or step.args["self"].shape)
    if step.name == "linalg_matrix_norm" or (step.name == "linalg_norm" and axis_count == 2):
        raise NoBoundError(f"the only matrix norm with a rule is 'fro', got ord={order!r}")
    if not order >= 1:
        raise NoBoundError(f"it is a norm only if its order is at least 1, got {order}")
    return float(order)


def bound_norm(step: Step, p: float) -> float:
    exponent = 1 / get_norm_order(step) - 1 / p
    return round_up(count_reduced_elements(step) ** exponent) if exponent > 0 else 1.0


def bound_hypot(step: Step, p: float) -> Gains:
    return Gains([(x, compute_broadcast_gain(x, step, p)) for x in step.operands], min(p, 2))


def get_exponent(step: Step) -> float | None:
    """The exponent, if `step` is its argument `self` to a constant power."""
    if step.name == "pow" and step.operands[0].shape == step.shape:
        return get_scalar(step.args["exponent"])
    if step.name == "mul" and len(step.operands) == 2:
        first, second = step.operands
        is_square = first.shape == step.shape and is_same_value(first, second, step.shape)
        return 2.0 if is_square else None
    return _FIXED_EXPONENTS.get(step.name)


def get_absolute_exponent(step: Step) -> float | None:
    """The exponent q ≥ 1, if `step` is |x|^q for its argument x."""
    exponent = get_exponent(step)
    if exponent is None or not 1 <= exponent < math.inf:
        return None
    return exponent if exponent % 2 == 0 or step.args["self"].name in _NONNEGATIVE_OPS else None


def get_signed_magnitude_source(step: Step) -> Step | None:
    """The x of sign(x) · relu(|x|), which equals x. torch's `lp_pool` has it for its gradient."""
    if step.name != "mul" or [x.name for x in step.operands] != ["sign", "relu"]:
        return None
    (source,), (magnitude,) = (x.operands for x in step.operands)
    return source if magnitude.name == "abs" and magnitude.operands == [source] else None


def bound_power(step: Step, p: float) -> Gains:
    exponent = get_exponent(step)
    if exponent is None or not 0 < exponent <= 1:
        raise IncompletePatternError(POWER_ERROR)
    if exponent == 1:
        return Gains([(get_only_operand(step), 1.0)], min_slope=0.0)
    terms, pending = [], [(get_only_operand(step), 1.0)]
    while pending:  # Each gain is that from the root of `radicand` to `step`.
        radicand, gain = pending.pop()
        if (power := get_absolute_exponent(radicand)) and 1 / power == exponent:
            terms.append((radicand.args["self"], gain))
        else:
            operands = _iterate_root_gains(radicand, p, exponent)
            pending += [(x, round_up(gain * factor)) for x, factor in operands]
    return Gains(terms, 2 if min(p, 1 / exponent) >= 2 else 1)


def _iterate_root_gains(step: Step, p: float, exponent: float) -> Iterator[tuple[Step, float]]:
    """The gain from each operand's root to the root of `step`, if no operand is negative."""
    error = NoBoundError(
        f"its slope is unbounded near 0, unless it is the root of a sum of |x|**{1 / exponent:g} "
        "with no negative weight or offset"
    )
    constants = [step.args.get(name) for name in ("self", "other", "min", "max", "alpha")]
    constants = [x for x in constants if x is not None and not isinstance(x, Step)]
    if not step.shape.numel() or not all((_to_float64(x) >= 0).all() for x in constants):
        raise error
    if (source := get_signed_magnitude_source(step)) is not None:
        yield source, 1.0
    elif step.name in (*PERMUTATION_OPS, "abs", "relu"):
        yield step.args["self"], 1.0
    elif step.name in AVERAGE_OPS:
        yield step.args["self"], bound_power_mean(step, p, 1 / exponent)
    elif step.name in ("clamp", "clamp_min", "clip"):
        yield get_only_operand(step), compute_broadcast_gain(get_only_operand(step), step, p)
    elif step.name == "add":
        for name, weight in (("self", 1), ("other", step.args["alpha"])):
            if isinstance(x := step.args[name], Step):
                yield x, compute_broadcast_gain(x, step, p, weight**exponent)
    elif step.name in ("mul", "div") and (factor := get_linear_factor(step)) is not None:
        yield step.operands[0], compute_broadcast_gain(step.operands[0], step, p, factor**exponent)
    else:
        raise error


def _to_float64(constant: object) -> torch.Tensor:
    return torch.as_tensor(constant, dtype=torch.float64)
