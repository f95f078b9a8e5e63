"""The PyTorch baselines do the work that lipkern does, and the workload makes that work hard."""

import itertools
import math

import pytest
import torch
from compilation import is_eager
from l2_support import clip_by_svd
from oracles import compute_true_norm, project_matrix
from projection_baselines import (
    UNIT_NORM,
    list_normalization_implementations,
    list_projection_implementations,
    make_torch_normalization,
    make_torch_projection,
)
from step_baselines import STEP_IMPLEMENTATIONS, make_torch_step
from torch import nn

from lipkern._bench.lines import sum_lines
from lipkern._bench.torch_projections import make_eager_projections
from lipkern._bench.workload import METHODS, OPTIMIZERS, Workload


@pytest.fixture
def trace_only(monkeypatch):
    """The compiled implementations are traced, and their graphs run without code generation."""
    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, options, **kw: compile_function(f, backend="eager", **kw)
    )


def make_workload(p=math.inf, method="nearest", channels_last=False):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(2, 6, 3, 2, 1), nn.BatchNorm2d(6)),
        *(nn.Conv2d(6, 6, 3, padding=1, groups=2), nn.BatchNorm2d(6), nn.Flatten()),
        *(nn.Linear(54, 54), nn.Linear(54, 54)),
    )
    for batch_norm in (model[1], model[3]):
        batch_norm.running_var.uniform_(0.5, 2)
    if channels_last:
        model.to(memory_format=torch.channels_last)
    return Workload(model, torch.randn(3, 2, 5, 5), p, method)


def list_line_slices(module, p):
    """By definition, a row is an output unit, and a column an input channel's phase."""
    if p != 1 or isinstance(module, nn.BatchNorm2d):
        return [slice(i, i + 1) for i in range(len(module.weight))]
    if isinstance(module, nn.Linear):
        return [(slice(None), i) for i in range(module.in_features)]
    size, stride = len(module.weight) // module.groups, module.stride[0]
    phases = [slice(start, None, stride) for start in range(stride)]
    groups = [slice(start, start + size) for start in range(0, len(module.weight), size)]
    return list(itertools.product(groups, range(module.weight.shape[1]), phases, phases))


def project_by_bisection(line, cap):
    low, high = 0, float(line.abs().max())
    for _ in range(45):
        middle = (low + high) / 2
        low, high = (middle, high) if (line.abs() - middle).relu().sum() > cap else (low, middle)
    return line.sign() * (line.abs() - low).relu()


def compute_expected_weight(module, cap, p, method):
    weight, slices = module.weight.detach().double(), list_line_slices(module, p)
    if is_batch_norm := isinstance(module, nn.BatchNorm2d):
        norms = weight.abs() / (module.running_var + module.eps).sqrt()
    else:
        norms = [weight[index].norm(2 if p == UNIT_NORM else 1) for index in slices]
    if method == "rescale":
        return weight * min(1, cap / max(norms))
    for index, norm in zip(slices, norms, strict=True):
        if is_batch_norm or p == UNIT_NORM:
            weight[index] *= min(1, cap / norm)
        else:
            weight[index] = project_by_bisection(weight[index], cap)
    return weight


def assert_implementations_match_oracle(workload, implementations):
    pairs = zip(workload.modules, workload.caps, strict=True)
    expected = [compute_expected_weight(*pair, workload.p, workload.method) for pair in pairs]
    for implementation in implementations:
        clone = workload.clone()
        make_torch_projection(clone, implementation)()
        for actual, target in zip(clone.weights, expected, strict=True):
            assert (actual - target).abs().max() <= 2e-5 * target.abs().max(), implementation


def mark_compiled(names):
    return [pytest.param(x, marks=() if is_eager(x) else pytest.mark.extended) for x in names]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [1, math.inf, UNIT_NORM], ids=str)
def test_projections_match_the_oracle(p, method, channels_last):
    workload = make_workload(p, method, channels_last=channels_last)
    names = list_projection_implementations(workload)
    assert_implementations_match_oracle(workload, filter(is_eager, names))


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_the_command_has_every_eager_projection_except_sorting(p, method, is_dense):
    workload = Workload(nn.Linear(9, 7), None, p, method) if is_dense else make_workload(p, method)
    names = filter(is_eager, list_projection_implementations(workload))
    reset = workload.make_reset()
    torch.manual_seed(0)  # The power iteration starts from a random vector.
    calls = make_eager_projections(workload)
    assert calls.keys() == {name for name in names if "sort" not in name}
    for name, call in calls.items():
        reset()
        expected = workload.clone()
        torch.manual_seed(0)
        make_torch_projection(expected, name)()
        call()
        assert all(map(torch.equal, workload.weights, expected.weights)), name


@pytest.mark.extended
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("p", [1, math.inf, UNIT_NORM], ids=str)
def test_traced_projections_match_the_oracle(trace_only, p, method):
    workload = make_workload(p, method)
    names = list_projection_implementations(workload)
    assert_implementations_match_oracle(workload, itertools.filterfalse(is_eager, names))


@pytest.mark.extended
def test_generated_code_matches_the_oracle():
    torch.compiler.reset()
    assert_implementations_match_oracle(make_workload(), ["fixed/compiled"])


@pytest.mark.parametrize(
    "implementation", mark_compiled(["power/loop", "power/compiled", "power/graph"])
)
def test_power_iteration_reaches_the_caps(trace_only, implementation):
    workload = make_workload(2)
    reset, project = (
        workload.make_reset(),
        make_torch_projection(workload, implementation, power_iterations=2),
    )
    for _ in range(200):
        reset()
        project()
    sizes = [(5, 5), (1, 1), (3, 3), (1, 1), None, None]
    norms = [compute_true_norm(m, 2, size) for m, size in zip(workload.modules, sizes, strict=True)]
    assert norms == pytest.approx(workload.caps, rel=1e-2)


@pytest.mark.parametrize(
    ("implementation", "error"), [("eigh/batched", 1e-5), ("newton_schulz/batched", 0.02)]
)
def test_clipping_matches_the_svd(implementation, error):
    torch.manual_seed(0)
    workload = Workload(nn.Sequential(nn.Linear(40, 30), nn.Linear(30, 50)), None, 2)
    norms = [compute_true_norm(weight, 2) for weight in workload.weights]
    assert norms == pytest.approx([1.05 * cap for cap in workload.caps], rel=1e-3)
    expected = list(map(clip_by_svd, workload.weights, workload.caps))
    make_torch_projection(workload, implementation)()
    for weight, target, cap in zip(workload.weights, expected, workload.caps, strict=True):
        assert compute_true_norm(weight - target, 2) < error * cap


@pytest.mark.parametrize("p", [1, math.inf])
def test_every_line_exceeds_its_cap_and_needs_several_iterations(p):
    workload = make_workload(p)
    step, project = make_torch_step(workload, "loop"), make_torch_projection(workload, "sort/loop")
    for _ in range(200):
        project()
        step()
        for lines in workload.list_lines():
            assert (sum_lines(lines, lines.weight.abs()) > lines.cap).all()
    assert 3 <= workload.threshold_iterations <= 6


@pytest.mark.parametrize("implementation", mark_compiled(STEP_IMPLEMENTATIONS))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_steps_have_lipkerns_update_and_noise(trace_only, name, implementation):
    # Adadelta's baseline reads acc_delta after its update, which matters only in the first steps.
    workload, step_count = make_workload(), 30

    def run_lipkern(sigma):
        optimizer = (clone := workload.clone()).make_optimizer(name, sigma=0)
        optimizer.step()
        optimizer.param_groups[0]["sigma"] = sigma
        for _ in range(step_count):
            optimizer.step()
        return nn.utils.parameters_to_vector(clone.params).detach()

    baseline = workload.clone()
    step = make_torch_step(baseline, implementation, name, sigma=1e-3)
    for _ in range(step_count):
        step()
    noiseless = run_lipkern(0)
    noise = nn.utils.parameters_to_vector(baseline.params).detach() - noiseless
    expected_deviation = float((run_lipkern(1e-3) - noiseless).square().mean().sqrt())
    # With 6,000 elements, the standard error of either statistic is 1.3% of the deviation.
    assert float(noise.std()) == pytest.approx(expected_deviation, rel=0.06)
    assert abs(noise.mean()) < 0.06 * expected_deviation


@pytest.mark.parametrize("p", [UNIT_NORM, (1, 2), "fro"], ids=str)
def test_each_normalization_reaches_the_unit_sphere(trace_only, p):
    for name in list_normalization_implementations(p):
        matrices = [torch.randn(3, 5), torch.randn(3, 5).T / 10]
        expected = [project_matrix(matrix, 1.0, p, equality=True).float() for matrix in matrices]
        make_torch_normalization(matrices, p, name)()
        torch.testing.assert_close(matrices, expected)
