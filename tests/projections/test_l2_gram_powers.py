"""A step's clipping of matrices with many singular values at the cap, and its cost on a GPU."""

import contextlib
import functools
import math

import numpy as np
import pytest
import torch
from backend_registry import BEST_CPU_BACKEND
from l2_support import (
    assert_near_clipping,
    clip_by_svd,
    compute_singular_values,
    make_tracking_constraint,
    set_weight,
)
from support import (
    assert_no_write_outside_view,
    assert_same,
    assert_unchanged,
    every_dtype,
    every_half,
    every_layout,
    randn,
)
from torch import nn

from lipkern._backends import spectral
from lipkern._backends.gram import chunks, products
from lipkern._backends.gram.coefficients import COEFFICIENTS
from lipkern._backends.lanczos_config import TrackingOptions, create_tracking_config
from lipkern._backends.reference import clipping
from lipkern._core.linear_operator import get_operator
from lipkern._layers.resolution import resolve_layer

# The cases of "float16" are in the default run here, since nothing else runs a GPU's arithmetic.
GPU_ARITHMETIC = ["float16", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=GPU_ARITHMETIC)
def gram_device(request, use_backend):
    return use_backend(request.param)


@pytest.fixture(params=["copied", "in place"])
def access(request, monkeypatch):
    """Lets a small matrix take the path of a large one."""
    if request.param == "in place":
        monkeypatch.setattr(chunks, "_MIN_IN_PLACE_ELEMENTS", 0)
    chunks.plan_chunks.cache_clear()
    yield
    chunks.plan_chunks.cache_clear()


@functools.cache
def decompose_gaussian(shape):
    return torch.linalg.svd(randn(*shape, dtype=torch.float64), full_matrices=False)


def make_matrix(shape, values):
    left, _, right = decompose_gaussian(shape)
    return left * values @ right


def join_ranges(*ranges):
    """Each range is (count, first value, last value)."""
    return torch.cat([torch.linspace(*ends, count).double() for count, *ends in ranges])


def get_gaussian_spectrum(shape, ratio):
    values = decompose_gaussian(shape).S
    return values * ratio / values[0]


SPECTRA = {
    "half raised by 1%": lambda m, _: join_ranges((m // 2, 1, 1.01), (m // 2, 0, 1)),
    "half raised by 5%": lambda m, _: join_ranges((m // 2, 1, 1.05), (m // 2, 0, 1)),
    "evenly to 1.2": lambda m, _: join_ranges((m, 0, 1.2)),
    "one at 1.1": lambda m, _: join_ranges((1, 1.1, 1.1), (m - 1, 0, 0.9)),
    "two clusters": lambda m, _: join_ranges((m // 2, 1.1, 1.1), (m // 2, 0.95, 0.95)),
    "one at 1.05": lambda m, _: join_ranges((1, 1.05, 1.05), (m - 1, 0, 1)),
    "all at 1.01": lambda m, _: join_ranges((m, 1.01, 1.01)),
    "low rank": lambda m, _: join_ranges((8, 0.5, 1.5), (m - 8, 0, 0)),
    "Gaussian, 5% over": lambda _, shape: get_gaussian_spectrum(shape, 1.05),
    "Gaussian, 50% over": lambda _, shape: get_gaussian_spectrum(shape, 1.5),
    "Gaussian, tenfold": lambda _, shape: get_gaussian_spectrum(shape, 10),
}
every_spectrum = pytest.mark.parametrize("spectrum", SPECTRA)
every_shape = pytest.mark.parametrize(
    "shape",
    [
        (160, 200),
        (300, 96),
        *(pytest.param(x, marks=pytest.mark.extended) for x in [(384, 768), (256, 256), (20, 900)]),
    ],
    ids=str,
)


def run_step(weight, device, cap=1.0, dtype=torch.float32):
    """Returns the layer and its constraint, after one step on a copy of `weight`."""
    layer = set_weight(nn.Linear(1, 1, bias=False), weight.to(device, dtype, copy=True))
    constraint = make_tracking_constraint(layer, cap)
    constraint.project()
    return layer, constraint


def get_hit_counts(constraint):
    return [layer["counts"][0].item() for layer in constraint.state_dict()["layers"].values()]


@every_shape
@every_spectrum
def test_a_step_is_near_the_clipping_of_the_svd(l2_device, shape, spectrum):
    weight = make_matrix(shape, SPECTRA[spectrum](min(shape), shape))
    assert_near_clipping(run_step(weight, l2_device)[0].weight, weight)


@every_shape
@every_spectrum
def test_gram_powers_are_near_the_clipping_of_the_svd(gram_device, shape, spectrum):
    weight = make_matrix(shape, SPECTRA[spectrum](min(shape), shape))
    layer, constraint = run_step(weight, gram_device)
    assert_near_clipping(layer.weight, weight)
    assert get_hit_counts(constraint) == [1]


@pytest.mark.parametrize("backend", [BEST_CPU_BACKEND, "reference"])
@pytest.mark.parametrize(
    "values",
    [
        join_ranges((10, 1.3, 1.3), (150, 0.99, 0.99)),
        join_ranges((1, 1.01, 1.01), (159, 0, 1)),
        join_ranges((1, 30, 30), (159, 0, 1)),
    ],
    ids=["ten at 1.3", "one at 1.01", "one at 30"],
)
def test_the_errors_of_a_stale_block_do_not_accumulate(use_backend, backend, values):
    weight = make_matrix((160, 200), values)
    expected = clip_by_svd(weight, 1.0)
    result = run_step(weight, use_backend(backend))[0].weight.data
    assert (result - expected).norm() < 0.1 * (weight - expected).norm()


def test_every_row_of_the_table_removes_the_excess():
    """The rounding error of a step is proportional to the amplification."""
    table = np.array(COEFFICIENTS)
    assert (np.diff(table[:, 0]) > 0).all()
    ratios = np.concatenate([np.linspace(0, 1, 4000), np.exp(-np.geomspace(1e-6, 1, 4000))])
    gains = 1 - table[:, 1:] @ ratios ** np.exp2(np.arange(1, 9))[:, None]
    assert np.abs(table[:, :1] * ratios * gains).max() < 1.0011
    assert (table[:, 0] * np.abs(table[:, 1:]).sum(1)).max() < 8.0001


@pytest.mark.parametrize("ratio", [1.003, 1.03, 1.4, 2.9, 3.1, 30, 1e6, 1e30])
def test_the_cap_holds_for_any_excess(gram_device, access, ratio):
    """A diagonal matrix rounds each singular value coherently."""
    values = join_ranges((50, 0, ratio), (46, 0.9 * ratio, ratio))
    for weight in (make_matrix((300, 96), values), values.diag(), values[None, -1:]):
        assert 0.9 < compute_singular_values(run_step(weight, gram_device)[0].weight)[0] < 1.006


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_step_does_not_depend_on_the_scale(gram_device, access, scale):
    weight = make_matrix((300, 96), join_ranges((96, 0, 1.2))) * scale
    assert_near_clipping(run_step(weight, gram_device, scale)[0].weight, weight, scale)


def test_the_excess_may_overflow_float32(gram_device, access):
    weight = make_matrix((300, 96), join_ranges((96, 0, 1e30)))
    assert compute_singular_values(run_step(weight, gram_device, 1e-30)[0].weight)[0] < 1.006e-30


@every_dtype
def test_a_layer_at_rest_keeps_every_bit(gram_device, access, dtype):
    """The identity matrices round coherently, by as much as they can."""
    orthogonal = make_matrix((160, 200), torch.ones(160))
    pruned = orthogonal * (orthogonal > 0) / 8  # It has negative zeros.
    cases = [(orthogonal, 1.0), (pruned, 1.0), (torch.zeros(3, 4), 1.0)]
    cases += [(torch.eye(size, size + 7) * 0.75, 0.75) for size in range(1, 60, 7)]
    for weight, cap in cases:
        layer, constraint = run_step(weight, gram_device, cap, dtype)
        assert_same(layer.weight.data.cpu().view(torch.uint8), weight.to(dtype).view(torch.uint8))
        assert get_hit_counts(constraint) == [0]


def test_a_float64_weight_keeps_its_precision_where_it_is_not_clipped(gram_device, access):
    weight = torch.block_diag(torch.tensor([[1.5]]), randn(9, 9, dtype=torch.float64) / 1e5)
    result = run_step(weight, gram_device, dtype=torch.float64)[0].weight.data.cpu()
    assert result[0, 0] == pytest.approx(1, abs=0.02)
    torch.testing.assert_close(result[1:, 1:], weight[1:, 1:], rtol=1e-9, atol=0)


def run_plan(layers, caps, skip=None, sizes=None):
    """Returns the norms that a step reports."""
    weights = [layer.weight for layer in layers]
    pairs = zip(layers, sizes or [None] * len(layers), strict=True)
    plan = spectral.get_plan(weights, [resolve_layer(*pair).geometry for pair in pairs])
    vectors = plan.allocate_vectors(weights[0])
    blocks = [vectors[0].new_zeros(x.block_shape) for x in plan.operators]
    step_count = torch.tensor(3, device=weights[0].device)
    config = create_tracking_config(TrackingOptions(), 4, caps, step_count, skip)
    return plan.advance(weights, vectors, blocks, config).norms.cpu()


def make_layers(weights, device):
    return [set_weight(nn.Linear(1, 1, bias=False), x.to(device, copy=True)) for x in weights]


def test_a_weight_whose_norm_is_not_finite_is_not_written(gram_device, access):
    weights = randn(5, 30, 20)
    weights[0, 1, 2], weights[1, 3, 4], weights[2], weights[3] = math.nan, -math.inf, 1e38, 0
    layers = make_layers(weights, gram_device)
    with assert_unchanged(*layers[:4]):
        norms = run_plan(layers, [8.0] * 5)
    assert norms[0].isnan()
    assert norms[1:4].tolist() == [math.inf, math.inf, 0]
    assert_near_clipping(layers[4].weight, weights[4], 8.0)


def test_a_skipped_step_reports_norms_and_writes_nothing(gram_device, access):
    weights = [randn(30, 20), randn(7, 50) * 100]
    layers = make_layers(weights, gram_device)
    with assert_unchanged(*layers):
        norms = run_plan(layers, [8.0, 1.0], torch.ones((), device=gram_device))
    expected = [compute_singular_values(weight)[0].item() for weight in weights]
    assert norms.tolist() == pytest.approx(expected, rel=0.015)


@pytest.mark.parametrize("max_bytes", [2**30, 100_000])
def test_layers_of_many_shapes_keep_their_own_caps(gram_device, access, monkeypatch, max_bytes):
    monkeypatch.setattr(chunks, "MAX_CHUNK_BYTES", max_bytes)
    shapes = [(40, 60), (1, 9), (60, 40), (40, 60), (33, 5), (40, 40), (40, 60)]
    weights = [randn(*shape, seed=i) * 10**i for i, shape in enumerate(shapes)]
    norms = [compute_singular_values(weight)[0].item() for weight in weights]
    caps = [norm / (1.2 + i / 20) for i, norm in enumerate(norms)]
    convolution = set_weight(nn.Conv1d(1, 1, 2), 1).to(gram_device)
    layers = make_layers(weights, gram_device)
    sizes = [(50,), *[None] * len(layers)]
    reported = run_plan([convolution, *layers], [1.0, *caps], sizes=sizes)
    assert reported.tolist() == pytest.approx([2, *norms], rel=0.02)
    assert convolution.weight.sum().item() == pytest.approx(1, rel=0.02)
    for layer, weight, cap in zip(layers, weights, caps, strict=True):
        assert_near_clipping(layer.weight, weight, cap)


@every_layout
@pytest.mark.parametrize(
    "layer",
    [nn.Linear(24, 30), nn.Conv2d(12, 30, 2, 2, groups=3), nn.ConvTranspose2d(30, 12, 1, groups=3)],
    ids=["dense", "patches", "transposed"],
)
def test_each_group_is_clipped_in_every_layout(gram_device, access, layout, layer):
    group_count = getattr(layer, "groups", 1)
    matrices = randn(group_count, 30 // group_count, layer.weight[0].numel())
    matrices[1:2] /= 10
    matrices[2:] *= 1e9
    set_weight(layer, layout(matrices.view(layer.weight.shape).to(gram_device, copy=True)))
    cap = compute_singular_values(matrices[0])[0].item() / 1.3
    run_plan([layer], [cap], sizes=[(4, 4) if group_count > 1 else None])
    results = layer.weight.data.cpu().reshape(matrices.shape)
    assert_same(results[1:2], matrices[1:2])
    for index in range(0, group_count, 2):
        assert_near_clipping(results[index], matrices[index], cap)
    assert_no_write_outside_view(layer.weight.data)


def test_a_tied_matrix_is_within_both_caps(gram_device, access):
    (first,) = make_layers([randn(30, 20)], gram_device)
    second = set_weight(nn.Linear(1, 1, bias=False).to(gram_device), first.weight.data.T)
    run_plan([first, second], [8.0, 7.0])
    assert_near_clipping(first.weight, randn(30, 20), 7.0)


@every_half
def test_16_bit_weights_hold_their_cap_without_shrinking(gram_device, dtype):
    weight = make_matrix((160, 200), join_ranges((160, 1.01, 1.01)))
    values = compute_singular_values(run_step(weight, gram_device, dtype=dtype)[0].weight)
    assert values[0] < 1.01
    assert values.mean() == pytest.approx(1, abs=0.0015)  # Truncating bfloat16 takes 0.003 off.


def test_a_subnormal_float16_weight_holds_its_cap(gram_device):
    weight = make_matrix((160, 200), join_ranges((160, 2e-6, 4e-6)))
    layer, _ = run_step(weight, gram_device, 2e-6, torch.float16)
    assert compute_singular_values(layer.weight)[0] < 1.02 * 2e-6


@contextlib.contextmanager
def change_setting(module, name, value):
    """`monkeypatch` cannot restore an attribute that `__getattr__` provides."""
    previous = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
        assert getattr(module, name) == value
    finally:
        setattr(module, name, previous)


def test_the_global_precision_settings_have_no_effect(gram_device):
    weight = make_matrix((160, 200), join_ranges((160, 0, 1.2)))
    expected = run_step(weight, gram_device)[0].weight
    with (
        change_setting(torch.backends.cuda.matmul, "allow_fp16_accumulation", True),
        torch.autocast(gram_device.type, torch.bfloat16),
    ):
        assert_same(run_step(weight, gram_device)[0].weight, expected)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize(
    ("device_type", "dtype", "backend", "name", "value", "expected"),
    [
        ("cuda", torch.float16, "cuda", "allow_fp16_accumulation", True, False),
        ("cuda", torch.float16, "cuda", "allow_fp16_reduced_precision_reduction", True, False),
        ("cuda", torch.float32, "cuda", "fp32_precision", "tf32", "ieee"),
        ("cpu", torch.float32, "mkldnn", "fp32_precision", "bf16", "ieee"),
    ],
)
def test_a_precision_setting_is_overridden_and_restored(
    device_type, dtype, backend, name, value, expected
):
    matmul = getattr(torch.backends, backend).matmul
    with (
        change_setting(matmul, name, value),
        products.require_full_precision(torch.device(device_type), dtype),
    ):
        assert getattr(matmul, name) == expected


def test_an_inherited_precision_setting_stays_inherited():
    matmul = torch.backends.mkldnn.matmul
    with change_setting(matmul, "fp32_precision", "none"):
        with (
            torch.backends.flags(fp32_precision="tf32"),
            products.require_full_precision(torch.device("cpu"), torch.float32),
        ):
            assert matmul.fp32_precision == "ieee"
        assert matmul.fp32_precision == "none"


def test_a_chunk_has_room_for_rounding_to_16_bits():
    operator = get_operator(resolve_layer(nn.Linear(1, 1), None).geometry, (768, 3072))
    layouts = [(chunks.MatrixLayout(operator, False, False, x),) * 24 for x in (False, True)]
    assert [len(chunks.plan_chunks(x, torch.float16)) for x in layouts] == [1, 3]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [((8192, 28672), True), ((8193, 8193), False), ((128256, 4096), False), ((0, 5), False)],
)
def test_a_very_large_matrix_stays_on_lanczos(shape, expected):
    geometry = resolve_layer(nn.Linear(1, 1), None).geometry
    assert chunks.is_supported(get_operator(geometry, shape)) == expected


@pytest.mark.parametrize("backend", [BEST_CPU_BACKEND, "reference"])
@pytest.mark.parametrize(
    ("spectrum", "expected_count"),
    [("half raised by 5%", 1), ("one at 1.1", 0), ("low rank", 0), ("Gaussian, 5% over", 0)],
)
def test_a_cpu_keeps_the_block_while_it_suffices(
    use_backend, monkeypatch, backend, spectrum, expected_count
):
    calls = []
    monkeypatch.setattr(spectral, "clip_matrices_", lambda *arguments: calls.append(arguments))
    run_step(make_matrix((160, 200), SPECTRA[spectrum](160, (160, 200))), use_backend(backend))
    assert len(calls) == expected_count


def test_a_saturated_block_is_not_refreshed(use_backend, monkeypatch):
    calls, iterate_block = [], clipping.iterate_block
    monkeypatch.setattr(clipping, "iterate_block", lambda *x: calls.append(x) or iterate_block(*x))
    weight = make_matrix((160, 200), join_ranges((160, 0.98, 1.05)))
    assert_near_clipping(run_step(weight, use_backend("reference"))[0].weight, weight)
    assert len(calls) <= 4
