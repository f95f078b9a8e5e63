"""GroupSort, and concatenations whose operands come from one tensor."""

import math
import random

import pytest
import torch
from certify_oracles import (
    ROUNDING_FACTOR,
    LambdaModule,
    certify_all_norms,
    compute_matrix_norm,
    sample_jacobians,
)
from support import extend_cases
from torch import nn

from lipkern import certify
from lipkern.nn import GroupSort

SHAPE = (2, 4, 2)


def sort_chunks(x):
    a, b = x.chunk(2, 1)
    return torch.cat([torch.maximum(a, b), torch.minimum(a, b)], 1)


def sort_by_reduction(x):
    pairs = x.view(2, 2, 2, 2)
    return torch.cat([pairs.min(2, keepdim=True)[0], pairs.max(2, keepdim=True)[0]], 2)


def join_pair(a, b, c, d):
    return torch.cat([a.maximum(b), c.minimum(d)], 1)


NONEXPANSIVE = {
    "GroupSort": GroupSort(),
    "GroupSort of 4": GroupSort(4),
    "chunks": sort_chunks,
    "reductions": sort_by_reduction,
    "amax and amin": lambda x: torch.stack([x.amax(1), x.amin(1)]),
    "repeated slices": lambda x: join_pair(x[:, ::2], x[:, 1::2], x[:, 1::2], x[:, ::2]),
    "reshaped": lambda x: torch.cat([torch.min(*x).flatten(), torch.max(*x).T.flatten()]),
    "swapped halves": lambda x: torch.cat(x.chunk(2, 1)[::-1], 1),
}
EXPANSIVE = {
    "two maxima": lambda x: torch.cat([torch.maximum(*x), torch.maximum(*x)]),
    "one minimum twice": lambda x: torch.cat([torch.maximum(*x), *[torch.minimum(*x)] * 2]),
    "one maximum twice": lambda x: torch.cat([*[torch.maximum(*x)] * 2, torch.minimum(*x)]),
    "different pairs": lambda x: join_pair(x[:, :1], x[:, 1:2], x[:, :1], x[:, 2:3]),
    "overlapping slices": lambda x: join_pair(x[:, :2], x[:, 1:3], x[:, :2], x[:, 1:3]),
    "same argument": lambda x: join_pair(x, x, x, x),
    "broadcast": lambda x: join_pair(x[:, :1], x[:, 1:], x[:, :1], x[:, 1:]),
    "different constants": lambda x: join_pair(x, torch.tensor(-1.0), x, torch.tensor(1.0)),
    "different axes": lambda x: torch.cat([x.amax(0).flatten(), x.amin(2).flatten()]),
    "axis of size 1": lambda x: torch.cat([x[:1].amax(0), x[:1].amin(0)]),
    "pair and a copy": lambda x: torch.cat([sort_chunks(x), x], 1),
}


def compute_bounds_and_slopes(f):
    model = f if isinstance(f, nn.Module) else LambdaModule(lambda _, x: f(x))
    slopes = sample_jacobians(f, SHAPE)
    certificates = certify_all_norms(model, torch.randn(SHAPE).double(), search_steps=0)
    return {p: (c.upper, compute_matrix_norm(slopes, p)) for p, c in certificates.items()}


@pytest.mark.parametrize("name", NONEXPANSIVE)
def test_sorting_has_a_bound_of_one(name):
    for upper, slope in compute_bounds_and_slopes(NONEXPANSIVE[name]).values():
        assert upper == 1 == pytest.approx(slope)


@pytest.mark.parametrize("name", EXPANSIVE)
def test_other_concatenations_are_not_mistaken_for_sorting(name):
    results = compute_bounds_and_slopes(EXPANSIVE[name])
    assert results[1][1] > 1.5
    assert all(slope <= upper * ROUNDING_FACTOR for upper, slope in results.values())


@pytest.mark.parametrize("seed", extend_cases(range(12), 3))
def test_random_concatenation_of_extrema(seed):
    rng = random.Random(seed)
    selectors = [
        *(lambda x: x[:, :2], lambda x: x[:, 2:], lambda x: x[:, 1:3], lambda x: x[:, ::2]),
        *(lambda x: x[:, :2].flip(1), lambda x: 2 * x[:, 2:], lambda x: x[:, [3, 3]]),
    ]
    pairs = [rng.sample(selectors, 2) for _ in range(2)]
    operations = [torch.maximum, torch.minimum] * 2 + [lambda a, b: a]
    plan = [(operation, *rng.choice(pairs)) for operation in rng.sample(operations, 3)]
    results = compute_bounds_and_slopes(
        lambda x: torch.cat([operation(a(x), b(x)) for operation, a, b in plan], 1)
    )
    assert all(slope <= upper * ROUNDING_FACTOR for upper, slope in results.values())


@pytest.mark.parametrize("activation", [GroupSort(), LambdaModule(lambda _, x: sort_chunks(x))])
@pytest.mark.parametrize("p", [1, 2, math.inf])
def test_critic_with_unit_norm_layers_has_a_bound_of_one(activation, p):
    layers = [nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)]
    for layer in layers:
        layer.weight.data /= compute_matrix_norm(layer.weight.data, p)
    critic = nn.Sequential(layers[0], activation, layers[1], activation, layers[2])
    actual = certify(critic, torch.zeros(1, 8), p, search_steps=4)
    assert 0 < actual.lower <= actual.upper == pytest.approx(1, rel=1e-5)
