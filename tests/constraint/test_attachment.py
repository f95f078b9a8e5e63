"""The cap holds when the `step()` of the attached object returns, however that object wraps."""

import copy
import functools

import pytest
import torch
from oracles import compute_true_norm
from support import (
    INF,
    assert_same,
    assert_unchanged,
    best_backends,
    make_optimizer,
    randn,
    set_gradients,
    take_snapshot,
)
from torch import nn
from torch.optim import SGD, Optimizer

from lipkern import Constraint
from lipkern.optim import LangevinSGD


def enlarge_weights(optimizer):
    """A wrapper's write after the inner step. Uses `.data`, so no version counter changes."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.data.mul_(3)


class PlainWrapper:
    def __init__(self, optimizer):
        self.optimizer, self.param_groups = optimizer, optimizer.param_groups

    def step(self):
        self.optimizer.step()
        enlarge_weights(self)


class ForwardingWrapper(PlainWrapper):
    def __getattr__(self, name):
        return getattr(vars(self).get("optimizer"), name)


class UninitializedWrapper(PlainWrapper, Optimizer):
    """A subclass that never calls Optimizer.__init__, as most Lookahead implementations are."""


class InitializedWrapper(Optimizer):
    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, {})
        self.optimizer = optimizer

    step = PlainWrapper.step


class ListWrapper:
    def __init__(self, optimizer):
        self.parts, self.param_groups = [optimizer], optimizer.param_groups

    def step(self):
        self.parts[0].step()
        enlarge_weights(self)


class Subclass(LangevinSGD):
    def __init__(self, optimizer):
        super().__init__(optimizer.param_groups, sigma=0)

    def step(self, closure=None):
        super().step(closure)
        enlarge_weights(self)


def patch_step(optimizer):
    original = optimizer.step

    @functools.wraps(original)
    def step():
        original()
        enlarge_weights(optimizer)

    optimizer.step = step
    return optimizer


WRAPPERS = {
    "plain": PlainWrapper,
    "forwarding": ForwardingWrapper,
    "uninitialized": UninitializedWrapper,
    "initialized": InitializedWrapper,
    "list": ListWrapper,
    "nested": lambda optimizer: PlainWrapper(InitializedWrapper(optimizer)),
    "subclass": Subclass,
    "patched": patch_step,
}
INNER = {"torch": SGD, "lipkern": functools.partial(LangevinSGD, sigma=0)}


def create_layer():
    layer = nn.Linear(6, 5)
    layer.weight.data, layer.bias.data = randn(5, 6), randn(5)
    set_gradients(layer.parameters())
    return layer


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("create_inner", INNER.values(), ids=INNER)
def test_the_cap_holds_after_a_wrapper_that_writes_last(wrap, create_inner):
    layer = create_layer()
    optimizer = wrap(create_inner(layer.parameters()))
    handle = Constraint(layer, 1.0, INF).attach(optimizer)
    for _ in range(3):
        optimizer.step()
        assert compute_true_norm(layer, INF) == pytest.approx(1)
    handle.remove()
    optimizer.step()
    assert compute_true_norm(layer, INF) > 2


def test_timms_lookahead():
    layer = create_layer()
    optimizer = pytest.importorskip("timm.optim").Lookahead(SGD(layer.parameters(), lr=1), k=2)
    (constraint := Constraint(layer, 1.0, INF)).attach(optimizer)
    for _ in range(5):
        optimizer.step()
        assert compute_true_norm(layer, INF) <= 1
    assert constraint.state_dict()["layers"][""]["counts"][1] == 5


def test_an_inner_optimizer_that_is_stepped_directly_projects_too():
    layer = create_layer()
    Constraint(layer, 1.0, INF).attach(wrapper := PlainWrapper(SGD(layer.parameters())))
    wrapper.optimizer.step()
    assert compute_true_norm(layer, INF) == pytest.approx(1)


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.filterwarnings("error")
def test_a_wrapper_keeps_working_with_an_lr_scheduler(scheduler_first):
    layer = create_layer()
    optimizer = InitializedWrapper(SGD(layer.parameters()))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_first else None
    Constraint(layer, 1.0, INF).attach(optimizer)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.step(), scheduler.step()
    assert compute_true_norm(layer, INF) == pytest.approx(1)
    with pytest.raises(TypeError, match="got StepLR"):
        Constraint(layer, 1.0, INF).attach(scheduler)


def test_a_copy_of_a_wrapper_steps_only_itself():
    layer = create_layer()
    Constraint(layer, 1.0, INF).attach(wrapper := PlainWrapper(SGD(layer.parameters())))
    with assert_unchanged(layer):
        copy.deepcopy(wrapper).step()


@pytest.mark.parametrize("wrap", [lambda x: x, PlainWrapper], ids=["bare", "wrapped"])
def test_a_schedule_free_optimizer_is_rejected(wrap):
    layer = create_layer()
    optimizer = pytest.importorskip("schedulefree").AdamWScheduleFree(layer.parameters())
    with pytest.raises(TypeError, match=r"AdamWScheduleFree replaces the weights in train\(\)"):
        Constraint(layer, 1.0, INF).attach(wrap(optimizer))


def test_earlier_hooks_of_a_lipkern_optimizer_see_capped_weights():
    layer, seen = create_layer(), []
    optimizer = make_optimizer("Adam", layer.parameters())
    optimizer.register_step_post_hook(lambda *_: seen.append(compute_true_norm(layer, INF)))
    Constraint(layer, 1.0, INF).attach(optimizer)
    optimizer.step()
    assert seen == [pytest.approx(1)]


@pytest.mark.parametrize("p", [1, 2, INF])
@best_backends
def test_a_hook_gives_the_same_bits_as_the_step_itself(device, p):
    def train(is_attached):
        layer = create_layer().to(device)
        optimizer, constraint = (
            make_optimizer("Adam", layer.parameters()),
            Constraint(layer, 1.0, p),
        )
        if is_attached:
            constraint.attach(optimizer)
        else:
            optimizer.register_step_post_hook(lambda *_: constraint.project())
        for _ in range(4):
            optimizer.step()
        return take_snapshot(layer, optimizer, constraint)

    assert_same(train(True), train(False))
