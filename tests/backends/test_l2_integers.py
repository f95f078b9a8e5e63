"""A step's search on a convolution whose weight an x86 CPU rounds to 16-bit integers.

Integers are used only if their error is small relative to the cap, and never in float64.
"""

import copy
import math
import platform

import pytest
import torch
from backend_registry import CPU_BACKENDS
from l2_support import TrackingArguments, compute_l2_norm, make_tracking_constraint, set_weight
from oracles import randomize_parameters
from support import LAYOUTS, assert_same, assert_unchanged, extend_cases, randn, use_threads
from torch import nn

from lipkern._backends import spectral
from lipkern._backends.lanczos_config import (
    MIN_TOLERANCE,
    TrackingOptions,
    create_tracking_config,
    get_limits,
)
from lipkern._backends.reference.tracking import track_layers_
from lipkern._core.geometry import decode_geometries

_BACKENDS = [name for name in CPU_BACKENDS if name not in ("reference", "emulated")]

pytestmark = [
    pytest.mark.parametrize("l2_device", _BACKENDS, indirect=True),
    pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 kernels use integers"),
]

LAYERS = {
    "tiles of 4 × 4": (nn.Conv2d(61, 50, 3, padding=1), (7, 15)),
    "tiles of 2 × 4": (nn.Conv2d(64, 64, 3, padding=1, padding_mode="reflect"), (2, 15)),
    "tiles of 2 × 2": (nn.Conv2d(128, 127, 3, padding=1, padding_mode="circular"), (4, 4)),
    "tiles at stride 2": (nn.Conv2d(64, 60, 3, 2, 1, padding_mode="replicate"), (15, 14)),
    "2 × 2 pixels": (nn.Conv2d(192, 190, 3, padding=1), (2, 2)),
    "tiles of 4": (nn.Conv1d(64, 64, 3, padding=1), (45,)),
    "no tiles": (nn.Conv2d(3, 62, 7, 2, 3), (13, 14)),
    "transposed groups": (nn.ConvTranspose2d(128, 64, 4, 2, 1, groups=2), (5, 6)),
}


def _scale_along(weight, dimension):
    factors = torch.logspace(0, -6, weight.shape[dimension])
    return (weight.movedim(dimension, -1) * factors).movedim(-1, dimension).contiguous()


# Each maps a standard normal weight to another one.
DISTRIBUTIONS = {
    "constant": torch.ones_like,
    "signs": torch.sign,
    "rank one": lambda weight: weight[:1] * weight[:, :1],
    "log-normal": lambda weight: weight * (2 * randn(*weight.shape, seed=1)).exp(),
    "rows over six decades": lambda weight: _scale_along(weight, 0),
    "channels over six decades": lambda weight: _scale_along(weight, 1),
    "one large channel": lambda weight: torch.cat([weight[:, :1], 1e-6 * weight[:, 1:]], dim=1),
}

every_layer = pytest.mark.parametrize("name", LAYERS)


def make_layer(name, dtype=torch.float32):
    layer, size = LAYERS[name]
    return randomize_parameters(copy.deepcopy(layer)).to(dtype), size


def track_norm(layer, size, cap=1e-30):
    """Returns one step's norm and vectors. The default cap is too small for integers."""
    tracked = TrackingArguments([layer], [size])
    tracked.caps, tracked.tolerance = [cap], MIN_TOLERANCE
    return tracked.step().item(), tracked.vectors


def track_reference_norm(layer, size):
    """Returns the norm and vectors of the same step in plain PyTorch, in float64."""
    tracked = TrackingArguments([copy.deepcopy(layer).double()], [size])
    operators = spectral.get_plan(tracked.weights, decode_geometries(*tracked.geometry)).operators
    options = TrackingOptions(tracked.iterations, MIN_TOLERANCE)
    config = create_tracking_config(options, 0, tracked.caps, tracked.step_count, None)
    estimates, _ = track_layers_(operators, tracked.weights, tracked.vectors, [], config)
    return estimates.norms.item(), tracked.vectors


def replace_limits(monkeypatch, **changes):
    monkeypatch.setattr(spectral, "get_limits", lambda dtype: get_limits(dtype)._replace(**changes))


def make_orthogonal_layer():
    """Every singular value is 1, so any rounding of the weight raises its norm."""
    weight = torch.zeros(256, 256, 3, 3)
    weight[:, :, 1, 1] = torch.linalg.qr(randn(256, 256)).Q
    return set_weight(nn.Conv2d(256, 256, 3, padding=1), weight), (2, 2)


def assert_integers_match_the_reference(layer, size):
    expected_norm, (expected_vector,) = track_reference_norm(layer, size)
    norm, (vector,) = track_norm(layer, size, expected_norm / 1.05)
    assert norm == pytest.approx(expected_norm, rel=1e-4)
    assert (vector - expected_vector).norm(dim=1).max() < 0.1
    float_norm, (float_vector,) = track_norm(layer, size)
    assert float_norm == pytest.approx(expected_norm, rel=2e-5)
    assert not torch.equal(vector, float_vector), "integers were not used"


@every_layer
def test_integers_match_the_reference(l2_device, name):
    assert_integers_match_the_reference(*make_layer(name))


@pytest.mark.parametrize("name", extend_cases(LAYERS))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_integers_match_the_reference_with_channels_last(l2_device, name, dtype):
    layer, size = make_layer(name, dtype)
    set_weight(layer, LAYOUTS["channels_last"](layer.weight.data))
    assert_integers_match_the_reference(layer, size)


@pytest.mark.parametrize("name", extend_cases(LAYERS))
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_cap_holds_for_any_distribution(l2_device, name, distribution):
    layer, size = make_layer(name)
    set_weight(layer, DISTRIBUTIONS[distribution](layer.weight.data))
    expected = track_norm(copy.deepcopy(layer).double(), size)[0]
    assert track_norm(layer, size, expected / 1.05)[0] == pytest.approx(expected, rel=5e-4)
    make_tracking_constraint(layer, expected / 1.05, size, method="rescale").project()
    assert 0.999 <= compute_l2_norm(layer, size) / (expected / 1.05) <= 1.02


@every_layer
def test_a_norm_that_the_stored_vector_misses_is_found(l2_device, name):
    """The stored vector is the top one of the first channels, and the others are 2.5% larger."""
    layer, size = make_layer(name)
    weight = layer.weight.data
    row_count, channel_count = len(weight) // 2 // layer.groups, weight.shape[1] // 2
    block = weight[:row_count, :channel_count].clone()
    weight.zero_()[:row_count, :channel_count] = block
    cap = compute_l2_norm(layer, size)
    constraint = make_tracking_constraint(layer, cap, size, method="rescale")
    for _ in range(3):
        constraint.project()
    weight[row_count : 2 * row_count, channel_count : 2 * channel_count] = 1.025 * block
    constraint.project()
    assert compute_l2_norm(layer, size) / cap == pytest.approx(1, abs=0.002)


@pytest.mark.parametrize("method", ["nearest", "rescale"])
def test_a_flat_spectrum_at_the_cap_is_not_written(l2_device, method):
    layer, size = make_orthogonal_layer()
    with assert_unchanged(layer.weight):
        make_tracking_constraint(layer, 1.0, size, method=method).project()
    assert track_norm(layer, size, 1.0)[0] <= 1


def test_a_flat_spectrum_is_rescaled_to_the_cap(l2_device):
    layer, size = make_orthogonal_layer()
    make_tracking_constraint(layer, 0.9, size, method="rescale").project()
    assert compute_l2_norm(layer, size) == pytest.approx(0.9, rel=2e-4)


@pytest.mark.parametrize("changes", [{"guaranteed_growth": math.inf}, {"max_overestimate": -1}])
def test_an_unconfirmed_search_is_repeated_without_integers(l2_device, monkeypatch, changes):
    layer, size = make_layer("tiles of 4 × 4")
    expected = track_norm(layer, size)
    replace_limits(monkeypatch, **changes)
    assert_same(track_norm(layer, size, expected[0] / 1.01), expected)


@every_layer
@pytest.mark.parametrize("scale", [2.0**-90, 2.0**-30, 2.0**30, 2.0**90])
def test_extreme_weights_have_the_scaled_norm(l2_device, name, scale):
    layer, size = make_layer(name)
    expected = track_norm(layer, size)[0] * scale
    layer.weight.data *= scale
    assert track_norm(layer, size, expected / 1.05)[0] == pytest.approx(expected, rel=1e-4, abs=0)


@every_layer
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_non_finite_weight_has_a_non_finite_norm(l2_device, name, value):
    layer, size = make_layer(name)
    cap = track_norm(layer, size)[0]
    layer.weight.data[1, 1] = value
    assert not math.isfinite(track_norm(layer, size, cap)[0])


@every_layer
def test_a_search_repeats_bit_for_bit_on_any_number_of_threads(l2_device, name):
    layer, size = make_layer(name)
    cap = track_norm(layer, size)[0] / 1.01
    results = []
    for thread_count in (1, 2, 5):
        with use_threads(thread_count):
            results.append(track_norm(layer, size, cap))
    assert_same(results[1:], results[:-1])
