"""A parameter's state: making it, and taking it from a checkpoint."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._ops.backends import REFERENCE, backend


def new_step(param: Tensor, count: Any = 0) -> Tensor:
    """A float64 count, on the device if kernels will read it there."""
    device = param.device if backend(param.device) != REFERENCE else torch.device("cpu")
    if isinstance(count, Tensor):
        return count.detach().to(device).to(torch.float64, copy=True).reshape(())
    return torch.full((), count, dtype=torch.float64, device=device)


def new_buffer(param: Tensor) -> Tensor:
    """Zeros in the parameter's memory order, and at least float32."""
    return torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))


def loaded_state(param: Tensor, saved: Mapping[str, Any], index: int) -> dict[str, Any]:
    """Fresh copies, in the dtype and layout of a new state, whoever wrote the checkpoint."""
    state = {}
    for name, value in saved.items():
        if name == "step":
            state[name] = new_step(param, value)
        elif isinstance(value, Tensor):
            if value.shape != param.shape:
                raise ValueError(
                    f"the checkpoint's {name} for parameter {index} has shape "
                    f"{tuple(value.shape)}, but the parameter has {tuple(param.shape)}"
                )
            state[name] = new_buffer(param).copy_(value.detach())
        elif value is not None:
            state[name] = value
    if state and "step" not in state:  # torch's SGD keeps no count, but has stepped.
        state["step"] = new_step(param, 1)
    return state
