"""`Certificate.compute_radii`."""

import dataclasses
import itertools
import json
import math
import pickle
from fractions import Fraction

import pytest
import torch
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    LambdaModule,
    certify_all_norms,
    export_graph,
    randomize_batch_norms,
    sample_jacobians,
)
from torch import nn

from lipkern import Certificate, certify, register_bound
from lipkern._certify import radii
from lipkern._certify.api import certify_graph
from lipkern._certify.norm_pair import NormPair
from lipkern.nn import GroupSort

DUAL_ORDERS = {1: math.inf, 2: 2, math.inf: 1}


def certify_linear(weight, p):
    model = nn.Linear(*weight.shape[::-1], bias=False, dtype=weight.dtype)
    model.weight.data = weight
    return certify(model, torch.zeros_like(weight[:1]), p, search_steps=0)


def compute_pair_slopes(certificate, class_count):
    """`[i, j]`, from logits in which class i leads class j by 1 and the others by infinity."""
    logits = torch.full((class_count,) * 3, -math.inf, dtype=torch.float64)
    for i, j in itertools.product(range(class_count), repeat=2):
        logits[i, j, j], logits[i, j, i] = 0, 1
    return 1 / certificate.compute_radii(logits)


@pytest.mark.parametrize("p", NORM_ORDERS)
def test_linear_radius_is_the_distance_to_the_nearest_boundary(p, monkeypatch):
    monkeypatch.setattr(radii, "_MAX_CHUNK_ENTRIES", 50)
    weight = torch.randn(7, 5, dtype=torch.float64)
    logits = torch.randn(3, 11, 5, dtype=torch.float64) @ weight.T
    top, predictions = logits.max(-1, keepdim=True)
    slopes = (weight[predictions] - weight).norm(DUAL_ORDERS[p], dim=-1)
    expected = ((top - logits) / slopes).nan_to_num(math.inf).amin(-1)
    actual = certify_linear(weight, p).compute_radii(logits)
    assert (actual <= expected).all()
    torch.testing.assert_close(actual, expected, rtol=1e-7, atol=0)


PAIRWISE_ENDINGS = {
    "linear": nn.Identity,
    "batch norm": lambda: nn.BatchNorm1d(4),
    "log softmax": lambda: nn.LogSoftmax(1),
    "temperature": lambda: LambdaModule(lambda _, x: (1 - x / 0.25).view(1, 4)),
}
OTHER_ENDINGS = {
    "softmax": lambda: nn.Softmax(1),
    "tanh": nn.Tanh,
    "flip": lambda: LambdaModule(lambda _, x: x.flip(1)),
    "class scales": lambda: LambdaModule(lambda _, x: x * torch.tensor([1, -1, 3, 0.1])),
    "scaled log softmax": lambda: nn.Sequential(nn.LogSoftmax(1), nn.BatchNorm1d(4)),
    "sum": lambda: LambdaModule(lambda _, x: x + x.roll(1, 1)),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*PAIRWISE_ENDINGS, *OTHER_ENDINGS])))
def test_pair_slopes_enclose_sampled_jacobians(seed, name):
    torch.manual_seed(seed)
    activation = (nn.ReLU(), GroupSort(), nn.GELU())[seed % 3]
    ending = {**PAIRWISE_ENDINGS, **OTHER_ENDINGS}[name]()
    model = nn.Sequential(nn.Linear(3, 4), activation, nn.Linear(4, 4), ending)
    model[2].weight.data[1] = model[2].weight.data[0] + 0.01  # a pair with a small slope
    jacobians = sample_jacobians(randomize_batch_norms(model), (1, 3))
    differences = jacobians[:, :, None] - jacobians[:, None]
    certificates = certify_all_norms(model, torch.zeros(1, 3).double(), search_steps=0)
    for p, certificate in certificates.items():
        slopes = compute_pair_slopes(certificate, 4)
        assert (differences.norm(DUAL_ORDERS[p], dim=-1) <= slopes * ROUNDING_FACTOR).all()
        general_slope = certificate.upper * 2 ** (1 / DUAL_ORDERS[p])
        assert slopes.max() <= general_slope * (1 + 1e-8)
        distinct = slopes[~torch.eye(4, dtype=torch.bool)]
        assert (distinct.min() < 0.9 * general_slope) == (name in PAIRWISE_ENDINGS)


def test_pair_slopes_use_the_chain():
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3)).double()
    certificate = certify(model, torch.zeros(1, 8).double(), 2, search_steps=0)
    products = torch.cdist(model[2].weight, model[2].weight) * certificate.layers["0"].upper
    assert (compute_pair_slopes(certificate, 3) <= 0.9 * products).all()


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_radii_are_below_the_exact_ones_of_unrounded_logits(dtype):
    weight = torch.tensor([[1.0], [0.9375]])
    x = torch.rand(200, 1, dtype=torch.float64) * 100
    logits = (x @ weight.double().T).to(dtype).requires_grad_()
    actual = certify_linear(weight, 2).compute_radii(logits)
    assert actual.dtype == dtype and not actual.requires_grad
    assert (actual <= x[:, 0]).all() and (actual > 0.999 * x[:, 0]).all()


@pytest.mark.parametrize("p", NORM_ORDERS)
def test_nearly_equal_rows_keep_a_sound_slope(p):
    weight = torch.tensor([[0.3, 3], [0.3 + 1e-15, 3]], dtype=torch.float64)
    exact = Fraction(weight[1, 0].item()) - Fraction(weight[0, 0].item())
    assert exact <= compute_pair_slopes(certify_linear(weight, p), 2)[0, 1].item() < 1e-5


def test_ties_empty_batches_and_single_inputs():
    certificate = certify_linear(torch.eye(3), 1)
    assert certificate.compute_radii(torch.tensor([2.0, 2, 0])).item() == 0
    assert certificate.compute_radii(torch.tensor([3.0, 2, 0])).item() == pytest.approx(1, 1e-5)
    assert certificate.compute_radii(torch.zeros(0, 3)).shape == (0,)


def test_extreme_bounds():
    logits = torch.tensor([[1.0, 0], [0, 0]])
    assert certify_linear(torch.zeros(2, 2), 2).compute_radii(logits).tolist() == [math.inf, 0]
    for scale, expected in ((1e30, 0), (1e-30, torch.finfo().max)):
        layer = nn.Linear(2, 2, bias=False)
        layer.weight.data = torch.eye(2) * scale
        certificate = certify(nn.Sequential(*[layer] * 12), torch.ones(1, 2), 1, search_steps=0)
        assert certificate.compute_radii(logits).tolist() == [expected, 0]


def test_many_classes_need_no_table_of_pairs():
    weight = torch.randn(200_000, 2)  # a table would take 320 GB
    logits = torch.randn(12, 2) @ weight.T
    assert certify_linear(weight, math.inf).compute_radii(logits).min() > 0


def test_certificate_is_still_plain_data():
    certificate, logits = certify_linear(torch.tensor([[1.0, 5], [-1, 5]]), 2), torch.eye(2)
    assert set(json.loads(json.dumps(dataclasses.asdict(certificate)))) == {
        *("p", "lower", "upper", "layers")
    }
    restored = pickle.loads(pickle.dumps(certificate))
    assert restored.compute_radii(logits).tolist() == pytest.approx([0.5, 0.5], 1e-5)
    rebuilt = Certificate(2, certificate.lower, certificate.upper, certificate.layers)
    assert rebuilt == certificate
    assert rebuilt.compute_radii(logits).tolist() == pytest.approx([0.1, 0.1], 1e-5)


@pytest.mark.parametrize(
    ("logits", "error", "message"),
    [
        ([1.0, 2, 3], TypeError, "floating-point tensor, got list"),
        (torch.tensor([1, 2, 3]), TypeError, "got torch.int64"),
        (torch.zeros(3, 4), ValueError, r"must end in \(3,\).*got \(3, 4\)"),
        (torch.tensor(1.0), ValueError, "must end in"),
        (torch.tensor([[1.0, 2, 3], [9, math.nan, 0]]), ValueError, "input 1 is nan"),
        (torch.tensor([1, math.inf, 0]), ValueError, "finite maximum"),
    ],
)
def test_invalid_logits_are_rejected(logits, error, message):
    with pytest.raises(error, match=message):
        certify_linear(torch.eye(3), 2).compute_radii(logits)


@pytest.mark.parametrize(
    ("forward", "shape", "message"),
    [
        (lambda _, x: (x, 2 * x), (1, 3), "one floating-point output, but this one has 2"),
        (lambda _, x: x[:, :1], (1, 1), "at least 2 classes"),
        (lambda _, x: x.sum(), (5,), "output is a scalar"),
    ],
)
def test_models_that_are_not_classifiers_are_rejected(forward, shape, message):
    certificate = certify(LambdaModule(forward), torch.zeros(1, 3), 2, search_steps=0)
    with pytest.raises(ValueError, match=message):
        certificate.compute_radii(torch.ones(shape))


def make_classifier():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)).eval()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_logits_from_autocast_are_rejected(dtype):
    model, x = make_classifier(), torch.randn(20, 8)
    with torch.autocast("cpu", dtype):
        certificate, logits = certify(model, x[:1], 2, search_steps=0), model(x)
        with pytest.raises(ValueError, match=r"autocast is enabled.*Run the model in float32"):
            certificate.compute_radii(logits.float().log_softmax(1))
    for rejected in (logits, logits.float(), logits.double(), logits[0].float()):
        with pytest.raises(ValueError, match=rf"{dtype}.*Run the model in float32"):
            certificate.compute_radii(rejected)
    assert certificate.compute_radii(model(x)).min() > 0


def run_in_autocast(self, x):
    with torch.autocast("cpu"):
        return self.body(x).float().log_softmax(1)


@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (run_in_autocast, torch.float32),
        (lambda self, x: self.body(x.half()).float() / 0.3, torch.float16),
    ],
)
def test_model_with_16_bit_steps_has_no_radii(forward, dtype):
    model, x = LambdaModule(forward, body=make_classifier().to(dtype)), torch.randn(5, 8)
    certificate = certify(model, x[:1], 2, search_steps=0)
    with pytest.raises(ValueError, match=r"model computes .*float16.*Run the model in float32"):
        certificate.compute_radii(model(x))


def simulate_settings(monkeypatch, settings, has_hardware_support=True):
    """The settings themselves cannot be restored to their initial state."""
    capabilities = dict.fromkeys(("amx_bf16", "amx_fp16"), has_hardware_support)
    monkeypatch.setattr(
        torch._C, "_get_fp32_precision_getter", lambda *key: settings.get(key, "none")
    )
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(
        torch.cuda, "get_device_capability", lambda _: (8, 0) if has_hardware_support else (7, 5)
    )
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)


def certify_on_device_type(model, x, device_type):
    graph = export_graph(model, x)._replace(device_type=device_type)
    return certify_graph(graph, NormPair(2, 2), search_steps=0, progress=False)


def make_convolutional_classifier():
    return nn.Sequential(nn.Conv1d(2, 3, 4), nn.Flatten())


@pytest.mark.parametrize(
    ("device_type", "library", "operation", "precision"),
    [
        ("cpu", "mkldnn", "matmul", "tf32"),
        ("cpu", "mkldnn", "conv", "bf16"),
        ("cuda", "cuda", "matmul", "tf32"),
        ("cuda", "cudnn", "conv", "tf32"),
    ],
)
def test_reduced_float32_precision_is_rejected_where_it_applies(
    device_type, library, operation, precision, monkeypatch
):
    model, x = make_convolutional_classifier(), torch.randn(5, 2, 4)
    logits, certificate = model(x), certify_on_device_type(model, x, device_type)
    float64_certificate = certify_on_device_type(model.double(), x.double(), device_type)
    float64_logits = model(x.double())
    settings = {({"cpu": "mkldnn", "cuda": "cuda"}[device_type], operation): precision}
    simulate_settings(monkeypatch, settings)
    for rejected in (logits, logits.double()):
        with pytest.raises(ValueError, match=rf"{library}\.{operation}\.fp32_precision is"):
            certificate.compute_radii(rejected)
    assert certificate.compute_radii(float64_logits).min() > 0
    with torch.autocast("cpu"):
        assert float64_certificate.compute_radii(float64_logits).min() > 0
    simulate_settings(monkeypatch, settings, has_hardware_support=False)
    assert certificate.compute_radii(logits).min() > 0


def test_cudnn_tf32_applies_only_to_convolutions_that_cudnn_runs(monkeypatch):
    x, models = torch.randn(5, 2, 4), (make_convolutional_classifier(), nn.Linear(4, 3))
    convolutional, dense = (certify_on_device_type(model, x, "cuda") for model in models)
    with register_bound(nn.Conv1d, 10):
        registered = certify_on_device_type(models[0], x, "cuda")
    logits = models[0](x)
    simulate_settings(monkeypatch, {("cuda", "conv"): "tf32"})
    assert dense.compute_radii(models[1](x)).min() > 0
    with pytest.raises(ValueError, match="allow_tf32"):
        registered.compute_radii(logits)
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)
    assert convolutional.compute_radii(logits).min() > 0


def test_registered_module_with_16_bit_steps_has_no_radii():
    model, x = LambdaModule(run_in_autocast, body=make_classifier()), torch.randn(5, 8)
    with register_bound(LambdaModule, 100):
        certificate = certify(model, x[:1], 2, search_steps=0)
    with pytest.raises(ValueError, match=r"model computes .*bfloat16"):
        certificate.compute_radii(model(x))


def test_round_numbers_are_not_mistaken_for_16_bit_logits():
    logits = torch.tensor([[1000, 0.5], [100, -2.25]])
    actual = certify_linear(torch.eye(2), 1).compute_radii(logits)
    assert actual.tolist() == pytest.approx([999.5, 102.25], rel=1e-5)


@pytest.mark.parametrize(
    ("forward", "shape"),
    [
        (lambda _, x: x * len(x), (1, 3)),
        (lambda _, x: x.cumsum(0).flip(0), (2, 3)),
        (lambda _, x: x + x.mean(), (3,)),
    ],
)
def test_model_that_mixes_a_batch_has_radii_only_at_the_certified_size(forward, shape):
    model, x = LambdaModule(forward), torch.randn(shape)
    certificate = certify(model, x, 2, search_steps=0)
    assert certificate.compute_radii(model(x)).min() > 0
    with pytest.raises(ValueError, match="depends on the others in its batch"):
        certificate.compute_radii(model(torch.randn(7, 3)))
