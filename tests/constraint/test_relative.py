"""Which weights a relative cap refers to, and how that reference follows a layer."""

import copy
import functools
import pickle

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import INF, assert_same, assert_unchanged, every_p, randn, run_steps
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.optim import SGD

from lipkern import Constraint
from lipkern.optim import LangevinSGD

COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x))}
every_copier = pytest.mark.parametrize("copy_objects", COPIERS.values(), ids=COPIERS)


def create_model(seed=0, scale=1):
    model = randomize_parameters(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), seed)
    model[0].weight.data.mul_(scale), model[1].weight.data.mul_(3 * scale)
    return model


def list_norms(model, p=INF):
    return [compute_true_norm(layer, p) for layer in model]


def list_caps(constraint):
    return constraint.get_metrics().caps.tolist()


def swap_modules(model):
    model[0], model[1] = model[1], model[0]
    return {"1": "0", "0": "1"}


def swap_parameters(model):
    model[0].weight, model[1].weight = model[1].weight, model[0].weight
    return {"1": "0", "0": "1"}


def insert_module(model):
    model.insert(0, nn.Dropout())
    return {"1": "0", "2": "1"}


def wrap_and_assign(model):
    model[0] = nn.Sequential(model[0])
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return {"0.0": "0", "1": "1"}


def move_parameter_and_cast(model):
    weight, model[0] = model[0].weight, nn.Linear(4, 4)
    model[0].weight = weight
    model.double()
    return {"0": "0", "1": "1"}


@pytest.mark.parametrize("p", [2, INF])
@pytest.mark.parametrize("copy_objects", [lambda x: x, *COPIERS.values()], ids=["same", *COPIERS])
@pytest.mark.parametrize(
    "change",
    [swap_modules, swap_parameters, insert_module, wrap_and_assign, move_parameter_and_cast],
)
def test_references_counts_and_vectors_follow_their_parameter(change, copy_objects, p):
    model = create_model()
    norms = dict(zip("01", list_norms(model, p), strict=True))
    constraint = Constraint(model, 1.5, p, relative=True)
    for _ in range(2):
        model[0].weight.data.mul_(10)
        constraint.project()
    before = constraint.state_dict()["layers"]
    model, constraint = copy_objects((model, constraint))
    old_names = change(model)
    for name, layer in constraint.state_dict()["layers"].items():
        assert_same(layer, before[old_names[name]])
    for parameter in model.parameters():
        parameter.data.mul_(10)
    constraint.project()
    expected = {name: 1.5 * norms[old_name] for name, old_name in old_names.items()}
    assert constraint.norms() == pytest.approx(expected, rel=0.02 if p == 2 else 1e-5)


def test_a_reference_is_kept_and_stored_while_no_key_reaches_its_layer():
    model = create_model()
    expected = [norm / 2 for norm in list_norms(model)]
    constraint = Constraint(model, 0.5, INF, relative=True)
    constraint.project()
    constraint.max_norm = {"0": 0.5}
    resumed = Constraint(model, {"0": 0.5}, INF, relative=True)
    resumed.load_state_dict(constraint.state_dict())
    for each in (constraint, resumed):
        each.max_norm = 0.5
        assert list_caps(each) == pytest.approx(expected)


def load_weights(model, **options):
    model.load_state_dict(create_model(seed=1, scale=5).state_dict(), **options)


def reinitialize_weights(model):
    for layer, source in zip(model, create_model(seed=1, scale=5), strict=True):
        layer.weight.data.copy_(source.weight)


class PlainOptimizer:
    """It is no torch optimiser, so it runs no hook."""

    def __init__(self, parameters, lr):
        self.param_groups, self.lr = [{"params": list(parameters)}], lr

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(self.lr * parameter.grad)


def take_doubling_step(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = -parameter.detach()
    optimizer.step()


@pytest.mark.parametrize("projects_first", [False, True])
@pytest.mark.parametrize(
    "write", [load_weights, functools.partial(load_weights, assign=True), reinitialize_weights]
)
@pytest.mark.parametrize(
    ("create_optimizer", "is_attached"),
    [
        (SGD, True),
        (SGD, False),
        (functools.partial(LangevinSGD, sigma=0), True),
        (PlainOptimizer, True),
    ],
)
def test_the_reference_is_the_weight_before_the_first_step(
    create_optimizer, is_attached, write, projects_first
):
    model = create_model()
    constraint = Constraint(model, 1.5, INF, relative=True)
    if projects_first:
        constraint.project()
    SGD([nn.Parameter(randn(2))]).step()  # Another model's step does not start this training.
    write(model)
    expected = [1.5 * norm for norm in list_norms(model)]
    optimizer = create_optimizer(model.parameters(), lr=1)
    if is_attached:
        constraint.attach(optimizer)
    for _ in range(2):
        take_doubling_step(model, optimizer)
        if not is_attached:
            constraint.project()
        assert list_norms(model) == pytest.approx(expected)
    model.load_state_dict(create_model().state_dict())
    assert list_caps(constraint) == pytest.approx(expected)
    assert not any(module._load_state_dict_post_hooks for module in model.modules())


@every_p
@pytest.mark.parametrize("copy_objects", [lambda x: x, *COPIERS.values()], ids=["same", *COPIERS])
def test_a_projection_before_the_first_step_sees_loaded_weights(p, copy_objects):
    model = create_model()
    model.constraint = Constraint(model, 1.5, p, relative=True)
    model = copy_objects(model)
    model[1].load_state_dict(create_model(seed=1, scale=5)[1].state_dict())
    with assert_unchanged(model):
        model.constraint.project()
    expected = [1.5 * norm for norm in list_norms(model, p)]
    assert list_caps(model.constraint) == pytest.approx(expected, rel=1e-4)


@every_copier
def test_a_copy_of_the_model_alone_has_no_link_to_the_constraint(copy_objects):
    model = create_model()
    constraint, expected = Constraint(model, 1.0, INF, relative=True), list_norms(model)
    assert b"lipkern" not in pickle.dumps(model)
    load_weights(copy_objects(model))
    assert list_caps(constraint) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_projection_a_cast_or_a_forward_pass_is_no_new_weight(dtype):
    model = create_model().append(nn.BatchNorm1d(4))
    expected = [norm / 2 for norm in list_norms(model)]
    constraint = Constraint(model, 0.5, INF, relative=True)
    constraint.project()
    model.to(dtype)(randn(8, 4).to(dtype))  # This changes the running variance.
    constraint.attach(optimizer := SGD(model.parameters()))
    optimizer.step()
    assert list_caps(constraint) == pytest.approx(expected)


@pytest.mark.parametrize("projects_first", [False, True])
@pytest.mark.parametrize("optimizer_count", [1, 2])
def test_the_step_that_creates_an_optimizers_state_does_not_start_training(
    optimizer_count, projects_first
):
    model = create_model()
    constraint = Constraint(model, 1.5, INF, relative=True)
    optimizers = [
        torch.optim.Adam(x.parameters()) for x in (model if optimizer_count > 1 else [model])
    ]
    constraint.attach(*optimizers)
    if projects_first:
        constraint.project()
    get_state_dict(model, optimizers)
    load_weights(model)
    expected = [1.5 * norm for norm in list_norms(model)]
    run_steps(optimizers[0], 1)
    assert list_caps(constraint) == pytest.approx(expected)


def test_a_load_that_keeps_the_weights_elements_sets_the_reference():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4, eps=1e-12))
    model[0].weight.data.zero_()[:, 0] = 1
    constraint = Constraint(model, 1.5, INF, relative=True)
    changes = {"0.weight": model[0].weight.T.clone(), "1.running_var": torch.full((4,), 0.01)}
    model.load_state_dict(model.state_dict() | changes)
    with assert_unchanged(model):
        constraint.project()
    assert list_caps(constraint) == pytest.approx([6, 15])


def test_a_parameter_that_is_assigned_before_training_sets_the_reference():
    model = create_model()
    constraint = Constraint(model, 1.5, INF, relative=True)
    model[1].weight = create_model(seed=1, scale=5)[1].weight
    with assert_unchanged(model):
        constraint.project()
    assert list_caps(constraint) == pytest.approx([1.5 * norm for norm in list_norms(model)])


def test_a_load_ignores_a_weight_that_was_removed():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    constraint = Constraint(model, 1.5, INF, relative=True)
    model[1].weight = None
    model.load_state_dict(model.state_dict())
    assert list(constraint.norms()) == ["0"]


def test_a_loop_without_an_optimizer_keeps_the_loaded_reference():
    model = create_model()
    constraint = Constraint(model, 1.5, INF, relative=True)
    load_weights(model)
    expected = [1.5 * norm for norm in list_norms(model)]
    for _ in range(3):
        take_doubling_step(model, PlainOptimizer(model.parameters(), lr=1))
        constraint.project()
        assert list_norms(model) == pytest.approx(expected)
    model.load_state_dict(create_model().state_dict())
    assert list_caps(constraint) == pytest.approx(expected)


@pytest.mark.parametrize("is_model_first", [True, False])
def test_a_loaded_reference_overrides_loaded_weights(is_model_first):
    source, model = create_model(seed=2), create_model()
    state = Constraint(source, 1.5, INF, relative=True).state_dict()
    constraint = Constraint(model, 1.5, INF, relative=True)
    constraint.attach(optimizer := SGD(model.parameters()))
    loads = [lambda: load_weights(model), lambda: constraint.load_state_dict(state)]
    for load in loads if is_model_first else reversed(loads):
        load()
    run_steps(optimizer, 1)
    assert list_norms(model) == pytest.approx([1.5 * norm for norm in list_norms(source)])


@pytest.mark.parametrize("relative", [True, False])
def test_a_state_with_another_value_of_relative_changes_nothing(relative):
    source = Constraint(create_model(), 2.0, INF, relative=not relative)
    source.project()
    target = Constraint(create_model(), 2.0, INF, relative=relative)
    with assert_unchanged(target), pytest.raises(ValueError, match=f"has relative={relative}"):
        target.load_state_dict(source.state_dict())


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state["reference_norms"].pop("1"), r"lacks the layers \['1'\]"),
        (lambda state: state.update(reference_norms=None), "reference_norms must be a mapping"),
        (lambda state: state.pop("p"), "entry 'p'"),
        (lambda state: state.update(layers=None), "entry 'layers'"),
    ],
)
def test_an_incomplete_state_changes_nothing(corrupt, message):
    source, target = (Constraint(create_model(i), 2.0, INF, relative=True) for i in range(2))
    source.project()
    corrupt(state := source.state_dict())
    with assert_unchanged(target), pytest.raises(ValueError, match=message):
        target.load_state_dict(state)
