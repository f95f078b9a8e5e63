"""Persistent worker processes on loopback that run each test function on every rank."""

import contextlib
import datetime
import gc
import importlib
import multiprocessing
import os
import sys
import traceback
from multiprocessing.connection import wait
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from support import assert_same
from torch.distributed.device_mesh import DeviceMesh

_TIMEOUT_SECONDS = 180  # A rank that has not replied by then is considered deadlocked.


class WorldConfig(NamedTuple):
    size: int
    device: str = "cpu"
    backend: str = "gloo"

    def __str__(self):
        return f"{self.size}-{self.device}-{self.backend}"


TWO, THREE, FOUR = WorldConfig(2), WorldConfig(3), WorldConfig(4)
# NCCL requires a GPU for each rank, but gloo lets two ranks share one.
SHARED_GPU, NCCL = WorldConfig(2, "cuda"), WorldConfig(1, "cuda", "nccl")


def parametrize_world(*configs):
    """Runs a test with each config. Its `world` argument is the rank's `RankContext`.

    Of the configs on the CPU, only the largest is in the default run.
    """
    max_cpu_size = max((config.size for config in configs if config.device == "cpu"), default=0)

    def list_marks(config):
        if config.device == "cuda":
            return [pytest.mark.gpu]
        return [pytest.mark.extended] * (config.size < max_cpu_size)

    params = [pytest.param(config, marks=list_marks(config)) for config in configs]
    return pytest.mark.parametrize("world", params, indirect=True, ids=str)


class RankContext(NamedTuple):
    rank: int
    size: int
    device: torch.device
    mesh: DeviceMesh


class WorkerPool:
    def __init__(self, config, store_directory):
        self.config, self.store_directory, self.start_count = config, store_directory, 0
        self.processes, self.pipes = [], []

    def _start(self):
        # Forked from one server, the ranks import torch only once.
        context = multiprocessing.get_context(
            "forkserver" if self.config.device == "cpu" else "spawn"
        )
        context.set_forkserver_preload(
            [
                "lipkern",
                "pytest",
                "hypothesis",
                "torch._dynamo",
                *(
                    f"torch.distributed.{name}"
                    for name in ("fsdp", "optim", "checkpoint.state_dict")
                ),
            ]
        )
        self.start_count += 1
        for rank in range(self.config.size):
            parent_pipe, child_pipe = context.Pipe()
            store = f"file://{self.store_directory}/store{self.start_count}"
            process = context.Process(
                target=_run_worker, args=(child_pipe, self.config, rank, store)
            )
            process.start()
            child_pipe.close()
            self.processes.append(process)
            self.pipes.append(parent_pipe)

    def run(self, function, arguments):
        if not self.processes:
            self._start()
        pending = list(self.pipes)
        try:
            for pipe in pending:
                pipe.send((function.__module__, function.__name__, arguments))
            while pending:
                ready = wait(pending, _TIMEOUT_SECONDS)
                assert ready, "timed out waiting for the ranks"
                for pipe in ready:
                    if failure := pipe.recv():
                        pytest.fail(f"rank {self.pipes.index(pipe)}: {failure}", pytrace=False)
                    pending.remove(pipe)
        except BaseException:  # The other ranks may be in a collective that will never end.
            self.stop()
            raise

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.pipes = [], []


def _run_worker(pipe, config, rank, store):
    gc.freeze()  # A collection would copy every page that the rank shares with the fork server.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    device = torch.device("cuda", 0) if config.device == "cuda" else torch.device("cpu")
    if config.device == "cuda":
        torch.cuda.set_device(device)
    timeout = datetime.timedelta(seconds=_TIMEOUT_SECONDS)
    dist.init_process_group(config.backend, store, timeout, config.size, rank)
    rank_context = RankContext(
        rank, config.size, device, DeviceMesh.from_group(dist.group.WORLD, config.device)
    )
    with contextlib.suppress(EOFError):
        while True:
            module, name, arguments = pipe.recv()
            try:
                torch.manual_seed(100 + rank)
                getattr(importlib.import_module(module), name)(world=rank_context, **arguments)
            except BaseException:
                pipe.send(traceback.format_exc())
            else:
                pipe.send("")


def gather_from_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_same_on_every_rank(value):
    values = gather_from_ranks(value)
    assert_same(values, [value] * len(values))


def assert_norm_at_cap(norm, cap, p):
    """A tracked l2 norm is an overestimate, most of all just after a large weight change."""
    low, high = (0.9, 1.02) if p == 2 else (1 - 1e-5, 1 + 2e-6)
    assert low <= norm / cap <= high, norm


def create_single_rank_group(world):
    """A process group that contains only this rank."""
    return [dist.new_group([rank]) for rank in range(world.size)][world.rank]


@contextlib.contextmanager
def record_collectives():
    """Yields a list that, on exit, has the name of each collective that ran."""
    names = []
    with torch.autograd.profiler.profile() as profile:
        yield names
    names += [event.name[6:] for event in profile.function_events if event.name[:6] == "c10d::"]
