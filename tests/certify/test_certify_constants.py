"""Models that read the values of constants, as preprocessing does."""

import math

import numpy as np
import pytest
import torch
from certify_oracles import LambdaModule
from torch import nn
from torchvision import transforms
from torchvision.transforms import v2

from lipkern import certify

MEAN, STD = [0.4, 0.5, 0.6], [0.5, 0.25, 0.5]
X = torch.zeros(1, 3, 2, 2)


def make_model(forward):
    module = LambdaModule(forward, gain=nn.Parameter(torch.tensor(16.0)))
    module.register_buffer("std", torch.tensor(STD).view(3, 1, 1))
    return nn.Sequential(nn.Identity(), nn.Sequential(module))


def assert_on_buffer(self, x):
    assert (self.std > 0).all() and not torch.equal(self.std, self.std.flip(0) + 1)
    return x / self.std


# Each has a slope of 4.
MODELS = {
    "Normalize": transforms.Normalize(MEAN, STD),
    "v2": v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(MEAN, STD)]),
    "if": make_model(lambda self, x: x / self.std if self.std.min() > 0 else x),
    "assert": make_model(assert_on_buffer),
    "item": make_model(lambda self, x: x * math.sqrt(self.gain.item())),
    "tolist": make_model(lambda self, x: x / min(self.std.flatten().tolist())),
    "numpy": make_model(lambda self, x: x * torch.from_numpy(np.reciprocal(self.std.numpy()))),
    "new_tensor": make_model(lambda _, x: 4 * x if x.new_tensor(STD).all() else x),
    "nonzero": make_model(lambda self, x: x * sum(1 + i for i, _, _ in self.std.nonzero()[::2])),
}


@pytest.mark.parametrize("name", MODELS)
def test_branch_on_constants_is_certified(name):
    actual = certify(MODELS[name], X, math.inf, search_steps=2)
    assert [actual.lower, actual.upper] == pytest.approx([4, 4], rel=1e-5)


def test_branch_on_integer_input_is_certified():
    model = LambdaModule(lambda _, x, mask: 4 * x if mask.all() else x)
    assert certify(model, (X, torch.tensor([1, 2])), 2, search_steps=0).upper == 4


def branch_on_overwritten_constant(_, x):
    buffer = torch.zeros(2, *x.shape)
    buffer[0].copy_(x)
    return x if buffer.max() < 1e20 else 50 * x


def raise_in_export(_, x):
    if torch.compiler.is_exporting():
        raise NotImplementedError
    return x


def branch_on_counter(self, x):
    self.std += 1
    return x if self.std.max() < 1000 else 50 * x


def initialize_from_first_input(self, x):
    if not hasattr(self, "scale"):
        self.scale = 1 / x.std()
    return x * self.scale


REJECTED = {
    "counter": (branch_on_counter, "changing buffers"),
    "initialisation": (initialize_from_first_input, "keep state between calls"),
    "input": (lambda _, x: x if x.max() < 1e20 else 50 * x, "input-dependent values"),
    "overwritten constant": (branch_on_overwritten_constant, "input-dependent values"),
    "rare random branch": (lambda _, x: 50 * x if torch.rand(()) < 1e-6 else x, "random numbers"),
    "tracer": (lambda _, x: x if torch.compiler.is_exporting() else 50 * x, "different operations"),
    "error": (raise_in_export, "cannot trace it: NotImplementedError"),
}


@pytest.mark.parametrize("name", REJECTED)
def test_rejection_names_the_module(name):
    forward, message = REJECTED[name]
    with pytest.raises(ValueError, match=rf"in module '1\.0' \(LambdaModule\).*{message}"):
        certify(make_model(forward), X, 2, search_steps=0)
