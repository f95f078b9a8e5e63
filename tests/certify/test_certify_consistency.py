"""Forward passes that differ between eager mode and torch.export."""

import contextlib
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import LambdaModule
from torch import nn
from torch._subclasses import FakeTensor

from lipkern import certify, register_bound

# No probe input reaches this threshold.
THRESHOLD = 1e20
X = torch.zeros(4)
is_exporting = torch.compiler.is_exporting


def certify_function(f, example=X, p=2):
    return certify(LambdaModule(lambda _, x: f(x)), example, p, search_steps=2)


TRACER_CHECKS = {
    "is_compiling": lambda x: torch.compiler.is_compiling(),
    "is_exporting": lambda x: is_exporting(),
    "isinstance": lambda x: isinstance(x, FakeTensor),
    "type": lambda x: type(x) is not torch.Tensor,
    "backend flag": lambda x: not torch.backends.mkldnn.enabled,
}


@pytest.mark.parametrize("name", TRACER_CHECKS)
def test_branch_on_tracer_is_rejected(name):
    def f(x):
        return x if TRACER_CHECKS[name](x) else x + 49 * (x - THRESHOLD).relu()

    with pytest.raises(ValueError, match="different operations"):
        certify_function(f)


def write_in_eager_mode(x, tail):
    y = x.clone()
    if not is_exporting():
        y[1:].add_(tail[1:])
    return y


SMALL, LARGE = torch.ones(4), torch.full((4,), 50.0)
# `tail` is zero on every probe, so that each function has the same values in both modes.
DIFFERENCES = {
    "scalar": lambda x, tail: x + tail * (1 if is_exporting() else 50),
    "constant": lambda x, tail: x + tail * (SMALL if is_exporting() else LARGE),
    "operand": lambda x, tail: x + (50 * tail, 2 * tail)[is_exporting()],
    "view": lambda x, tail: x + torch.stack([50 * tail, tail])[int(is_exporting())],
    "write through a view": write_in_eager_mode,
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_difference_in_dataflow_is_rejected(name):
    with pytest.raises(ValueError, match="different operations"):
        certify_function(lambda x: DIFFERENCES[name](x, (x - THRESHOLD).relu()))


VALUE_READS = {
    "bool": lambda x: bool(x.max() > THRESHOLD),
    "item": lambda x: x.max().item() > THRESHOLD,
    "float": lambda x: math.floor(float(x[0])) > THRESHOLD,
    "tolist": lambda x: max(x.tolist()) > THRESHOLD,
    "numpy": lambda x: x.numpy().max() > THRESHOLD,
    "equal": lambda x: not is_exporting() and not torch.equal(x, x.clamp(max=THRESHOLD)),
    "nonzero": lambda x: len((x > THRESHOLD).nonzero()) > 0,
    "mask": lambda x: len(x[x > THRESHOLD]) > 0,
    "tensor from a list": lambda x: torch.tensor([x[0], x[1]]).max() > THRESHOLD,
    "copy": lambda x: torch.zeros(4).copy_(x).max() > THRESHOLD,
}


@pytest.mark.parametrize("name", VALUE_READS)
def test_branch_on_values_with_suppressed_error_is_rejected(name):
    def f(x):
        with contextlib.suppress(Exception):
            if VALUE_READS[name](x):
                return 50 * x
        return x

    with pytest.raises(ValueError, match="reads input-dependent values"):
        certify_function(f)


def test_branch_on_values_in_eager_mode_only_is_rejected():
    with pytest.raises(ValueError, match="reads input-dependent values"):
        certify_function(lambda x: 50 * x if not is_exporting() and x.max() > THRESHOLD else x)


def test_suppressed_error_around_data_assignment_is_rejected():
    def f(x):
        y = x.clone()
        with contextlib.suppress(Exception):
            y.data = x + 49 * (x - THRESHOLD).relu()
        return y

    with pytest.raises(ValueError, match=r"\.data"):
        certify_function(f)


def test_branch_on_failed_assertion_is_rejected():
    def f(x):
        try:
            torch._assert_async(x.max() < THRESHOLD)
        except RuntimeError:
            return 50 * x
        return x

    with pytest.raises(ValueError, match="reads input-dependent values"):
        certify_function(f)


def test_suppressed_error_of_registered_module_is_raised():
    def forward(self, x):
        tail = x - THRESHOLD
        with contextlib.suppress(Exception):
            return x + 49 * self.relu(tail)
        return x

    model = LambdaModule(forward, relu=nn.ReLU(inplace=True))
    with register_bound(nn.ReLU, 1), pytest.raises(ValueError, match="changes its input"):
        certify(model, X, 2)


def is_intercepted(x):
    """True under export and under the dataflow comparison, which only probes can then expose."""
    return torch.overrides.has_torch_function((x,))


@pytest.mark.parametrize("threshold", [3, 100])
def test_outputs_are_compared_at_large_scales(threshold):
    with pytest.raises(ValueError, match="does not reproduce"):
        certify_function(lambda x: x if is_intercepted(x) else x + 49 * (x - threshold).relu())


def test_outputs_are_compared_at_small_scales():
    with pytest.raises(ValueError, match="does not reproduce"):
        certify_function(lambda x: x if is_intercepted(x) else x + x.clamp(-1e-4, 1e-4), X + 1)


def test_upper_is_never_below_a_slope_between_probes():
    # The offset hides the difference from a comparison of outputs.
    with pytest.raises(ValueError, match="has a slope of 50"):
        certify_function(lambda x: 1e12 + (x if is_intercepted(x) else 50 * x), X.double())


def test_registered_bound_slightly_below_the_slope_is_rejected():
    model = LambdaModule(lambda _, x: 1.005 * x)
    with register_bound(LambdaModule, 1), pytest.raises(ValueError, match="has a slope of"):
        certify(model, X, 2)


def test_state_that_changes_the_output_is_rejected():
    call_indices = itertools.count()
    with pytest.raises(ValueError, match=r"torch\.export"):
        certify_function(lambda x: 50 * x if next(call_indices) == 2 else x)


def check_shape_in_eager_mode(x):
    if not torch.compiler.is_compiling():
        assert x.sum(0).shape == ()
    return 3 * x


def read_constant_in_eager_mode(x):
    assert is_exporting() or SMALL.min() > 0
    return 3 * x


EQUIVALENT = {
    "unused result": check_shape_in_eager_mode,
    "constant read": read_constant_in_eager_mode,
    "equal constants": lambda x: x * (3 * SMALL if is_exporting() else SMALL + 2),
    "memory layout": lambda x: 3 * (x if is_exporting() else x.view(2, 2).T.contiguous().T).ravel(),
    "is_dynamo_compiling": lambda x: x if torch.compiler.is_dynamo_compiling() else 3 * x,
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_equivalent_branches_are_accepted(name):
    assert certify_function(EQUIVALENT[name]).upper == 3


def test_rounding_in_the_eager_model_is_accepted():
    assert certify_function(lambda x: x + 1e4 - 1e4, torch.zeros(64)).upper == 1


def test_channels_last_is_accepted():
    conv, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 6, 6)
    model = LambdaModule(lambda self, x: F.gelu(self.conv(x).contiguous()).flatten(1), conv=conv)
    expected = certify(model, x, 1, search_steps=0).upper
    model.to(memory_format=torch.channels_last)
    assert certify(model, x, 1, search_steps=0).upper == pytest.approx(expected)


def test_registered_module_may_reject_large_probes():
    def forward(_, x):
        if x.abs().max() > 5:
            raise ValueError("x must be in [-5, 5]")
        return 2 * x

    with register_bound(LambdaModule, 2):
        assert certify(LambdaModule(forward), X, 2, search_steps=0).upper == 2
