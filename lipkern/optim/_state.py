"""Brings a parameter's optimiser state to the dtype, device and layout that the kernels take."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._backends.dispatch import REFERENCE, get_backend
from .._core.layout import get_compute_dtype, is_dense
from .._utils.compat import is_wrapper


def _get_step_device(param: Tensor) -> torch.device:
    return param.device if get_backend(param.device) != REFERENCE else torch.device("cpu")


def _create_step(param: Tensor, count: Any) -> Tensor:
    """A float64 count, on the device if kernels will read it there."""
    device = _get_step_device(param)
    if isinstance(count, Tensor):
        return count.detach().to(device).to(torch.float64, copy=True).reshape(())
    return torch.full((), count, dtype=torch.float64, device=device)


def _create_buffer(param: Tensor) -> Tensor:
    """Zeros in the parameter's memory order, and at least float32."""
    return torch.zeros_like(param, dtype=get_compute_dtype(param))


def _is_valid_step(param: Tensor, step: Any) -> bool:
    return (
        isinstance(step, Tensor)
        and (step.dtype, step.device) == (torch.float64, _get_step_device(param))
        and not (step.is_inference() or step.requires_grad)
    )


def _needs_conversion(param: Tensor, buffer: Any) -> bool:
    """False also for a buffer that no conversion can make valid, which the op refuses."""
    if not isinstance(buffer, Tensor) or buffer.shape != param.shape or buffer.is_complex():
        return False
    if (buffer.dtype, buffer.device) != (get_compute_dtype(param), param.device):
        return True
    if is_wrapper(param) or buffer.layout != torch.strided or not is_dense(param):
        return False
    axes = zip(param.shape, param.stride(), buffer.stride(), strict=True)
    return param.numel() > 0 and any(size > 1 and ours != theirs for size, ours, theirs in axes)


def complete_state(param: Tensor, state: Mapping[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """The entries to add or replace before a step. `state` itself is not changed."""
    changes = {}
    if (step := state.get("step")) is None:
        # torch's SGD keeps a momentum buffer but no count.
        changes["step"] = _create_step(param, any(state.get(name) is not None for name in names))
    elif not _is_valid_step(param, step):
        changes["step"] = _create_step(param, step)
    for name in names:
        if (buffer := state.get(name)) is None:
            changes[name] = _create_buffer(param)
            if name == "anchor":  # A sampler's θ₀.
                changes[name].copy_(param.detach())
        elif _needs_conversion(param, buffer):
            changes[name] = _create_buffer(param).copy_(buffer.detach())
    return changes


def copy_saved_state(param: Tensor, saved: Mapping[str, Any], index: int) -> dict[str, Any]:
    """A checkpoint's entries, in the dtype and layout of a new state."""
    state = {}
    for name, value in saved.items():
        if name == "step":
            state[name] = _create_step(param, value)
        elif isinstance(value, Tensor):
            if value.shape != param.shape:
                raise ValueError(
                    f"the checkpoint's {name} for parameter {index} has shape "
                    f"{tuple(value.shape)}, but the parameter has {tuple(param.shape)}"
                )
            state[name] = _create_buffer(param).copy_(value.detach())
        elif value is not None:
            state[name] = value
    if state and "step" not in state:
        state["step"] = _create_step(param, 1)
    return state
