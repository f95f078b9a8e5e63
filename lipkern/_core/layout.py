"""How a tensor's elements are stored: their dtype, their order, and which tensors share them."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from .errors import LayerValueError

FLOAT_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

type View = tuple[tuple[int, ...], tuple[int, ...], int]
"""Shape, strides and storage offset, in units of the narrowest dtype."""


def get_memory_order(tensor: Tensor) -> list[int]:
    """The axes, outermost first."""
    return sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)


def is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(get_memory_order(tensor)).is_contiguous()


def match_layout(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor`, or a copy of it in the memory order of the dense tensor `like`."""
    if tensor.stride() == like.stride() or (tensor.is_contiguous() and like.is_contiguous()):
        return tensor
    return torch.empty_like(like).copy_(tensor)


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """The dtype of the arithmetic, of an optimiser's state, and of norms."""
    return torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32


def allocate_norms(weights: Sequence[Tensor]) -> Tensor:
    return weights[0].new_empty(len(weights), dtype=get_compute_dtype(*weights))


def get_widest_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def get_margin(weight: Tensor) -> float:
    """`kMargin` of csrc/common/sums.h."""
    return 2.0**-44 if weight.dtype == torch.float64 else 2.0**-21


def needs_raising(norms: Tensor, cap: float, weight: Tensor) -> Tensor:
    """`needs_raising` of csrc/common/sums.h, for `norms` of `weight` under an equality."""
    shortfall = torch.finfo(weight.dtype).eps if weight.itemsize == 2 else 2 * get_margin(weight)
    return (norms < cap * (1 - shortfall)) & (norms > 2.0**-500)


def compute_subnormal_noise(rows: int, columns: int, dtype: torch.dtype) -> float:
    """The norm of a matrix's error from rounding to subnormal numbers, whatever its scale."""
    limits = torch.finfo(dtype)
    return (math.sqrt(rows) + math.sqrt(columns)) * limits.smallest_normal * limits.eps / 2


def round_to_dtype(values: Tensor, dtype: torch.dtype, dither: Tensor | int = 0) -> Tensor:
    """Rounds toward zero, or stochastically with a uniform 16-bit `dither`."""
    if dtype.itemsize > 2:
        return values
    dropped = 16 if dtype == torch.bfloat16 else 13
    bits = values.view(torch.int32) + (dither >> (16 - dropped))
    rounded = (bits >> dropped << dropped).int().view(torch.float32)
    if dtype == torch.float16:  # Its subnormals are evenly spaced.
        units = ((values.abs().clamp(max=1) * 2.0**40).long() + dither) >> 16
        subnormal = (units.float() * 2.0**-24).copysign(values)
        rounded = torch.where(values.abs() < 2.0**-14, subnormal, rounded)
    return torch.where(values.isnan(), values, rounded).to(dtype)


def require_writable(tensors: Sequence[Tensor], role: str) -> None:
    if any(map(Tensor.is_inference, tensors)) and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"a {role} was created in inference mode, so it cannot be changed outside that mode"
        )


def find_owners(weights: Sequence[Tensor]) -> list[int]:
    """For each weight, the index of the first with the same elements. Refuses a partial overlap."""
    firsts: dict[object, int] = {}
    owners = [firsts.setdefault(_identify_elements(weight), i) for i, weight in enumerate(weights)]
    storages: dict[int, list[int]] = {}
    for i in firsts.values():
        storages.setdefault(weights[i].untyped_storage().data_ptr(), []).append(i)
    for members in storages.values():
        if (overlap := find_overlap([weights[i] for i in members])) is not None:
            problem = "shares part of its memory with another, so neither can be scaled alone"
            raise LayerValueError("the weight", members[overlap], problem)
    return owners


def find_overlap(tensors: Sequence[Tensor]) -> int | None:
    """Among views of one storage, the index of the first that overlaps an earlier one."""
    return _find_view_overlap(tuple(map(_get_view, tensors))) if len(tensors) > 1 else None


def _identify_elements(tensor: Tensor) -> object:
    """Equal for two views of the same elements."""
    axes = zip(tensor.stride(), tensor.shape, strict=True)
    layout = tensor.numel() if is_dense(tensor) else frozenset(a for a in axes if a[1] > 1)
    return tensor.data_ptr(), tensor.dtype, layout


def _get_view(tensor: Tensor) -> View:
    units = tensor.itemsize // 2
    strides = [units * stride for stride in tensor.stride()]
    return (*tensor.shape, units), (*strides, 1), units * int(tensor.storage_offset())


@functools.lru_cache(maxsize=256)
def _find_view_overlap(views: tuple[View, ...]) -> int | None:
    """Marks the elements of each in turn, since views with gaps may interleave."""
    spans = sorted((at, at + int(np.dot(np.subtract(n, 1), steps))) for n, steps, at in views)
    if all(before[1] < after[0] for before, after in itertools.pairwise(spans)):
        return None
    marked = torch.zeros(max(map(max, spans)) + 1, dtype=torch.bool, device="cpu")
    for i, view in enumerate(views):
        if marked.as_strided(*view).any():
            return i
        marked.as_strided(*view).fill_(True)
    return None
