"""Small models, layouts and comparisons that several test files share."""

import contextlib
import functools
import math
import re

import pytest
import torch
from backend_registry import PRIMARY_BACKENDS
from torch import nn
from torch.utils._pytree import tree_map_only

import lipkern
from lipkern import optim
from lipkern._core.rule_config import RULES

INF = math.inf
TWO_TO_INF, ONE_TO_TWO = (2, INF), (1, 2)
LINE_NORMS = {"1": 1, "inf": INF, "2,inf": TWO_TO_INF, "1,2": ONE_TO_TWO}
COLUMN_NORMS = (1, ONE_TO_TWO)  # Their lines are the columns of a matrix.
FLOATS = (torch.float32, torch.float64)
HALVES = (torch.bfloat16, torch.float16)

# Each optimiser, with the options that give it the most state.
FULL_STATE = {
    "Adam": {"amsgrad": True},
    "AdamW": {"amsgrad": True},
    "RMSprop": {"momentum": 0.8, "centered": True},
    "Adadelta": {},
    "SGD": {"momentum": 0.8, "dampening": 0.1},
}

BUSY_CYCLES = 10**9  # Half a second on a GPU, far longer than the host needs to queue a step.

SAMPLERS = {
    "SGLD": optim.SGLD,
    "pSGLD": functools.partial(optim.SGLD, preconditioned=True),
    "SGHMC": optim.SGHMC,
}

every_sampler = pytest.mark.parametrize("name", SAMPLERS)
every_optimizer = pytest.mark.parametrize("name", FULL_STATE)
every_p = pytest.mark.parametrize("p", [1, 2, INF])
absolute_sums = pytest.mark.parametrize("p", [1, INF])
every_line_norm = pytest.mark.parametrize("p", LINE_NORMS.values(), ids=LINE_NORMS)
every_fused_norm = pytest.mark.parametrize(
    "p", [*LINE_NORMS.values(), "fro"], ids=[*LINE_NORMS, "fro"]
)
ball_and_sphere = pytest.mark.parametrize("equality", [False, True], ids=["ball", "sphere"])
every_method = pytest.mark.parametrize("method", ["nearest", "rescale"])
every_dtype = pytest.mark.parametrize("dtype", FLOATS + HALVES, ids=str)
every_half = pytest.mark.parametrize("dtype", HALVES, ids=str)
# For cases that are too large to repeat, or that test the layers above the back ends.
best_backends = pytest.mark.parametrize("device", PRIMARY_BACKENDS, indirect=True)


def extend_cases(values, default_count=1):
    """Values for `parametrize`. Those after the first `default_count` are marked `extended`."""
    return [
        pytest.param(value, marks=[pytest.mark.extended] * (index >= default_count))
        for index, value in enumerate(values)
    ]


def make_optimizer(name, params, **options):
    defaults = {"lr": 0.01, "sigma": 0.1, "seed": 7, **FULL_STATE[name]}
    return getattr(optim, f"Langevin{name}")(params, **defaults | options)


def make_sampler(name, params, **options):
    defaults = {"lr": 0.01, "temperature": 0.1, "localization": 2.0, "seed": 7}
    return SAMPLERS[name](params, **defaults | options)


def make_torch_optimizer(name, params, **options):
    defaults = {"lr": 0.01, "foreach": False, **FULL_STATE[name]}
    return getattr(torch.optim, name)(params, **defaults | options)


@functools.lru_cache(maxsize=64)
def _sample_normal(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def randn(*shape, seed=0, device="cpu", dtype=torch.float32):
    """The same values on every device."""
    return _sample_normal(shape, seed).to(device, dtype, copy=True)


def make_parameters(*shapes, device="cpu", dtype=torch.float32):
    return [
        nn.Parameter(randn(*shape, seed=i, device=device, dtype=dtype))
        for i, shape in enumerate(shapes)
    ]


def set_gradients(params, seed=0, scale=1.0):
    """Values that every dtype holds exactly, written in place if there is a gradient already."""
    for i, param in enumerate(params):
        if param.grad is None:
            param.grad = torch.empty_like(param)
        values = (randn(*param.shape, seed=10_000 * (seed + 1) + i) * 16).round() / 16
        param.grad.copy_(values * scale)


def list_parameters(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def run_steps(optimizer, steps):
    """`steps` is a count, or the seeds of the gradients. Returns the parameters."""
    for seed in range(steps) if isinstance(steps, int) else steps:
        set_gradients(list_parameters(optimizer), seed)
        optimizer.step()
    return list_parameters(optimizer)


def make_small_model(device="cpu", dtype=torch.float32):
    """Takes `make_input_batch()`, and is above a cap of 0.25 in every layer and norm."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        model = nn.Sequential(
            nn.Conv2d(2, 6, 3, stride=2, padding=1),
            nn.BatchNorm2d(6),
            nn.Tanh(),
            nn.Flatten(),
            nn.Linear(54, 20),
            nn.Linear(20, 3),
        )
    return model.to(device, dtype)


def make_input_batch(device="cpu", dtype=torch.float32):
    return randn(4, 2, 6, 6, device=device, dtype=dtype)


def make_constrained_training(
    p, device="cpu", dtype=torch.float32, method="nearest", equality=False, **options
):
    """`make_small_model`, its optimiser and the attached constraint."""
    model = make_small_model(device, dtype)
    optimizer = make_optimizer("Adam", model.parameters(), **options)
    constraint = lipkern.Constraint(
        model,
        0.25,
        p,
        method=method,
        equality=equality,
        example_input=make_input_batch(device, dtype),
    )
    constraint.attach(optimizer)
    return model, optimizer, constraint


def assert_norms_at_cap(norms, p):
    """For the norms of `make_constrained_training`. Tracked l2 norms are estimates."""
    low, high = (0.98, 1.02) if p == 2 else (1 - 2e-6, 1)
    assert len(norms) == 4
    for name, norm in norms.items():
        assert low <= norm / 0.25 <= high, (name, norm)


def take_snapshot(*objects):
    """Copies of the tensors, and of the state of whatever has a `state_dict`."""
    states = [item.state_dict() if hasattr(item, "state_dict") else item for item in objects]
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), states)


def assert_same(actual, expected):
    """Exactly, through lists and dictionaries."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        assert_same([actual[key] for key in expected], list(expected.values()))
    elif isinstance(expected, (list, tuple)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


@contextlib.contextmanager
def assert_unchanged(*objects):
    before = take_snapshot(*objects)
    yield
    assert_same(take_snapshot(*objects), before)


def parse_table_rows(constraint):
    cells = [re.split(r"\s{2,}", line) for line in str(constraint).splitlines()]
    return {row[0]: row[1:] for row in cells if row[0].strip("-")}


@contextlib.contextmanager
def use_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _copy_with_axis_order(values, order):
    return values.permute(order).contiguous().movedim(list(range(len(order))), order)


def _copy_misaligned(values):
    return values.new_full((values.numel() + 2,), 777)[1:-1].view(values.shape).copy_(values)


def _copy_sliced(values):
    storage = values.new_full((*values.shape[:-1], 2 * values.shape[-1] + 1), 777)
    return storage[..., 1::2].copy_(values)


# Each copies a tensor of two or more axes into another arrangement in memory.
LAYOUTS = {
    "contiguous": torch.clone,
    "channels_last": lambda x: _copy_with_axis_order(x, [0, *range(2, x.dim()), 1]),
    "transposed": lambda x: _copy_with_axis_order(x, [1, 0, *range(2, x.dim())]),
    "misaligned": _copy_misaligned,
    "sliced": _copy_sliced,
}
every_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def assert_no_write_outside_view(view):
    """For a tensor from `LAYOUTS`: nothing else in its storage was written."""
    storage = view.new_empty(0).set_(view.untyped_storage()).clone()
    storage.as_strided(view.shape, view.stride(), view.storage_offset()).fill_(777)
    assert_same(storage, torch.full_like(storage, 777))


def call_step_op(
    param, grad, states=(), *, rule="sgd", seed=0, index=0, step=1, offset=0, **scalars
):
    """Step number `step` through the op, the only interface that takes an element `offset`."""
    count = torch.tensor(step - 1, dtype=torch.float64, device=param.device)
    group = {"lr": 1.0, "sigma": 1.0, "seed": 0, "weight_decay": 0, "noise_eps": 1e-6, "eps": 1e-8}
    group |= dict.fromkeys(("beta1", "momentum"), 0.9 * bool(states))
    group |= dict.fromkeys(("beta2", "alpha", "rho", "dampening"), 0.5)
    options = RULES[rule].from_group(group).list_options()
    lr, sigma = (torch.tensor(scalars.get(k, 1.0), dtype=torch.float64) for k in ("lr", "sigma"))
    torch.ops.lipkern.langevin_step_(
        rule, [param], [grad], [count], list(states), [index], [offset],
        [1], options, [lr], [sigma], [seed], None, None,
    )  # fmt: skip
    assert count == step
    return param


def sample_noise(count, device="cpu", dtype=torch.float32, **position):
    """Returns ξ: the result of one SGD step from zeros with lr = sigma = 1."""
    return call_step_op(*torch.zeros(2, count, device=device, dtype=dtype), **position)
