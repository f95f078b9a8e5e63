"""Runs a computation that needs whole weights on sharded ones, a few layers at a time.

Every rank repeats the computation, whose kernels are deterministic, and keeps its own rows.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._backends.scale import upload_indices
from .._core.layout import get_compute_dtype
from .._utils.compat import increment_versions
from .ranks import sum_tensors
from .shards import Shard, list_shards

MAX_GATHERED_ELEMENTS = 2**26
"""In one collective, unless a single weight is larger."""


@torch.no_grad()
def run_on_whole_weights(
    weights: list[Tensor],
    compute_norms: Callable[[list[int], list[Tensor]], Tensor],
    is_written: bool,
) -> Tensor:
    """`compute_norms` takes some layers' indices and whole weights. Returns every layer's norm."""
    shards = list_shards(weights)
    norms = shards[0].local.new_empty(len(shards), dtype=get_compute_dtype(*weights))
    for uses in _split_batches(weights):
        own = [shards[indices[0]] for indices in uses]
        wholes = sum_tensors(list(map(_pad_rows, own)), [shard.shard_groups for shard in own])
        layers = [i for indices in uses for i in indices]
        repeated = [whole for whole, indices in zip(wholes, uses, strict=True) for _ in indices]
        norms[upload_indices(layers, norms.device)] = compute_norms(layers, repeated)
        for shard, whole in zip(own, wholes, strict=True):
            if is_written and shard.shard_groups:
                shard.local.copy_(whole[shard.start : shard.start + len(shard.local)])
    if is_written:
        increment_versions(weights)
    return norms


def _pad_rows(shard: Shard) -> Tensor:
    if not shard.shard_groups:
        return shard.local
    whole = shard.local.new_zeros(shard.shape)
    whole[shard.start : shard.start + len(shard.local)] = shard.local
    return whole


def _split_batches(weights: Sequence[Tensor]) -> Iterator[list[list[int]]]:
    """For each batch, the indices of the layers that use each of its weights."""
    uses: dict[int, list[int]] = {}
    for i, weight in enumerate(weights):
        uses.setdefault(id(weight), []).append(i)
    batch: list[list[int]] = []
    element_count = 0
    for indices in uses.values():
        size = weights[indices[0]].numel()
        if batch and element_count + size > MAX_GATHERED_ELEMENTS:
            yield batch
            batch, element_count = [], 0
        batch.append(indices)
        element_count += size
    yield batch
