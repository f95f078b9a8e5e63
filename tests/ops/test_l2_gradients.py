"""The gradient of an l2 norm, against that of the Jacobian's SVD."""

import copy
import math

import pytest
import torch
from l2_support import (
    approx_norm,
    best_l2_backends,
    make_matrix_with_spectrum,
    make_mixed_layers,
    set_weight,
)
from support import every_dtype, every_layout, randn
from torch import nn

import lipkern
from lipkern._projections import convergence

pytestmark = pytest.mark.filterwarnings("error::lipkern.ConvergenceWarning")


def compute_true_gradient(layer, size=None):
    layer = copy.deepcopy(layer).to("cpu", torch.float64)
    layer.bias = None
    shape = (layer.in_channels, *size) if size else (layer.in_features,)
    rows = layer(torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)).flatten(1)
    return torch.autograd.grad(torch.linalg.svdvals(rows)[0], layer.weight)[0]


def compute_relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def assert_true_gradients(layers, sizes, tolerance):
    factors = [1.0, -2.0, 0.5, 4.0]
    norms = lipkern.operator_norms(layers, 2, input_sizes=sizes)
    gradients = torch.autograd.grad(norms, [x.weight for x in layers], norms.new_tensor(factors))
    for layer, size, factor, gradient in zip(layers, sizes, factors, gradients, strict=True):
        assert gradient.dtype == layer.weight.dtype
        assert (
            compute_relative_error(gradient, factor * compute_true_gradient(layer, size))
            < tolerance
        )


@every_dtype
def test_gradients_match_the_svd(l2_device, dtype):
    tolerance = 1e-8 if dtype == torch.float64 else max(1e-3, torch.finfo(dtype).eps)
    assert_true_gradients(*make_mixed_layers(l2_device, dtype), tolerance)


@best_l2_backends
@every_layout
def test_gradients_in_any_layout(l2_device, layout):
    layers, sizes = make_mixed_layers(l2_device)
    assert_true_gradients([set_weight(x, layout(x.weight.data)) for x in layers], sizes, 1e-3)


@best_l2_backends
@pytest.mark.parametrize("scale", [1e-18, 1e18])
def test_gradients_of_large_and_small_weights(l2_device, scale):
    layers, sizes = make_mixed_layers(l2_device)
    assert_true_gradients([set_weight(x, x.weight.data * scale) for x in layers], sizes, 1e-3)


@pytest.mark.parametrize(("shape", "size"), [((4, 5), None), ((2, 2, 2, 2), (3, 4))], ids=str)
def test_gradcheck(l2_device, shape, size):
    weight = randn(*shape, device=l2_device, dtype=torch.float64).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda w: lipkern.operator_norm(w, 2, input_size=size), weight, fast_mode=True
    )


@pytest.mark.parametrize("gap", [1e-2, 1e-3])
def test_the_vector_converges_too_when_the_value_converges_first(l2_device, gap):
    matrix = make_matrix_with_spectrum([1, *torch.linspace(0, 1.5, 149).cos() * (1 - gap)])
    layer = set_weight(nn.Linear(150, 150), matrix.float()).to(l2_device)
    lipkern.operator_norm(layer, 2).backward()
    assert compute_relative_error(layer.weight.grad, compute_true_gradient(layer)) < 2e-6 / gap


@best_l2_backends
def test_the_gradient_belongs_to_the_larger_of_two_near_equal_values(l2_device):
    """In some of these the first search converges to the smaller, and the second corrects it."""
    matrix = make_matrix_with_spectrum(
        [1, *[1 - 1.2e-4] * 48, *torch.linspace(0.999, 0, 47)]
    ).float()
    expected = compute_true_gradient(set_weight(nn.Linear(96, 96), matrix))
    orders = randn(200, 96).argsort(1)
    weights = [matrix[:, order].to(l2_device).requires_grad_() for order in orders]
    lipkern.operator_norms(weights, 2).sum().backward()
    errors = [
        compute_relative_error(w.grad, expected[:, order])
        for w, order in zip(weights, orders, strict=True)
    ]
    assert max(errors) < 0.05


def test_ties_and_zeros_get_a_subgradient(l2_device):
    tied = set_weight(nn.Conv1d(4, 4, 1, groups=4), 2).to(l2_device)
    zero, empty = (torch.zeros(n, 3, device=l2_device, requires_grad=True) for n in (3, 0))
    lipkern.operator_norms([tied, zero, empty], 2, input_sizes=[5, None, None]).sum().backward()
    assert tied.weight.grad.min() >= 0
    assert tied.weight.grad.sum().item() == approx_norm(1)
    assert zero.grad.count_nonzero() == 0
    assert empty.grad.shape == (0, 3)


def test_a_gradient_that_does_not_converge_warns(l2_device, monkeypatch):
    monkeypatch.setattr(convergence, "_MAX_RESTARTS", 2)
    layer = set_weight(nn.Conv1d(1, 1, 3, padding=1), 1).to(l2_device)
    with pytest.warns(lipkern.ConvergenceWarning, match="gradient of layer"):
        lipkern.operator_norm(layer, 2, input_size=500)


def test_a_second_derivative_is_rejected():
    weight = randn(3, 4).requires_grad_()
    (gradient,) = torch.autograd.grad(lipkern.operator_norm(weight, 2), weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="only once"):
        gradient.sum().backward()
