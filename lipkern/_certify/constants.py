"""Lets a model read the values of constants while torch.export traces it on fake tensors.

A wrong value cannot cause a wrong bound, because the graph is compared with eager mode afterwards.
"""

from collections.abc import Callable
from typing import Any, override
from unittest import mock

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._utils.compat import (
    FakeTensor,
    disable_dispatch_modes,
    disable_torch_function,
    is_abstract,
    tree_map_only,
)
from .reader import get_tensors, is_float


class ExportRoot(nn.Module):
    """The module to export. Given the model itself, torch.export would skip some of its hooks."""

    def __init__(self, model: nn.Module, inputs: tuple[Any, ...]) -> None:
        super().__init__()
        self.model = model
        real_constants = self._list_constants(inputs)
        # A closure, because torch.export replaces the tensors in a module's attributes.
        self._get_real_constants = lambda: real_constants

    def _list_constants(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        return [
            *(x for _, x in self.named_parameters(remove_duplicate=False)),
            *(x for _, x in self.named_buffers(remove_duplicate=False)),
            *(x for x in get_tensors(inputs) if not is_float(x)),
        ]

    @override
    def forward(self, *inputs: Any) -> Any:
        pairs = zip(self._list_constants(inputs), self._get_real_constants(), strict=True)
        # A fake tensor's own `tolist` bypasses the evaluator, and its `as_subclass`, which
        # torchvision's `ToImage` calls, raises.
        patch = mock.patch.multiple(FakeTensor, tolist=Tensor.tolist, as_subclass=lambda x, _: x)
        with patch, _ConstantEvaluator(dict(pairs)):
            return self.model(*inputs)


class _ConstantEvaluator(TorchFunctionMode):
    """Repeats on real tensors each call whose arguments do not depend on the model's input."""

    def __init__(self, values: dict[Tensor, Tensor]) -> None:
        super().__init__()
        self._values = WeakTensorKeyDictionary(values)

    def _get_value(self, x: Tensor) -> Tensor | None:
        return self._values.get(x) if is_abstract(x) else x

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        index = _get_template_index(name)
        operands = get_tensors(([x for i, x in enumerate(args) if i != index], kwargs))
        if any(self._get_value(x) is None for x in operands):
            return func(*args, **kwargs)
        if operands:
            value = self._evaluate(func, args, kwargs)
            # Properties are left to the fake tensor, whose `device` the tracer itself reads.
            if name != "__get__" and value is not None and not get_tensors(value):
                return value
        result = func(*args, **kwargs)
        if results := get_tensors(result):
            value = value if operands else self._evaluate(func, args, kwargs)
            if any(map(_has_symbolic_shape, results)):  # such as `nonzero`
                return value
            self._values.update(zip(results, get_tensors(value), strict=True))
        return result

    def _evaluate(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        def get_real_tensor(x: Tensor) -> Tensor:
            value = self._get_value(x)
            return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if value is None else value

        with disable_torch_function(), disable_dispatch_modes():
            args, kwargs = tree_map_only(Tensor, get_real_tensor, (args, kwargs))
            return func(*args, **kwargs)


def _get_template_index(name: str) -> int | None:
    """The index of the argument whose values the function `name` ignores, if there is one."""
    if name.startswith("new_") or name.endswith("_like"):
        return 0
    return 1 if name == "to" or name.endswith("_as") else None


def _has_symbolic_shape(x: Tensor) -> bool:
    return any(isinstance(size, torch.SymInt) for size in x.shape)
