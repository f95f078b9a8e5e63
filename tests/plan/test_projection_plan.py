"""Changes everything that a projection depends on between calls, and compares with a new plan."""

import copy
import gc
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import (
    INF,
    LAYOUTS,
    absolute_sums,
    assert_same,
    every_method,
    every_p,
    make_input_batch,
    make_small_model,
    randn,
)
from torch import nn

from lipkern import Constraint, project_
from lipkern._constraint import functional


def set_data(index, function):
    def change(model):
        model[index].weight.data = function(model[index].weight.data)

    return change


def replace_module(index, create):
    return lambda model: model.__setitem__(
        index, randomize_parameters(create()).to(model[0].weight.device)
    )


def add_output_units(model):
    for param in model[5].parameters():
        param.data = torch.cat([param.data, 2 * param.data])


def change_stride_in_place(model):
    model[0].stride[:] = [1, 1]


CHANGES = {
    "data": set_data(4, lambda x: x * 3),
    "dtype": lambda model: model.double(),
    "channels_last": set_data(0, LAYOUTS["channels_last"]),
    "transposed": set_data(4, LAYOUTS["transposed"]),
    "sliced": set_data(4, LAYOUTS["sliced"]),
    "shape": add_output_units,
    "kernel size": set_data(0, lambda x: torch.cat([x, x], dim=3)),
    "parameter": lambda model: setattr(model[5], "weight", nn.Parameter(model[5].weight * 2)),
    "variance": lambda model: setattr(model[1], "running_var", model[1].running_var / 9),
    "eps": lambda model: setattr(model[1], "eps", 3.0),
    "stride": lambda model: setattr(model[0], "stride", (1, 1)),
    "stride in place": change_stride_in_place,
    "padding mode": lambda model: setattr(model[0], "padding_mode", "reflect"),
    "groups": lambda model: setattr(model[0], "groups", 2),
    "frozen": lambda model: model[4].requires_grad_(False),
    "module": replace_module(5, lambda: nn.Linear(20, 7)),
    "activation": replace_module(2, lambda: nn.Conv2d(6, 6, 1)),
    "removed": replace_module(5, nn.Identity),
    "appended": lambda model: model.append(copy.deepcopy(model[4])),
}
every_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)


def create_model(device):
    model = make_small_model(device)
    model[0].stride = [2, 2]
    return model


def enlarge_weights(model):
    for param in model.parameters():
        param.data.mul_(3)


def list_layers(model):
    return [module for module in model if hasattr(module, "weight")]


@absolute_sums
@every_change
def test_a_constraint_follows_a_change_of_its_model(device, p, change):
    def project(create_constraint_again):
        model = create_model(device)
        constraint = Constraint(model, 0.25, p)
        constraint.project(), constraint.project()
        change(model)
        enlarge_weights(model)
        if create_constraint_again:
            constraint = Constraint(model, 0.25, p)
        constraint.project()
        return model.state_dict(), constraint.norms()

    assert_same(project(False), project(True))


@absolute_sums
@every_change
def test_the_function_follows_a_change_of_its_layers(device, p, change):
    def project(convert_layers):
        model = create_model(device)
        for _ in range(2):
            project_(convert_layers(list_layers(model)), 0.25, p)
        change(model)
        enlarge_weights(model)
        return project_(convert_layers(list_layers(model)), 0.125, p), model.state_dict()

    assert_same(project(list), project(iter))  # No plan is stored for an iterator.


@pytest.mark.parametrize("change", ["module", "activation", "dtype", "shape"])
def test_an_l2_constraint_follows_a_change_of_its_model(change):
    model = make_small_model()
    constraint = Constraint(model, 0.25, 2, example_input=make_input_batch())
    constraint.project()
    CHANGES[change](model)
    constraint.project()
    expected = Constraint(
        model, 0.25, 2, example_input=make_input_batch().to(model[0].weight)
    ).norms()
    assert constraint.norms() == pytest.approx(expected)
    assert max(expected.values()) <= 0.25 * 1.02


def test_an_l2_constraint_finds_the_input_sizes_again():
    model = nn.Sequential(nn.Identity(), nn.Conv1d(1, 1, 3, padding=1))
    constraint = Constraint(model, 9.0, 2, example_input=torch.zeros(1, 1, 8))
    model[0] = nn.MaxPool1d(4)
    assert constraint.norms() == {
        "1": pytest.approx(compute_true_norm(model[1], 2, (2,)), rel=1e-4)
    }


@every_p
def test_an_unchanged_model_is_planned_once(p):
    model = make_small_model()
    constraint = Constraint(model, 0.25, p, example_input=make_input_batch())
    constraint.project()
    with mock.patch.object(Constraint, "_create_plan") as create_plan:
        model(make_input_batch()).sum().backward()
        model.eval().zero_grad()
        CHANGES["data"](model)
        constraint.project()
    assert not create_plan.called


def test_a_repeated_call_of_the_function_stays_in_the_extension():
    project_(randn(4, 5), 1.0, INF)
    weight = randn(4, 5, seed=1)
    expected = compute_true_norm(weight, INF)
    with mock.patch.object(functional, "_plan_and_project") as general:
        assert project_(weight, 2, INF).item() == pytest.approx(expected)
    assert not general.called
    assert compute_true_norm(weight, INF) == pytest.approx(2)


def test_a_stored_plan_does_not_skip_the_checks():
    project_(randn(3, 3), 1.0, 1)
    with torch.inference_mode():
        inference = randn(3, 3)
    for weight, cap, p, error in [
        (inference, 1.0, 1, RuntimeError),
        (nn.Linear(3, 3).weight * 2, 1.0, 1, ValueError),
        (randn(3, 3), 0.0, 1, ValueError),
        (randn(3, 3), True, 1, TypeError),
        (randn(3, 3), [1.0, 1.0], 1, ValueError),
        (randn(3, 3), 1.0, True, ValueError),
    ]:
        with pytest.raises(error):
            project_(weight, cap, p)


def test_plans_do_not_retain_a_model():
    model = make_small_model()
    model.constraint = Constraint(model, 0.25, 1)
    for _ in range(2):
        model.constraint.project(), project_(list_layers(model), 0.25, 1)
    references = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def list_executed_files(call):
    """Returns the paths within the package of the files whose functions `call` enters."""
    root, paths = Path(functional.__file__).parents[1], set()
    sys.setprofile(lambda frame, *_: paths.add(Path(frame.f_code.co_filename)))
    try:
        call()
    finally:
        sys.setprofile(None)
    return {str(path.relative_to(root)) for path in paths if path.is_relative_to(root)}


@every_method
def test_a_repeated_l2_projection_runs_in_few_files_and_none_for_sharding(method):
    model = make_small_model()

    def project():
        for parameter in model.parameters():
            parameter.data.mul_(2)
        project_(
            [model[0], model[1], model[4]], 0.25, 2, method=method, input_sizes=[6, None, None]
        )

    first_files, files = list_executed_files(project), list_executed_files(project)
    assert "_projections/spectral.py" in files
    assert len(files) <= 12
    assert not [path for path in first_files if path.startswith("_distributed")]
