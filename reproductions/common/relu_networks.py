"""The small ReLU classifiers on which l2 caps are checked."""

from typing import Any

import torch
from torch import Tensor, nn

type InputShapes = dict[Any, torch.Size]


def build_classifier(*layers: nn.Module, feature_count: int) -> nn.Sequential:
    """Adds a ReLU after each of `layers`, and a last layer for ten classes."""
    body = [module for layer in layers for module in (layer, nn.ReLU())]
    return nn.Sequential(*body, nn.Flatten(), nn.Linear(feature_count, 10))


def get_input_shapes(model: nn.Module, example: Tensor) -> InputShapes:
    """Returns the input shape of each dense layer and convolution, with the batch dimension."""
    shapes: InputShapes = {}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, args: shapes.update({layer: args[0].shape}))
        for layer in model.modules()
        if isinstance(layer, (nn.Linear, nn.Conv2d))
    ]
    model(example)
    for hook in hooks:
        hook.remove()
    return shapes
