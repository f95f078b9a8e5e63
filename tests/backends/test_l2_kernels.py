"""Every path through the l2 kernels, and what their ops reject."""

import copy
import math

import pytest
import torch
from l2_paths import PATHS, every_path, get_true_norm, make_layer
from l2_support import (
    TrackingArguments,
    approx_norm,
    compute_l2_norm,
    make_matrix_with_spectrum,
    make_mixed_layers,
    set_weight,
)
from oracles import randomize_parameters
from support import LAYOUTS, assert_same, assert_unchanged, every_dtype, randn, use_threads
from torch import nn
from torch.nn.functional import normalize

from lipkern import operator_norm
from lipkern._backends import dispatch, spectral
from lipkern._backends.lanczos_config import TrackingOptions, create_tracking_config
from lipkern._backends.reference.tracking import track_layers_
from lipkern._core.geometry import decode_geometries

# A stored vector combines the Lanczos basis with coefficients of length 1, so it has length 1 while
# that basis is orthonormal. Once the iterations exceed a group's rank, the next basis vectors are
# normalised rounding errors, and can repeat the top singular vector. m copies give a length of up
# to √m, which only weights the next step's start. This tolerance is just under √3 − 1.
LOW_RANK_LENGTH_TOLERANCE = 0.7


def assert_step_matches_reference(tracked):
    weights = [weight.cpu() for weight in tracked.weights]
    vectors = [vector.cpu().clone() for vector in tracked.vectors]
    operators = spectral.get_plan(weights, decode_geometries(*tracked.geometry)).operators
    options = TrackingOptions(tracked.iterations, tracked.tolerance)
    config = create_tracking_config(options, 0, tracked.caps, tracked.step_count.cpu(), None)
    norms = tracked.step().cpu()
    expected = track_layers_(operators, weights, vectors, [], config)[0].norms
    tolerance = 1e-10 if weights[0].dtype == torch.float64 else 2e-5
    torch.testing.assert_close(norms, expected, rtol=tolerance, atol=0)
    for actual, vector, operator in zip(tracked.vectors, vectors, operators, strict=True):
        assert (normalize(actual.cpu()) - normalize(vector)).norm(dim=1).max() < 20 * tolerance
        max_rank = min(operator.rows * operator.outputs, operator.channels * operator.inputs)
        rtol = 20 * tolerance if max_rank > config.max_iterations else LOW_RANK_LENGTH_TOLERANCE
        torch.testing.assert_close(actual.cpu().norm(dim=1), vector.norm(dim=1), rtol=rtol, atol=0)


@every_path
def test_each_path_converges_to_the_true_norm(l2_device, path):
    assert compute_l2_norm(*make_layer(path, l2_device)) == approx_norm(get_true_norm(path))


@pytest.mark.filterwarnings("error::lipkern.ConvergenceWarning")
@pytest.mark.parametrize("taps", [3, 5])
def test_a_flat_spectrum_converges_to_rounding(l2_device, taps):
    """Winograd's rounding is at its worst on a corner tap, and is more than convergence allows."""
    conv = nn.Conv2d(16, 16, taps, padding=taps // 2, device=l2_device)
    nn.init.zeros_(conv.weight)
    conv.weight.data[:, :, 0, 0] = torch.linalg.qr(randn(16, 16)).Q
    assert operator_norm(conv, 2, input_size=8).item() == pytest.approx(1, abs=2e-6)


@every_path
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_each_path_matches_the_reference_step(l2_device, path, layout):
    layer, size = make_layer(path, l2_device)
    layer = set_weight(layer, LAYOUTS[layout](layer.weight.data))
    assert_step_matches_reference(TrackingArguments([layer], [size]))


@every_path
@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_each_path_handles_extreme_weights(l2_device, path, scale):
    plain, extreme = (
        TrackingArguments(*zip(make_layer(path, l2_device), strict=True)) for _ in range(2)
    )
    extreme.weights[0] *= scale
    assert extreme.step().item() == pytest.approx(plain.step().item() * scale, rel=1e-4)


@every_dtype
def test_all_paths_in_one_batch_match_the_reference_step(l2_device, dtype):
    cases = [make_layer(path, l2_device, dtype) for path in PATHS]
    assert_step_matches_reference(TrackingArguments(*zip(*cases, strict=True)))


@pytest.mark.interpreter
@pytest.mark.parametrize(("dtype", "count"), [(torch.float32, 4), (torch.float64, 2)], ids=str)
def test_a_small_batch_matches_the_reference_step(l2_device, dtype, count):
    layers, sizes = make_mixed_layers(l2_device, dtype)
    tracked = TrackingArguments(layers[:count], sizes[:count])
    tracked.iterations = 2
    assert_step_matches_reference(tracked)


@pytest.mark.parametrize(("iterations", "step_count"), [(1, 0), (3, 2**40 + 9), (9, 1)])
def test_other_iterations_and_step_counts_match_the_reference_step(
    l2_device, iterations, step_count
):
    tracked = TrackingArguments(*make_mixed_layers(l2_device))
    tracked.iterations = iterations
    tracked.step_count.fill_(step_count)
    assert_step_matches_reference(tracked)


@pytest.mark.interpreter
def test_a_search_stops_early_only_well_below_the_cap(l2_device):
    layer = set_weight(nn.Linear(60, 60), make_matrix_with_spectrum(torch.linspace(0, 1, 60)))
    errors = []
    for cap in (1.0, 1.5, 1000.0):
        tracked = TrackingArguments([layer.to(l2_device, torch.float32)], [None])
        tracked.caps, tracked.iterations, tracked.tolerance = [cap], 2, 0.2
        assert_step_matches_reference(copy.deepcopy(tracked))
        errors.append(1 - tracked.step().item())
    assert errors[0] < errors[1] < errors[2]


@pytest.mark.interpreter
def test_zero_extreme_and_non_finite_weights_in_one_step(l2_device):
    values = [0, 1e-18, 1e18, math.nan, math.inf]
    layers = [set_weight(nn.Linear(4, 9), value).to(l2_device) for value in values]
    tracked = TrackingArguments(layers, [None] * len(layers))
    tracked.iterations = 2
    with assert_unchanged(tracked.vectors[0], *tracked.vectors[3:]):
        norms = tracked.step()
    assert norms[:3].tolist() == pytest.approx([0, 6e-18, 6e18], rel=1e-3, abs=0)
    assert not norms[3:].isfinite().any()


@pytest.mark.interpreter
def test_a_skipped_step_does_not_write_the_vectors(l2_device):
    layers, sizes = make_mixed_layers(l2_device)
    tracked = TrackingArguments(layers[:2], sizes[:2])
    tracked.iterations, tracked.skip = 1, torch.ones((), device=l2_device)
    with assert_unchanged(tracked.vectors):
        tracked.step()
    tracked.skip.zero_()
    assert_step_matches_reference(tracked)


def test_a_step_repeats_bit_for_bit_on_any_number_of_threads(l2_device):
    if dispatch.get_spectral_backend(l2_device) == "reference":
        pytest.skip("torch's own products promise no order of summation")
    cases = [make_layer(path, l2_device) for path in PATHS]
    cases.append((randomize_parameters(nn.Linear(2000, 1100)).to(l2_device), None))
    cases.append((randomize_parameters(nn.Linear(200_000, 6)).to(l2_device), None))
    cases.append((randomize_parameters(nn.Conv2d(40, 32, 3)).to(l2_device), (40, 40)))
    cases.append((randomize_parameters(nn.Conv2d(16, 32, 3, stride=2)).to(l2_device), (80, 80)))

    def step(count, chosen):
        tracked = TrackingArguments(*zip(*chosen, strict=True))
        with use_threads(count):
            return tracked.step(), tracked.vectors

    # In a batch of one, a large layer is split between threads.
    for chosen in (cases, *([case] for case in cases[-4:] + cases[13:14])):
        expected = step(1, chosen)
        for count in (2, 5):
            assert_same(step(count, chosen), expected)


def _replace_argument(field, index, change):
    def corrupt(tracked):
        values = getattr(tracked, field)
        values[index] = change(values[index])

    return corrupt


def _set_field(field, change):
    return lambda tracked: setattr(tracked, field, change(tracked))


def _alias_vectors(tracked):
    tracked.vectors[2] = tracked.vectors[1].view(-1)[:18].view(3, 6)


BAD_CALLS = {
    "describes 4 weights, got 3": _set_field("weights", lambda t: t.weights[:3]),
    "vectors must have 4": _set_field("vectors", lambda t: t.vectors[:3]),
    "too few fields": _set_field("geometry", lambda t: (t.geometry[0][:-3], t.geometry[1])),
    "does not fit": _replace_argument("weights", 1, lambda w: w.flatten(1)),
    "weight of layer 1 must be float32": _replace_argument("weights", 1, torch.Tensor.double),
    "weight of layer 0 must be": _replace_argument("weights", 0, torch.Tensor.int),
    "vector of layer 3 must be float32": _replace_argument("vectors", 3, torch.Tensor.half),
    "vector of layer 0 must have 21": _replace_argument("vectors", 0, lambda v: v[:, 1:]),
    "vector of layer 2 must be contiguous": _replace_argument("vectors", 2, LAYOUTS["transposed"]),
    "vector of layer 2 must have a row per group": _replace_argument(
        "vectors", 2, lambda v: v.view(6, 3)
    ),
    "overlaps another": _alias_vectors,
    "inference mode": _replace_argument("vectors", 1, torch.inference_mode()(torch.clone)),
    "from 1 to 31, got 0": _set_field("iterations", lambda _: 0),
    "from 1 to 31, got 32": _set_field("iterations", lambda _: 32),
    "from 0.02 to 1, got 0.01": _set_field("tolerance", lambda _: 0.01),
    "caps must have 4": _set_field("caps", lambda t: t.caps[:3]),
    "4 positive entries": _replace_argument("caps", 1, lambda _: math.nan),
    "step_count must be int64": _set_field("step_count", lambda t: t.step_count.float()),
    "step_count must have 1": _set_field("step_count", lambda t: t.step_count.repeat(2)),
    "skip must have 1": _set_field("skip", lambda t: t.weights[0]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_rejected_before_anything_is_written(l2_device, message):
    tracked = TrackingArguments(*make_mixed_layers(l2_device))
    BAD_CALLS[message](tracked)
    errors = (TypeError, ValueError, RuntimeError)
    with assert_unchanged(tracked.vectors), pytest.raises(errors, match=message):
        tracked.step()


@pytest.mark.parametrize(
    ("size", "message"),
    [((2, 9), "too small"), ((9,), "2 positive"), ((0, 9), "positive"), (2**15, "too large")],
)
def test_bad_input_sizes_are_rejected(size, message):
    with pytest.raises(ValueError, match=message):
        compute_l2_norm(nn.Conv2d(2, 2, 3), size)


def test_the_gradient_op_checks_its_vectors():
    tracked = TrackingArguments(*make_mixed_layers())
    with pytest.raises(ValueError, match="vector of layer 0 must have 21"):
        torch.ops.lipkern.spectral_norm_gradients(
            tracked.weights, *tracked.geometry, tracked.vectors[::-1]
        )
