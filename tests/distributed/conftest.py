import inspect

import pytest
import torch
from worlds import WorkerPool


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="package")
def worker_pools():
    pools = {}
    yield pools
    for pool in pools.values():
        pool.stop()


@pytest.fixture
def world(request, worker_pools, tmp_path_factory):
    if request.param not in worker_pools:
        worker_pools[request.param] = WorkerPool(request.param, tmp_path_factory.mktemp("world"))
    return worker_pools[request.param]


def pytest_pyfunc_call(pyfuncitem):
    """A test that takes `world` runs on each of that world's ranks instead of in this process."""
    names = inspect.signature(pyfuncitem.function).parameters
    if "world" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    arguments.pop("world").run(pyfuncitem.function, arguments)
    return True
