"""An optimiser's step on the parts of DTensors that this rank holds."""

from typing import Any

import torch
from torch import Tensor

from .._backends.step import StepJob
from .._utils.compat import is_dtensor
from .shards import get_local, get_shard


def get_local_gradient(param: Any) -> Tensor:
    """The part of the gradient that corresponds to this rank's part of the parameter."""
    grad = param.grad
    if is_dtensor(grad) and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
    return get_local(grad)


@torch.no_grad()
def localize_job(job: StepJob) -> StepJob:
    shard = get_shard(job.param, f"parameter {job.index_in_optimizer}")
    return job._replace(
        param=shard.local,
        grad=get_local_gradient(job.param),
        states=list(map(get_local, job.states)),
        offset=shard.offset,
    )
