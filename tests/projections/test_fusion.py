"""A projection inside the step's kernel gives the bits of a step followed by a projection."""

from unittest import mock

import emulation
import pytest
import torch
from backend_registry import PRIMARY_BACKENDS
from oracles import compute_true_norm, randomize_parameters
from support import (
    INF,
    LAYOUTS,
    assert_same,
    ball_and_sphere,
    best_backends,
    every_dtype,
    every_fused_norm,
    every_half,
    every_method,
    every_optimizer,
    extend_cases,
    make_optimizer,
    run_steps,
    set_gradients,
    take_snapshot,
    use_threads,
)
from torch import nn

from lipkern import Constraint, operator_norms
from lipkern._projections.plan import PlannedBatch


def make_small_layers():
    return [
        nn.Linear(37, 21),
        nn.Conv2d(5, 6, 3, stride=2, padding=1),
        nn.BatchNorm2d(19),
        nn.Conv1d(6, 6, 3, padding=1, groups=6, padding_mode="reflect"),
        nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2),
    ]


class Packed(nn.Module):
    """Blocks that start at any alignment, and more parameters than one launch prepares."""

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList(nn.GRUCell(7, 5, bias=False) for _ in range(33))
        self.attention, self.embedding = nn.MultiheadAttention(33, 3), nn.Embedding(70, 9)
        self.norm = nn.LayerNorm(11)


def make_large_layers():
    return [
        nn.Linear(3001, 150),
        nn.Linear(70_001, 2),
        nn.Linear(3, 40_000),
        nn.Conv2d(64, 300, 3, stride=2),
        nn.Conv2d(96, 192, 3),
        nn.BatchNorm2d(700),
    ]


def train(
    make_layers,
    is_fused,
    p,
    method,
    device,
    dtype=torch.float32,
    layout="contiguous",
    name="Adam",
    steps=3,
    equality=False,
):
    model = randomize_parameters(nn.ModuleList(make_layers())).to(device, dtype)
    for layer in model:
        if layer.weight.dim() > 1:
            layer.weight.data = LAYOUTS[layout](layer.weight.data)
    caps = {str(i): 0.7 * norm for i, norm in enumerate(operator_norms(model, p).tolist())}
    optimizer = make_optimizer(name, model.parameters(), lr=0.1)
    constraint = Constraint(model, caps, p, method=method, equality=equality)
    if is_fused:
        constraint.attach(optimizer)
    for seed in range(steps):
        run_steps(optimizer, [seed])
        if not is_fused:
            constraint.project()
    return take_snapshot(model, optimizer, constraint)


@every_fused_norm
@every_method
@pytest.mark.parametrize("layout", ["contiguous", "channels_last", "misaligned"])
@ball_and_sphere
def test_small_layers(device, p, method, layout, equality):
    def train_both(is_fused):
        return train(
            make_small_layers, is_fused, p, method, device, layout=layout, equality=equality
        )

    assert_same(train_both(True), train_both(False))


@every_fused_norm
@every_half
def test_spheres_in_16_bits(device, p, dtype):
    def train_both(is_fused):
        return train(make_small_layers, is_fused, p, "nearest", device, dtype, equality=True)

    assert_same(train_both(True), train_both(False))


@every_optimizer
@every_dtype
def test_every_optimizer_and_dtype(device, name, dtype):
    def train_both(is_fused):
        return train(make_small_layers, is_fused, INF, "nearest", device, dtype, name=name, steps=2)

    assert_same(train_both(True), train_both(False))


@every_fused_norm
@every_method
@pytest.mark.parametrize("device", [*PRIMARY_BACKENDS, "emulated"], indirect=True)
@pytest.mark.parametrize("equality", extend_cases([False, True]))
def test_large_layers(device, p, method, equality):
    options = {"steps": 2, "equality": equality}
    with use_threads(1):
        expected = train(make_large_layers, False, p, method, device, **options)
    with use_threads(3):
        assert_same(train(make_large_layers, True, p, method, device, **options), expected)


@best_backends
def test_a_warm_step_projects_in_the_kernel_also_the_layers_without_a_gradient(device):
    model = randomize_parameters(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))).to(device)
    optimizer = make_optimizer("Adam", model.parameters())
    Constraint(model, 1.0, INF).attach(optimizer)
    run_steps(optimizer, 1)
    set_gradients(model.parameters())
    model[0].weight.grad = None
    model[0].weight.data.mul_(2)
    versions = [layer.weight._version for layer in model]
    with mock.patch.object(PlannedBatch, "project_") as separate:
        optimizer.step()
    assert not separate.called
    assert [compute_true_norm(layer, INF) for layer in model] == pytest.approx([1, 1], rel=1e-6)
    assert all(layer.weight._version > old for layer, old in zip(model, versions, strict=True))


@every_method
def test_a_non_finite_line_is_unchanged_and_reported(device, method):
    model = randomize_parameters(nn.Sequential(nn.Linear(9, 9), nn.Linear(9, 9))).to(device)
    optimizer = make_optimizer("SGD", model.parameters(), lr=0.0)
    (constraint := Constraint(model, 1.0, INF, method=method)).attach(optimizer)
    run_steps(optimizer, 1)
    for layer in model:
        layer.weight.data.mul_(2)
    model[0].weight.data[3, 0] = INF
    expected = model[0].weight[3].detach().clone()
    run_steps(optimizer, 1)
    assert_same(model[0].weight[3], expected)
    assert constraint.norms() == {"0": INF, "1": pytest.approx(1)}
    assert constraint.state_dict()["layers"]["0"]["counts"].tolist() == [1, 2]


def test_two_constraints_on_one_optimizer_both_hold(device):
    layer = randomize_parameters(nn.Linear(9, 9)).to(device)
    optimizer = make_optimizer("Adam", layer.parameters(), lr=0.5)
    for p in (1, INF):
        Constraint(layer, 1.0, p).attach(optimizer)
    run_steps(optimizer, 3)
    assert max(compute_true_norm(layer, p) for p in (1, INF)) <= 1


@every_method
@pytest.mark.parametrize(("p", "dtype"), [(1, torch.float32), (INF, torch.bfloat16)], ids=str)
def test_blocks_of_one_parameter_are_projected_in_its_step(device, p, dtype, method):
    def train_blocks(is_fused):
        model = randomize_parameters(Packed()).to(device, dtype)
        optimizer = make_optimizer("Adam", model.parameters(), lr=0.1)
        caps = dict.fromkeys((nn.Module, nn.Embedding, nn.LayerNorm), 0.7)
        constraint = Constraint(model, caps, p, method=method)
        if is_fused:
            constraint.attach(optimizer)
        for seed in range(2):
            run_steps(optimizer, [seed])
            if not is_fused:
                constraint.project()
        return take_snapshot(model, optimizer, constraint)

    assert_same(train_blocks(True), train_blocks(False))


@pytest.mark.extended
def test_blocks_add_no_launch_to_a_step(use_backend):
    def count_launches(model):
        optimizer = make_optimizer("Adam", model.parameters())
        Constraint(model, 0.1, INF).attach(optimizer)
        run_steps(optimizer, 1)
        before = emulation.get_launch_count()
        run_steps(optimizer, 1)
        return emulation.get_launch_count() - before

    use_backend("emulated")
    assert count_launches(nn.MultiheadAttention(8, 2)) == count_launches(nn.Linear(8, 8))
