"""One seed for the ranks that hold replicas, and others for those that hold other parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._core.layout import get_widest_dtype
from .ranks import Ranks, sum_tensors
from .shards import get_shard
from .step import get_local_gradient

_SAMPLES = 16
_TOLERANCE = 1e-3  # Replicas on different processors may differ by rounding.


class _Fingerprint(NamedTuple):
    shapes: list[tuple[int, ...]]
    samples: NDArray[np.float64]
    """`[parameter, weight or gradient, sample]`"""


def synchronize_seed(seed: int, params: Sequence[Tensor], ranks: Ranks) -> int:
    """The first rank's seed, plus the first rank that holds the same parameters as this one.

    Replicas have the same weights and the same gradients. Stages of a pipeline differ in at least
    the gradients, even if they were initialised alike.
    """
    device = params[0].device if params else torch.device("cpu")
    local_fingerprint = _create_fingerprint([param for param in params if param.requires_grad])
    gathered = ranks.gather_objects(
        (seed, local_fingerprint.shapes, local_fingerprint.samples.tolist()), device
    )
    distinct: dict[int, _Fingerprint] = {}
    for rank, (_, shapes, samples) in enumerate(gathered):
        other = _Fingerprint(shapes, np.reshape(samples, (-1, 2, _SAMPLES)))
        if not any(_are_replicas(other, known) for known in distinct.values()):
            distinct[rank] = other
    return gathered[0][0] + next(
        r for r, known in distinct.items() if _are_replicas(local_fingerprint, known)
    )


def _are_replicas(a: _Fingerprint, b: _Fingerprint) -> bool:
    if a.shapes != b.shapes:
        return False
    error = np.abs(a.samples - b.samples).max(2)
    same = (error <= _TOLERANCE * np.abs(a.samples).max(2)).all(1)
    # Constant gradients, such as zeros or overflows, can be equal by chance.
    replicated = same & (np.ptp(a.samples[:, 1], axis=1) > 0)
    if replicated.any() and not same.all():
        raise ValueError(
            f"some ranks hold replicas of trainable parameter {replicated.argmax()} but differ in "
            f"parameter {same.argmin()}, so no one seed suits both. Put the two kinds in separate "
            "groups and give each group a seed: the same on all ranks for the replicated "
            "parameters, and one for each rank for the others"
        )
    return bool(same.all())


@torch.no_grad()
def _create_fingerprint(params: Sequence[Tensor]) -> _Fingerprint:
    """Evenly spaced elements of each whole parameter and of its gradient."""
    samples, groups = [], []
    for i, param in enumerate(params):
        shard = get_shard(param, f"parameter {i}")
        device = shard.local.device
        indices = torch.arange(_SAMPLES, device=device) * param.numel() // _SAMPLES - shard.offset
        is_local = (indices >= 0) & (indices < shard.local.numel())
        sample = torch.zeros(2, _SAMPLES, dtype=get_widest_dtype(device), device=device)
        tensors = [shard.local] if param.grad is None else [shard.local, get_local_gradient(param)]
        for row, tensor in zip(sample, tensors, strict=False):
            if tensor.layout == torch.strided:  # The step rejects other layouts.
                row[is_local] = (
                    tensor.reshape(-1)[indices[is_local]].to(row.dtype).nan_to_num(0, 0, 0)
                )
        samples.append(sample)
        groups.append(shard.shard_groups)
    full_samples = [sample.tolist() for sample in sum_tensors(samples, groups)]
    return _Fingerprint(
        [tuple(p.shape) for p in params], np.reshape(full_samples, (-1, 2, _SAMPLES))
    )
