"""Rules for products and quotients, which need a constant operand or a known pattern."""

import torch

from ..graph import IncompletePatternError, NoBoundError, Step
from ..rounding import round_up
from .activations import SILU_SLOPES
from .arithmetic import PRODUCT_ERROR, iterate_unscaled
from .base import Gains, compute_broadcast_gain
from .normalization import match_normalization
from .norms import get_exponent, get_signed_magnitude_source
from .selections import is_same_value


def bound_multiply(step: Step, p: float) -> Gains:
    if len(step.operands) == 1:
        (operand,) = step.operands
        factor = step.args["other" if step.args["self"] is operand else "self"]
        return Gains([(operand, compute_broadcast_gain(operand, step, p, factor))])
    if (source := get_signed_magnitude_source(step)) is not None:
        return Gains([(source, 1.0)])
    for first, second in (step.operands, step.operands[::-1]):
        gains = _match_swish(step, first, second) or match_normalization(step, first, second, -1, p)
        if gains is not None:
            return gains
    raise (IncompletePatternError if get_exponent(step) else NoBoundError)(PRODUCT_ERROR)


def _match_swish(step: Step, operand: Step, gate: Step) -> Gains | None:
    """Matches x · sigmoid(β·x), which has SiLU's slopes for every β."""
    if gate.name != "sigmoid" or operand.shape != step.shape:
        return None
    *_, (first, _) = iterate_unscaled(operand)
    *_, (second, _) = iterate_unscaled(gate.args["self"])
    if not is_same_value(first, second, step.shape):
        return None
    return Gains([(operand, SILU_SLOPES[1])], min_slope=SILU_SLOPES[0])


def bound_divide(step: Step, p: float) -> Gains:
    operand, divisor = step.args["self"], step.args["other"]
    if step.args.get("rounding_mode") is not None:
        raise NoBoundError("rounding is not continuous")
    if not isinstance(divisor, Step):
        factor = 1 / torch.as_tensor(divisor, dtype=torch.float64)
        return Gains([(operand, round_up(compute_broadcast_gain(operand, step, p, factor)))])
    if isinstance(operand, Step) and (gains := match_normalization(step, operand, divisor, 1, p)):
        return gains
    raise NoBoundError("dividing by an activation has no global bound")
