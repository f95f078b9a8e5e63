"""Every norm bounds the real Jacobian of a convolution whose padding repeats pixels."""

import copy
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from oracles import (
    PADDING_MODES,
    compute_jacobian,
    compute_true_norm,
    convolutions,
    randomize_parameters,
)
from support import (
    LINE_NORMS,
    TWO_TO_INF,
    best_backends,
    every_method,
    make_optimizer,
    run_steps,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_
from lipkern._core.geometry import Axis
from lipkern._core.taps import _count_coincident_taps, get_source_pixels


def create_kernel_of_ones(mode):
    layer = nn.Conv2d(1, 1, 3, padding=1, padding_mode=mode)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("mode", "true_norm", "bound", "bound_at_any_size"),
    [("zeros", 3, 3, 3), ("reflect", 5, 6, 6), ("replicate", 5, 6, 9), ("circular", 3, 3, 9)],
)
def test_the_unit_norm_of_a_kernel_of_ones(mode, true_norm, bound, bound_at_any_size):
    layer = create_kernel_of_ones(mode)
    assert compute_true_norm(layer, TWO_TO_INF, (8, 8)) == pytest.approx(true_norm)
    assert operator_norm(layer, TWO_TO_INF, input_size=8).item() == pytest.approx(bound)
    (norm := operator_norm(layer, TWO_TO_INF)).backward()
    assert norm.item() == pytest.approx(bound_at_any_size)
    torch.testing.assert_close(layer.weight.grad, torch.full((1, 1, 3, 3), bound_at_any_size / 9))
    for expected in (bound_at_any_size, 1):  # The second call could use a stored plan.
        assert project_(layer, 1.0, TWO_TO_INF).item() == pytest.approx(expected)


@settings(max_examples=60)
@given(case=convolutions())
def test_every_norm_bounds_the_jacobian(case):
    layer, size = copy.deepcopy(case[0]), case[1]
    layer.weight.data.abs_()  # Taps that read one pixel then add up.
    jacobian = compute_jacobian(layer, size)
    for p, input_size in itertools.product(LINE_NORMS.values(), (None, size)):
        norm = operator_norm(layer, p, input_size=input_size).item()
        assert compute_true_norm(jacobian, p) <= norm * (1 + 1e-5)
    norm = operator_norm(layer, 2, input_size=size).item()
    assert norm == pytest.approx(compute_true_norm(jacobian, 2), rel=1e-4)


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
def test_no_output_reads_a_pixel_more_often_than_the_bound(mode):
    for taps, dilation, before, extra in itertools.product(
        range(1, 7), (1, 2, 3), range(6), (0, 1)
    ):
        axis = Axis(taps, 1, dilation, before, before + extra, mode)  # A stride only omits outputs.
        for size in range(axis.smallest_input, axis.smallest_input + 12):
            pixels = get_source_pixels(axis, size, axis.count_outputs(size))
            count = np.equal(pixels[:, None], pixels).sum(0).max()
            assert count <= _count_coincident_taps(axis, size) <= _count_coincident_taps(axis, None)


@every_method
@best_backends
def test_an_attached_unit_cap_holds_and_is_reported(device, method):
    layers = [nn.Linear(3, 3), *map(create_kernel_of_ones, PADDING_MODES[1:])]
    model = randomize_parameters(nn.ModuleList(layers)).to(device)
    optimizer = make_optimizer("SGD", model.parameters(), lr=0.0)
    constraint = Constraint(model, 1.0, TWO_TO_INF, method=method)
    constraint.attach(optimizer)
    for _ in range(2):  # The second step is fused.
        for layer in model:
            nn.init.ones_(layer.weight)
        run_steps(optimizer, 1)
        metrics = constraint.get_metrics()
        assert metrics.norms.tolist() == pytest.approx([3**0.5, 6, 9, 9])
        assert metrics.caps.tolist() == pytest.approx([1] * 4)
        assert list(constraint.norms().values()) == pytest.approx([1] * 4)
        sizes = [None, (2, 2), (1, 1), (1, 1)]
        norms = [compute_true_norm(x, TWO_TO_INF, n) for x, n in zip(model, sizes, strict=True)]
        assert norms == pytest.approx([1, 5 / 6, 1, 1])


def test_the_unit_norm_compiles_as_one_graph():
    layers = [create_kernel_of_ones(mode) for mode in PADDING_MODES]
    project = torch.compile(
        lambda: project_(layers, 1.0, TWO_TO_INF, input_sizes=[None, 4, None, None]),
        backend="eager",
        fullgraph=True,
    )
    assert project().tolist() == pytest.approx([3, 6, 9, 9])
    assert [operator_norm(layer, TWO_TO_INF).item() for layer in layers] == pytest.approx([1] * 4)


def test_a_relative_unit_cap_from_a_state_without_the_padding_factor_keeps_its_limit():
    # States from before that factor have this for a kernel of ones, whose limit is then 1.5 × 3.
    layers = {"": {"counts": torch.tensor([1, 1])}}
    state = {"format": 2, "p": TWO_TO_INF, "layers": layers, "reference_norms": {"": 3.0}}
    layer = create_kernel_of_ones("reflect")
    constraint = Constraint(layer, 1.5, TWO_TO_INF, relative=True)
    assert constraint.state_dict()["reference_norms"] == pytest.approx(state["reference_norms"])
    nn.init.constant_(layer.weight, 5)
    resumed = Constraint(layer, 1.5, TWO_TO_INF, relative=True)
    resumed.load_state_dict(state)
    resumed.project()
    assert layer.weight.norm().item() == pytest.approx(4.5)
    assert resumed.get_metrics().caps.item() == pytest.approx(resumed.norms()[""])
    assert resumed.state_dict()["reference_norms"] == state["reference_norms"]
