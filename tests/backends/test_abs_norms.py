"""The l1, l-infinity and batch-norm norms against each layer's real Jacobian."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from oracles import compute_true_norm, convolutions, layers, randomize_parameters
from support import (
    INF,
    LAYOUTS,
    absolute_sums,
    assert_same,
    best_backends,
    every_dtype,
    every_layout,
    every_p,
    randn,
    use_threads,
)
from torch import nn

from lipkern import operator_norm, operator_norms

TOLERANCE = 2e-6


def fill_weight(layer, value=1.0):
    nn.init.constant_(layer.weight, value)
    return layer


def assert_bounds(layer, size, device):
    on_device = copy.deepcopy(layer).to(device)
    for p in (1, INF):
        at_size = operator_norm(on_device, p, input_size=size).item()
        assert compute_true_norm(layer, p, size) <= at_size * (1 + TOLERANCE)
        assert at_size <= operator_norm(on_device, p).item() * (1 + TOLERANCE)


@settings(max_examples=40)
@given(case=layers())
def test_norms_bound_the_jacobian(device, case):
    assert_bounds(*case, device)


@settings(max_examples=300)
@given(case=convolutions(transposed=False, modes=("reflect", "replicate", "circular")))
def test_padding_that_repeats_pixels_is_bounded(case):
    assert_bounds(*case, "cpu")


def has_few_pixels(case):
    return len(case[1]) < 3


@settings(max_examples=25)
@given(case=convolutions(modes=("zeros",)).filter(has_few_pixels))
def test_with_zero_padding_and_an_interior_norms_are_exact(device, case):
    layer, _ = case
    axes = zip(layer.kernel_size, layer.dilation, layer.stride, strict=True)
    size = tuple(2 * d * (k - 1) + 2 * s + 2 for k, d, s in axes)
    if layer.transposed:
        size = tuple(
            n // s + 2 * q for n, s, q in zip(size, layer.stride, layer.padding, strict=True)
        )
    for p in (1, INF):
        actual = operator_norm(copy.deepcopy(layer).to(device), p).item()
        assert actual == pytest.approx(compute_true_norm(layer, p, size), rel=TOLERANCE)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_l1_is_tight_for_positive_weights_in_every_padding_mode(device, mode, stride):
    layer = randomize_parameters(nn.Conv1d(2, 3, 5, stride, padding=3, padding_mode=mode)).to(
        device
    )
    layer.weight.data.abs_()
    true = {size: compute_true_norm(layer, 1, (size,)) for size in (*range(4, 20), 100, 101)}
    for size in (4, 7, 8, 100, 101):
        assert operator_norm(layer, 1, input_size=size).item() == pytest.approx(
            true[size], rel=TOLERANCE
        )
    assert operator_norm(layer, 1).item() >= max(true.values()) * (1 - TOLERANCE)


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_kernels_with_too_many_patterns_are_still_bounded(device, mode):
    long = nn.Conv1d(1, 2, 71, stride=2, padding=35, padding_mode=mode)
    cube = nn.Conv3d(1, 1, 7, stride=2, padding=3, padding_mode=mode)
    for layer, size in ((long, (37,)), (long, (90,)), (cube, (5, 4, 7))):
        assert_bounds(fill_weight(layer), size, device)


@pytest.mark.parametrize(
    ("layer", "p", "expected"),
    [
        (nn.Conv2d(1, 1, 3, padding=1), 1, 9),
        (nn.Conv2d(1, 1, 3, padding=1, stride=2), 1, 4),
        (nn.Conv2d(1, 1, 3, padding=1, stride=2, dilation=2), 1, 9),
        (nn.Conv2d(4, 4, 1, groups=4), 1, 1),
        (nn.Conv3d(2, 3, (3, 2, 5), stride=(2, 2, 3)), 1, 3 * 2 * 1 * 2),
        (nn.Conv3d(2, 3, (3, 2, 5), stride=(2, 2, 3)), INF, 2 * 30),
        (nn.ConvTranspose2d(2, 3, 1), 1, 3),
        (nn.ConvTranspose2d(2, 3, 1), INF, 2),
        (nn.ConvTranspose3d(2, 3, 4, stride=2), INF, 2 * 8),
    ],
    ids=str,
)
def test_weights_of_ones(device, layer, p, expected):
    assert operator_norm(fill_weight(copy.deepcopy(layer)).to(device), p) == expected


def test_reflect_padding_counts_a_pixel_several_times(device):
    layer = fill_weight(nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect")).to(device)
    assert operator_norm(layer, 1, input_size=(8, 8)) == 16
    assert operator_norm(layer, 1) >= 16


# Short lines have no tiles; the others end within a vector, a tile or a band of tiles.
SHAPES = [
    (1, 1), (3, 15), (15, 3), (16, 16), (17, 33), (130, 24), (9, 2051), (2051, 9), (1, 40_003),
    (40_003, 1), (2, 36_864), (131, 300), (35, 4001), (70, 1, 3, 3), (1, 700, 3),
    (20, 5, 3), (18, 8, 3, 3), (140, 3, 2, 3), (17, 2, 2, 3, 2),
]  # fmt: skip


def compute_line_norm(weight, p):
    """The paper's formula in float64: right for a bare weight."""
    lines = weight if p == INF else weight.transpose(0, 1)
    return lines.cpu().double().abs().flatten(1).sum(1).max().item()


@absolute_sums
@every_layout
@every_dtype
def test_every_shape_and_layout(device, p, layout, dtype):
    weights = [layout(randn(*shape, device=device, dtype=dtype)) for shape in SHAPES]
    norms = operator_norms(weights, p)
    assert norms.device == device
    assert norms.dtype == (dtype if dtype == torch.float64 else torch.float32)
    error = 1e-13 if dtype == torch.float64 else TOLERANCE
    assert norms.tolist() == pytest.approx([compute_line_norm(w, p) for w in weights], rel=error)


@absolute_sums
def test_the_largest_line_is_found_wherever_it_is(device, p):
    weights = []
    for row, column in ((0, 0), (69, 0), (0, 128), (69, 128), (64, 127), (33, 96)):
        weights.append(torch.ones(70, 129, device=device))
        weights[-1][row, column] = -1000
    assert operator_norms(weights, p).tolist() == [999 + (70 if p == 1 else 129)] * len(weights)


@absolute_sums
@pytest.mark.parametrize("shape", [(19, 3), (21, 12), (43, 77)])
def test_each_row_and_column_counts_once(device, p, shape):
    rows, columns = shape
    weights = [torch.ones(shape, device=device) for _ in range(max(shape))]
    for i, weight in enumerate(weights):
        weight[i % rows, i % columns] = -1000
    assert operator_norms(weights, p).tolist() == [999 + shape[p == INF]] * len(weights)


@pytest.mark.parametrize(("channels", "groups"), [(300, 300), (600, 1), (12, 4)])
@every_layout
def test_the_tap_patterns_of_the_last_channel_count(device, layout, channels, groups):
    layer = fill_weight(nn.Conv2d(channels, channels, 3, 2, 1, groups=groups)).to(device)
    layer.weight.data[-1, -1, 1, 2] = -5000  # With the tap at (1, 0), where the corners have four.
    layer.weight.data = layout(layer.weight.data)
    assert operator_norm(layer, 1) == 4999 + 2 * channels // groups


@every_layout
@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_groups_and_strides_with_lines_long_enough_for_tiles(device, layout, kind):
    layer = randomize_parameters(kind(34, 38, 3, stride=2, padding=1, groups=2))
    expected = [
        compute_true_norm(layer, p, (3, 3) if layer.transposed else (5, 5)) for p in (1, INF)
    ]
    layer.weight.data = layout(layer.to(device).weight.data)
    assert [operator_norm(layer, p).item() for p in (1, INF)] == pytest.approx(
        expected, rel=TOLERANCE
    )


@best_backends
@absolute_sums
@pytest.mark.parametrize("shape", [(2, 3_000_001), (3_000_001, 2), (1100, 4100)])
def test_rounding_does_not_grow_with_the_size(device, p, shape):
    weight = torch.full(shape, 0.1, device=device)
    expected = weight[0, 0].item() * shape[p == INF]
    assert operator_norm(weight, p).item() == pytest.approx(expected, rel=TOLERANCE)


@absolute_sums
def test_thread_count_changes_nothing(device, p):
    shapes = [(300, 500), (5, 33_000), (40, 40)]
    weights = [randn(*shape, device=device, dtype=torch.float64) for shape in shapes]
    results = []
    for count in (1, 2, 5):
        with use_threads(count):
            results.append(operator_norms(weights, p))
    assert_same(results[1:], results[:1] * 2)


@every_p
@every_dtype
def test_batch_norm(device, p, dtype):
    layer = randomize_parameters(nn.BatchNorm1d(300, eps=0.03))
    layer.running_var.copy_(randn(300, seed=1).square())
    layer.to(device, dtype)
    assert operator_norm(layer, p).item() == pytest.approx(
        compute_true_norm(layer, 1), rel=TOLERANCE
    )


def test_batch_norm_with_gaps_and_a_wider_variance(device):
    layer = randomize_parameters(nn.BatchNorm1d(9)).to(device)
    layer.weight.data = LAYOUTS["sliced"](layer.weight.data.bfloat16())
    layer.running_var = LAYOUTS["sliced"](randn(9, device=device).square())
    assert operator_norm(layer, 1).item() == pytest.approx(
        compute_true_norm(layer, 1), rel=TOLERANCE
    )


@absolute_sums
def test_mixed_dtypes_and_empty_weights_in_one_call(device, p):
    dtypes = (torch.bfloat16, torch.float64, torch.float16, torch.float32)
    weights = [torch.full((20, 20), i + 1, device=device, dtype=d) for i, d in enumerate(dtypes)]
    weights[1:1] = [torch.ones(shape, device=device) for shape in ((0, 5), (5, 0), (3, 0, 2))]
    expected = torch.tensor([20, 0, 0, 0, 40, 60, 80], device=device, dtype=torch.float64)
    assert_same(operator_norms(weights, p), expected)


@absolute_sums
@every_dtype
def test_nan_and_infinity_reach_the_norm(device, p, dtype):
    weights = []
    for value in (math.nan, -INF):
        for shape, position in (((3, 3), 0), ((3, 3), -1), ((40, 41), 0), ((40, 41), -1)):
            weights.append(torch.ones(shape, device=device, dtype=dtype))
            weights[-1].view(-1)[position] = value
    assert not operator_norms(weights, p).isfinite().any()


def test_an_option_that_is_a_tensor_may_change_in_place():
    stride = torch.tensor(1)
    conv = nn.Conv1d(1, 1, 3, stride=(stride,))
    nn.init.ones_(conv.weight)
    assert operator_norm(conv, 1) == 3
    stride += 2
    assert operator_norm(conv, 1) == 1
