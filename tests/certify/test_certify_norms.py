"""Norms, ℓp pooling, normalisation, `lerp` and written-out activations, against Jacobians."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    FunctionSuite,
    LambdaModule,
    compute_matrix,
    compute_matrix_norm,
)
from support import extend_cases
from torch import nn

from lipkern import certify

SHAPE = (3, 9)
GAMMA = torch.linspace(-2, 1, 9, dtype=torch.float64)
SHARES = torch.linspace(0, 1, 9, dtype=torch.float64)


def compute_jacobians(f, inputs):
    return torch.vmap(torch.func.jacrev(lambda x: f(x).flatten()))(inputs).flatten(2)


def make_extreme_inputs():
    """Rows of equal elements but for one, at each ratio and scale that a largest slope needs."""
    angles = torch.linspace(0.001, math.pi / 2 - 0.001, 25, dtype=torch.float64)
    rows = torch.cat([angles.cos()[:, None], angles.sin()[:, None].expand(-1, 8) / 8**0.5], 1)
    rows = torch.cat([rows, torch.ones_like(rows[:1]) / 3])
    norms = torch.tensor([1e-6, 0.0501, 0.1001, 0.15, 0.21, 0.3, 1, 3.001, 2.4, 1e3]).double()
    return (rows * norms[:, None, None]).view(-1, 1, 9).expand(-1, *SHAPE)


def compute_mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def compute_row_norms(x):
    return x.norm(dim=-1, keepdim=True)


TIGHT = {
    "norm": lambda x: x.norm(),
    "row norms": lambda x: torch.linalg.vector_norm(x, dim=1),
    "l1 norm": lambda x: torch.linalg.norm(x, 1, dim=1),
    "l3 norm": lambda x: x.norm(3, 1, keepdim=True),
    "largest magnitude": lambda x: torch.linalg.vector_norm(x, math.inf, 1),
    "Frobenius norm": torch.linalg.matrix_norm,
    "written-out norm": lambda x: (x * x).sum(1).clamp_min(1e-20).sqrt(),
    "written-out l3 norm": lambda x: x.abs().pow(3).sum(1) ** (1 / 3),
    "root mean square": lambda x: torch.sqrt(x.square().mean(1) / 4 + 1e-6),
    "soft Huber": lambda x: 0.05 * (torch.sqrt(1 + (x / 0.05) ** 2) - 1),
    "l2 residual": lambda x: torch.sqrt(0.5 * x**2 + 0.5 * x.abs() ** 2 + 1e-6)[:1],
    "normalize": lambda x: F.normalize(x, eps=0.1),
    "maximum of norm": lambda x: x / compute_row_norms(x).maximum(x.new_tensor(0.1)),
    "unsqueezed norm": lambda x: 3 * x / x.norm(dim=1).clamp(min=0.1).unsqueeze(1),
    "norm plus eps": lambda x: x / torch.add(0.1, compute_row_norms(x), alpha=1 / 3),
    "clipped RMS": lambda x: x / compute_mean_square(x).sqrt().clip(min=1),
    "RMSNorm": nn.RMSNorm(9, 0.01, dtype=torch.float64),
    "rms_norm": lambda x: F.rms_norm(x, (9,), eps=0.01),
    "rsqrt": lambda x: x * torch.rsqrt(compute_mean_square(x) + 0.01),
    "reciprocal": lambda x: 1 / (compute_mean_square(x) + 0.01).sqrt() * x,
    "centering": lambda x: x - x.mean(1, keepdim=True),
    "swish": lambda x: x * torch.sigmoid(x),
    "swish, gate first": lambda x: torch.sigmoid(x) * x,
    "swish with beta": lambda x: x * torch.sigmoid(-2.4 * x) / 1.1,
    "swish with betas": lambda x: 2 * x * (x * GAMMA.flip(0)).sigmoid(),
    "swish of slices": lambda x: x[:, :4] * x[:, :4].sigmoid(),
    "lerp": lambda x: torch.lerp(x, 3 * x, 0.25),
    "lerp beyond the end": lambda x: x.lerp(-x, 1.5),
    "lerp to a constant": lambda x: x.lerp(GAMMA, SHARES),
    "lerp by an activation": lambda x: torch.lerp(GAMMA, SHARES, x),
}
# The bounds of these take independent worst cases, which need not coincide.
BOUNDED = {
    "lerp by channel": lambda x: x.lerp(x.flip(0), SHARES),
    "lerp with broadcasting": lambda x: x[:1, :1].lerp(2 * x.flip(1), GAMMA),
    "hypot": lambda x: torch.hypot(x[:1], 2 * x),
    "weighted norm": lambda x: (GAMMA.abs() * x**2 + x[:, :1] ** 2).sum(0).sqrt(),
    "l1 normalize": lambda x: F.normalize(x, 1, eps=0.1),
    "l3 normalize": lambda x: F.normalize(x, 3, 0, eps=0.1),
    "l-infinity normalize": lambda x: F.normalize(x, math.inf, eps=0.1),
    "normalize all": lambda x: x / (x.norm() + 0.1),
    "RMSNorm with weights": lambda x: F.rms_norm(x, (9,), GAMMA, 0.01),
    "written-out weights": lambda x: GAMMA * x * (compute_mean_square(x) + 0.01) ** -0.5,
}
ACCEPTED = FunctionSuite(TIGHT | BOUNDED, SHAPE)


@pytest.mark.parametrize("name", ACCEPTED.functions)
def test_bound_encloses_the_jacobians(name):
    f = ACCEPTED.functions[name]
    inputs = torch.randn(40, *SHAPE).double() * torch.logspace(-2, 1, 40).view(-1, 1, 1)
    inputs[0, 0, 0] = 1e3
    jacobians = compute_jacobians(f, torch.cat([inputs, make_extreme_inputs()]))
    for p in NORM_ORDERS:
        slope, upper = compute_matrix_norm(jacobians, p), ACCEPTED.certify(name, p).upper
        assert slope <= upper * ROUNDING_FACTOR
        if (name, p) != ("l2 residual", 1):  # The two branches count as independent.
            assert upper <= slope * (1.02 if name in TIGHT else 3), p


def test_lerp_by_channel_does_not_expand_in_linf():
    assert ACCEPTED.certify("lerp by channel", math.inf).upper == pytest.approx(1)


def make_random_pooling(rng):
    rank, order, kernel = rng.randint(1, 3), rng.choice((1, 2, 2, 2, 4)), rng.randint(1, 3)
    stride, ceil_mode = rng.choice((None, 1, 2, 3)), rng.random() < 0.5
    average = rng.choice(
        [
            getattr(nn, f"AvgPool{rank}d")(kernel, stride, kernel // 2, ceil_mode, ceil_mode),
            getattr(nn, f"AdaptiveAvgPool{rank}d")(rng.randint(1, 6)),
        ]
    )
    if rng.random() < 0.3:
        return LambdaModule(lambda self, x: (self.pool(x**2) * 3).sqrt(), pool=average)
    return getattr(nn, f"LPPool{rank}d")(order, kernel, stride, ceil_mode)


@pytest.mark.parametrize("seed", extend_cases(range(8)))
def test_pooling_bound_is_the_slope_at_zero(seed):
    rng = random.Random(seed)
    pools = {index: make_random_pooling(rng) for index in range(12)}
    shape = (1, 3, 4, 5) if seed % 2 else (1, 3, 3, 4)
    suite = FunctionSuite({k: wrap_pooling(pool) for k, pool in pools.items()}, shape)
    for index, f in suite.functions.items():
        # Pooling is homogeneous, so ‖f(x)‖ / ‖x‖ is a slope. One pixel or all give the largest.
        columns = compute_matrix(f, shape[1:])
        slopes = {
            1: compute_matrix_norm(columns, 1),
            2: columns.norm(dim=0).max().item(),
            math.inf: f(torch.ones(shape).double()).max().item(),
        }
        if getattr(pools[index], "norm_type", 2) == 1:
            slopes[2] = compute_matrix_norm(columns, 2)
        jacobians = compute_jacobians(f, torch.randn(4, *shape).double())
        for p, slope in slopes.items():
            upper = suite.certify(index, p).upper
            assert max(slope, compute_matrix_norm(jacobians, p)) <= upper * ROUNDING_FACTOR
            is_linear_l2 = p == 2 and getattr(pools[index], "norm_type", 2) == 1
            assert upper <= slope * (1.1 if is_linear_l2 else 1 + 1e-7), (pools[index], p)


def wrap_pooling(pool):
    """Takes a batch of volumes, whose leading axes are channels for a pooling of lower rank."""
    is_1d = "Pool1d" in str(pool)
    return LambdaModule(lambda self, x: self.pool(x.flatten(1, 2) if is_1d else x), pool=pool)


REJECTED = {
    "pow.*a power has no global bound": lambda x: x**2,
    "rsqrt.*a power has no global bound": lambda x: x.abs().add(1).rsqrt(),
    "mul.*product of two activations": lambda x: x * x,
    "sqrt.*unbounded near 0": lambda x: x.abs().sqrt(),
    r"pow.*\|x\|\*\*3": lambda x: F.lp_pool1d(x.abs() + 1, 3, 2),
    r"pow.*\|x\|\*\*4": lambda x: x.pow(2).sum(1) ** 0.25,
    "sqrt.*negative weight": lambda x: (x**2 * GAMMA).sum(1).add(1e9).sqrt(),
    "sqrt.*weight or offset": lambda x: (x**2 + -1e-30).sqrt(),
    "sqrt.*root of a sum": lambda x: (x**2 - x[:1] ** 2).abs().sqrt(),
    "vector_norm.*at least 1, got 0.5": lambda x: x.norm(0.5),
    "linalg_norm.*matrix norm": lambda x: torch.linalg.norm(x, 1),
    "div.*eps is positive": lambda x: F.normalize(x, eps=0),
    "div.*norm that can be 0": lambda x: x / compute_row_norms(x),
    "mul.*eps is positive": lambda x: x * compute_mean_square(x).rsqrt(),
    "rms_norm.*eps is positive": lambda x: F.rms_norm(x, (9,), eps=0),
    "to_copy.*int64": lambda x: x * x.long().double().sigmoid(),
}
NEAR_MISSES = {
    "gate of another tensor": lambda x: x * x.flip(0).sigmoid(),
    "gate of another slice": lambda x: x[:1] * x[1:2].sigmoid(),
    "broadcast gate": lambda x: x * x[:1].sigmoid(),
    "shifted gate": lambda x: x * (x - 100).sigmoid(),
    "norm of another tensor": lambda x: x / (compute_row_norms(x.flip(0)) + 1),
    "norm along the other axis": lambda x: x[:, :3] / (x[:, :3].norm(dim=1) + 1),
    "norms in another order": lambda x: x / (compute_row_norms(x) + 1).flip(0),
    "norm with an upper limit": lambda x: x / compute_row_norms(x).clamp(0.1, 1),
    "negative eps": lambda x: x / (compute_row_norms(x) + -0.5),
    "norm with a negative factor": lambda x: x / (compute_row_norms(x) * -1 + 0.5),
    "product with a norm": lambda x: x * (compute_row_norms(x) + 1),
    "offset after the reciprocal": lambda x: x * ((compute_mean_square(x) + 1).rsqrt() + 1),
    "shifted numerator": lambda x: (x + 100) / (compute_row_norms(x) + 1),
}
UNBOUNDED = FunctionSuite(REJECTED | NEAR_MISSES, SHAPE)


@pytest.mark.parametrize("name", UNBOUNDED.functions)
def test_operation_without_a_rule_is_rejected(name):
    with pytest.raises(ValueError, match=name if name in REJECTED else "activation"):
        UNBOUNDED.certify(name, 2)


def test_odd_pooling_needs_a_nonnegative_input():
    x, pool = torch.ones(1, 1, 4), nn.LPPool1d(3, 2)
    assert certify(nn.Sequential(nn.ReLU(), pool), x, 2).upper == pytest.approx(1)
    with pytest.raises(ValueError, match=r"module '1' \(LPPool1d\).*unbounded near 0"):
        certify(nn.Sequential(nn.Tanh(), pool), x, 2)


@pytest.mark.parametrize("dtype", extend_cases([torch.float32, torch.float64, torch.bfloat16]))
def test_default_eps_of_rms_norm_follows_the_dtype(dtype):
    norm, x = nn.RMSNorm(4, dtype=dtype), torch.full((1, 4), 2.0**-50, dtype=dtype)
    actual = certify(norm, torch.zeros_like(x), 2)
    assert actual.lower <= actual.upper
    assert (norm(x) / x).max().item() <= actual.upper * 1.01
    if dtype != torch.bfloat16:
        assert actual.upper == pytest.approx(torch.finfo(dtype).eps ** -0.5)
