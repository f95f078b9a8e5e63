"""Langevin Adam's step: with caps, on spheres, with noise alone, and with none of these."""

import itertools

import pytest
from measurement import Timer
from projection_baselines import (
    list_normalization_implementations,
    make_torch_normalization,
    make_torch_projection,
)
from recording import Recorder
from results import BARE_ADAM, LIPKERN, UNTRANSPOSED
from step_baselines import make_torch_step
from workloads import (
    DEFAULT_MODELS,
    MODEL_LINE_CASES,
    SPHERE_NORMS,
    assert_caps_bind,
    make_bare_adam,
    make_capped_step,
    make_workload,
    measure_capped_step,
    measure_noise,
    measure_projection,
)

import lipkern
from lipkern._bench.timing import chain_calls
from lipkern._bench.workload import METHODS


@pytest.mark.parametrize(("model", "norm", "method"), MODEL_LINE_CASES)
def test_step(timer: Timer, recorder: Recorder, model: str, norm: str, method: str) -> None:
    """The baselines are the fastest noisy step, followed by each of the two fastest projections."""
    steps, projections = measure_noise(timer, model), measure_projection(timer, model, norm, method)
    pairs = dict.fromkeys(
        pair
        for step, projection in zip(steps, projections, strict=True)
        for pair in itertools.product(step.rank_baselines()[:1], projection.rank_baselines()[:2])
    )
    workload, baselines = make_workload(model, timer.device, norm, method), {}
    for step, projection in pairs:
        clone = workload.clone()
        baselines[f"{step} + {projection}"] = chain_calls(
            make_torch_step(clone, step), make_torch_projection(clone, projection)
        )
    rows = measure_capped_step(timer, workload, baselines)
    for row, *sources in zip(rows, steps, projections, strict=True):
        for source in sources:
            row.omitted |= source.omitted
    recorder.add_rows(rows, name_by_rank=True)


@pytest.mark.parametrize("model", DEFAULT_MODELS)
def test_noise(timer: Timer, recorder: Recorder, model: str) -> None:
    recorder.add_rows(measure_noise(timer, model))


@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize("model", DEFAULT_MODELS)
def test_noiseless(timer: Timer, recorder: Recorder, model: str, optimizer: str) -> None:
    workload = make_workload(model, timer.device)
    calls = {
        "fused": make_torch_step(workload.clone(), "loop", optimizer, sigma=0),
        LIPKERN: workload.make_optimizer(optimizer, sigma=0).step,
    }
    recorder.add_rows(timer.measure(calls))


@pytest.mark.parametrize("norm", SPHERE_NORMS)
@pytest.mark.parametrize("model", ["mlp30", "gpt2", "gpt2_conv1d"])
def test_sphere(timer: Timer, recorder: Recorder, model: str, norm: str) -> None:
    """Unit rows, columns or matrices without noise, against fused Adam and then a normalisation."""
    if model == "gpt2_conv1d":
        pytest.importorskip("transformers")
    workload, p, calls = make_workload(model, timer.device), SPHERE_NORMS[norm], {}
    for name in timer.select_baselines(list_normalization_implementations(p)):
        clone = workload.clone()
        calls[name] = chain_calls(
            make_torch_step(clone, "loop", sigma=0),
            make_torch_normalization(clone.weights, p, name),
        )
    calls[BARE_ADAM] = make_bare_adam(workload)
    optimizer = workload.make_optimizer(sigma=0)
    lipkern.project_(workload.weights, 1.0, p, equality=True)
    constraint = lipkern.Constraint(workload.model, 1.0, p, equality=True)
    constraint.attach(optimizer)
    rows = timer.measure(calls | {LIPKERN: optimizer.step}, time_factor=3)
    assert_caps_bind(constraint)
    recorder.add_rows(rows)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("run", ["worst_case", "fine_tuning"])
def test_transposed(timer: Timer, recorder: Recorder, run: str, method: str) -> None:
    """Compares with the same matrices in `nn.Linear`, whose l-infinity lines are contiguous."""
    pytest.importorskip("transformers")
    calls, constraints = {}, []
    for name, model in ((LIPKERN, "gpt2_conv1d"), (UNTRANSPOSED, "gpt2")):
        if run == "fine_tuning":  # No noise, and small steps: only the largest lines exceed a cap.
            workload = make_workload(model, timer.device)
            optimizer = lipkern.optim.LangevinAdam(workload.params, lr=1e-5, sigma=0)
            constraint = lipkern.Constraint(
                workload.model, 1.0, workload.p, method=method, relative=True
            )
            constraint.attach(optimizer)
            calls[name] = optimizer.step
        else:
            workload = make_workload(model, timer.device, "linf", method)
            calls[name], constraint = make_capped_step(workload)
        constraints.append(constraint)
    rows = timer.measure(calls | {BARE_ADAM: make_bare_adam(workload)}, time_factor=3)
    for constraint in constraints:
        assert_caps_bind(constraint)
    recorder.add_rows(rows)
