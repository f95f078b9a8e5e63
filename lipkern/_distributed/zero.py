"""`ZeroRedundancyOptimizer` gives each rank's optimiser some of the parameters."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import RemovableHandle

from .._utils.compat import is_distributed


def watch_for_zero(
    optimizer: Any, callback: Callable[[Any, Optimizer], None]
) -> RemovableHandle | None:
    """Calls `callback(optimizer, zero)` before a ZeRO optimiser steps this one.

    ZeRO passes its local optimiser nothing that identifies it, but its step runs the global hooks.
    """
    package = sys.modules.get("torch.distributed.optim")
    if package is None or not is_distributed():
        return None
    reference = weakref.ref(optimizer)

    def check_owner(outer: Any, *_: Any) -> None:
        if isinstance(outer, package.ZeroRedundancyOptimizer) and outer.optim is reference():
            callback(outer.optim, outer)

    return register_optimizer_step_pre_hook(check_owner)
