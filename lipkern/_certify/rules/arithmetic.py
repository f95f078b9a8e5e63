"""Rules for sums, products with constants, and selection."""

import torch

from ..graph import NoBoundError, Step
from ..rounding import round_up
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


def bound_multiply(step: Step, p: float) -> Gains:
    if len(step.operands) > 1:
        raise NoBoundError(PRODUCT_ERROR)
    (operand,) = step.operands
    factor = step.args["other" if step.args["self"] is operand else "self"]
    return Gains([(operand, compute_broadcast_gain(operand, step, p, factor))])


def bound_divide(step: Step, p: float) -> Gains:
    operand, divisor = step.args["self"], step.args["other"]
    if isinstance(divisor, Step):
        raise NoBoundError("dividing by an activation has no global bound")
    if step.args.get("rounding_mode") is not None:
        raise NoBoundError("rounding is not continuous")
    factor = 1 / torch.as_tensor(divisor, dtype=torch.float64)
    return Gains([(operand, round_up(compute_broadcast_gain(operand, step, p, factor)))])


def bound_selection(step: Step, p: float) -> Gains:
    """An output element changes by at most the largest change among its candidates."""
    terms = [(x, compute_broadcast_gain(x, step, p)) for x in step.operands]
    is_elementwise = [x.shape for x in step.operands] == [step.shape]
    return Gains(terms, disjoint=True, min_slope=0.0 if is_elementwise else None)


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
        constants = (x for x in step.args.values() if isinstance(x, torch.Tensor))
        return shapes == [step.shape] and all(x.numel() == 1 for x in constants)
    return shapes == [step.shape] and step.name in ("add", "sub", "rsub", "neg")
