"""Without an input size, a convolution's l2 norm and cap cover every size."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from l2_support import best_l2_backends, compute_l2_norm, set_weight
from oracles import PADDING_MODES, compute_true_norm, randomize_parameters
from support import randn
from torch import nn

import lipkern
from lipkern import Constraint


def list_true_norms(layer, sizes):
    """Omits the sizes that torch refuses."""
    norms = []
    for size in sizes:
        try:
            layer(layer.weight.new_zeros(1, layer.in_channels, *size))
        except RuntimeError:
            continue
        norms.append(compute_true_norm(layer, 2, size))
    return norms


@torch.no_grad()
def compute_response_peak(layer, grid_size=96):
    """The norm on a large ring, which large inputs approach. Strides must divide `grid_size`."""
    weight, rank = layer.weight.cpu().double(), layer.weight.dim() - 2
    weight = weight.unflatten(0, (layer.groups, -1)).movedim((0, 1, 2), (-3, -2, -1))
    ring = weight.new_zeros(*[grid_size] * rank, *weight.shape[-3:])
    ring[tuple(slice(0, k * d, d) for k, d in zip(weight.shape, layer.dilation, strict=False))] = (
        weight
    )
    phases = [
        ring[tuple(slice(start, None, s) for start, s in zip(starts, layer.stride, strict=True))]
        for starts in itertools.product(*map(range, layer.stride))
    ]
    response = torch.fft.fftn(torch.cat(phases, -1), dim=tuple(range(rank)))
    return torch.linalg.matrix_norm(response, 2).max().item()


@given(
    taps=st.lists(st.sampled_from([-1.0, 0.0, 0.3, 1.0]), min_size=1, max_size=5).filter(any),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    padding=st.integers(0, 4),
    mode=st.sampled_from(PADDING_MODES),
)
def test_the_norm_bounds_every_length_within_four_percent(taps, stride, dilation, padding, mode):
    layer = nn.Conv1d(1, 1, len(taps), stride, padding, dilation, padding_mode=mode)
    set_weight(layer, torch.tensor([[taps]]))
    lengths = [*range(1, 40), *range(200, 203)]
    largest = max(list_true_norms(layer, [(n,) for n in lengths]))
    assert largest * (1 - 1e-4) <= compute_l2_norm(layer) <= largest * 1.045


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_bound_holds_for_the_kernel_that_a_short_input_underestimates_most(rank):
    weight = torch.zeros(1, 1, *[3] * rank)
    weight[(0, 0, *[slice(None, None, 2)] * rank)] = 1
    assert 2**rank <= compute_l2_norm(weight) <= 2**rank * 1.01


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
@pytest.mark.parametrize("stride", [1, 2])
def test_the_norm_bounds_each_pair_of_sides_with_padding_that_repeats_pixels(mode, stride):
    layer = randomize_parameters(nn.Conv2d(2, 2, 3, stride, 1, padding_mode=mode))
    largest = max(list_true_norms(layer, itertools.product([1, 2, 3, 4, 5, 13], repeat=2)))
    assert largest <= compute_l2_norm(layer) <= largest * 1.05


LAYERS = {
    "3 × 3": nn.Conv2d(3, 4, 3, padding=1),
    "strided": nn.Conv2d(2, 4, 3, 2, 1),
    "7 × 7, strided": nn.Conv2d(2, 3, 7, 2, 3),
    "dilated": nn.Conv2d(2, 2, 3, padding=4, dilation=4),
    "depthwise, circular": nn.Conv2d(3, 3, 5, padding=2, groups=3, padding_mode="circular"),
    "transposed": nn.ConvTranspose2d(3, 2, 4, 2, 1),
    "1-d": nn.Conv1d(3, 4, 9, 3, 4, dilation=2),
    "padded 1 × 1": nn.Conv2d(3, 4, 1, padding=2),
}


@best_l2_backends
@pytest.mark.parametrize("method", ["nearest", "rescale"])
@pytest.mark.parametrize("name", LAYERS)
def test_a_cap_holds_at_every_size_and_is_nearly_reached_on_large_inputs(l2_device, name, method):
    layer = randomize_parameters(LAYERS[name]).to(l2_device)
    constraint = Constraint(layer, 1.5, 2, method=method)
    for step in range(4):
        constraint.project()
        assert 0.95 * 1.5 <= compute_response_peak(layer) <= 1.02 * 1.5
        assert constraint.norms()[""] == pytest.approx(1.5, rel=0.02)
        layer.weight.data *= 1.05 + 0.05 * randn(*layer.weight.shape, seed=step).to(l2_device)
    constraint.project()
    sizes = [(n,) * (layer.weight.dim() - 2) for n in (1, 2, 5, 9)]
    assert max(list_true_norms(layer, sizes)) <= 1.02 * 1.5


@pytest.mark.parametrize("mode", PADDING_MODES[1:])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_cap_holds_at_every_length_with_padding_that_repeats_pixels(l2_device, mode, groups):
    layer = nn.Conv1d(2, 2, 3, 2, 2, groups=groups, padding_mode=mode)
    constraint = Constraint(randomize_parameters(layer).to(l2_device), 0.5, 2)
    for _ in range(2):
        layer.weight.data *= 1.1
        constraint.project()
        assert 0.95 <= max(list_true_norms(layer, [(n,) for n in range(1, 30)])) / 0.5 <= 1.02


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_the_bound_is_the_same_under_torch_compile(mode, is_dynamic):
    layer = randomize_parameters(nn.Conv1d(2, 3, 3, padding=1, padding_mode=mode))
    torch.compiler.reset()
    compute = torch.compile(
        lipkern.operator_norm, fullgraph=True, dynamic=is_dynamic, backend="eager"
    )
    for source in (layer, layer.weight.detach()):
        assert compute(source, 2).item() == pytest.approx(compute_l2_norm(source), rel=1e-5)


def test_an_identity_kernel_loses_less_than_five_percent():
    layer = nn.Conv2d(4, 4, 3, padding=1)
    nn.init.dirac_(layer.weight).data.mul_(2)
    Constraint(layer, 1.0, 2).project()
    assert 0.95 <= compute_true_norm(layer, 2, (6, 6)) <= 1


def test_a_short_example_does_not_cover_a_longer_input_and_no_example_does():
    layer, norms = nn.Conv1d(1, 1, 3, padding=1), []
    for example in (torch.zeros(1, 1, 1), None):
        Constraint(set_weight(layer, 1), 1.0, 2, example_input=example).project()
        norms.append(compute_true_norm(layer, 2, (200,)))
    assert norms == pytest.approx([3, 1], rel=0.02)


@pytest.mark.parametrize(("side", "documented"), [(2, 4), (4, 1.53), (8, 1.13), (16, 1.035)])
def test_the_documented_worst_case_of_an_example(side, documented):
    corners = torch.tensor([1.0, 0, 1]).outer(torch.tensor([1.0, 0, 1]))
    layer = set_weight(nn.Conv2d(1, 1, 3, padding=1), corners[None, None])
    lipkern.project_(layer, 0.5, 2, method="rescale", input_sizes=side)
    assert compute_response_peak(layer) / 0.5 == pytest.approx(documented, rel=3e-3)


def test_the_functions_metrics_and_relative_caps_use_the_same_bound():
    layer = randomize_parameters(nn.Conv2d(3, 4, 3, padding=1))
    before, norm = layer.weight.detach().clone(), compute_l2_norm(layer)
    constraint = Constraint(layer, 1.0, 2, relative=True)
    constraint.project()
    torch.testing.assert_close(layer.weight, before)
    metrics = constraint.get_metrics()
    assert [metrics.norms.item(), metrics.caps.item()] == pytest.approx([norm, norm], rel=1e-3)
    assert lipkern.project_(layer, 2.0, 2).item() == pytest.approx(norm, rel=1e-4)
    assert compute_l2_norm(layer) == pytest.approx(2, rel=1e-4)


def test_the_gradient_is_that_of_the_bound():
    weight = randn(2, 2, 3).double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: lipkern.operator_norm(x, 2), weight)


def test_a_state_that_was_saved_with_an_example_loads_without_one():
    model = nn.Sequential(randomize_parameters(nn.Conv1d(2, 2, 3)))
    sized = Constraint(model, 1.0, 2, example_input=torch.zeros(1, 2, 5))
    sized.project()
    constraint = Constraint(model, 1.0, 2)
    constraint.load_state_dict(sized.state_dict())
    assert constraint.state_dict()["layers"]["0"]["counts"].tolist() == [1, 1]
    constraint.project()
    assert compute_response_peak(model[0]) <= 1.02


def test_a_kernel_that_is_too_wide_to_cover_every_size_asks_for_an_example():
    layer = nn.Conv2d(1, 1, 3, padding=12, dilation=12, padding_mode="reflect")
    with pytest.raises(ValueError, match=r"dilation \(12, 12\).*pass example_input"):
        Constraint(layer, 1.0, 2)
    constraint = Constraint(layer, 1.0, 2, example_input=torch.zeros(1, 1, 16, 16))
    assert math.isfinite(constraint.norms()[""])


@pytest.mark.parametrize("relative", [False, True])
def test_a_stored_state_may_lack_a_frozen_convolution(relative):
    """Format 2 was written without such layers."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3).requires_grad_(False), nn.Linear(6, 4))
    (previous := lipkern.Constraint(model[1:], 0.5, 2, relative=relative)).project()
    constraint = lipkern.Constraint(model, 0.5, 2, relative=relative)
    constraint.load_state_dict(previous.state_dict())
    assert constraint.state_dict()["layers"]["1"]["counts"].tolist() == [1, 1]
    model.requires_grad_()
    with pytest.raises(ValueError, match=r"lacks \['0'\]"):
        constraint.load_state_dict(previous.state_dict())


def test_a_frozen_convolution_may_be_too_wide():
    conv = nn.Conv2d(3, 4, 9, padding=4, padding_mode="reflect").requires_grad_(False)
    constraint = lipkern.Constraint(nn.Sequential(conv, nn.Linear(4, 4)), 0.1, 2)
    constraint.project()
    assert constraint.norms() == {"1": pytest.approx(0.1, rel=1e-3)}
    conv.requires_grad_()
    with pytest.raises(ValueError, match="too wide a kernel"):
        constraint.project()
