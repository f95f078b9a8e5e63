"""No Triton kernel branches on a value that its lanes may disagree on.

With fused multiply-add, a sum across lanes rounds each lane's own product differently from the
others'. A branch on such a sum can send only some lanes to a barrier.
"""

import ast
import functools
import types
from pathlib import Path

import pytest
import torch

import lipkern

REDUCTIONS = ("tl.sum", "tl.cumsum", "tl.reduce", "tl.associative_scan")


@functools.cache
def parse_functions():
    paths = (Path(lipkern.__file__).parent / "_backends" / "triton").glob("*.py")
    return {
        (path.stem, node.name): node
        for path in paths
        for node in ast.parse(path.read_text()).body
        if isinstance(node, ast.FunctionDef)
        and any("triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    }


def resolve_function(module, name):
    """The key in `parse_functions` of what `module` calls by `name`, or None."""
    keys = [key for key in parse_functions() if key[1] == name]
    return (module, name) if (module, name) in keys else next(iter(keys), None)


@functools.cache
def trace_sums(key, tainted_parameters=frozenset()):
    """Whether the function's result depends on a sum, and whether any branch in it does."""
    function, tainted_names, has_branch = parse_functions()[key], set(tainted_parameters), False

    def is_tainted(node):
        nonlocal has_branch
        if isinstance(node, ast.Name):
            return node.id in tainted_names
        if isinstance(node, ast.Attribute) and node.attr == "dtype":
            return False
        if isinstance(node, ast.Call) and (
            callee := resolve_function(key[0], ast.unparse(node.func))
        ):
            pairs = zip(parse_functions()[callee].args.args, node.args, strict=False)
            names = frozenset(parameter.arg for parameter, value in pairs if is_tainted(value))
            is_result_tainted, has_callee_branch = trace_sums(callee, names)
            has_branch |= has_callee_branch
            return is_result_tainted
        is_sum = isinstance(node, ast.Call) and ast.unparse(node.func) in REDUCTIONS
        return any([is_sum, *map(is_tainted, ast.iter_child_nodes(node))])

    is_result_tainted, previous_count = False, -1
    while previous_count < len(tainted_names):
        previous_count = len(tainted_names)
        for node in ast.walk(function):
            match node:
                case (
                    ast.Assign(targets=[target])
                    | ast.AugAssign(target=target)
                    | ast.AnnAssign(target=target)
                ):
                    if is_tainted(node.value):
                        tainted_names |= {x.id for x in ast.walk(target) if isinstance(x, ast.Name)}
                case ast.If(test=condition) | ast.While(test=condition) | ast.For(iter=condition):
                    if is_tainted(condition):
                        has_branch = True
                case ast.Return(value=ast.expr() as value):
                    is_result_tainted |= is_tainted(value)
                case ast.Expr(value=value):
                    is_tainted(value)
    return is_result_tainted, has_branch


def test_exactly_the_kernels_that_branch_on_a_sum_are_compiled_without_fusion():
    pytest.importorskip("triton")
    from lipkern._backends.triton.lanczos import get_compile_options

    branching, unfused = set(), set()
    for key, function in parse_functions().items():
        if [x.arg for x in function.args.args[:3]] != ["table", "programs", "workspace"]:
            continue
        if trace_sums(key)[1]:
            branching.add(function.name)
        kernel = types.SimpleNamespace(__name__=function.name)
        if not get_compile_options(kernel, torch.float32)["enable_fp_fusion"]:
            unfused.add(function.name)
    assert "evaluate_search" in branching
    assert unfused == branching
