"""Slopes of activations with options, and the gain of log-softmax."""

import math
from typing import Any

import torch

from ..graph import NoBoundError, Step
from ..rounding import compute_ones_norm, round_up
from ..weights import compute_max_abs
from .base import SlopeBounds

SILU_SLOPES = (-0.099840, 1.099840)


def bound_leaky_relu(args: dict[str, Any]) -> SlopeBounds:
    """Also bounds PReLU and RReLU, which differ only in their slopes below zero."""
    if args.get("training"):
        raise NoBoundError("it is random, even in eval mode")
    value = [args["lower"], args["upper"]] if "lower" in args else args.get("negative_slope")
    slopes = torch.as_tensor(args.get("weight", value), dtype=torch.float64)
    return min(0.0, slopes.min().item()), max(1.0, compute_max_abs(slopes))


def bound_elu(args: dict[str, Any]) -> SlopeBounds:
    alpha, scale, rate = args["alpha"], args["scale"], args["input_scale"]
    if rate < 0:
        raise NoBoundError("with a negative input_scale it grows exponentially")
    min_slope = 0.0 if min(alpha, scale) >= 0 else None
    return min_slope, round_up(abs(scale) * max(1, abs(alpha) * rate))


def bound_celu(args: dict[str, Any]) -> SlopeBounds:
    if args["alpha"] < 0:
        raise NoBoundError("with a negative alpha it grows exponentially")
    return 0.0, 1.0


def bound_gelu(args: dict[str, Any]) -> SlopeBounds:
    return -0.128994, 1.128994 if args["approximate"] == "tanh" else 1.128905


def bound_softplus(args: dict[str, Any]) -> SlopeBounds:
    # At the default threshold the jump is 2e-9 of a value of 20, which counts as rounding.
    if args["threshold"] < 20:
        raise NoBoundError("it jumps at its threshold, unless that is at least 20")
    return 0.0, 1.0


def bound_threshold(args: dict[str, Any]) -> SlopeBounds:
    if args["threshold"] != args["value"]:
        raise NoBoundError("it jumps at its threshold, unless its value equals that")
    return 0.0, 1.0


def bound_log_softmax(step: Step, p: float) -> float:
    classes = step.shape[step.args["dim"]] if step.shape else 1
    return {1: max(1.0, classes - 1.0), 2: compute_ones_norm(classes, 2), math.inf: 2.0}[p]
