"""Result types and shared helpers of the rules."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._core.geometry import Layer
from ..graph import IDENTITY_OPS, NoBoundError, Step
from ..rounding import compute_ones_norm, round_up

SPLIT_OPS = ("split", "split_with_sizes", "unbind")
# These keep every element, in row-major order.
VIEW_OPS = (
    *("view", "_unsafe_view", "reshape", "flatten", "squeeze", "unsqueeze", "alias", "clone"),
    *IDENTITY_OPS,
)


class Gains(NamedTuple):
    """‖Δ result‖ is at most the ℓ`order` norm of gain · ‖Δ source‖ over `terms`.

    A source is an operand, or an earlier step if the result ends a pattern of several operations.
    """

    terms: list[tuple[Step, float]]
    order: float = 1
    """It is 1 for a sum, and p if each element of the result follows one operand."""
    min_slope: float | None = None
    """A lower bound on the slope, if the step is an elementwise function of its only source."""
    alternative: "Gains | None" = None
    """Another bound on the same sources. The smaller of the two applies."""

    @property
    def sources(self) -> list[Step]:
        return [source for source, _ in self.terms]


class Affine(NamedTuple):
    """The result is a layer applied to `source`, plus a constant."""

    source: Step
    layer: Layer
    channels_first: bool
    """The result's axis 1 is the layer's output channels, where a batch norm expects them."""
    axis: int | None
    """The negative index of the channels' axis, or None if a vector's product removes that axis."""

    @property
    def sources(self) -> list[Step]:
        return [self.source]

    @property
    def acts_on_last_axis(self) -> bool:
        """A matrix, dense or diagonal, multiplies each vector along the last axis."""
        return self.axis == -1


type Rule = Callable[[Step, float], Gains | Affine]
type SlopeBounds = tuple[float | None, float]
"""A lower bound on f', or None if it is no use to a chain, and an upper bound on |f'|."""


def get_only_operand(step: Step, name: str | None = None) -> Step:
    """The argument `name`, by default the first, when no other depends on the model's input."""
    name = name or next(iter(step.args))
    if step.operands != [step.args[name]]:
        raise NoBoundError(f"it is bounded only if nothing but its '{name}' depends on the input")
    return step.args[name]


def make_unary_rule(gain: Callable[[Step, float], float] | float) -> Rule:
    def rule(step: Step, p: float) -> Gains:
        operand = get_only_operand(step)
        return Gains([(operand, gain(step, p) if callable(gain) else gain)])

    return rule


def make_pointwise_rule(slopes: Callable[[dict[str, Any]], SlopeBounds] | SlopeBounds) -> Rule:
    """`slopes` may be a function of the operation's arguments."""

    def rule(step: Step, p: float) -> Gains:
        operand = get_only_operand(step)
        min_slope, max_slope = slopes(step.args) if callable(slopes) else slopes
        terms = [(operand, max_slope * compute_broadcast_gain(operand, step, p))]
        return Gains(terms, min_slope=min_slope if operand.shape == step.shape else None)

    return rule


def make_unsupported_rule(reason: str) -> Rule:
    def rule(step: Step, p: float) -> Gains:
        raise NoBoundError(reason)

    return rule


def compute_broadcast_gain(operand: Step, result: Step, p: float, factor: Any = None) -> float:
    """The norm of broadcasting `operand` to the result's shape and multiplying by `factor`."""
    if factor is None:
        return compute_ones_norm(result.shape.numel() // operand.shape.numel(), p)
    sizes = torch.as_tensor(factor, dtype=torch.float64).abs()
    largest = sizes.max().item()
    if p == math.inf or operand.shape == result.shape or not 0 < largest < math.inf:
        return largest
    powers = ((sizes / largest) ** p).expand(result.shape).sum_to_size(operand.shape)
    return round_up(largest * powers.max().item() ** (1 / p))
