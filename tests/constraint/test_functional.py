"""`project_` in l1 and l-infinity."""

import math

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import (
    HALVES,
    INF,
    LAYOUTS,
    absolute_sums,
    assert_no_write_outside_view,
    assert_same,
    assert_unchanged,
    every_dtype,
    every_layout,
    every_p,
    make_small_model,
    randn,
    take_snapshot,
)
from torch import nn

from lipkern import operator_norm, operator_norms, project_


@absolute_sums
@every_layout
@every_dtype
def test_weights_end_just_within_their_cap(device, p, layout, dtype):
    shapes = [(3, 5), (33, 47), (3, 5501), (64, 128)]
    weights = [layout(randn(*shape, device=device, dtype=dtype)) for shape in shapes]
    before, caps = take_snapshot(*weights), [0.7, 1.0, 3.3, 11.0]
    norms = project_(weights, caps, p, method="rescale").tolist()
    assert norms == pytest.approx([compute_true_norm(weight, p) for weight in before], rel=2e-6)
    error = {torch.float32: 1e-6, torch.float64: 1e-12}.get(dtype, torch.finfo(dtype).eps + 1e-6)
    for weight, old, norm, cap in zip(weights, before, norms, caps, strict=True):
        assert compute_true_norm(weight, p) <= cap
        expected = old.double() * (cap / norm)
        smallest = 2.0**-24 if dtype == torch.float16 else 0
        torch.testing.assert_close(weight.double(), expected, rtol=error, atol=smallest)
        if dtype in HALVES:
            assert (weight.abs() <= expected.abs()).all()
        assert_no_write_outside_view(weight)
    with assert_unchanged(weights):
        project_(weights, caps, p, method="rescale")


@every_dtype
def test_a_weight_within_its_cap_keeps_every_bit(device, dtype):
    weight = torch.tensor([[1.0, -0.0, 1.0], [0.5, 0.25, 1e-7]], device=device, dtype=dtype)
    bits = weight.view(torch.int16)
    with assert_unchanged(bits):
        for cap in (2, 2.5, INF):
            assert project_(weight, cap, INF) == 2


@absolute_sums
def test_modules_are_capped_as_operators_and_biases_are_unchanged(device, p):
    layers = [
        randomize_parameters(nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2)).to(device),
        randomize_parameters(nn.ConvTranspose1d(3, 2, 5, stride=2)).to(device),
        randomize_parameters(nn.BatchNorm1d(5)).to(device),
        randomize_parameters(nn.Linear(7, 3)).to(device),
    ]
    with assert_unchanged([layer.bias for layer in layers], layers[2].running_var):
        norms = project_(layers, 0.3, p)
    assert not norms.requires_grad
    sizes = [(7, 7), (9,), None, None]
    actual = [compute_true_norm(layer, p, size) for layer, size in zip(layers, sizes, strict=True)]
    assert actual == pytest.approx([0.3] * 4, rel=2e-6)


@absolute_sums
@pytest.mark.parametrize("value", [math.nan, INF])
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_a_non_finite_weight_is_skipped_and_the_others_are_projected(device, p, value, layout):
    weights = [LAYOUTS[layout](randn(20, 20, seed=i, device=device)) for i in range(3)]
    weights[1][7, 3] = value
    with assert_unchanged(weights[1]):
        assert project_(weights, 1.0, p, method="rescale").isfinite().tolist() == [
            True,
            False,
            True,
        ]
    assert [compute_true_norm(weight, p) for weight in weights[::2]] == pytest.approx(
        [1, 1], rel=2e-6
    )


def test_hundreds_of_layers_keep_their_own_norms_and_caps(device):
    widths = [(2, 17, 0)[i % 3] for i in range(270)]  # CUDA takes 128 at a launch.
    weights = [torch.full((1, n), i + 1.0, device=device) for i, n in enumerate(widths)]
    expected = [n * (i + 1.0) for i, n in enumerate(widths)]
    caps = [1000.0 - 3 * i for i in range(270)]
    assert project_(weights, caps, INF).tolist() == expected
    after = [weight.sum().item() for weight in weights]
    assert after == pytest.approx(list(map(min, expected, caps)), rel=2e-6)


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_tied_weight_is_scaled_once_to_its_tightest_cap(device, layout, dtype):
    weight, other = (layout(torch.ones(4, 32, device=device, dtype=dtype)) for _ in range(2))
    norms = project_([weight, other, weight.T, weight], [16, 4, 0.5, 8], INF, method="rescale")
    assert norms.tolist() == [32, 32, 4, 32]
    assert weight.unique().tolist() == other.unique().tolist() == [1 / 8]


@pytest.mark.parametrize("axis", [0, 1])
def test_neighbouring_parts_of_one_tensor_are_separate_weights(device, axis):
    whole = torch.ones(4, 4, device=device)
    parts = whole.chunk(2, axis)
    project_(parts, [1, 2], INF if axis == 0 else 1, method="rescale")
    assert [part.unique().tolist() for part in parts] == [[0.25], [0.5]]


def test_weights_that_partly_overlap_are_rejected(device):
    whole = torch.ones(6, 4, device=device)
    for parts in ([whole[:4], whole[2:]], [whole, whole[:, ::2]], [whole[:, :3], whole[:, 1:]]):
        with assert_unchanged(whole), pytest.raises(ValueError, match="shares part of its memory"):
            project_(parts, 1.0, 1)


def test_one_layer_gives_a_scalar_and_any_iterable_a_vector():
    model = make_small_model()
    assert project_(model[4], 100, 1).shape == operator_norm(model[4], 1).shape == ()
    for layers in ([model[4], model[5]], model[4:], iter([model[4].weight, model[5]])):
        assert project_(layers, torch.tensor([100, 200]), 1).shape == (2,)
    assert project_([], 1.0, 1).shape == operator_norms([], 1).shape == (0,)


@pytest.mark.parametrize("sizes", [(8, 8), 8, [(8, 8)], [8], [torch.Size([8, 8])]], ids=str)
def test_ways_to_give_one_layers_input_size(sizes):
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")
    nn.init.ones_(layer.weight)
    assert operator_norms([layer], 1, input_sizes=sizes) == 16


def make_parametrized_layer():
    return nn.utils.parametrizations.weight_norm(nn.Linear(3, 3))


def make_inference_tensor():
    with torch.inference_mode():
        return torch.ones(3, 3, dtype=torch.float64)


@every_p
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (nn.ReLU, TypeError, "got ReLU"),
        (lambda: None, TypeError, "got NoneType"),
        (lambda: torch.ones(3), ValueError, "2 to 5 dimensions"),
        (lambda: torch.ones(3, 3, dtype=torch.int64), TypeError, "got int64"),
        (lambda: torch.ones(3, 3, dtype=torch.complex64), TypeError, "got complex64"),
        (lambda: torch.eye(3).to_sparse(), TypeError, "sparse"),
        (lambda: torch.ones(3).double().expand(3, 3), ValueError, "share memory"),
        (make_inference_tensor, RuntimeError, "inference mode"),
        (lambda: nn.BatchNorm1d(3, affine=False), ValueError, "affine=True"),
        (lambda: nn.LazyLinear(3), ValueError, "forward pass first"),
        (lambda: nn.LazyBatchNorm1d(), ValueError, "forward pass first"),
        (make_parametrized_layer, ValueError, "layer 1 is computed"),
        (lambda: nn.Linear(3, 3).weight * 2, ValueError, "layer 1 is computed"),
    ],
)
def test_a_bad_layer_stops_the_call_before_any_write(p, make, error, message):
    valid, invalid = randn(4, 4), make()
    with assert_unchanged(valid), pytest.raises(error, match=message):
        project_([valid, invalid], 0.1, p)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *[({"max_norm": c}, ValueError, "must be positive") for c in (0, -1, math.nan, [1, 0])],
        *[({"max_norm": c}, TypeError, "must be a number") for c in (None, True, "1", [1, None])],
        ({"max_norm": [1, 1, 1]}, ValueError, "3 entries for 2 layers"),
        *[({"p": p}, ValueError, "p must be 1, 2 or math.inf") for p in (0, 3, "inf", True, -INF)],
        *[({"input_sizes": s}, ValueError, "each of the 2 layers") for s in ([], 8, [(8, 8)])],
        ({"input_sizes": [None, (1, 2, 8, 8)]}, ValueError, "without batch and channels"),
        ({"input_sizes": [None, (0, 8)]}, ValueError, "positive"),
        ({"input_sizes": [None, (2, 8)]}, ValueError, "too small"),
    ],
    ids=str,
)
def test_bad_arguments(arguments, error, message):
    weights = [randn(4, 4), randn(2, 2, 3, 3)]
    with assert_unchanged(weights), pytest.raises(error, match=message):
        project_(weights, **{"max_norm": 0.1, "p": 1} | arguments)


def test_a_computed_weight_can_still_be_measured():
    layer = make_parametrized_layer()
    assert operator_norm(layer, 1).item() == pytest.approx(
        compute_true_norm(layer.weight, 1), rel=2e-6
    )


def test_projection_works_within_inference_mode(device):
    with torch.inference_mode():
        weight = torch.ones(2, 4, device=device)
        project_(weight, 1.0, INF, method="rescale")
    assert_same(weight, torch.full((2, 4), 0.25, device=device))


def test_a_layer_that_changes_between_calls_is_resolved_again():
    conv, norm = nn.Conv2d(1, 1, 3, padding=1), nn.BatchNorm1d(1, eps=3)
    nn.init.ones_(conv.weight)
    assert project_([conv, norm], 100, 1).tolist() == [9, 0.5]
    conv.stride, norm.eps = [2, 2], 15
    assert project_([conv, norm], 100, 1).tolist() == [4, 0.25]
