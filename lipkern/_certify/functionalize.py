"""Rewrites an exported program's in-place operations as pure ones."""

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from .._utils.compat import OpOverload
from .reader import bind_arguments

# These write to no argument and return new memory. A schema cannot tell: those of `dropout`,
# `type_as` and `batch_norm` in training mode declare no alias and no write.
_ALLOCATING_OPS = {
    *("linear", "conv1d", "conv2d", "conv3d", "conv_transpose2d", "batch_norm", "group_sort"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "mean", "cat", "maximum", "minimum"),
    *("add", "sub", "mul", "relu", "leaky_relu", "hardtanh", "gelu", "silu", "tanh", "sigmoid"),
}
_ALIASING_OPS = {"view", "reshape", "flatten", "alias"}


def functionalize_program(program: ExportedProgram) -> ExportedProgram:
    """May modify and return `program`."""
    nodes = [node for node in program.graph.nodes if node.op not in ("placeholder", "output")]
    if not all(map(_is_simple, nodes)):
        # With no decompositions this only rewrites in-place operations, also those on views, as
        # pure ones, and inlines no_grad and autocast blocks. It is slower than the export itself.
        return program.run_decompositions({})
    for node in nodes:
        if (name := _get_name(node)).endswith("_"):
            overload = str(node.target).rpartition(".")[2]
            node.target = getattr(getattr(torch.ops.aten, name[:-1]), overload)
    program.graph_module.recompile()
    return program


def _get_name(node: fx.Node) -> str:
    op = node.target
    if isinstance(op, OpOverload) and op.namespace in ("aten", "lipkern"):
        return op.overloadpacket.__name__
    return ""


def _allocates(node: fx.Node) -> bool:
    """Whether its result shares no memory with another, once in-place operations are pure."""
    return _get_name(node).removesuffix("_") in _ALLOCATING_OPS


def _is_simple(node: fx.Node) -> bool:
    """Whether it is pure, or writes to a tensor that has no other name and no later reader."""
    name = _get_name(node)
    if name in _ALIASING_OPS:
        return True
    if not (isinstance(node.target, OpOverload) and _allocates(node)):
        return False
    arguments = bind_arguments(node.target, node.args, node.kwargs)
    if arguments.get("training") or "out" in arguments:
        return False
    if not name.endswith("_"):
        return True
    written = arguments["self"]
    values = [operand.meta.get("val") for operand in node.all_input_nodes]
    return (
        _allocates(written)
        and all(user is node or (user < node and _allocates(user)) for user in written.users)
        and all(isinstance(x, Tensor) for x in values)
        and len({getattr(x, "dtype", None) for x in values}) == 1  # A pure one would promote.
    )
