"""Each kind of layer against the Jacobian of its forward pass, or the matrices that it uses."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from oracles import compute_true_norm, project_matrix, randomize_parameters
from support import INF, LINE_NORMS, assert_unchanged, every_method, randn
from torch import nn
from torch.autograd.functional import jacobian

import lipkern
from lipkern import Constraint, Weight, operator_norm, project_, register_layer
from lipkern._layers import registry

every_norm = pytest.mark.parametrize("p", [2, *LINE_NORMS.values()], ids=str)
pytestmark = pytest.mark.filterwarnings("error:lipkern cannot cap")
zeros = functools.partial(torch.zeros, dtype=torch.float64)


@pytest.fixture(autouse=True)
def restore_registry():
    before = dict(registry.KINDS)
    yield
    registry.KINDS.clear()
    registry.KINDS.update(before)


def copy_without_biases(module):
    module = copy.deepcopy(module).to("cpu", torch.float64)
    for name, parameter in module.named_parameters():
        if "bias" in name:
            parameter.data.zero_()
    return module


def measure_attention(module):
    """The matrices from the inputs to what torch's attention kernel receives."""
    module, calls = copy_without_biases(module), []

    def record(query, key, value, *_, **__):
        calls.append((query, key, value))
        return query

    def project(index, x):
        inputs = [zeros(1, size) for size in sizes]
        inputs[index] = x[None]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "scaled_dot_product_attention", record)
            module(*inputs, need_weights=False)
        return calls.pop()[index].flatten()

    sizes = module.embed_dim, module.kdim, module.vdim
    maps = {
        f"{letter}_proj": jacobian(functools.partial(project, i), zeros(sizes[i]))
        for i, letter in enumerate("qkv")
    }
    return maps | {"out_proj": module.out_proj.weight}


GATES = {
    "RNN": [""],
    "LSTM": [".input", ".forget", ".cell", ".output"],
    "GRU": [".reset", ".update", ".new"],
}


def measure_recurrent(module):
    """The blocks in the order of torch's documentation, which the test below checks."""
    gates = GATES[type(module).__name__.removesuffix("Cell")]
    return {
        name + gate: block
        for name, weight in module.named_parameters()
        if name.startswith("weight")
        for own in [[""] if "_hr" in name else gates]
        for gate, block in zip(own, weight.chunk(len(own)), strict=True)
    }


def measure_vector_map(module, size):
    module = copy_without_biases(module)
    return {"": jacobian(lambda x: module(x.view(size)).flatten(), zeros(math.prod(size)))}


def measure_gain(module, size):
    """The output over that of the same module with a gain of 1."""
    module, x = copy_without_biases(module), randn(*size, dtype=torch.float64)
    output = module(x)
    module.weight.data.fill_(1)
    return {"": (output / module(x)).flatten().diag()}


def make_conv1d():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(21, 13)


KINDS = {
    "packed attention": (lambda: nn.MultiheadAttention(10, 2), measure_attention),
    "separate attention": (lambda: nn.MultiheadAttention(10, 2, kdim=7, vdim=3), measure_attention),
    "RNN": (lambda: nn.RNN(7, 5, 2), measure_recurrent),
    "LSTM": (lambda: nn.LSTM(7, 5, 2, bidirectional=True, proj_size=3), measure_recurrent),
    "GRU": (lambda: nn.GRU(7, 5, bias=False), measure_recurrent),
    "RNNCell": (lambda: nn.RNNCell(7, 5), measure_recurrent),
    "LSTMCell": (lambda: nn.LSTMCell(7, 5), measure_recurrent),
    "GRUCell": (lambda: nn.GRUCell(7, 5), measure_recurrent),
    "Conv1D": (make_conv1d, lambda m: measure_vector_map(m, (13,))),
    "Embedding": (lambda: nn.Embedding(19, 6), lambda m: {"": m.cpu()(torch.arange(19)).T}),
    "LayerNorm": (lambda: nn.LayerNorm((3, 5)), lambda m: measure_gain(m, (3, 5))),
    "RMSNorm": (lambda: nn.RMSNorm(9), lambda m: measure_gain(m, (9,))),
    "GroupNorm": (lambda: nn.GroupNorm(2, 6), lambda m: measure_gain(m, (1, 6, 2))),
}


def compute_nearest(matrix, cap, p):
    if p == 2:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        return left * values.clamp(max=cap) @ right
    return project_matrix(matrix, cap, p)


def assert_projects_exactly(module, measure, p, method, max_norm):
    def measure_copy():
        return {k: v.detach().cpu().double() for k, v in measure(copy.deepcopy(module)).items()}

    before = measure_copy()
    constraint = Constraint(module, max_norm, p, method=method)
    norms = {name: compute_true_norm(matrix, p) for name, matrix in before.items()}
    assert constraint.norms() == pytest.approx(norms, rel=1e-4)
    assert min(norms.values()) > 0.8
    constraint.project()
    for name, matrix in measure_copy().items():
        rescaled = before[name] * 0.8 / norms[name]
        expected = rescaled if method == "rescale" else compute_nearest(before[name], 0.8, p)
        torch.testing.assert_close(matrix, expected, rtol=1e-3, atol=1e-4)
    for parameter in module.parameters():  # A later step, at another address.
        parameter.data = parameter.data * 1.1
    constraint.project()
    for matrix in measure_copy().values():
        assert compute_true_norm(matrix, p) == pytest.approx(0.8, rel=0.02 if p == 2 else 1e-5)


@every_norm
@every_method
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_projected_as_the_matrices_that_it_applies(device, kind, p, method):
    create, measure = KINDS[kind]
    module = randomize_parameters(create()).to(device)
    is_default = kind not in ("Embedding", "LayerNorm", "RMSNorm", "GroupNorm")
    assert_projects_exactly(module, measure, p, method, 0.8 if is_default else {type(module): 0.8})


def test_the_gates_names_are_those_that_the_forward_pass_gives_them():
    def cap_gate(cell, gate):
        cell = copy_without_biases(randomize_parameters(cell))
        Constraint(cell, {f"weight_ih.{gate}": 1e-30, f"weight_hh.{gate}": 1e-30}, INF).project()
        return cell

    x, state, lstm = randn(3).double(), randn(2, 4).double().unbind(), nn.LSTMCell(3, 4)
    hidden, memory = cap_gate(lstm, "output")(x, state)
    torch.testing.assert_close(hidden, memory.tanh() / 2)
    forgetting = cap_gate(lstm, "forget")
    change = forgetting(x, state)[1] - forgetting(x, (state[0], zeros(4)))[1]
    torch.testing.assert_close(change, state[1] / 2)
    torch.testing.assert_close(cap_gate(lstm, "cell")(x, (state[0], zeros(4)))[1], zeros(4))
    torch.testing.assert_close(cap_gate(nn.GRUCell(3, 4), "new")(x, zeros(4)), zeros(4))
    gru = cap_gate(nn.GRUCell(3, 4), "update")
    torch.testing.assert_close(gru(x, zeros(4)), (gru.weight_ih[8:] @ x).tanh() / 2)


@pytest.mark.parametrize("p", [2, *LINE_NORMS.values(), "fro"], ids=str)
@pytest.mark.parametrize("kind", ["Conv1D", "Embedding", "LayerNorm", "RMSNorm"])
def test_the_functions_take_a_layer_with_one_map(kind, p):
    create, measure = KINDS[kind]
    for seed in range(2):  # The second call could use a stored plan.
        module = randomize_parameters(create(), seed)
        expected = compute_true_norm(measure(module)[""], p)
        (norm := operator_norm(module, p)).backward()
        assert [norm.item(), project_(module, 0.5, p).item()] == pytest.approx([expected] * 2, 1e-4)
        assert (module.weight.grad != 0).any()
        assert compute_true_norm(measure(module)[""], p) == pytest.approx(0.5, rel=1e-4)
    with pytest.raises(TypeError, match="3 linear maps"):
        operator_norm(nn.MultiheadAttention(4, 1), p)


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.packed, self.scale = nn.Parameter(randn(5, 9)), nn.Parameter(randn(9, seed=1))
        self.register_parameter("optional", None)


@every_norm
@every_method
def test_a_registered_class_with_unequal_transposed_blocks(device, p, method):
    blocks = Weight("packed", transposed=True, blocks={"gate": 6, "value": 3})
    register_layer(Packed, lambda module: [blocks, "scale", "optional"])

    def measure(module):
        gate, value = module.packed.T.split([6, 3])
        return {"packed.gate": gate, "packed.value": value, "scale": module.scale.diag()}

    assert_projects_exactly(Packed().to(device), measure, p, method, 0.8)


class Blur(nn.Module):
    def __init__(self):
        super().__init__()
        self.kernel = nn.Parameter(randn(4, 1, 3))

    def forward(self, x):
        return F.conv1d(x, self.kernel, stride=2, padding=1, groups=2)


@every_norm
def test_a_registered_convolution(p):
    register_layer(Blur, Weight("kernel", convolution={"stride": 2, "padding": 1, "groups": 2}))
    module = Blur()
    Constraint(module, 0.5, p, example_input=randn(1, 2, 9)).project()
    matrix = measure_vector_map(module, (2, 9))[""]
    assert compute_true_norm(matrix, p) == pytest.approx(0.5, rel=1e-3)


@pytest.mark.parametrize(
    ("module_type", "weights", "message"),
    [
        (Packed, "missing", r"Packed\.missing, which is not a parameter"),
        (Packed, Weight("packed", blocks=("a", "b")), "5 outputs, which do not split"),
        (Packed, Weight("scale", blocks=("a", "b", "c")), "blocks need a matrix"),
        (Packed, Weight("packed", convolution={}), r"shape \(5, 9\), which does not fit"),
        (Blur, "kernel", "need convolution="),
    ],
)
def test_a_description_that_does_not_fit_is_refused(module_type, weights, message):
    register_layer(module_type, weights)
    with pytest.raises(ValueError, match=message):
        Constraint(module_type(), 1.0, 1)


def test_bad_descriptions_are_refused_at_once():
    for call, error in [
        (lambda: register_layer(Packed(), "packed"), TypeError),
        (lambda: register_layer(Packed, [3]), TypeError),
        (lambda: register_layer(Packed, ["packed", "packed"]), ValueError),
        (lambda: Weight("w", blocks="qkv"), ValueError),
        (lambda: Weight("w", convolution={"strides": 2}), ValueError),
    ]:
        with pytest.raises(error):
            call()


@every_norm
@pytest.mark.parametrize("shape", [(), (7,), (4, 7)])
def test_any_parameter_by_name(device, shape, p):
    def measure(module):
        own = module.own
        return {"own": own if own.dim() > 1 else own.flatten().diag()}

    module = nn.Module()
    module.own = nn.Parameter(randn(*shape, device=device).abs() + 1)
    assert_projects_exactly(module, measure, p, "nearest", {"own": 0.8})


@pytest.mark.parametrize("kind", ["LSTM", "packed attention"])
def test_a_frozen_layer_is_capped_once_it_is_unfrozen(kind):
    model = nn.ModuleList([nn.Linear(2, 2), KINDS[kind][0]().requires_grad_(False)])
    constraint = lipkern.Constraint(model, 0.1, 1)
    with assert_unchanged(model[1]):
        constraint.project()
    for parameter in model[1].parameters(recurse=False):
        parameter.requires_grad_()
    constraint.project()
    assert len(constraint.norms()) > 3 and max(constraint.norms().values()) <= 0.1
