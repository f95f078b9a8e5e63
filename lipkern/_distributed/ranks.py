"""Process groups, and collectives that batch many tensors at once."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.compat import get_device_types, is_distributed

type Groups = tuple[Any, ...]
"""Process groups. A collective runs over each in turn."""


class Ranks:
    """A `process_group` argument, in a form that its owner can copy and pickle."""

    def __init__(self, group: Any, is_unpickled: bool = False) -> None:
        if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
            raise TypeError(
                "process_group must be None or a ProcessGroup that includes this rank, such as "
                f"mesh.get_group(), got {group!r}"
            )
        self.group, self._is_unpickled = group, is_unpickled

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Ranks, (None, self._is_unpickled or self.group is not None)

    def has_peers(self) -> bool:
        if self._is_unpickled and is_distributed():
            raise RuntimeError(
                "a process group cannot be pickled: set process_group on the unpickled object"
            )
        return is_distributed() and dist.get_world_size(self.group) > 1

    def gather_objects(self, value: Any, device: torch.device) -> list[Any]:
        """Every rank's `value`, in the order of the ranks."""
        values = [None] * dist.get_world_size(self.group)
        with torch.cuda.device(device if device.type == "cuda" else -1):  # NCCL sends from there.
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast_tensors(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return broadcast_tensors(tensors, [(self.group or dist.group.WORLD,)] * len(tensors))


def sum_tensors(tensors: Sequence[Tensor], groups: Sequence[Groups]) -> list[Tensor]:
    """Each tensor's sum over its groups."""
    return _run_collective(tensors, groups, lambda flat, group: dist.all_reduce(flat, group=group))


def broadcast_tensors(tensors: Sequence[Tensor], groups: Sequence[Groups]) -> list[Tensor]:
    """Each tensor as the first rank of its groups has it."""
    return _run_collective(
        tensors, groups, lambda flat, group: dist.broadcast(flat, group=group, group_src=0)
    )


def _run_collective(
    tensors: Sequence[Tensor], groups: Sequence[Groups], collective: Callable[[Tensor, Any], Any]
) -> list[Tensor]:
    """One collective for each distinct group, on a copy in the tensors' widest dtype.

    Autograd sees only the copy. That is right when every rank goes on to compute the same loss:
    each then holds the gradient of the result, which is also that of its own summand.
    """
    results = list(tensors)
    for group in dict.fromkeys(group for tensor_groups in groups for group in tensor_groups):
        indices = [i for i, tensor_groups in enumerate(groups) if group in tensor_groups]
        flat = torch.cat([results[i].reshape(-1) for i in indices])
        device_types = get_device_types(group)
        # FSDP can offload weights to the CPU, which NCCL does not support.
        buffer = flat if flat.device.type in device_types else flat.to(device_types[0])
        collective(buffer.detach(), group)
        parts = buffer.to(flat.device).split([results[i].numel() for i in indices])
        for i, part in zip(indices, parts, strict=True):
            results[i] = part.view(results[i].shape)
    return results
