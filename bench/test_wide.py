"""A seeded sample of model × optimiser × norm × dtype × layout × interface, in eager mode.

To limit the duration it omits sorting, and compiles one baseline for each projection without a
step, in any norm but l2.
"""

import copy
import functools
import itertools
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import pytest
import torch
from compilation import is_eager
from measurement import Timer
from projection_baselines import list_projection_implementations, make_torch_projection
from recording import Recorder
from results import LIPKERN
from step_baselines import STEP_IMPLEMENTATIONS, make_torch_step
from torch import nn
from workloads import NORMS, build_stack, is_default_baseline

import lipkern
from lipkern import _C
from lipkern._bench.models import MODELS, Model
from lipkern._bench.timing import Call, chain_calls
from lipkern._bench.workload import METHODS, OPTIMIZERS, SIGMA, Workload

TIME_FACTOR = 0.5
# A whole-model graph compiles in about half a second for each layer.
MAX_GRAPH_LAYERS = 10


def build_random_model() -> nn.Module:
    """Draws the shapes from the global generator, which `--wide-seed` sets."""
    layers: list[nn.Module] = []
    channels = 5
    for _ in range(random.randint(4, 9)):
        size, width = random.choice([1, 3, 3, 5]), random.randint(5, 300)
        layers.append(nn.Conv2d(channels, width, size, random.choice([1, 1, 2]), size // 2))
        channels = width
    widths = [channels, *(random.randint(10, 2000) for _ in range(3))]
    dense = [nn.Linear(*pair) for pair in itertools.pairwise(widths)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), *dense)


WIDE_MODELS = {
    **MODELS,
    "64x64": Model(lambda: nn.Linear(64, 64, bias=False), (1, 64)),
    "tall": Model(lambda: nn.Linear(12, 400_000, bias=False), (1, 12)),
    "wide": Model(lambda: nn.Linear(400_000, 12, bias=False), (1, 400_000)),
    "tiny": Model(lambda: build_stack(2500, 4), (1, 4)),
    "random": Model(build_random_model, (1, 5, 27, 27)),
}


class Case(NamedTuple):
    model: str
    optimizer: str
    """The name is empty for a projection alone."""
    noise: bool
    norm: str
    """The name is empty for a step alone."""
    method: str
    interface: str
    dtype: str
    channels_last: bool
    threads: int
    backend: str


def cycle_shuffled(*values: Any) -> Iterator[Any]:
    while True:
        yield from random.sample(values, len(values))


def sample_cases(round_count: int) -> Iterator[Case]:
    """Each round gives each model five kinds of case. Other values occur equally often."""
    optimizers = cycle_shuffled(*OPTIMIZERS)
    projections = cycle_shuffled(*itertools.product(("l1", "linf", "2toinf"), METHODS))
    step_interfaces = cycle_shuffled("optimiser", "optimiser", "compiled")
    projection_interfaces = cycle_shuffled("Constraint", "function", "compiled")
    backends = [name for name in _C.list_cpu_backends() if name not in ("reference", "baseline")]
    settings = [
        cycle_shuffled("float32", "float32", "bfloat16", "float16", "float64"),
        cycle_shuffled(False, True),
        cycle_shuffled(1, 2),
        cycle_shuffled(*backends or ["baseline"]),
    ]
    for model, _ in itertools.product(WIDE_MODELS, range(round_count)):
        for kind in (
            (next(optimizers), True, *next(projections), next(step_interfaces)),
            (next(optimizers), True, "", "", next(step_interfaces)),
            (next(optimizers), False, "", "", "optimiser"),
            ("", False, *next(projections), next(projection_interfaces)),
            ("", False, "l2", "rescale", "Constraint"),
        ):
            yield Case(model, *kind, *map(next, settings))


def make_lipkern_call(case: Case, workload: Workload) -> Call:
    def project() -> object:
        return lipkern.project_(workload.modules, workload.caps, workload.p, method=workload.method)

    call = project
    if case.optimizer:
        optimizer = workload.make_optimizer(case.optimizer, SIGMA * case.noise)
        if case.norm:
            workload.make_constraint().attach(optimizer)
        call = optimizer.step
    elif case.interface == "Constraint":
        call = workload.make_constraint().project
    return torch.compile(call) if case.interface == "compiled" else call


def make_projection_baselines(timer: Timer, case: Case, workload: Workload) -> dict[str, Call]:
    execution = "graph" if len(workload.layers) <= MAX_GRAPH_LAYERS else "compiled"
    compiled_name = f"{'fixed' if workload.has_thresholds else 'scale'}/{execution}"

    def is_default(name: str) -> bool:
        if name == compiled_name:
            return not case.optimizer
        return is_eager(name) and "sort" not in name and is_default_baseline(name, workload)

    names = timer.select_baselines(list_projection_implementations(workload), is_default)
    calls = {name: make_torch_projection(workload, name) for name in names}
    if case.norm == "l2" and all(isinstance(module, nn.Linear) for module in workload.modules):
        modules = workload.clone().modules  # For a dense layer, spectral_norm has the same norm.
        for module in modules:
            nn.utils.parametrizations.spectral_norm(module, n_power_iterations=4)
        calls["spectral_norm"] = torch.no_grad()(lambda: [module.weight for module in modules])
    return calls


def make_step_baselines(timer: Timer, case: Case, workload: Workload) -> dict[str, Call]:
    """In a capped step, each is followed by the fastest projection."""
    calls, projections = {}, []
    if case.norm:
        clone = workload.clone()
        baselines = make_projection_baselines(timer, case, clone)
        (row,) = timer.measure(baselines, clone.make_reset(), TIME_FACTOR / 3, use_graphs=False)
        projections = row.rank_baselines()[:1]
    for name in timer.select_baselines(STEP_IMPLEMENTATIONS, is_eager):
        clone = workload.clone()
        calls[" + ".join([name, *projections])] = chain_calls(
            make_torch_step(clone, name, case.optimizer, SIGMA * case.noise),
            *(make_torch_projection(clone, projection) for projection in projections),
        )
    return calls


@functools.lru_cache(maxsize=1)
def build_seeded_model(name: str, seed: int, device: torch.device) -> nn.Module:
    random.seed(seed)
    torch.manual_seed(seed)
    return WIDE_MODELS[name].build().to(device)


def format_case(case: Case) -> str:
    fields = case._replace(threads=f"threads{case.threads}")._asdict()
    return "-".join(key if value is True else value for key, value in fields.items() if value)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    random.seed(metafunc.config.getoption("wide_seed"))
    cases = list(sample_cases(metafunc.config.getoption("wide_rounds")))
    metafunc.parametrize("case", cases, ids=format_case)


@pytest.fixture(autouse=True)
def configure_process(case: Case) -> Iterator[None]:
    thread_count, backend = torch.get_num_threads(), _C.get_cpu_backend()
    torch.compiler.reset()
    torch.set_num_threads(case.threads)
    _C.select_cpu_backend(case.backend)
    yield
    torch.set_num_threads(thread_count)
    _C.select_cpu_backend(backend)


def test_wide(timer: Timer, recorder: Recorder, pytestconfig: pytest.Config, case: Case) -> None:
    seed = pytestconfig.getoption("wide_seed")
    model = build_seeded_model(case.model, seed, timer.device)
    example = torch.randn(1, *WIDE_MODELS[case.model].input_shape[1:], device=timer.device)
    dtype = getattr(torch, case.dtype)
    model = copy.deepcopy(model).to(dtype)
    if case.channels_last:
        model.to(memory_format=torch.channels_last)
    workload = Workload(
        model, example.to(dtype), NORMS[case.norm or "linf"], case.method or "rescale"
    )
    make_baselines = make_step_baselines if case.optimizer else make_projection_baselines
    calls = make_baselines(timer, case, workload)
    is_sgld = (case.optimizer, case.noise, case.norm) == ("SGD", True, "")
    if is_sgld and workload.params[0].itemsize > 2 and recorder.check_library("torch_sgld"):
        from torch_sgld import SGLD

        calls["torch_sgld"] = SGLD(workload.clone().params, lr=0.02, momentum=0.9).step
    calls[LIPKERN] = make_lipkern_call(case, workload)
    setup = None if case.optimizer else workload.make_reset()
    rows = timer.measure(calls, setup, TIME_FACTOR, use_graphs=False)
    is_capped_step = bool(case.optimizer and case.norm)
    recorder.add_rows(rows, case._asdict() | {"seed": seed}, name_by_rank=is_capped_step)
