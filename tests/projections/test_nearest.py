"""The nearest point within a cap, against a float64 oracle that sorts each line of the Jacobian."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import (
    compute_jacobian,
    compute_true_norm,
    convolutions,
    dense_layers,
    layers,
    project_matrix,
    project_rows,
    randomize_parameters,
)
from support import (
    COLUMN_NORMS,
    HALVES,
    INF,
    LAYOUTS,
    LINE_NORMS,
    TWO_TO_INF,
    assert_no_write_outside_view,
    assert_same,
    assert_unchanged,
    ball_and_sphere,
    best_backends,
    every_dtype,
    every_fused_norm,
    every_layout,
    every_line_norm,
    randn,
    use_threads,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_


def assert_nearest(actual, expected, rtol=1e-5):
    """To `rtol` of the largest element that remains."""
    atol = rtol * expected.abs().max().item()
    torch.testing.assert_close(actual.detach().cpu().double(), expected, rtol=0, atol=atol)


@every_fused_norm
@ball_and_sphere
@every_layout
@every_dtype
def test_matrices_reach_the_nearest_point_and_hold_the_cap_as_stored(
    device, p, equality, layout, dtype
):
    shapes = [(1, 1), (3, 5), (33, 47), (2, 1301), (70, 16)]
    weights = [layout(randn(*shape, device=device, dtype=dtype)) for shape in shapes]
    before, caps = [weight.clone() for weight in weights], [0.01, 0.7, 5.0, 1.3, 3.0]
    if equality:  # Some lines of these are below the cap.
        caps[1:3] = [
            scale * compute_true_norm(x, p) for scale, x in zip((3, 0.9), weights[1:3], strict=True)
        ]
    norms = project_(weights, caps, p, equality=equality).tolist()
    assert norms == pytest.approx([compute_true_norm(weight, p) for weight in before], rel=2e-6)
    rtol = torch.finfo(dtype).eps if dtype in HALVES else 1e-5 if dtype == torch.float32 else 1e-12
    for weight, original, cap in zip(weights, before, caps, strict=True):
        assert compute_true_norm(weight, p) <= cap
        assert_nearest(weight, project_matrix(original, cap, p, equality), rtol)
        assert_no_write_outside_view(weight)
    with assert_unchanged(weights):
        project_(weights, caps, p, equality=equality)


@every_line_norm
@settings(max_examples=25)
@given(
    case=st.one_of(convolutions(modes=("zeros",)), dense_layers()),
    fraction=st.sampled_from([0.02, 0.5, 0.9]),
    channels_last=st.booleans(),
    equality=st.booleans(),
)
def test_every_whole_line_of_a_random_layer_is_its_nearest_point(
    device, p, equality, case, fraction, channels_last
):
    layer, size = copy.deepcopy(case[0]).to(device), case[1]
    if channels_last:
        layer.weight.data = LAYOUTS["channels_last"](layer.weight.data)
    cap, expected = fraction * operator_norm(layer, p).item(), copy.deepcopy(case[0]).double()
    project_(layer, cap, p, equality=equality)
    assert compute_true_norm(layer, p, size) <= cap

    values = expected.weight.detach().flatten().clone()
    for indices in list_whole_lines(expected, p):
        values[indices] = project_rows(values[indices][None], cap, p, equality)[0]
    assert_nearest(layer.weight.flatten(), values)


def list_whole_lines(layer, p):
    """From autograd: the weights that one input or one output reads, far from any border."""
    if isinstance(layer, nn.Linear):
        indices = torch.arange(layer.weight.numel()).view(layer.weight.shape)
        return list(indices.T if p in COLUMN_NORMS else indices)
    axes = list(zip(layer.kernel_size, layer.dilation, layer.stride, strict=True))
    margins = [kernel * dilation + 6 for kernel, dilation, _ in axes]
    sizes = [
        2 * margin * stride + stride for margin, (_, _, stride) in zip(margins, axes, strict=True)
    ]
    x = torch.ones(1, layer.in_channels, *sizes, dtype=torch.float64, requires_grad=True)
    y = layer(x)
    sums = torch.autograd.grad(y.sum(), x, create_graph=True)[0] if p in COLUMN_NORMS else y
    window = [
        slice(n // 2, n // 2 + stride)
        for n, stride in zip(sums.shape[2:], layer.stride, strict=True)
    ]
    lines = {
        tuple(
            torch.autograd.grad(total, layer.weight, retain_graph=True)[0]
            .flatten()
            .nonzero()[:, 0]
            .tolist()
        )
        for total in sums[0, :, *window].flatten()
    }
    return [torch.tensor(line) for line in lines if line]


@pytest.mark.parametrize("p", [1, INF])
@settings(max_examples=25)
@given(case=layers(), with_size=st.booleans())
def test_the_cap_holds_for_every_geometry_and_no_element_grows(device, p, case, with_size):
    layer, size = copy.deepcopy(case[0]).to(device), case[1]
    given_size = size if with_size else None
    before = layer.weight.detach().clone()
    cap = 0.6 * operator_norm(layer, p, input_size=given_size).item() or 1.0
    project_(layer, cap, p, input_sizes=[given_size])
    assert compute_true_norm(layer, p, size) <= cap
    assert operator_norm(layer, p, input_size=given_size).item() <= cap * (1 + 1e-7)
    assert (layer.weight.abs() <= before.abs()).all() and (layer.weight * before >= 0).all()


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_with_overlapping_lines_a_channel_within_the_cap_is_unchanged(device, mode, layout):
    layer = randomize_parameters(nn.Conv2d(11, 4, 3, 2, 1, padding_mode=mode)).to(device)
    layer.weight.data = LAYOUTS[layout](layer.weight.data)
    layer.weight.data[:, ::2] *= 0.01
    with assert_unchanged(layer.weight[:, ::2]):
        project_(layer, 2.0, 1)
    for channel in range(1, 11, 2):
        single = nn.Conv2d(1, 4, 3, 2, 1, padding_mode=mode)
        single.weight.data = layer.weight.data[:, [channel]].cpu()
        assert operator_norm(single, 1).item() == pytest.approx(2, rel=1e-6)


@every_line_norm
@every_dtype
def test_a_line_within_its_cap_keeps_every_bit(device, p, dtype):
    lines = randn(21, 37, device=device, dtype=dtype)
    lines[::2] *= 2**-10
    lines[0, :3] = torch.tensor([-0.0, 1e-7, 1e-40])
    weight = lines.T.contiguous() if p in COLUMN_NORMS else lines
    with assert_unchanged((weight.T if p in COLUMN_NORMS else weight)[::2]):
        project_(weight, 1.0, p)
    assert (weight.T if p in COLUMN_NORMS else weight)[0, 0].signbit()
    # docs/norms.md lets a bfloat16 line end up to 0.8% below its cap.
    assert compute_true_norm(weight, p) == pytest.approx(1, rel=0.01)


@every_line_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("excess", [1 + 1e-5, 1e3, 1e7])
def test_any_scale_and_any_excess(device, p, dtype, scale, excess):
    weight = randn(9, 100, device=device, dtype=dtype) * scale
    weight[0], weight[1, 1:] = scale, weight[1, 0]  # Lines of ties.
    weight = weight.T.contiguous() if p in COLUMN_NORMS else weight
    cap = compute_true_norm(weight, p) / excess
    expected = project_matrix(weight, cap, p)
    project_(weight, cap, p)
    assert compute_true_norm(weight, p) <= cap
    assert_nearest(weight, expected)


@pytest.mark.parametrize("p", [1, INF])
def test_a_cap_below_the_thresholds_resolution_keeps_the_largest_element(device, p):
    weight = torch.tensor([[1e10, -3e10, 2e10]], device=device)
    project_(weight.T if p in COLUMN_NORMS else weight, 1e-12, p)
    assert weight[0].tolist() == pytest.approx([0, -1e-12, 0], rel=1e-5, abs=0)


LONG_LINES = [(1, 70_001), (3, 40_000), (40, 3001)]


@every_fused_norm
@ball_and_sphere
@pytest.mark.parametrize("shape", LONG_LINES, ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_long_lines(device, p, equality, shape, transposed):
    lines = randn(*shape, device=device)
    lines[1::2] /= 4  # These are below the cap.
    weight = lines.T.contiguous().T if transposed else lines
    weight = weight.T if p in COLUMN_NORMS else weight
    cap = compute_true_norm(weight, p) / 2
    expected = project_matrix(weight, cap, p, equality)
    project_(weight, cap, p, equality=equality)
    assert compute_true_norm(weight, p) <= cap
    assert_nearest(weight, expected)


@best_backends
@every_fused_norm
@pytest.mark.parametrize(
    "shape", [(1, 2_000_003), (150_000, 3), (700, 900), (64, 40, 3, 3)], ids=str
)
def test_large_weights_give_the_same_bits_on_any_number_of_threads(device, p, shape):
    def project(threads):
        weight = randn(*shape, device=device)
        with use_threads(threads):
            return project_(weight, cap, p), weight

    cap = operator_norm(randn(*shape), p).item() / 3
    expected = project(1)
    assert_same([project(2), project(5)], [expected] * 2)
    if len(shape) == 2:
        assert_nearest(expected[1], project_matrix(randn(*shape), cap, p))


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_long_lines_with_tap_patterns(use_backend, device, layout, mode):
    layer = randomize_parameters(nn.Conv1d(3, 2500, 5, 2, 2, padding_mode=mode))
    layer.weight.data = LAYOUTS[layout](layer.weight.data)
    expected = copy.deepcopy(layer).double()
    project_(layer.to(device), 1000.0, 1)
    use_backend("reference")
    project_(expected, 1000.0, 1)
    assert_nearest(layer.weight, expected.weight.detach())


def test_a_kernel_past_the_tap_limit_takes_the_reference(device):
    layer = randomize_parameters(nn.Conv1d(2, 2, 5000)).to(device)
    expected = project_rows(
        layer.weight.detach().cpu().double().transpose(0, 1).flatten(1), 9.0, INF
    )
    project_(layer, 9.0, 1)
    assert_nearest(layer.weight.transpose(0, 1).flatten(1), expected)


@pytest.mark.parametrize("p", [2, *LINE_NORMS.values()], ids=str)
@every_dtype
def test_batch_norm_clips_each_channel(device, p, dtype):
    layer = randomize_parameters(nn.BatchNorm1d(300)).to(device, dtype)
    layer.running_var.copy_(randn(300, seed=1).square())
    layer.running_var[0] = 0  # A constant channel, which would set the whole layer's scale.
    limits = 1.5 * (layer.running_var.double() + layer.eps).sqrt()
    expected = layer.weight.detach().double().clamp(-limits, limits)
    is_within = expected == layer.weight
    project_(layer, 1.5, p)
    assert 50 < is_within.sum() < 250
    assert_same(layer.weight[is_within].double(), expected[is_within])
    assert (layer.weight.abs() <= limits).all()
    rtol = max(torch.finfo(dtype).eps, 1e-6)
    torch.testing.assert_close(layer.weight.double(), expected, rtol=rtol, atol=0)


@every_fused_norm
@ball_and_sphere
@pytest.mark.parametrize("value", [math.nan, INF])
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_a_non_finite_weight_is_unchanged_and_the_others_are_projected(
    device, p, equality, value, layout
):
    weights = [LAYOUTS[layout](randn(20, 20, seed=i, device=device)) for i in range(3)]
    weights[1][7, 3] = value
    with assert_unchanged(weights[1]):
        assert project_(weights, 1.0, p, equality=equality).isfinite().tolist() == [
            True,
            False,
            True,
        ]
    assert [compute_true_norm(w, p) for w in weights[::2]] == pytest.approx([1, 1], rel=2e-6)


@every_layout
def test_a_tied_weight_holds_each_of_its_caps(device, layout):
    weight, other = (layout(randn(6, 9, seed=i, device=device)) for i in range(2))
    expected = project_matrix(weight, 2.0, INF)
    project_([weight, other, weight], [3.0, 1.0, 2.0], INF)
    assert_nearest(weight, expected)
    project_([weight, weight.T], [1.5, 0.5], INF)
    norms = [compute_true_norm(x, INF) for x in (weight, weight.T, other)]
    assert norms[0] <= 1.5 and norms[1:] == pytest.approx([0.5, 1], rel=1e-6)


@pytest.mark.parametrize("p", [1, INF])
@pytest.mark.parametrize(("method", "expected"), [("nearest", 1.0), ("rescale", 0.1)])
def test_projected_sgd_reaches_the_optimum_of_a_convex_problem(p, method, expected):
    layer = nn.Linear(4, 4, bias=False)
    target = torch.diag(torch.tensor([10.0, 1, 1, 1]))
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.05)
    Constraint(layer, 1.0, p, method=method).attach(optimizer)
    for _ in range(300):
        optimizer.zero_grad()
        (layer.weight - target).square().sum().backward()
        optimizer.step()
    optimum = torch.diag(torch.tensor([1.0, expected, expected, expected]))
    torch.testing.assert_close(layer.weight, optimum, rtol=0, atol=1e-4)


@settings(max_examples=25)
@given(case=st.one_of(convolutions(modes=("zeros",)), dense_layers()))
def test_the_unit_norm_bounds_every_row_of_the_jacobian(device, case):
    layer, size = copy.deepcopy(case[0]).to(device), case[1]
    values = case[0].weight.detach().double().flatten()
    lines = list_whole_lines(copy.deepcopy(case[0]).double(), TWO_TO_INF)
    norm = operator_norm(layer, TWO_TO_INF).item()
    assert norm == pytest.approx(max(values[line].norm().item() for line in lines), rel=1e-6)
    assert compute_jacobian(layer, size).norm(dim=1).max() <= norm * (1 + 1e-6)
    project_(layer, norm / 2, TWO_TO_INF, method="rescale")
    torch.testing.assert_close(layer.weight.cpu(), case[0].weight / 2, rtol=2e-6, atol=0)


def test_an_unknown_method_is_refused():
    weight = randn(3, 3)
    with (
        assert_unchanged(weight),
        pytest.raises(ValueError, match="'nearest' or 'rescale', got 'clip'"),
    ):
        project_(weight, 1.0, 1, method="clip")
    with pytest.raises(ValueError, match="method must be"):
        Constraint(nn.Linear(3, 3), 1.0, 1, method=None)


@pytest.mark.parametrize("groups", [1, 2])
def test_a_few_long_columns_above_the_cap_among_many_within_it(device, groups):
    layer = randomize_parameters(nn.Conv1d(1100 * groups, 130 * groups, 1, groups=groups))
    columns = layer.weight.data.view(groups, 130, 1100).mT
    for group, channel in ((0, 0), (-1, 255), (-1, 256), (0, 1099)):
        columns[group, channel] *= 3
    expected = project_rows(columns.flatten(0, 1).double(), 150.0, 1)
    project_(layer.to(device), 150.0, 1)
    actual = layer.weight.detach().view(groups, 130, 1100).mT.flatten(0, 1).cpu().double()
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)
