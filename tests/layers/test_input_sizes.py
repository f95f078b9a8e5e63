"""How a constraint finds its convolutions' input sizes."""

import random

import numpy as np
import pytest
import torch
from l2_support import approx_norm, best_l2_backends, compute_ones_kernel_norm, set_weight
from oracles import compute_true_norm
from support import assert_same, assert_unchanged
from torch import nn

from lipkern import Constraint


class Calls(nn.Module):
    """A kernel of three ones, which `body(self, ...)` may use as it likes."""

    def __init__(self, body, **modules):
        super().__init__()
        self.body = body
        self.conv = set_weight(nn.Conv1d(1, 1, 3, padding=1), 1)
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def make_signal(length, device="cpu"):
    return torch.ones(1, 1, length, device=device)


def get_random_states(device):
    on_device = torch.cuda.get_rng_state() if device.type == "cuda" else None
    numpy_state = np.random.get_state()
    return torch.get_rng_state(), on_device, random.getstate(), [*numpy_state[1], numpy_state[2]]


@best_l2_backends
@pytest.mark.parametrize("fails", [False, True])
def test_the_pass_has_no_side_effects(l2_device, fails):
    def body(self, x):
        self.calls += 1
        self.last = x.sum()
        x = self.drop(self.frozen(self.norm(self.conv(x)))) * random.random() * np.random.rand()
        x = self.instance(x + torch.rand(()))
        if fails:
            raise KeyError("the model's own error")
        return x

    model = Calls(
        body,
        norm=nn.BatchNorm1d(1),
        frozen=nn.BatchNorm1d(1).eval(),
        instance=nn.InstanceNorm1d(1, track_running_stats=True),
        drop=nn.Dropout(),
    )
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("last", torch.zeros(()))
    model.to(l2_device)

    def traces():
        buffers = [(id(buffer), buffer._version) for buffer in model.buffers()]
        modes = [(module.training, len(module._forward_hooks)) for module in model.modules()]
        return get_random_states(l2_device), buffers, modes, [p.grad for p in model.parameters()]

    before = traces()
    with assert_unchanged(model):
        if fails:
            with pytest.raises(KeyError, match="own error"):
                Constraint(model, 1.0, 2, example_input=make_signal(5, l2_device))
        else:
            Constraint(model, 1.0, 2, example_input=make_signal(5, l2_device))
    assert_same(traces(), before)


@pytest.mark.parametrize(
    "example",
    [make_signal(7), make_signal(7)[0], (make_signal(9), 7), {"x": make_signal(9), "length": 7}],
    ids=["tensor", "unbatched", "arguments", "keywords"],
)
def test_forms_of_the_example(example):
    model = Calls(lambda self, x, length=None: self.conv(input=x[..., :length]))
    constraint = Constraint(model, 1.0, 2, example_input=example)
    assert constraint.norms() == approx_norm({"conv": compute_ones_kernel_norm(7)})


@pytest.mark.parametrize("lengths", [(2, 9, 4, 2), (9, 2)])
def test_a_convolution_at_several_sizes_gets_the_largest_norm(l2_device, lengths):
    model = Calls(lambda self, x: [self.conv(x[..., :n]) for n in lengths]).to(l2_device)
    constraint = Constraint(model, 1.0, 2, example_input=make_signal(9, l2_device))
    assert constraint.norms() == approx_norm({"conv": compute_ones_kernel_norm(9)})
    for accuracy in (1e-4, 0.02):  # Converged, then tracked.
        model.conv.weight.data.fill_(1)
        constraint.project()
        assert compute_true_norm(model.conv, 2, (9,)) == pytest.approx(1, rel=accuracy)


def test_a_convolution_that_is_not_reached_is_named():
    model = Calls(lambda self, x: self.conv(x), spare=nn.Conv1d(1, 1, 1))
    with pytest.raises(ValueError, match="does not reach convolution 'spare'"):
        Constraint(model, 1.0, 2, example_input=make_signal(5))
    assert list(Constraint(model, 1.0, 2).norms()) == ["conv", "spare"]
    constraint = Constraint(model, {nn.Conv1d: 1.0, "spare": None}, 2, example_input=make_signal(5))
    assert list(constraint.norms()) == ["conv"]


def test_a_branch_for_training_only_is_reached_with_a_batch_of_one():
    def body(self, x):
        return self.norm(self.conv(x).mean(2)) if self.training else x

    constraint = Constraint(
        Calls(body, norm=nn.BatchNorm1d(1)), 1.0, 2, example_input=make_signal(4)
    )
    assert constraint.norms()["conv"] == approx_norm(compute_ones_kernel_norm(4))


def test_hooks_that_change_the_input_and_output_do_not_affect_the_sizes():
    conv = set_weight(nn.Conv1d(1, 1, 3, padding=1), 1)
    conv.register_forward_pre_hook(lambda _, args: args[0][..., :3])
    conv.register_forward_hook(lambda _, args, output: output.sum())
    assert Constraint(conv, 1.0, 2, example_input=make_signal(9)).norms() == approx_norm(
        {"": compute_ones_kernel_norm(3)}
    )


@pytest.mark.parametrize("length", [5, 6])
def test_output_size_overrides_a_transposed_convolutions_output_padding(l2_device, length):
    up = set_weight(nn.ConvTranspose1d(1, 1, 3, stride=2, padding=1, bias=False), 1)
    matrix = up(torch.eye(3)[:, None], output_size=[length])[:, 0]
    model = Calls(lambda self, x: self.up(self.conv(x), output_size=[length]), up=up).to(l2_device)
    constraint = Constraint(model, 1.0, 2, example_input=make_signal(3, l2_device))
    assert constraint.norms()["up"] == approx_norm(torch.linalg.matrix_norm(matrix, 2).item())


def test_a_compiled_model_is_not_compiled_for_the_pass():
    graphs = []
    model = Calls(lambda self, x: self.conv(x))
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    constraint = Constraint(model, 1.0, 2, example_input=make_signal(5))
    assert constraint.norms() == approx_norm({"conv": compute_ones_kernel_norm(5)})
    assert not graphs


class DirectCall(nn.Module):
    def __init__(self, conv, call):
        super().__init__()
        self.conv, self.call = conv, call

    def forward(self, x):
        return self.call(self.conv, x)


DIRECT_CALLS = {
    "forward": lambda conv, x: conv.forward(x),
    "class forward": lambda conv, x: type(conv).forward(conv, x),
}
DIRECT_LAYERS = {
    "zeros": lambda: nn.Conv2d(2, 3, 3, stride=2, padding=1),
    "reflect": lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"),
    "transposed": lambda: nn.ConvTranspose2d(2, 3, 3, stride=2, output_padding=1),
}


@pytest.mark.parametrize("call", DIRECT_CALLS.values(), ids=DIRECT_CALLS)
@pytest.mark.parametrize("create_layer", DIRECT_LAYERS.values(), ids=DIRECT_LAYERS)
def test_a_convolution_whose_forward_is_called_directly(call, create_layer):
    model = DirectCall(create_layer(), call)
    Constraint(model, 0.1, 2, example_input=torch.zeros(1, 2, 5, 4)).project()
    assert compute_true_norm(model.conv, 2, (5, 4)) == pytest.approx(0.1, rel=1e-4)
    assert "forward" not in vars(model.conv)


def test_a_functional_convolution_has_the_geometry_of_its_call():
    model = DirectCall(
        nn.Conv1d(2, 3, 3, stride=3),
        lambda conv, x: nn.functional.conv1d(x, conv.weight, padding=1),
    )
    Constraint(model, 0.1, 2, example_input=torch.zeros(1, 2, 9)).project()
    applied = nn.Conv1d(2, 3, 3, padding=1)
    applied.weight = model.conv.weight
    assert compute_true_norm(applied, 2, (9,)) == pytest.approx(0.1, rel=1e-4)


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel])
def test_a_hook_on_a_wrapper_sets_the_input_size(wrap):
    wrapper = wrap(nn.Sequential(nn.Conv1d(1, 1, 3)))
    wrapper.register_forward_pre_hook(lambda _, arguments: arguments[0].repeat(1, 1, 4))
    constraint = Constraint(wrapper, 1.0, 2, example_input=torch.zeros(1, 1, 5))
    assert list(constraint.state_dict()["layers"]) == ["0@20"]


def test_a_transposed_convolution_whose_only_output_is_its_output_padding():
    layer = nn.ConvTranspose1d(1, 1, 2, stride=3, padding=1, output_padding=1)
    layer.weight.data = torch.tensor([[[5.0, 2.0]]])
    constraint = Constraint(layer, 1.0, 2, example_input=torch.ones(1, 1, 1))
    assert constraint.norms() == {"": pytest.approx(2)}
