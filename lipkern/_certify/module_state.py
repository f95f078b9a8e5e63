"""Runs a model in eval mode on copies of its tensors, and restores its state afterwards."""

import contextlib
import copy
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn

from .._utils.compat import disable_parallelism, get_buffers, get_parameters, is_fsdp1_module

# torch.export patches process-wide state, and two models may share modules. The lock is reentrant
# because a registered bound may call `certify`.
_LOCK = threading.RLock()
# Exact types: a subclass may not support being cleared and refilled.
_CONTAINER_TYPES = (dict, OrderedDict, defaultdict, list, set, deque)


@contextlib.contextmanager
def isolate_module_state(model: nn.Module) -> Iterator[None]:
    """Swaps in copies of the modules' tensors, and restores attributes and the RNG state on exit.

    `copy.deepcopy` is no alternative: it fails on locks, process groups and `weight_norm`, and the
    copy's closures would still refer to the original.
    """
    with _LOCK, contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            subject = f"module '{name}'" if name else "the model"
            if isinstance(module, torch.jit.ScriptModule):
                raise TypeError(f"{subject} is TorchScript, which torch.export cannot trace")
            if is_fsdp1_module(module):
                raise TypeError(f"{subject} is sharded by FSDP: certify an unsharded copy")
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(f"'{name}' has no values yet: it is lazy or on the meta device")
        containers = list(_iterate_containers([vars(module) for module in model.modules()], set()))
        for container in containers:
            stack.callback(_restore_container, container, copy.copy(container))
        slots: list[tuple[dict[str, Any], str, Tensor]] = [
            (attributes, key, value)
            for module in model.modules()
            for attributes in (vars(module), get_parameters(module), get_buffers(module))
            for key, value in attributes.items()
            if isinstance(value, Tensor)
        ]
        copies = {tensor: _copy_tensor(tensor) for tensor in {tensor for *_, tensor in slots}}
        for attributes, key, tensor in slots:
            attributes[key] = copies[tensor]
        device_indices = {tensor.device.index for tensor in copies if tensor.is_cuda}
        stack.enter_context(torch.random.fork_rng(sorted(device_indices)))
        for module in model.modules():
            stack.enter_context(disable_parallelism(module))
            if isinstance(module, fx.GraphModule):
                for name in ("train", "eval"):  # torch.export replaces these by ones that raise.
                    vars(module).pop(name, None)
        model.eval()
        yield


def _iterate_containers(value: Any, visited_ids: set[int]) -> Iterator[Any]:
    if id(value) in visited_ids or type(value) not in (tuple, *_CONTAINER_TYPES):
        return
    visited_ids.add(id(value))
    if type(value) is not tuple:
        yield value
    for item in value.values() if isinstance(value, dict) else value:
        yield from _iterate_containers(item, visited_ids)


def _restore_container(container: Any, snapshot: Any) -> None:
    def get_ids(items: Any) -> list[int]:
        return list(map(id, (*items, *items.values()) if isinstance(items, dict) else items))

    if get_ids(container) != get_ids(snapshot):  # other threads may be reading an unchanged one
        container.clear()
        (container.update if isinstance(container, (dict, set)) else container.extend)(snapshot)


def _copy_tensor(tensor: Tensor) -> Tensor:
    result = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter):
        result = nn.Parameter(result, tensor.requires_grad)  # torch.compile guards on it
    vars(result).update(vars(tensor))
    return result
