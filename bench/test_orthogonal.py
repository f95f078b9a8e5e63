"""The time that keeping a model orthogonal adds to a training step, in each library."""

import functools
import importlib.util
import itertools
from collections.abc import Callable

import pytest
import torch
from measurement import Timer
from recording import Recorder
from results import LIPKERN, PLAIN
from torch import nn
from torch.nn.utils import parametrizations

import lipkern

# A layer is its inputs and outputs, and for a convolution its kernel size and stride.
MODELS = {
    "dense64": [(64, 64)],
    "dense256": [(256, 256)],
    "dense784to256": [(784, 256)],
    "dense1024": [(1024, 1024)],
    "conv8": [(8, 8, 3, 1)],
    "conv32": [(32, 32, 3, 1)],
    "conv128": [(128, 128, 3, 1)],
    "conv256": [(256, 256, 3, 1)],
    "strided64to128": [(64, 128, 3, 2)],
    "cnn": [(1, 8, 2, 2), (8, 8, 3, 1), (8, 32, 2, 2), (32, 32, 3, 1), (1568, 256)],
}
BATCH_COUNT = 16


def build_layers(model: str, linear: Callable, convolution: Callable) -> nn.ModuleList:
    return nn.ModuleList(
        convolution(*x, padding=(x[2] - 1) // 2, padding_mode="zeros") if x[2:] else linear(*x)
        for x in MODELS[model]
    )


def build_orthogonium(model: str) -> nn.ModuleList:
    from orthogonium.layers import AdaptiveOrthoConv2d, OrthoLinear

    return build_layers(model, OrthoLinear, AdaptiveOrthoConv2d)


def build_parametrized(model: str) -> nn.ModuleList:
    return nn.ModuleList(
        map(parametrizations.orthogonal, build_layers(model, nn.Linear, nn.Conv2d))
    )


def create_step(
    model: str, layers: nn.ModuleList, timer: Timer, is_constrained: bool = False
) -> Callable:
    """Adam at its default rate fits random targets. Small batches expose the added time."""
    layers.to(timer.device)
    optimizer = torch.optim.Adam(
        layers.parameters(), fused=True, capturable=timer.device.type == "cuda"
    )
    if is_constrained:
        (constraint := lipkern.Constraint(layers, 1.0, 2, equality=True)).project()
        constraint.attach(optimizer)
    shapes = [(1, x[0], 4, 4) if x[2:] else (8, x[0]) for x in MODELS[model]]
    inputs = [[torch.randn(x, device=timer.device) for x in shapes] for _ in range(BATCH_COUNT)]
    with torch.no_grad():
        targets = [
            [torch.randn_like(f(x)) for f, x in zip(layers, xs, strict=True)] for xs in inputs
        ]
    batches = itertools.cycle(zip(inputs, targets, strict=True))

    def run_step() -> None:
        optimizer.zero_grad()
        triples = zip(layers, *next(batches), strict=True)
        sum(nn.functional.mse_loss(layer(x), y) for layer, x, y in triples).backward()
        optimizer.step()

    return run_step


@pytest.mark.parametrize("model", MODELS)
def test_orthogonal(timer: Timer, recorder: Recorder, model: str) -> None:
    """torch's parametrisation has no orthogonal convolution."""
    baselines = (
        {"orthogonium": build_orthogonium} if importlib.util.find_spec("orthogonium") else {}
    )
    if all(len(layer) == 2 for layer in MODELS[model]):
        baselines["parametrization"] = build_parametrized
    build_plain = functools.partial(build_layers, model, nn.Linear, nn.Conv2d)
    calls = {
        PLAIN: create_step(model, build_plain(), timer),
        LIPKERN: create_step(model, build_plain(), timer, is_constrained=True),
    }
    calls |= {
        name: create_step(model, baselines[name](model), timer)
        for name in timer.select_baselines(baselines)
    }
    for _ in range(
        0 if timer.is_disabled else 10
    ):  # A convolution's error takes some steps to build up.
        calls[LIPKERN]()
    recorder.add_rows(timer.measure(calls, time_factor=2))
