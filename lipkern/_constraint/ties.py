"""Finds parameters that share memory."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._core.layout import find_overlap
from .._utils.compat import is_wrapper


class Ties[T]:
    """Maps a tensor to the first item whose own tensor shares memory with it."""

    def __init__(self, items: Iterable[tuple[Tensor | None, T]]) -> None:
        self._by_storage: dict[int, list[tuple[Tensor, T]]] = {}
        for tensor, item in items:
            if tensor is not None:
                self._by_storage.setdefault(_identify_storage(tensor), []).append((tensor, item))

    def find(self, tensor: Tensor | None) -> T | None:
        if tensor is None or not self._by_storage:
            return None
        for candidate, item in self._by_storage.get(_identify_storage(tensor), ()):
            if candidate is tensor or find_overlap([candidate, tensor]) is not None:
                return item
        return None


def _identify_storage(tensor: Tensor) -> int:
    is_plain = not is_wrapper(tensor) and tensor.layout == torch.strided
    return (tensor.untyped_storage().data_ptr() if is_plain else 0) or id(tensor)
