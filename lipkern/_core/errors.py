"""Errors about one layer of a batch, which carry its index."""

from collections.abc import Sequence
from typing import override


class LayerError(Exception):
    """Its arguments are the tensor's role, the layer's index or name, and the problem."""

    @override
    def __str__(self) -> str:
        return "{} of layer {!r} {}".format(*self.args)

    def relabel(self, labels: Sequence[int | str]) -> None:
        """Replaces the index within a batch by that layer's label."""
        role, index, problem = self.args
        self.args = role, labels[index], problem


class LayerValueError(LayerError, ValueError):
    pass


class LayerTypeError(LayerError, TypeError):
    pass
