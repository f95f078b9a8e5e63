"""User-registered bounds, and the placeholder operation that replaces their modules in a graph."""

import contextlib
import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils.hooks import RemovableHandle

from .._utils.compat import get_version, tree_leaves, tree_map_only
from .locations import ModuleLocator

type _Mode = Literal["eager", "record", "placeholder"]
type Bound = float | Callable[[Any, float, torch.Size], float | Tensor]

_registered_bounds: OrderedDict[int, tuple[type[nn.Module], Bound]] = OrderedDict()


def register_bound(module_type: type[nn.Module], bound: Bound) -> RemovableHandle:
    """Registers the Lipschitz constant of a module class, whose `forward` is then not traced.

    Args:
        module_type: a class whose `forward` maps one tensor to a new one. Subclasses are not
            covered, since they may compute something else.
        bound: a number that holds for every `p`, or a function `(module, p, input_shape)` that
            returns one. It is assumed correct unless the search finds a larger slope.

    Returns:
        A handle whose `remove()` unregisters the bound. It is also a context manager.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"module_type must be a subclass of nn.Module, got {module_type!r}")
    if not callable(bound):
        _validate_bound(bound, module_type.__name__)
    handle = RemovableHandle(_registered_bounds)
    _registered_bounds[handle.id] = (module_type, bound)
    return handle


def _validate_bound(bound: Any, type_name: str) -> float:
    value = bound.item() if isinstance(bound, Tensor) and bound.numel() == 1 else bound
    if isinstance(value, (str, Tensor)) or not hasattr(value, "__float__"):
        raise TypeError(f"the bound for {type_name} must be one number, got {bound!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"the bound for {type_name} must be finite and not negative, got {value}")
    return float(value)


# These are traced as parts that have no bound on their own: a quotient, and comparisons.
MONOTONE_ACTIVATIONS = (nn.Softsign, nn.Softshrink)
for _activation in MONOTONE_ACTIVATIONS:
    register_bound(_activation, 1.0)


@dataclasses.dataclass
class RegisteredCall:
    """One call of a registered module."""

    module: nn.Module
    registered: Bound
    forward: Callable[[Tensor], Tensor]
    example: Tensor
    result: Tensor

    def get_bound(self, p: float) -> float:
        bound = self.registered
        value = bound(self.module, p, self.example.shape) if callable(bound) else bound
        return _validate_bound(value, type(self.module).__name__)

    def __call__(self, input: Tensor) -> Tensor:
        """Runs the module on its own device and in its own precision."""
        return self.forward(input.to(self.example)).to(input)


@torch.library.custom_op("lipkern_certify::registered", mutates_args=())
def _placeholder_op(input: Tensor, call: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    return input.new_zeros(shape, dtype=dtype)  # only its position in the dataflow matters


@_placeholder_op.register_fake
def _make_fake_result(input: Tensor, call: int, shape: list[int], dtype: torch.dtype) -> Tensor:
    return input.new_empty(shape, dtype=dtype)


class CallRecorder:
    """Records the calls of an isolated model's registered modules, or replaces them."""

    def __init__(self, model: nn.Module, locator: ModuleLocator) -> None:
        self.calls: list[RegisteredCall] = []
        self._model, self._locator = model, locator
        self._mode: _Mode = "eager"
        self._call_count = 0
        self._error: ValueError | None = None

    @contextlib.contextmanager
    def intercept_calls(self, mode: _Mode) -> Iterator[None]:
        bounds = dict(_registered_bounds.values())
        self._mode, self._call_count = mode, 0
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():
                bound = bounds.get(type_before_parametrizations(module))
                # A bound is for the class's `forward`, so one that the instance replaces is traced.
                if bound is not None and "forward" not in vars(module):
                    forward = functools.partial(self._intercept, module, module.forward, bound)
                    stack.enter_context(mock.patch.object(module, "forward", forward))
            yield
        if self._error:  # The model caught it.
            raise self._error

    def _reject(self, module: nn.Module, reason: str) -> NoReturn:
        self._error = self._locator.get_location(module).make_error("a registered module", reason)
        raise self._error

    def _intercept(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        bound: Bound,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._mode == "eager":
            return forward(*args, **kwargs)
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if len(tensors) != 1:
            self._reject(module, f"it takes {len(tensors)} tensors, not one")
        if self._mode == "placeholder":
            index, result = self._call_count, self.calls[self._call_count].result
            self._call_count += 1
            return _placeholder_op(tensors[0], index, list(result.shape), result.dtype)

        def run(x: Tensor) -> Tensor:
            new_args, new_kwargs = tree_map_only(Tensor, lambda _: x, (args, kwargs))
            with mock.patch.object(self, "_mode", "eager"):  # The bound covers the submodules.
                return forward(*new_args, **new_kwargs)

        x = tensors[0].clone()
        version, result = get_version(x), run(x)
        if not isinstance(result, Tensor):
            self._reject(module, "it does not return one tensor")
        if get_version(x) != version or result.untyped_storage() is x.untyped_storage():
            self._reject(module, "it changes its input or returns a view")
        self.calls.append(RegisteredCall(module, bound, run, x, result))
        return result
