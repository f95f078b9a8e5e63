"""Gives the reflections of attached constraints a sampler's tensors, before and after an update."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.layout import get_compute_dtype, is_dense
from .._distributed.shards import gather_rows, get_local, get_shard
from .._projections.reflection import Chain, Reflection
from .._utils.compat import copy_tensors_, is_dtensor, refuse_capture


class Chains:
    """Keeps one copy of each capped parameter, for its value before the update."""

    def __init__(self) -> None:
        self._starts: dict[Tensor, Tensor] = {}
        """It has the parameters of the current step."""
        self._buffers: dict[Tensor, tuple[object, Tensor]] = {}
        """It keeps each copy with its parameter's layout, since a CUDA graph may still write it."""

    def _get_buffer(self, param: Tensor, part: Tensor) -> Tensor:
        layout = part.shape, part.stride(), part.dtype, part.device
        if (entry := self._buffers.get(param)) is None or entry[0] != layout:
            refuse_capture(part.device, "allocate a capped sampler's copy of its parameters")
            with torch.inference_mode(False):
                entry = layout, torch.empty_like(part, dtype=get_compute_dtype(part))
            self._buffers[param] = entry
        return entry[1]

    @torch.no_grad()
    def save_starts(self, params: list[Tensor], states: Mapping[Tensor, Any]) -> None:
        parts = list(map(get_local, params))
        self._starts = dict(zip(params, map(self._get_buffer, params, parts), strict=True))
        if params:
            copy_tensors_(list(self._starts.values()), parts)
        for param, start in self._starts.items():
            if param.itemsize == 2 and "residual" in states.get(param, ()):
                start.add_(get_local(states[param]["residual"]).to(start.device))

    @torch.no_grad()
    def reflect_(
        self,
        reflections: Sequence[Reflection],
        states: Mapping[Tensor, Any],
        describe_noise: Callable[[Tensor, Any], tuple[Tensor | None, float | Tensor]],
    ) -> None:
        for reflection in reflections:
            reflection.record_norms()
            chains = {}
            for param in filter(reflection.uses.__contains__, self._starts):
                state, is_sharded = states[param], is_dtensor(param)
                if is_sharded:
                    state = {name: get_local(value) for name, value in state.items()}
                momentum = state.get("momentum_buffer")
                chain = Chain(param, self._starts[param], momentum, *describe_noise(param, state))
                if param.itemsize > 2 and not is_sharded and is_dense(param):
                    chains[param] = chain
                else:  # These are copied one at a time, which bounds the memory.
                    residual = state["residual"] if param.itemsize == 2 else None
                    _reflect_copy_(reflection, chain, residual)
            reflection.reflect_(chains)


def _reflect_copy_(reflection: Reflection, chain: Chain, residual: Tensor | None) -> None:
    """Reflects a parameter that is sharded, has gaps, or is only the rounding of its chain."""
    shard = get_shard(chain.position, "a parameter")
    position = shard.local if residual is None else shard.local + residual
    wholes: Any = [
        None if part is None else gather_rows([shard._replace(local=part)])[0].contiguous()
        for part in (position, *chain.list_tensors()[1:])
    ]
    reflection.reflect_({chain.position: (whole := Chain._make([*wholes, chain.noise_variance]))})
    shard.local.copy_(rows := shard.select_rows(whole.position))
    if residual is not None:
        torch.sub(rows, shard.local, out=residual)
    if chain.momentum is not None and whole.momentum is not None:
        chain.momentum.copy_(shard.select_rows(whole.momentum))
