"""The kernels of `spectral_norm` in every dtype and layout, against torch's in float64."""

import copy

import emulation
import pytest
import torch
from spectral_norm_support import apply_torchs
from support import LAYOUTS, assert_same, every_dtype, every_layout, randn, use_threads
from torch import nn

from lipkern import _C
from lipkern.nn import spectral_norm


def assert_layers_match(layers, device, dtype, layout=torch.clone, tolerance=1e-5):
    """Each normalised weight and its gradient, against torch's in float64."""

    class Weights(nn.ModuleList):
        def forward(self):
            return [layer.weight for layer in self]

    torch.manual_seed(0)
    oracle = apply_torchs(copy.deepcopy(Weights(layers))).double()
    # torch initialises u and v with its own products, whose rounding depends on the thread count.
    with use_threads(1):
        model = spectral_norm(Weights(layers)).to(device, dtype)
    for name, param in model.named_parameters():
        if "original" in name:
            param.data = layout(randn(*param.shape, device=device, dtype=dtype))
    oracle.load_state_dict(model.state_dict())
    for is_training in (True, False):
        results = []
        for each in (oracle, model):
            weights = each.train(is_training)()
            grads = [(w.detach() + randn(*w.shape, seed=1, dtype=dtype).to(w)) for w in weights]
            originals = [layer.parametrizations.weight.original for layer in each]
            results.append([*weights, *torch.autograd.grad(weights, originals, grads)])
            results[-1] += each.buffers()
        for expected, actual in zip(*results, strict=True):
            assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()
    return results[1]


def make_small_layers():
    return [
        nn.Linear(37, 21),
        nn.Linear(1, 5),
        nn.Conv2d(5, 6, 3),
        nn.ConvTranspose2d(7, 9, (2, 5)),
        nn.ConvTranspose1d(3, 1, 4),
    ]


@every_dtype
def test_every_dtype(device, dtype):
    tolerance = {4: 1e-5, 8: 1e-12}.get(dtype.itemsize, 2 * torch.finfo(dtype).eps)
    if dtype.itemsize == 2 and _C.get_cpu_backend() == "reference":
        tolerance *= 4  # torch's own rounds each intermediate result.
    assert_layers_match(make_small_layers(), device, dtype, tolerance=tolerance)


@every_layout
def test_every_layout(device, layout):
    assert_layers_match(make_small_layers(), device, torch.float32, layout)


def test_large_layers(device):
    def run():
        torch.manual_seed(0)
        layers = [nn.Linear(2100, 70), nn.Linear(3, 700), nn.ConvTranspose1d(40, 60, 59)]
        # A streamed result, and more rows or columns than one CUDA grid covers at once.
        layers += [nn.Linear(512, 514), nn.Linear(2, 4100), nn.Linear(16400, 2)]
        return assert_layers_match(layers, device, torch.float32, LAYOUTS["contiguous"])

    with use_threads(3):
        results = run()
    if _C.get_cpu_backend() not in ("reference", "emulated"):
        with use_threads(1):
            assert_same(run(), results)


def test_a_read_runs_no_arithmetic_op(device):
    layer, grad = spectral_norm(nn.Linear(4, 3, device=device)), randn(3, 4, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer.weight.backward(grad)
    is_fused = device.type == "cuda" or _C.get_cpu_backend() != "reference"
    assert any(event.name == "aten::div" for event in profile.events()) != is_fused


@pytest.mark.extended
@pytest.mark.parametrize(("iteration_count", "expected"), [(0, 2), (1, 3), (2, 6)])
def test_the_launch_counts(use_backend, iteration_count, expected):
    use_backend("emulated")
    layer = spectral_norm(nn.Linear(3, 3), n_power_iterations=iteration_count or 1)
    before = emulation.get_launch_count()
    weight = layer.train(iteration_count > 0).weight
    assert emulation.get_launch_count() - before == expected
    weight.sum().backward()
    assert emulation.get_launch_count() - before == expected + 2
