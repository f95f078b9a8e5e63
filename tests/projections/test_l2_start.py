"""The work that a first projection and a converged norm take, and the progress that they show."""

import math

import pytest
import torch
from l2_support import approx_norm, best_l2_backends, clip_by_svd, compute_l2_norm
from oracles import randomize_parameters
from support import assert_unchanged
from torch import nn

import lipkern
from lipkern import Constraint
from lipkern._backends.spectral import SpectralPlan
from lipkern._core.linear_operator import get_operator
from lipkern._layers.resolution import resolve_layer
from lipkern._projections import clipping, convergence
from lipkern._projections.peak_frequency import create_peak_vector, has_useful_peak

every_method = pytest.mark.parametrize("method", ["nearest", "rescale"])


@pytest.fixture
def iteration_counts(monkeypatch):
    """The most applications of AᵀA that each call of a back end can make."""
    counts, advance = [], SpectralPlan.advance

    def record_iterations(plan, weights, vectors, blocks, config):
        counts.append(len(config.schedule))
        return advance(plan, weights, vectors, blocks, config)

    monkeypatch.setattr(SpectralPlan, "advance", record_iterations)
    return counts


def make_large_convolution(device="cpu", dtype=torch.float32):
    layer = randomize_parameters(nn.Conv2d(16, 16, 3, padding=1)).to(device, dtype)
    return layer, layer.weight.new_zeros(1, 16, 12, 12)


@best_l2_backends
@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ratio", [1.05, 3, 1e7])
def test_a_large_convolution_is_first_projected_to_the_tolerance(l2_device, method, dtype, ratio):
    layer, example = make_large_convolution(l2_device, dtype)
    norm = compute_l2_norm(layer, 12)
    constraint = Constraint(layer, norm / ratio, 2, method=method, example_input=example)
    constraint.project()
    assert compute_l2_norm(layer, 12) == pytest.approx(norm / ratio, rel=0.02)
    assert constraint.get_metrics().norms.item() == pytest.approx(norm, rel=0.02)
    assert constraint.state_dict()["layers"]["@12x12"]["counts"].tolist() == [1, 1]


@every_method
def test_a_first_projection_has_at_most_the_iterations_of_four_searches(iteration_counts, method):
    layer, example = make_large_convolution()
    Constraint(layer, 1.0, 2, method=method, example_input=example).project()
    assert 0 < sum(iteration_counts) <= 4 * 31


@every_method
def test_a_first_projection_does_not_write_a_layer_within_its_cap(method):
    layer, example = make_large_convolution()
    constraint = Constraint(layer, 1.0, 2, method=method, example_input=example, relative=True)
    with assert_unchanged(layer):
        constraint.project()


def test_a_matrix_beside_a_large_convolution_is_clipped_exactly():
    convolution, example = make_large_convolution()
    model = nn.Sequential(randomize_parameters(nn.Linear(12, 12)), convolution)
    expected = clip_by_svd(model[0].weight, 2.0)
    constraint = Constraint(model, 2.0, 2, example_input=example)
    before = list(constraint.norms().values())
    constraint.project()
    torch.testing.assert_close(model[0].weight.double(), expected, atol=1e-5, rtol=0)
    assert constraint.get_metrics().norms.tolist() == pytest.approx(before, rel=0.02)


def test_each_use_of_a_large_tied_weight_ends_within_its_cap():
    convolution, example = make_large_convolution()
    model = nn.Sequential(convolution, nn.Conv2d(16, 16, 3, stride=3))
    model[1].weight = convolution.weight
    Constraint(model, {"0": 3.0, "1": 1.0}, 2, example_input=example).project()
    ratios = [compute_l2_norm(model[0], 12) / 3, compute_l2_norm(model[1], 12)]
    assert max(ratios) == pytest.approx(1, rel=0.02)


PEAKED_LAYERS = {
    "1-d": (nn.Conv1d(3, 4, 5, padding=2), (4000,)),
    "strided and dilated groups": (nn.Conv1d(4, 6, 3, 2, 3, 3, groups=2), (9000,)),
    "transposed": (nn.ConvTranspose1d(4, 3, 8, 4, 2), (2000,)),
    "2-d": (nn.Conv2d(2, 3, (3, 4), (1, 2), 1), (150, 300)),
}


@pytest.mark.parametrize("name", PEAKED_LAYERS)
def test_the_peak_vector_is_nearly_the_top_singular_vector(name):
    layer, size = PEAKED_LAYERS[name]
    weight, geometry, _ = resolve_layer(randomize_parameters(layer), size)
    operator = get_operator(geometry, weight.shape)
    assert has_useful_peak(operator)
    vector = create_peak_vector(operator, weight).float()
    # The vector is an input of the plain convolution, also for a transposed one.
    inputs = vector.view(1, -1, *[axis.inputs for axis in operator.window])
    options = layer.stride, layer.padding, layer.dilation, False, layer.output_padding, layer.groups
    outputs = torch.convolution(inputs, weight, None, *options).view(layer.groups, -1)
    assert outputs.double().norm(dim=1).max().item() == approx_norm(compute_l2_norm(layer, size))


def test_a_long_input_converges_in_few_restarts(iteration_counts):
    layer, size = PEAKED_LAYERS["1-d"]
    symbols = torch.fft.rfft(randomize_parameters(layer).weight.detach().double(), 8192)
    expected = torch.linalg.matrix_norm(symbols.movedim(2, 0), 2).max().item()
    assert compute_l2_norm(layer, size) == pytest.approx(expected, rel=1e-5)
    assert sum(iteration_counts) <= 8 * 31


def test_a_wrong_peak_does_not_lower_the_norm(monkeypatch):
    """The constant wave is a local maximum of the response of [1, -0.001, 1], below that at π."""
    weight = torch.tensor([[[1, -0.001, 1]]])
    envelope = torch.sin(math.pi * torch.arange(1, 20_001) / 20_001)[None] / 100
    monkeypatch.setattr(convergence, "create_peak_vector", lambda *_: envelope)
    assert compute_l2_norm(weight, 20_000) == approx_norm(2.001)


@pytest.mark.parametrize("value", [0, math.nan, math.inf])
def test_a_long_input_with_a_weight_that_has_no_peak(value):
    norm = compute_l2_norm(torch.full((2, 2, 3), float(value)), 20_000)
    assert norm == 0 if value == 0 else not math.isfinite(norm)


def test_the_chunks_of_a_clipping_do_not_change_its_result(monkeypatch):
    results = []
    for product_count in (1, 2**40):
        monkeypatch.setattr(clipping, "_CHUNK_PRODUCT_COUNT", product_count)
        first, second = (randomize_parameters(nn.Conv1d(3, 3, 3), seed) for seed in range(2))
        lipkern.project_([first, second, first], [2, 2, 1.5], 2, input_sizes=[9, 9, 4])
        results.append([first.weight, second.weight])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_only_long_work_shows_its_progress(monkeypatch, capsys):
    lipkern.project_(torch.ones(3, 3), 1.0, 2)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(convergence, "_PROGRESS_DELAY_SECONDS", 0)
    lipkern.project_(torch.ones(3, 3), 1.0, 2)
    output, errors = capsys.readouterr()
    assert not output
    assert "lipkern: l2 norms" in errors
    assert "lipkern: l2 clipping" in errors
