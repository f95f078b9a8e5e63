"""Every branch of the Triton products, on a schedule that is short enough for the interpreter."""

import pytest
import torch
from l2_support import compute_singular_values, make_matrix_with_spectrum, set_weight
from oracles import randomize_parameters
from support import LAYOUTS, assert_no_write_outside_view, assert_same, randn
from torch import nn

from lipkern._backends import spectral
from lipkern._backends.lanczos_config import (
    CONTINUE,
    TEST,
    Estimates,
    LanczosConfig,
    TrackingOptions,
    create_tracking_config,
)
from lipkern._backends.reference import lanczos as reference
from lipkern._layers.resolution import resolve_layer

pytestmark = pytest.mark.parametrize("l2_device", ["interpreter", "cuda"], indirect=True)


@pytest.fixture(autouse=True)
def fill_workspace_with_nan():
    """In this mode, `torch.empty` returns NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def set_table_constant(l2_device, monkeypatch):
    """Lowers a limit of the launch plan, so that a small layer exceeds it. No plan is cached."""
    import triton.language as tl

    from lipkern._backends.triton import lanczos, table

    monkeypatch.setattr(lanczos, "_get_layout", table.compute_layout)
    monkeypatch.setattr(lanczos, "_upload_tables", lanczos._upload_tables.__wrapped__)
    return lambda name, value: monkeypatch.setattr(table, name, tl.constexpr(value))


def make_plan(layers, sizes):
    weights = [layer.weight.detach() for layer in layers]
    geometries = [resolve_layer(*pair).geometry for pair in zip(layers, sizes, strict=True)]
    plan = spectral.get_plan(weights, geometries)
    return plan, weights, plan.allocate_vectors(weights[0])


def run_triton(plan, weights, vectors, config):
    """Unlike `plan.advance`, this passes every layer to Triton, and no blocks."""
    from lipkern._backends.triton.lanczos import run_lanczos_

    addresses = plan._native.describe(weights, vectors, [], None, None).get_addresses()
    group_count = sum(operator.groups for operator in plan.operators)
    out = Estimates(vectors[0].new_empty(len(weights)), vectors[0].new_empty(group_count, 2))
    run_lanczos_(plan.operators, addresses, weights[0].dtype, config, out)
    return out.norms.cpu()


def assert_iterations_match_reference(cases, device, dtype=torch.float32):
    """Each case is a layer, its input size and its key in `LAYOUTS`."""
    layers = [randomize_parameters(layer).to(device, dtype) for layer, _, _ in cases]
    for layer, (_, _, layout) in zip(layers, cases, strict=True):
        set_weight(layer, LAYOUTS[layout](layer.weight.data))
    plan, weights, vectors = make_plan(layers, [size for _, size, _ in cases])
    config = LanczosConfig(torch.tensor(3, device=device), 1.0, bytes([CONTINUE, TEST]), 2)
    expected_vectors = [vector.clone() for vector in vectors]
    expected = reference.run_lanczos_(plan.operators, weights, expected_vectors, config).norms
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    norms = run_triton(plan, weights, vectors, config)
    torch.testing.assert_close(norms, expected.cpu(), rtol=tolerance, atol=0)
    torch.testing.assert_close(vectors, expected_vectors, rtol=0, atol=tolerance)


def test_each_band_width_matches_the_reference(l2_device):
    shapes = [(256, 260), (257, 18), (516, 9), (1025, 5), (2052, 3), (4097, 2)]
    cases = [(nn.Linear(*shape), None, "contiguous") for shape in shapes]
    assert_iterations_match_reference(cases, l2_device)


def test_rows_that_exceed_a_band_match_the_reference(l2_device, set_table_constant):
    set_table_constant("MAX_BAND_WIDTH", 4)
    shapes = [(1028, 3), (5, 257)]
    cases = [(nn.Linear(*shape), None, "contiguous") for shape in shapes]
    assert_iterations_match_reference(cases, l2_device)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_aligned_and_misaligned_weights_match_the_reference(l2_device, dtype):
    """Rows of 6 elements are aligned only in float64."""
    cases = [
        (nn.Conv1d(12, 10, 1, groups=2), (1,), "contiguous"),
        (nn.Linear(8, 5), None, "contiguous"),
        (nn.Linear(8, 5), None, "misaligned"),
        (nn.Conv1d(8, 3, 3), (5,), "contiguous"),
        (nn.Conv1d(8, 3, 3), (5,), "misaligned"),
    ]
    assert_iterations_match_reference(cases, l2_device, dtype)


def test_a_program_may_extend_several_blocks_of_the_basis(l2_device, set_table_constant):
    """A compiled kernel keeps the limit of 1024 blocks of 512 elements."""
    channels = 16_000 if l2_device.type == "cuda" else 32
    if l2_device.type == "cpu":
        set_table_constant("MAX_BASIS_PROGRAMS", 2)
    cases = [(nn.Conv2d(channels, 2, (3, 1), padding=(1, 0)), (33, 1), "channels_last")]
    assert_iterations_match_reference(cases, l2_device)


def test_a_clipping_schedule_only_scales_a_matrix(l2_device):
    """The first two exceed the cap of 1. The last is a convolution, which restarts its search."""
    matrix = make_matrix_with_spectrum([2, 0.5, 0.2, 0.1]).float()
    layers = [
        set_weight(nn.Linear(4, 4), LAYOUTS["misaligned"](matrix.to(l2_device))),
        set_weight(nn.Conv1d(2, 4, 2, stride=2), matrix.view(4, 2, 2).clone()).to(l2_device),
        set_weight(nn.Linear(4, 4), matrix / 4).to(l2_device),
        set_weight(nn.Conv1d(1, 1, 2), randn(1, 1, 2) + 4).to(l2_device),
    ]
    plan, weights, vectors = make_plan(layers, [None, (4,), None, (3,)])
    step_count = torch.tensor(3, device=l2_device)
    config = create_tracking_config(TrackingOptions(2, 1), 1, [1.0] * 4, step_count, None)
    assert run_triton(plan, weights, vectors, config)[:3].tolist() == pytest.approx([2, 2, 0.5])
    for weight in weights[:2]:
        torch.testing.assert_close(weight.cpu().view(4, 4), matrix / 2)
        assert compute_singular_values(weight.view(4, 4))[0] <= 1 + 1e-6
    assert_no_write_outside_view(weights[0])
    assert_same(weights[2].cpu(), matrix / 4)
