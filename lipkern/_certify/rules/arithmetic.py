"""Rules for sums, concatenation and selection, and tests for steps that are linear."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..graph import NoBoundError, Step
from ..rounding import round_up
from ..weights import compute_max_abs
from .base import VIEW_OPS, Gains, compute_broadcast_gain, get_only_operand

PRODUCT_ERROR = "a product of two activations has no global bound"


def bound_add(step: Step, p: float) -> Gains:
    scaled = "self" if step.name == "rsub" else "other"
    alpha = None if step.args["alpha"] == 1 else step.args["alpha"]
    return Gains(
        [
            (operand, compute_broadcast_gain(operand, step, p, alpha if name == scaled else None))
            for name, operand in step.args.items()
            if isinstance(operand, Step)
        ]
    )


def bound_lerp(step: Step, p: float) -> Gains:
    start, end, weight = (step.args[name] for name in ("self", "end", "weight"))
    if isinstance(weight, Step):
        if len(step.operands) > 1:
            raise NoBoundError(PRODUCT_ERROR)
        span = end.double() - start.double()
        return Gains([(weight, round_up(compute_broadcast_gain(weight, step, p, span)))])
    weight = torch.as_tensor(weight, dtype=torch.float64)
    shares = [(x, share.abs()) for x, share in ((start, 1 - weight), (end, weight))]
    total = shares[0][1] + shares[1][1]

    def make_gains(order: float) -> Gains:
        # By convexity, (s·a + t·b)^order ≤ (s + t)^(order - 1) · (s·a^order + t·b^order).
        factors = [(x, total * (share / total) ** (1 / order)) for x, share in shares]
        terms = [(x, factor) for x, factor in factors if isinstance(x, Step)]
        return Gains(
            [(x, round_up(compute_broadcast_gain(x, step, p, f))) for x, f in terms], order
        )

    return make_gains(1)._replace(alternative=make_gains(p))


def bound_concatenation(step: Step, p: float) -> Gains:
    """Each element of an operand is copied to at most one output index."""
    return Gains([(operand, 1.0) for operand in step.operands if operand.shape.numel()], p)


def bound_selection(step: Step, p: float) -> Gains:
    """An output element changes by at most the largest change among its candidates."""
    terms = [(x, compute_broadcast_gain(x, step, p)) for x in step.operands]
    is_elementwise = [x.shape for x in step.operands] == [step.shape]
    return Gains(terms, p, min_slope=0.0 if is_elementwise else None)


def bound_order_statistic(step: Step, p: float) -> Gains:
    """The larger or smaller of two tensors, or order statistics along the axes of one."""
    if "other" in step.args:
        return bound_selection(step, p)
    if step.args.get("sorted") is False:
        raise NoBoundError("the order of an unsorted result can jump")
    return Gains([(get_only_operand(step), 1.0)])


def is_scalar_multiple(step: Step) -> bool:
    """Whether each vector on the last axis is one scalar times the operand's, plus a constant."""
    shapes = [operand.shape for operand in step.operands]
    if step.name in VIEW_OPS:
        return [shape[-1:] for shape in shapes] == [step.shape[-1:]]
    if step.name in ("mul", "div"):
        constants = (x for x in step.args.values() if isinstance(x, Tensor))
        return shapes == [step.shape] and all(x.numel() == 1 for x in constants)
    return shapes == [step.shape] and step.name in ("add", "sub", "rsub", "neg")


def get_scalar(value: Any) -> float | None:
    """The value of a finite number, or of a constant whose elements all equal one."""
    if isinstance(value, Tensor) and value.numel() and value.min() == value.max():
        value = value.max().item()
    return float(value) if isinstance(value, (int, float)) and math.isfinite(value) else None


def get_linear_factor(step: Step) -> Tensor | None:
    """The finite constant c, if `step` is c times its only operand, plus a constant."""
    if len(step.operands) != 1 or not step.shape.numel():
        return None
    args, is_first = step.args, step.args.get("self") is step.operands[0]
    factor: Tensor | float
    match step.name:
        case "neg":
            factor = -1
        case "mul":
            factor = args["other" if is_first else "self"]
        case "div" if is_first and args.get("rounding_mode") is None:
            factor = 1 / torch.as_tensor(args["other"], dtype=torch.float64)
        case "add":
            factor = 1 if is_first else args["alpha"]
        case "sub" | "rsub":
            factor = 1 if is_first == (step.name == "sub") else -args["alpha"]
        case _:
            return None
    tensor = torch.as_tensor(factor, dtype=torch.float64)
    return tensor if tensor.isfinite().all() else None


def iterate_unscaled(step: Step) -> Iterator[tuple[Step, float]]:
    """`step` and each earlier step of which it is a multiple, with the factor's largest size."""
    scale = 1.0
    yield step, scale
    while step.name in ("mul", "div", "neg") and (factor := get_linear_factor(step)) is not None:
        step, scale = step.operands[0], round_up(scale * compute_max_abs(factor))
        yield step, scale
