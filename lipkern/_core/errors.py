"""Checks of arguments, and errors about one layer of a batch, which carry its index."""

import operator
from collections.abc import Sequence
from typing import Any, override


def is_integer(value: Any, minimum: int) -> bool:
    try:
        return not isinstance(value, bool) and operator.index(value) >= minimum
    except TypeError:
        return False


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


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
