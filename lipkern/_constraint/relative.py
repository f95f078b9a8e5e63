"""The norms that relative caps are multiples of."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from .._distributed.ranks import Ranks
from .._plan.layer_state import LayerState


class ReferenceNorms:
    """Each layer's norm from when it was first capped, by name."""

    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._synchronized_names: list[str] = []
        self._owners: dict[str, tuple[nn.Module, torch.Size]] = {}

    def drop_replaced(self, states: Sequence[LayerState]) -> None:
        """Forgets the norm of a name that now belongs to another module or shape."""
        for state in states:
            owner = state.module, state.get_parameter().shape
            if self._owners.setdefault(state.name, owner) != owner:
                self._owners[state.name], self._synchronized_names = owner, []
                self.values.pop(state.name, None)

    def add(self, norms: Mapping[str, Any]) -> None:
        for name, norm in norms.items():
            if not isinstance(norm, float) or not 0 <= norm < math.inf:
                raise ValueError(
                    f"relative=True needs a finite norm for each layer, but {name!r} has {norm}"
                )
        self.values = {**self.values, **norms}

    def synchronize(self, ranks: Ranks, device: torch.device) -> None:
        """Takes the first rank's, since replicas may have been measured before DDP copied it.

        Communicates only about new names, since one rank may rebuild a plan alone.
        """
        if list(self.values) == self._synchronized_names:
            return
        rank_values = ranks.gather_objects(self.values, device)
        if any(other.keys() != self.values.keys() for other in rank_values):
            raise ValueError(
                "the ranks cap different layers, so they cannot share relative caps. Set "
                "process_group to the ranks that hold replicas or shards of this model"
            )
        self.values = rank_values[0]
        self._synchronized_names = list(self.values)
