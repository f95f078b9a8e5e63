"""Convex potential layers, x - h · Wᵀ·σ(W·x + b)."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import (
    ROUNDING_FACTOR,
    FunctionSuite,
    LambdaModule,
    compute_matrix_norm,
    sample_jacobians,
)
from support import extend_cases
from torch import nn

from lipkern import certify

GENERATOR = torch.Generator().manual_seed(0)
W, OTHER, SQUARE, B, KERNEL = (
    torch.randn(shape, dtype=torch.float64, generator=GENERATOR)
    for shape in ((6, 4), (6, 4), (4, 4), (6,), (4, 2, 3, 3))
)
H = 2 / compute_matrix_norm(W, 2) ** 2
# The steps of an SDP-based Lipschitz layer, and the largest multiple of them that does not expand.
UNIT_STEPS = 2 / (W @ W.T).abs().sum(1)
MAX_UNIT_STEPS = UNIT_STEPS * 2 / compute_matrix_norm(UNIT_STEPS.sqrt()[:, None] * W, 2) ** 2
SHAPE = (1, 2, 4, 4)


def activate(x, activation=torch.relu):
    return activation(F.linear(x, W, B))


def convolve(x, kernel=KERNEL, transposed_options=None, **options):
    hidden = F.conv2d(x, kernel, B[:4], **options).relu()
    return F.conv_transpose2d(hidden, kernel, **options | (transposed_options or {}))


def convolve_with_flipped_kernel(x, mode, flips=(2, 3)):
    hidden = F.conv2d(F.pad(x, [1] * 4, mode), KERNEL) if mode else F.conv2d(x, KERNEL, padding=1)
    kernel, hidden = KERNEL.transpose(0, 1).flip(flips), hidden.relu()
    if mode:
        return F.conv2d(F.pad(hidden, [1] * 4, mode), kernel)
    return F.conv2d(hidden, kernel, padding="same")


def make_convolutional_layer(branch):
    """`branch` is Wᵀ·relu(W·x + b), and its largest Jacobian, with every unit active, is WᵀW."""
    step_size = 2 / compute_matrix_norm(compute_active_jacobian(branch), 2)
    return lambda x, scale: x - scale * step_size * branch(x)


def compute_active_jacobian(f):
    """The Jacobian where each ReLU has a slope of 1."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "relu", torch.Tensor.clone)
        return torch.func.jacrev(f)(torch.zeros(SHAPE).double()).view(32, 32)


def apply_linear_layer(x, scale):
    return x - scale * H * F.linear(activate(x, torch.Tensor.relu), W.t())


BRANCHES = {
    "convolution": lambda x: convolve(x, padding=1),
    "no padding": lambda x: convolve(F.pad(x, [0] * 4, "circular")),
    "stride": lambda x: convolve(x, transposed_options={"output_padding": 1}, stride=2, padding=1),
    "groups": lambda x: convolve(x, KERNEL[:, :1], groups=2, dilation=2, padding=2),
    "flipped kernel": lambda x: convolve_with_flipped_kernel(x, None),
    "circular padding": lambda x: convolve_with_flipped_kernel(x, "circular"),
    "transposed first": lambda x: F.conv2d(F.conv_transpose2d(x, KERNEL[:2]).relu(), KERNEL[:2]),
}
# Each is a function of x and of a scale, which is 1 for the largest step that does not expand.
LAYERS = {
    "linear": apply_linear_layer,
    "matmul": lambda x, scale: x - (x @ W.T + B).relu() @ W * scale * H,
    "alpha": lambda x, scale: torch.sub(x, (x @ W.T).relu() @ W, alpha=scale * H),
    "negative step": lambda x, scale: (x @ W.T).relu() @ W * (-scale * H) + x,
    "negated": lambda x, scale: (x @ W.T).relu() @ W / (1 / H) * scale - x,
    "scaled matrix": lambda x, scale: x - scale * H * W.T @ (W @ x + B[:, None]).relu(),
    "columns": lambda x, scale: x - scale * H * (W.T @ (W @ x.mT).relu()).mT,
    "tensor step": lambda x, scale: x - 2 * scale / W.svd().S[0] ** 2 * ((x @ W.T).relu() @ W),
    "unit steps": lambda x, scale: x - scale * MAX_UNIT_STEPS * (x @ W.T).relu() @ W,
    "unit steps in the matrix": lambda x, scale: (
        x - (x @ W.T).relu() @ (scale * MAX_UNIT_STEPS[:, None] * W)
    ),
    "steeper activation": lambda x, scale: x - scale * H / 3 * (3 * (x @ W.T)).relu() @ W,
    **{name: make_convolutional_layer(branch) for name, branch in BRANCHES.items()},
}
SUITES = {
    scale: FunctionSuite({k: functools.partial(f, scale=scale) for k, f in LAYERS.items()}, SHAPE)
    for scale in (1.75, 1)
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("scale", extend_cases(SUITES))
def test_bound_is_the_largest_slope(name, scale):
    f, upper = SUITES[scale].functions[name], SUITES[scale].certify(name, 2).upper
    assert upper == pytest.approx(2 * scale - 1, rel=1e-7)
    assert upper == pytest.approx(compute_matrix_norm(compute_active_jacobian(f), 2), rel=1e-7)
    assert compute_matrix_norm(sample_jacobians(f, SHAPE, 4), 2) <= upper * ROUNDING_FACTOR


MONOTONE = {
    "smaller step": lambda x: x - H / 5 * activate(x) @ W,
    "sigmoid": lambda x: x - 4 * H * activate(x, torch.sigmoid) @ W,
    "tanh of leaky ReLU": lambda x: x - H * activate(x, F.leaky_relu).tanh() @ W,
    "clamp": lambda x: x - H * activate(x, F.softplus).clamp(max=2) @ W,
    "Softsign": LambdaModule(
        lambda self, x: x - H * activate(x, self.activation) @ W, activation=nn.Softsign()
    ),
    "SLL": lambda x: x - UNIT_STEPS * activate(x) @ W,
    "negated input": lambda x: x + H * activate(-x) @ W,
}
STEP = 2 / compute_matrix_norm(compute_active_jacobian(BRANCHES["convolution"]), 2)
SHIFTED = {"padding": 2, "output_padding": 2}  # At a stride of 3, this gives the input's size too.
NEAR_MISSES = {
    "another matrix": lambda x: x - H * activate(x) @ OTHER,
    "nearly the same matrix": lambda x: x - H * (x @ W.T).relu() @ (W * (1 + 1e-3 * OTHER)),
    "no transpose": lambda x: x - (x @ SQUARE).relu() @ SQUARE / 8,
    "another axis": lambda x: x - SQUARE.T @ (x @ SQUARE.T).relu() / 8,
    "sum": lambda x: x + H * activate(x) @ W,
    "abs": lambda x: x - H * activate(x, torch.abs) @ W,
    "GELU": lambda x: x - H / 2 * activate(x, F.gelu) @ W,
    "decreasing activation": lambda x: x - H * activate(x, lambda z: (-z).relu()) @ W,
    "negative slope": lambda x: x - H * activate(x, lambda z: F.leaky_relu(z, -0.5)) @ W,
    "steps of both signs": lambda x: x - UNIT_STEPS * B.sign() * activate(x) @ W,
    "steps of the outputs": lambda x: x - H * (activate(x) @ W) * torch.tensor([1, 0.1, 1, 0.1]),
    "permuted units": lambda x: x - H * activate(x).flip(-1) @ W,
    "permuted input": lambda x: x - H * activate(x.flip(-1)) @ W,
    "permuted branch": lambda x: x - H * (activate(x) @ W).mT,
    "broadcast branch": lambda x: x[:, :1] - H * (activate(x[:, :1]) @ W).expand(SHAPE),
    "another skip": lambda x: x.abs() - H * activate(x) @ W,
    "another padding": lambda x: x - STEP * convolve(x, KERNEL, SHIFTED, stride=3, padding=1),
    "reflect padding": lambda x: x - STEP * convolve_with_flipped_kernel(x, "reflect"),
    "kernel flipped along one axis": lambda x: (
        x - STEP * convolve_with_flipped_kernel(x, None, [2])
    ),
}
OTHERS = FunctionSuite(MONOTONE | NEAR_MISSES, SHAPE)


@pytest.mark.parametrize("name", OTHERS.functions)
def test_only_monotone_symmetric_layers_have_a_bound_of_one(name):
    f, actual = OTHERS.functions[name], OTHERS.certify(name, 2, search_steps=3)
    slope = compute_matrix_norm(sample_jacobians(f, SHAPE, 12), 2)
    assert max(slope, actual.lower) <= actual.upper * ROUNDING_FACTOR
    if name in MONOTONE:
        assert actual.upper == pytest.approx(1, rel=1e-7)
    elif name == "nearly the same matrix":  # The difference is added to the bound.
        assert compute_matrix_norm(compute_active_jacobian(f), 2) <= actual.upper < 1.01
    else:
        assert actual.upper > 1.4


@pytest.mark.parametrize("p", [1, math.inf])
def test_other_norms_add_the_branches(p):
    slope = compute_matrix_norm(compute_active_jacobian(SUITES[1.75].functions["linear"]), p)
    assert 2.5 < slope <= SUITES[1.75].certify("linear", p).upper


def test_six_layers_in_float32_have_a_bound_of_one():
    def forward(self, x):
        weight = self.linear.weight
        step_size = 2 / torch.linalg.matrix_norm(weight, 2) ** 2
        return x - F.linear(self.linear(x).relu_(), step_size * weight.t())

    model = nn.Sequential(*(LambdaModule(forward, linear=nn.Linear(16, 32)) for _ in range(6)))
    actual = certify(model, torch.zeros(1, 16), 2, search_steps=8)
    assert actual.lower <= actual.upper == pytest.approx(1, abs=1e-4)


def test_step_size_may_round_differently_with_gradients():
    # `matrix_norm` does, since it then computes the singular vectors too.
    def forward(_, x):
        step_size = H * (1 + 1e-12 * torch.is_grad_enabled())
        return x - step_size * activate(x) @ W

    actual = certify(LambdaModule(forward), torch.zeros(1, 4).double(), 2, search_steps=0)
    assert actual.upper == pytest.approx(1)
