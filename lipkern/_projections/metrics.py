"""What the last projection measured, for logging."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.upload import upload_indices


class Metrics(NamedTuple):
    """One entry for each capped layer. The tensors are copies, on the first layer's device."""

    names: tuple[str, ...]
    norms: Tensor
    """From before the last projection, and NaN before the first. In l2, the step's estimates."""
    caps: Tensor
    hit_rates: Tensor
    """The share of all projections at which the cap was exceeded."""

    def to_dict(self) -> dict[str, float]:
        """Keys such as "norm/fc1", "cap/fc1" and "hit_rate/fc1". This waits for the device."""
        columns = {"norm": self.norms, "cap": self.caps, "hit_rate": self.hit_rates}
        return {
            f"{prefix}/{name}": value
            for prefix, column in columns.items()
            for name, value in zip(self.names, column.tolist(), strict=True)
        }


class Records(NamedTuple):
    """The tensors that the kernels keep for some layers. A name may occur at several sizes."""

    names: list[str]
    norms: Tensor
    caps: Tensor
    hit_counts: Tensor
    step_counts: Tensor
    factors: Tensor | None
    """What `norms` and `caps` are multiplied by to give the layers' values, if not all are 1."""


class MetricsReader:
    def __init__(self, names: Sequence[str], records: Sequence[Records]) -> None:
        self._names, self._records = tuple(dict.fromkeys(names)), records
        positions = {name: i for i, name in enumerate(self._names)}
        self._targets = [positions[name] for each in records for name in each.names]
        is_in_order = len(records) == 1 and self._targets == list(range(len(positions)))
        self._is_final = is_in_order and records[0].factors is None

    def read(self) -> Metrics:
        if self._is_final:
            _, norms, caps, hit_counts, step_counts, _ = self._records[0]
            return Metrics(self._names, norms.clone(), caps.clone(), hit_counts / step_counts)
        if not self._records:
            return Metrics((), *torch.empty(3, 0))
        like = self._records[0].norms
        parts = []
        for _, norms, caps, hit_counts, step_counts, factors in self._records:
            factor = 1 if factors is None else factors
            parts.append(torch.stack([norms * factor, caps * factor, hit_counts / step_counts]))
        table = torch.cat([part.to(like) for part in parts], dim=1)
        index = upload_indices(self._targets, like.device).expand(3, -1)
        merged = like.new_zeros(3, len(self._names)).scatter_reduce_(1, index, table, "amax")
        return Metrics(self._names, merged[0], merged[1], merged[2].float())
