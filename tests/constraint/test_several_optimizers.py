"""Each layer is projected once, by the step of the optimiser that updates it."""

import copy
import functools
import gc
import pickle
import re
import weakref
from unittest import mock

import pytest
from oracles import compute_true_norm, randomize_parameters
from support import INF, assert_unchanged, every_p, run_steps, set_gradients
from torch import nn
from torch.optim import SGD
from torch.utils.hooks import RemovableHandle

from lipkern import Constraint
from lipkern._projections.plan import PlannedBatch
from lipkern.optim import LangevinSGD

pytestmark = pytest.mark.filterwarnings("error:no attached optimiser")

OPTIMIZERS = {"torch": SGD, "lipkern": functools.partial(LangevinSGD, sigma=0)}
every_optimizer_type = pytest.mark.parametrize("create", OPTIMIZERS.values(), ids=OPTIMIZERS)


def create_model():
    return randomize_parameters(nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(3))))


def list_projection_counts(constraint):
    return [int(layer["counts"][1]) for layer in constraint.state_dict()["layers"].values()]


@every_p
@every_optimizer_type
@pytest.mark.parametrize("is_one_call", [True, False])
def test_hit_rates_and_norms_are_those_of_one_projection(p, create, is_one_call):
    model = create_model()
    optimizers = [create(model[::2].parameters(), lr=0.1), SGD(model[1].parameters(), lr=0.1)]
    constraint = Constraint(model, 1.0, p, method="rescale")
    for arguments in [optimizers] if is_one_call else [[each] for each in optimizers]:
        constraint.attach(*arguments)
    for _ in range(4):
        for layer in model:  # The step multiplies each weight by 1.1.
            layer.weight.grad = -layer.weight.detach()
        optimizers.reverse()
        for optimizer in optimizers:
            optimizer.step()
        assert [compute_true_norm(x, p) for x in model] == pytest.approx([1] * 3, rel=1e-3)
    metrics = constraint.get_metrics()
    assert metrics.names == ("0", "1", "2") and metrics.hit_rates.tolist() == [1] * 3
    assert metrics.norms.tolist() == pytest.approx([1.1] * 3, rel=1e-3)
    assert list_projection_counts(constraint) == [4] * 3
    constraint.project()
    assert list_projection_counts(constraint) == [5] * 3


def test_each_lipkern_optimizer_fuses_only_its_own_layers():
    model = create_model()
    optimizers = [LangevinSGD(layer.parameters(), lr=1, sigma=0) for layer in model]
    Constraint(model, 1.0, INF).attach(*optimizers)
    for optimizer in optimizers:
        run_steps(optimizer, 1)
    model[2].weight.data.mul_(5)
    with mock.patch.object(PlannedBatch, "project_") as separate_projection:
        with assert_unchanged(model[2]):
            run_steps(optimizers[0], 1), run_steps(optimizers[1], 1)
        run_steps(optimizers[2], 1)
    assert not separate_projection.called
    assert [compute_true_norm(layer, INF) for layer in model] == pytest.approx([1] * 3)


@every_optimizer_type
def test_layers_without_an_attached_optimizer_get_one_warning_and_are_projected(create):
    model = create_model()
    optimizer, constraint = create(model[1].parameters()), Constraint(model, 1.0, INF)
    constraint.attach(optimizer=optimizer)
    constraint.get_metrics()
    with pytest.warns(UserWarning, match="no attached optimiser") as caught:
        optimizer.step()
        model.double()
        optimizer.step()
    (warning,) = caught
    assert re.findall(r"'(\w+)'", str(warning.message)) == ["0", "2"]
    assert warning.filename == __file__
    assert list_projection_counts(constraint) == [2] * 3


@every_optimizer_type
def test_a_parameter_group_that_is_added_later_moves_its_layer(create):
    model = create_model()
    first, second = create(model[0].parameters()), create(model[1].parameters())
    (constraint := Constraint(model, 1.0, INF)).attach(first, second)
    with pytest.warns(UserWarning, match="layers '2',"):
        run_steps(first, 2), run_steps(second, 2)
    first.add_param_group({"params": model[2].parameters()})
    run_steps(second, 1)
    assert list_projection_counts(constraint) == [2, 3, 2]
    run_steps(first, 1)
    assert list_projection_counts(constraint) == [3, 3, 3]


def test_frozen_layers_and_groups_added_before_the_step_get_no_warning():
    model = create_model()
    model[2].requires_grad_(False)
    optimizer, constraint = SGD(model[0].parameters()), Constraint(model, 1.0, INF)
    constraint.attach(optimizer)
    constraint.project()
    optimizer.add_param_group({"params": model[1].parameters()})
    optimizer.step()
    model[2].requires_grad_()
    with pytest.warns(UserWarning, match="layers '2',"):
        optimizer.step()


def test_a_parameter_outside_the_model_does_not_suppress_the_warning():
    model = create_model()
    Constraint(model[:2], 1.0, INF).attach(optimizer := SGD(model[1:].parameters()))
    with pytest.warns(UserWarning, match="layers '0',"):
        optimizer.step()


def test_tied_and_packed_parameters_belong_to_the_optimizer_that_writes_their_memory():
    model = create_model().append(nn.GRUCell(4, 4))
    model[1].weight, model[2].weight.data = model[0].weight, model[0].weight.data
    first, second = SGD(model[0].parameters()), SGD(model[3].parameters())
    (constraint := Constraint(model, 1.0, INF)).attach(first, second)
    first.step()
    assert list_projection_counts(constraint) == [1] * 3 + [0] * 6
    second.step()
    assert list_projection_counts(constraint) == [1] * 9


class MasterWeights:
    """Steps a flat float64 copy of the parameters."""

    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.flat = nn.utils.parameters_to_vector(self.parameters).detach().double()
        self.optimizer = SGD([self.flat])

    def step(self):
        self.optimizer.step()
        nn.utils.vector_to_parameters(self.flat.float(), self.parameters)


def test_an_optimizer_of_copies_projects_the_layers_that_no_other_one_holds():
    model = create_model()
    first, second = MasterWeights(model[:2].parameters()), SGD(model[2].parameters())
    (constraint := Constraint(model, 1.0, INF)).attach(first, second)
    first.step()
    assert list_projection_counts(constraint) == [1, 1, 0]


@every_optimizer_type
def test_an_optimizer_that_is_attached_twice_projects_once_until_both_are_removed(create):
    model = create_model()
    optimizer, constraint = create(model.parameters()), Constraint(model, 1.0, INF)
    handles = [constraint.attach(optimizer), constraint.attach(optimizer)]
    for handle, expected in zip(handles, (2, 4), strict=True):
        run_steps(optimizer, 2)
        assert list_projection_counts(constraint) == [expected] * 3
        handle.remove()
    run_steps(optimizer, 2)
    assert list_projection_counts(constraint) == [4] * 3


def test_a_layer_in_two_optimizers_is_projected_after_each():
    model = create_model()
    optimizers = [SGD(model.parameters(), lr=1), SGD(model[0].parameters(), lr=1)]
    Constraint(model, 1.0, INF).attach(*optimizers)
    for optimizer in optimizers:
        run_steps(optimizer, 1)
        assert compute_true_norm(model[0], INF) == pytest.approx(1)


def test_one_handle_detaches_all_and_a_bad_argument_attaches_none():
    model = create_model()
    optimizers = [SGD(layer.parameters()) for layer in model]
    constraint = Constraint(model, 1.0, INF)
    with constraint.attach(*optimizers) as handle:
        assert isinstance(handle, RemovableHandle)
        pickle.loads(pickle.dumps(handle)).remove()
    for arguments in [(), (optimizers,), (*optimizers, None)]:
        with pytest.raises(TypeError, match="optimizer"):
            constraint.attach(*arguments)
    with assert_unchanged(model):
        for optimizer in optimizers:
            optimizer.step()


def test_a_constraint_neither_copies_its_optimizers_nor_keeps_them_alive():
    model = create_model()
    set_gradients(model.parameters())
    optimizer, constraint = SGD(model.parameters()), Constraint(model, 1.0, INF)
    constraint.attach(optimizer)
    optimizer.step()
    assert id(optimizer) not in (copy.deepcopy(constraint, memo := {}) and memo)
    reference = weakref.ref(optimizer)
    del optimizer
    gc.collect()
    assert reference() is None
