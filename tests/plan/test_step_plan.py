"""Changes everything that a step depends on between steps, and compares with torch's optimiser."""

import dataclasses
from unittest import mock

import pytest
import torch
from support import (
    FLOATS,
    HALVES,
    LAYOUTS,
    assert_same,
    every_optimizer,
    list_parameters,
    make_optimizer,
    make_parameters,
    make_torch_optimizer,
    randn,
    run_steps,
    set_gradients,
)
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from lipkern import _C
from lipkern._core import rule_config
from lipkern.optim._base import LangevinOptimizer
from lipkern.optim._plan import StepPlan

SHAPES = ((5, 7), (3, 4, 2, 2), (40, 30))


def list_buffers(optimizer):
    return [
        (state, key)
        for state in optimizer.state.values()
        for key, value in state.items()
        if key != "step" and value is not None
    ]


def map_buffers(function):
    def change(optimizer):
        for state, key in list_buffers(optimizer):
            state[key] = function(state[key])

    return change


def map_parameters(function):
    def change(optimizer):
        for param in list_parameters(optimizer):
            param.data = function(param.data)

    return change


def map_gradients(function):
    def change(optimizer):
        for param in list_parameters(optimizer):
            param.grad = function(param.grad)

    return change


def replace_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    old, params[1] = params[1], nn.Parameter(params[1].detach() * 2)
    optimizer.state[params[1]] = optimizer.state.pop(old)


def resize_parameter(optimizer):
    param = list_parameters(optimizer)[0]
    param.data, param.grad = param.data[:3].clone(), None
    state = optimizer.state[param]
    state.update({k: v[:3].clone() for k, v in state.items() if k != "step"})


def tie_parameters(optimizer):
    first, _, last = list_parameters(optimizer)
    first.data = last.data.view(-1)[:35].view(5, 7)


def create_negated_view(tensor):
    return torch.complex(tensor, tensor).conj().imag


CHANGES = {
    "zero_grad": lambda o: o.zero_grad(),
    "new gradients": map_gradients(torch.clone),
    "transposed gradients": map_gradients(LAYOUTS["transposed"]),
    "negated view gradients": map_gradients(create_negated_view),
    "new data": map_parameters(lambda x: x * 2),
    "channels_last data": map_parameters(LAYOUTS["channels_last"]),
    "sliced data": map_parameters(LAYOUTS["sliced"]),
    "tied data": tie_parameters,
    "new parameter": replace_parameter,
    "resized parameter": resize_parameter,
    "reordered parameters": lambda o: o.param_groups[0]["params"].reverse(),
    "removed parameter": lambda o: o.param_groups[0]["params"].pop(0),
    "new group": lambda o: o.add_param_group({"params": [randn(6).to(list_parameters(o)[0])]}),
    "cleared state": lambda o: o.state.clear(),
    "removed state": lambda o: o.state.pop(list_parameters(o)[1]),
    "new buffers": map_buffers(lambda x: x / 2),
    "transposed buffers": map_buffers(LAYOUTS["transposed"]),
    "buffers in place": map_buffers(torch.Tensor.zero_),
    "options": lambda o: o.param_groups[0].update(lr=0.1, weight_decay=0.2, maximize=True),
}


@every_optimizer
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_steps_takes_effect_as_in_torch(device, name, change):
    def train(create_optimizer, **options):
        optimizer = create_optimizer(
            name, make_parameters(*SHAPES, device=device, dtype=torch.float64), **options
        )
        run_steps(optimizer, 2)
        change(optimizer)
        return run_steps(optimizer, [2, 3])

    actual, expected = train(make_optimizer, sigma=0), train(make_torch_optimizer)
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)


def test_a_negated_view_of_one_element_is_negative(device):
    (param,) = run_steps(
        optimizer := make_optimizer(
            "SGD", make_parameters((1,), device=device), sigma=0, momentum=0
        ),
        1,
    )
    expected = param.detach() + 0.01
    param.grad = create_negated_view(torch.ones_like(param))
    optimizer.step()
    torch.testing.assert_close(param.detach(), expected)


def test_only_the_first_step_takes_the_general_path(device):
    optimizer = make_optimizer("Adam", make_parameters(*SHAPES, device=device))
    run_steps(optimizer, 1)
    with mock.patch.object(StepPlan, "run_general") as general:
        for seed in range(3):
            optimizer.zero_grad()
            run_steps(optimizer, [seed])
    assert general.called == (device.type == "cpu" and _C.get_cpu_backend() == "reference")


@every_optimizer
def test_buffers_in_the_parameters_own_dtype_are_converted(device, name):
    def train(dtype):
        params = make_parameters(*SHAPES, device=device, dtype=torch.bfloat16)
        optimizer = make_optimizer(name, params)
        run_steps(optimizer, 2)
        map_buffers(lambda x: torch.zeros_like(x, dtype=dtype))(optimizer)
        return run_steps(optimizer, [2, 3]), optimizer.state_dict()

    assert_same(train(torch.bfloat16), train(torch.float32))


@pytest.mark.parametrize("buffer", [None, torch.ones(4)], ids=["none", "tensor"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_sgd_takes_a_momentum_buffer_as_torch_does(buffer, steps_before):
    def train(optimizer):
        (param,) = run_steps(optimizer, steps_before)
        optimizer.state[param]["momentum_buffer"] = None if buffer is None else buffer.clone()
        return run_steps(optimizer, [5, 6])

    actual, expected = (
        make_optimizer("SGD", make_parameters((4,)), sigma=0),
        make_torch_optimizer("SGD", make_parameters((4,))),
    )
    torch.testing.assert_close(train(actual), train(expected))


def test_a_model_may_change_its_dtype_between_steps(device):
    model = nn.Linear(4, 3, device=device)
    optimizer = make_optimizer("Adam", model.parameters())
    run_steps(optimizer, 1)
    model.double()
    run_steps(optimizer, 1)
    assert {state[key].dtype for state, key in list_buffers(optimizer)} == {torch.float64}


@pytest.mark.parametrize("dtype", FLOATS + HALVES, ids=str)
@pytest.mark.parametrize("grad_dtype", FLOATS + HALVES, ids=str)
def test_a_gradient_may_have_another_dtype(device, dtype, grad_dtype):
    def train(grad_dtype):
        params = make_parameters((1100,), (3,), device=device, dtype=dtype)
        for param in params:
            param.grad_dtype = grad_dtype
            param.grad = torch.empty_like(param, dtype=grad_dtype)
        return run_steps(make_optimizer("Adam", params), 2)

    assert_same(train(grad_dtype), train(dtype))


def test_a_float32_gradient_of_a_16_bit_parameter_is_not_rounded(device):
    (param,) = make_parameters((100,), device=device, dtype=torch.bfloat16)
    param.grad_dtype = torch.float32
    param.grad = randn(100, device=device)
    optimizer = make_optimizer("Adam", [param], betas=(0.5, 0.5))
    optimizer.step()
    assert_same(optimizer.state[param]["exp_avg"], param.grad / 2)


@every_optimizer
def test_a_wrapper_subclass_is_updated_as_in_torch(name):
    def train(create_optimizer, **options):
        param = nn.Parameter(TwoTensor(randn(4, 3), randn(4, 3, seed=1)))
        plain = nn.Parameter(randn(5))
        optimizer = create_optimizer(name, [param, plain], **options)
        for seed in range(3):
            param.grad = TwoTensor(randn(4, 3, seed=10 + seed), randn(4, 3, seed=20 + seed))
            set_gradients([plain], seed)
            optimizer.step()
        return param.a, param.b, plain

    torch.testing.assert_close(train(make_optimizer, sigma=0), train(make_torch_optimizer))


def test_a_rule_without_a_kernel_runs_in_plain_pytorch():
    @dataclasses.dataclass(kw_only=True)
    class SignConfig(rule_config.RuleConfig):
        rule = "sign"
        state_names = ()

        def precondition(self, grad, state, step):
            return grad.sign(), 1.0

    class LangevinSign(LangevinOptimizer):
        _config_type = SignConfig

    (param,) = make_parameters((5,))
    expected = param.detach() - 0.5
    defaults = {"weight_decay": 0, "noise_eps": 0, "seed": None, "differentiable": False}
    optimizer = LangevinSign([param], None, lr=0.25, sigma=0, **defaults)
    for _ in range(2):
        param.grad = torch.full_like(param, 3)
        optimizer.step()
    del rule_config.RULES["sign"]
    torch.testing.assert_close(param.detach(), expected)
