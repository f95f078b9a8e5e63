"""The turns of `lipkern._bench.timing` and the modes of bench/measurement.py, on a fake clock."""

import itertools
import types

import measurement
import pytest
import torch

from lipkern._bench import timing

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


class FakeClock:
    """A call's seconds pass at once on a CPU, and at the next synchronisation on a GPU."""

    def __init__(self):
        self.now, self.queued_seconds, self.call_names = 0.0, 0.0, []

    def make_call(self, name, seconds, device=CPU):
        def call():
            self.call_names.append(name)
            self.queued_seconds += seconds
            if device == CPU:
                self.synchronize(device)

        return call

    def synchronize(self, device):
        self.now, self.queued_seconds = self.now + self.queued_seconds, 0.0


@pytest.fixture
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(torch.accelerator, "synchronize", clock.synchronize)
    return clock


@pytest.mark.parametrize("has_setup", [False, True])
@pytest.mark.parametrize("device", [CPU, CUDA], ids=str)
def test_times_include_queued_work_and_exclude_the_setup(clock, device, has_setup):
    seconds = {"lipkern": 0.001, "loop": 0.02}
    calls = {name: clock.make_call(name, x, device) for name, x in seconds.items()}
    setup = clock.make_call("setup", 0.03, device) if has_setup else None
    assert timing.time_calls(calls, device, setup) == pytest.approx(seconds)
    assert not has_setup or set(clock.call_names[::2]) == {"setup"}


def test_calls_alternate_and_share_max_time_between_their_turns(clock):
    calls = {name: clock.make_call(name, 0.01) for name in "ab"}
    samples = timing.sample_calls(calls, CPU, None, 1.0, 4)
    assert [name for name, _ in itertools.groupby(clock.call_names)] == list("ab" * 4)
    assert sum(samples["a"]) == pytest.approx(1.0, abs=4 * 0.01)


def test_without_max_time_a_turn_is_one_call(clock):
    calls = {name: clock.make_call(name, 0.01, CUDA) for name in "ab"}
    timing.sample_calls(calls, CUDA, None, 0, 3)
    assert clock.call_names == list("ab" * 3)


def test_only_a_slow_baseline_far_behind_the_fastest_is_not_repeated(clock):
    seconds = {"lipkern": 9.0, "fastest": 1.0, "close": 1.9, "slow": 5.0}
    timing.time_calls({name: clock.make_call(name, x) for name, x in seconds.items()}, CPU)
    assert [clock.call_names.count(name) for name in seconds] == [4, 4, 4, 2]


@pytest.fixture
def measure_on_fake_gpu(clock, monkeypatch):
    def measure(synchronizing=(), uncapturable=(), raising=(), is_disabled=False):
        names = ["lipkern", "loop", "foreach", "graph"]
        calls = {name: clock.make_call(name, 0.02, CUDA) for name in names}
        calls |= dict.fromkeys(raising, lambda: 1 / 0)

        def capture_graph(call):
            if call in map(calls.get, uncapturable):
                raise RuntimeError("capture failed")
            return clock.make_call("replay", 0.01, CUDA)

        monkeypatch.setattr(measurement, "capture_graph", capture_graph)
        synchronizing_calls = [calls[name] for name in synchronizing]
        monkeypatch.setattr(measurement, "is_synchronizing", synchronizing_calls.__contains__)
        return measurement.Timer(CUDA, (), 0.3, 3, is_disabled).measure(calls)

    return measure


def test_a_baseline_that_cannot_be_captured_keeps_its_eager_time(measure_on_fake_gpu):
    eager, graph = measure_on_fake_gpu(synchronizing=["loop"], uncapturable=["foreach"])
    assert len(eager.samples) == 4 and eager.samples["foreach"][0] == pytest.approx(0.02)
    assert list(graph.samples) == ["lipkern", "graph"]
    assert graph.samples["lipkern"][0] == pytest.approx(0.01)
    assert list(graph.omitted) == ["loop", "foreach"] and not graph.errors


def test_failing_to_capture_lipkern_is_an_error_that_keeps_the_eager_row(measure_on_fake_gpu):
    eager, graph = measure_on_fake_gpu(uncapturable=["lipkern"])
    assert len(eager.samples) == 4 and not graph.samples
    assert list(map(str, graph.errors)) == ["capture failed"]


def test_a_baseline_that_raises_is_an_error_that_keeps_the_others(measure_on_fake_gpu):
    eager, graph = measure_on_fake_gpu(raising=["loop"])
    assert list(eager.samples) == list(graph.samples) == ["lipkern", "foreach", "graph"]
    assert eager.omitted == {"loop": "raised ZeroDivisionError"} and len(eager.errors) == 1


def test_a_disabled_timer_calls_once_in_each_mode(measure_on_fake_gpu, clock):
    measure_on_fake_gpu(is_disabled=True)
    assert clock.call_names == ["lipkern", "loop", "foreach", "graph", *["replay"] * 4]
