"""Forward and backward passes through `lipkern.nn`, and through what it replaces."""

import copy
import functools

import pytest
import torch
from compilation import compile_static
from measurement import Timer
from recording import Recorder
from results import LIPKERN, PLAIN
from torch import Tensor, nn
from torch.nn.utils import parametrizations

import lipkern
from lipkern._bench.models import Model, build_resnet50


def build_sngan_critic() -> nn.Module:
    """Miyato et al.'s standard convolutional critic, for 32 × 32 images."""
    shapes = [(3, 64, 3), (64, 64, 4), (64, 128, 3), (128, 128, 4), (128, 256, 3), (256, 256, 4)]
    layers: list[nn.Module] = []
    for fan_in, fan_out, size in [*shapes, (256, 512, 3)]:
        layers += [nn.Conv2d(fan_in, fan_out, size, size - 2, 1), nn.LeakyReLU(0.1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 4 * 4, 1))


def build_hifigan_discriminator() -> nn.Module:
    """The scale discriminator of Kong et al.'s HiFi-GAN that is spectrally normalised."""
    layers: list[nn.Module] = []
    fan_in = 1
    for fan_out, size, stride, groups in [
        (128, 15, 1, 1), (128, 41, 2, 4), (256, 41, 2, 16), (512, 41, 4, 16), (1024, 41, 4, 16),
        (1024, 41, 1, 16), (1024, 5, 1, 1),
    ]:  # fmt: skip
        layers += [nn.Conv1d(fan_in, fan_out, size, stride, size // 2, groups=groups)]
        layers += [nn.LeakyReLU(0.1)]
        fan_in = fan_out
    return nn.Sequential(*layers, nn.Conv1d(1024, 1, 3, padding=1))


# The added time does not depend on the input, so a small one measures it with less noise.
NORMALIZED_MODELS = {
    "SN-GAN": Model(build_sngan_critic, (1, 3, 32, 32)),
    "HiFi-GAN": Model(build_hifigan_discriminator, (1, 1, 256)),
    "resnet50": Model(build_resnet50, (2, 3, 32, 32)),
}
SORTED_SHAPES = {"128x256": (128, 256), "64x64x32x32": (64, 64, 32, 32)}


def run_passes(model: nn.Module, x: Tensor) -> None:
    model.zero_grad()
    model(x).sum().backward()


@pytest.mark.parametrize("model", NORMALIZED_MODELS)
def test_spectral_norm(timer: Timer, recorder: Recorder, model: str) -> None:
    build, shape = NORMALIZED_MODELS[model]
    plain, x = build().to(timer.device), torch.randn(shape, device=timer.device)
    modules = {PLAIN: plain, LIPKERN: lipkern.nn.spectral_norm(copy.deepcopy(plain))}
    wrappers = {"parametrization": parametrizations.spectral_norm, "hook": nn.utils.spectral_norm}
    for name in timer.select_baselines(wrappers):
        modules[name] = copy.deepcopy(plain)
        for layer in list(modules[name].modules()):
            if isinstance(layer, (nn.Linear, *lipkern.CONV)):
                wrappers[name](layer)
    calls = {name: functools.partial(run_passes, module, x) for name, module in modules.items()}
    # The table shows differences between these times, which need more rounds than ratios do.
    recorder.add_rows(timer.measure(calls, time_factor=10 if x.is_cpu else 2))


def sort_halves(x: Tensor) -> Tensor:
    first, second = x.chunk(2, 1)
    return torch.cat([torch.minimum(first, second), torch.maximum(first, second)], 1)


@pytest.mark.parametrize("shape", SORTED_SHAPES)
def test_group_sort(timer: Timer, recorder: Recorder, shape: str) -> None:
    x, grad = torch.randn(2, *SORTED_SHAPES[shape], device=timer.device).unbind()
    x.requires_grad_()
    baselines = {"min_max/loop": sort_halves, "min_max/compiled": compile_static(sort_halves)}
    functions = {name: baselines[name] for name in timer.select_baselines(baselines)}
    functions[LIPKERN] = lipkern.nn.GroupSort()
    calls = {name: lambda f=f: torch.autograd.grad(f(x), x, grad) for name, f in functions.items()}
    recorder.add_rows(timer.measure(calls))
