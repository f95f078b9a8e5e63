"""The l2 projections: rescaling, clipping, and their share of a training step."""

import functools

import pytest
import torch
import torch.nn.functional as F
from measurement import Timer
from projection_baselines import make_torch_projection
from recording import Recorder
from results import FIRST_PROJECTION, LIPKERN, PLAIN
from torch import nn
from workloads import DEFAULT_MODELS, list_projection_baselines, make_workload, measure_projection

import lipkern
from lipkern._bench.models import MODELS
from lipkern._bench.timing import time_round


@pytest.mark.parametrize(("tolerance", "loop_iterations"), [(0.02, 31), (0.02, 4), (1, 4)])
@pytest.mark.parametrize("model", DEFAULT_MODELS)
def test_l2(
    timer: Timer, recorder: Recorder, model: str, tolerance: float, loop_iterations: int
) -> None:
    """Compares the default and the largest tolerance with loops of many and few iterations."""
    workload = make_workload(model, timer.device, "l2", "rescale")
    constraint = workload.make_constraint(tolerance=tolerance, iterations=4)
    calls = {
        name: make_torch_projection(workload, name, loop_iterations)
        for name in list_projection_baselines(timer, workload)
        # A graph of every layer's 31 iterations takes too long to compile.
        if loop_iterations == 4 or "graph" not in name
    }
    recorder.add_rows(timer.measure(calls | {LIPKERN: constraint.project}, workload.make_reset()))


@pytest.mark.parametrize("model", ["mlp30", "mlp256", "mlp1024", "gpt2"])
def test_clipping(timer: Timer, recorder: Recorder, model: str) -> None:
    recorder.add_rows(measure_projection(timer, model, "l2", "nearest"))


@pytest.mark.parametrize("model", ["mnist_net", "resnet20", "vgg19", "wrn16_10"])
def test_training(timer: Timer, recorder: Recorder, model: str) -> None:
    """Adam at 1e-4 trains on random images under a cap of 2, which binds from the start."""
    (build, shape), device = MODELS[model], timer.device
    network = build().to(device)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    optimizer = lipkern.optim.LangevinAdam(network.parameters(), lr=1e-4, sigma=0)
    example = torch.zeros(1, *shape[1:], device=device)
    constraint = lipkern.Constraint(network, 2.0, 2, example_input=example)
    first_seconds = time_round(constraint.project, device)

    def run_step() -> None:
        optimizer.zero_grad()
        labels = torch.randint(10, shape[:1], device=device)
        F.cross_entropy(network(torch.randn(shape, device=device)), labels).backward()
        optimizer.step()

    def project(tolerance: float) -> None:
        constraint.tolerance = tolerance
        constraint.project()

    calls = {
        PLAIN: run_step,
        f"{LIPKERN}/tolerance=0.02": functools.partial(project, 0.02),
        f"{PLAIN}/repeat": run_step,
        f"{LIPKERN}/tolerance=0.2": functools.partial(project, 0.2),
    }
    # With one call in a turn, each projection follows exactly one step.
    (row,) = timer.measure(calls, time_factor=0, use_graphs=False)
    row.samples[PLAIN] += row.samples.pop(f"{PLAIN}/repeat")
    row.samples[FIRST_PROJECTION] = [first_seconds]
    recorder.add_rows([row])
