"""Rules for normalisation layers, and for a tensor that is divided by a function of its norm.

With s = ‖x‖, u = x / s and g the gradient of s, x / φ(s) has the Jacobian (I - t·ugᵀ) / φ(s), where
t = s·φ'(s) / φ(s). For each φ here, t is in [0, 1] and φ(s) ≥ φ(0).
"""

import math

import torch

from ..graph import NoBoundError, Step
from ..rounding import round_up
from ..weights import compute_max_abs
from .arithmetic import bound_add, get_linear_factor, get_scalar, iterate_unscaled
from .base import Gains
from .norms import NORM_OPS, get_absolute_exponent, get_exponent, get_norm_order
from .selections import (
    SELECTION_OPS,
    Selection,
    count_reduced_elements,
    is_broadcast_over_reduced_axes,
    is_same_value,
    trace_selection,
)

_EPS_ERROR = "it is bounded only if eps is positive"


def bound_standardization(step: Step, p: float) -> float:
    """Layer, group and instance norm, whose slope is largest on a constant input."""
    args = step.args
    if args["eps"] <= 0:
        raise NoBoundError(_EPS_ERROR)
    gamma = torch.ones(1) if args["weight"] is None else args["weight"]
    if args.get("use_input_stats") is False:  # Each channel has a fixed scale.
        return round_up(
            compute_max_abs(gamma / (args["running_var"].double() + args["eps"]).sqrt())
        )
    if step.name == "layer_norm":
        size = math.prod(args["normalized_shape"])
    else:
        size = step.shape[1:].numel() // args.get("num_groups", step.shape[1])
    norm_factor = 1.0 if p == 2 else min(math.sqrt(size), 2 + 0.385 * math.sqrt(size))
    return round_up(compute_max_abs(gamma) * norm_factor / math.sqrt(args["eps"]))


def bound_rms_norm(step: Step, p: float) -> float:
    args = step.args
    if not args["eps"] > 0:
        raise NoBoundError(_EPS_ERROR)
    gamma = 1.0 if args["weight"] is None else compute_max_abs(args["weight"])
    norm_factor = _compute_norm_factor(math.prod(args["normalized_shape"]), p, 2, 2)
    return round_up(gamma * norm_factor / math.sqrt(args["eps"]))


def bound_subtraction(step: Step, p: float) -> Gains:
    """Subtracting a tensor's own mean is an orthogonal projection."""
    if len(step.operands) == 2 and step.args["alpha"] == 1:
        source, mean = step.args["self"], trace_selection(step.args["other"], step.shape)
        if (
            mean.root.name == "mean"
            and is_broadcast_over_reduced_axes(mean)
            and is_same_value(source, mean.root.args["self"], step.shape)
        ):
            gain = 1.0 if p == 2 else round_up(2 - 2 / count_reduced_elements(mean.root))
            return Gains([(mean.root.args["self"], gain)])
    return bound_add(step, p)


def match_normalization(
    step: Step, numerator: Step, scale: Step, scale_degree: int, p: float
) -> Gains | None:
    """Matches x / φ(‖x‖) if `scale_degree` is 1, and x · (1 / φ(‖x‖)) if it is -1."""
    path: list[Step] = []
    while scale.name not in (*NORM_OPS, "sum", "mean"):
        if len(scale.operands) != 1 or not scale.shape.numel():
            return None
        path.insert(0, scale)
        (scale,) = scale.operands
        if path[0].name not in SELECTION_OPS and path[0].shape != scale.shape:
            return None
    source = scale.args["self"]
    if scale.name in NORM_OPS:
        order, degree = get_norm_order(scale), 1.0
    elif power := get_absolute_exponent(source):
        source, order, degree = source.args["self"], power, power
    else:
        return None
    selection = Selection(scale, tuple(x for x in path if x.name in SELECTION_OPS), step.shape)
    if not is_broadcast_over_reduced_axes(selection):
        return None
    sources = [source, *(source.operands if source.name == "abs" else ())]
    matches = (
        (x, factor)
        for candidate, factor in iterate_unscaled(numerator)
        for x in sources
        if is_same_value(candidate, x, step.shape)
    )
    match, profile = next(matches, None), _evaluate_at_zero(path, degree)
    if match is None or profile is None or profile[1] != scale_degree:
        return None
    (source, factor), (value, _, offset_degree) = match, profile
    if not 0 < value < math.inf:
        raise NoBoundError(f"it divides by a norm that can be 0: {_EPS_ERROR}")
    norm_factor = _compute_norm_factor(count_reduced_elements(scale), p, order, offset_degree)
    return Gains([(source, round_up(factor * norm_factor * value**-scale_degree))])


def _evaluate_at_zero(path: list[Step], degree: float) -> tuple[float, float, float] | None:
    """Applies `path` to s^degree. Returns None if an operation could put t outside [0, 1].

    Returns the value at s = 0, the power of s at which it grows, and the k for which it is a power
    of a·s^k + b. That k is infinite for any other function.
    """
    value, offset_degrees = torch.zeros((), dtype=torch.float64), []
    for step in (x for x in path if x.name not in SELECTION_OPS):
        factor = get_scalar(get_linear_factor(step)) or 0
        if exponent := get_exponent(step):
            value, degree = value**exponent, degree * exponent
        elif step.name in ("mul", "div") and factor > 0:
            value = value * factor
        elif degree < 0 or (offset := _get_offset(step)) is None or offset < 0:
            return None
        elif step.name == "add" and factor > 0:
            value = value * factor + offset
            offset_degrees.append(degree)
        elif step.name in ("clamp", "clamp_min", "clip", "max", "maximum"):
            value = value.clamp_min(offset)
            offset_degrees.append(math.inf)
        else:
            return None
    return value.item(), degree, offset_degrees[0] if len(offset_degrees) == 1 else math.inf


def _get_offset(step: Step) -> float | None:
    """The constant of a sum or a maximum, or the limit of a clamp that has only a lower one."""
    args = step.args
    if "min" in args:
        return get_scalar(args["min"]) if args.get("max") is None else None
    if isinstance(args.get("other"), Step):
        return get_scalar(args["self"])
    offset = get_scalar(args.get("other"))
    return None if offset is None else offset * args.get("alpha", 1)


def _compute_norm_factor(size: int, p: float, order: float, offset_degree: float) -> float:
    """Bounds ‖I - t·ugᵀ‖ₚ · φ(0) / φ(s), for the ℓ`order` norm s of `size` elements."""
    if p == 2:  # The projections ugᵀ and I - ugᵀ have the same norm.
        excess = size ** abs(1 / 2 - 1 / order) - 1
    else:
        excess = (math.sqrt(size) - 1) / 2 if order == 2 else size ** abs(1 / p - 1 / order)
    if offset_degree == math.inf:
        return 1 + excess
    if offset_degree * excess <= 1:
        return 1.0
    # φ(0) / φ(s) is (1 - t)^(1 / offset_degree), and this t maximises the product.
    t = (offset_degree * excess - 1) / ((offset_degree + 1) * excess)
    return (1 + t * excess) * (1 - t) ** (1 / offset_degree)
