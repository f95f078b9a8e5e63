"""Keeps a plan's views of parameters, such as an LSTM's gates, on the parameters' present memory.

`flatten_parameters()` and an assignment to `.data` move a parameter, but not its views.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._utils.compat import is_wrapper
from .layer_state import LayerState


class WeightViews:
    def __init__(self, batches: Iterable[tuple[list[LayerState], list[Tensor]]]) -> None:
        """Each batch has its layers' states, and the list of their weights that `rebind` edits."""
        self._views = [
            (weights, index, state.spec, state.get_parameter())
            for states, weights in batches
            for index, state in enumerate(states)
            if state.spec.is_view and not is_wrapper(state.get_parameter())
        ]
        self._parameters = list(
            {id(parameter): parameter for *_, parameter in self._views}.values()
        )
        self._addresses = self._list_addresses()

    def _list_addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self._parameters]

    def are_stale(self) -> bool:
        return bool(self._addresses) and self._list_addresses() != self._addresses

    @torch.no_grad()
    def rebind(self) -> None:
        """The parameters must have kept their shapes, strides, dtypes and devices."""
        for weights, index, spec, parameter in self._views:
            weights[index] = spec.view_weight(parameter)
        self._addresses = self._list_addresses()
