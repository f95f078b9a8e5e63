"""The options, order and fixtures of `pytest bench`."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from environment import get_commit_info, get_machine_info
from measurement import Timer
from pytest_benchmark.fixture import BenchmarkFixture
from recording import JsonWriter, Recorder

# The most important tests run first, in case a run is interrupted. Any other test follows these.
# `test_step` measures the rows of `test_noise` and `test_projection` to choose its baselines, so
# those two take no further time.
TEST_ORDER = (
    "test_step", "test_noise", "test_projection", "test_l2", "test_clipping", "test_sampler",
    "test_spectral_norm", "test_group_sort", "test_unit_projection", "test_training",
)  # fmt: skip


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("lipkern").addoption
    add("--device", default="cpu", help="the torch device to measure (default: cpu)")
    add(
        "--baselines",
        metavar="PATTERNS",
        type=lambda text: text.split(","),
        default=[],
        help="comma-separated patterns of the PyTorch implementations to time, such as "
        "'*loop,*foreach' or '*' (default: those that can be fastest on the device)",
    )
    add("--wide-seed", type=int, default=121, help="the seed of test_wide's sample")
    add("--wide-rounds", type=int, default=1, help="each adds five test_wide cases for each model")


def pytest_configure(config: pytest.Config) -> None:
    if config.rootpath != Path(__file__).parent:
        raise pytest.UsageError(
            f"the benchmarks need bench/pytest.ini, but pytest chose {config.inipath}: pass only "
            "paths within bench/, and write options as --benchmark-json=PATH"
        )
    try:
        torch.empty(0, device=config.getoption("device"))
    except (AssertionError, RuntimeError) as error:
        raise pytest.UsageError(f"--device={config.getoption('device')}: {error}") from error


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Function]) -> None:
    """Several paths or node ids on the command line keep their order."""
    if len(config.args) == 1:
        ranks = {name: rank for rank, name in enumerate(TEST_ORDER)}
        items.sort(key=lambda item: ranks.get(item.originalname, len(ranks)))


def get_device(config: pytest.Config) -> torch.device:
    return torch.empty(0, device=config.getoption("device")).device


def pytest_benchmark_generate_machine_info(config: pytest.Config) -> dict[str, Any]:
    return get_machine_info(get_device(config))


def pytest_benchmark_generate_commit_info() -> dict[str, Any]:
    return get_commit_info()


@pytest.fixture(scope="session")
def device(pytestconfig: pytest.Config) -> torch.device:
    device = get_device(pytestconfig)
    if device.type == "cuda":
        # The default stream cannot be captured, and autograd's nodes keep the stream of their
        # creation, so all work runs on one other stream.
        torch.cuda.set_device(device)
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.Stream(device))
    gc.freeze()  # The collection after each test then skips the imported modules' objects.
    return device


@pytest.fixture
def timer(
    pytestconfig: pytest.Config, benchmark: BenchmarkFixture, device: torch.device
) -> Iterator[Timer]:
    torch.manual_seed(0)
    yield Timer(
        device,
        tuple(pytestconfig.getoption("baselines")),
        float(pytestconfig.getoption("benchmark_max_time")),
        pytestconfig.getoption("benchmark_min_rounds"),
        benchmark.disabled,
    )
    gc.collect()


@pytest.fixture(scope="session")
def json_writer(pytestconfig: pytest.Config) -> JsonWriter:
    return JsonWriter(pytestconfig)


@pytest.fixture
def recorder(benchmark: BenchmarkFixture, json_writer: JsonWriter) -> Recorder:
    return Recorder(benchmark, json_writer)
