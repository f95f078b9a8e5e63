"""What is particular to `equality=True` and to "fro". test_nearest.py has the nearest points."""

import copy

import pytest
import torch
from hypothesis import given, settings
from oracles import compute_true_norm, layers, project_matrix, randomize_parameters
from support import (
    COLUMN_NORMS,
    INF,
    LAYOUTS,
    LINE_NORMS,
    ONE_TO_TWO,
    TWO_TO_INF,
    absolute_sums,
    assert_same,
    assert_unchanged,
    best_backends,
    every_dtype,
    every_fused_norm,
    every_line_norm,
    every_method,
    make_constrained_training,
    make_optimizer,
    make_small_model,
    randn,
    run_steps,
    take_snapshot,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_

# docs/norms.md lets a projected norm end this far under its cap.
SHORTFALLS = {torch.float32: 1e-6, torch.float64: 1e-12, torch.bfloat16: 8e-3, torch.float16: 1e-3}
both_orders = pytest.mark.parametrize("layout", ["contiguous", "transposed"])


def get_weight(lines, p):
    """The view of `lines` whose lines in `p` are its rows."""
    return lines.T if p in COLUMN_NORMS else lines


def assert_at_cap(norms, cap, dtype):
    norms = torch.as_tensor(norms, dtype=torch.float64)
    assert cap * (1 - SHORTFALLS[dtype]) <= norms.min() and norms.max() <= cap


@every_fused_norm
@every_dtype
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
def test_rescaling_sets_the_norm_from_either_side_and_does_not_drift(device, p, dtype, layout):
    original = randn(19, 37, device=device, dtype=dtype)
    weights, norm = [LAYOUTS[layout](original) for _ in range(3)], compute_true_norm(original, p)
    weights[2].zero_()
    caps = [0.3 * norm, 7.3 * norm, 1.0]
    project_(weights, caps, p, method="rescale", equality=True)
    for weight, cap in zip(weights[:2], caps[:2], strict=True):
        assert_at_cap(compute_true_norm(weight, p), cap, dtype)
        expected = original.double() * (cap / norm)
        torch.testing.assert_close(weight.double(), expected, rtol=SHORTFALLS[dtype], atol=1e-7)
    assert not weights[2].any()
    with assert_unchanged(weights):
        project_(weights, caps, p, method="rescale", equality=True)


@every_line_norm
@every_dtype
@both_orders
def test_every_line_is_at_the_cap_except_a_zero_line(device, p, dtype, layout):
    lines = LAYOUTS[layout](randn(21, 37, device=device, dtype=dtype))
    lines[::2] /= 64
    lines[20] = 0
    project_(get_weight(lines, p), 3.0, p, equality=True)
    assert_at_cap(lines[:20].double().norm(2 if isinstance(p, tuple) else 1, dim=1), 3.0, dtype)
    assert not lines[20].any()


@absolute_sums
@both_orders
def test_from_inside_an_l1_sphere_magnitudes_grow_equally_and_zeros_turn_positive(
    device, p, layout
):
    lines = LAYOUTS[layout](torch.tensor([[-1.0, 3.0, 0.0, -0.0] * 5] * 2, device=device))
    project_(get_weight(lines, p), 60.0, p, equality=True)
    assert lines.flatten().tolist() == pytest.approx([-3, 5, 2, 2] * 10, rel=1e-6)


@every_fused_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@both_orders
def test_tiny_subnormal_and_huge_lines_reach_the_cap(device, p, dtype, layout):
    largest = 1e5 if p in (1, INF) else 1e37  # The oracle's threshold must resolve the cap.
    scales = torch.tensor([1e-39, 1e-30, 1e-20, 1, largest], dtype=torch.float64)
    lines = LAYOUTS[layout]((randn(5, 90).double() * scales[:, None]).to(device, dtype))
    weights = list(lines[:, None].clone()) if p == "fro" else [get_weight(lines, p)]
    expected = [project_matrix(weight, 0.5, p, equality=True) for weight in weights]
    project_(weights, 0.5, p, equality=True)
    actual = [weight.cpu().double() for weight in weights]
    torch.testing.assert_close(actual, expected, rtol=SHORTFALLS[dtype], atol=2e-6)


@pytest.mark.parametrize("p", [TWO_TO_INF, ONE_TO_TWO, "fro"], ids=str)
def test_a_float64_line_whose_squares_underflow_is_unchanged(device, p):
    weight = randn(3, 9, device=device, dtype=torch.float64) * 1e-160
    with assert_unchanged(weight):
        project_(weight, 1.0, p, equality=True)


@every_fused_norm
@settings(max_examples=20)
@given(case=layers())
def test_every_geometry_reaches_its_cap_and_bounds_its_jacobian(device, p, case):
    layer, size = copy.deepcopy(case[0]).to(device), case[1]
    for factor in (3.0, 0.6):
        cap = factor * operator_norm(layer, p).item()
        project_(layer, cap, p, equality=True)
        assert operator_norm(layer, p).item() == pytest.approx(cap, rel=2e-6)
        true_norm = compute_true_norm(layer.weight.flatten(1) if p == "fro" else layer, p, size)
        assert true_norm <= cap
        with assert_unchanged(layer):
            project_(layer, cap, p, equality=True)


def make_batch_norm(device, dtype):
    layer = randomize_parameters(nn.BatchNorm1d(300)).to(device, dtype)
    layer.running_var.copy_(randn(300, seed=1).square())
    layer.weight.data[7] = 0
    return layer, (layer.running_var.double() + layer.eps).sqrt()


@pytest.mark.parametrize("p", [2, *LINE_NORMS.values()], ids=str)
@every_dtype
def test_each_gain_is_set_to_the_cap_and_keeps_its_sign(device, p, dtype):
    layer, deviations = make_batch_norm(device, dtype)
    expected = 1.5 * deviations * layer.weight.detach().sign()
    project_(layer, 1.5, p, equality=True)
    assert (layer.weight.abs() <= expected.abs()).all()
    torch.testing.assert_close(layer.weight.double(), expected, rtol=SHORTFALLS[dtype], atol=0)
    with assert_unchanged(layer):
        project_(layer, 1.5, p, equality=True)


@every_method
def test_the_frobenius_norm_of_a_batch_norm_is_that_of_its_jacobian(device, method):
    layer, deviations = make_batch_norm(device, torch.float32)
    weight = layer.weight.detach().double().requires_grad_()
    (expected := (weight / deviations).norm()).backward()
    (norm := operator_norm(layer, "fro")).backward()
    assert norm.item() == pytest.approx(compute_true_norm(layer, "fro"), rel=1e-6)
    torch.testing.assert_close(layer.weight.grad, weight.grad.float())
    project_(layer, 2.0, "fro", method=method)
    torch.testing.assert_close(layer.weight, (weight * 2 / expected).float(), rtol=2e-6, atol=0)


def test_token_vectors_are_normalised_and_the_padding_vector_stays_zero(device):
    embedding = nn.Embedding(11, 6, padding_idx=3, device=device)
    free = copy.deepcopy(embedding)
    optimizers = [make_optimizer("Adam", x.parameters(), sigma=0) for x in (embedding, free)]
    Constraint(embedding, {nn.Embedding: 1.0}, ONE_TO_TWO, equality=True).attach(optimizers[0])
    for _ in range(3):
        for each, optimizer in zip((embedding, free), optimizers, strict=True):
            optimizer.zero_grad()
            each(torch.arange(11, device=device)).sum().backward()
            optimizer.step()
        free.weight.data = nn.functional.normalize(free.weight.data)
    torch.testing.assert_close(embedding.weight, free.weight)
    assert not embedding.weight[3].any()


def test_a_sphere_that_would_fill_the_padding_vector_is_refused():
    embedding = nn.Embedding(11, 6, padding_idx=3)
    with pytest.raises(ValueError, match="padding_idx"):
        Constraint(embedding, {nn.Embedding: 1.0}, INF, equality=True)
    with pytest.raises(ValueError, match="padding_idx"):
        project_(embedding, 1.0, INF, equality=True)


@every_fused_norm
@every_method
def test_relative_spheres_follow_the_initial_norms_and_a_schedule(p, method):
    model = make_small_model()
    optimizer = make_optimizer("AdamW", model.parameters(), weight_decay=20.0)
    constraint = Constraint(model, 1.0, p, method=method, equality=True, relative=True)
    constraint.attach(optimizer)
    initial = constraint.norms()
    for factor in (1.0, 2.5):
        constraint.max_norm = factor
        run_steps(optimizer, 2)
        expected = {name: factor * norm for name, norm in initial.items()}
        assert constraint.norms() == pytest.approx(expected, rel=2e-6)


@every_method
def test_only_a_norm_above_the_cap_is_a_hit(device, method):
    layer = nn.Linear(4, 3, device=device)
    constraint = Constraint(layer, 1.0, TWO_TO_INF, method=method, equality=True)
    for value in (2.0, 0.125):
        nn.init.constant_(layer.weight, value)
        constraint.project()
    assert constraint.get_metrics().to_dict() == {"norm/": 0.25, "cap/": 1, "hit_rate/": 0.5}


@best_backends
@every_fused_norm
def test_a_resumed_run_is_bit_identical(device, p):
    parts, resumed = (make_constrained_training(p, device, equality=True) for _ in range(2))
    run_steps(parts[1], 2)
    for part, saved in zip(resumed, take_snapshot(*parts), strict=True):
        part.load_state_dict(saved)
    run_steps(parts[1], [2, 3]), run_steps(resumed[1], [2, 3])
    assert_same(take_snapshot(*resumed), take_snapshot(*parts))


@every_method
def test_a_tied_weight_is_set_to_its_smallest_cap(device, method):
    weight, other = (randn(6, 9, seed=i, device=device) for i in range(2))
    project_([weight, other, weight], [20.0, 1.0, 30.0], INF, method=method, equality=True)
    assert [compute_true_norm(x, INF) for x in (weight, other)] == pytest.approx([20, 1])


def test_empty_weights_are_not_tied():
    weights = [torch.empty(0, 3), torch.empty(2, 0), LAYOUTS["sliced"](randn(3, 3))]
    project_(weights, 9.0, INF, equality=True)
    assert compute_true_norm(weights[2], INF) == pytest.approx(9)


def test_spheres_of_both_the_rows_and_the_columns_of_one_weight_are_refused(device):
    model = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4)).to(device)
    model[1].weight = model[0].weight
    with assert_unchanged(model), pytest.raises(ValueError, match="tied to a layer with other"):
        project_(list(model), 1.0, ONE_TO_TWO, equality=True)
    constraint = Constraint(model, {"0": 1.0, "1": 1.0}, ONE_TO_TWO, equality=True)
    with assert_unchanged(model), pytest.raises(ValueError, match="'1' is tied"):
        constraint.project()


@every_method
@pytest.mark.parametrize("cap", [0.0, INF, 1e5])
def test_a_sphere_that_the_dtype_cannot_hold_is_refused(method, cap):
    layer = nn.Linear(3, 3, dtype=torch.float16)
    project_(layer, 1.0, INF, method=method, equality=True)  # The next call has a stored plan.
    with assert_unchanged(layer), pytest.raises(ValueError, match=r"must be (positive|finite)"):
        project_(layer, cap, INF, method=method, equality=True)
    with assert_unchanged(layer), pytest.raises(ValueError, match=r"must be (positive|finite)"):
        Constraint(layer, cap, INF, method=method, equality=True).project()


def test_an_infinite_cap_cannot_be_assigned():
    constraint = Constraint(nn.Linear(3, 3), 1.0, "fro", equality=True)
    with pytest.raises(ValueError, match="must be finite"):
        constraint.max_norm = INF
    assert constraint.max_norm == 1
