"""Whole networks: random graphs, capped chains, deep ones and common architectures."""

import decimal
import math
import random

import pytest
import torch
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    LambdaModule,
    certify_all_norms,
    compute_matrix,
    compute_matrix_norm,
    randomize_batch_norms,
    sample_jacobians,
)
from support import extend_cases
from torch import nn

from lipkern import certify

models = pytest.importorskip("torchvision.models")

SHAPE = (1, 2, 4, 4)


def make_random_block(rng):
    """A module that keeps SHAPE."""
    mode = rng.choice(("zeros", "reflect", "replicate", "circular"))
    factories = [
        lambda: [nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode, groups=rng.randint(1, 2))],
        lambda: [nn.Conv2d(2, 2, 3, padding=1, padding_mode=mode), nn.BatchNorm2d(2)],
        lambda: [nn.Conv2d(2, 4, 3, 2, 1), nn.ConvTranspose2d(4, 2, 4, 2, 1), nn.BatchNorm2d(2)],
        lambda: [nn.Linear(4, 4), nn.BatchNorm2d(2, affine=False), nn.Dropout()],
        lambda: [nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.Upsample(4, mode="bilinear")],
        lambda: [nn.AdaptiveMaxPool2d(3), nn.Upsample(4)],
        lambda: [nn.MaxPool2d(3, 1, 1)],
        lambda: [rng.choice((nn.GELU, nn.SiLU, nn.Tanh, nn.SELU, nn.Hardswish, nn.Softmax2d))()],
    ]
    return nn.Sequential(*rng.choice(factories)())


def make_random_graph(seed):
    rng = random.Random(seed)
    blocks = nn.ModuleList(make_random_block(rng) for _ in range(3))  # few, so that some are shared
    merge_ops = [
        lambda a, b: a,
        lambda a, b: a + b,
        lambda a, b: a.sub_(2 * b),
        lambda a, b: a + b[:, :1, :1],
        lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
        lambda a, b: torch.maximum(a, b),
    ]
    plan = [
        (rng.randrange(3), rng.choice(merge_ops), rng.randint(max(0, i - 1), i), rng.randint(0, i))
        for i in range(rng.randint(1, 4))
    ]

    def forward(self, x):
        values = [x]
        for block, merge, a, b in plan:
            values.append(merge(self.blocks[block](values[a]) * -1.5, values[b]))
        return values[-1]

    torch.manual_seed(seed)
    return randomize_batch_norms(LambdaModule(forward, blocks=blocks))


@pytest.mark.parametrize("seed", extend_cases(range(24), 4))
def test_random_graph(seed):
    model = make_random_graph(seed)
    slopes = sample_jacobians(model, SHAPE)
    for p, actual in certify_all_norms(model, torch.randn(SHAPE).double(), search_steps=8).items():
        assert compute_matrix_norm(slopes, p) <= actual.upper * ROUNDING_FACTOR
        assert 0 < actual.lower <= actual.upper


@pytest.mark.parametrize("p", NORM_ORDERS)
def test_sequential_bound_is_product_of_layer_norms(p):
    model = randomize_batch_norms(
        nn.Sequential(
            *(nn.Conv2d(1, 3, 5, padding=2), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(3, 4, 3, 2, 1, padding_mode="reflect"), nn.ReLU(), nn.Dropout()),
            *(nn.Flatten(), nn.Linear(36, 5)),
        )
    )
    model[4].weight.data.abs_()  # or reflected taps cancel, which the ℓ1 and ℓ∞ caps ignore
    caps = {0: (3, (1, 12, 12)), 1: (2, (3, 1, 1)), 4: (5, (3, 6, 6)), 8: (7, (36,))}
    for index, (cap, shape) in caps.items():
        model[index].weight.data *= cap / compute_matrix_norm(
            compute_matrix(model[index], shape), p
        )
    actual = certify(model, torch.zeros(1, 1, 12, 12).double(), p, search_steps=0)
    assert actual.upper <= 3 * 2 * 5 * 7 * (1 + 1e-8)
    assert [layer.upper for layer in actual.layers.values()] == pytest.approx([3, 2, 5, 7])


@pytest.mark.parametrize(("scale", "exponent"), [(1e3, 60), (1e30, 600), (1e-30, -600)])
def test_deep_bound_does_not_overflow_or_underflow(scale, exponent):
    layer = nn.Linear(2, 2, bias=False)
    layer.weight.data = torch.eye(2) * scale
    model = nn.Sequential(*[layer, nn.ReLU()] * 20)
    actual = certify(model, torch.ones(1, 2), 2, search_steps=4)
    if exponent < 0:
        assert 0 < actual.upper < 1e-300
        return
    assert abs(decimal.Decimal(actual.upper).log10() - exponent) < 1e-5
    assert f"e+{exponent}" in str(actual)
    assert isinstance(actual.upper, float) == (exponent < 308)
    if exponent < 308:  # beyond float32, in which the search starts
        assert actual.lower == pytest.approx(actual.upper, rel=1e-6)


def test_search_finds_max_slope_away_from_example():
    model = LambdaModule(lambda _, x: torch.tanh(x - 1).sum(1))
    x = torch.zeros(1, 6, dtype=torch.float64)
    for p, actual in certify_all_norms(model, x, search_steps=None).items():
        example_slope = compute_matrix_norm(torch.func.jacrev(model)(x).view(1, -1), p)
        assert example_slope < 0.5 * actual.upper
        assert 0.97 * actual.upper <= actual.lower <= actual.upper


def test_lower_is_a_slope_and_not_a_gradient():
    # Zero everywhere, but autograd reports a gradient of 1.
    model = LambdaModule(lambda _, x: x - x.relu() + (-x).relu())
    x = torch.zeros(3)
    assert torch.func.jacrev(model)(x).trace() == 3
    assert certify(model, x, 2).lower == 0


def make_narrow_vgg():
    with torch.device("meta"):
        model = models.vgg11_bn()
    model.features = models.vgg.make_layers([8, "M", 16, 16, "M"], batch_norm=True)
    for index, sizes in {0: (16 * 49, 32), 3: (32, 32), 6: (32, 10)}.items():
        model.classifier[index] = nn.Linear(*sizes)
    return model


def make_shallow_resnet():
    model = models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1])
    model.layer3 = model.layer4 = nn.Identity()
    model.fc = nn.Linear(128, 10)
    return model


def make_dcgan_generator():
    return nn.Sequential(
        *(nn.ConvTranspose2d(10, 16, 4), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True)),
        *(nn.ConvTranspose2d(8, 3, 4, 2, 1), nn.Tanh()),
    )


def make_dcgan_critic():
    return nn.Sequential(
        *(nn.utils.spectral_norm(nn.Conv2d(3, 8, 4, 2, 1)), nn.LeakyReLU(0.2, True)),
        *(nn.Conv2d(8, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.LeakyReLU(0.2, True)),
        *(nn.utils.parametrizations.spectral_norm(nn.Conv2d(16, 1, 4)), nn.Sigmoid()),
    )


# Cut down to run quickly. bench/certify_networks.py has them at full size.
ARCHITECTURES = {
    "resnet": make_shallow_resnet,
    "vgg": make_narrow_vgg,
    "densenet": lambda: models.DenseNet(4, (2, 2), 8, num_classes=10),
    "mobilenet": lambda: models.MobileNetV2(10, 0.5, [[1, 16, 1, 1], [3, 16, 2, 2]]),
    "generator": make_dcgan_generator,
    "critic": make_dcgan_critic,
}


@pytest.mark.parametrize("name", extend_cases(ARCHITECTURES))
def test_architecture(name):
    model = ARCHITECTURES[name]()
    x = torch.randn((1, 10, 1, 1) if name == "generator" else (1, 3, 16, 16))
    kinds = (nn.Linear, nn.Conv2d, nn.ConvTranspose2d, nn.BatchNorm2d)
    layers = {name for name, module in model.named_modules() if isinstance(module, kinds)}
    for actual in certify_all_norms(model, x).values():
        assert set(actual.layers) == layers
        assert 0 < actual.lower <= actual.upper < math.inf
        for layer in actual.layers.values():
            assert layer.lower <= layer.upper <= 1.15 * layer.lower
