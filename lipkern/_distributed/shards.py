"""The rows of a DTensor that this rank holds."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._utils.compat import is_dtensor
from .ranks import Groups, sum_tensors


class Shard(NamedTuple):
    """Rows `start` onward of a tensor, as part number `part` of `parts`. There may be no rows."""

    local: Tensor
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    start: int = 0
    part: int = 0
    parts: int = 1
    shard_groups: Groups = ()
    """The ranks that hold the other rows."""
    replica_groups: Groups = ()
    """The ranks that hold the same rows."""

    @property
    def offset(self) -> int:
        """The number of elements before these."""
        return self.start * math.prod(self.shape[1:])

    def select_rows(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.start + len(self.local)] if self.shard_groups else whole

    def split_groups(self, groups: int) -> tuple[slice, Tensor]:
        """The groups of rows that this shard overlaps, and `[group, row, rest]` of those.

        Where the shard holds only part of one of several groups, zeros replace the missing rows.
        """
        rows, count = max(self.shape[0] // groups, 1), len(self.local)
        matrix = self.local.flatten(1)
        first = min(self.start // rows, groups - 1)
        leading_rows = self.start - first * rows
        if leading_rows + count <= rows:
            return slice(first, first + 1), matrix[None]
        blocks = F.pad(matrix, (0, 0, leading_rows, -(leading_rows + count) % rows)).unflatten(
            0, (-1, rows)
        )
        return slice(first, first + len(blocks)), blocks


class ShardAxis(NamedTuple):
    """An axis of a device mesh along which rows are divided."""

    group: Any
    position: int
    """This rank's coordinate."""
    positions: tuple[int, ...]
    """The coordinate of each rank of `group`, which may order them differently from the mesh."""

    @property
    def size(self) -> int:
        return len(self.positions)


class _ToLocal(torch.autograd.Function):
    """`to_local`, whose own backward infers the whole gradient's strides from the part's.

    Those of an empty part are arbitrary, and autograd then starts a collective on only that rank.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Any) -> Tensor:
        ctx.save_for_backward(tensor)
        return tensor.to_local().detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        full_gradient: Any = torch.empty_like(ctx.saved_tensors[0])
        full_gradient.to_local().copy_(grad)
        return full_gradient


def get_local(tensor: Any) -> Tensor:
    """A view of this rank's part, differentiable if gradients are on."""
    if not is_dtensor(tensor):
        return tensor
    needs_gradient = torch.is_grad_enabled() and tensor.requires_grad
    local = _ToLocal.apply(tensor) if needs_gradient else tensor.to_local()
    # FSDP's empty parts do not all keep their other axes.
    return local if local.numel() else local.reshape(0, *tensor.shape[1:])


def split_rows(row_count: int, part_count: int, part: int) -> tuple[int, int]:
    """Returns the first row of one part and its number of rows, as `torch.chunk` divides."""
    chunk = -(-row_count // part_count)
    start = min(part * chunk, row_count)
    return start, min(chunk, row_count - start)


def get_shard(tensor: Any, name: str) -> Shard:
    """A plain tensor is its own only shard. `name` names the tensor in errors."""
    shape = tuple(tensor.shape)
    if not is_dtensor(tensor):
        return Shard(tensor, shape)
    from torch.distributed import tensor as dtensor

    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        raise ValueError(f"{name} is a DTensor on a mesh that does not include this rank")
    start, count, part, parts = 0, shape[0] if shape else 1, 0, 1
    shard_groups, replica_groups = [], []
    for axis, (placement, position) in enumerate(zip(tensor.placements, coordinate, strict=True)):
        by_rows = type(placement) is dtensor.Shard and placement.dim == 0
        if not by_rows and not placement.is_replicate():
            raise ValueError(
                f"{name} is a DTensor with placements {tensor.placements}, but lipkern supports "
                "only Shard(0) and Replicate(), which fully_shard uses by default"
            )
        if (size := mesh.size(axis)) == 1:
            continue
        if not by_rows:
            replica_groups.append(mesh.get_group(axis))
            continue
        shard_groups.append(mesh.get_group(axis))
        row_offset, count = split_rows(count, size, position)
        start, part, parts = start + row_offset, part * size + position, parts * size
    local = get_local(tensor)
    if shape and tensor.numel() and local.shape != (count, *shape[1:]):
        raise ValueError(
            f"{name} is a DTensor of shape {shape} whose part here should be "
            f"{(count, *shape[1:])}, as torch.chunk divides it, but is {tuple(local.shape)}"
        )
    return Shard(local, shape, start, part, parts, tuple(shard_groups), tuple(replica_groups))


def list_shards(weights: Sequence[Tensor]) -> list[Shard]:
    return [get_shard(weight, f"the weight of layer {i}") for i, weight in enumerate(weights)]


def list_shard_axes(tensor: Any) -> tuple[ShardAxis, ...]:
    """Returns the axes that divide a tensor which `get_shard` accepts, outermost first."""
    if not is_dtensor(tensor):
        return ()
    mesh, axes = tensor.device_mesh, []
    coordinate = tuple(mesh.get_coordinate())
    for axis, placement in enumerate(tensor.placements):
        if mesh.size(axis) > 1 and not placement.is_replicate():
            group = mesh.get_group(axis)
            ranks = mesh.mesh[*coordinate[:axis], :, *coordinate[axis + 1 :]].tolist()
            positions = tuple(map(ranks.index, dist.get_process_group_ranks(group)))
            axes.append(ShardAxis(group, coordinate[axis], positions))
    return tuple(axes)


def gather_rows(shards: Sequence[Shard]) -> list[Tensor]:
    """Returns the whole tensors, from one collective. One that is not split is not copied."""
    padded = [x.local.new_zeros(x.shape) if x.shard_groups else x.local for x in shards]
    for shard, whole in zip(shards, padded, strict=True):
        if shard.shard_groups:
            shard.select_rows(whole).copy_(shard.local)
    wholes = sum_tensors(padded, [shard.shard_groups for shard in shards])
    return [whole.to(shard.local.dtype) for whole, shard in zip(wholes, shards, strict=True)]
