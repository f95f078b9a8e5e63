"""Finds the dense layer that produces a classifier's logits."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from .ellipsoid import Ellipsoid
from .graph import Graph, Step
from .radii import ClassVectors
from .rounding import round_up_to_float
from .rules import Affine, Gains
from .rules.arithmetic import is_scalar_multiple


class Head(NamedTuple):
    """Up to a constant, differences of logits are those of `weights` times `source`, scaled."""

    source: Step
    weights: list[Tensor]
    """A dense layer's matrix, then the diagonals of any batch norms."""
    gains: list[float]
    """Bounds on the absolute values of scalar factors."""


def find_head(graph: Graph, rules: Mapping[Step, Gains | Affine]) -> Head | None:
    if len(graph.outputs) != 1:
        return None
    step = graph.outputs[0]
    gains: list[float] = []
    weights: list[Tensor] = []
    while (rule := rules.get(step)) is not None:
        if isinstance(rule, Affine):
            if not rule.acts_on_last_axis:
                break
            step, weights = rule.source, [rule.layer.weight, *weights]
            if weights[0].dim() == 2:
                return Head(step, weights, gains)
        elif len(rule.terms) != 1:
            break
        elif is_scalar_multiple(step):
            step, gain = rule.terms[0]
            gains.append(gain)
        elif _is_log_softmax_of_classes(step) and not weights:  # It shifts all logits equally.
            step = rule.terms[0][0]
        else:
            break
    return None


def _is_log_softmax_of_classes(step: Step) -> bool:
    return step.name == "log_softmax" and step.args["dim"] in (-1, len(step.shape) - 1)


def compute_class_vectors(head: Head, features: Ellipsoid, p: float) -> ClassVectors | None:
    """`features` encloses the change of `head.source`. Outside ℓ2 it must have no factor."""
    logits = functools.reduce(Ellipsoid.scale, head.gains, features)
    logits = functools.reduce(Ellipsoid.multiply, head.weights, logits)
    if logits.factor is None:  # A weight is zero.
        return None
    return ClassVectors(logits.factor, logits.error, round_up_to_float(logits.radius), p)
