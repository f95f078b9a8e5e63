"""Reports the events that settle which weights a training starts from: loads and the first step."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, override

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._utils.compat import disable_dynamo

_STEP_CALLBACKS: dict[int, weakref.WeakMethod[Callable[[Any], None]]] = {}


def notify_step(optimizer: Any, *_: Any) -> None:
    """Runs before the `step()` of every optimiser, since a constraint need not be attached."""
    if _STEP_CALLBACKS:
        _run_step_callbacks(optimizer)


@disable_dynamo
def _run_step_callbacks(optimizer: Any) -> None:
    for reference in list(_STEP_CALLBACKS.values()):
        if callback := reference():
            callback(optimizer)


@functools.cache
def _install_step_hook() -> None:
    """The hook is never removed, since torch raises if that happens while it runs its hooks."""
    register_optimizer_step_pre_hook(notify_step)


class _LoadHook:
    def __init__(self, callback: Callable[[nn.Module], None]) -> None:
        self._reference = weakref.WeakMethod(callback)

    def __call__(self, module: nn.Module, _: Any) -> None:
        if callback := self._reference():
            callback(module)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """A copied or pickled model gets a function that does nothing, and needs no lipkern."""
        return getattr, (contextlib.nullcontext, "__exit__")


class StartWatcher:
    """Its callbacks are bound methods, and it does not keep their object alive."""

    def __init__(self) -> None:
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def watch_steps(self, callback: Callable[[Any], None]) -> None:
        _install_step_hook()
        _STEP_CALLBACKS[id(self)] = weakref.WeakMethod(callback)

    def watch_loads(
        self, modules: Iterable[nn.Module], callback: Callable[[nn.Module], None]
    ) -> None:
        """Adds `modules`. In a copy of this watcher, it also restores the hooks of earlier ones."""
        hook = _LoadHook(callback)
        for handle in self._handles.values():
            if (hooks := handle.hooks_dict_ref()) is not None:
                hooks[handle.id] = hook
        for module in modules:
            if module not in self._handles:
                self._handles[module] = module.register_load_state_dict_post_hook(hook)

    def close(self) -> None:
        _STEP_CALLBACKS.pop(id(self), None)
        while self._handles:
            self._handles.popitem()[1].remove()

    __del__ = close
