"""ECLipsE-Fast on chains of dense layers."""

import itertools
import math
import random
from decimal import Decimal

import pytest
import torch
from certify_oracles import (
    ROUNDING_FACTOR,
    LambdaModule,
    compute_matrix_norm,
    export_graph,
    randomize_batch_norms,
    sample_jacobians,
)
from support import extend_cases
from torch import nn

from lipkern import certify
from lipkern._certify import chains
from lipkern._certify.ellipsoid import Ellipsoid
from lipkern._certify.rules import apply_rule
from lipkern.nn import GroupSort

ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.Hardtanh(), nn.Tanh(), nn.Sigmoid(), nn.Hardsigmoid()),
    *(nn.LeakyReLU(0.2), nn.LeakyReLU(3), nn.LeakyReLU(-0.7), nn.PReLU(init=-2).double()),
    *(nn.ELU(), nn.ELU(-2), nn.CELU(2), nn.SELU(), nn.Softplus(), nn.LogSigmoid()),
    *(nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Threshold(1, 1)),
    *(nn.RReLU().eval(), LambdaModule(lambda _, x: x.clamp(-1, 2))),
    *(LambdaModule(lambda _, x: x.erf()), LambdaModule(lambda _, x: x.atan())),
    LambdaModule(lambda _, x: x.maximum(torch.ones_like(x))),
]


def build_chain(widths, activation):
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise(widths)]
    return nn.Sequential(*[x for layer in layers for x in (layer, activation)][:-1]).double()


def certify_l2(model, shape):
    return certify(model, torch.zeros(shape, dtype=torch.float64), 2, search_steps=0)


def multiply_layer_bounds(certificate):
    return math.prod(layer.upper for layer in certificate.layers.values())


def compute_eclipse_fast(weights):
    """The recursion as the paper states it."""
    m = torch.eye(weights[0].shape[1], dtype=torch.float64)
    for weight in weights:
        gram = weight @ m.inverse() @ weight.T
        largest = torch.linalg.eigvalsh(gram).max().item()
        m = 2 / largest * torch.eye(len(weight), dtype=torch.float64) - gram / largest**2
    return math.sqrt(largest)


def test_bound_matches_the_papers_recursion():
    model = build_chain([20, 40, 30, 50, 40, 40, 40, 40, 10], nn.ReLU())
    actual = certify_l2(model, (1, 20))
    expected = compute_eclipse_fast([layer.weight.detach() for layer in model[::2]])
    assert expected <= actual.upper <= expected * (1 + 1e-6)
    assert actual.upper < 0.3 * multiply_layer_bounds(actual)


def test_mask_continues_a_chain():
    mask = torch.arange(16) % 3 == 0
    model = build_chain([16] * 4, LambdaModule(lambda _, x: x.masked_fill(mask, 2)))
    actual = certify_l2(model, (1, 16))
    slope = compute_matrix_norm(sample_jacobians(model, (1, 16), count=1), 2)
    assert slope <= actual.upper < 0.9 * multiply_layer_bounds(actual)


def test_min_slopes_are_below_every_difference_quotient():
    model = LambdaModule(lambda self, x: [f(x) for f in self.fs], fs=nn.ModuleList(ACTIVATIONS))
    x = torch.linspace(-12, 12, 2**16 + 1, dtype=torch.float64)
    for f, step in zip(ACTIVATIONS, export_graph(model, x[:3]).outputs, strict=True):
        min_slope = apply_rule(step, 2).min_slope  # None ends a chain.
        assert min_slope is None or min_slope <= (f(x).diff() / x.diff()).min().item() + 1e-9, f
        assert (min_slope is None) == (isinstance(f, nn.ELU) and f.alpha < 0), f


@pytest.mark.parametrize("min_slope", [0, -0.13, -0.6, -1, -math.inf])
def test_ellipsoid_encloses_every_extreme_slope_pattern(min_slope):
    weight, max_slope = torch.randn(6, 3, dtype=torch.float64), 1.5
    image = Ellipsoid(Decimal(1)).multiply(weight).normalize().activate(min_slope, max_slope)
    slopes = torch.tensor([max(min_slope, -max_slope), max_slope], dtype=torch.float64)
    jacobians = torch.cartesian_prod(*[slopes] * 6)[:, :, None] * weight
    if image.factor is not None:
        jacobians = torch.linalg.solve(image.factor, jacobians)
    assert compute_matrix_norm(jacobians, 2) <= image.radius
    assert compute_matrix_norm(jacobians, 2) == pytest.approx(float(image.radius), rel=1e-6)


def make_random_link(rng):
    """A module that keeps the shape (4, 4), and may or may not continue a chain."""
    matrix = torch.randn(4, 4, dtype=torch.float64)
    functions = [
        *(lambda x: -1.5 * x + 1, lambda x: x @ matrix, lambda x: matrix @ x, lambda x: x.T),
        *(lambda x: x * matrix[0], lambda x: x.abs(), lambda x: x + x.relu(), lambda x: x.flip(1)),
        *(lambda x: x.view(2, 2, 4).tanh().view(4, 4), lambda x: x.view(8, 2).relu().view(4, 4)),
    ]
    function = rng.choice(functions)
    others = [nn.BatchNorm1d(4), GroupSort(), LambdaModule(lambda _, x: function(x))]
    return rng.choice(ACTIVATIONS) if rng.random() < 0.5 else rng.choices(others, (1, 1, 5))[0]


@pytest.mark.parametrize("seed", extend_cases(range(20), 4))
def test_random_chain(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    modules = [nn.Linear(4, 4)]
    for _ in range(rng.randint(1, 3)):
        modules += [*(make_random_link(rng) for _ in range(rng.randint(0, 2))), nn.Linear(4, 4)]
    model = randomize_batch_norms(nn.Sequential(*modules))
    slope = compute_matrix_norm(sample_jacobians(model, (4, 4), count=12), 2)
    assert slope <= certify_l2(model, (4, 4)).upper * ROUNDING_FACTOR


MATRIX = torch.diag(torch.tensor([1, 1e-3], dtype=torch.float64))
# Each moves the first feature, which the next layer shrinks, to the second, which it does not.
SWAPS = {
    "flip": lambda x: x.flip(1),
    "transpose": lambda x: x.T,
    "sort": GroupSort(),
    "scale": lambda x: x * MATRIX.diag().flip(0),
    "matrix on the left": lambda x: (MATRIX.flip(0) @ x).T,
}


@pytest.mark.parametrize("name", SWAPS)
def test_other_operations_end_a_chain(name):
    model = LambdaModule(lambda _, x: SWAPS[name](x @ MATRIX) @ MATRIX.flip(0, 1))
    slope = compute_matrix_norm(sample_jacobians(model, (2, 2), count=12), 2)
    assert slope <= certify_l2(model, (2, 2)).upper * ROUNDING_FACTOR


def test_cancellation_is_not_rounded_away():
    # The product of the two weights is 2⁻⁶⁰, which a float64 sum can round to zero.
    model = nn.Sequential(nn.Linear(1, 3), nn.Linear(3, 1)).double()
    model[0].weight.data = torch.tensor([[1], [2.0**-60], [-1]], dtype=torch.float64)
    model[1].weight.data.fill_(1)
    assert 2.0**-60 <= certify_l2(model, (1, 1)).upper < 1e-12


@pytest.mark.parametrize("scale", [0, 1e-100, 1e100])
def test_bound_scales_with_the_weights(scale):
    model = build_chain([3, 5, 2], nn.ReLU())
    expected = certify_l2(model, (3,)).upper * scale**2
    for layer in model[::2]:
        layer.weight.data *= scale
        layer.bias.data.zero_()
    assert certify_l2(model, (3,)).upper == pytest.approx(expected, rel=1e-6, abs=0)


def test_a_wide_layer_falls_back_to_the_product(monkeypatch):
    monkeypatch.setattr(chains, "MAX_WIDTH", 7)
    actual = certify_l2(build_chain([4, 8, 4], nn.ReLU()), (1, 4))
    assert actual.upper == pytest.approx(multiply_layer_bounds(actual))
