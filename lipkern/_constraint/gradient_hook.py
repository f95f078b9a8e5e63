"""Runs a correction of the gradients before an optimiser's step reads them."""

import functools
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

type Correction = Callable[[], None] | None
type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def prepare_step(correct: Correction, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Returns the arguments for `step`. A closure computes gradients, so `correct` follows it."""
    if correct is None:
        return args, kwargs
    closure = args[0] if args else kwargs.get("closure")
    if not callable(closure):
        correct()
        return args, kwargs

    @functools.wraps(closure)
    def evaluate(*closure_args: Any, **closure_kwargs: Any) -> Any:
        loss = closure(*closure_args, **closure_kwargs)
        correct()
        return loss

    return ((evaluate, *args[1:]), kwargs) if args else (args, kwargs | {"closure": evaluate})


def register_correction(
    optimizer: Optimizer, get_correction: Callable[[], Correction]
) -> RemovableHandle:
    def run_hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        rest, kwargs = prepare_step(get_correction(), args[1:], kwargs)
        return (args[0], *rest), kwargs  # The first argument is the optimiser.

    return optimizer.register_step_pre_hook(run_hook)
