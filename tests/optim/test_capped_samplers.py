"""Samplers under an attached constraint, whose density is the truncated one."""

import copy
import functools
import math

import pytest
import torch
from oracles import randomize_parameters
from support import (
    COLUMN_NORMS,
    INF,
    LAYOUTS,
    SAMPLERS,
    TWO_TO_INF,
    assert_same,
    assert_unchanged,
    best_backends,
    every_fused_norm,
    every_line_norm,
    every_method,
    every_sampler,
    make_sampler,
    make_small_model,
    randn,
    run_steps,
    set_gradients,
    take_snapshot,
)
from torch import nn

from lipkern import Constraint, project_
from lipkern.optim import SGHMC, SGLD, LangevinAdam


def get_line_norms(lines, p):
    return torch.linalg.vector_norm(lines, 2 if isinstance(p, tuple) else 1, dim=-1)


def list_moments(lines, p):
    """The mean, and the mean square of the first weight, of the last and of the line's norm."""
    squares = torch.stack([lines[:, 0], lines[:, -1], get_line_norms(lines, p)]).square()
    return [lines[:, 0].mean().item(), *squares.mean(1).tolist()]


def get_gaussian(length):
    """The mean and the precision of each weight, which differ along the line."""
    return torch.linspace(0.8, 0, length), torch.linspace(3, 1, length)


@functools.cache
def compute_expected_moments(length, squares):
    """By rejection sampling, from the uniform density on the unit ball."""
    generator, (mean, precision) = torch.Generator().manual_seed(0), get_gaussian(length)
    if squares:
        points = torch.randn(400_000, length + 2, generator=generator)
        points = points / points.norm(dim=1, keepdim=True)
    else:
        points = torch.empty(400_000, length + 1).exponential_(generator=generator)
        signs = torch.randn(points.shape, generator=generator).sign()
        points = signs * points / points.sum(1, keepdim=True)
    points = points[:, :length]
    density = (-(precision * (points - mean) ** 2).sum(1) / 2).exp()
    is_accepted = torch.rand(len(points), generator=generator) * density.max() < density
    return list_moments(points[is_accepted], TWO_TO_INF if squares else 1)


def sample_lines(name, p, length, dtype=torch.float32, **options):
    """Runs 4,000 chains under a cap of 1, and returns their samples after a burn-in."""
    layer = nn.Linear(
        *((4000, length) if p in COLUMN_NORMS else (length, 4000)), bias=False, dtype=dtype
    )
    lines, (mean, precision) = layer.weight.detach(), get_gaussian(length)
    lines, samples = lines.T if p in COLUMN_NORMS else lines, []
    lines.zero_()
    # As without a cap, SGLD's bias is proportional to lr over the density's variance.
    lr = (
        0.01
        if name == "SGHMC"
        else 0.05 * compute_expected_moments(length, isinstance(p, tuple))[2]
    )
    lr *= 2 if name == "pSGLD" else 1  # Its P is from 0.3 to 2.
    sampler = SAMPLERS[name](layer.parameters(), lr, temperature=1.0, seed=3, **options)
    Constraint(layer, 1.0, p).attach(sampler)
    for step in range(400):
        grad = (precision * (lines - mean)).to(dtype)
        layer.weight.grad = grad.T.contiguous() if p in COLUMN_NORMS else grad
        sampler.step()
        if step >= 160 and step % 4 == 0:
            samples.append(lines.float().clone())
    return torch.cat(samples)


@every_sampler
@every_line_norm
@pytest.mark.parametrize("length", [1, 3, 8])
def test_the_moments_are_those_of_the_truncated_gaussian(name, p, length):
    options = {"warmup_steps": 60, "alpha": 0.9, "eps": 0.3} if name == "pSGLD" else {}
    samples = sample_lines(name, p, length, **options)
    mean, *squares = list_moments(samples, p)
    expected_mean, *expected_squares = compute_expected_moments(length, isinstance(p, tuple))
    assert squares == pytest.approx(expected_squares, rel=0.03)
    assert mean == pytest.approx(expected_mean, abs=0.03 * expected_squares[0] ** 0.5)
    norms = get_line_norms(samples.double(), p)
    assert norms.max() <= 1
    assert (norms > 1 - 1e-4).double().mean() < 2e-4 * length


@pytest.mark.parametrize("name", ["SGLD", "SGHMC"])
def test_a_16_bit_chain_has_the_same_moments(name):
    samples = sample_lines(name, INF, 3, torch.bfloat16)
    assert list_moments(samples, INF) == pytest.approx(compute_expected_moments(3, False), rel=0.03)
    assert get_line_norms(samples, INF).max() <= 1


@pytest.mark.parametrize("sampler_type", [SGLD, SGHMC])
def test_a_standard_gaussian_within_a_cap_of_1_on_each_weight(sampler_type):
    layer, variances = nn.Linear(1, 4000, bias=False), []
    sampler = sampler_type(layer.parameters(), lr=0.01, temperature=1.0, seed=0)
    Constraint(layer, 1.0, INF).attach(sampler)
    for _ in range(300):
        layer.weight.grad = layer.weight.detach().clone()
        sampler.step()
        variances.append(layer.weight.detach().square().mean())
    assert torch.stack(variances[100:]).mean().item() == pytest.approx(0.291, rel=0.02)


def make_line_model():
    """Each layer has lines of several lengths, strides or blocks in some norm."""
    layers = [
        nn.Conv2d(4, 6, 3, stride=2, groups=2),
        nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2),
        nn.Conv1d(3, 3, 2, groups=3),
        nn.BatchNorm1d(5),
        nn.GRUCell(3, 2),
        nn.Linear(37, 3),
    ]
    model = randomize_parameters(nn.Sequential(*layers))
    model[3].running_var.copy_(torch.linspace(0.5, 2, 5))
    return model


def run_capped_steps(model, name, p, method="nearest"):
    """Starts well within the caps, so that a large step is reflected several times."""
    constraint = Constraint(model, 0.5, p, method="rescale")
    constraint.project()
    sampler = make_sampler(name, model.parameters(), lr=0.02, temperature=4.0)
    constraint = Constraint(model, 0.6, p, method=method)
    constraint.attach(sampler)
    run_steps(sampler, 2)
    assert max(constraint.norms().values()) <= 0.6
    states = [list(state.values()) for state in sampler.state.values()]
    return [[x.detach().cpu() for x in each] for each in (model.parameters(), *states)], constraint


@every_sampler
@every_fused_norm
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "transposed", "sliced"])
def test_every_back_end_and_layout_agrees_with_the_reference(device, use_backend, name, p, layout):
    def run(device):
        model = make_line_model().to(device, torch.float64)
        if p == "fro":  # It has no reflection for gains.
            model[3] = nn.Identity()
        for layer in (model[0], model[1], model[5]):
            layer.weight.data = LAYOUTS[layout](layer.weight.data)
        return run_capped_steps(model, name, p)

    actual, constraint = run(device)
    assert (constraint.get_metrics().hit_rates > 0).sum() >= 4
    # The back ends' noise differs by float32's rounding, which each reflection amplifies.
    torch.testing.assert_close(actual, run(use_backend("reference"))[0], rtol=0, atol=1e-3)


@every_fused_norm
@every_method
def test_the_metrics_report_what_the_update_reached(device, p, method):
    capped = randomize_parameters(nn.Linear(6, 6)).to(device)
    project_(capped, 0.99, p, method="rescale")
    free, constraint = copy.deepcopy(capped), Constraint(capped, 1.0, p, method=method)
    constraint.attach(sampler := make_sampler("SGHMC", capped.parameters(), temperature=100.0))
    run_steps(sampler, 1)
    run_steps(make_sampler("SGHMC", free.parameters(), temperature=100.0), 1)
    metrics = constraint.get_metrics()
    assert metrics.norms.item() == pytest.approx(Constraint(free, 1.0, p).norms()[""], rel=1e-6)
    assert metrics.norms.item() > 1 > constraint.norms()[""] + 1e-4
    assert metrics.hit_rates.item() == 1


@every_sampler
def test_a_chain_leaves_the_sparse_weights_of_a_projection(device, name):
    layer = randomize_parameters(nn.Linear(300, 8, bias=False)).to(device)
    sampler = SAMPLERS[name](layer.parameters(), 1e-7, temperature=1.0, seed=0)
    Constraint(layer, 1.0, INF).attach(sampler)
    layer.weight.grad = torch.zeros_like(layer.weight)
    sampler.step()
    assert (layer.weight == 0).float().mean() > 0.5
    for _ in range(4):
        sampler.step()
    gaps = 1 - layer.weight.double().abs().sum(1)
    assert (layer.weight != 0).all()
    assert gaps.min() >= 0 and 3e-5 < gaps.median() < 0.01


def test_a_huge_step_ends_within_the_cap(device):
    layer = nn.Linear(20, 3, bias=False, device=device)
    sampler = SGHMC(layer.parameters(), 1e8, temperature=1.0, seed=0)
    (constraint := Constraint(layer, 10.0, INF)).attach(sampler)
    run_steps(sampler, 2)
    assert 9 < constraint.norms()[""] <= 10


@every_sampler
def test_a_temperature_of_0_reaches_the_constrained_minimum(name):
    layer, target = nn.Linear(3, 1, bias=False), torch.tensor([[2.0, 0.5, 0.0]])
    sampler = SAMPLERS[name](layer.parameters(), 0.05, temperature=0.0)
    Constraint(layer, 1.0, INF).attach(sampler)
    for _ in range(200):
        layer.weight.grad = layer.weight.detach() - target
        sampler.step()
    assert layer.weight[0].tolist() == pytest.approx([1, 0, 0], abs=1e-3)


@pytest.mark.parametrize("sampler_type", [SGLD, SGHMC])
@pytest.mark.parametrize("p", [INF, TWO_TO_INF], ids=str)
def test_a_cold_chain_stays_at_the_constrained_minimum(device, sampler_type, p):
    layer, target = nn.Linear(128, 2, bias=False, device=device), randn(2, 128, device=device)
    project_(expected := target.clone(), 1.0, p)
    layer.weight.data.copy_(expected)
    sampler = sampler_type(layer.parameters(), 1e-3, temperature=1e-8, seed=0)
    Constraint(layer, 1.0, p).attach(sampler)
    for _ in range(60):
        layer.weight.grad = layer.weight.detach() - target
        sampler.step()
    torch.testing.assert_close(layer.weight.detach(), expected, rtol=0, atol=3e-4)


@best_backends
@every_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_capped_run_is_bit_identical(device, name, dtype):
    def create_parts():
        model = make_small_model(device, dtype)
        sampler, constraint = make_sampler(name, model.parameters()), Constraint(model, 0.25, INF)
        constraint.attach(sampler)
        return model, sampler, constraint

    parts, resumed = create_parts(), create_parts()
    run_steps(parts[1], 3)
    for part, saved in zip(resumed, take_snapshot(*parts), strict=True):
        part.load_state_dict(saved)
    run_steps(parts[1], [3, 4]), run_steps(resumed[1], [3, 4])
    assert_same(take_snapshot(*resumed), take_snapshot(*parts))


def test_a_tied_weight_is_reflected_once_at_its_tightest_cap():
    def run(caps):
        model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in caps))
        model[0].weight.data = randn(4, 4) / 20
        for layer in model:
            layer.weight = model[0].weight
        sampler = make_sampler("SGHMC", model.parameters(), temperature=10.0)
        Constraint(model, {str(i): cap for i, cap in enumerate(caps)}, INF).attach(sampler)
        return run_steps(sampler, 3)

    assert_same(run([0.6, 0.5, 0.7]), run([0.5]))


def test_a_subclass_is_reflected_and_a_detached_sampler_is_not():
    class Subclass(SGHMC):
        def step(self):
            return super().step()

    def run(sampler_type, is_attached=True, cap=0.5):
        layer = nn.Linear(4, 4, bias=False)
        layer.weight.data = randn(4, 4) / 20
        sampler = sampler_type(layer.parameters(), 0.01, temperature=10.0, seed=0)
        handle = Constraint(layer, cap, INF).attach(sampler)
        if not is_attached:
            handle.remove()
        return run_steps(sampler, 3)

    assert_same(run(Subclass), run(SGHMC))
    assert_same(run(SGHMC, is_attached=False), run(SGHMC, cap=math.inf))


def make_transposed_tie():
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    ("create_model", "p", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(3, 3)), 2, "layer '0', since no reflection .* p=2"),
        (lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), 1, "lines overlap"),
        (lambda: nn.BatchNorm1d(3), "fro", "gains with p='fro'"),
        (make_transposed_tie, INF, "layer '1', since its weight is also that of '0'"),
    ],
)
def test_attach_refuses_a_cap_without_a_reflection(create_model, p, message):
    model = create_model()
    sampler = make_sampler("SGLD", model.parameters())
    constraint = Constraint(model, {"*weight": 0.01}, p)
    with pytest.raises(ValueError, match=message.replace("'0'", "'0.*'").replace("'1'", "'1.*'")):
        constraint.attach(sampler)
    run_steps(sampler, 1)
    assert min(constraint.norms().values()) > 0.01


@every_fused_norm
def test_attach_refuses_an_equality(p):
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="equality=True leaves no interior"):
        Constraint(layer, 1.0, p, equality=True).attach(make_sampler("SGLD", layer.parameters()))


def test_a_free_chain_is_uniform_in_a_frobenius_ball():
    model = nn.ModuleList(nn.Linear(2, 2, bias=False) for _ in range(100))
    sampler, squares = SGLD(model.parameters(), 0.05, temperature=1.0, seed=0), []
    Constraint(model, 1.0, "fro").attach(sampler)
    set_gradients(model.parameters(), scale=0)
    for _ in range(100):
        sampler.step()
        squares.append(torch.stack(list(model.parameters())).detach().square().sum((1, 2)))
    # In n dimensions, the mean square of the norm is n / (n + 2).
    assert torch.cat(squares[20:]).mean().item() == pytest.approx(4 / 6, rel=0.03)


def test_a_layer_that_a_sampler_gets_later_is_refused_before_the_update():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    sampler = make_sampler("SGLD", model[1].parameters())
    optimizer = LangevinAdam(model[0].parameters(), sigma=0)
    Constraint(model, 1.0, 2).attach(sampler, optimizer)
    run_steps(sampler, 2)
    sampler.add_param_group({"params": model[0].parameters()})
    with assert_unchanged(model), pytest.raises(ValueError, match="p=2"):
        run_steps(sampler, 1)


def test_two_constraints_on_one_parameter_are_refused():
    sampler = make_sampler("SGLD", (layer := nn.Linear(3, 3)).parameters())
    for p in (1, INF):
        Constraint(layer, 1.0, p).attach(sampler)
    with assert_unchanged(layer), pytest.raises(ValueError, match="two constraints"):
        run_steps(sampler, 1)
