"""GroupSort against torch.sort."""

import math
import operator
import subprocess
import sys

import pytest
import torch
from support import LAYOUTS, assert_same, every_dtype, every_layout, randn, use_threads
from torch.fx.experimental.proxy_tensor import make_fx

from lipkern.nn import GroupSort


def sort_with_torch(x, size, dim):
    dim %= x.dim()
    return x.unflatten(dim, (-1, size)).sort(dim=dim + 1, stable=True).values.flatten(dim, dim + 1)


def assert_matches_torch(x, size, dim, grad_layout=torch.clone):
    x = x.requires_grad_()
    grad = grad_layout(randn(*x.shape, seed=1, device=x.device, dtype=x.dtype))
    actual, expected = GroupSort(size, dim)(x), sort_with_torch(x, size, dim)
    assert_same(actual, expected)
    assert_same(*(torch.autograd.grad(y, x, grad)[0] for y in (actual, expected)))


@every_dtype
@pytest.mark.parametrize("size", [1, 2, 3, 4, 132])
def test_values_and_gradients_with_ties_and_nan(device, dtype, size):
    for shape, dim in [((5, 132), 1), ((3, 132, 19), 1), ((132, 2), -2)]:
        x = (randn(*shape, device=device, dtype=dtype) * 2).round()
        x.view(-1)[::7], x.view(-1)[::11], x.view(-1)[3::13] = math.nan, math.inf, -math.inf
        assert_matches_torch(x, size, dim)


@every_layout
@pytest.mark.parametrize("size", [2, 4])
def test_any_layout_of_input_and_gradient(device, layout, size):
    x = randn(3, 8, 5, 4, device=device)
    for dim in (1, 3):
        assert_matches_torch(layout(x), size, dim)
        assert_matches_torch(x.clone(), size, dim, layout)
    output = GroupSort(size)(LAYOUTS["channels_last"](x))
    assert output.is_contiguous(memory_format=torch.channels_last)


def test_threads_split_groups_anywhere():
    with use_threads(3):
        assert_matches_torch(randn(7, 22, 1001), 2, 1)
        assert_matches_torch(randn(7, 20_002), 2, 1)


def test_empty_and_integer_inputs():
    assert_matches_torch(randn(0, 4), 2, 1)
    assert GroupSort()(torch.tensor([[2, 1]])).tolist() == [[1, 2]]


@pytest.mark.parametrize("size", [2, 3])
def test_higher_forward_and_batched_derivatives(size):
    x, module = randn(2, 6, dtype=torch.float64).requires_grad_(), GroupSort(size)
    assert torch.autograd.gradcheck(module, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: module(x) ** 3, x)
    expected = torch.func.jacrev(lambda x: sort_with_torch(x, size, 1))(x)
    assert_same(torch.func.jacrev(module)(x), expected)


@pytest.mark.parametrize("size", [2, 3])
def test_compilation_export_and_tracing(size):
    x, module = randn(4, 6).requires_grad_(), GroupSort(size)
    torch.library.opcheck(torch.ops.lipkern.group_sort, (x, size, -1))
    variants = [
        torch.fx.symbolic_trace(module),
        torch.compile(module, fullgraph=True, backend="aot_eager"),
        torch.export.export(module, (x,)).module(),
    ]
    y = randn(4, 6, seed=3).requires_grad_()
    for variant in variants:
        outputs = variant(y), sort_with_torch(y, size, 1)
        assert_same(*outputs)
        assert_same(*(torch.autograd.grad(output, y, x)[0] for output in outputs))


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strict", [False, True])
def test_export_has_only_operators_that_onnx_supports(size, strict):
    batch_size = torch.export.Dim("batch_size")
    program = torch.export.export(
        GroupSort(size), (randn(4, 6),), dynamic_shapes=[{0: batch_size}], strict=strict
    )
    ops = [node.target for node in program.graph.nodes if node.op == "call_function"]
    assert {op.namespace for op in ops if op is not operator.getitem} == {"aten"}
    assert torch.ops.aten.argsort.stable not in ops
    x = (randn(9, 6) * 2).round()
    x.view(-1)[::7], x.view(-1)[::11] = math.nan, math.inf
    assert_same(program.module()(x), sort_with_torch(x, size, 1))


@pytest.mark.parametrize("size", [2, 3])
def test_make_fx_records_only_standard_operators(size):
    graph_module, x = make_fx(GroupSort(size))(randn(4, 6)), randn(4, 6, seed=1)
    assert "lipkern" not in graph_module.code
    assert_same(graph_module(x), sort_with_torch(x, size, 1))


@pytest.mark.extended
def test_saved_program_runs_without_lipkern(tmp_path):
    model, x = torch.nn.Sequential(GroupSort(2), GroupSort(3)), randn(4, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    torch.save((x, model(x)), tmp_path / "sample.pt")
    script = (
        "import sys, torch; sys.modules['lipkern'] = None; x, y = torch.load('sample.pt'); "
        "assert torch.export.load('model.pt2').module()(x).equal(y)"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"group_size=2 features along dim=1.*\(2, 3\)"):
        GroupSort()(randn(2, 3))
    with pytest.raises(ValueError, match=r"dim=1, but its input has shape \(4,\)"):
        GroupSort()(randn(4))
    with pytest.raises(ValueError, match="group_size must be positive"):
        GroupSort(0)
    with pytest.raises(TypeError, match="group_size must be an int"):
        GroupSort(2.0)
