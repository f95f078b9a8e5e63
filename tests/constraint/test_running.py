"""Scheduled caps, relative caps and metrics."""

import copy
import math
import pickle
from unittest import mock

import pytest
import torch
from oracles import compute_true_norm
from support import (
    INF,
    assert_same,
    assert_unchanged,
    every_method,
    every_p,
    make_constrained_training,
    make_input_batch,
    make_optimizer,
    make_small_model,
    randn,
    run_steps,
    take_snapshot,
)
from torch import nn

from lipkern import _C, Constraint
from lipkern._constraint.layers import CappedLayers

SIZES = {"0": (6, 6), "1": (1, 1), "4": None, "5": None}


def list_true_norms(model, p):
    return [compute_true_norm(model.get_submodule(k), p, size) for k, size in SIZES.items()]


def get_tolerance(p):
    return 0.02 if p == 2 else 1e-5


@every_p
@every_method
def test_a_schedule_applies_at_each_step_without_a_new_plan(device, p, method):
    model, optimizer, constraint = make_constrained_training(p, device, method=method, lr=1e-5)
    run_steps(optimizer, 1)
    with mock.patch.object(CappedLayers, "_update_states", side_effect=AssertionError):
        for cap in (0.2, 0.15, torch.tensor(0.125)):
            constraint.max_norm = cap
            run_steps(optimizer, 1)
            assert list_true_norms(model, p) == pytest.approx(
                [float(cap)] * 4, rel=get_tolerance(p)
            )
    assert constraint.max_norm == 0.125


def test_a_mapping_is_scheduled_by_key_and_a_reordered_one_selects_again():
    model = make_small_model()
    constraint = Constraint(model, {"*": 0.5, "[45]": 0.4}, 1)
    constraint.project()
    with mock.patch.object(CappedLayers, "_update_states", side_effect=AssertionError):
        constraint.max_norm = {"*": 0.3, "[45]": 0.2}
        constraint.project()
    assert list_true_norms(model, 1) == pytest.approx([0.3, 0.3, 0.2, 0.2], rel=1e-5)
    constraint.max_norm = {"[45]": 0.2, "*": 0.1}
    constraint.project()
    assert list_true_norms(model, 1) == pytest.approx([0.1] * 4, rel=1e-5)


@every_method
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("backend", "p"), [("emulated", 1), ("interpreter", 2)])
def test_gpu_kernels_read_the_caps_from_the_device(use_backend, backend, p, method, is_tied):
    """A graph's replay has the host's old values, and the device's new ones."""
    use_backend("emulated"), use_backend(backend)
    _C.select_cpu_backend("emulated")
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[0].weight.data, model[1].weight.data = randn(2, 3, 3)
    if is_tied:
        model[1].weight = model[0].weight
    optimizer = make_optimizer("SGD", model.parameters(), lr=1e-6)
    constraint = Constraint(model, 0.5, p, method=method, tolerance=0.5, iterations=3)
    state = constraint.state_dict()
    for layer in state["layers"].values():
        layer["warm"] = True
    constraint.load_state_dict(state)
    constraint.attach(optimizer)
    constraint.get_metrics()
    for layer_state in constraint._layers.states:
        layer_state.cap.fill_(0.25)
    run_steps(optimizer, 1 if p == 2 else 2)
    # The tolerance only has to separate the device's cap from the host's, which is twice as large.
    assert [compute_true_norm(x, p) for x in model] == pytest.approx([0.25] * 2, rel=0.1)


@every_p
@every_method
def test_metrics_are_what_the_last_projection_saw(device, p, method):
    model, optimizer, constraint = make_constrained_training(p, device, method=method)
    first = constraint.get_metrics()
    run_steps(optimizer, 2)
    constraint.max_norm = {"*": 0.25, "5": 9.0}
    unconstrained, its_optimizer = copy.deepcopy((model, optimizer))
    constraint.project()
    run_steps(optimizer, [5]), run_steps(its_optimizer, [5])
    metrics = constraint.get_metrics()
    assert metrics.names == tuple(SIZES) and metrics.norms.device == device
    expected = list_true_norms(unconstrained, p)
    for norm, true_norm in zip(metrics.norms.tolist(), expected, strict=True):
        assert (0.9 if p == 2 else 1 - 1e-5) < norm / true_norm < 1 + 1e-5  # l2: from below.
    assert metrics.caps.tolist() == [0.25, 0.25, 0.25, 9]
    counts = [layer["counts"] for layer in constraint.state_dict()["layers"].values()]
    assert metrics.hit_rates.tolist() == [hits / 4 for hits, _ in counts]
    assert metrics.hit_rates[3] <= 0.5 <= metrics.hit_rates[0]
    assert metrics.to_dict()["cap/5"] == 9 and len(metrics.to_dict()) == 12
    assert first.norms.isnan().all() and first.caps.tolist() == [0.25] * 4  # Copies.


@every_p
def test_a_skipped_step_leaves_the_metrics(device, p):
    _, optimizer, constraint = make_constrained_training(p, device, fused=True)
    run_steps(optimizer, 2)
    before = constraint.get_metrics()
    optimizer.found_inf = torch.ones((), device=device)
    run_steps(optimizer, 1)
    after = constraint.get_metrics()
    assert_same(after.hit_rates, before.hit_rates)
    assert (after.norms > 0.24).all()


def test_a_convolution_at_two_sizes_has_one_entry():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(1, 1, 3, padding=1)

        def forward(self, x):
            return self.conv(x), self.conv(x[..., :1])

    model = Twice()
    model.conv.weight.data.fill_(1)
    expected = compute_true_norm(model.conv, 2, (9,))
    constraint = Constraint(model, 2.0, 2, example_input=randn(1, 1, 9))
    constraint.project()
    assert constraint.get_metrics().to_dict() == pytest.approx(
        {"norm/conv": expected, "cap/conv": 2, "hit_rate/conv": 1}, rel=1e-4
    )


def make_relative(model, p, max_norm=0.5):
    return Constraint(model, max_norm, p, relative=True, example_input=make_input_batch())


@every_p
def test_relative_caps_are_multiples_of_the_norms_at_construction(p):
    model = make_small_model()
    norms, constraint = list_true_norms(model, p), make_relative(model, p)
    for share in (0.5, 0.45):
        constraint.max_norm = share
        constraint.project()
        expected = [share * norm for norm in norms]
        assert list_true_norms(model, p) == pytest.approx(expected, rel=get_tolerance(p))
        assert constraint.get_metrics().caps.tolist() == pytest.approx(expected, rel=1e-4)
    constraint.max_norm = {"5": 0.25}
    constraint = pickle.loads(pickle.dumps(constraint))
    constraint.project()
    assert constraint.norms() == pytest.approx({"5": norms[3] / 4}, rel=get_tolerance(p))


@every_p
def test_a_resumed_run_keeps_the_original_norms(p):
    def make_training(model):
        optimizer, constraint = make_optimizer("Adam", model.parameters()), make_relative(model, p)
        constraint.attach(optimizer)
        return model, optimizer, constraint

    model = make_small_model()
    model[5].weight.data.zero_()
    parts = make_training(model)
    run_steps(parts[1], 2)
    resumed = make_training(copy.deepcopy(model))
    resumed[2].project()
    for part, state in zip(resumed, take_snapshot(*parts), strict=True):
        part.load_state_dict(state)
    run_steps(parts[1], 2), run_steps(resumed[1], 2)
    assert_same(take_snapshot(*resumed), take_snapshot(*parts))
    assert list(resumed[2].norms()) == ["0", "1", "4"]


def test_relative_caps_need_finite_norms():
    with pytest.raises(ValueError, match="'0' has no data"):
        Constraint(make_small_model("meta"), 1.0, INF, relative=True)
    model = make_small_model()
    constraint = make_relative(model, 1)
    state = constraint.state_dict()
    state["reference_norms"]["4"] = -1.0
    with assert_unchanged(constraint), pytest.raises(ValueError, match="'4' has -1"):
        constraint.load_state_dict(state)
    model[4].weight.data[0, 0] = math.nan
    with pytest.raises(ValueError, match="'4' has nan"):
        make_relative(model, 1)


def test_a_replaced_layer_gets_its_own_relative_cap():
    model = make_small_model()
    constraint = make_relative(model, 1)
    constraint.project()
    model[5] = nn.Linear(20, 3)
    model[5].weight.data.fill_(2)
    constraint.project()
    assert constraint.norms()["5"] == pytest.approx(3, rel=1e-5)
