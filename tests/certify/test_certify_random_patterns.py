"""Random nests of patterns, of near-misses and of plain operations, against their Jacobians.

Most blocks attain their bound, so that a bound that is too low shows in a whole network.
"""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import NORM_ORDERS, ROUNDING_FACTOR, FunctionSuite, compute_mixed_norm
from support import extend_cases

SHAPE = (1, 4, 3)
ACTIVATIONS = (torch.relu, torch.abs, torch.tanh, torch.neg, F.leaky_relu, F.gelu, F.elu)


def make_weight(rng, *shape):
    """Dense or sparse, with entries of one size."""
    values = rng.choice(((-1, 1), (0, 0, 1), (0.3, -0.8, 0.1, 1)))
    return torch.tensor(rng.choices(values, k=torch.Size(shape).numel())).view(shape).double()


def make_potential_layer(rng, channels):
    taps, padding, activation = rng.randint(1, 3), rng.randint(0, 1), rng.choice(ACTIVATIONS)
    kernel, bias = make_weight(rng, 3, channels, taps), make_weight(rng, 3)
    other = rng.choice((kernel, kernel, kernel, kernel.flip(2), kernel * make_weight(rng, 3, 1, 1)))
    step_size = rng.choice((1, 2, 4, 8, -1)) / max(1, kernel.square().sum().item())
    unit_steps = rng.choice((1, 1, make_weight(rng, 3, 1), make_weight(rng, 3, 1).abs()))
    skip_scale, shift = rng.choice((1, 1, 1, 0.5, -1)), rng.choice((0, 0, 0, 1))

    def forward(x):
        hidden = unit_steps * activation(F.conv1d(x, kernel, bias, padding=padding))
        branch = F.conv_transpose1d(hidden, other, padding=padding)
        return skip_scale * x - step_size * branch.roll(shift, 2)

    return forward


def make_leaf(rng, channels):
    weight, activation = make_weight(rng, 3, 3), rng.choice(ACTIVATIONS)
    scale, axis, order = rng.choice((1, 0.5, -2)), rng.choice((1, 2)), rng.choice((1, 2, 2, 3))
    gamma, indices = make_weight(rng, 3), rng.choices(range(channels), k=channels)
    return rng.choice(
        [
            *[make_potential_layer(rng, channels)] * 3,
            *[lambda x: activation(x * scale)] * 3,
            lambda x: activation(x @ weight / 2) @ weight / 2,
            lambda x: F.batch_norm(F.linear(x[0], weight), gamma, gamma**2, gamma, eps=1)[None],
            lambda x: x[:, indices],
            lambda x: x.sort(axis).values,
            lambda x: x * torch.sigmoid(scale * x),
            lambda x: x - x.mean(axis, keepdim=True),
            lambda x: F.normalize(x, order, axis, 1),
            lambda x: F.rms_norm(x, (3,), gamma, 1),
            lambda x: x / (x.square().mean(axis, keepdim=True) + 1).sqrt(),
            lambda x: x.norm(order, axis, keepdim=True).expand_as(x),
            lambda x: (F.avg_pool1d(x * x, 3, 1, 1, count_include_pad=False) + 1e-9).sqrt(),
            lambda x: torch.cat([F.lp_pool1d(x, 2, 2, ceil_mode=True), x[..., 2:]], 2),
        ]
    )


def make_block(rng, channels, depth):
    """A function that keeps the shape (1, channels, 3)."""
    kind = rng.choice(("chain", "merge", "parts", "parts", "extrema", "assign"))
    if depth == 0 or (channels == 1 and kind not in ("chain", "merge")):
        return make_leaf(rng, channels)
    half = channels // 2
    width = channels if kind in ("chain", "merge") else half
    f, g = (make_block(rng, width, rng.randrange(depth)) for _ in range(2))
    start = rng.choice((half, half, rng.randint(0, half)))  # The second part may overlap the first.
    shares = make_weight(rng, 3)
    merge = rng.choice(
        [
            *(torch.add, torch.sub, torch.maximum, lambda a, b: a.lerp(b, shares)),
            lambda a, b: (a**2 / 2 + b**2 / 2 + 1e-9).sqrt(),
        ]
    )
    extremum = rng.choice((torch.minimum, torch.minimum, torch.maximum))

    def forward(x):
        a, b = x[:, :half], x[:, start : start + half]
        match kind:
            case "chain":
                return f(g(x))
            case "merge":
                return merge(f(x), g(x))
            case "parts":
                return torch.cat([f(a), g(b)], 1)
            case "extrema":
                return torch.cat([f(torch.maximum(a, b)), g(extremum(x[:, half:], a))], 1)
        y = x.clone()
        y[:, :half] = f(x[:, half - start : 2 * half - start])
        return y

    return forward


@pytest.mark.parametrize("seed", extend_cases(range(6)))
def test_bounds_exceed_sampled_slopes(seed):
    rng = random.Random(seed)
    suite = FunctionSuite(
        {index: make_block(rng, SHAPE[1], 2 + seed % 2) for index in range(3)}, SHAPE
    )
    inputs = torch.randn(60, *SHAPE).double() * torch.logspace(-3, 1, 60).view(-1, 1, 1, 1)
    for index, f in suite.functions.items():
        jacobians = torch.vmap(torch.func.jacrev(lambda x, f=f: f(x).flatten()))(inputs).flatten(2)
        # LPPool's gradient is NaN at a window of zeros.
        jacobians = jacobians.nan_to_num(0)
        for pair in itertools.product(NORM_ORDERS, repeat=2):
            slope = compute_mixed_norm(jacobians, *pair)
            assert slope <= suite.certify(index, pair).upper * ROUNDING_FACTOR + 1e-14, (
                index,
                pair,
            )
