"""Traces the elements of a tensor to those of an earlier one, of which they are copies."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph import Step
from .base import SPLIT_OPS, VIEW_OPS

PERMUTATION_OPS = (
    *VIEW_OPS,
    *("permute", "transpose", "t", "flip", "roll", "rot90"),
    *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
)
SELECTION_OPS = (
    *PERMUTATION_OPS,
    *SPLIT_OPS,
    *("slice", "select", "index", "index_select", "gather", "expand"),
)
CONCATENATION_OPS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack")
# These overwrite a part of one operand with another.
SCATTER_OPS = ("slice_scatter", "select_scatter")


class Selection(NamedTuple):
    """The elements of `root` that the operations in `path` select, broadcast to `shape`."""

    root: Step
    path: tuple[Step, ...]
    shape: torch.Size

    def compute_indices(self) -> Tensor:
        """Each element's index in the flattened `root`."""
        indices = torch.arange(self.root.shape.numel()).view(self.root.shape)
        for step in self.path:
            indices = step.call({**step.args, "self": indices})
        return indices.expand(self.shape)

    def matches(self, other: "Selection") -> bool:
        return self.root is other.root and self.compute_indices().equal(other.compute_indices())


def trace_selection(step: Step, shape: torch.Size) -> Selection:
    path: list[Step] = []
    while step.name in SELECTION_OPS:
        path.append(step)
        step = step.args["self"]
    return Selection(step, tuple(reversed(path)), shape)


def is_same_value(first: Step, second: Step, shape: torch.Size) -> bool:
    """Whether the steps are equal for every input, once they are broadcast to `shape`."""
    return first is second or trace_selection(first, shape).matches(trace_selection(second, shape))


def count_reduced_elements(reduction: Step) -> int:
    """The number of the operand's elements that each element of `reduction` depends on."""
    return math.ceil(reduction.args["self"].shape.numel() / reduction.shape.numel())


def is_broadcast_over_reduced_axes(selection: Selection) -> bool:
    """Whether each element of the reduction `selection.root` meets those that it reduces."""
    shape, dim = selection.root.args["self"].shape, selection.root.args.get("dim")
    if selection.shape != shape or not shape:
        return selection.shape == shape
    dims: Sequence[int] = [dim] if isinstance(dim, int) else dim or range(len(shape))
    axes = {axis % len(shape) for axis in dims}
    kept_shape = torch.Size(1 if axis in axes else size for axis, size in enumerate(shape))
    expected = torch.arange(kept_shape.numel()).view(kept_shape).expand(shape)
    return selection.compute_indices().equal(expected)
