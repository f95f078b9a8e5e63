"""Reports the events that settle which weights a training starts from: loads and the first step."""

import contextlib
import functools
import weakref
from collections.abc import Iterable
from typing import Any, override

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._utils.compat import disable_dynamo

_LISTENERS: dict[int, weakref.ref[Any]] = {}


def notify_step(optimizer: Any, *_: Any) -> None:
    """Runs before the `step()` of every optimiser, since a constraint need not be attached."""
    if _LISTENERS:
        _notify_listeners(optimizer)


@disable_dynamo
def _notify_listeners(optimizer: Any) -> None:
    for reference in list(_LISTENERS.values()):
        if listener := reference():
            listener.handle_step(optimizer)


@functools.cache
def _install_step_hook() -> None:
    """The hook is never removed, since torch raises if that happens while it runs its hooks."""
    register_optimizer_step_pre_hook(notify_step)


class _LoadHook:
    def __init__(self, listener: Any) -> None:
        self._reference = weakref.ref(listener)

    def __call__(self, module: nn.Module, _: Any) -> None:
        if listener := self._reference():
            listener.handle_load(module)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a function that does nothing, and needs no lipkern."""
        return getattr, (contextlib.nullcontext, "__exit__")


class StartWatcher:
    """Calls a listener's `handle_step` and `handle_load`, and does not keep it alive."""

    def __init__(self) -> None:
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def watch(self, listener: Any, modules: Iterable[nn.Module]) -> None:
        """Adds `modules`. In a copy of this watcher, it also restores the hooks of earlier ones."""
        _install_step_hook()
        _LISTENERS[id(self)] = weakref.ref(listener)
        hook = _LoadHook(listener)
        for handle in self._handles.values():
            if (hooks := handle.hooks_dict_ref()) is not None:
                hooks[handle.id] = hook
        for module in modules:
            if module not in self._handles:
                self._handles[module] = module.register_load_state_dict_post_hook(hook)

    def close(self) -> None:
        _LISTENERS.pop(id(self), None)
        while self._handles:
            self._handles.popitem()[1].remove()

    __del__ = close
