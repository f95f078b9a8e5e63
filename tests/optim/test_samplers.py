"""SGLD, pSGLD and SGHMC: their update, their stationary law, and the optimiser contract."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    SAMPLERS,
    assert_same,
    assert_unchanged,
    best_backends,
    every_dtype,
    every_half,
    every_layout,
    every_sampler,
    extend_cases,
    make_parameters,
    make_sampler,
    randn,
    run_steps,
    sample_noise,
    set_gradients,
    take_snapshot,
    use_threads,
)
from torch import nn

from lipkern.optim import SGHMC, SGLD, LangevinSGD, SigmaScheduler, TemperatureScheduler


@every_sampler
@every_dtype
def test_steps_follow_the_documented_update(device, name, dtype):
    (param,) = make_parameters((1003,), device=device, dtype=dtype)
    lr, temperature, localization, decay = 0.01, 0.3, 2.0, 0.1
    options = {"warmup_steps": 2, "alpha": 0.9} if name == "pSGLD" else {}
    sampler = make_sampler(name, [param], temperature=temperature, weight_decay=decay, **options)
    theta = anchor = param.detach().to("cpu", torch.float64, copy=True)
    velocity, square = 0, 1
    for step in range(1, 5):
        run_steps(sampler, [step])
        xi = sample_noise(1003, seed=7, step=step).double()
        grad = param.grad.cpu().double() + decay * theta + localization * (theta - anchor)
        if name == "SGHMC":
            before = velocity - lr * grad
            velocity = 0.9 * before + math.sqrt(0.19 * lr * temperature) * xi
            theta = theta + (before + velocity) / 2
            continue
        if name == "pSGLD" and step <= 2:
            square = 0.9 * square + 0.1 * grad**2
        rate = lr / square**0.5
        theta = theta - rate * grad + (2 * rate * temperature) ** 0.5 * xi
    exact = param.detach().double() + sampler.state[param].get("residual", 0)
    torch.testing.assert_close(exact.cpu(), theta, rtol=1e-5, atol=1e-5)
    assert ((param - exact).abs() <= exact.abs() * torch.finfo(dtype).eps / 2 + 1e-7).all()
    assert ("residual" in sampler.state[param]) == (dtype.itemsize == 2)


@best_backends
@every_sampler
@pytest.mark.parametrize("localization", extend_cases([3.0, 0.0]))
@pytest.mark.parametrize("dtype", extend_cases([torch.bfloat16, torch.float32]), ids=str)
def test_gaussians_with_unequal_variances(device, name, dtype, localization):
    """A step's noise is less than bfloat16's spacing at the mean."""
    curvatures = torch.tensor([[1.0], [2.0], [8.0]], device=device)
    temperature, mean, start = 8e-3, 1.0, 1.125
    lr = {"SGLD": 2e-3, "pSGLD": 4e-4, "SGHMC": 2e-3}[name]
    param = nn.Parameter(torch.full((3, 4096), start, device=device, dtype=dtype))
    options = {"lr": lr, "temperature": temperature, "localization": localization}
    sampler, samples = make_sampler(name, [param], **options), []
    with use_threads(1):  # Waking a second thread takes longer than so small a step.
        for step in range(7000):
            param.grad = (curvatures * (param.detach() - mean)).to(dtype)
            sampler.step()
            if step >= 3000 and step % 100 == 0:
                samples.append(param.detach().float().clone())
    samples, precisions = torch.cat(samples, 1), curvatures[:, 0] + localization
    means = (curvatures[:, 0] * mean + localization * start) / precisions
    torch.testing.assert_close(samples.var(1), temperature / precisions, rtol=0.03, atol=0)
    torch.testing.assert_close(samples.mean(1), means, rtol=0, atol=4e-3)


def test_sghmc_has_the_exact_variance_at_a_large_step():
    param = nn.Parameter(torch.zeros(200_000))
    sampler = SGHMC([param], lr=2.0, temperature=0.5, momentum=0.5, seed=0)
    for _ in range(50):
        param.grad = param.detach().clone()
        sampler.step()
    assert param.var().item() == pytest.approx(0.5, rel=0.01)


@every_half
@every_sampler
def test_small_noise_in_16_bits_at_a_zero_gradient(device, name, dtype):
    """Stochastic rounding would add twelve times this noise to a bfloat16 weight near 1."""
    variances = []
    for param_dtype in (dtype, torch.float64):
        param = nn.Parameter(torch.ones(4000, device=device, dtype=param_dtype))
        param.grad = torch.zeros_like(param)
        sampler = make_sampler(name, [param], lr=1e-4, temperature=1e-4, localization=0)
        for _ in range(20):
            sampler.step()
        variances.append((param.double() + sampler.state[param].get("residual", 0)).var().item())
        assert param.double().var() < 3 * variances[-1]
    assert variances[0] == pytest.approx(variances[1], rel=1e-3) and variances[1] > 1e-8


def compute_energy(weights, features, labels):
    """The negative log posterior of each row of weights, under a standard normal prior."""
    logits = weights @ features.T
    return (F.softplus(logits) - labels * logits).sum(1) + weights.square().sum(1) / 2


@pytest.fixture(scope="module")
def regression():
    """A logistic regression, and samples of its posterior from Metropolis-adjusted Langevin."""
    generator = torch.Generator().manual_seed(0)
    features = randn(30, 3) @ torch.tensor([[1.0, 0.6, 0], [0, 0.8, 0], [0, 0, 2.0]])
    labels = torch.bernoulli(
        (features @ torch.tensor([1.5, -1, 0.3])).sigmoid(), generator=generator
    )

    def evaluate(weights):
        errors = (weights @ features.T).sigmoid() - labels
        return compute_energy(weights, features, labels), errors @ features + weights

    weights, rate, samples = torch.zeros(500, 3), 0.04, []
    energy, gradient = evaluate(weights)
    for step in range(1500):
        noise = torch.randn(weights.shape, generator=generator)
        proposal = weights - rate * gradient + math.sqrt(2 * rate) * noise
        new_energy, new_gradient = evaluate(proposal)
        reverse = (weights - proposal + rate * new_gradient).square().sum(1) / (4 * rate)
        log_ratio = energy - new_energy - reverse + noise.square().sum(1) / 2
        accepts = torch.rand(len(weights), generator=generator).log() < log_ratio
        weights = torch.where(accepts[:, None], proposal, weights)
        gradient = torch.where(accepts[:, None], new_gradient, gradient)
        energy = torch.where(accepts, new_energy, energy)
        samples += [weights] * (step >= 200)
    return features, labels, torch.cat(samples)


@every_sampler
@pytest.mark.extended
def test_a_logistic_regression_agrees_with_metropolis_adjustment(regression, name):
    features, labels, expected = regression
    count, weights, samples = len(labels), nn.Parameter(torch.zeros(1000, 3)), []
    lr = {"SGLD": 0.06, "pSGLD": 0.01, "SGHMC": 0.1}[name]
    options = {"lr": lr, "temperature": 1 / count, "weight_decay": 1 / count, "localization": 0}
    sampler = make_sampler(name, [weights], **options)
    for step in range(5000):
        weights.grad = ((weights.detach() @ features.T).sigmoid() - labels) @ features / count
        sampler.step()
        if step >= 1500 and step % 10 == 0:
            samples.append(weights.detach().clone())
    samples = torch.cat(samples)
    assert ((samples.mean(0) - expected.mean(0)).abs() < 0.04 * expected.std(0)).all()
    torch.testing.assert_close(samples.var(0), expected.var(0), rtol=0.05, atol=0)


@every_sampler
@every_layout
def test_layouts_and_mixed_dtypes_in_one_group(device, name, layout):
    def run(layout):
        params = [
            nn.Parameter(layout(randn(4, 3, 5, device=device, dtype=dtype)))
            for dtype in (torch.float32, torch.bfloat16, torch.float64)
        ]
        return run_steps(make_sampler(name, params, temperature=0.0), 3)

    assert_same(run(layout), run(torch.clone))


@every_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_resumed_run_is_bit_identical_and_keeps_its_anchor(device, name, dtype):
    params = make_parameters((33,), (4, 5), device=device, dtype=dtype)
    sampler = make_sampler(name, params, seed=None)
    run_steps(sampler, 2)
    resumed = make_sampler(name, copy.deepcopy(params), seed=None, temperature=9.0)
    resumed.load_state_dict(sampler.state_dict())
    assert_same(run_steps(resumed, [2, 3]), run_steps(sampler, [2, 3]))
    assert_same(resumed.state_dict(), sampler.state_dict())


@every_sampler
def test_the_anchor_is_the_parameter_at_its_first_step(name):
    first, second, free = params = make_parameters((5,), (3,), (2,))
    sampler = make_sampler(name, [first], temperature=0.0)
    sampler.add_param_group({"params": [second]})
    sampler.add_param_group({"params": [free], "localization": 0})
    sampler.load_state_dict(sampler.state_dict())  # As accelerate's prepare() does.
    for param in params:  # Each is loaded directly before its own first step.
        param.data += 1
        param.grad = torch.zeros_like(param)
        sampler.step()
    expected = take_snapshot(first, second, free.data + 1)
    for param in params:
        param.data += 1
    for _ in range(600):
        sampler.step()
    torch.testing.assert_close(params, expected, rtol=0, atol=1e-3)


@every_sampler
@pytest.mark.parametrize("is_resumed", [False, True])
def test_deep_copies_of_an_unseeded_sampler_are_independent_chains(name, is_resumed):
    sampler = make_sampler(name, make_parameters((4096,)), seed=None)
    run_steps(sampler, 2)
    if is_resumed:
        saved, sampler = (
            sampler.state_dict(),
            make_sampler(name, make_parameters((4096,)), seed=None),
        )
        sampler.load_state_dict(saved)
    first = copy.deepcopy(sampler)
    chains = [sampler, first, copy.deepcopy(sampler), copy.deepcopy(first)]
    without_noise = copy.deepcopy(sampler)
    without_noise.param_groups[0]["temperature"] = 0.0
    (drift,) = run_steps(without_noise, [2])
    noise = torch.stack([(run_steps(chain, [2])[0] - drift).detach() for chain in chains])
    assert (noise.corrcoef() - torch.eye(len(chains))).abs().max() < 5 / 4096**0.5


def measure_preconditioner(sampler):
    """P, from a step without noise on a gradient of 3."""
    (param,) = sampler.param_groups[0]["params"]
    param.data.zero_()
    param.grad = torch.full_like(param, 3.0)
    sampler.step()
    return -param[0].item() / 3


@pytest.mark.parametrize("switch_step", [2, 50])
@pytest.mark.parametrize("event", ["switch", "switch_and_resume", "pause", "delete"])
def test_a_late_preconditioner_gets_a_whole_warmup(device, switch_step, event):
    def create_sampler(**options):
        params = make_parameters((3,), device=device)
        return SGLD(params, 1.0, temperature=0.0, alpha=0.5, warmup_steps=4, **options)

    sampler = create_sampler(preconditioned=event in ("pause", "delete"))
    for _ in range(switch_step):
        measure_preconditioner(sampler)
        sampler.param_groups[0]["preconditioned"] = event == "delete"
    sampler.param_groups[0]["preconditioned"] = True
    if event == "delete":
        del next(iter(sampler.state.values()))["square_avg"]
    if event == "switch_and_resume":
        saved, sampler = sampler.state_dict(), create_sampler()
        sampler.load_state_dict(saved)
    expected = [(9 - 8 * 0.5 ** min(step, 4)) ** -0.5 for step in range(1, 8)]
    assert [measure_preconditioner(sampler) for _ in expected] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("options", "expected_square"),
    [
        ({"warmup_steps": 100}, 7.0),
        ({"warmup_steps": 100, "alpha": 0.25}, 8.0),
        ({"alpha": 0.1}, 5.0),
    ],
)
def test_the_average_continues_when_its_options_change(device, options, expected_square):
    params = make_parameters((3,), device=device)
    sampler = SGLD(params, 1.0, temperature=0.0, preconditioned=True, alpha=0.5, warmup_steps=1)
    assert [measure_preconditioner(sampler) for _ in range(9)] == pytest.approx([5**-0.5] * 9)
    sampler.param_groups[0].update(options)
    assert measure_preconditioner(sampler) == pytest.approx(expected_square**-0.5, rel=1e-5)


@every_sampler
def test_lr_and_temperature_are_scheduled_as_numbers_or_tensors(device, name):
    def run(convert):
        params = make_parameters((40,), device=device)
        sampler = make_sampler(name, params, lr=convert(0.25), temperature=convert(0.5))
        schedulers = [
            torch.optim.lr_scheduler.StepLR(sampler, 1, 0.5),
            TemperatureScheduler(sampler, lambda step: 0.25**step),
        ]
        for seed in range(3):
            run_steps(sampler, [seed])
            for scheduler in schedulers:
                scheduler.step()
        assert schedulers[1].get_last_temperature() == [0.5 / 64]
        assert schedulers[1].state_dict() == {"last_epoch": 3, "initial_temperatures": [0.5]}
        return params

    assert_same(run(lambda value: torch.tensor(value, device=device)), run(float))


@every_sampler
def test_maximize_and_gradient_scaling(device, name):
    def run(scale, **options):
        params = make_parameters((40,), device=device)
        sampler = make_sampler(name, params, **options)
        if options.get("fused"):
            sampler.grad_scale = torch.tensor(scale, device=device)
        set_gradients(params, scale=scale)
        sampler.step()
        return params

    assert_same([run(-1.0, maximize=True), run(8.0, fused=True)], [run(1.0)] * 2)


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *[(name, "temperature", -1.0) for name in SAMPLERS],
        ("SGLD", "lr", -1.0),
        ("SGLD", "localization", math.nan),
        ("pSGLD", "alpha", 1.0),
        ("pSGLD", "eps", 0.0),
        ("pSGLD", "warmup_steps", -1),
        ("SGHMC", "momentum", 1.0),
    ],
)
def test_a_bad_option_is_named(name, option, value):
    with pytest.raises(ValueError, match=f"^{option} must be"):
        make_sampler(name, make_parameters((2,)), **{option: value})


def test_samplers_and_optimisers_are_not_confused():
    params = make_parameters((2,))
    sgld, sghmc = make_sampler("SGLD", params), make_sampler("SGHMC", params)
    optimizer = LangevinSGD(params, momentum=0.9, sigma=0.1)
    for target, source in [(sgld, sghmc), (sghmc, sgld), (sghmc, optimizer), (optimizer, sghmc)]:
        with assert_unchanged(target), pytest.raises(ValueError, match="checkpoint is"):
            target.load_state_dict(source.state_dict())
    with pytest.raises(ValueError, match="no sigma"):
        SGLD([{"params": params, "sigma": 0.0}], 0.1, temperature=1.0)
    with pytest.raises(TypeError, match="SGLD has no sigma"):
        SigmaScheduler(sgld, float)


@every_half
def test_a_residual_does_not_outlive_a_reset_of_the_parameter(device, dtype):
    param = nn.Parameter(torch.full((40,), 100.0, device=device, dtype=dtype))
    run_steps(sampler := make_sampler("SGLD", [param], temperature=0.0, localization=0), 1)
    assert sampler.state[param]["residual"].abs().max() > 1e-3
    param.data.zero_(), param.grad.zero_()
    sampler.step()
    assert param.abs().max() < 1e-7


def test_a_distributed_checkpoint_has_every_group_when_one_is_localised():
    from torch.distributed.checkpoint import state_dict

    def make_chain():
        model = nn.Linear(3, 2)
        groups = [{"params": [model.bias], "localization": 0}, {"params": [model.weight]}]
        return model, make_sampler("SGHMC", groups)

    source, target = make_chain(), make_chain()
    run_steps(source[1], 2)
    saved = state_dict.get_optimizer_state_dict(*source)
    assert state_dict.get_optimizer_state_dict(*target)["state"].keys() == saved["state"].keys()
    state_dict.set_optimizer_state_dict(*target, saved)
    assert_same(target[1].state_dict()["state"], source[1].state_dict()["state"])
