"""The norms that relative caps are multiples of."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._core.layout import get_widest_dtype
from .._distributed.ranks import Ranks, sum_tensors
from .._distributed.shards import get_shard
from .._projections.layer_state import LayerState
from .identity import MapIdentity


class _Checksum(NamedTuple):
    """Tells new values of a parameter from a cast, moved or sharded copy of the old ones."""

    moments: tuple[float, float]
    """The sum and the l2 norm of its elements."""
    eps: float

    def matches(self, other: "_Checksum") -> bool:
        tolerance = 1e-5 if self.eps == other.eps else 2 * max(self.eps, other.eps, 1e-5)
        return math.dist(self.moments, other.moments) <= tolerance * math.hypot(*self.moments)


@torch.no_grad()
def _compute_checksum(state: LayerState) -> _Checksum:
    shard = get_shard(state.get_parameter(), f"the weight of layer {state.name!r}")
    values = shard.local.to(get_widest_dtype(shard.local.device))
    local_sums = torch.stack([values.sum(), torch.linalg.vector_norm(values).square()])
    total, square = sum_tensors([local_sums], [shard.shard_groups])[0].tolist()
    return _Checksum((total, math.sqrt(square)), torch.finfo(shard.local.dtype).eps)


def check_reference_norms(norms: Mapping[str, Any]) -> None:
    for name, norm in norms.items():
        if not isinstance(norm, float) or not 0 <= norm < math.inf:
            raise ValueError(
                f"relative=True needs a finite norm for each layer, but {name!r} has {norm}"
            )


class ReferenceNorms:
    """Each map's norm at the start of training, or from when it was first capped after that.

    The values omit the layers' `repeat_factor`, as every stored format does.
    """

    def __init__(self) -> None:
        self.values: dict[MapIdentity, float] = {}
        self.needs_synchronization = False
        self._unclaimed: dict[str, float] = {}
        """Loaded norms, by name, that no capped map has taken yet."""
        self._checksums: dict[MapIdentity, _Checksum] = {}

    def update_identities(self, known: Sequence[MapIdentity], states: Sequence[LayerState]) -> None:
        """Forgets the maps that are not `known`, and gives new ones any norm that was loaded."""
        self.values = {x: self.values[x] for x in known if x in self.values}
        self._checksums = {x: self._checksums[x] for x in known if x in self._checksums}
        for state in states:
            if state.name in self._unclaimed:
                self.values.setdefault(state.identity, self._unclaimed.pop(state.name))

    def store(self, states: Sequence[LayerState], norms: Mapping[str, float]) -> None:
        check_reference_norms(norms)
        self.values |= {state.identity: norms[state.name] for state in states}

    def record_weights(self, states: Sequence[LayerState]) -> None:
        self._checksums |= {state.identity: _compute_checksum(state) for state in states}

    def list_changed(self, states: Sequence[LayerState]) -> list[LayerState]:
        """The layers whose weights have other values than at their last `record_weights`."""
        recorded = [
            (x, self._checksums[x.identity]) for x in states if x.identity in self._checksums
        ]
        return [state for state, old in recorded if not old.matches(_compute_checksum(state))]

    def save(self, states: Sequence[LayerState]) -> dict[str, float]:
        """By name. A map that is no longer capped is omitted if one of `states` has its name."""
        capped = {state.name: state.identity for state in states}
        named = {x.name: norm for x, norm in self.values.items() if capped.get(x.name, x) is x}
        return self._unclaimed | named

    def load(self, norms: Mapping[str, float]) -> None:
        """Replaces all norms. `update_identities` assigns them to their maps."""
        self.values, self._unclaimed = {}, dict(norms)

    def synchronize(self, states: Sequence[LayerState], ranks: Ranks) -> None:
        """Takes the first rank's, since replicas may have been measured before DDP copied it.

        Communicates only after a measurement on all ranks, since one may rebuild a plan alone.
        """
        if not self.needs_synchronization:
            return
        norms = {x.name: self.values[x.identity] for x in states if x.identity in self.values}
        rank_norms = ranks.gather_objects(norms, states[0].get_parameter().device)
        if any(other.keys() != norms.keys() for other in rank_norms):
            raise ValueError(
                "the ranks cap different layers, so they cannot share relative caps. Set "
                "process_group to the ranks that hold replicas or shards of this model"
            )
        self.store([state for state in states if state.name in norms], rank_norms[0])
        self.needs_synchronization = False
