"""The host's cost of a call, and the growth of a step's time with the model."""

import pytest
from measurement import Timer
from projection_baselines import make_torch_projection
from recording import Recorder
from results import LIPKERN
from torch import nn
from workloads import (
    LINE_CASES,
    NORMS,
    build_stack,
    list_projection_baselines,
    make_capped_step,
    make_workload,
    measure_capped_step,
)

import lipkern
from lipkern._bench.workload import Workload

SCALED_MODELS = {
    "tensors": lambda factor: build_stack(250 * factor, 16),
    "size": lambda factor: nn.Linear(2048, 8192 * factor),  # Both sizes exceed the caches.
}


@pytest.mark.parametrize(("norm", "method"), LINE_CASES)
def test_host_step(timer: Timer, recorder: Recorder, norm: str, method: str) -> None:
    workload = make_workload("200_tensors", timer.device, norm, method)
    recorder.add_rows(measure_capped_step(timer, workload, {}))


@pytest.mark.parametrize(("norm", "method"), LINE_CASES)
def test_host_project(timer: Timer, recorder: Recorder, norm: str, method: str) -> None:
    workload = make_workload("48x80", timer.device, norm, method)
    weight, cap, dim = workload.weights[0], workload.caps[0], 0 if norm == "l1" else 1
    names = list_projection_baselines(timer, workload)
    calls = {name: make_torch_projection(workload, name) for name in names}
    if method == "rescale":
        calls["one_liner"] = lambda: weight.mul_(cap / weight.abs().sum(dim).max().clamp(min=cap))
    calls[LIPKERN] = lambda: lipkern.project_(weight, cap, workload.p, method=method)
    recorder.add_rows(timer.measure(calls, workload.make_reset()))


@pytest.mark.parametrize("model", ["48x80", "mlp30", "resnet50"])
def test_metrics(timer: Timer, recorder: Recorder, model: str) -> None:
    workload = make_workload(model, timer.device)
    constraint = workload.make_constraint()
    calls = {f"{LIPKERN}/project": constraint.project, f"{LIPKERN}/metrics": constraint.get_metrics}
    recorder.add_rows(timer.measure(calls, workload.make_reset(), use_graphs=False))


@pytest.mark.parametrize("norm", ["linf", "l2"])
@pytest.mark.parametrize("quantity", SCALED_MODELS)
def test_scaling(timer: Timer, recorder: Recorder, quantity: str, norm: str) -> None:
    calls = {}
    for factor in (1, 10):
        with timer.device:
            model = SCALED_MODELS[quantity](factor)
        calls[f"{LIPKERN}/{factor}x"], _ = make_capped_step(Workload(model, None, NORMS[norm]))
    recorder.add_rows(timer.measure(calls))
