"""One-off l2 norms, against the real Jacobian and closed forms."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from l2_support import (
    approx_norm,
    best_l2_backends,
    compute_l2_norm,
    compute_ones_kernel_norm,
    make_matrix_with_spectrum,
    make_mixed_layers,
    set_weight,
)
from oracles import compute_true_norm, randomize_parameters
from oracles import layers as random_layers
from support import assert_same, assert_unchanged, every_dtype, every_layout, randn
from torch import nn

import lipkern
from lipkern._projections import convergence

pytestmark = pytest.mark.filterwarnings("error::lipkern.ConvergenceWarning")


def compute_true_norms(layers, sizes):
    return [compute_true_norm(layer, 2, size) for layer, size in zip(layers, sizes, strict=True)]


@torch.no_grad()
def compute_norms(layers, sizes=None):
    return lipkern.operator_norms(layers, 2, input_sizes=sizes).tolist()


@settings(max_examples=20)
@given(cases=st.lists(random_layers(), min_size=3, max_size=3))
def test_random_geometries_match_the_jacobian(l2_device, cases):
    layers, sizes = zip(*cases, strict=True)
    actual = compute_norms([layer.to(l2_device) for layer in layers], sizes)
    assert actual == approx_norm(compute_true_norms(layers, sizes))


@pytest.mark.parametrize(
    ("layer", "size", "expected"),
    [
        (nn.Conv2d(1, 1, 3, padding=1), (8, 8), 8.2909),
        (nn.Conv2d(4, 4, 1, groups=4), (5, 5), 1),
        (nn.ConvTranspose2d(2, 3, 1), (4, 4), math.sqrt(6)),
        (nn.Conv1d(1, 1, 3, stride=2), (4,), math.sqrt(3)),  # It never reads the last pixel.
        (nn.Conv1d(1, 1, 3, stride=2, padding=1), (4,), math.sqrt((5 + math.sqrt(5)) / 2)),
        (nn.Conv1d(1, 1, 1, stride=3, padding=1), (1,), 0),  # It reads nothing but padding.
        (nn.Linear(1, 1), None, 1),
    ],
    ids=str,
)
def test_kernels_of_ones(l2_device, layer, size, expected):
    assert compute_l2_norm(set_weight(layer, 1).to(l2_device), size) == approx_norm(expected)


def test_a_kernel_without_an_input_size_is_not_reshaped_to_a_matrix(l2_device):
    weight = torch.ones(1, 1, 3, 3, device=l2_device)
    assert 9 <= compute_l2_norm(weight) <= 9.2
    assert compute_l2_norm(weight.flatten(1)) == approx_norm(3)


@best_l2_backends
@pytest.mark.parametrize("size", [(300,), (20_000,), (64, 48), (150, 150), (12, 13, 14)], ids=str)
def test_the_clustered_spectrum_of_a_large_input(l2_device, size):
    layer = getattr(nn, f"Conv{len(size)}d")(1, 1, 3, padding=1)
    assert compute_l2_norm(set_weight(layer, 1).to(l2_device), size) == approx_norm(
        math.prod(map(compute_ones_kernel_norm, size))
    )


@best_l2_backends
@pytest.mark.parametrize(("channels", "side"), [(3, 64), (16, 32), (64, 8)])
def test_circular_convolutions_match_their_fourier_transform(l2_device, channels, side):
    layer = randomize_parameters(
        nn.Conv2d(channels, channels, 3, padding=1, padding_mode="circular")
    )
    symbols = torch.fft.rfft2(layer.weight.detach().double(), (side, side)).permute(2, 3, 0, 1)
    expected = torch.linalg.matrix_norm(symbols, 2).max().item()
    assert compute_l2_norm(layer.to(l2_device), side) == approx_norm(expected)


# The singular values below a top value of 1, as fractions of the second.
LOWER_SPECTRA = {
    "alone": torch.cat([torch.ones(1), torch.linspace(0.9, 0, 94)]),
    "all equal": torch.ones(95),
    "half equal": torch.cat([torch.ones(48), torch.linspace(0.999, 0, 47)]),
    "crowded": torch.linspace(0, 1.5, 95).cos(),
}


@best_l2_backends
@pytest.mark.parametrize("below", LOWER_SPECTRA.values(), ids=LOWER_SPECTRA)
@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1.2e-4, 1e-5, 1e-6])
def test_near_equal_top_singular_values(l2_device, below, gap):
    """Each order of the columns overlaps the start differently. One search misses a few."""
    matrix = make_matrix_with_spectrum([1, *(below.double() * (1 - gap))]).to(
        l2_device, torch.float32
    )
    count = 200 if gap == 1.2e-4 else 10
    orders = randn(count, len(matrix), device=l2_device).argsort(1)
    assert compute_norms([matrix[:, order] for order in orders]) == approx_norm([1] * count)


@best_l2_backends
def test_one_singular_value_just_above_two_million_others(l2_device):
    """Nearly the identity, but the replicated first pixel is stretched by 1 + ε, to first order."""
    layer = nn.Conv1d(1, 1, 3, padding=1, padding_mode="replicate")
    set_weight(layer, torch.tensor([[[1.5e-4, 1, -1.5e-4]]]))
    assert compute_true_norm(layer, 2, (100,)) == pytest.approx(1 + 1.5e-4, abs=1e-6)
    assert compute_l2_norm(layer.to(l2_device), 2_000_000) == approx_norm(1 + 1.5e-4)


@pytest.mark.parametrize("gap", [1e-2, 2e-4, 1e-6])
@pytest.mark.parametrize("largest_index", [0, 1])
def test_near_equal_groups(l2_device, gap, largest_index):
    """The one-tap group converges at once, and the other slowly."""
    weight = torch.stack(
        [torch.tensor([0.0, 1, 0]), torch.ones(3) / compute_ones_kernel_norm(200)]
    )[:, None]
    weight[largest_index] *= 1 + gap
    layer = set_weight(nn.Conv1d(2, 2, 3, padding=1, groups=2), weight)
    assert compute_l2_norm(layer.to(l2_device), 200) == approx_norm(1 + gap)


@pytest.mark.parametrize("scale", [1e-30, 1e-18, 1e-5, 1e6, 1e18, 1e30])
def test_large_and_small_weights(l2_device, scale):
    layers, sizes = make_mixed_layers(l2_device)
    for layer in layers:
        layer.weight.data *= scale
    assert compute_norms(layers, sizes) == approx_norm(compute_true_norms(layers, sizes))


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_large_and_small_float64_weights(l2_device, scale):
    weight = randn(9, 21, device=l2_device, dtype=torch.float64)
    assert compute_l2_norm(weight * scale) == approx_norm(compute_true_norm(weight, 2) * scale)


def test_groups_of_very_different_sizes(l2_device):
    weight = torch.tensor([1e-18, 0, 1e18, 1]).view(4, 1, 1).repeat(1, 1, 3)
    layer = set_weight(nn.Conv1d(4, 4, 3, padding=1, groups=4), weight)
    assert compute_l2_norm(layer.to(l2_device), 9) == approx_norm(
        1e18 * compute_ones_kernel_norm(9)
    )


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("corrupted", range(4))
def test_a_non_finite_weight_is_skipped_and_the_rest_are_projected(l2_device, value, corrupted):
    layers, sizes = make_mixed_layers(l2_device)
    layers[corrupted].weight.data.view(-1)[-2] = value
    with assert_unchanged(layers[corrupted]):
        before = lipkern.project_(layers, 0.5, 2, input_sizes=sizes)
    assert before.isfinite().tolist() == [i != corrupted for i in range(4)]
    del layers[corrupted], sizes[corrupted]
    assert compute_true_norms(layers, sizes) == approx_norm([0.5] * 3)


@every_dtype
def test_every_dtype_is_measured_and_capped_as_stored(l2_device, dtype):
    layers, sizes = make_mixed_layers(l2_device, dtype)
    expected = compute_true_norms(layers, sizes)
    before = lipkern.project_(layers, 1.0, 2, input_sizes=sizes)
    assert before.dtype == torch.promote_types(dtype, torch.float32)
    assert before.device == l2_device
    assert before.tolist() == approx_norm(expected)
    for after in compute_true_norms(layers, sizes):
        assert 1 - 1e-4 - torch.finfo(dtype).eps <= after <= 1 + 1e-4


def test_several_dtypes_and_a_batch_norm_in_one_call(l2_device):
    layers, sizes = make_mixed_layers(l2_device)
    layers = [layers[0].half(), layers[1], layers[2].double(), layers[3].bfloat16()]
    layers.insert(1, randomize_parameters(nn.BatchNorm1d(5)).to(l2_device))
    sizes.insert(1, None)
    assert compute_norms(layers, sizes) == approx_norm(compute_true_norms(layers, sizes))


@every_layout
def test_layouts(l2_device, layout):
    layers, sizes = make_mixed_layers(l2_device)
    expected = compute_true_norms(layers, sizes)
    for layer in layers:
        set_weight(layer, layout(layer.weight.data))
    assert compute_norms(layers, sizes) == approx_norm(expected)


def test_empty_and_zero_layers_among_others(l2_device):
    shapes = [(0, 3), (3, 0), (0, 2, 3), (2, 0, 3), (4, 4), (2, 2, 3)]
    weights = [torch.zeros(shape, device=l2_device) for shape in shapes]
    weights.insert(2, 2 * torch.eye(3, device=l2_device))
    sizes = [None if weight.dim() == 2 else 5 for weight in weights]
    assert compute_norms(weights, sizes) == approx_norm([0, 0, 2, 0, 0, 0, 0])
    assert compute_norms(weights[:1]) == [0]


def test_autocast_and_tf32_change_nothing(l2_device):
    layers, sizes = make_mixed_layers(l2_device)
    layers.append(randomize_parameters(nn.Conv2d(32, 32, 3)).to(l2_device))
    sizes.append((9, 9))
    plain = compute_norms(layers, sizes)
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(l2_device.type, torch.bfloat16):
            assert compute_norms(layers, sizes) == plain
    finally:
        torch.set_float32_matmul_precision(before)


def test_results_repeat_and_draw_nothing_from_torchs_generators(l2_device):
    layers, sizes = make_mixed_layers(l2_device)
    generators = [torch, torch.cuda] if l2_device.type == "cuda" else [torch]
    torch.manual_seed(1)
    states = [each.get_rng_state() for each in generators]
    first = compute_norms(layers, sizes)
    assert_same([each.get_rng_state() for each in generators], states)
    torch.manual_seed(2)
    assert compute_norms(layers, sizes) == first


def test_a_norm_that_does_not_converge_warns(l2_device, monkeypatch):
    monkeypatch.setattr(convergence, "_MAX_RESTARTS", 2)
    layers = [torch.eye(3, device=l2_device), set_weight(nn.Conv1d(1, 1, 3, padding=1), 1)]
    with pytest.warns(lipkern.ConvergenceWarning, match=r"norm of layer\(s\) \[1\] did not"):
        actual = compute_norms([layer.to(l2_device) for layer in layers], [None, 2000])
    assert actual[0] == approx_norm(1)
    assert 0.99 * compute_ones_kernel_norm(2000) < actual[1] < compute_ones_kernel_norm(2000)
