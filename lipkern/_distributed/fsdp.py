"""FSDP replaces a module's weights by copies and flat pieces, which must not be projected."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.errors import LayerValueError
from .._utils.compat import is_distributed, is_fsdp1_parameter, iterate_fsdp_copies
from .shards import get_local


def has_fsdp() -> bool:
    return "torch.distributed.fsdp" in sys.modules


def refuse_fsdp1(tensors: Iterable[Tensor]) -> None:
    if is_distributed() and any(map(is_fsdp1_parameter, tensors)):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens its parameters, so lipkern cannot tell "
            "which elements a rank holds. Use torch.distributed.fsdp.fully_shard (FSDP2) instead"
        )


@torch.no_grad()
def refuse_fsdp_copies(weights: Sequence[Tensor], labels: Sequence[int | str]) -> None:
    """Refuses a weight in the memory of a copy that FSDP2 discards at `reshard()`."""
    if not is_distributed() or not (copies := set(map(_get_address, iterate_fsdp_copies())) - {0}):
        return
    for weight, label in zip(weights, labels, strict=True):
        if _get_address(weight) in copies:
            raise LayerValueError(
                "the weight",
                label,
                "is a copy that FSDP has gathered, so a projection of it would be lost. Call "
                "reshard() on the module that fully_shard or replicate was applied to",
            )


def _get_address(tensor: Tensor) -> int:
    return get_local(tensor).untyped_storage().data_ptr()


def list_fsdp_modules(model: nn.Module) -> list[nn.Module]:
    if not has_fsdp():
        return []
    fsdp_module = sys.modules["torch.distributed.fsdp"].FSDPModule
    return [module for module in model.modules() if isinstance(module, fsdp_module)]


def reshard_modules(modules: Iterable[Any]) -> None:
    """Restores the shards: a forward pass without a backward pass can leave copies in place."""
    for module in modules:
        module.reshard()
