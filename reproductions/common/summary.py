"""The mean and the standard deviation of a result over the seeds."""

import statistics
from collections.abc import Iterable
from typing import NamedTuple, Self


class Summary(NamedTuple):
    mean: float
    deviation: float | None
    """A single value has no deviation."""

    @classmethod
    def from_values(cls, values: Iterable[float]) -> Self:
        values = list(values)
        return cls(statistics.mean(values), statistics.stdev(values) if len(values) > 1 else None)

    def __format__(self, mean_format: str) -> str:
        mean = format(self.mean, mean_format or ".1f")
        return mean if self.deviation is None else f"{mean} ± {self.deviation:.1f}"

    def __str__(self) -> str:
        return format(self)
