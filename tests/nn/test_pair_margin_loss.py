"""PairMarginLoss, against a loop over its definition and against the certified radii."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import lipkern
from lipkern.nn import PairMarginLoss, _pair_margin_loss

DUAL_NORMS = {1: math.inf, 2: 2, math.inf: 1}
# The first has more inputs than classes. In the last, `cdist` uses inner products.
SHAPES = [(7, 3), (3, 7), (4, 30)]


def create_arguments(batch_size=7, class_count=3, dtype=torch.float64, feature_count=5):
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(batch_size, class_count, generator=generator).to(dtype)
    weight = torch.randn(class_count, feature_count, generator=generator).to(dtype)
    target = torch.randint(class_count, (batch_size,), generator=generator)
    return logits.requires_grad_(), target, weight.requires_grad_()


def compute_expected_losses(logits, target, weight, criterion):
    losses = []
    for row, label in zip(logits, target.tolist(), strict=True):
        total = 1
        for other in set(range(len(weight))) - {label}:
            slope = (weight[label] - weight[other]).norm(DUAL_NORMS[criterion.p])
            radius = (row[label] - row[other]) / slope
            total = total + torch.exp((1 - radius / criterion.margin) / criterion.temperature)
        exponent = criterion.saturation
        losses.append((1 - total**-exponent) / exponent if exponent else total.log())
    return torch.stack(losses)


def compute_loss_and_gradients(criterion, logits, target, weight):
    loss = criterion(logits, target, weight)
    return loss, *torch.autograd.grad(loss.sum(), (logits, weight))


@pytest.mark.parametrize("p", DUAL_NORMS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("saturation", [0, 0.4])
def test_values_and_gradients_match_definition(p, shape, saturation, monkeypatch):
    monkeypatch.setattr(_pair_margin_loss, "_MAX_DIFFERENCE_COUNT", 70)
    criterion = PairMarginLoss(0.7, p, temperature=0.6, saturation=saturation, reduction="none")
    arguments = create_arguments(*shape)
    expected = compute_loss_and_gradients(
        lambda *inputs: compute_expected_losses(*inputs, criterion), *arguments
    )
    torch.testing.assert_close(compute_loss_and_gradients(criterion, *arguments), expected)


@pytest.mark.parametrize("p", DUAL_NORMS)
def test_probability_is_one_half_at_certified_radius(p):
    model, inputs = nn.Sequential(nn.Linear(5, 2)).double(), torch.randn(1, 5).double()
    logits = model(inputs)
    radius = lipkern.certify(model, inputs, p, search_steps=0).compute_radii(logits).item()
    loss = PairMarginLoss(radius, p, saturation=1)(logits, logits.argmax(1), model[0].weight)
    assert loss.item() == pytest.approx(0.5)


def test_reductions():
    arguments = create_arguments()
    losses = PairMarginLoss(0.5, reduction="none")(*arguments)
    torch.testing.assert_close(PairMarginLoss(0.5)(*arguments), losses.mean())
    torch.testing.assert_close(PairMarginLoss(0.5, reduction="sum")(*arguments), losses.sum())


@pytest.mark.parametrize("p", DUAL_NORMS)
def test_empty_batch_sums_to_zero(p):
    assert PairMarginLoss(0.5, p, reduction="sum")(*create_arguments(batch_size=0)) == 0


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, 1000)])
def test_scale_and_shared_offset_of_head_do_not_change_loss(scale, offset):
    logits, target, weight = create_arguments(4, 30, torch.float32)
    criterion = PairMarginLoss(0.5, saturation=0)
    actual = criterion(logits * scale, target, weight * scale + offset)
    torch.testing.assert_close(actual, criterion(logits, target, weight), rtol=1e-3, atol=0)


@pytest.mark.parametrize("p", DUAL_NORMS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("rows", ["zero", "equal", "one pair"])
def test_equal_rows_have_gradient_that_separates_them(p, shape, rows):
    _, target, weight = create_arguments(*shape, torch.float32, feature_count=64)
    with torch.no_grad():
        weight[1 : 2 if rows == "one pair" else None] = weight[0]
        weight *= rows != "zero"
    logits = F.linear(torch.randn(len(target), 64) / 8, weight)
    PairMarginLoss(0.5, p)(logits, torch.zeros_like(target), weight).backward()
    assert weight.grad.abs().max() < 10
    assert (weight.grad[0] - weight.grad[1]).norm() > 1e-3


def test_nan_in_head_gives_nan():
    logits, target, weight = create_arguments()
    weight.detach()[1, 0] = math.nan
    assert PairMarginLoss(0.5)(logits, target, weight).isnan()


@pytest.mark.parametrize("p", [2, math.inf])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("uses_autocast", [False, True])
def test_low_precision_is_computed_in_float32(p, dtype, uses_autocast):
    logits, target, weight = create_arguments(4, 30, dtype)
    criterion = PairMarginLoss(0.5, p)
    expected = compute_loss_and_gradients(criterion, logits.float(), target, weight.float())
    with torch.autocast("cpu", dtype, enabled=uses_autocast):
        loss = criterion(logits, target, weight)
    torch.testing.assert_close(loss, expected[0])
    gradients = torch.autograd.grad(loss, (logits, weight))
    torch.testing.assert_close(gradients, [gradient.to(dtype) for gradient in expected[1:]])


@pytest.mark.parametrize(
    ("p", "backend"),
    [
        (2, "aot_eager"),
        *(pytest.param(p, "inductor", marks=pytest.mark.extended) for p in (2, math.inf)),
    ],
)
def test_compiles_without_graph_break(p, backend):
    criterion, arguments = PairMarginLoss(0.5, p), create_arguments(4, 30)
    compiled = torch.compile(criterion, fullgraph=True, backend=backend)
    expected = compute_loss_and_gradients(criterion, *arguments)
    torch.testing.assert_close(compute_loss_and_gradients(compiled, *arguments), expected)


@pytest.mark.parametrize("p", DUAL_NORMS)
def test_memory_is_linear_in_class_count(p):
    element_counts = []

    class SizeRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            element_counts.extend(x.numel() for x in tree_leaves(result) if torch.is_tensor(x))
            return result

    logits, target, weight = create_arguments(8, 1000, feature_count=8)
    with SizeRecorder():
        compute_loss_and_gradients(PairMarginLoss(0.5, p), logits, target, weight)
    assert logits.numel() <= max(element_counts) <= 2 * logits.numel()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("margin", 0, ValueError),
        ("margin", math.nan, ValueError),
        ("margin", nn.Linear(2, 2), TypeError),
        ("p", 3, ValueError),
        ("p", True, TypeError),
        ("temperature", math.inf, ValueError),
        ("saturation", -0.1, ValueError),
        ("saturation", 1.1, ValueError),
        ("reduction", "max", ValueError),
    ],
    ids=str,
)
def test_invalid_option_is_named(name, value, error):
    with pytest.raises(error, match=f"^{name} must"):
        PairMarginLoss(**{"margin": 0.5, name: value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("logits", torch.zeros(3), ValueError),
        ("logits", torch.zeros(7, 1), ValueError),
        ("logits", torch.zeros(7, 3, dtype=torch.int64), ValueError),
        ("target", torch.zeros(7), ValueError),
        ("target", torch.zeros(6, dtype=torch.int64), ValueError),
        ("head_weight", torch.zeros(5, 3), ValueError),
        ("head_weight", nn.Linear(5, 3), TypeError),
    ],
)
def test_invalid_argument_is_named(name, value, error):
    arguments = dict(zip(("logits", "target", "head_weight"), create_arguments(), strict=True))
    with pytest.raises(error, match=f"^{name} must"):
        PairMarginLoss(0.5)(**arguments | {name: value})


@pytest.mark.parametrize("label", [-100, -1, 3])
def test_target_out_of_range_is_rejected(label):
    logits, target, weight = create_arguments()
    with pytest.raises((RuntimeError, IndexError), match=f"index {label} is out of bounds"):
        PairMarginLoss(0.5)(logits, torch.full_like(target, label), weight)
