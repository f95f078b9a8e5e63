"""The noise: its exact values, and its distribution."""

import math

import pytest
import torch
from scipy import stats
from support import assert_same, best_backends, make_optimizer, sample_noise, set_gradients
from torch import nn

from lipkern._backends.reference.noise import philox

# The philox4x32 7 lines of Random123's tests/kat_vectors: counter, key, result.
KNOWN_ANSWERS = [
    "00000000 00000000 00000000 00000000 00000000 00000000 5f6fb709 0d893f64 4f121f81 4f730a48",
    "ffffffff ffffffff ffffffff ffffffff ffffffff ffffffff 5207ddc2 45165e59 4d8ee751 8c52f662",
    "243f6a88 85a308d3 13198a2e 03707344 a4093822 299f31d0 4dfccaba 190a87f0 c47362ba b6b5242a",
]
STREAM_POSITIONS = [
    {"seed": 0, "index": 0, "step": 1, "offset": 0},
    {"seed": 2**24 + 1, "index": 3, "step": 2**24 + 1, "offset": 5},
    {"seed": -1, "index": 2**32 - 1, "step": 2**32, "offset": 2**32 - 7},
    {"seed": 2**62 + 9, "index": 77, "step": 2**40 + 3, "offset": 2**34 - 301},
    {"seed": 1, "index": 1, "step": 2, "offset": 2**47 + 2},
]
# The first four values at each stream position. A change of these needs a changelog entry.
GOLDEN = [
    [0.302706, 2.113231, 0.773215, 0.115647],
    [-0.495333, -2.320453, 0.259892, 0.10935],
    [-1.808596, 1.516831, -0.480408, -0.269343],
    [0.262059, -1.189094, -1.06591, 1.228819],
    [-1.514996, 0.431798, 0.010367, 0.323294],
]


@pytest.mark.parametrize("line", KNOWN_ANSWERS, ids=lambda line: line[:8])
@pytest.mark.parametrize("word", [int, torch.tensor])
def test_philox_gives_the_published_answers(line, word):
    *counter, key0, key1, a, b, c, d = (int(text, 16) for text in line.split())
    assert list(philox(tuple(map(word, counter)), key1 << 32 | key0)) == [a, b, c, d]


def compute_box_muller(element, seed, index, step):
    """One value, with whole numbers and float64."""
    high, low = divmod(element // 32 * 4 + element // 4 % 4, 2**32)
    words = philox((low, high + (step >> 32 << 16), step % 2**32, index), seed % 2**64)
    first = words[element // 16 % 2 * 2 + element // 2 % 2]
    second = first * 0x9E3779B9 % 2**32
    radius = math.sqrt(-2 * math.log((first // 2 + 0.5) / 2**31))
    return radius * (math.cos, math.sin)[element % 2](2 * math.pi * second / 2**32)


@pytest.mark.parametrize("position", STREAM_POSITIONS)
def test_noise_is_box_muller_of_philox(device, position):
    seed, index, step, offset = position.values()
    expected = [compute_box_muller(offset + i, seed, index, step) for i in range(600)]
    assert sample_noise(600, device, **position).tolist() == pytest.approx(expected, abs=5e-6)


def test_golden_values(device):
    for position, values in zip(STREAM_POSITIONS, GOLDEN, strict=True):
        assert sample_noise(4, device, **position).tolist() == pytest.approx(values, abs=3e-6)


def test_float64_gets_the_same_noise(device):
    assert_same(sample_noise(1001, device, torch.float64), sample_noise(1001, device).double())


def assert_standard_normal(values):
    """Each statistic within 4.5 standard errors."""
    x, count = values.cpu().double(), values.numel()
    for power, mean, variance in ((1, 0, 1), (2, 1, 2), (3, 0, 15), (4, 3, 96)):
        assert abs(x.pow(power).mean() - mean) < 4.5 * math.sqrt(variance / count)
    assert stats.kstest(x[: 2**18].numpy(), "norm").pvalue > 1e-4
    for limit in (2, 3, 4, 4.5):
        expected = count * stats.norm.sf(limit)
        for beyond in (x > limit, x < -limit):
            assert abs(beyond.sum() - expected) < 4.5 * math.sqrt(expected) + 1


def assert_independent(a, b):
    for f in (torch.clone, torch.square):
        assert torch.corrcoef(torch.stack([f(a), f(b)]).double())[0, 1].abs() < 4.5 / len(a) ** 0.5


def test_noise_is_standard_normal(device):
    assert_standard_normal(sample_noise(2**16, device))


@best_backends
def test_tails_are_right_in_a_large_sample(device):
    values = sample_noise(2**23, device, seed=1)
    assert_standard_normal(values)
    assert 4.8 < values.abs().max() < 6.7


def test_elements_are_independent(device):
    values = sample_noise(2**15, device)
    for lag in (1, 2, 3, 4, 8, 16, 17, 32, 256, 2048):
        assert_independent(values[lag:], values[:-lag])


@pytest.mark.parametrize("field", ["seed", "index", "step", "offset"])
def test_noise_never_repeats(device, field):
    values = {
        "seed": [1, 2, 2**24 + 1, 2**32 + 1],
        "index": [0, 1, 2**16, 2**31],
        "step": [1, 2, 2**24, 2**24 + 1, 2**32 + 1],
        "offset": [0, 2**31, 2**32, 2**34],
    }[field]
    draws = [sample_noise(4096, device, **{field: value}) for value in values]
    for i, draw in enumerate(draws):
        for earlier in draws[:i]:
            assert_independent(draw, earlier)


@pytest.mark.parametrize("before", [2**24 - 1, 2**32 - 2])
def test_an_optimisers_step_count_does_not_saturate(device, before):
    param = nn.Parameter(torch.zeros(8, device=device))
    set_gradients([param], scale=0)
    optimizer = make_optimizer("SGD", [param], lr=1, sigma=1)
    optimizer.step()
    optimizer.state[param]["step"].fill_(before)
    for step in range(before + 1, before + 4):
        optimizer.load_state_dict(optimizer.state_dict())
        param.data.zero_()
        optimizer.step()
        assert_same(param, sample_noise(8, device, seed=7, step=step))


def test_two_parameters_get_independent_noise_of_size_sigma_root_lr(device):
    params = [nn.Parameter(torch.zeros(10_000, device=device)) for _ in range(2)]
    set_gradients(params, scale=0)
    make_optimizer("SGD", [{"params": [param]} for param in params], lr=0.01, sigma=1).step()
    # About 4 standard errors, each 1 / √(2 · 10,000) of the value.
    assert [param.std().item() for param in params] == pytest.approx([0.1, 0.1], rel=0.03)
    assert_independent(*params)


def test_sgld_reaches_a_gaussians_variance(device):
    mean, variance, lr = 3.0, 0.25, 0.05
    chains = nn.Parameter(torch.zeros(4096, device=device))
    optimizer = make_optimizer("SGD", [chains], lr=lr, sigma=math.sqrt(2), momentum=0)
    samples = []
    for _ in range(100):
        chains.grad = (chains.detach() - mean) / variance
        optimizer.step()
        samples.append(chains.detach().clone())
    converged = torch.stack(samples[40:])
    # With an autocorrelation of 0.8, the standard errors are 0.0032, and 0.6% of the variance.
    assert converged.mean().item() == pytest.approx(mean, abs=0.015)
    # Steps of finite size widen the target by a known factor.
    assert converged.var().item() == pytest.approx(variance / (1 - lr / (2 * variance)), rel=0.025)
