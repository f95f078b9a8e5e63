"""Gains of activations with options, softmax and normalisation."""

import math
from typing import Any

import torch

from ..graph import NoBoundError, Step
from ..rounding import compute_ones_norm, round_up


def _compute_max_abs(value: Any) -> float:
    return torch.as_tensor(value, dtype=torch.float64).abs().max().item()


def bound_leaky_relu(args: dict[str, Any]) -> float:
    return max(1.0, _compute_max_abs(args.get("negative_slope", args.get("weight"))))


def bound_rrelu(args: dict[str, Any]) -> float:
    if args["training"]:
        raise NoBoundError("it is random, even in eval mode")
    return max(1.0, abs(args["lower"]), abs(args["upper"]))


def bound_elu(args: dict[str, Any]) -> float:
    alpha, scale = args["alpha"], args.get("scale", 1)
    rate = args.get("input_scale", 1)
    if rate < 0:
        raise NoBoundError("with a negative input_scale it grows exponentially")
    return round_up(abs(scale) * max(1, abs(alpha) * rate))


def bound_celu(args: dict[str, Any]) -> float:
    if args["alpha"] < 0:
        raise NoBoundError("with a negative alpha it grows exponentially")
    return 1.0


def bound_gelu(args: dict[str, Any]) -> float:
    return 1.128994 if args["approximate"] == "tanh" else 1.128905


def bound_softplus(args: dict[str, Any]) -> float:
    # At the default threshold the jump is 2e-9 of a value of 20, which counts as rounding.
    if args["threshold"] < 20:
        raise NoBoundError("it jumps at its threshold, unless that is at least 20")
    return 1.0


def bound_threshold(args: dict[str, Any]) -> float:
    if args["threshold"] != args["value"]:
        raise NoBoundError("it jumps at its threshold, unless its value equals that")
    return 1.0


def bound_log_softmax(step: Step, p: float) -> float:
    classes = step.shape[step.args["dim"]] if step.shape else 1
    return {1: max(1.0, classes - 1.0), 2: compute_ones_norm(classes, 2), math.inf: 2.0}[p]


def bound_normalization(step: Step, p: float) -> float:
    """Layer, group and instance norm, whose slope is largest on a constant input."""
    args = step.args
    if args["eps"] <= 0:
        raise NoBoundError("it is bounded only if eps is positive")
    gamma = 1.0 if args["weight"] is None else args["weight"]
    if args.get("use_input_stats") is False:  # a fixed scale for each channel
        return round_up(
            _compute_max_abs(gamma / (args["running_var"].double() + args["eps"]).sqrt())
        )
    if step.name == "layer_norm":
        size = math.prod(args["normalized_shape"])
    else:
        size = step.shape[1:].numel() // args.get("num_groups", step.shape[1])
    norm_factor = 1.0 if p == 2 else min(math.sqrt(size), 2 + 0.385 * math.sqrt(size))
    return round_up(_compute_max_abs(gamma) * norm_factor / math.sqrt(args["eps"]))
