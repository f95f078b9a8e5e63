"""Measures one table row's calls, eagerly and as CUDA graphs."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import pytest
import torch
from cuda_graphs import capture_graph, is_synchronizing
from results import EAGER, GRAPH, SYNCHRONIZES, is_baseline

from lipkern._bench.timing import Call, sample_calls, time_round


@dataclass
class Measurement:
    mode: str
    samples: dict[str, list[float]] = field(default_factory=dict)
    """This maps each implementation to the seconds of its rounds."""
    omitted: dict[str, str] = field(default_factory=dict)
    """This maps each implementation without samples to the reason."""
    errors: list[Exception] = field(default_factory=list)
    """They fail the test, after the remaining samples are recorded."""

    def rank_baselines(self) -> list[str]:
        """Returns the baselines' names, the fastest first."""
        names = filter(is_baseline, self.samples)
        return sorted(names, key=lambda name: statistics.median(self.samples[name]))


@dataclass(frozen=True)
class Timer:
    device: torch.device
    patterns: tuple[str, ...]
    max_time: float
    min_rounds: int
    is_disabled: bool
    """With `--benchmark-disable`, each implementation runs once in each mode."""

    def select_baselines(
        self, names: Iterable[str], is_default: Callable[[str], bool] = lambda _: True
    ) -> list[str]:
        if not self.patterns:
            return list(filter(is_default, names))
        names = list(names)
        selected = [x for x in names if any(fnmatchcase(x, pattern) for pattern in self.patterns)]
        if not selected:
            pytest.skip(f"--baselines={','.join(self.patterns)} matches none of {names}")
        return selected

    def measure(
        self,
        calls: dict[str, Call],
        setup: Call | None = None,
        time_factor: float = 1,
        use_graphs: bool = True,
    ) -> list[Measurement]:
        """Returns one result for each mode. A call runs for `time_factor` times `max_time`."""
        rows = [self._sample(Measurement(EAGER), calls, setup, time_factor)]
        if use_graphs and self.device.type == "cuda":
            row = Measurement(GRAPH)
            replays = _capture_calls(row, {name: calls[name] for name in rows[0].samples}, setup)
            if not row.errors:
                self._sample(row, replays, setup, time_factor)
            rows.append(row)
        return rows

    def _sample(
        self, row: Measurement, calls: dict[str, Call], setup: Call | None, time_factor: float
    ) -> Measurement:
        for name, call in calls.items():
            try:  # The first call compiles.
                row.samples[name] = [time_round(call, self.device, setup)]
            except Exception as error:
                if not is_baseline(name):
                    raise
                row.omitted[name] = f"raised {type(error).__name__}"
                row.errors.append(error)
        if not self.is_disabled:
            calls = {name: calls[name] for name in row.samples}
            options = self.max_time * time_factor, self.min_rounds, row.rank_baselines()
            row.samples = sample_calls(calls, self.device, setup, *options)
        return row


def _capture_calls(row: Measurement, calls: dict[str, Call], setup: Call | None) -> dict[str, Call]:
    """A baseline that cannot be captured is omitted. For any other call that is an error."""
    replays = {}
    for name, call in calls.items():
        if setup:
            setup()
        try:
            if is_baseline(name) and is_synchronizing(call):
                row.omitted[name] = SYNCHRONIZES
            else:
                replays[name] = capture_graph(call)
        except Exception as error:
            row.omitted[name] = f"raised {type(error).__name__} in CUDA graph capture"
            if not is_baseline(name):
                row.errors.append(error)
    return replays
