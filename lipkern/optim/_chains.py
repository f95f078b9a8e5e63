"""Gives the reflections of attached constraints a sampler's tensors, before and after an update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.layout import get_compute_dtype, is_dense
from .._distributed.shards import gather_rows, get_shard
from .._projections.reflection import Chain, Reflection
from .._utils.compat import copy_tensors_, is_dtensor, refuse_capture


class Chains:
    """Keeps one copy of each capped parameter, for its value before the update."""

    def __init__(self) -> None:
        self._starts: dict[Tensor, Tensor] = {}
        self._layouts: list[Any] = []

    @torch.no_grad()
    def save_starts(self, params: list[Tensor], states: Mapping[Tensor, Any]) -> None:
        layouts = [(id(x), x.shape, x.stride(), x.dtype, x.device) for x in params]
        if layouts != self._layouts:
            for device in {param.device for param in params}:
                refuse_capture(device, "allocate a capped sampler's copy of its parameters")
            with torch.inference_mode(False):
                starts = {x: torch.empty_like(x, dtype=get_compute_dtype(x)) for x in params}
            self._starts, self._layouts = starts, layouts
        if params:
            copy_tensors_(list(self._starts.values()), params)
        for param, start in self._starts.items():
            if param.itemsize == 2 and "residual" in states.get(param, ()):
                start.add_(states[param]["residual"].to(start.device))

    @torch.no_grad()
    def reflect_(
        self,
        reflections: Sequence[Reflection],
        states: Mapping[Tensor, Any],
        get_preconditioner: Callable[[Tensor], Tensor | None],
    ) -> None:
        for reflection in reflections:
            reflection.record_norms()
            chains = {}
            for param in filter(reflection.uses.__contains__, self._starts):
                state = states[param]
                momentum, start = state.get("momentum_buffer"), self._starts[param]
                chain = Chain(param, start, momentum, get_preconditioner(param))
                if param.itemsize > 2 and not is_dtensor(param) and is_dense(param):
                    chains[param] = chain
                else:  # These are copied one at a time, which bounds the memory.
                    _reflect_copy_(
                        reflection, chain, state.get("residual") if param.itemsize == 2 else None
                    )
            reflection.reflect_(chains)


def _reflect_copy_(reflection: Reflection, chain: Chain, residual: Tensor | None) -> None:
    """Reflects a parameter that is sharded, has gaps, or is only the rounding of its chain."""
    param = chain.position
    position = param if residual is None else param + residual
    shards = [None if x is None else get_shard(x, "a parameter") for x in (position, *chain[1:])]
    wholes: Any = [x and gather_rows([x])[0].contiguous() for x in shards]
    reflection.reflect_({param: Chain(*wholes)})
    local = get_shard(param, "a parameter")
    local.local.copy_(rows := local.select_rows(wholes[0]))
    if residual is not None:
        torch.sub(rows, local.local, out=get_shard(residual, "a residual").local)
    if (momentum := shards[2]) is not None:
        momentum.local.copy_(momentum.select_rows(wholes[2]))
