"""An optimiser's step: one call of the extension, or a general path that prepares the next one."""

from collections.abc import MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._backends.step import StepJob, run_job
from .._core.rule_config import RuleConfig
from .._distributed.fsdp import refuse_fsdp1
from .._distributed.step import localize_job
from .._ops.step import run_jobs
from .._projections.plan import Fusion
from .._utils.compat import increment_versions, is_abstract, is_dtensor, is_tracing, refuse_capture
from ._history import StepHistory
from ._state import complete_state

type Group = dict[str, Any]
type States = MutableMapping[Tensor, Any]


def list_parameters(groups: Sequence[Group]) -> list[Tensor]:
    return [param for group in groups for param in group["params"]]


class StepPlan:
    def __init__(self) -> None:
        self.history = StepHistory()
        self.global_indices: list[int] = []
        """Each parameter's index in the noise, if that is not its position in the groups."""
        self._native = _C.StepPlan()

    def run_native(
        self,
        configs: list[RuleConfig],
        groups: list[Group],
        states: States,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
        fusion: Fusion | None,
    ) -> bool | None:
        """Takes the step, and returns whether it ran `fusion` too.

        Returns None and does nothing if a tensor is not as the last general step left it.
        """
        if is_tracing():
            return None
        is_fused = self._native.run(
            configs[0].rule, configs, groups, states, self.history.records, self.global_indices,
            grad_scale, found_inf, fusion,
        )  # fmt: skip
        self.history.call_count += is_fused is not None
        return is_fused

    @torch.inference_mode(False)
    @torch.no_grad()
    def _prepare_jobs(
        self, configs: list[RuleConfig], groups: list[Group], states: States
    ) -> list[tuple[int, float, dict[str, Any], StepJob]]:
        """Returns the position, step offset, state changes and job of each updated parameter."""
        per_parameter = [
            c for c, group in zip(configs, groups, strict=True) for _ in group["params"]
        ]
        prepared = []
        for position, (param, config) in enumerate(
            zip(list_parameters(groups), per_parameter, strict=True)
        ):
            if param.grad is None:
                continue
            state, names = states.get(param, {}), config.list_state_names(param)
            if changes := complete_state(param, state, names):  # Each replay would reset them.
                refuse_capture(param.device, "create or convert an optimiser's state")
            if state.get("step") is not None and any(state.get(name) is None for name in names):
                config = config.get_initial_config()
            step, *buffers = (changes.get(name, state.get(name)) for name in ("step", *names))
            index = self.global_indices[position] if self.global_indices else position
            job = StepJob(config, param, param.grad, step, buffers, index, 0)
            step_offset = self.history.get_step_offset(position, state.get("step"))
            prepared.append((position, step_offset, changes, job))
        return prepared

    def run_general(
        self,
        configs: list[RuleConfig],
        groups: list[Group],
        states: States,
        grad_scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        """Creates and converts state, and takes any tensors. A refused step changes nothing."""
        refuse_fsdp1(list_parameters(groups))  # They may have been wrapped since they were added.
        prepared = self._prepare_jobs(configs, groups, states)
        plain: list[StepJob] = []
        wrapped: list[StepJob] = []
        for *_, job in prepared:
            local = localize_job(job) if is_dtensor(job.param) else job
            (wrapped if local.has_wrapper() and not is_abstract(local.param) else plain).append(
                local
            )
        if plain:
            run_jobs(plain, grad_scale, found_inf)
        for job in wrapped:
            run_job(job, grad_scale, found_inf)
        increment_versions([job.param for *_, job in prepared])
        for position, step_offset, changes, job in prepared:
            states.setdefault(job.param, {}).update(changes)
            self.history.record(position, job.step, step_offset)
        self.history.call_count += 1
