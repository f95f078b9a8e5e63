"""`lipkern.nn.init_orthogonal_`."""

import math

import pytest
import torch
from orthogonal_support import assert_orthogonal, every_orthogonal_layer, make_orthogonal_case
from support import assert_same, assert_unchanged, every_dtype
from torch import nn

from lipkern.nn import init_orthogonal_


@every_orthogonal_layer
def test_the_layer_itself_is_orthogonal(name):
    layer, size = make_orthogonal_case(name)
    assert init_orthogonal_(layer, 2.0, generator=torch.Generator().manual_seed(0)) is layer
    assert_orthogonal(layer, size, 2.0, below=0.01, above=0.01)
    assert not layer.bias.any()


@every_dtype
def test_every_dtype_is_orthogonal_under_autocast(dtype):
    layer, size = make_orthogonal_case("3 × 3", dtype=dtype)
    with torch.autocast("cpu"):
        init_orthogonal_(layer, generator=torch.Generator().manual_seed(0))
    tolerance = max(torch.finfo(dtype).eps, 1e-4)
    assert_orthogonal(layer, size, below=tolerance, above=tolerance)


def test_the_weights_depend_only_on_the_seed():
    def initialize(seed):
        layer = nn.Conv1d(4, 4, 3)
        torch.manual_seed(seed)
        return init_orthogonal_(layer).weight

    assert_same(initialize(0), initialize(0))
    assert not torch.allclose(initialize(0), initialize(1))


def test_only_trainable_linear_maps_change():
    others = nn.ModuleList(
        [nn.BatchNorm1d(4), nn.Embedding(5, 4), nn.Linear(4, 4).requires_grad_(False)]
    )
    attention = nn.MultiheadAttention(4, 2)
    with assert_unchanged(others):
        init_orthogonal_(nn.ModuleList([others, attention]))
    for block in *attention.in_proj_weight.chunk(3), attention.out_proj.weight:
        torch.testing.assert_close(block @ block.T, torch.eye(4))


@pytest.mark.parametrize(
    ("model", "gain", "error", "message"),
    [
        (torch.ones(2, 2), 1, TypeError, "model must be an nn.Module"),
        (nn.Linear(2, 2), 0, ValueError, "gain must be positive"),
        (nn.Linear(2, 2), math.inf, ValueError, "gain must be finite"),
        (nn.Linear(2, 2).half(), 1e6, ValueError, "gain must be finite in torch.float16"),
        (nn.Conv2d(1, 2, 51), 1, ValueError, "too many taps"),
        (nn.ReLU(), 1, ValueError, "no trainable linear map"),
        (nn.LazyLinear(2), 1, ValueError, "still lazy"),
    ],
)
def test_bad_arguments_are_refused(model, gain, error, message):
    with pytest.raises(error, match=message):
        init_orthogonal_(model, gain)
