"""`p=2` with `equality=True`: orthogonal layers, and with "rescale" the spectral sphere."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from l2_support import best_l2_backends, make_matrix_with_spectrum, set_weight
from oracles import compute_true_norm, layers, randomize_parameters
from orthogonal_support import (
    assert_orthogonal,
    every_orthogonal_layer,
    list_singular_values,
    make_orthogonal_case,
    make_orthogonal_constraint,
    perturb_weight,
)
from support import (
    assert_no_write_outside_view,
    assert_same,
    assert_unchanged,
    every_dtype,
    every_layout,
    randn,
)
from torch import nn

import lipkern
from lipkern._backends.orthogonal.plan import can_wait, get_orthogonal_plan
from lipkern._backends.spectral import SpectralPlan
from lipkern._layers.resolution import resolve_layer

# "float16" takes an accelerator's path, which never waits, and "reference" has no CPU kernel.
every_path = pytest.mark.parametrize("l2_device", ["reference", "float16"], indirect=True)
matrix_and_kernel = pytest.mark.parametrize("name", ["wide", "3 × 3"])


@best_l2_backends
@every_orthogonal_layer
def test_project_makes_any_weight_orthogonal(l2_device, name):
    layer, size = make_orthogonal_case(name, l2_device)
    before, original = compute_true_norm(layer, 2, size), layer.weight.detach().clone()
    norm = lipkern.project_(layer, 0.7, 2, equality=True, input_sizes=[size])
    assert norm.item() == pytest.approx(before, rel=1e-4)
    assert_orthogonal(layer, size, 0.7, below=0.01, above=1e-4)
    assert torch.cosine_similarity(layer.weight.flatten(), original.flatten(), 0) > 0.4


@pytest.mark.parametrize("smallest", [0.9, 1e-3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_matrix_becomes_its_polar_factor(smallest, dtype):
    matrix = make_matrix_with_spectrum(torch.linspace(smallest, 1.1, 12))[:9]
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    lipkern.project_(weight := matrix.to(dtype, copy=True), 2.0, 2, equality=True)
    tolerance = 500 * torch.finfo(dtype).eps
    torch.testing.assert_close(weight.double(), 2 * left @ right, atol=tolerance, rtol=0)


def test_a_depthwise_kernel_keeps_its_largest_tap():
    layer, _ = make_orthogonal_case("depthwise")
    taps = layer.weight.detach().flatten(1).clone()
    lipkern.project_(layer, 1.0, 2, equality=True)
    expected = taps.sign() * (taps.abs() == taps.abs().amax(1, keepdim=True))
    torch.testing.assert_close(layer.weight.detach().flatten(1), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("is_step", [False, True])
def test_a_large_change_does_not_discard_a_trained_kernel(is_step):
    layer = randomize_parameters(nn.Conv2d(12, 12, 3))
    (constraint := make_orthogonal_constraint(layer, (8, 8))).project()
    trained = layer.weight.detach().clone()
    layer.weight.data[0] *= 3
    if is_step:
        constraint.project()
    else:
        lipkern.project_(layer, 1.0, 2, equality=True, input_sizes=(8, 8))
    assert (layer.weight - trained).norm() < 0.02 * trained.norm()


@pytest.mark.parametrize("rows", [16, 32])
def test_zero_filters_are_filled_and_the_others_are_kept(rows):
    layer = set_weight(nn.Conv2d(8, rows, 3, 2, 1, padding_mode="circular"), 0.0)
    layer.weight.data[2:, :, 1:, 1:] = torch.linalg.qr(randn(32, 32))[0][2:rows].view(-1, 8, 2, 2)
    trained = layer.weight.detach()[2:].clone()
    make_orthogonal_constraint(layer, (6, 6)).project()
    assert torch.cosine_similarity(layer.weight[2:].flatten(), trained.flatten(), 0) > 0.99
    assert_orthogonal(layer, (6, 6), below=0.02, above=0.02)


def test_an_embedding_with_a_padding_vector_is_refused():
    with pytest.raises(ValueError, match="padding_idx"):
        make_orthogonal_constraint(nn.Embedding(8, 16, padding_idx=0), cap={nn.Embedding: 1.0})


@best_l2_backends
@pytest.mark.parametrize("name", ["tall", "square", "3 × 3", "3 × 3, wide", "strided", "depthwise"])
@pytest.mark.parametrize("value", [0.0, 1.0, 1e-30, 1e30])
def test_a_constant_weight_becomes_orthogonal(l2_device, name, value):
    layer, size = make_orthogonal_case(name, l2_device)
    make_orthogonal_constraint(set_weight(layer, value), size).project()
    assert_orthogonal(layer, size, below=0.02, above=0.02)


@every_orthogonal_layer
def test_steps_keep_a_layer_orthogonal(l2_device, name):
    layer, size = make_orthogonal_case(name, l2_device)
    constraint = make_orthogonal_constraint(layer, size, 1.5)
    constraint.project()
    for seed in range(3):
        previous = layer.weight.detach().clone()
        perturb_weight(layer.weight, 0.02, seed)
        norm = compute_true_norm(layer, 2, size)
        constraint.project()
        assert (layer.weight - previous).norm() < 0.04 * previous.norm()
        assert constraint.get_metrics().norms.item() == pytest.approx(norm, rel=0.05)
    is_matrix = size is None or name in ("patches", "pointwise groups")
    assert_orthogonal(layer, size, 1.5, *((1e-3, 1e-3) if is_matrix else (0.04, 0.02)))


@every_path
@every_orthogonal_layer
def test_every_path_takes_the_step_of_the_cpu_kernel(request, use_backend, l2_device, name):
    layer, size = make_orthogonal_case(name)
    constraint = make_orthogonal_constraint(layer, size, tolerance=1.0)
    constraint.project()
    perturb_weight(layer.weight, 0.05)
    other_layer, other = copy.deepcopy((layer, constraint))
    constraint.project()
    use_backend(lipkern._C.list_cpu_backends()[0])
    other.project()
    torch.testing.assert_close(other_layer.weight, layer.weight, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        other.get_metrics().norms, constraint.get_metrics().norms, atol=1e-3, rtol=0
    )


@settings(max_examples=15)
@given(layers(), st.booleans(), st.sampled_from([0.02, 0.2, 30]))
def test_no_change_leaves_the_norm_above_the_tolerance(l2_device, case, has_example, share):
    layer, size = case
    has_example |= size is not None and layer.padding_mode != "zeros"
    constraint = make_orthogonal_constraint(
        layer.to(l2_device), (has_example and size) or None, 0.5
    )
    for seed in range(3):
        constraint.project()
        assert compute_true_norm(layer, 2, size) <= 0.5 * 1.02
        perturb_weight(layer.weight, share, seed)


@pytest.mark.parametrize("channels", [(3, 3), (1, 6), (6, 2)])
def test_without_an_example_the_singular_values_stay_at_the_cap(l2_device, channels):
    """A plain cap would leave them 3.7% below it, for the sake of larger inputs."""
    layer = randomize_parameters(nn.Conv2d(*channels, 3, padding=1)).to(l2_device)
    constraint = lipkern.Constraint(layer, 1.0, 2, equality=True)
    for share, lowest in (0, 0.995), (0.03, 0.95), (0.3, 0.4):
        perturb_weight(layer.weight, share)
        constraint.project()
        response = torch.fft.fft2(layer.weight.detach().cpu().double(), (64, 64))
        values = torch.linalg.svdvals(response.permute(2, 3, 0, 1))
        assert lowest < values.min() <= values.max() <= constraint.norms()[""] * 1.0001 <= 1.02


@pytest.mark.parametrize("channels", [(1, 1), (12, 12), (2, 9), (9, 2)])
@pytest.mark.parametrize("share", [0.001, 0.1, 3])
def test_the_overlaps_bound_every_singular_value(l2_device, channels, share):
    layer = lipkern.nn.init_orthogonal_(
        nn.Conv2d(*channels, 3), generator=torch.Generator().manual_seed(0)
    )
    perturb_weight(weight := layer.weight.detach(), share)
    values = torch.linalg.svdvals(torch.fft.fft2(weight.double(), (32, 32)).permute(2, 3, 0, 1))
    plan = get_orthogonal_plan((weight.shape,), (resolve_layer(layer).geometry,))
    bound = plan.bound_deviations([weight.to(l2_device)], [0], torch.ones(1, device=l2_device))
    assert 0.999 <= bound.item() / (values.square() - 1).abs().max() <= 4


@best_l2_backends
def test_the_search_runs_only_if_the_overlaps_do_not_bound_the_norm(l2_device, monkeypatch):
    layer, size = make_orthogonal_case("3 × 3", l2_device)
    (constraint := make_orthogonal_constraint(layer, size)).project()
    searches, advance = [], SpectralPlan.advance

    def record_search(plan, weights, vectors, blocks, config):
        searches.append(config.skip is None or not config.skip.item())
        return advance(plan, weights, vectors, blocks, config)

    monkeypatch.setattr(SpectralPlan, "advance", record_search)
    for share, expected in (0.002, False), (0.2, True):
        perturb_weight(layer.weight, share)
        constraint.project()
        assert any(searches) == expected


@pytest.mark.parametrize(("rank", "norm"), [(1, 4), (140, 0.9)])
def test_one_step_restores_a_matrix_after_a_large_change(l2_device, rank, norm):
    layer = randomize_parameters(nn.Linear(300, 140)).to(l2_device)
    (constraint := make_orthogonal_constraint(layer)).project()
    change = randn(140, rank, seed=1) @ randn(rank, 300, seed=2)
    layer.weight.data += (norm * change / torch.linalg.matrix_norm(change, 2)).to(l2_device)
    constraint.project()
    assert_orthogonal(layer, below=1e-3 if can_wait(l2_device) else 0.01)


@matrix_and_kernel
def test_a_replaced_weight_becomes_orthogonal_again(l2_device, name):
    layer, size = make_orthogonal_case(name, l2_device)
    (constraint := make_orthogonal_constraint(layer, size)).project()
    set_weight(layer, 1e15 * randn(*layer.weight.shape, seed=5, device=l2_device))
    constraint.project()
    assert_orthogonal(layer, size, below=0.01 if can_wait(l2_device) else 1, above=0.02)


@matrix_and_kernel
@pytest.mark.parametrize("cap", [1e-20, 1e-4, 1e20])
def test_a_step_follows_a_new_cap(l2_device, name, cap):
    layer, size = make_orthogonal_case(name, l2_device)
    (constraint := make_orthogonal_constraint(layer, size)).project()
    constraint.max_norm = cap
    for seed in range(2):
        constraint.project()
        assert_orthogonal(layer, size, cap, below=0.02, above=0.02)
        perturb_weight(layer.weight, 0.01, seed)


@matrix_and_kernel
@every_dtype
def test_idle_steps_do_not_drift_in_any_dtype(l2_device, name, dtype):
    layer, size = make_orthogonal_case(name, l2_device, dtype)
    constraint = make_orthogonal_constraint(layer, size)
    for _ in range(10):
        constraint.project()
    assert layer.weight.dtype == dtype
    assert_orthogonal(layer, size, below=0.01, above=0.01)


def test_float16_subnormals_stay_within_the_cap(l2_device):
    layer = randomize_parameters(nn.Linear(64, 64)).to(l2_device, torch.float16)
    constraint = make_orthogonal_constraint(layer, cap=4e-6)
    for _ in range(2):
        constraint.project()
        assert_orthogonal(layer, cap=4e-6, below=0.25, above=0.02)


@matrix_and_kernel
@every_layout
def test_every_layout_gives_the_same_weight(l2_device, name, layout):
    expected, size = make_orthogonal_case(name, l2_device)
    layer = set_weight(copy.deepcopy(expected), layout(expected.weight.detach().clone()))
    for each in (expected, layer):
        (constraint := make_orthogonal_constraint(each, size)).project()
        perturb_weight(each.weight, 0.01)
        constraint.project()
    torch.testing.assert_close(layer.weight, expected.weight, atol=1e-4, rtol=0)
    assert_no_write_outside_view(layer.weight.detach())


@matrix_and_kernel
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_weight_that_is_not_finite_is_left_alone(l2_device, name, value, is_warm):
    (bad, size), (good, _) = (make_orthogonal_case(name, l2_device) for _ in range(2))
    constraint = lipkern.Constraint(nn.ModuleList([bad, good]), 1.0, 2, equality=True)
    if is_warm:
        constraint.project()
    bad.weight.data.view(-1)[3] = value
    good.weight.data *= 3
    before = bad.weight.detach().clone()
    constraint.project()
    torch.testing.assert_close(bad.weight.detach(), before, atol=0, rtol=0, equal_nan=True)
    assert_orthogonal(good, size, below=0.01)


@best_l2_backends
@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_that_repeats_pixels_scales_an_orthogonal_kernel_to_the_cap(l2_device, mode):
    layer = randomize_parameters(nn.Conv1d(4, 4, 3, padding=1, padding_mode=mode)).to(l2_device)
    constraint = make_orthogonal_constraint(layer, (9,))
    for _ in range(2):
        constraint.project()
        assert compute_true_norm(layer, 2, (9,)) == pytest.approx(1, abs=0.02)
    layer.padding_mode = "circular"
    values = list_singular_values(layer, (9,))
    assert values.min() > 0.999 * values.max()


def test_a_tied_weight_is_within_the_cap_of_each_use(l2_device):
    model = nn.ModuleList([nn.Conv1d(2, 4, 4, stride=stride) for stride in (2, 1)])
    model[1].weight = model[0].weight
    constraint = lipkern.Constraint(
        randomize_parameters(model).to(l2_device), 1.0, 2, equality=True
    )
    for _ in range(2):
        constraint.project()
        first, second = (list_singular_values(layer, (40,)) for layer in model)
        assert first.min() > 0.999 * first.max()
        assert 0.95 < second.max() <= 1.02


@best_l2_backends
def test_each_map_of_a_layer_is_orthogonal(l2_device):
    model = nn.ModuleList([nn.MultiheadAttention(6, 2), nn.LSTMCell(5, 3), nn.BatchNorm1d(3)])
    lipkern.Constraint(randomize_parameters(model).to(l2_device), 2.0, 2, equality=True).project()
    for block in *model[0].in_proj_weight.chunk(3), *model[1].weight_ih.chunk(4):
        torch.testing.assert_close(block @ block.T, 4 * torch.eye(len(block), device=l2_device))
    assert model[2].weight.abs().tolist() == pytest.approx([2] * 3, rel=1e-4)


@best_l2_backends
@matrix_and_kernel
def test_a_relative_cap_keeps_the_initial_norm(l2_device, name):
    layer, size = make_orthogonal_case(name, l2_device)
    norm = compute_true_norm(layer, 2, size)
    make_orthogonal_constraint(layer, size, relative=True).project()
    assert_orthogonal(layer, size, norm)


@every_orthogonal_layer
@pytest.mark.parametrize("factor", [1e-3, 30])
def test_rescale_sets_the_norm_to_the_cap(l2_device, name, factor):
    layer, size = make_orthogonal_case(name, l2_device)
    direction = nn.functional.normalize(layer.weight.detach().flatten(), dim=0)
    constraint = make_orthogonal_constraint(layer, size, 2.0, method="rescale")
    for _ in range(2):
        layer.weight.data *= factor
        constraint.project()
        assert 0.999 <= compute_true_norm(layer, 2, size) / 2 <= 1.02
    torch.testing.assert_close(nn.functional.normalize(layer.weight.flatten(), dim=0), direction)


@best_l2_backends
def test_rescale_raises_a_large_convolution_and_leaves_zeros(l2_device):
    model = randomize_parameters(nn.Sequential(nn.Conv2d(12, 12, 3), nn.Linear(3, 3))).to(l2_device)
    set_weight(model[1], 0.0)
    constraint = lipkern.Constraint(model, 1000.0, 2, method="rescale", equality=True)
    for _ in range(2):
        constraint.project()
        assert constraint.norms() == {"0": pytest.approx(1000, rel=0.02), "1": 0}


@pytest.mark.parametrize("method", ["nearest", "rescale"])
def test_project_gives_the_same_weights_when_it_is_cached_or_compiled(method):
    def project(weights):
        return lipkern.project_(weights, 3.0, 2, method=method, equality=True)

    results = []
    for function in project, project, torch.compile(project, backend="aot_eager", fullgraph=True):
        weights = [0.1 * randn(5, 8), 0.1 * randn(6, 6, seed=1)]
        results.append([function(weights), *weights])
    assert_same(results[1:], results[:1] * 2)
    assert compute_true_norm(weights[0], 2) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("method", ["nearest", "rescale"])
@pytest.mark.parametrize("cap", [1e6, math.inf])
def test_a_cap_beyond_the_dtype_is_refused_also_by_a_cached_call(method, cap):
    weight = randn(3, 4, dtype=torch.float16)
    lipkern.project_(weight, 1.0, 2, method=method, equality=True)
    with assert_unchanged(weight), pytest.raises(ValueError, match="must be finite"):
        lipkern.project_(weight, cap, 2, method=method, equality=True)


def test_too_many_taps_are_refused_before_any_write():
    model = nn.Sequential(nn.Conv2d(1, 1, 1), nn.Conv2d(1, 1, 40))
    constraint = lipkern.Constraint(
        model, 1.0, 2, equality=True, example_input=torch.ones(1, 40, 40)
    )
    with assert_unchanged(model), pytest.raises(ValueError, match="'1' has too many taps"):
        constraint.project()


def test_a_state_of_a_plain_cap_is_refused():
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="the state is for equality=False"):
        make_orthogonal_constraint(layer).load_state_dict(
            lipkern.Constraint(layer, 1.0, 2).state_dict()
        )
