"""Runs a projection at the end of an optimiser's `step()`, however that optimiser is wrapped."""

import types
from collections import OrderedDict
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from .._plan.projection import AttachedProjection
from .._utils.compat import ends_with_step_hooks

# Their wrappers only decide whether the optimiser inside steps, and write no weight.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")


def attach_projection(optimizer: Any, projection: AttachedProjection) -> RemovableHandle:
    inner = _list_inner_optimizers(optimizer)
    is_optimizer = isinstance(optimizer, Optimizer) or hasattr(optimizer, "param_groups") or inner
    has_step = callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "__dict__")
    if not (is_optimizer and has_step) or isinstance(optimizer, LRScheduler):
        raise TypeError(
            f"expected a torch.optim.Optimizer or a wrapper of one, got {type(optimizer).__name__}"
        )
    for each in (optimizer, *inner):
        has_modes = all(callable(getattr(type(each), name, None)) for name in ("train", "eval"))
        if has_modes and not _is_framework_wrapper(each):
            raise TypeError(
                f"{type(each).__name__} replaces the weights in train() and eval(), as "
                "schedule-free optimisers do, with iterates that no projection reaches, so the "
                "caps cannot hold. Use an optimiser that keeps one set of weights"
            )

    target = optimizer
    while _is_framework_wrapper(target):
        target = target.optimizer
    if not ends_with_step_hooks(target) or _list_inner_optimizers(target):
        return _wrap_step(optimizer, inner, projection)
    register = getattr(target, "_register_projection", None)
    return (register and register(projection)) or target.register_step_post_hook(
        lambda stepped, *_: projection.run(_get_found_inf(stepped))
    )


def _is_framework_wrapper(optimizer: Any) -> bool:
    module = getattr(getattr(type(optimizer), "step", None), "__module__", None) or ""
    return module.partition(".")[0] in _FRAMEWORKS and hasattr(optimizer, "optimizer")


def _list_inner_optimizers(optimizer: Any) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:
        for value in getattr(outer, "__dict__", {}).values():
            if isinstance(value, Optimizer) and not any(value is known for known in found):
                found.append(value)
    return found[1:]


def _get_found_inf(optimizer: Any) -> Tensor | None:
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf if isinstance(found_inf, Tensor) else None


def _wrap_step(
    optimizer: Any, inner: list[Optimizer], projection: AttachedProjection
) -> RemovableHandle:
    """Replaces the instance's `step`. An inner optimiser that is stepped directly projects too."""
    attached: OrderedDict[int, AttachedProjection] = OrderedDict()
    handle = RemovableHandle(attached)
    attached[handle.id] = projection
    original, depth = optimizer.step, 0

    def project_after(stepped: Any, *_: Any) -> None:
        if depth == 0 and attached:
            attached[handle.id].run(_get_found_inf(stepped))

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if self is not optimizer:  # A copy, which is not attached.
            return type(self).step(self, *args, **kwargs)
        depth += 1
        try:
            result = original(*args, **kwargs)
        finally:
            depth -= 1
        project_after(self)
        return result

    vars(step).update(getattr(original, "__dict__", {}))  # An LR scheduler checks for its marker.
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
    for each in filter(ends_with_step_hooks, inner):
        each.register_step_post_hook(project_after)
    return handle
