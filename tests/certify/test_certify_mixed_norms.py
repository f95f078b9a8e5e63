"""Certificates whose inputs and outputs have different norms."""

import itertools
import math

import pytest
import torch
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    FunctionSuite,
    LambdaModule,
    certify_all_norms,
    compute_matrix,
    compute_mixed_norm,
    randomize_batch_norms,
)
from torch import nn

from lipkern import certify, register_bound
from lipkern.nn import GroupSort

PAIRS = list(itertools.permutations(NORM_ORDERS, 2))
DUAL_ORDERS = {1: math.inf, 2: 2, math.inf: 1}
SHAPE = (1, 2, 2, 2)

with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    LAYERS = {
        "dense": nn.Sequential(nn.Flatten(), nn.Linear(8, 5)),
        "convolution": nn.Conv2d(2, 3, 2, padding=(1, 0)),
        "taps outside the input": nn.Conv2d(2, 2, 5, padding=2, groups=2),
        "transposed": nn.ConvTranspose2d(2, 2, (2, 1), (2, 1), (1, 0), groups=2),
        "batch norm": nn.BatchNorm2d(2),
        "reflect": nn.Conv2d(2, 2, 3, padding=1, padding_mode="reflect"),
        "replicate": nn.Conv2d(2, 2, 3, padding=1, padding_mode="replicate"),
        "circular": nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"),
    }
    SUITE = FunctionSuite({k: randomize_batch_norms(x) for k, x in LAYERS.items()}, SHAPE)
for name in ("reflect", "replicate", "circular"):
    nn.init.ones_(LAYERS[name].weight)  # Taps that read one pixel then add up.


@pytest.mark.parametrize("name", LAYERS)
def test_layer_bounds_enclose_the_norm(name):
    matrix = compute_matrix(LAYERS[name], SHAPE[1:])
    for pair in PAIRS:
        actual, expected = SUITE.certify(name, pair, 3), compute_mixed_norm(matrix, *pair)
        (layer,) = actual.layers.values()
        for bounds in (actual, layer):
            assert 0 < bounds.lower <= expected <= bounds.upper * ROUNDING_FACTOR, pair
        if pair[0] < pair[1] and name in ("dense", "convolution", "transposed", "batch norm"):
            assert layer.lower == pytest.approx(actual.upper) == layer.upper


@pytest.mark.parametrize(
    ("pair", "layer_norms"),
    [
        ((1, math.inf), [(1, math.inf), (math.inf, math.inf), (math.inf, math.inf)]),
        ((1, math.inf), [(1, 2), (2, 2), (2, math.inf)]),
        ((2, math.inf), [(2, math.inf), (math.inf, math.inf), (math.inf, math.inf)]),
        ((1, 2), [(1, 1), (1, 1), (1, 2)]),
    ],
    ids=str,
)
def test_layers_of_unit_norm_give_a_bound_of_one(pair, layer_norms):
    layers = [nn.Linear(8, 8).double() for _ in layer_norms]
    for layer, norms in zip(layers, layer_norms, strict=True):
        layer.weight.data /= compute_mixed_norm(layer.weight.data, *norms)
    model = nn.Sequential(layers[0], GroupSort(), layers[1], GroupSort(), layers[2])
    actual = certify(model, torch.zeros(1, 8).double(), pair, search_steps=8)
    assert actual.p == pair
    assert 0.1 < actual.lower <= actual.upper <= 1 + 1e-7


@pytest.mark.parametrize("has_dense_head", [True, False])
def test_radii_are_distances_in_the_input_norm(has_dense_head):
    dense = nn.Linear(4, 3).double()
    model = nn.Sequential(dense, *[nn.Hardtanh(-1e6, 1e6)] * (not has_dense_head))
    x = torch.randn(50, 4).double()
    logits = model(x).detach()
    top_logits, classes = logits.max(1, keepdim=True)
    differences = dense.weight[classes] - dense.weight
    for pair, certificate in certify_all_norms(model, x[:1], search_steps=0, norms=PAIRS).items():
        slopes = torch.linalg.vector_norm(differences, DUAL_ORDERS[pair[0]], -1)
        distances = ((top_logits - logits) / slopes).nan_to_num(math.inf).amin(1)
        radii = certificate.compute_radii(logits)
        assert (radii <= distances).all()
        if has_dense_head:
            torch.testing.assert_close(radii, distances)
        else:
            margins = -logits.topk(2).values.diff().squeeze(1)
            slope = certificate.upper * 2 ** (1 / DUAL_ORDERS[pair[1]])
            torch.testing.assert_close(radii, margins / slope)


def test_sizes_count_every_input_and_output():
    model = LambdaModule(lambda _, x, y: (x.relu(), y))
    for (p, q), actual in certify_all_norms(
        model, torch.ones(4), torch.ones(5), norms=PAIRS
    ).items():
        assert actual.upper == pytest.approx(9 ** max(0, 1 / q - 1 / p))


def test_registered_bound_is_checked_in_each_norm():
    class Repeat(nn.Module):
        def forward(self, x):
            return x.repeat(4)

    with register_bound(Repeat, lambda module, p, shape: 4 ** (1 / p)):
        actual = certify(Repeat(), torch.ones(2), [1, math.inf], search_steps=4)
    assert actual.upper == actual.layers[""].upper == 1
    assert "l1->linf upper" in str(actual)
    with register_bound(Repeat, 1), pytest.raises(ValueError, match="has a slope of"):
        certify(Repeat(), torch.ones(2), (1, math.inf), search_steps=4)


@pytest.mark.parametrize("p", [(1, 3), (1,), (1, 2, 2), (None, 2), "12"])
def test_invalid_pair_is_rejected(p):
    with pytest.raises(ValueError, match=r"a pair \(input, output\)"):
        certify(nn.ReLU(), torch.ones(2), p)
