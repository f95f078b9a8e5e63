"""The GroupSort activation."""

from typing import override

from torch import Tensor, fx, nn

from .._ops.group_sort import sort_groups

fx.wrap("sort_groups")


class GroupSort(nn.Module):
    """Sorts each run of `group_size` adjacent features along `dim`, in ascending order.

    It only permutes its input, so it is 1-Lipschitz in every p-norm and preserves the norm of the
    gradient (Anil, Lucas and Grosse, "Sorting out Lipschitz function approximation"). `dim=1` is
    the features of `(batch, features)` and the channels of a convolution's output.

    >>> import torch
    >>> GroupSort()(torch.tensor([[2.0, 1.0, 3.0, 4.0]]))
    tensor([[1., 2., 3., 4.]])
    """

    def __init__(self, group_size: int = 2, dim: int = 1) -> None:
        super().__init__()
        for name, value in (("group_size", group_size), ("dim", dim)):
            if isinstance(value, bool) or not isinstance(value, int):
                raise TypeError(f"{name} must be an int, got {value!r}")
        if group_size < 1:
            raise ValueError(f"group_size must be positive, got {group_size}")
        self.group_size, self.dim = group_size, dim

    @override
    def forward(self, input: Tensor) -> Tensor:
        return sort_groups(input, self.group_size, self.dim)

    @override
    def extra_repr(self) -> str:
        return f"group_size={self.group_size}, dim={self.dim}"
