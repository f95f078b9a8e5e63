"""The models, workloads and baselines that several benchmarks share."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from measurement import Measurement, Timer
from projection_baselines import UNIT_NORM, list_projection_implementations, make_torch_projection
from results import BARE_ADAM, LIPKERN
from step_baselines import STEP_IMPLEMENTATIONS, make_torch_step
from torch import Tensor, nn

import lipkern
from lipkern._bench.models import MODELS, Model
from lipkern._bench.timing import Call
from lipkern._bench.torch_clipping import CLIPPING_ALGORITHMS
from lipkern._bench.workload import METHODS, Workload

NORMS = {"l1": 1, "l2": 2, "linf": math.inf, "2toinf": UNIT_NORM}
SPHERE_NORMS = {"2toinf": UNIT_NORM, "1to2": (1, 2), "fro": "fro"}
DEFAULT_MODELS = ("mlp30", "resnet20", "vgg19", "resnet50", "gpt2")
LINE_CASES = [(norm, method) for method in METHODS for norm in ("linf", "l1")]
MODEL_LINE_CASES = [(model, *case) for case, model in itertools.product(LINE_CASES, DEFAULT_MODELS)]
# Below this many parameters a CPU's time goes to call overhead, which a whole-model graph removes.
SMALL_MODEL_SIZE = 2_000_000


def build_stack(layer_count: int, width: int) -> nn.Module:
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layer_count)))


def build_classifier(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(784, width), nn.Linear(width, width), nn.Linear(width, 10))


def build_conv1d_matrices() -> nn.Module:
    """Returns the matrices of "gpt2" transposed, as Hugging Face's GPT-2 stores them."""
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        linears = [x for x in MODELS["gpt2"].build() if isinstance(x, nn.Linear)]
    return nn.Sequential(*(Conv1D(x.out_features, x.in_features) for x in linears))


ALL_MODELS = {
    **MODELS,
    "mlp256": Model(functools.partial(build_classifier, 256), (1, 784)),
    "mlp1024": Model(functools.partial(build_classifier, 1024), (1, 784)),
    "gpt2_conv1d": Model(build_conv1d_matrices, (1, 768)),
    "200_tensors": Model(lambda: build_stack(100, 4), (1, 4)),
    "48x80": Model(lambda: nn.Linear(80, 48, bias=False), (1, 80)),
}


@functools.cache
def build_model(name: str, device: torch.device) -> nn.Module:
    """The result is shared, and must not be modified."""
    torch.manual_seed(0)
    with device:
        return ALL_MODELS[name].build()


@functools.lru_cache(maxsize=2)
def _build_workload(model: str, device: torch.device, norm: str, method: str) -> Workload:
    module = build_model(model, device)
    torch.manual_seed(0)
    example = torch.randn(1, *ALL_MODELS[model].input_shape[1:], device=device)
    return Workload(module, example, NORMS[norm], method)


def make_workload(
    model: str, device: torch.device, norm: str = "linf", method: str = "rescale"
) -> Workload:
    """Returns a new copy. Consecutive calls share the gradients and the computation of the caps."""
    return _build_workload(model, device, norm, method).clone()


def is_large_on_cpu(params: Sequence[Tensor]) -> bool:
    return params[0].is_cpu and sum(param.numel() for param in params) > SMALL_MODEL_SIZE


def is_default_baseline(name: str, workload: Workload) -> bool:
    """Omits the implementations that take long to compile or run, where they are never fastest."""
    algorithm, _, execution = name.rpartition("/")
    is_large = is_large_on_cpu(workload.params)
    if algorithm == "sort":  # The compiler calls the same sorting kernel.
        return execution == "loop" and not is_large
    if algorithm in CLIPPING_ALGORITHMS:
        return True
    if execution.startswith("batched") and len(workload.layers) == 1:
        return False
    if workload.params[0].is_cpu and name in ("update_graph", "power/compiled"):
        return False
    return execution in ("loop", "foreach", "compiled") if is_large else execution != "compiled"


def list_projection_baselines(timer: Timer, workload: Workload) -> list[str]:
    names = list_projection_implementations(workload)
    return timer.select_baselines(names, lambda name: is_default_baseline(name, workload))


def assert_caps_bind(constraint: lipkern.Constraint) -> None:
    for name, layer in constraint.state_dict()["layers"].items():
        hit_count, step_count = layer["counts"].tolist()
        assert hit_count == step_count > 0, (
            f"{name}: cap bound in {hit_count} of {step_count} steps"
        )


def make_bare_adam(workload: Workload) -> Call:
    return make_torch_step(workload.clone(), "loop", sigma=0)


def make_capped_step(workload: Workload) -> tuple[Call, lipkern.Constraint]:
    optimizer, constraint = workload.make_optimizer(), workload.make_constraint()
    constraint.attach(optimizer)
    return optimizer.step, constraint


def measure_capped_step(
    timer: Timer, workload: Workload, baselines: dict[str, Call]
) -> list[Measurement]:
    bare_step = make_bare_adam(workload)
    step, constraint = make_capped_step(workload)
    rows = timer.measure({LIPKERN: step, BARE_ADAM: bare_step, **baselines})
    assert_caps_bind(constraint)
    return rows


# The next two are cached because `test_step` also chooses its baselines by them.
@functools.cache
def measure_noise(timer: Timer, model: str) -> list[Measurement]:
    workload = make_workload(model, timer.device)
    names = timer.select_baselines(STEP_IMPLEMENTATIONS, lambda x: is_default_baseline(x, workload))
    calls = {name: make_torch_step(workload.clone(), name) for name in names}
    calls[BARE_ADAM] = make_bare_adam(workload)
    return timer.measure(calls | {LIPKERN: workload.make_optimizer().step})


@functools.cache
def measure_projection(timer: Timer, model: str, norm: str, method: str) -> list[Measurement]:
    """The implementations share the weights, which are restored before every call."""
    workload = make_workload(model, timer.device, norm, method)
    constraint, names = workload.make_constraint(), list_projection_baselines(timer, workload)
    calls = {name: make_torch_projection(workload, name) for name in names}
    if timer.device.type == "cuda" and (norm, method) == ("l2", "nearest"):
        calls[BARE_ADAM] = make_bare_adam(workload)
    rows = timer.measure(calls | {LIPKERN: constraint.project}, workload.make_reset())
    assert_caps_bind(constraint)
    return rows
