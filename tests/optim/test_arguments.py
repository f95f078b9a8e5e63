"""Which arguments the optimisers accept, against torch's own table of invalid ones."""

import math
import warnings
from unittest import mock

import pytest
import torch
from support import (
    assert_same,
    assert_unchanged,
    every_optimizer,
    make_optimizer,
    make_parameters,
    make_torch_optimizer,
    run_steps,
)

from lipkern import optim

with mock.patch(
    "torch.backends.disable_global_flags"
):  # The import would freeze them for all tests.
    from torch.testing._internal.common_optimizers import optim_db


def list_invalid_arguments():
    return [
        pytest.param(name, case, id=f"{name}-{case.optimizer_error_input.desc}")
        for info in optim_db
        if hasattr(optim, f"Langevin{(name := info.optim_cls.__name__)}")
        for case in info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    ]


def has_tensor_options(options):
    """torch's loops cannot take these, but the kernel can."""
    values = [options.get("lr"), *options.get("betas", ())]
    return any(torch.is_tensor(value) and value.numel() == 1 for value in values)


@pytest.mark.parametrize(("name", "case"), list_invalid_arguments())
def test_torchs_invalid_arguments_are_rejected_unless_they_work(name, case):
    params, options = case.optimizer_error_input.params, case.optimizer_error_input.kwargs
    optimizer_type = getattr(optim, f"Langevin{name}")
    if has_tensor_options(options):
        numbers = torch.utils._pytree.tree_map_only(torch.Tensor, float, options)
        actual = optimizer_type(make_parameters((5,)), **options, sigma=0)
        expected = getattr(torch.optim, name)(make_parameters((5,)), **numbers)
        torch.testing.assert_close(run_steps(actual, 3), run_steps(expected, 3))
        return
    with warnings.catch_warnings(), pytest.raises(case.error_type):
        warnings.simplefilter("error")
        optimizer_type(make_parameters((5,)) if params is None else params, **options, sigma=0)


@every_optimizer
def test_sigma_is_required_and_the_error_says_how_to_choose_it(name):
    with pytest.raises(TypeError, match=r"requires the keyword argument sigma.*sigma=0.*1e-3"):
        getattr(optim, f"Langevin{name}")(make_parameters((3,)))


@pytest.mark.parametrize(
    ("name", "flag"),
    [("Adam", "amsgrad"), ("AdamW", "maximize"), ("RMSprop", "centered"), ("SGD", "nesterov")],
)
@pytest.mark.parametrize("value", [None, 0, 1])
def test_a_flag_is_read_by_its_truth_value(name, flag, value):
    options = {flag: value} | ({"dampening": 0} if name == "SGD" else {})
    torch.testing.assert_close(
        run_steps(make_optimizer(name, make_parameters((9,)), sigma=0, **options), 3),
        run_steps(make_torch_optimizer(name, make_parameters((9,)), **options), 3),
    )


@pytest.mark.parametrize(
    ("name", "flag"),
    [
        *[("Adam", flag) for flag in ("amsgrad", "decoupled_weight_decay", "fused", "foreach")],
        *[("Adadelta", flag) for flag in ("maximize", "capturable", "differentiable")],
        ("RMSprop", "centered"),
        ("SGD", "nesterov"),
    ],
)
@pytest.mark.parametrize("value", ["false", 0.5])
def test_an_invalid_flag_is_named_when_a_group_is_added(name, flag, value):
    message = f"{flag} must be True or False, got {value!r}"
    with pytest.raises(TypeError, match=message):
        make_optimizer(name, make_parameters((3,)), **{flag: value})
    optimizer = make_optimizer(name, make_parameters((3,)))
    with assert_unchanged(optimizer), pytest.raises(TypeError, match=message):
        optimizer.add_param_group({"params": make_parameters((3,)), flag: value})


@pytest.mark.parametrize(
    ("name", "option", "value", "error"),
    [
        ("RMSprop", "alpha", 1.5, ValueError),
        ("SGD", "dampening", -0.5, ValueError),
        ("SGD", "dampening", math.nan, ValueError),
        ("Adam", "betas", (0.9,), ValueError),
        ("Adam", "betas", 0.9, TypeError),
        ("Adam", "betas", ("0.9", 0.99), TypeError),
        *[(name, "eps", "1e-8", TypeError) for name in ("Adam", "RMSprop", "Adadelta")],
        *[
            ("Adam", key, x, TypeError)
            for key in ("weight_decay", "noise_eps")
            for x in ("0", None)
        ],
        ("Adadelta", "rho", "0.9", TypeError),
        ("SGD", "momentum", "0.9", TypeError),
    ],
    ids=str,
)
def test_an_invalid_option_is_named_at_construction_and_at_a_step(name, option, value, error):
    with pytest.raises(error, match=option):
        make_optimizer(name, make_parameters((3,)), **{option: value})
    optimizer = make_optimizer(name, make_parameters((3,)))
    expected = [param.detach().clone() for param in run_steps(optimizer, 2)]
    optimizer.param_groups[0][option] = value
    with pytest.raises(error, match=option):
        optimizer.step()
    assert_same(optimizer.param_groups[0]["params"], expected)


def test_fused_and_foreach_exclude_each_other_as_in_torch():
    with pytest.raises(RuntimeError, match="fused and foreach"):
        make_optimizer("Adam", make_parameters((3,)), fused=True, foreach=True)


@pytest.mark.parametrize("fraction", [None, "0.5", [0.5]], ids=repr)
def test_layer_langevin_names_a_fraction_that_is_not_a_number(fraction):
    with pytest.raises(TypeError, match="fraction must be a number"):
        optim.layer_langevin(torch.nn.Linear(2, 2), fraction)


@pytest.mark.parametrize("scheduler_type", [optim.SigmaScheduler, optim.TemperatureScheduler])
@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        *[("optimizer", x, TypeError) for x in (None, optim.LangevinAdam)],
        *[("fn", x, TypeError) for x in (None, 0.5, "f", [0.5], {0: abs}, lambda _: None)],
        *[("last_epoch", x, ValueError) for x in (None, "1", 1.5, True, -2)],
    ],
)
def test_a_scheduler_names_an_invalid_argument(scheduler_type, argument, value, error):
    if scheduler_type is optim.SigmaScheduler:
        optimizer = make_optimizer("SGD", make_parameters((3,)))
    else:
        optimizer = optim.SGLD(make_parameters((3,)), 0.1, temperature=1.0)
    with assert_unchanged(optimizer), pytest.raises(error, match=rf"^{argument}(\(0\))? must be"):
        scheduler_type(**{"optimizer": optimizer, "fn": lambda _: 0.5, argument: value})
