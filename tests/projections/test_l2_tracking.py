"""A constraint's tracked l2 norms, from step to step."""

import copy
import io

import pytest
import torch
from l2_support import (
    approx_norm,
    make_matrix_with_spectrum,
    make_mixed_layers,
    make_tracking_constraint,
    set_weight,
    uses_gram_powers,
)
from oracles import compute_true_norm, randomize_parameters
from support import (
    assert_same,
    assert_unchanged,
    extend_cases,
    make_constrained_training,
    randn,
    run_steps,
    take_snapshot,
)
from torch import nn

import lipkern


@pytest.fixture(params=["nearest", "rescale"])
def method(request):
    return request.param


def assert_norms_near_cap(norms, cap):
    assert 0.98 * cap <= min(norms) <= max(norms) <= 1.02 * cap


def make_converged_constraint(layer, cap, method, size=None):
    """A constraint that has converged on the layer."""
    example = size and layer.weight.new_zeros(1, layer.in_channels, *size)
    constraint = lipkern.Constraint(layer, cap, 2, method=method, example_input=example)
    constraint.project()
    return constraint


def track_norms_after_replacement(layer, weight, cap, method, size=None, steps=3):
    """The layer's true norm after each projection, after tracking converged on the old weight."""
    constraint, norms = make_converged_constraint(layer, cap, method, size), []
    for _ in range(20):
        constraint.project()
    layer.weight.data.copy_(weight)
    for _ in range(steps):
        constraint.project()
        norms.append(compute_true_norm(layer, 2, size))
    return norms


def test_a_zero_weight_that_becomes_the_identity(l2_device, method):
    layer = set_weight(nn.Linear(5, 5), 0).to(l2_device)
    assert make_converged_constraint(layer, 0.5, method).norms() == {"": 0}
    assert layer.weight.count_nonzero() == 0
    norms = track_norms_after_replacement(layer, torch.eye(5), 0.5, method)
    nearest_tolerance = 0.005 if uses_gram_powers(l2_device) else 2**-12
    assert norms == pytest.approx([0.5] * 3, rel=1e-4 if method == "rescale" else nearest_tolerance)


@pytest.mark.parametrize("width", [2, 500])
def test_a_vector_does_not_stay_on_an_old_singular_direction(l2_device, method, width):
    old, new = torch.zeros(2, 2, width)
    old[0, 0], new[0, 0], new[1, 1] = 1, 1, 5
    layer = set_weight(nn.Linear(width, 2), old).to(l2_device)
    assert track_norms_after_replacement(layer, new, 2.0, method) == pytest.approx(
        [2] * 3, rel=0.02
    )


def test_a_vector_does_not_stay_on_an_old_group(l2_device, method):
    layer = set_weight(nn.Conv1d(3, 3, 3, groups=3), 0).to(l2_device)
    layer.weight.data[0] = 0.3
    new = torch.tensor([[0.3, 0.3, 0.3], [0, 0, 0], [1, -2, 1]])[:, None]
    assert_norms_near_cap(track_norms_after_replacement(layer, new, 2.0, method, (12,)), 2.0)


def test_a_vector_does_not_stay_on_an_old_frequency(l2_device, method):
    layer = set_weight(nn.Conv1d(1, 1, 2), 0.5).to(l2_device)
    norms = track_norms_after_replacement(layer, torch.tensor([1.0, -1.0]), 1.5, method, (200,))
    assert_norms_near_cap(norms, 1.5)


def test_tracking_recovers_from_a_nan(l2_device, method):
    layer = randomize_parameters(nn.Linear(6, 6)).to(l2_device)
    constraint, valid = make_converged_constraint(layer, 1.0, method), layer.weight.data.clone()
    layer.weight.data[0, 0] = torch.nan
    with assert_unchanged(layer):
        constraint.project()
    layer.weight.data.copy_(3 * valid)
    constraint.project()
    assert compute_true_norm(layer, 2) == pytest.approx(1, rel=0.02)


def test_a_constant_layer_keeps_its_norm(l2_device, method):
    """Fresh randomness at every step must not shrink a layer that is at or within its cap."""
    for layer, size in zip(*make_mixed_layers(l2_device), strict=True):
        constraint = make_converged_constraint(layer, 1.0, method, size)
        assert compute_true_norm(layer, 2, size) == approx_norm(1)
        for _ in range(2):
            with assert_unchanged(layer):
                for _ in range(20):
                    constraint.project()
            layer.weight.data *= 0.98


def test_a_resume_is_exact(l2_device, method):
    whole, resumed = (make_constrained_training(2, l2_device, method=method) for _ in range(2))
    run_steps(whole[1], 3)
    file = io.BytesIO()
    torch.save([part.state_dict() for part in whole], file)
    file.seek(0)
    for part, state in zip(resumed, torch.load(file, map_location="cpu"), strict=True):
        part.load_state_dict(state)
    for _, optimizer, _ in (whole, resumed):
        run_steps(optimizer, range(3, 6))
    assert_same(take_snapshot(resumed[0], resumed[2]), take_snapshot(whole[0], whole[2]))


def test_replicas_agree_whatever_their_seed_and_draw_nothing(l2_device, method):
    results = []
    for seed in (1, 2):
        torch.manual_seed(seed)
        state = torch.get_rng_state()
        model, optimizer, constraint = make_constrained_training(2, l2_device, method=method)
        run_steps(optimizer, 3)
        assert_same(torch.get_rng_state(), state)
        results.append(take_snapshot(model, constraint))
    assert_same(*results)


def test_reading_the_norms_does_not_affect_tracking(l2_device, method):
    model, optimizer, constraint = make_constrained_training(2, l2_device, method=method)
    run_steps(optimizer, 2)
    with assert_unchanged(model, constraint):
        assert constraint.norms()["0"] == approx_norm(compute_true_norm(model[0], 2, (6, 6)))


def test_tracking_follows_a_change_of_dtype_and_layout(l2_device, method):
    layer = randomize_parameters(nn.Conv2d(5, 4, 3)).to(l2_device)
    constraint = make_converged_constraint(layer, 1.0, method, (6, 7))
    for change in ({"memory_format": torch.channels_last}, {"dtype": torch.float64}):
        layer.to(**change).weight.data *= 2
        constraint.project()
        assert compute_true_norm(layer, 2, (6, 7)) == pytest.approx(1, rel=0.02)


def test_tracking_converges_to_loaded_weights(l2_device, method):
    layer = randomize_parameters(nn.Conv2d(4, 6, 3, padding=1)).to(l2_device)
    other = set_weight(copy.deepcopy(layer), randn(6, 4, 3, 3, seed=9))
    constraint = make_converged_constraint(layer, 1.0, method, (8, 8))
    layer.load_state_dict(other.state_dict())
    constraint.project()
    assert_norms_near_cap([compute_true_norm(layer, 2, (8, 8))], 1.0)


@pytest.mark.parametrize("seed", range(10))
def test_the_first_projection_after_weights_are_replaced_holds_the_caps(l2_device, method, seed):
    def build():
        convolutions = nn.Conv2d(1, 8, 3, padding=1), nn.Conv2d(8, 8, 3, padding=1, groups=8)
        return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(512, 32)).to(l2_device)

    torch.manual_seed(seed)
    model = build()
    constraint = lipkern.Constraint(
        model, 0.1, 2, method=method, example_input=torch.zeros(1, 1, 8, 8, device=l2_device)
    )
    for _ in range(3):
        constraint.project()
    model.load_state_dict(build().state_dict())
    constraint.project()
    norms = [
        compute_true_norm(model[0], 2, (8, 8)),
        compute_true_norm(model[1], 2, (8, 8)),
        compute_true_norm(model[3], 2),
    ]
    assert_norms_near_cap(norms, 0.1)


@pytest.mark.parametrize("value", [1.5, 1.05, 1.025])
@pytest.mark.parametrize("smallest", [0.0, 0.95])
def test_one_projection_finds_a_raised_middle_singular_value(l2_device, method, value, smallest):
    values = torch.linspace(1, smallest, 256)
    layer = set_weight(nn.Linear(256, 256), make_matrix_with_spectrum(values).float()).to(l2_device)
    values[128] = value
    (norm,) = track_norms_after_replacement(
        layer, make_matrix_with_spectrum(values), 1.0, method, steps=1
    )
    assert norm == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("tolerance", [0.02, 0.2])
def test_a_singular_value_just_above_the_tolerance_is_found(l2_device, method, tolerance):
    """The hardest spectrum: dense up to the cap, with nothing for a warm start to find."""
    values = torch.cos(torch.linspace(0, torch.pi / 2, 400))
    layer = nn.Linear(400, 400, device=l2_device)
    constraint = make_tracking_constraint(layer, 1.0, method=method, tolerance=tolerance)
    for index in range(0, 400, 20):
        layer.weight.data.copy_(values.diag())
        layer.weight.data[index, index] = 1.001 + tolerance
        constraint.project()
        assert compute_true_norm(layer, 2) <= 1 + tolerance


@pytest.mark.parametrize("sigma", [0, 0.1])
@pytest.mark.parametrize("seed", extend_cases(range(3)))
def test_rmsprop_at_its_defaults_cannot_exceed_the_tolerance(l2_device, method, seed, sigma):
    conv = randomize_parameters(nn.Conv2d(8, 8, 3, padding=1), seed).to(l2_device)
    target, x = (randn(*s, seed=seed + 9, device=l2_device) for s in ((8, 8, 3, 3), (16, 8, 7, 7)))
    optimizer = lipkern.optim.LangevinRMSprop(conv.parameters(), sigma=sigma, seed=seed)
    lipkern.Constraint(conv, 0.5, 2, method=method, example_input=x).attach(optimizer)
    norms = []
    for _ in range(20):
        optimizer.zero_grad()
        (conv(x) - nn.functional.conv2d(x, target, padding=1)).square().mean().backward()
        optimizer.step()
        norms.append(compute_true_norm(conv, 2, (7, 7)))
    assert_norms_near_cap(norms, 0.5)


@pytest.mark.parametrize("tolerance", [0.01, 2, True, "0.1", float("nan")])
def test_a_bad_tolerance_is_rejected(tolerance):
    constraint = lipkern.Constraint(nn.Linear(2, 2), 1.0, 2, tolerance=0.1)
    with pytest.raises(ValueError, match=r"tolerance must be a number from 0\.02 to 1"):
        constraint.tolerance = tolerance
    assert constraint.tolerance == 0.1


def test_a_state_loads_across_methods_unless_it_is_not_finite():
    layer = randomize_parameters(nn.Linear(40, 40))
    nearest, rescale = (make_converged_constraint(layer, 1.0, m) for m in ("nearest", "rescale"))
    layer.weight.data *= 2
    nearest.project()
    state = nearest.state_dict()
    rescale.load_state_dict(state)
    nearest.load_state_dict(rescale.state_dict())
    assert state["layers"][""]["block"].any()
    state["layers"][""]["block"].zero_()
    assert_same(nearest.state_dict(), state)
    state["layers"][""]["block"][0, 0, 0] = torch.nan
    with pytest.raises(ValueError, match="block of layer '' has values that are not finite"):
        nearest.load_state_dict(state)
