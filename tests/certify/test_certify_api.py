"""Arguments, results and errors of `certify` and `register_bound`."""

import copy
import doctest
import math
import pickle
import threading

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import LambdaModule, certify_all_norms, compute_matrix_norm
from torch import nn

from lipkern import certify, register_bound
from lipkern._certify import api


def make_small_cnn():
    return nn.Sequential(
        *(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(True), nn.Dropout()),
        *(nn.Flatten(), nn.Linear(8, 3)),
    )


def certify_briefly(model, x, p=2):
    return certify(model, x, p, search_steps=2)


X = torch.linspace(-1, 1, 16).view(1, 1, 4, 4)


def test_model_and_input_are_unchanged():
    def forward(self, x):
        self.calls += 1
        self.bound_arguments = x
        return self.closure(x.mul_(2))

    body = make_small_cnn()
    model = LambdaModule(forward, body=body, closure=lambda x: body(x), lock=threading.Lock())
    model.register_buffer("calls", torch.zeros(()))
    body[3].eval()
    x, state, rng = X.clone(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [dict(vars(module)) for module in model.modules()]
    pending = body[5](torch.ones(8, requires_grad=True)).sum()
    certify_briefly(model, x)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert [vars(module) for module in model.modules()] == attributes
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), rng)
    assert all(weight.grad is None for weight in model.parameters())
    pending.backward()  # raises if a weight was written to


def test_model_is_restored_after_error():
    model = nn.Sequential(nn.Dropout(), nn.Hardshrink())
    with pytest.raises(ValueError, match="Hardshrink"):
        certify_briefly(model, X)
    assert all(module.training for module in model.modules())


def test_result_is_independent_of_context_and_wrappers():
    model = make_small_cnn()
    expected = certify_briefly(model, X)
    with torch.autocast("cpu"), torch.inference_mode():
        assert certify_briefly(model, X.clone()) == expected
    assert certify_briefly(torch.compile(model, backend="eager"), X) == expected
    assert certify_briefly(nn.DataParallel(model).cpu(), X) == expected
    assert certify_briefly(model.eval(), X.clone().requires_grad_()) == expected
    with torch.inference_mode():
        frozen = copy.deepcopy(model)
    assert frozen[0].weight.is_inference()
    assert certify_briefly(frozen, X) == expected
    model[0] = torch.compile(model[0], backend="eager")
    assert certify_briefly(model, X) == expected
    assert pickle.loads(pickle.dumps(expected)) == expected


def test_batch_size_does_not_change_the_bound():
    model = make_small_cnn()
    assert certify_briefly(model, X.repeat(3, 1, 1, 1)).upper == certify_briefly(model, X).upper


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_bound_uses_stored_weights(dtype):
    model = make_small_cnn().to(dtype)
    assert (
        certify_briefly(model, X.to(dtype)).upper
        == certify_briefly(model.double(), X.double()).upper
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_model_on_the_gpu():
    model = nn.Sequential(make_small_cnn(), nn.Softsign())
    expected = certify_all_norms(model, X)
    for p, actual in certify_all_norms(model.cuda(), X.cuda()).items():
        assert actual.upper == expected[p].upper
        assert 0 < actual.lower <= actual.upper
    assert certify_briefly(model, X.cuda()).upper == expected[2].upper
    assert all(weight.is_cuda for weight in model.parameters())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_tf32_rounding_is_not_mistaken_for_batch_mixing():
    layers = [module for _ in range(8) for module in (nn.Conv2d(64, 64, 3, bias=False), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Flatten()).cuda(), torch.randn(3, 64, 18, 18).cuda()
    certificate = certify(model, x[:1], 1, search_steps=0)
    assert certificate.compute_radii(model.double()(x.double())).shape == (3,)


def test_inputs_and_outputs_are_concatenated():
    def forward(self, x, more, index):
        return {"a": 3 * x + self.table(index), "b": [4 * more["y"], None], "c": torch.ones(2)}

    model, x = LambdaModule(forward, table=nn.Embedding(4, 2)), torch.zeros(2)
    certificates = certify_all_norms(model, x, {"y": x}, torch.tensor(1), search_steps=24)
    for actual in certificates.values():
        assert actual.upper == pytest.approx(4)
        assert actual.lower == pytest.approx(4, rel=1e-3)


def test_constant_model():
    actual = certify_briefly(LambdaModule(lambda _, x: torch.ones_like(x)), X)
    assert actual.lower == actual.upper == 0


def test_no_grad_and_detach_are_bounded():
    def forward(_, x):
        with torch.no_grad():
            y = 2 * x
        return y + 3 * x.detach()

    actual = certify_briefly(LambdaModule(forward), X)
    assert [actual.lower, actual.upper] == pytest.approx([5, 5])


@pytest.mark.parametrize(
    "write", [lambda x, y: x.data.copy_(y), lambda x, y: setattr(x, "data", y)]
)
def test_data_writes_are_bounded_or_rejected(write):
    def forward(_, x):
        y = x.clone()
        write(y, x + 9 * (x - 50).relu())  # no different near the example
        return y

    try:
        assert certify_briefly(LambdaModule(forward), torch.zeros(3)).upper >= 10
    except ValueError as error:
        assert "torch.export" in str(error)


def test_layer_names():
    def forward(self, x):
        return F.linear(self.again(self.conv(x)), self.matrix)

    conv, matrix = nn.Conv2d(1, 1, 2), nn.Parameter(torch.randn(3, 2))
    actual = certify_briefly(LambdaModule(forward, conv=conv, again=conv, matrix=matrix), X)
    assert list(actual.layers) == ["conv", "matrix"]
    largest_input_bounds = certify_briefly(conv, X).layers[""]
    assert actual.layers["conv"] == largest_input_bounds
    assert actual.layers["matrix"].upper == pytest.approx(compute_matrix_norm(matrix, 2))


def test_table_rounds_outwards():
    model = nn.Sequential(nn.Linear(1, 1))
    nn.init.constant_(model[0].weight, 1 / 3)
    rows = [
        line.split() for line in str(certify_briefly(model, torch.ones(1), math.inf)).splitlines()
    ]
    assert rows[0] == ["layer", "kind", "linf", "lower", "linf", "upper"]
    assert rows[-2] == ["0", "dense", "0.33333", "0.33334"]
    assert rows[-1] == ["whole", "model", "0.33333", "0.33334"]


def test_progress_shows_on_long_runs_only(capsys, monkeypatch):
    monkeypatch.setattr(api, "_PROGRESS_DELAY_SECONDS", 3600)
    certify(nn.Tanh(), X, 1)
    monkeypatch.setattr(api, "_PROGRESS_DELAY_SECONDS", 0)
    certify(nn.Tanh(), X, 1, progress=False)
    assert capsys.readouterr().err == ""
    certify(nn.Tanh(), X, 1)
    assert "certify" in capsys.readouterr().err


def make_module(f):
    return LambdaModule(lambda _, x: f(x))


def set_first_element(module, name, value):
    getattr(module, name).data.view(-1)[0] = value
    return module


UNSUPPORTED_MODULES = {
    "mul.*product of two activations": make_module(lambda x: x * x.tanh()),
    "matmul.*product of two activations": make_module(lambda x: x @ x),
    "div.*dividing by an activation": make_module(lambda x: 1 * x / x.sum()),
    "div.*not continuous": make_module(lambda x: x.div(2, rounding_mode="floor")),
    "div.*divides by zero": make_module(lambda x: x / 0),
    "attention has no global bound": make_module(lambda x: F.scaled_dot_product_attention(x, x, x)),
    "exp.*register_bound": make_module(torch.exp),
    "conv2d.*nothing but its 'input'": make_module(lambda x: F.conv2d(x, x)),
    "gt.*torch.bool": make_module(lambda x: torch.where(x > 0, x, 1)),
    "to_copy.*torch.int64": make_module(lambda x: x.long().float()),
    "view.*no global": make_module(lambda x: x.view(torch.bfloat16)),
    "topk.*unsorted": make_module(lambda x: x.topk(2, sorted=False).values),
    "randn_like.*random": make_module(lambda x: x + torch.randn_like(x)),
    "dropout.*random": make_module(F.dropout),
    "nearest2d.*kernels disagree": nn.Upsample(scale_factor=2.1),
    "bicubic2d.*kernels disagree": nn.Upsample(scale_factor=1.1, mode="bicubic"),
    "glu.*product of two activations": nn.GLU(),
    "threshold.*jumps": nn.Threshold(0, 1),
    "softplus.*jumps": nn.Softplus(threshold=1),
    "celu.*exponentially": nn.CELU(-1),
    "layer_norm.*eps": nn.LayerNorm(4, eps=0),
    "batch_norm.*statistics of its input": nn.BatchNorm2d(1, track_running_stats=False),
    "batch_norm.*must be positive": set_first_element(nn.BatchNorm2d(1), "running_var", -1),
    "linear.*'block.0.weight' contains NaN": set_first_element(nn.Linear(4, 2), "weight", math.nan),
    "conv2d.*weight contains infinity": set_first_element(nn.Conv2d(1, 1, 2), "weight", math.inf),
}


@pytest.mark.parametrize("message", UNSUPPORTED_MODULES)
def test_error_names_operation_and_module(message):
    module = UNSUPPORTED_MODULES[message]
    with pytest.raises(ValueError, match=message) as error:
        certify_briefly(LambdaModule(lambda self, x: self.block(x), block=nn.Sequential(module)), X)
    assert f"in module 'block.0' ({type(module).__name__})" in str(error.value)


def test_torchscript_is_rejected():
    with pytest.raises(TypeError, match="module '0' is TorchScript"):
        certify_briefly(nn.Sequential(torch.jit.ScriptModule()), X)


def test_transformer_is_rejected():
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True))
    with pytest.raises(ValueError, match=r"in module '0.*attention"):
        certify_briefly(model, X[0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"p": 3}, ValueError, "p must be"),
        ({"model": torch.relu}, TypeError, "nn.Module"),
        ({"model": nn.LazyLinear(2)}, ValueError, "'weight' has no values"),
        ({"model": nn.Linear(4, 2, device="meta")}, ValueError, "'weight' has no values"),
        ({"model": make_module(lambda x: None)}, ValueError, "returns no tensor"),
        ({"model": make_module(lambda x: x if x.sum() > 0 else -x)}, ValueError, "cannot trace"),
        ({"example_input": torch.zeros(5)}, ValueError, "does not run on example_input"),
        ({"example_input": (1, 4)}, TypeError, "floating-point tensor"),
        ({"example_input": torch.zeros(4).long()}, TypeError, "torch.int64"),
        ({"example_input": torch.zeros(0, 4)}, ValueError, "empty"),
        ({"example_input": torch.full((4,), math.nan)}, ValueError, "NaN"),
        ({"search_steps": -1}, ValueError, "search_steps"),
    ],
)
def test_invalid_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        certify(**{"model": nn.Linear(4, 2), "example_input": X, "p": 1, **changes})


class Huber(nn.Module):
    """Has a slope of `width`, and a branch that export cannot follow."""

    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, x):
        if x.abs().max() <= self.width:
            return x * x / 2
        return F.huber_loss(x, torch.zeros_like(x), reduction="none", delta=self.width)


def test_registered_bound_replaces_the_module():
    model = nn.Sequential(Huber(0.5), nn.Sigmoid(), Huber(0.75))
    bound_arguments = []

    def bound(module, p, input_shape):
        bound_arguments.append((p, input_shape))
        return module.width

    with register_bound(Huber, bound):
        actual = certify(model, X, 1, search_steps=24)
    assert actual.upper == 0.5 * 0.25 * 0.75
    assert 0 < actual.lower <= actual.upper
    assert actual.layers["0"].lower == pytest.approx(0.5, rel=0.02)
    assert set(bound_arguments) == {(1, X.shape)}
    assert "forward" not in vars(model[0])
    with pytest.raises(ValueError, match="cannot trace"):
        certify_briefly(model, X)


def test_outer_registered_bound_covers_the_inner():
    with register_bound(Huber, 100), register_bound(nn.Sequential, 2):
        assert certify_briefly(nn.Sequential(Huber(2)), X).upper == 2


def test_registered_bound_does_not_cover_subclasses():
    class ScaledSoftsign(nn.Softsign):
        def forward(self, x):
            return 3 * x

    assert certify_briefly(nn.Sequential(nn.Softsign(), ScaledSoftsign()), X).upper == 3


@pytest.mark.parametrize(
    ("module", "bound", "message"),
    [
        (Huber(2), 0.5, "its bound is 0.5, but it has a slope of"),
        (Huber(2), lambda *_: math.nan, "must be finite"),
        (nn.ReLU(inplace=True), 1, "changes its input"),
        (nn.Flatten(), 1, "returns a view"),
        (nn.MaxPool2d(2, return_indices=True), 1, "does not return one tensor"),
    ],
)
def test_invalid_registered_modules(module, bound, message):
    with register_bound(type(module), bound), pytest.raises(ValueError, match=message):
        certify_briefly(module, X)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((Huber(1), 1), TypeError), ((Huber, "1"), TypeError), ((Huber, -1), ValueError)],
)
def test_invalid_registrations(arguments, error):
    with pytest.raises(error, match="must be"):
        register_bound(*arguments)


def test_docstring_example():
    results = doctest.testmod(api)
    assert results.attempted > 0
    assert results.failed == 0
