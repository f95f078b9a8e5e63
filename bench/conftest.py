"""Benchmarks in one group differ only in `way`. bench/report.py turns their JSON into tables."""

import functools
import time

import pytest
import torch

from lipkern import _C, __version__
from lipkern._bench.models import MODELS
from lipkern._bench.timing import as_graph, finished, in_sequence
from lipkern._bench.workload import Workload

_BUDGET = 0.6  # Seconds for each benchmark.


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="cpu or cuda")


def pytest_generate_tests(metafunc):
    if "timed" in metafunc.fixturenames:
        on_gpu = metafunc.config.getoption("--device") != "cpu"
        metafunc.parametrize("mode", ["eager", "graph"] if on_gpu else ["eager"])


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info["lipkern"] = {
        "version": __version__,
        "torch": torch.__version__,
        "instructions": _C.get_cpu_backend(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if config.getoption("--device") != "cpu" else None,
    }


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def workload(device):
    @functools.lru_cache(maxsize=1)
    def build(name):
        torch.manual_seed(0)
        return MODELS[name].build().to(device)

    def make(name, p, dtype=torch.float32):
        torch.compiler.reset()
        example = torch.randn(1, *MODELS[name].input_shape[1:], device=device)
        return Workload(build(name), example, p, dtype)

    return make


@pytest.fixture
def timed(benchmark, device, mode):
    """Times `call`, with an untimed `before` ahead of each one."""

    def run(call, before=None):
        if device.type != "cpu" and before:  # A GPU has it in the timing, for every way alike.
            call, before = in_sequence(before, call), None
        calls, benchmark.extra_info["calls"] = finished(
            as_graph(call) if mode == "graph" else call, device
        )
        for _ in range(3):
            if before:
                before()
            start = time.perf_counter()
            calls()
        rounds = min(max(int(_BUDGET / (time.perf_counter() - start)), 7), 2000)
        benchmark.pedantic(calls, setup=before, rounds=rounds)

    return run
