"""Line norms and nearest points of sharded weights. Each collective serves all layers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.lines import get_plan, upload_patterns
from .._backends.reference.lines import has_row_lines
from .._backends.reference.nearest import LineSearch
from .._backends.scale import upload_indices
from .._core.geometry import DENSE, DIAGONAL, TWO_TO_INF, Geometries, Geometry, Norm
from .._core.layout import get_widest_dtype
from .._ops import lines as ops
from .._utils.capture import refuse_capture
from .ranks import broadcast_tensors, sum_tensors
from .shards import Shard, list_shards

type LocalLayers = tuple[list[Tensor], list[Tensor], Geometries]


def _select_local_layers(
    shards: Sequence[Shard], variances: Sequence[Tensor], geometries: Geometries, p: Norm
) -> tuple[list[int], LocalLayers]:
    """The layers whose lines each lie within one shard, and the ops' arguments for their parts."""
    indices, local_geometries = [], []
    for i, (shard, geometry) in enumerate(zip(shards, geometries, strict=True)):
        if geometry.kind == DIAGONAL or has_row_lines(geometry, p):
            indices.append(i)
            local_geometries.append(geometry._replace(groups=1))
        elif not shard.shard_groups:
            indices.append(i)
            local_geometries.append(geometry)
    diagonal = [s for s, g in zip(shards, geometries, strict=True) if g.kind == DIAGONAL]
    own = [
        variance[shard.start : shard.start + len(shard.local)].to(shard.local.device)
        for shard, variance in zip(diagonal, variances, strict=True)
    ]
    return indices, ([shards[i].local for i in indices], own, tuple(local_geometries))


def compute_norms(
    shards: Sequence[Shard], variances: Sequence[Tensor], geometries: Geometries, p: Norm
) -> Tensor:
    """Each layer is reduced to a small weight with the same norm, which is a sum over the shards.

    A layer with local lines becomes a vector of each shard's norm. Any other becomes one row for
    each group: the absolute sum, or the l2 norm, of that group's rows.
    """
    wide, power = get_widest_dtype(shards[0].local.device), 2 if p == TWO_TO_INF else 1
    local, layers = _select_local_layers(shards, variances, geometries, p)
    small = {}
    for i, norm in (
        zip(local, ops.compute_norms(*layers, p).to(wide).split(1), strict=True) if local else ()
    ):
        # A slot each, since the maximum of a collective may drop a NaN.
        small[i] = F.pad(norm, (shards[i].part, shards[i].parts - shards[i].part - 1))
    spanning = sorted(set(range(len(shards))).difference(local))
    for i in spanning:
        groups = geometries[i].groups
        touched, blocks = shards[i].split_groups(groups)
        terms = blocks.abs() if power == 1 else blocks.to(wide).square()
        sums = F.pad(terms.sum(1, dtype=wide), (0, 0, touched.start, groups - touched.stop))
        small[i] = sums.view(groups, *shards[i].shape[1:])

    weights = sum_tensors([small[i] for i in range(len(shards))], [s.shard_groups for s in shards])
    reduced = list(geometries)
    for i in local:
        weights[i] = weights[i][:, None] if p in (math.inf, TWO_TO_INF) else weights[i][None]
        reduced[i] = Geometry(DENSE)
    for i in spanning if power == 2 else ():  # The offset keeps the root's gradient finite at 0.
        weights[i] = (weights[i] + torch.finfo(wide).tiny).sqrt()
    return ops.compute_norms(weights, [], tuple(reduced), 1.0 if p == 2 else p)


def shrink_(
    weights: Sequence[Tensor],
    variances: Sequence[Tensor],
    geometries: Geometries,
    p: Norm,
    norms: Tensor,
    caps: list[float],
    skip: Tensor | None,
) -> None:
    shards = list_shards(weights)
    local, layers = _select_local_layers(shards, variances, geometries, p)
    if local:
        own = norms[upload_indices(local, norms.device)]
        ops.shrink_(*layers, p, own, [caps[i] for i in local], None, skip)
    spanning = sorted(set(range(len(shards))).difference(local))
    if not spanning:
        return
    refuse_capture(norms.device, "search lines that span shards", "run such a step eagerly")
    if skip is not None and skip:
        return
    exceeds = [norm > cap * (1 - 2**-20) for norm, cap in zip(norms.tolist(), caps, strict=True)]
    uses: dict[int, list[tuple[Shard, Geometry, float]]] = defaultdict(list)
    for i in spanning:
        uses[id(weights[i])] += [(shards[i], geometries[i], caps[i])] * exceeds[i]
    for turn in itertools.zip_longest(*uses.values()):  # A tied weight's uses, one after another.
        _shrink_columns_(list(filter(None, turn)), p)


def _shrink_columns_(layers: list[tuple[Shard, Geometry, float]], p: Norm) -> None:
    """One collective for each pass of the threshold search, which the host must wait for."""
    searches = {}
    for i, (shard, geometry, cap) in enumerate(layers):
        is_patterned = get_plan((geometry,), p).patterned
        patterns = (
            upload_patterns(geometry, shard.shape, shard.local.device) if is_patterned else None
        )
        searches[i] = LineSearch(geometry, p, patterns, cap, shard.local)

    def sum_rows(i: int) -> Tensor:
        shard, geometry, _ = layers[i]
        touched, blocks = shard.split_groups(geometry.groups)
        totals = searches[i].sum_rows(blocks.unflatten(2, (shard.shape[1], -1)), touched)
        return F.pad(totals, (0, 0, 0, 0, touched.start, geometry.groups - touched.stop))

    active = list(searches)
    while active:
        totals = sum_tensors(
            list(map(sum_rows, active)), [layers[i][0].shard_groups for i in active]
        )
        # Each replica has summed its shards independently, perhaps in another order.
        totals = broadcast_tensors(totals, [layers[i][0].replica_groups for i in active])
        flags = torch.stack([searches[i].advance(x) for i, x in zip(active, totals, strict=True)])
        active = [i for i, flag in zip(active, flags.tolist(), strict=True) if flag]
    for i, (shard, geometry, _) in enumerate(layers):
        weight, (rows, channels, *kernel) = shard.local, shard.shape
        indices = torch.arange(shard.start, shard.start + len(weight), device=weight.device)
        blocks = weight.reshape(len(weight), 1, channels, math.prod(kernel))
        result = searches[i].shrink(blocks, indices // (rows // geometry.groups))
        weight.copy_(result.view(weight.shape))
