"""Timing of calls side by side."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

Call = Callable[[], object]

_GPU_BATCH_SIZE = 10  # Calls between synchronisations, since training does not wait after each.
_TURN_COUNT = 3


class Timing(NamedTuple):
    median: float
    """Seconds."""
    spread: float
    """Half the interquartile range, over the median."""


def chain_calls(*calls: Call) -> Call:
    if len(calls) == 1:
        return calls[0]

    def call() -> None:
        for each in calls:
            each()

    return call


def capture_graph(call: Call) -> Call:
    """Warms up `call`, captures it in a CUDA graph, and returns the replay."""
    for _ in range(3):
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph.replay


def time_calls(
    calls: Mapping[str, Call], device: torch.device, setup: Call | None = None, budget: float = 0.3
) -> dict[str, Timing]:
    """Times each call for about `budget` seconds, in turns, so that all see the same noise.

    `setup` precedes every call. It is not timed on the CPU; on a GPU its time is subtracted.
    A call that takes longer than `budget` and twice the median call gets only the first turn.
    """
    batch_size, runs = 1, dict(calls)
    if device.type != "cpu":
        if setup:
            runs = {"": setup} | {name: chain_calls(setup, call) for name, call in runs.items()}
        batch_size, setup = _GPU_BATCH_SIZE, None
        runs = {
            name: chain_calls(*[call] * batch_size, lambda: torch.accelerator.synchronize(device))
            for name, call in runs.items()
        }

    def time_run(run: Call) -> float:
        if setup:
            setup()
        start = time.perf_counter()
        run()
        return (time.perf_counter() - start) / batch_size

    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(_TURN_COUNT):
        for name, run in runs.items():
            if min(samples[name], default=0) < budget:
                time_run(run)  # Compiles, or refills the caches after the other calls.
            deadline = time.perf_counter() + budget / _TURN_COUNT
            samples[name].append(time_run(run))
            while time.perf_counter() < deadline:
                samples[name].append(time_run(run))
        limit = max(budget, 2 * statistics.median(map(min, samples.values())))
        runs = {name: run for name, run in runs.items() if min(samples[name]) <= limit}
    overhead = statistics.median(samples.pop("", [0.0]))
    return {name: _summarize(values, overhead) for name, values in samples.items()}


def _summarize(samples: list[float], overhead: float) -> Timing:
    low, median, high = statistics.quantiles(samples * 2, method="inclusive")  # It needs two.
    return Timing(median - overhead, (high - low) / 2 / (median - overhead))
