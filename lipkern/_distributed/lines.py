"""Line norms and nearest points of sharded weights. Each collective serves all layers.

Every rank that holds a part of a weight must make the same calls. Norms are plain tensors, and are
equal on all of them.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import override

import torch
import torch.nn.functional as F
from torch import Tensor

from .._backends.reference.lines import has_row_lines
from .._backends.reference.nearest import LineSearch
from .._backends.scale import check_weights, count_hits_, scale_
from .._core.geometry import DENSE, DIAGONAL, TWO_TO_INF, Geometry, Layer, Norm, has_squares
from .._core.layout import get_compute_dtype, get_widest_dtype
from .._ops.projections import dispatch_if_needed, measure_differentiably
from .._projections.base import ConstraintSet, Projection
from .._projections.lines import LineProjection, select_projected_layers, upload_patterns
from .._utils.compat import disable_dynamo, increment_versions, refuse_capture
from .._utils.upload import upload_indices
from .ranks import broadcast_tensors, sum_tensors
from .shards import Shard, get_local, list_shards


class ShardedLineProjection(Projection):
    def _split_layers(self, shards: list[Shard]) -> tuple[list[int], list[int], Projection]:
        """Returns the layers with local lines, the others, and a strategy for the former."""
        _, variances, geometries, p, *_ = self.constraint_set
        local, spanning, layers = [], [], []
        for i, (shard, geometry, variance) in enumerate(
            zip(shards, geometries, variances, strict=True)
        ):
            if geometry.kind == DIAGONAL or has_row_lines(geometry, p):
                geometry = geometry._replace(groups=1)
            elif shard.shard_groups:
                spanning.append(i)
                continue
            if variance is not None:
                variance = shard.select_rows(get_local(variance)).to(shard.local.device)
            local.append(i)
            layers.append(Layer(shard.local, geometry, variance))
        subset = self.constraint_set.select(local)
        subset = ConstraintSet.from_layers(layers, p, subset.method, subset.equality)._replace(
            caps=subset.caps
        )
        return local, spanning, dispatch_if_needed(LineProjection(subset))

    @override
    @torch.no_grad()
    def check(self) -> None:
        check_weights([shard.local for shard in list_shards(self.constraint_set.weights)])

    @override
    @disable_dynamo
    def measure(self) -> Tensor:
        """Reduces each layer to a small weight with the same norm, which is a sum over the shards.

        A layer with local lines becomes a vector of each shard's norm. Any other becomes one row
        for each group: the absolute sum, or the l2 norm, of that group's rows.
        """
        weights, _, geometries, p, *_ = self.constraint_set
        shards = list_shards(weights)
        local, spanning, projection = self._split_layers(shards)
        if not any(shard.shard_groups for shard in shards):
            return measure_differentiably(projection)
        wide = get_widest_dtype(shards[0].local.device)
        squares = has_squares(Geometry(DENSE), p)
        small = {}
        for i, norm in zip(
            local, measure_differentiably(projection).to(wide) if local else (), strict=True
        ):
            # Each shard has its own element, since the maximum of a collective may drop a NaN.
            small[i] = F.pad(norm[None], (shards[i].part, shards[i].parts - shards[i].part - 1))
        for i in spanning:
            groups = geometries[i].groups
            touched, blocks = shards[i].split_groups(groups)
            terms = blocks.to(wide).square() if squares else blocks.abs()
            sums = F.pad(terms.sum(1, dtype=wide), (0, 0, touched.start, groups - touched.stop))
            small[i] = sums.view(groups, *shards[i].shape[1:])

        totals = sum_tensors([small[i] for i in sorted(small)], [s.shard_groups for s in shards])
        layers = list(map(Layer, totals, geometries))
        for i in local:
            is_row_wise = p in (math.inf, TWO_TO_INF)
            layers[i] = Layer(
                totals[i][:, None] if is_row_wise else totals[i][None], Geometry(DENSE)
            )
        for i in spanning if squares else ():  # The offset keeps the root's gradient finite at 0.
            layers[i] = Layer((totals[i] + torch.finfo(wide).tiny).sqrt(), geometries[i])
        reduced = LineProjection(ConstraintSet.from_layers(layers, 1.0 if p == 2 else p))
        norms = measure_differentiably(dispatch_if_needed(reduced)).to(get_compute_dtype(*weights))
        # Each replica has summed its shards independently, perhaps in another order.
        replicas = [shard.replica_groups if shard.shard_groups else () for shard in shards]
        return torch.cat(broadcast_tensors(norms.split(1), replicas)) if any(replicas) else norms

    @override
    @disable_dynamo
    @torch.no_grad()
    def reduce_(self, norms: Tensor, counts: Tensor | None, skip: Tensor | None) -> None:
        weights, _, geometries, p, equality, _, caps = self.constraint_set
        shards = list_shards(weights)
        increment_versions(weights)
        if self.constraint_set.is_rescaled:
            return scale_([shard.local for shard in shards], norms, caps, counts, skip, equality)
        firsts: dict[int, int] = {}
        owners = [firsts.setdefault(id(weight), i) for i, weight in enumerate(weights)]
        selected = select_projected_layers(self.constraint_set, owners)
        local, spanning, projection = self._split_layers(shards)
        if spanning:
            refuse_capture(norms.device, "search lines that span shards", "run such a step eagerly")
        if local:
            projection.reduce_(norms[upload_indices(local, norms.device)], None, skip)
        if spanning and not (skip is not None and skip):
            uses, values = defaultdict(list), norms.tolist()
            for i in spanning:
                if i in selected and (equality or values[i] > caps[i] * (1 - 2**-20)):
                    uses[owners[i]].append((shards[i], geometries[i], caps[i]))
            for layers in itertools.zip_longest(*uses.values()):  # A tied weight's uses alternate.
                _shrink_columns_(list(filter(None, layers)), p, equality)
        return count_hits_(counts, norms, caps, skip)


def _shrink_columns_(
    layers: Sequence[tuple[Shard, Geometry, float]], p: Norm, equality: bool
) -> None:
    """Each pass of the threshold search has one collective, which the host must wait for."""
    searches = [
        LineSearch(
            Layer(shard.local, g),
            p,
            upload_patterns(g, p, shard.shape, shard.local.device),
            cap,
            equality,
            shard.shape[0] // g.groups,
        )
        for shard, g, cap in layers
    ]

    def sum_rows(i: int) -> Tensor:
        shard, geometry, _ = layers[i]
        touched, blocks = shard.split_groups(geometry.groups)
        totals = searches[i].sum_rows(blocks.unflatten(2, (shard.shape[1], -1)), touched)
        return F.pad(totals, (0, 0, 0, 0, touched.start, geometry.groups - touched.stop))

    active = list(range(len(layers)))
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
