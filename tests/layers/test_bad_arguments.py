"""A bad argument is an error at once, which names it."""

import pytest
import torch
from oracles import compute_true_norm
from support import INF, assert_unchanged, randn
from torch import nn

from lipkern import Constraint, Weight, operator_norm, operator_norms, project_, register_layer

BAD_OPTIONS = {
    "stride": [0, 1.5, None, (), (1, 0)],
    "dilation": [-1, "1"],
    "padding": [-1, "full", None],
    "output_padding": [-1],
    "groups": [0, (1, 1), True],
    "padding_mode": ["zero", None],
}
BAD_CAPS = [None, "1", 0, float("nan"), True, 1j, torch.ones(3), [None]]
BAD_NORMS = [None, "2", 3, (2, 1), (2, 2), "nuc", torch.ones(2)]
BAD_SIZES = ["88", 8.0, (8.0, 8.0), (8,) * 3, 0, (None, None), True]
CONV = nn.Conv2d(1, 1, 3)
CALLS = {
    Weight: (
        {"name": "w"},
        {
            "name": [None, 3],
            "transposed": [None, "no"],
            "blocks": [None, 3, 1.5, "qkv", {"a"}, [1, 2], [""], [[]], ["a", "a"], {"a": 0}],
            "convolution": [True, "stride", ["stride"], {1: 1}]
            + [{name: value} for name, values in BAD_OPTIONS.items() for value in values],
        },
    ),
    register_layer: (
        {"module_type": type("Layer", (nn.Module,), {}), "weights": "w"},
        {"module_type": [None, CONV, int], "weights": [None, 3, [None], {"w"}, ["w", "w"]]},
    ),
    Constraint: (
        {"model": CONV, "max_norm": 1.0, "p": 1},
        {
            "model": [None, nn.Linear],
            "max_norm": [*BAD_CAPS, {"": "1"}, {None: 1.0}],
            "p": BAD_NORMS,
            "method": [None, "clip", ["nearest"]],
            "relative": [None, "no", 1.5],
            "iterations": [None, 1.5, 0],
            "tolerance": [None, "1", 0],
            "process_group": [0],
        },
    ),
    operator_norm: (
        {"layer": CONV, "p": 1},
        {"layer": [None, "w", [CONV]], "p": BAD_NORMS, "input_size": BAD_SIZES},
    ),
    operator_norms: (
        {"layers": [CONV], "p": 1},
        {"p": BAD_NORMS, "input_sizes": [8.0, [], iter([8])]},
    ),
    project_: (
        {"layers": [CONV], "max_norm": 0.01, "p": 1},
        {"max_norm": BAD_CAPS, "p": BAD_NORMS, "method": [None, ["nearest"]]},
    ),
}


@pytest.mark.parametrize(
    ("function", "name"), [(function, name) for function in CALLS for name in CALLS[function][1]]
)
def test_the_error_names_the_argument(function, name):
    arguments, bad_values = CALLS[function]
    pattern = name.removesuffix("s") if name == "input_sizes" else rf"\b{name}\b"
    for value in bad_values[name]:
        with assert_unchanged(CONV), pytest.raises((TypeError, ValueError), match=pattern):
            function(**arguments | {name: value})


def test_an_error_of_the_forward_pass_names_example_input():
    with pytest.raises(RuntimeError, match="example_input"):
        Constraint(CONV, 1.0, 2, example_input=randn(1, 2, 5, 5))


def test_options_of_a_weight_that_conflict():
    with pytest.raises(ValueError, match="padding_mode"):
        Weight("w", transposed=True, convolution={"padding_mode": "reflect"})
    with pytest.raises(ValueError, match="blocks"):
        Weight("w", blocks=("a", "b"), convolution={})


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up_proj, self.router = nn.Parameter(randn(4, 6, 3)), nn.Parameter(randn(4, 3))


@pytest.mark.parametrize("key", ["0.gate_up_proj", "*.gate_up_proj", "*_proj"])
def test_a_named_parameter_of_three_axes_is_an_error(key):
    model = nn.Sequential(Experts(), nn.Linear(3, 3))
    message = r"'0\.gate_up_proj' has shape \(4, 6, 3\).*register_layer.*project_\(list"
    with pytest.raises(ValueError, match=message):
        Constraint(model, {key: 3.0}, INF)
    model[0].requires_grad_(False)
    constraint = Constraint(model, {key: 3.0, "1": 3.0, "0.router": None}, INF)
    constraint.project()
    model[0].gate_up_proj.requires_grad_()
    with assert_unchanged(model), pytest.raises(ValueError, match=message):
        constraint.project()


@pytest.mark.parametrize("p", [1, 2, INF])
def test_the_remedy_in_that_error_caps_each_expert(p):
    stack = Experts().gate_up_proj
    project_(list(stack), 0.5, p)
    assert [compute_true_norm(matrix, p) for matrix in stack] == pytest.approx([0.5] * 4, rel=1e-4)


def test_a_linear_layer_with_a_stack_as_its_weight_is_an_error():
    layer = nn.Linear(3, 6)
    layer.weight = Experts().gate_up_proj
    for call in (lambda: Constraint(layer, 1.0, 2), lambda: operator_norm(layer, 2)):
        with pytest.raises(ValueError, match=r"weight' has shape \(4, 6, 3\)"):
            call()


def test_the_warning_advises_a_cap_only_for_matrices():
    with pytest.warns(UserWarning, match="cannot cap") as caught:
        Constraint(nn.Sequential(Experts(), nn.Linear(3, 3)), 1.0, 1)
    matrices, stacks = str(caught[0].message).split("three or more axes")
    assert "'0.router'" in matrices and "with a cap" in matrices and "gate_up" not in matrices
    assert "'0.gate_up_proj'" in stacks and "with a cap" not in stacks
