"""`lipkern::group_sort`, and the choice of an implementation for each way of running a model."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._backends.group_sort import check_groups, permute_groups
from .._backends.reference import group_sort as reference
from .._utils.compat import needs_plain_ops
from .library import define_op

_IS_TRACED_AS_ONE_OP = ContextVar("is_traced_as_one_op", default=False)


def _sort(x: Tensor, group_size: int, dim: int) -> Tensor:
    return permute_groups(x, x, group_size, check_groups(x, group_size, dim), False)


class _Permute(torch.autograd.Function):
    """Linear in `values`, and its adjoint is its inverse. `keys` is saved as it is."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, keys: Tensor, options: tuple[int, int, bool]) -> Tensor:
        ctx.save_for_backward(keys)
        ctx.options = options
        return permute_groups(keys, values, *options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        size, dim, inverse = ctx.options
        return _permute(ctx.saved_tensors[0], grad, size, dim, not inverse), None, None


def _permute(keys: Tensor, values: Tensor, size: int, dim: int, inverse: bool) -> Tensor:
    if needs_plain_ops(values):
        return reference.permute_groups(keys, values, size, dim, inverse)
    if values.requires_grad and torch.is_grad_enabled():
        return _Permute.apply(values, keys, (size, dim, inverse))
    return permute_groups(keys, values, size, dim, inverse)


def _save_context(ctx: Any, inputs: tuple[Tensor, int, int], output: Tensor) -> None:
    x, size, dim = inputs
    ctx.save_for_backward(x)
    ctx.options = size, dim % x.dim(), False


_op = define_op(
    "group_sort(Tensor x, int group_size, int dim) -> Tensor",
    _sort,
    lambda x, *_: torch.empty_like(x),
)
torch.library.register_autograd(_op, _Permute.backward, setup_context=_save_context)


@contextlib.contextmanager
def trace_as_one_op() -> Iterator[None]:
    """Makes this thread's tracers record `lipkern::group_sort`, which `certify` has a rule for."""
    token = _IS_TRACED_AS_ONE_OP.set(True)
    try:
        yield
    finally:
        _IS_TRACED_AS_ONE_OP.reset(token)


def sort_groups(x: Tensor, size: int, dim: int) -> Tensor:
    """Tracers record standard operators, so that an exported model runs without lipkern."""
    dim = check_groups(x, size, dim)
    if not torch.compiler.is_dynamo_compiling() and _IS_TRACED_AS_ONE_OP.get():
        return _op(x, size, dim)
    return _permute(x, x, size, dim, False)
