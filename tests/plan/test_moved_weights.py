"""A plan survives a move of its weights to other addresses, as `flatten_parameters()` makes."""

from unittest import mock

import pytest
import torch
from oracles import randomize_parameters
from support import (
    INF,
    absolute_sums,
    assert_same,
    best_backends,
    every_p,
    make_optimizer,
    randn,
    run_steps,
)
from torch import nn

from lipkern import Constraint
from lipkern._projections.plan import PlannedBatch


def move_parameters(model):
    addresses = [param.data_ptr() for param in model.parameters()]
    if next(model.parameters()).is_cuda and isinstance(model, nn.RNNBase):
        model.flatten_parameters()
    else:
        for param in model.parameters():
            param.data = param.data.clone()
    assert addresses != [param.data_ptr() for param in model.parameters()]


def create_training(p, device, create_model=lambda: nn.LSTM(5, 4)):
    model = randomize_parameters(create_model()).to(device)
    optimizer = make_optimizer("Adam", model.parameters(), lr=0.1)
    (constraint := Constraint(model, 0.5, p)).attach(optimizer)
    run_steps(optimizer, 1)
    return model, optimizer, constraint


@best_backends
@every_p
@pytest.mark.parametrize(
    "create_model",
    [lambda: nn.LSTM(5, 4), lambda: nn.RNN(5, 4), lambda: nn.MultiheadAttention(4, 2)],
    ids=["LSTM", "RNN", "attention"],
)
@pytest.mark.parametrize("is_stepped", [True, False], ids=["step", "project"])
def test_moved_weights_are_projected_by_the_same_plan(device, p, create_model, is_stepped):
    def train(is_moved):
        model, optimizer, constraint = create_training(p, device, create_model)
        with mock.patch.object(Constraint, "_create_plan") as create_plan:
            for seed in (1, 2):
                if is_moved:
                    move_parameters(model)
                for param in model.parameters():
                    param.data.mul_(2)
                run_steps(optimizer, [seed]) if is_stepped else constraint.project()
        assert not create_plan.called
        assert max(constraint.norms().values()) == pytest.approx(0.5, rel=0.02)
        return model.state_dict()

    # A GPU's l2 kernels may round differently at another alignment.
    torch.testing.assert_close(train(True), train(False), rtol=1e-4, atol=1e-5)


@best_backends
@absolute_sums
def test_moved_weights_stay_fused_with_the_step(device, p):
    model, optimizer, constraint = create_training(p, device)
    move_parameters(model)
    with mock.patch.object(PlannedBatch, "project_") as separate_projection:
        run_steps(optimizer, [1])
    assert not separate_projection.called
    assert max(constraint.norms().values()) == pytest.approx(0.5, rel=1e-5)


def test_a_move_that_changes_a_shape_ends_the_plan():
    model = randomize_parameters(nn.GRUCell(5, 4))
    (constraint := Constraint(model, 0.5, INF)).project()
    model.weight_ih.data = randn(12, 9)
    constraint.project()
    assert model.weight_ih.abs().sum(1).tolist() == pytest.approx([0.5] * 12, rel=1e-5)


def test_a_move_that_ties_a_head_to_an_embedding_ends_the_plan():
    model = nn.Sequential(nn.Embedding(9, 4), nn.GRUCell(4, 4), nn.Linear(4, 9))
    (constraint := Constraint(randomize_parameters(model), 0.5, INF)).project()
    expected = model[0].weight.detach().clone()
    model[2].weight.data = model[0].weight.data
    constraint.project()
    assert_same(model[0].weight.detach(), expected)


@pytest.mark.gpu
@absolute_sums
def test_a_step_can_be_captured_after_flatten_parameters(use_backend, p):
    def train(is_captured):
        model, optimizer, _ = create_training(p, use_backend("cuda"))
        move_parameters(model)
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        for _ in range(3):
            graph.replay() if is_captured else optimizer.step()
        return model.state_dict()

    assert_same(train(True), train(False))
