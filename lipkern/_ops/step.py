"""`lipkern::langevin_step_`: one optimiser step on all parameters of all groups.

The first `group_sizes[0]` parameters are the first group's, and so on. Each group has the `options`
of `RuleConfig.list_options`, and one entry of `lrs`, `sigmas` and `seeds`. `states` lists each
parameter's buffers in turn. `indices` and `offsets` locate each parameter and its first element in
the noise.
"""

import itertools
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from .._backends.step import StepJob, run_step
from .library import define_op

_step = define_op(
    """langevin_step_(
    str rule, Tensor(a!)[] params, Tensor[] grads, Tensor(b!)[] steps, Tensor(c!)[] states,
    int[] indices, int[] offsets, int[] group_sizes, float[] options, Tensor[] lrs, Tensor[] sigmas,
    int[] seeds, Tensor? grad_scale, Tensor? found_inf) -> ()""",
    run_step,
)


def run_jobs(jobs: Sequence[StepJob], grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    groups = [list(run) for _, run in itertools.groupby(jobs, lambda job: id(job.config))]
    configs = [group[0].config for group in groups]

    def list_field(name: str) -> list[object]:
        return list(map(attrgetter(name), jobs))

    _step(
        configs[0].rule,
        *map(list_field, ("param", "grad", "step")),
        [state for job in jobs for state in job.states],
        *map(list_field, ("index_in_optimizer", "offset")),
        list(map(len, groups)),
        [option for config in configs for option in config.list_options()],
        [_to_tensor(config.lr) for config in configs],
        [_to_tensor(config.noise_level) for config in configs],
        [((config.seed or 0) + 2**63) % 2**64 - 2**63 for config in configs],
        grad_scale,
        found_inf,
    )


def _to_tensor(value: float | Tensor) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.scalar_tensor(value, dtype=torch.float64, device="cpu")
