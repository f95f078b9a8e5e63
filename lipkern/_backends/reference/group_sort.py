"""GroupSort's permutation."""

import torch
from torch import Tensor


def permute_groups(keys: Tensor, values: Tensor, size: int, dim: int, inverse: bool) -> Tensor:
    """`values` in the stable ascending order of each group of `keys`, or the inverse of that."""
    shape = *keys.shape[:dim], keys.shape[dim] // size, size, *keys.shape[dim + 1 :]
    keys, groups = keys.detach().reshape(shape), values.reshape(shape)
    if size == 2:  # A compiler fuses this form with its neighbours.
        first, second = keys.chunk(2, dim + 1)
        swaps = ~(second >= first) & ~second.isnan()
        result = torch.where(swaps, groups.flip(dim + 1), groups)
    else:
        # ONNX has no stable sort. The order of equal keys does not change the sorted values.
        is_exported = torch.compiler.is_exporting() or torch.jit.is_tracing()
        order = keys.argsort(dim + 1) if is_exported else keys.argsort(dim=dim + 1, stable=True)
        result = (
            groups.scatter(dim + 1, order, groups) if inverse else groups.gather(dim + 1, order)
        )
    return result.reshape(values.shape)
