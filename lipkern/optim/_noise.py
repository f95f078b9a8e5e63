"""Parameter groups that select the layers that get noise."""

import math
from typing import Any

from torch import nn

from .._core.rule_config import UNIT_INTERVAL, check_number


def layer_langevin(model: nn.Module, fraction: float) -> list[dict[str, Any]]:
    """Parameter groups in which only the first `fraction` of the layers get noise.

    A layer is a module that owns trainable parameters, and the order is that of registration. The
    count is rounded down, but is at least one if `fraction > 0`. This is the Layer Langevin method
    of Bras, "Langevin algorithms for very deep Neural Networks".

    >>> noisy, rest = layer_langevin(nn.Sequential(*(nn.Linear(2, 2) for _ in range(10))), 0.3)
    >>> len(noisy["params"]), len(rest["params"]), rest["sigma"]
    (6, 14, 0.0)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    check_number("fraction", fraction, UNIT_INTERVAL)
    layers: dict[str, list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            layer_name = name.rpartition(".")[0].partition("parametrizations.")[0].rstrip(".")
            layers.setdefault(layer_name, []).append(parameter)
    if not layers:
        raise ValueError("the model has no trainable parameters")

    # The offset compensates for binary rounding: 0.58 * 50 is 28.999999999999996.
    noisy_count = max(math.floor(fraction * len(layers) + 1e-9), fraction > 0)
    layer_parameters = list(layers.values())
    groups: list[dict[str, Any]] = [
        {"params": [p for layer in layer_parameters[:noisy_count] for p in layer]},
        {"params": [p for layer in layer_parameters[noisy_count:] for p in layer], "sigma": 0.0},
    ]
    return [group for group in groups if group["params"]]
