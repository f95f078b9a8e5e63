"""Splitting a tensor, transforming its parts and joining them."""

import math

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    FunctionSuite,
    LambdaModule,
    certify_all_norms,
    compute_matrix_norm,
    sample_jacobians,
)
from torch import nn

from lipkern import certify
from lipkern._certify import partitions

SHAPE = (2, 8)
PERMUTATION = torch.eye(4, dtype=torch.float64).roll(1, 0)


def apply_dense(x):
    return F.linear(x, PERMUTATION).abs()


def transform_halves(x, first=torch.abs, second=torch.neg):
    a, b = x.chunk(2, 1)
    return torch.cat([first(a), second(b)], 1)


def sort_halves(x, first=torch.abs, second=torch.neg):
    a, b = x.chunk(2, 1)
    return torch.cat([first(torch.max(a, b)), second(torch.min(b, a))], 1)


def sort_transformed_halves(x):
    a, b = apply_dense(x[:, :4]), -x[:, 4:]
    return torch.stack([a.minimum(b), a.maximum(b)])


def assign_halves(x):
    y = x.clone()
    y[:, :4] = apply_dense(x[:, :4])
    return y


def assign_overlapping(x):
    y = x.clone()
    y[:, :4] = x[:, 3:7].abs()
    return y


def add_coupling(x):
    a, b = x.chunk(2, 1)
    return torch.cat([a, b + a.abs()], 1)


def append_columns(x):
    y = x[:, :1]
    for index in range(1, 4):
        y = 2 * torch.cat([y, x[:, index : index + 1]], 1)
    return y


NONEXPANSIVE = {
    "chunk": lambda x: transform_halves(x, apply_dense),
    "split": lambda x: torch.cat([part.abs() for part in x.split([1, 3, 4], 1)], 1),
    "strided slices": lambda x: torch.stack([x[:, ::2].abs(), apply_dense(x[:, 1::2])], -1),
    "unbind": lambda x: torch.stack([row.abs() for row in x.T.unbind()]),
    "indices": lambda x: torch.hstack([x[:, [0, 5]].abs(), -x[:, [1, 7]]]),
    "nested": lambda x: transform_halves(x, transform_halves, sort_halves),
    "repeated": lambda x: transform_halves(transform_halves(x).view(4, 4).T.reshape(2, 8)),
    "residual in a part": lambda x: transform_halves(x, lambda a: (a + transform_halves(a)) / 2),
    "slices of activations": lambda x: torch.cat([x.abs()[:, :3], x.relu()[:, 3:]], 1),
    "transformed extrema": lambda x: sort_halves(x, apply_dense),
    "extrema of parts": sort_transformed_halves,
    "positive and negative parts": lambda x: torch.cat([x.relu(), (-x).relu()], 1),
    "constant part": lambda x: torch.cat([x[:, :4].abs(), torch.ones(2, 3).long(), -x[:, 4:]], 1),
    "assignment": assign_halves,
    "start of a pattern": lambda x: (transform_halves(x) ** 2).sqrt(),
}
# The functions, with their exact constants in ℓ1, ℓ2 and ℓ∞.
EXPANSIVE = {
    "unequal gains": (lambda x: transform_halves(x, lambda a: 3 * a.abs()), (3, 3, 3)),
    "overlap": (lambda x: torch.cat([x[:, :5].abs(), 2 * x[:, 4:]], 1), (3, 5**0.5, 2)),
    "one part twice": (lambda x: torch.cat([x[:1].abs(), -x[:1], x[1:]]), (2, 2**0.5, 1)),
    "shifted": (lambda x: torch.cat([x.roll(1, 0).abs()[:1], -x[1:]]), (2, 2**0.5, 1)),
    "mixed before": (lambda x: torch.cat([x.sort(0)[0][:1], -x[1:]]), (2, 2**0.5, 1)),
    "two positive parts": (lambda x: torch.cat([x.relu(), x.relu()]), (2, 2**0.5, 1)),
    "scaled extremum": (lambda x: sort_halves(x, second=lambda b: 2 * b), (2, 2, 2)),
    "overlapping assignment": (assign_overlapping, (2, 2**0.5, 1)),
}
CASES = {name: (f, (1, 1, 1)) for name, f in NONEXPANSIVE.items()} | EXPANSIVE
SUITE = FunctionSuite(
    {name: f for name, (f, _) in CASES.items()} | {"add": add_coupling, "loop": append_columns},
    SHAPE,
)


@pytest.mark.parametrize("name", CASES)
def test_bound_is_the_largest_slope(name):
    f, constants = CASES[name]
    jacobians = sample_jacobians(f, SHAPE, 8)
    for p, expected in zip(NORM_ORDERS, constants, strict=True):
        slope, upper = compute_matrix_norm(jacobians, p), SUITE.certify(name, p).upper
        assert slope <= upper * ROUNDING_FACTOR
        assert upper == pytest.approx(expected, rel=1e-7) == slope


def test_parts_that_interact_are_bounded():
    jacobians = sample_jacobians(add_coupling, SHAPE, 8)
    for p in NORM_ORDERS:
        slope = compute_matrix_norm(jacobians, p)
        assert slope <= SUITE.certify("add", p).upper * ROUNDING_FACTOR <= 1.1 * slope


def test_separate_inputs_and_outputs_are_parts():
    model = LambdaModule(lambda _, x, y: (x[:1].abs(), x[1:].tanh(), y.relu()))
    for actual in certify_all_norms(model, torch.ones(2), torch.ones(3)).values():
        assert actual.upper == 1


def test_part_keeps_the_bound_of_its_dense_chain():
    chain = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
    chain.append(nn.Linear(16, 4))
    model = LambdaModule(lambda self, x: transform_halves(x, self.chain, self.chain), chain=chain)
    expected = certify(chain, torch.zeros(2, 4), 2, search_steps=0)
    assert expected.upper < 0.9 * math.prod(layer.upper for layer in expected.layers.values())
    assert certify(model, torch.zeros(SHAPE), 2).upper == pytest.approx(expected.upper)


@pytest.mark.parametrize("max_repeated_expansions", [0, 64])
def test_unrolled_loop_reads_each_part_once(monkeypatch, max_repeated_expansions):
    monkeypatch.setattr(partitions, "_MAX_REPEATED_EXPANSIONS", max_repeated_expansions)
    jacobians = sample_jacobians(append_columns, SHAPE, 1)
    for p in NORM_ORDERS:
        slope, upper = compute_matrix_norm(jacobians, p), SUITE.certify("loop", p).upper
        assert slope <= upper == pytest.approx(slope)
