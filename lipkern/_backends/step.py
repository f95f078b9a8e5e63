"""One optimiser step on all parameters of all groups."""

import itertools
from typing import NamedTuple

from torch import Tensor

from .. import _C
from .._core.layout import get_memory_order, require_writable
from .._core.rule_config import RULES, RuleConfig
from .._utils.compat import increment_versions, is_wrapper
from .dispatch import uses_reference
from .reference import step as reference


class StepJob(NamedTuple):
    config: RuleConfig
    param: Tensor
    grad: Tensor
    step: Tensor
    states: list[Tensor]
    index_in_optimizer: int
    offset: int
    """Of the first element in the unsharded parameter."""

    def has_wrapper(self) -> bool:
        return any(map(is_wrapper, (self.param, self.grad, *self.states)))


def run_step(
    rule: str,
    params: list[Tensor],
    grads: list[Tensor],
    steps: list[Tensor],
    states: list[Tensor],
    indices: list[int],
    offsets: list[int],
    group_sizes: list[int],
    options: list[float],
    lrs: list[Tensor],
    sigmas: list[Tensor],
    seeds: list[int],
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}, got {rule!r}")
    require_writable(params, "parameter")
    configs = RULES[rule].from_lists(options, lrs, sigmas, seeds)
    unsupported = _C.step_tensors(
        rule, configs, group_sizes, params, grads, steps, states, indices, offsets,
        grad_scale, found_inf,
    )  # fmt: skip
    increment_versions(params + steps + states)
    if not unsupported:
        return
    job_configs = [
        config for config, size in zip(configs, group_sizes, strict=True) for _ in range(size)
    ]
    counts = (
        len(config.list_state_names(p)) for config, p in zip(job_configs, params, strict=True)
    )
    starts = [0, *itertools.accumulate(counts)]
    for i in unsupported:
        buffers = states[starts[i] : starts[i + 1]]
        job = StepJob(
            job_configs[i], params[i], grads[i], steps[i], buffers, indices[i], offsets[i]
        )
        run_job(job, grad_scale, found_inf)


def run_job(job: StepJob, grad_scale: Tensor | None, found_inf: Tensor | None) -> None:
    """Updates a parameter that the kernels do not take as it is."""
    # Each tensor is flattened in the parameter's memory order: a view, if its layout allows.
    order, config = get_memory_order(job.param), job.config
    written = [tensor.detach().permute(order) for tensor in (job.param, *job.states)]
    param, *states = flat = [tensor.contiguous().view(-1) for tensor in written]
    grad = job.grad.detach().permute(order).contiguous().view(-1)
    needs_reference = job.has_wrapper() or uses_reference(param.device)
    if not needs_reference:
        needs_reference = bool(
            _C.step_tensors(
                config.rule, [config], [1], [param], [grad], [job.step], states,
                [job.index_in_optimizer], [job.offset], grad_scale, found_inf,
            )
        )  # fmt: skip
    if needs_reference and (found_inf is None or not found_inf):
        reference.update_parameter_(
            config, param, grad, states,
            step=int(job.step.add_(1)), index=job.index_in_optimizer, offset=job.offset,
            grad_scale=1.0 if grad_scale is None else float(grad_scale),
        )  # fmt: skip
    for tensor, result in zip(written, flat, strict=True):
        if not tensor.is_contiguous():
            tensor.copy_(result.view(tensor.shape))
    increment_versions([job.param])
