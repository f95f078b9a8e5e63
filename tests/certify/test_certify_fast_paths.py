"""Each shortcut against the general route."""

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import (
    ROUNDING_FACTOR,
    LambdaModule,
    compute_layer_upper_bound,
    compute_matrix,
    compute_matrix_norm,
    sample_jacobians,
)
from torch import nn

from lipkern import certify
from lipkern._certify import lag_gram, spectral
from lipkern._certify.layer_bounds import compute_layer_lower_bound
from lipkern._layers.resolution import resolve_layer

CONVOLUTIONS = [
    (lambda: nn.Conv2d(4, 3, 3, padding=1), (11, 12)),
    (lambda: nn.Conv2d(2, 5, 3, 2, 1), (13, 14)),
    (lambda: nn.Conv2d(3, 3, (2, 3), padding=2, dilation=(1, 2)), (7, 12)),
    (lambda: nn.Conv2d(3, 3, 2, padding=1, padding_mode="circular"), (6, 5)),
    (lambda: nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect"), (20,)),
    (lambda: nn.Conv1d(2, 2, 4, 3), (200,)),
    (lambda: nn.Conv3d(2, 2, 2), (4, 5, 4)),
    (lambda: nn.ConvTranspose2d(4, 2, 4, 2, 1), (8, 8)),
]


@pytest.mark.parametrize(("create_conv", "size"), CONVOLUTIONS)
@pytest.mark.parametrize("spread", [0.3, 10])
def test_lag_grams_match_the_blocks(create_conv, size, spread, monkeypatch):
    conv = create_conv().double().requires_grad_(False)
    layer, matrix = resolve_layer(conv, size), compute_matrix(conv, (conv.in_channels, *size))
    scales = torch.randn(3, conv.out_channels, dtype=torch.float64).mul(spread).sinh()
    scales[1, 0], scales[2] = 0, 0
    monkeypatch.setattr(spectral, "EXPLICIT_MATRIX_BUDGET", 0)
    expected = spectral.compute_spectral_bounds(layer, list(scales))

    monkeypatch.setattr(spectral, "MIN_LAG_GRAM_CHANNELS", 1)
    monkeypatch.setattr(spectral, "_bound_blocks", None)
    monkeypatch.setattr(lag_gram, "_MAX_BATCH_ENTRIES", 64)
    actual = spectral.compute_spectral_bounds(layer, list(scales))
    assert actual == pytest.approx(expected, rel=1e-8, abs=0)
    for bound, rows in zip(actual, [torch.ones(conv.out_channels), *scales], strict=True):
        scaled = matrix * rows.repeat_interleave(len(matrix) // len(rows))[:, None]
        assert compute_matrix_norm(scaled, 2) <= bound


def test_search_in_a_large_layer_stops_near_the_upper_bound():
    conv = nn.Conv2d(32, 32, 3, padding=1).double().requires_grad_(False)
    layer = resolve_layer(conv, (40, 40))
    conv.weight.abs_()
    upper = compute_layer_upper_bound(layer, 2)
    early, full = compute_layer_lower_bound(layer, 2, upper), compute_layer_lower_bound(layer, 2)
    assert 0.9949 * upper <= early < full <= upper


def write_to_new_tensor(x):
    y = 2 * x
    z = y + 1
    return y.add_(z).mul_(3).relu_()


def write_to_view(x):
    y = 2 * x
    y.view(2, 2).mul_(5)
    return y


def write_to_base(x):
    y = 2 * x
    view = y.flatten().view(2, 2)
    y.mul_(5)
    return view


def write_to_input(x):
    view = x.view(2, 2)
    x.mul_(5)
    return view


def write_through_dropout(x):
    y = 2 * x
    F.dropout(y, training=False).mul_(5)
    return y


@pytest.mark.parametrize(
    "f", [write_to_new_tensor, write_to_view, write_to_base, write_to_input, write_through_dropout]
)
def test_in_place_writes_reach_every_alias(f):
    slope = compute_matrix_norm(sample_jacobians(f, (4,), count=4), 2)
    actual = certify(LambdaModule(lambda _, x: f(x)), torch.zeros(4).double(), 2, search_steps=3)
    assert actual.lower <= slope <= actual.upper * ROUNDING_FACTOR
    assert actual.upper == pytest.approx(slope) and actual.lower > 0.5 * slope


def test_residual_block_needs_no_decomposition(monkeypatch):
    monkeypatch.setattr(torch.export.ExportedProgram, "run_decompositions", None)
    block = nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.ReLU(inplace=True))
    model = LambdaModule(lambda self, x: self.block(x).add_(x).relu_().flatten(1), block=block)
    assert certify(model, torch.zeros(1, 2, 3, 3), 2, search_steps=0).upper > 1
