"""What a constraint keeps about each capped map between steps."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.geometry import Layer
from .._layers.registry import WeightSpec
from .._utils.compat import is_dtensor
from .base import TrackingState


@dataclasses.dataclass(eq=False)
class LayerState:
    """A capped linear map, at one of its input sizes."""

    identity: Any
    """Stays the same object when the map is renamed or moved. Its input sizes share it."""
    name: str
    module: nn.Module
    spec: WeightSpec
    keys: tuple[Any, ...]
    """The keys of `max_norm` that apply to it."""
    norm_factor: float
    """The layer's norm is this times what a back end measures. `norm` and `cap` omit it."""
    tracking: TrackingState
    counts: Tensor
    """How often the cap was exceeded, and how often the layer was projected."""
    norm: Tensor
    """The norm from before the last projection."""
    cap: Tensor
    """The cap that the kernels read. Only a plan keeps it current."""

    def get_parameter(self) -> Tensor:
        return self.spec.get_parameter(self.module)

    def get_layer(self) -> Layer:
        return get_local_layer(self.module, self.spec)

    def view_gradient(self, gradient: Tensor) -> Tensor | None:
        """Returns the same view of the parameter's gradient as the plan has of the parameter."""
        if gradient.is_sparse:
            return None
        return gradient if self.needs_gathering() else self.spec.view_weight(gradient)

    def needs_gathering(self) -> bool:
        return self.spec.is_view and is_dtensor(self.get_parameter())


def get_local_layer(module: nn.Module, spec: WeightSpec) -> Layer:
    """A view of a DTensor would be a copy, so a meta tensor of its shape replaces it."""
    parameter = spec.get_parameter(module)
    if spec.is_view and is_dtensor(parameter):
        parameter = torch.empty(parameter.shape, dtype=parameter.dtype, device="meta")
    return spec.get_layer(module, parameter)


def stack_field(
    states: Sequence[LayerState], field: str, device: torch.device, dtype: torch.dtype
) -> Tensor:
    """Makes each state's tensor `field` a row of one tensor.

    Rows that are already so keep their memory, since a captured CUDA graph may use it.
    """
    rows = [getattr(state, field) for state in states]
    first = rows[0]
    addresses = [first.data_ptr() + i * first.nbytes for i in range(len(rows))]
    is_stacked = first.untyped_storage().nbytes() == len(rows) * first.nbytes
    if first.device == device and is_stacked and [row.data_ptr() for row in rows] == addresses:
        return first.as_strided((len(rows), *first.shape), (first.numel(), *first.stride()))
    stacked = torch.stack([row.to(device, dtype) for row in rows])
    for state, row in zip(states, stacked, strict=True):
        setattr(state, field, row)
    return stacked
