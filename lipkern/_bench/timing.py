"""Timing of several calls in alternating turns."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Mapping

import torch

Call = Callable[[], object]

# An accelerator is synchronised after this many calls, since training does not wait after each.
_BATCH_SIZE = 10
# A slow baseline is not repeated if it takes this many times as long as the fastest baseline.
_ELIMINATION_RATIO = 2


def chain_calls(*calls: Call) -> Call:
    if len(calls) == 1:
        return calls[0]

    def call() -> None:
        for each in calls:
            each()

    return call


def time_round(
    call: Call, device: torch.device, setup: Call | None = None, batch_size: int = 1
) -> float:
    """Returns the mean seconds of `batch_size` calls, from an idle device to an idle device."""
    is_asynchronous, batch = device.type != "cpu", chain_calls(*[call] * batch_size)
    if setup:
        setup()
    if is_asynchronous:
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    batch()
    if is_asynchronous:
        torch.accelerator.synchronize(device)
    return (time.perf_counter() - start) / batch_size


def sample_calls(
    calls: Mapping[str, Call],
    device: torch.device,
    setup: Call | None,
    max_time: float,
    turn_count: int,
    baselines: Collection[str] = (),
) -> dict[str, list[float]]:
    """Returns the seconds of each round of each call. Every call must have run once before.

    The calls alternate for `turn_count` turns, so that all see the same load on the machine. Each
    runs for about `max_time` seconds in total; with 0, exactly once in a turn. `setup` precedes
    every call and is not timed. Of `baselines` only the fastest matters, so one that exceeds both
    `max_time` and twice the fastest gets no further turn.
    """
    batch_size = _BATCH_SIZE if device.type != "cpu" and max_time and not setup else 1
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(turn_count):
        for name, call in calls.items():
            # The first call of a turn refills the caches, which is negligible in a slow call.
            if (seconds := time_round(call, device, setup)) >= max_time:
                samples[name].append(seconds)
                continue
            deadline = time.perf_counter() + max_time / turn_count
            samples[name].append(time_round(call, device, setup, batch_size))
            while time.perf_counter() < deadline:
                samples[name].append(time_round(call, device, setup, batch_size))
        best = {name: min(samples[name]) for name in calls if name in baselines}
        limit = max(max_time, _ELIMINATION_RATIO * min(best.values(), default=math.inf))
        calls = {name: call for name, call in calls.items() if best.get(name, 0) <= limit}
    return samples


def time_calls(
    calls: Mapping[str, Call],
    device: torch.device,
    setup: Call | None = None,
    max_time: float = 0.3,
) -> dict[str, float]:
    """Returns each call's median seconds after a warm-up. Any call but "lipkern" is a baseline."""
    for call in calls.values():
        time_round(call, device, setup)
    samples = sample_calls(calls, device, setup, max_time, 3, calls.keys() - {"lipkern"})
    return {name: statistics.median(seconds) for name, seconds in samples.items()}
