"""GroupSort's permutation, for any layout."""

import torch
from torch import Tensor

from .. import _C
from .._core.layout import FLOAT_DTYPES, is_dense, match_layout
from .reference import group_sort as reference


def check_groups(x: Tensor, size: int, dim: int) -> int:
    """Returns `dim` as an index from the front."""
    if not -x.dim() <= dim < x.dim():
        raise ValueError(f"GroupSort has dim={dim}, but its input has shape {tuple(x.shape)}")
    if size < 1 or x.shape[dim] % size:
        raise ValueError(
            f"GroupSort needs a multiple of group_size={size} features along dim={dim}, but its "
            f"input has shape {tuple(x.shape)}"
        )
    return dim % x.dim()


def permute_groups(keys: Tensor, values: Tensor, size: int, dim: int, inverse: bool) -> Tensor:
    """The result has the layout of `torch.empty_like(keys)`."""
    if keys.dtype in FLOAT_DTYPES:
        if (result := _C.permute_groups(keys, values, size, dim, inverse)) is not None:
            return result
        dense = keys if is_dense(keys) else keys.clone()
        result = _C.permute_groups(dense, match_layout(values, dense), size, dim, inverse)
        if result is not None:
            return result
    return torch.empty_like(keys).copy_(reference.permute_groups(keys, values, size, dim, inverse))
