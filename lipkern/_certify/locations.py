"""Names the module that an operation or an error belongs to."""

import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

from torch import nn

from .._utils.compat import get_children, unwrap_module


class ModuleLocation(NamedTuple):
    """The innermost module that was running."""

    name: str
    type_name: str

    def make_error(self, operation: str, reason: object) -> ValueError:
        module = f"module '{self.name}'" if self.name else "the model's own forward"
        return ValueError(f"cannot certify {operation} in {module} ({self.type_name}): {reason}")


class ModuleLocator:
    """A module has the name of its wrapper, so wrapping a model does not rename its layers."""

    def __init__(self, model: nn.Module) -> None:
        # The key is the id of a module's `__dict__`, which torch.export's proxies share.
        self._locations: dict[int, ModuleLocation] = {}
        self._add_module(model, "")
        self.root = self.get_location(model)

    def _add_module(self, module: nn.Module, name: str) -> None:
        inner = unwrap_module(module)
        self._locations[id(vars(module))] = ModuleLocation(name, type(inner).__name__)
        for key, child in get_children(module).items():
            if child is not None and id(vars(child)) not in self._locations:
                is_wrapped = unwrap_module(child) is inner
                self._add_module(child, name if is_wrapped else f"{name}.{key}".lstrip("."))

    def get_location(self, module: nn.Module) -> ModuleLocation:
        return self._locations[id(vars(module))]

    def find_in_frames(self, frames: Iterable[tuple[FrameType, int]]) -> ModuleLocation:
        """The module of the first frame that is a method call on one of the model's modules."""
        for frame, _ in frames:
            owner = frame.f_locals.get("self")
            if isinstance(owner, nn.Module) and id(vars(owner)) in self._locations:
                return self.get_location(owner)
        return self.root

    def make_tracing_error(self, error: Exception) -> ValueError:
        """Names the module that raised `error`."""
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        summary = (str(error).strip() or type(error).__name__).splitlines()[0]
        return self.find_in_frames(frames).make_error(
            "the computation",
            f"torch.export cannot trace it: {summary}\nIf you can prove a bound for the module, "
            "register it with register_bound",
        )
