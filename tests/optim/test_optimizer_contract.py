"""What `torch.optim` promises, and the seeds, groups and schedules that lipkern adds."""

import copy
import inspect
import io
import math
import pickle

import numpy as np
import pytest
import torch
from support import (
    assert_same,
    assert_unchanged,
    best_backends,
    every_optimizer,
    every_p,
    list_parameters,
    make_constrained_training,
    make_optimizer,
    make_parameters,
    make_small_model,
    make_torch_optimizer,
    randn,
    run_steps,
    sample_noise,
    set_gradients,
    take_snapshot,
)
from torch import nn
from torch.optim import lr_scheduler as schedules
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lipkern import optim
from lipkern.optim import SigmaScheduler, layer_langevin

SHAPES = ((5, 7), (9,), (2, 3, 2, 2))
ADDED = {"sigma": inspect.Parameter.empty, "noise_eps": 1e-6, "seed": None, "process_group": None}


def make_float64_parameters(device="cpu"):
    return make_parameters(*SHAPES, device=device, dtype=torch.float64)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every_optimizer
def test_arguments_are_torchs_with_four_more(name):
    actual = inspect.signature(getattr(optim, f"Langevin{name}")).parameters
    reference = inspect.signature(getattr(torch.optim, name)).parameters
    assert {k: v.default for k, v in actual.items()} == {
        k: v.default for k, v in reference.items()
    } | ADDED
    positional = [
        [k for k, v in x.items() if v.kind != v.KEYWORD_ONLY] for x in (actual, reference)
    ]
    assert positional[0] == positional[1]


@every_optimizer
def test_implementation_switches_change_nothing(name):
    expected = run_steps(make_optimizer(name, make_float64_parameters()), 2)
    accepted = inspect.signature(getattr(torch.optim, name)).parameters
    for switch in accepted.keys() & {"foreach", "fused", "capturable"}:
        for value in (False, True):
            assert_same(
                run_steps(make_optimizer(name, make_float64_parameters(), **{switch: value}), 2),
                expected,
            )


@every_optimizer
def test_a_closure_runs_with_gradients_and_its_result_is_returned(name):
    def train(make, **options):
        params = make_float64_parameters()
        optimizer = make(name, params, **options)

        def closure():
            optimizer.zero_grad()
            (loss := sum(param.pow(4).sum() for param in params)).backward()
            return loss

        with torch.no_grad():
            return [optimizer.step(closure) for _ in range(3)], params

    assert_close(train(make_optimizer, sigma=0), train(make_torch_optimizer))


@every_optimizer
def test_hooks_run_once_and_in_order(name):
    optimizer, calls = make_optimizer(name, make_float64_parameters()), []
    for moment in ("step", "state_dict", "load_state_dict"):
        for side in ("pre", "post"):
            register = getattr(optimizer, f"register_{moment}_{side}_hook")
            register(lambda o, *_, side=side: calls.append((side, len(o.state))))
    run_steps(optimizer, 1)
    state = optimizer.state_dict()
    optimizer.state.clear()
    optimizer.load_state_dict(state)
    assert calls == [("pre", 0), ("post", 3), ("pre", 3), ("post", 3), ("pre", 0), ("post", 3)]


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.Optimizer.register_step_pre_hook,
        torch.optim.Optimizer.register_step_post_hook,
        lambda _, hook: register_optimizer_step_pre_hook(hook),
        lambda _, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_each_kind_of_step_hook_runs_alone_as_in_torch(register):
    def record_calls(optimizer):
        calls = []
        with register(optimizer, lambda o, args, kwargs: calls.append((args == (o,), kwargs))):
            optimizer.step(closure=int)
        return calls

    expected = [(True, {"closure": int})]
    assert (
        record_calls(make_optimizer("SGD", make_float64_parameters()))
        == record_calls(make_torch_optimizer("SGD", make_float64_parameters()))
        == expected
    )


@pytest.mark.parametrize("all_threads", [False, True])
def test_the_profiler_sees_the_step(all_threads):
    config = torch.profiler._ExperimentalConfig(profile_all_threads=all_threads)
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, experimental_config=config) as profile:
        run_steps(make_optimizer("SGD", make_float64_parameters()), 2)
    names = {event.name for event in profile.events()}
    assert "Optimizer.step#LangevinSGD.step" in names


def test_state_is_found_in_any_order():
    plain, reordered = (
        make_optimizer("Adam", [randn(4, seed=i) for i in range(4)]) for _ in range(2)
    )
    for optimizer in (plain, reordered):
        run_steps(optimizer, 2)
    first = list_parameters(reordered)[0]
    reordered.state[first] = reordered.state.pop(first)
    assert_same(run_steps(reordered, 2), run_steps(plain, 2))


@every_optimizer
def test_missing_gradients_and_added_groups_follow_torch(device, name):
    def train(optimizer):
        for step in range(5):
            if step == 2:
                late = make_parameters((6,), device=device, dtype=torch.float64)
                optimizer.add_param_group({"params": late, "lr": 0.3, "weight_decay": 0.1})
            params = list_parameters(optimizer)
            set_gradients(params, step)
            params[step % len(params)].grad = params[1].grad = None
            optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
        assert params[1] not in optimizer.state
        return params

    assert_close(
        train(make_optimizer(name, make_float64_parameters(device), sigma=0)),
        train(make_torch_optimizer(name, make_float64_parameters(device))),
    )


def test_noise_depends_on_the_index_among_all_parameters_not_on_the_gradients():
    params = [nn.Parameter(torch.zeros(8)) for _ in range(4)]
    optimizer = make_optimizer(
        "SGD", [{"params": params[:1]}, {"params": params[1:3]}], lr=1, sigma=1
    )
    optimizer.add_param_group({"params": params[3:]})
    set_gradients(params[2:], scale=0)
    optimizer.step()
    assert_same(params, [torch.zeros(8)] * 2 + [sample_noise(8, seed=7, index=i) for i in (2, 3)])


@pytest.mark.parametrize(
    ("name", "option", "values"),
    [("SGD", "momentum", (0, 0.9, 0, 0.5)), ("Adam", "weight_decay", (0, 0.5, 0, 0.1))],
)
def test_options_may_change_between_steps(name, option, values):
    results = []
    for optimizer in (
        make_optimizer(name, make_float64_parameters(), sigma=0),
        make_torch_optimizer(name, make_float64_parameters()),
    ):
        for step, value in enumerate(values):
            optimizer.param_groups[0][option] = value
            run_steps(optimizer, [step])
        results.append(list_parameters(optimizer))
    assert_close(*results)


def test_named_parameters():
    model = make_small_model()
    optimizer = make_optimizer("Adam", model.named_parameters())
    assert_same(
        run_steps(optimizer, 1),
        run_steps(make_optimizer("Adam", make_small_model().parameters()), 1),
    )
    names = optimizer.state_dict()["param_groups"][0]["param_names"]
    assert names == [name for name, _ in model.named_parameters()]


def make_two_schedulers(optimizer):
    return [schedules.ConstantLR(optimizer, 0.3, 2), schedules.ExponentialLR(optimizer, 0.8)]


SCHEDULES = {
    "LambdaLR": lambda o: {"lr_lambda": lambda epoch: epoch / 4},
    "MultiplicativeLR": lambda o: {"lr_lambda": lambda epoch: 0.7},
    "StepLR": lambda o: {"step_size": 2},
    "MultiStepLR": lambda o: {"milestones": [1, 4]},
    "ConstantLR": lambda o: {"total_iters": 3},
    "LinearLR": lambda o: {},
    "ExponentialLR": lambda o: {"gamma": 0.7},
    "PolynomialLR": lambda o: {"total_iters": 4},
    "CosineAnnealingLR": lambda o: {"T_max": 3},
    "CosineAnnealingWarmRestarts": lambda o: {"T_0": 3},
    "ReduceLROnPlateau": lambda o: {"patience": 1},
    "CyclicLR": lambda o: (
        {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 2} | get_cycle_options(o)
    ),
    "OneCycleLR": lambda o: {"max_lr": 0.1, "total_steps": 7} | get_cycle_options(o),
    "SequentialLR": lambda o: {"schedulers": make_two_schedulers(o), "milestones": [2]},
    "ChainedScheduler": lambda o: {"schedulers": make_two_schedulers(o)},
}


def get_cycle_options(optimizer):
    return {"cycle_momentum": "rho" not in optimizer.defaults}


@every_optimizer
@pytest.mark.parametrize("kind", SCHEDULES)
@pytest.mark.filterwarnings("error:.*optimizer.step")
def test_every_lr_scheduler_acts_as_on_torchs_optimiser(name, kind):
    def train(optimizer):
        scheduler = getattr(schedules, kind)(optimizer=optimizer, **SCHEDULES[kind](optimizer))
        for step in range(6):
            run_steps(optimizer, [step])
            scheduler.step(*[1.0] * (kind == "ReduceLROnPlateau"))
        return list_parameters(optimizer)

    assert_close(
        train(make_optimizer(name, make_float64_parameters(), sigma=0)),
        train(make_torch_optimizer(name, make_float64_parameters())),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_lr_and_sigma_may_be_tensors(device, dtype):
    def train(wrap):
        optimizer = make_optimizer(
            "Adam", make_float64_parameters(device), lr=wrap(0.25), sigma=wrap(0.5)
        )
        both = schedules.ExponentialLR(optimizer, 0.5), SigmaScheduler(optimizer, lambda n: 0.5**n)
        for step in range(3):
            run_steps(optimizer, [step])
            for scheduler in both:
                scheduler.step()
        return list_parameters(optimizer)

    assert_same(train(lambda x: torch.tensor(x, device=device, dtype=dtype)), train(float))


def test_a_zero_learning_rate_changes_nothing(device):
    params = make_float64_parameters(device)
    with assert_unchanged(params):
        run_steps(make_optimizer("AdamW", params, lr=0.0), 2)


@every_optimizer
@pytest.mark.parametrize(
    ("clone", "seed"), [(copy.deepcopy, 7), (lambda x: pickle.loads(pickle.dumps(x)), None)]
)
def test_a_seeded_or_pickled_copy_continues_identically(name, clone, seed):
    optimizer = make_optimizer(name, make_float64_parameters(), seed=seed)
    run_steps(optimizer, 2)
    optimizer_copy = clone(optimizer)
    with assert_unchanged(list_parameters(optimizer), optimizer):
        run_steps(optimizer_copy, [2, 3])
    assert_same(list_parameters(optimizer_copy), run_steps(optimizer, [2, 3]))


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", [None, 2**24 + 1, 2**64 - 1])
def test_a_resumed_run_is_bit_identical(device, name, dtype, seed):
    uninterrupted = make_optimizer(
        name, make_parameters((33,), device=device, dtype=dtype), seed=seed
    )
    params = copy.deepcopy(run_steps(uninterrupted, 2))
    resumed = make_optimizer(name, params, lr=9.0, sigma=9.0, seed=3)
    resumed.load_state_dict(save_and_load(uninterrupted.state_dict()))
    assert_same(
        [run_steps(resumed, [2]), resumed.state_dict()],
        [run_steps(uninterrupted, [2]), uninterrupted.state_dict()],
    )


@best_backends
@every_p
def test_a_resumed_run_under_caps_is_bit_identical(device, p):
    uninterrupted, resumed = (
        make_constrained_training(p, device, seed=None),
        make_constrained_training(p, device, seed=None),
    )
    run_steps(uninterrupted[1], 3)
    for source, target in zip(uninterrupted, resumed, strict=True):
        target.load_state_dict(save_and_load(source.state_dict()))
    for parts in (uninterrupted, resumed):
        run_steps(parts[1], [3, 4, 5])
    assert_same(take_snapshot(*resumed), take_snapshot(*uninterrupted))


@every_optimizer
@pytest.mark.parametrize("foreach", [False, True])
def test_checkpoints_pass_to_and_from_torch(device, name, foreach):
    params = make_float64_parameters(device)
    first = make_torch_optimizer(name, params, lr=0.02, foreach=foreach)
    second, third = make_optimizer(name, params, sigma=0), make_torch_optimizer(name, params)
    run_steps(first, [0, 1])
    second.load_state_dict(save_and_load(first.state_dict()))
    run_steps(second, [2, 3])
    third.load_state_dict(save_and_load(second.state_dict()))
    assert_close(
        run_steps(third, [4, 5]),
        run_steps(make_torch_optimizer(name, make_float64_parameters(device), lr=0.02), 6),
    )


def test_torchs_checkpoint_keeps_each_groups_sigma_and_seed():
    reference = make_torch_optimizer("Adam", layer_langevin(make_small_model(), 0.5), lr=0.5)
    run_steps(reference, 2)
    state = reference.state_dict()
    del state["param_groups"][1]["sigma"]
    actual = make_optimizer("Adam", layer_langevin(make_small_model(), 0.5), sigma=0.3)
    with assert_unchanged(state):
        actual.load_state_dict(state)
        run_steps(actual, 1)
    assert [(g["lr"], g["sigma"], g["seed"]) for g in actual.param_groups] == [
        (0.5, 0.3, 7),
        (0.5, 0, 7),
    ]
    assert {(x["step"].item(), x["step"].dtype) for x in actual.state.values()} == {
        (3, torch.float64)
    }


@pytest.mark.parametrize(
    ("name", "shapes", "message"),
    [
        ("SGD", SHAPES, "another kind of optimiser"),
        ("Adam", SHAPES[:2], r"groups of sizes \[2\]"),
        ("Adam", (*SHAPES[:2], (24,)), r"parameter 2 has shape \(24,\)"),
    ],
)
def test_a_mismatched_checkpoint_changes_nothing(name, shapes, message):
    source, target = (
        make_optimizer(name, make_parameters(*shapes), lr=0.5),
        make_optimizer("Adam", make_float64_parameters()),
    )
    run_steps(source, 2), run_steps(target, 1)
    with assert_unchanged(target), pytest.raises(ValueError, match=message):
        target.load_state_dict(source.state_dict())


def test_a_seed_is_drawn_from_torch_at_the_first_noisy_step():
    def train(torch_seed):
        torch.manual_seed(torch_seed)
        optimizer = make_optimizer(
            "Adam", [{"params": [p]} for p in make_float64_parameters()], sigma=0, seed=None
        )
        state = torch.get_rng_state()
        run_steps(optimizer, 1)
        assert_same(torch.get_rng_state(), state)
        optimizer.param_groups[1]["sigma"] = 0.1
        run_steps(optimizer, 1)
        state = torch.get_rng_state()
        optimizer.add_param_group({"params": make_parameters((3,)), "sigma": 0.1})
        run_steps(optimizer, 1)
        assert_same(torch.get_rng_state(), state)
        (seed,) = {group["seed"] for group in optimizer.param_groups}
        assert type(seed) is int
        return seed

    assert train(0) == train(0) != train(1)


def test_numpy_numbers_are_accepted():
    options = {"lr": np.float32(0.5), "sigma": np.float64(0.25), "seed": np.int64(7)}
    assert_same(
        run_steps(make_optimizer("Adam", make_float64_parameters(), **options), 1),
        run_steps(make_optimizer("Adam", make_float64_parameters(), lr=0.5, sigma=0.25), 1),
    )


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        *[("Adam", {"sigma": x}, ValueError) for x in (-0.1, math.nan, math.inf, torch.ones(2))],
        *[("Adam", {key: -1.0}, ValueError) for key in ("lr", "eps", "weight_decay", "noise_eps")],
        *[("Adam", {"seed": x}, TypeError) for x in (1.5, True, "1")],
        ("Adam", {"seed": 2**64}, ValueError),
        ("Adam", {"lr": "1e-3"}, TypeError),
        ("Adam", {"betas": (0.9, 1.0)}, ValueError),
        ("AdamW", {"differentiable": True}, ValueError),
        ("RMSprop", {"alpha": -0.1}, ValueError),
        ("RMSprop", {"momentum": -0.1}, ValueError),
        ("Adadelta", {"rho": 1.1}, ValueError),
        ("SGD", {"nesterov": True}, ValueError),
    ],
    ids=str,
)
def test_a_bad_option_is_named(name, options, error):
    with pytest.raises(error, match=next(iter(options))):
        make_optimizer(name, make_float64_parameters(), **options)
    optimizer = make_optimizer(name, make_float64_parameters())
    with assert_unchanged(optimizer), pytest.raises(error, match=next(iter(options))):
        optimizer.add_param_group({"params": make_float64_parameters(), **options})


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int64])
def test_complex_and_integer_parameters_are_rejected(dtype):
    with pytest.raises(TypeError, match=str(dtype)):
        make_optimizer("Adam", [torch.zeros(3, dtype=dtype)])


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("fault", ["sparse", "sigma"])
def test_a_rejected_step_has_no_side_effects(device, steps_before, fault):
    params = make_float64_parameters(device)
    optimizer = make_optimizer("Adam", [{"params": [param]} for param in params])
    run_steps(optimizer, steps_before)
    set_gradients(params)
    if fault == "sparse":
        params[-1].grad = params[-1].grad.to_sparse()
    else:
        optimizer.param_groups[-1]["sigma"] = -1.0
    with assert_unchanged(params, optimizer), pytest.raises((TypeError, ValueError), match=fault):
        optimizer.step()


def test_a_first_step_in_inference_mode_makes_ordinary_state():
    optimizer = make_optimizer("Adam", make_float64_parameters())
    set_gradients(list_parameters(optimizer))
    with torch.inference_mode():
        optimizer.step()
    assert_same(
        run_steps(optimizer, [1]), run_steps(make_optimizer("Adam", make_float64_parameters()), 2)
    )


@pytest.mark.parametrize(
    ("fraction", "layers", "noisy"),
    [
        (0.3, 10, 3),
        (0.58, 50, 29),
        (0.29, 100, 29),
        (0.39, 10, 3),
        (0.01, 5, 1),
        (0, 5, 0),
        (1, 5, 5),
    ],
)
def test_layer_langevin_counts_modules_with_parameters(fraction, layers, noisy):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.ReLU()) for _ in range(layers)))
    groups, before = layer_langevin(model, fraction), take_snapshot(*model.parameters())
    assert all(group["params"] for group in groups)
    set_gradients(model.parameters(), scale=0)
    make_optimizer("SGD", groups).step()
    moved = [not torch.equal(*pair) for pair in zip(model.parameters(), before, strict=True)]
    assert moved == [True] * 2 * noisy + [False] * 2 * (layers - noisy)


def test_layer_langevin_with_frozen_tied_and_parametrised_layers():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
    model[0].requires_grad_(False)
    nn.utils.parametrizations.weight_norm(model[1])
    model[4].weight = model[2].weight
    noisy, noiseless = (list(map(id, group["params"])) for group in layer_langevin(model, 0.5))
    assert noisy == list(map(id, model[1:3].parameters()))
    assert noiseless == list(map(id, [*model[3].parameters(), model[4].bias]))


@pytest.mark.parametrize("fraction", [-0.1, 30, math.nan])
def test_layer_langevin_rejects_other_fractions(fraction):
    with pytest.raises(ValueError, match=r"fraction must be in \[0, 1\]"):
        layer_langevin(make_small_model(), fraction)


def test_sigma_scheduler_is_lambda_lr_for_sigma_and_resumes():
    functions = [lambda epoch: 1 / (2 + epoch), lambda epoch: float(epoch < 2)]

    def make():
        groups = [
            {"params": [p], "lr": x, "sigma": x}
            for p, x in zip(make_float64_parameters(), (0.5, 0.2), strict=False)
        ]
        optimizer = make_optimizer("SGD", groups)
        return optimizer, SigmaScheduler(optimizer, functions)

    optimizer, sigmas = make()
    rates = schedules.LambdaLR(optimizer, functions)
    for _ in range(4):
        assert sigmas.get_last_sigma() == rates.get_last_lr()
        _, resumed = make()
        resumed.load_state_dict(save_and_load(sigmas.state_dict()))
        for each in (optimizer, sigmas, rates, resumed):
            each.step()
        assert resumed.get_last_sigma() == rates.get_last_lr()


def test_sigma_scheduler_rejects_what_it_cannot_schedule():
    with pytest.raises(TypeError, match="Adam has no sigma"):
        SigmaScheduler(make_torch_optimizer("Adam", make_float64_parameters()), lambda _: 1)
    optimizer = make_optimizer("Adam", make_float64_parameters())
    with pytest.raises(ValueError, match="fn must be one function or 1, got 2"):
        SigmaScheduler(optimizer, [abs, abs])
    with assert_unchanged(optimizer), pytest.raises(ValueError, match="not negative"):
        SigmaScheduler(optimizer, lambda _: -1)
