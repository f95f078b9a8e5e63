"""Process groups, and collectives that batch many tensors at once."""

import math
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from .._utils.compat import copy_tensors_, get_device_types, is_distributed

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


def share_tensors_(tensors: Sequence[Tensor], is_source: Sequence[bool], groups: Groups) -> None:
    """Overwrites each tensor with its sum over the ranks where its entry in `is_source` is set.

    Each element must be zero on all but one of those. The values are converted to the first
    tensor's dtype, and their bits are added as integers, so the sum is exact.
    """
    sizes = [tensor.numel() for tensor in tensors]
    flat = tensors[0].new_zeros(sum(sizes))
    parts = [x.view(tensor.shape) for x, tensor in zip(flat.split(sizes), tensors, strict=True)]
    if any(is_source):
        copy_tensors_(list(compress(parts, is_source)), list(compress(tensors, is_source)))
    bits = flat.view(torch.int32)
    bits.copy_(sum_tensors([bits], [groups])[0])
    copy_tensors_(list(tensors), parts)


def exchange_tensors(
    outgoing: Sequence[Sequence[Tensor]],
    shapes: Sequence[Sequence[tuple[int, ...]]],
    group: Any,
    order: Sequence[int],
    like: Tensor,
) -> list[list[Tensor]]:
    """One all-to-all of tensors with the dtype and device of `like`.

    Rank `r` of `group` receives `outgoing[order[r]]`. It sends tensors of `shapes[order[r]]`, which
    have the same index in the result.
    """
    flat = torch.cat([like.new_empty(0), *(x.reshape(-1) for j in order for x in outgoing[j])])
    sizes = [list(map(math.prod, shapes[j])) for j in order]
    sent, received_sizes = _move_to_backend(flat, group), list(map(sum, sizes))
    received = sent.new_empty(sum(received_sizes))
    sent_sizes = [sum(map(Tensor.numel, outgoing[j])) for j in order]
    dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group)
    parts = iter(received.to(like.device).split_with_sizes([n for each in sizes for n in each]))
    incoming = {j: [next(parts).view(shape) for shape in shapes[j]] for j in order}
    return [incoming[j] for j in range(len(order))]


def _move_to_backend(tensor: Tensor, group: Any) -> Tensor:
    """FSDP can offload weights to the CPU, which NCCL does not support."""
    device_types = get_device_types(group)
    return tensor if tensor.device.type in device_types else tensor.to(device_types[0])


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
        buffer = _move_to_backend(flat, group)
        collective(buffer.detach(), group)
        parts = buffer.to(flat.device).split([results[i].numel() for i in indices])
        for i, part in zip(indices, parts, strict=True):
            results[i] = part.view(results[i].shape)
    return results
