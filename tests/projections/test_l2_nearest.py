"""`method="nearest"` in l2: from any weight, and from step to step."""

import copy
import math

import pytest
import torch
from l2_paths import PATHS, every_path, get_true_norm, make_layer
from l2_support import (
    approx_norm,
    assert_near_clipping,
    clip_by_svd,
    compute_l2_norm,
    compute_singular_values,
    make_matrix_with_spectrum,
    make_mixed_layers,
    make_tracking_constraint,
    set_weight,
    uses_gram_powers,
)
from oracles import compute_true_norm, randomize_parameters
from support import (
    LAYOUTS,
    assert_no_write_outside_view,
    assert_same,
    assert_unchanged,
    every_half,
    every_layout,
    extend_cases,
    randn,
    use_threads,
)
from torch import nn

import lipkern
from lipkern._backends import dispatch, spectral
from lipkern._backends.lanczos_config import TrackingOptions, create_tracking_config
from lipkern._backends.reference.lanczos import get_key, get_matrices, perturb
from lipkern._backends.reference.tracking import track_layers_
from lipkern._core.linear_operator import get_operator
from lipkern._layers.resolution import resolve_layer


def compute_distance(first, second):
    return (first.detach().cpu().double() - second.detach().cpu().double()).norm().item()


def uses_torch_on_cpu(device):
    is_reference = dispatch.get_spectral_backend(device) == "reference"
    return is_reference or (device.type == "cpu" and uses_gram_powers(device))


def run_step(layers, sizes, caps, is_reference=False, skip=None, clip_count=2):
    """Returns the norms, weights and blocks after a short step on copies of the weights."""
    weights = [layer.weight.detach().clone() for layer in layers]
    weights = [weight.cpu() for weight in weights] if is_reference else weights
    geometries = [resolve_layer(*pair).geometry for pair in zip(layers, sizes, strict=True)]
    plan = spectral.get_plan(weights, geometries)
    operators, vectors = plan.operators, plan.allocate_vectors(weights[0])
    blocks = [randn(*op.block_shape).to(vectors[0]) for op in operators]
    step_count = torch.tensor(3, device=weights[0].device)
    config = create_tracking_config(TrackingOptions(3, 1), clip_count, caps, step_count, skip)
    config = config._replace(min_deferred_excess=math.inf)  # A CPU keeps to the block.
    if is_reference:
        return track_layers_(operators, weights, vectors, blocks, config)[0].norms, weights, blocks
    norms = plan.advance(weights, vectors, blocks, config).norms
    return norms, weights, blocks


def assert_step_matches_reference(layers, sizes, caps, tolerance=2e-3):
    norms, weights, _ = run_step(layers, sizes, caps)
    expected_norms, expected_weights, _ = run_step(layers, sizes, caps, is_reference=True)
    for i, (layer, weight, expected) in enumerate(
        zip(layers, weights, expected_weights, strict=True)
    ):
        operator = get_operator(resolve_layer(layer, sizes[i]).geometry, weight.shape)
        if operator.is_matrix and uses_gram_powers(weight.device):
            results, originals = (get_matrices(operator, x) for x in (weight, layer.weight))
            true_norm = torch.linalg.matrix_norm(originals, 2).max().item()
            assert 0.98 * true_norm < norms[i] < 1.002 * true_norm
            assert_near_clipping(torch.block_diag(*results), torch.block_diag(*originals), caps[i])
        else:
            assert norms[i].item() == pytest.approx(expected_norms[i].item(), rel=1e-4)
            change = compute_distance(layer.weight, expected)
            assert compute_distance(weight, expected) < tolerance * change


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (70, 3), (100, 100), (40, 300)], ids=str)
@pytest.mark.parametrize("ratio", [1.01, 2, 1e3, 1e8, 1e25])
def test_a_matrix_gets_the_clipping_of_its_svd(l2_device, shape, ratio):
    """Its singular values span the whole range from its norm to a tenth of the cap."""
    left, _, right = torch.linalg.svd(randn(*shape, dtype=torch.float64), full_matrices=False)
    values = torch.logspace(0, -1, len(right), dtype=torch.float64) ** (1 + min(ratio, 1e4) / 2000)
    weight = (left * values * ratio @ right).to(l2_device, torch.float32)
    expected = clip_by_svd(weight, 1.0)
    assert lipkern.project_(weight, 1.0, 2).item() == approx_norm(ratio)
    assert compute_singular_values(weight.cpu() - expected)[0] < 1e-5
    assert compute_singular_values(weight)[0] <= 1


@pytest.mark.parametrize(
    "conv", [nn.Conv2d(6, 10, 1, groups=2), nn.Conv2d(3, 10, 2, stride=2)], ids=["1x1", "patches"]
)
def test_a_convolution_that_is_a_matrix_is_clipped_as_one(l2_device, conv):
    conv = randomize_parameters(copy.deepcopy(conv)).to(l2_device)
    matrices = conv.weight.detach().view(conv.groups, 10 // conv.groups, -1)
    expected = torch.stack([clip_by_svd(matrix, 2.0) for matrix in matrices])
    example = torch.zeros(1, conv.in_channels, 6, 6, device=l2_device)
    lipkern.Constraint(conv, 2.0, 2, example_input=example).project()
    assert compute_distance(matrices, expected) < 1e-5


@every_path
@pytest.mark.parametrize("ratio", extend_cases([1.2, 1e6]))
def test_every_layer_ends_at_its_cap_and_no_farther_than_rescaled(l2_device, path, ratio):
    if dispatch.get_spectral_backend(l2_device) in ("reference", "baseline") and ratio > 2:
        pytest.skip("the window clipping that this adds is the same on every back end")
    layer, size = make_layer(path, l2_device)
    original, cap = layer.weight.detach().double(), get_true_norm(path) / ratio
    assert lipkern.project_(layer, cap, 2, input_sizes=[size]).item() == approx_norm(cap * ratio)
    assert compute_l2_norm(layer, size) == pytest.approx(cap, rel=2e-4)
    # The inner product with the original decides the distance to it.
    assert (layer.weight * original).sum() >= 0.999 * original.square().sum() / ratio


@every_path
@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
def test_each_path_matches_the_reference_step(l2_device, path, layout):
    layer, size = make_layer(path, l2_device)
    layer = set_weight(layer, LAYOUTS[layout](layer.weight.data))
    assert_step_matches_reference([layer], [size], [get_true_norm(path) / 1.5])


def test_all_paths_in_one_batch_match_the_reference_step(l2_device):
    layers, sizes = zip(*(make_layer(p, l2_device, torch.float64) for p in PATHS), strict=True)
    caps = [get_true_norm(path) / 1.5 for path in PATHS]
    # The CPU clips thin matrices without the reference's ridge of 1e-4.
    assert_step_matches_reference(layers, sizes, caps, tolerance=5e-4)


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.float32, 4), (torch.float64, 2), (torch.float16, 2)], ids=str
)
def test_a_small_batch_matches_the_reference_step(l2_device, dtype, count):
    layers, sizes = (x[:count] for x in make_mixed_layers(l2_device, dtype))
    caps = [
        compute_true_norm(layer, 2, size) / 1.3 for layer, size in zip(layers, sizes, strict=True)
    ]
    assert_step_matches_reference(layers, sizes, caps)


@pytest.mark.interpreter
def test_a_skipped_step_writes_nothing(l2_device):
    layers, sizes = (x[:2] for x in make_mixed_layers(l2_device))
    skip = torch.ones((), device=l2_device)
    _, weights, blocks = run_step(layers, sizes, [0.1, 0.1], skip=skip, clip_count=1)
    assert_same(weights, [layer.weight.detach() for layer in layers])
    assert_same(blocks[0].cpu(), randn(*blocks[0].shape))


@every_path
@pytest.mark.parametrize("scale", [2.0**-90, 2.0**90])
def test_each_path_handles_extreme_weights(l2_device, path, scale):
    (layer, size), cap = make_layer(path, l2_device), get_true_norm(path) / 1.5
    _, (expected,), _ = run_step([layer], [size], [cap])
    layer.weight.data *= scale
    _, (weight,), _ = run_step([layer], [size], [cap * scale])
    assert compute_distance(weight / scale, expected) < 1e-3 * expected.norm()


def test_a_step_repeats_bit_for_bit_on_any_number_of_threads(l2_device):
    if uses_torch_on_cpu(l2_device):
        pytest.skip("torch's own products promise no order of summation")
    for path in ("dense, shared by threads", "few pixels, many channels", "dense, 9001 wide"):
        (layer, size), results = make_layer(path, l2_device), []
        for count in (1, 2, 5):
            with use_threads(count):
                results.append(run_step([layer], [size], [1.0]))
        assert_same(results[1:], results[:1] * 2)


def test_sgd_stays_at_the_constrained_optimum(l2_device):
    """Rescaling ends at singular values of (1, 0.1, 0.1, 0.1), and Gram powers at 0.95 for 0.1."""
    layer = set_weight(nn.Linear(4, 4, bias=False), torch.eye(4)).to(l2_device)
    target = torch.tensor([10.0, 1, 1, 1], device=l2_device).diag()
    optimizer = torch.optim.SGD(layer.parameters(), 0.01)
    lipkern.Constraint(layer, 1.0, 2).attach(optimizer)
    for _ in range(100):
        optimizer.zero_grad()
        (layer.weight - target).square().sum().backward()
        optimizer.step()
    assert compute_distance(layer.weight, torch.eye(4)) < (
        0.1 if uses_gram_powers(l2_device) else 2e-3
    )


@pytest.mark.parametrize("raised_count", [1, 20])
@pytest.mark.parametrize("smallest", [0.0, 1.0])
def test_a_step_leaves_the_singular_values_within_the_cap(l2_device, raised_count, smallest):
    values = torch.linspace(1, smallest, 200)
    layer = set_weight(nn.Linear(200, 200), make_matrix_with_spectrum(values).float()).to(l2_device)
    constraint = make_tracking_constraint(layer, 1.0)
    values[100 : 100 + raised_count] = 1.3 if raised_count == 1 else 2
    layer.weight.data.copy_(make_matrix_with_spectrum(values))
    constraint.project()
    expected = values.clamp(max=1).sort(descending=True).values.double()
    errors = (compute_singular_values(layer.weight) - expected).abs()
    if uses_gram_powers(l2_device):  # They lower a value at the cap by a tenth of the top's excess.
        assert errors.max() < 0.11 * (values.max() - 1)
    else:
        assert errors.median() < 0.02  # Rescaling takes at least 23% off each.
        assert errors.max() < 0.07


@pytest.mark.parametrize("is_first", [True, False])
def test_groups_within_the_cap_are_not_written(l2_device, is_first):
    conv = randomize_parameters(nn.Conv2d(4, 4, 3, padding=1, groups=4)).to(l2_device)
    conv.weight.data[1:] /= 30
    with assert_unchanged(conv.weight[1:]):
        if is_first:
            lipkern.project_(conv, 1.0, 2, input_sizes=(6, 6))
        else:
            make_tracking_constraint(conv, 1.0, (6, 6)).project()
    assert compute_true_norm(conv, 2, (6, 6)) == pytest.approx(1, abs=0.01)


@every_half
def test_16_bit_weights_keep_corrections_below_their_spacing(l2_device, dtype):
    values = torch.linspace(1, 0.2, 256)
    layer = set_weight(nn.Linear(256, 256), make_matrix_with_spectrum(values)).to(l2_device, dtype)
    constraint = make_tracking_constraint(layer, 1.0)
    values[0] = 1.03
    layer.weight.data.copy_(make_matrix_with_spectrum(values))
    constraint.project()
    result = compute_singular_values(layer.weight)
    assert result[0] == pytest.approx(1, abs=0.005)
    assert (result[1:] / values[1:]).mean() == pytest.approx(1, abs=0.003)  # Rescaled: 0.97.
    with assert_unchanged(layer):
        constraint.project()


@every_layout
@pytest.mark.parametrize("is_first", [True, False])
def test_every_layout_gives_the_same_weight(l2_device, layout, is_first):
    results = []
    for arrange in (torch.clone, layout):
        conv = randomize_parameters(nn.Conv2d(3, 4, 3)).to(l2_device)
        set_weight(conv, arrange(conv.weight.data))
        if is_first:
            lipkern.project_(conv, 8.0, 2, input_sizes=(5, 5))
        else:
            make_tracking_constraint(conv, 8.0, (5, 5)).project()
        results.append(conv.weight.data)
    assert compute_true_norm(conv, 2, (5, 5)) == pytest.approx(8, rel=0.01)
    torch.testing.assert_close(*results, rtol=0, atol=0.02)
    assert_no_write_outside_view(results[1])


def test_a_weight_with_several_uses_is_within_every_cap(l2_device):
    model = nn.Sequential(*(nn.Conv2d(3, 3, 3, stride, 1) for stride in (1, 2, 1))).to(l2_device)
    model[1].weight = model[2].weight = randomize_parameters(model[0]).weight
    example = torch.zeros(1, 3, 8, 8, device=l2_device)
    constraint = lipkern.Constraint(model, {"0": 1.0, "1": 0.5, "2": 0.9}, 2, example_input=example)
    for seed in range(4):
        constraint.project()
        norms = [compute_true_norm(m, 2, (n, n)) for m, n in zip(model, (8, 8, 4), strict=True)]
        assert 0.98 < max(norms[0], norms[1] / 0.5, norms[2] / 0.9) < 1.02
        model[0].weight.data += randn(3, 3, 3, 3, seed=seed, device=l2_device) / 20


def test_a_first_projection_that_is_skipped_is_made_at_the_next_step(l2_device):
    layer = randomize_parameters(nn.Linear(90, 80, bias=False)).to(l2_device)
    optimizer = lipkern.optim.LangevinSGD(layer.parameters(), lr=0, sigma=0, fused=True)
    lipkern.Constraint(layer, 1.0, 2).attach(optimizer)
    expected, layer.weight.grad = clip_by_svd(layer.weight, 1.0), torch.zeros_like(layer.weight)
    optimizer.grad_scale, optimizer.found_inf = torch.ones(2, device=l2_device)
    with assert_unchanged(layer):
        optimizer.step()
    optimizer.found_inf.zero_()
    optimizer.step()
    assert compute_distance(layer.weight, expected) < 1e-4


@pytest.mark.parametrize("use_count", [2, 5])
def test_a_tied_convolution_far_above_its_cap_ends_at_it(l2_device, use_count):
    conv = randomize_parameters(nn.Conv2d(8, 8, 3, padding=1)).to(l2_device)
    lipkern.project_([conv] * use_count, 0.1, 2, input_sizes=[(8, 8)] * use_count)
    assert compute_true_norm(conv, 2, (8, 8)) == pytest.approx(0.1, rel=2e-4)


def test_16_bit_taps_on_one_pixel_hold_their_cap(l2_device):
    conv = nn.Conv2d(2, 4, 3, padding=1, padding_mode="circular")
    conv = randomize_parameters(conv).to(l2_device, torch.bfloat16)
    constraint = make_tracking_constraint(conv, 0.1, (1, 1))
    for seed in range(100):
        conv.weight.data += randn(4, 2, 3, 3, seed=seed).to(conv.weight) / 10
        constraint.project()
        assert compute_true_norm(conv, 2, (1, 1)) <= 0.102


def test_a_16_bit_reflecting_convolution_compiles_to_one_graph():
    conv = randomize_parameters(nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect")).bfloat16()
    project = torch.compile(lipkern.project_, fullgraph=True, backend="aot_eager")
    project(conv, 1.0, 2, input_sizes=[(5,)])
    assert compute_true_norm(conv, 2, (5,)) == pytest.approx(1, abs=0.01)


@pytest.mark.extended
def test_triton_steps_on_a_transposed_weight_reuse_their_table(use_backend, monkeypatch):
    use_backend("interpreter")
    from lipkern._backends.triton import lanczos

    addresses, allocations = set(), []
    monkeypatch.setattr(lanczos, "run_lanczos_", lambda _, table, *rest: addresses.add(table))
    layer = set_weight(nn.Conv1d(8, 30, 5), LAYOUTS["transposed"](randn(30, 8, 5)))
    constraint = make_tracking_constraint(layer, 1.0, (9,))
    for _ in range(5):
        constraint.project()
        allocations.append(torch.empty(30, 40))
    assert len(addresses) == 1


def test_a_singular_vector_almost_orthogonal_to_the_start_is_found(l2_device):
    """A random start has a component of 1e-6 about once in 100,000 searches."""
    start = perturb(torch.zeros(200), 1.0, get_key(torch.tensor(0), 0))
    right = torch.linalg.qr(torch.cat([start[:, None], randn(200, 199).double()], dim=1)).Q
    hidden = right[:, 1] + 1e-6 * right[:, 0]
    right = torch.linalg.qr(torch.cat([hidden[:, None], randn(200, 199, seed=1).double()], 1)).Q
    values = torch.cat([torch.tensor([1.023, 1]), torch.linspace(0.9, 0, 198)])
    layer = set_weight(nn.Linear(200, 200), (right * values).T.float().contiguous()).to(l2_device)
    make_tracking_constraint(layer, 1.0).project()
    assert compute_true_norm(layer, 2) <= 1.02


@pytest.mark.parametrize("shape", [(25, 30_001), (30_001, 26)], ids=str)
def test_a_step_clips_a_long_thin_matrix_as_its_svd_on_any_threads(l2_device, shape):
    results = []
    for count in (1, 5):
        layer = set_weight(nn.Linear(*shape[::-1]), randn(*shape)).to(l2_device)
        with use_threads(count):
            make_tracking_constraint(layer, 173.0).project()
        results.append(layer.weight.data.cpu())
    error = compute_singular_values(results[0] - clip_by_svd(randn(*shape), 173.0))[0]
    assert error < (3e-3 if uses_gram_powers(l2_device) else 2e-3) * 173  # Rescaling is 2.5% off.
    if not uses_torch_on_cpu(l2_device):
        assert_same(*results)
