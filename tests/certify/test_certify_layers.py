"""One layer's bounds against its matrix."""

import itertools
import math

import pytest
import torch
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    certify_all_norms,
    compute_layer_upper_bound,
    compute_matrix,
    compute_matrix_norm,
    compute_spectral_bound,
    randomize_batch_norms,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lipkern._certify import spectral
from lipkern._certify.layer_bounds import compute_layer_lower_bound
from lipkern._certify.weights import scale_output_channels
from lipkern._layers.resolution import resolve_layer

MODES = ("zeros", "reflect", "replicate", "circular")


@st.composite
def draw_convolution(draw, max_sizes=(24, 7, 4)):
    """A module and the shape of its input."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    rank, groups = draw(st.integers(1, 3)), draw(st.integers(1, 2))

    def draw_per_axis(low, high):
        return [draw(st.integers(low, high)) for _ in range(rank)]

    channels = [groups * draw(st.integers(1, 3 if rank < 3 else 2)) for _ in range(2)]
    kernel, stride, dilation = (
        draw_per_axis(1, 5 - rank),
        draw_per_axis(1, 3),
        draw_per_axis(1, 4 - rank),
    )
    padding, size = draw_per_axis(0, 4 - rank), draw_per_axis(1, max_sizes[rank - 1])
    extent = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
    mode = draw(st.sampled_from((*MODES, "transposed")))
    if mode == "transposed":
        extra = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
        padding = [min(side, (e - 1) // 2) for side, e in zip(padding, extent, strict=True)]
        kind = getattr(nn, f"ConvTranspose{rank}d")
        conv = kind(*channels, kernel, stride, padding, extra, groups, dilation=dilation)
    else:
        min_sizes = [0 if mode == "zeros" else side + 1 for side in padding]
        size = [
            max(n, e - 2 * s, m)
            for n, e, s, m in zip(size, extent, padding, min_sizes, strict=True)
        ]
        kind = getattr(nn, f"Conv{rank}d")
        conv = kind(*channels, kernel, stride, padding, dilation, groups, padding_mode=mode)
    conv.double().requires_grad_(False)
    if draw(st.booleans()):  # nothing cancels, which brings the norm closest to the bounds
        conv.weight.abs_()
    return conv, (channels[0], *size)


def make_settings(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


@make_settings(200)
@given(draw_convolution())
def test_bounds_enclose_the_norm(case):
    conv, shape = case
    layer, matrix = resolve_layer(conv, shape[1:]), compute_matrix(conv, shape)
    for p in NORM_ORDERS:
        norm, lower, upper = (
            compute_matrix_norm(matrix, p),
            compute_layer_lower_bound(layer, p),
            compute_layer_upper_bound(layer, p),
        )
        assert lower <= norm * ROUNDING_FACTOR
        assert norm <= upper
        if p == 2 or conv.padding_mode == "zeros":
            assert lower == pytest.approx(norm, rel=1e-2 if p == 2 else 1e-8, abs=1e-9)
            assert upper == pytest.approx(norm, rel=1e-8, abs=1e-9)


@make_settings(400)
@given(draw_convolution(), st.sampled_from((0, 10**4, 10**5)), st.sampled_from((2, 32)))
def test_fourier_bound_is_above_the_norm(case, budget, oversampling):
    conv, shape = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(spectral, "OVERSAMPLING", oversampling)
        upper = compute_spectral_bound(resolve_layer(conv, shape[1:]), budget)
    assert compute_matrix_norm(compute_matrix(conv, shape), 2) <= upper


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.extended
def test_fourier_bound_on_every_short_axis(mode):
    # Boundary effects dominate here, and one wrong frequency out of so few breaks the bound.
    cases = itertools.product(range(1, 9), (2, 3, 4), (1, 2, 3), (1, 2, 3), (0, 1, 3))
    for size, taps, stride, dilation, padding in cases:
        conv = nn.Conv1d(1, 1, taps, stride, padding, dilation, padding_mode=mode).double()
        if size >= resolve_layer(conv).geometry.get_axes(conv.weight.shape)[0].smallest_input:
            layer = resolve_layer(conv, size)
            norm = compute_matrix_norm(compute_matrix(conv, (1, size)), 2)
            assert norm <= compute_spectral_bound(layer, budget=0), (conv, size)


@pytest.mark.parametrize(
    ("conv", "size", "max_ratio"),
    [
        (lambda: nn.Conv2d(4, 4, 3, padding=1), (14, 14), 1.03),
        (lambda: nn.Conv2d(3, 6, 5, 2, 2), (18, 17), 1.03),
        (lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2), (16, 16), 1.05),
        (lambda: nn.ConvTranspose2d(4, 2, 4, 2, 1), (10, 10), 1.03),
        (lambda: nn.Conv2d(4, 4, 3, 2, 1, padding_mode="circular"), (12, 10), 1 + 1e-8),
        (lambda: nn.Conv2d(4, 6, 1, 2), (9, 9), 1 + 1e-8),
        (lambda: nn.Conv2d(8, 8, 3, padding=1), (1, 1), 1 + 1e-8),
        (lambda: nn.Conv1d(2, 2, 3, padding=1), (400,), 1.002),
    ],
)
def test_fourier_bound_is_tight(conv, size, max_ratio):
    conv = conv().double().requires_grad_(False)
    norm = compute_matrix_norm(compute_matrix(conv, (conv.in_channels, *size)), 2)
    assert norm <= compute_spectral_bound(resolve_layer(conv, size), budget=0) <= max_ratio * norm


def test_peak_between_the_sampled_frequencies_is_covered():
    # |1 + 2z - z²/2|² peaks at cos ω = 1/2; other last taps move the peak across the grid.
    for last in torch.linspace(-0.6, -0.4, 9).tolist():
        weight = torch.tensor([[[1, 2, last]]], dtype=torch.float64)
        peak = torch.fft.rfft(weight.view(-1), 2**16).abs().max().item()
        assert peak <= compute_spectral_bound(resolve_layer(weight, (10**5,))) <= 1.002 * peak


def fill_with_ones(layer):
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("layer", "shape", "norms"),
    [
        (nn.Conv2d(1, 1, 3, padding=1), (1, 1, 8, 8), {1: 9, 2: 8.2909, math.inf: 9}),
        (nn.Conv2d(1, 1, 3, 2, 1), (1, 1, 8, 8), {1: 4}),
        (nn.Conv2d(1, 1, 3, padding=1, padding_mode="reflect"), (1, 1, 8, 8), {1: 16}),
        (nn.Conv1d(1, 1, 1, 2, 1), (1, 1, 1), {1: 0, 2: 0, math.inf: 0}),
        (nn.Conv2d(4, 4, 1, groups=4), (1, 4, 3, 3), {2: 1}),
        (nn.ConvTranspose2d(2, 3, 1), (1, 2, 3, 3), {1: 3, math.inf: 2}),
        (nn.Linear(5120, 1, dtype=torch.bfloat16), (1, 5120), {math.inf: 5120}),
    ],
)
def test_known_norms(layer, shape, norms):
    actual = certify_all_norms(fill_with_ones(layer), torch.zeros(shape, dtype=layer.weight.dtype))
    for p, norm in norms.items():
        layer_bounds = actual[p].layers[""]
        assert [layer_bounds.lower, layer_bounds.upper, actual[p].upper] == pytest.approx(
            [norm] * 3, 1e-5, 1e-9
        )


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
@pytest.mark.parametrize("p", NORM_ORDERS)
def test_extreme_weights(scale, p):
    weight = torch.randn(3, 2, 3, dtype=torch.float64)
    norm = scale * compute_matrix_norm(compute_matrix(lambda x: torch.conv1d(x, weight), (2, 6)), p)
    layer = resolve_layer(weight * scale, (6,))
    assert (
        0.999 * norm
        <= compute_layer_lower_bound(layer, p)
        <= norm
        <= compute_layer_upper_bound(layer, p)
        <= 1.001 * norm
    )


@pytest.mark.parametrize(("mode", "budget"), [("zeros", 250_000), ("circular", 0)])
def test_exact_bound_has_a_larger_budget(mode, budget):
    # The explicit matrix of both axes costs about 900,000 multiply-adds.
    conv = nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode).double().requires_grad_(False)
    expected = compute_matrix_norm(compute_matrix(conv, (2, 6, 6)), 2)
    assert compute_spectral_bound(resolve_layer(conv, (6, 6)), budget) == pytest.approx(expected)


@make_settings(40)
@given(draw_convolution(max_sizes=(6, 4, 3)))
def test_folding_preserves_linear_map(case):
    conv, shape = case
    norm = randomize_batch_norms(getattr(nn, f"BatchNorm{len(shape) - 1}d")(conv.out_channels))
    expected = compute_matrix(nn.Sequential(conv, norm), shape)
    scales = norm.weight / (norm.running_var + norm.eps).sqrt()
    conv.weight.copy_(scale_output_channels(resolve_layer(conv, shape[1:]), scales.detach()).weight)
    torch.testing.assert_close(compute_matrix(conv, shape), expected)


def test_folding_is_used_when_tighter():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2, eps=0.25))
    model[0].weight.data = torch.tensor([[8.0, 0], [0, 0.125]]).view(2, 2, 1)
    model[1].weight.data = torch.tensor([0.125, 8])
    model[1].running_var.fill_(0.75)
    for certificate in certify_all_norms(model, torch.zeros(1, 2, 5)).values():
        assert certificate.upper == pytest.approx(1)
        assert [layer.upper for layer in certificate.layers.values()] == pytest.approx([8, 8])


def test_batch_norm_over_another_axis_is_not_folded():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2, eps=0.25))
    model[0].weight.data = torch.tensor([[8.0, 0], [0, 0.125]])
    model[1].weight.data = torch.tensor([0.125, 8])
    model[1].running_var.fill_(0.75)
    for certificate in certify_all_norms(model, torch.zeros(1, 2, 2)).values():
        assert certificate.upper == pytest.approx(64)
