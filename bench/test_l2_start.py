"""The times of a first l2 projection and of printing a constraint, beside a later projection."""

import copy

import pytest
import torch
from measurement import Timer
from recording import Recorder
from results import FIRST_PROJECTION, LIPKERN, PRINTING

import lipkern


@pytest.mark.parametrize("method", ["nearest", "rescale"])
@pytest.mark.parametrize("example", ["224 x 224", "none"])
def test_start(timer: Timer, recorder: Recorder, example: str, method: str) -> None:
    """A new ResNet-18 gets a cap of 1. Later projections find it at rest, which is the cheapest."""
    initial = pytest.importorskip("torchvision.models").resnet18().to(timer.device)
    example_input = None if example == "none" else torch.zeros(1, 3, 224, 224)
    constraints = []

    def start_constraint() -> None:
        model = copy.deepcopy(initial)
        constraints[:] = [
            lipkern.Constraint(model, 1.0, 2, method=method, example_input=example_input)
        ]
        constraints[0].project()

    calls = {
        FIRST_PROJECTION: start_constraint,
        LIPKERN: lambda: constraints[0].project(),
        PRINTING: lambda: str(constraints[0]),
    }
    recorder.add_rows(timer.measure(calls, time_factor=0, use_graphs=False))
