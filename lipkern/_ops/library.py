"""Registration with torch's dispatcher."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._utils.compat import tree_leaves, tree_map

_LIBRARY = torch.library.Library("lipkern", "DEF")


def define_op(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any] = lambda *_: None,
    synchronizes: bool = False,
) -> Any:
    """Registers one kernel for all devices, and returns the op."""
    tags = [torch.Tag.pt2_compliant_tag] + [torch.Tag.cudagraph_unsafe] * synchronizes
    name = _LIBRARY.define(schema, tags=tags)
    op = getattr(torch.ops.lipkern, name).default
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(op, functools.partial(_call_fake, fake), lib=_LIBRARY)
    torch.library.register_vmap(op, functools.partial(_loop_over_batch, op), lib=_LIBRARY)
    if name.endswith("_"):  # Like an optimiser's update, these are not recorded by autograd.
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    return op


def _call_fake(fake: Callable[..., Any], *arguments: Any) -> Any:
    """One meta tensor sends a whole call here, which would silently skip the real weights."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    weights = next((argument for argument in arguments if isinstance(argument, list)), [])
    if any(t.is_meta for t in tensors) and not all(weight.is_meta for weight in weights):
        raise ValueError("a tensor is on the meta device, but the weights are not all there")
    return fake(*arguments)


def _loop_over_batch(op: Any, info: Any, dims: Any, *arguments: Any) -> tuple[Any, Any]:
    def select_sample(index: int) -> Any:
        return tree_map(lambda x, dim: x if dim is None else x.select(dim, index), arguments, dims)

    results = [op(*select_sample(index)) for index in range(info.batch_size)]
    if results[0] is None:
        return None, None
    return tree_map(lambda *samples: torch.stack(samples), *results), 0
