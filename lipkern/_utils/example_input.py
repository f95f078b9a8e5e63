"""The tensors of an `example_input`, in whatever containers they are."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .compat import tree_map


def map_tensors(function: Callable[[Tensor], Tensor], example_input: Any) -> Any:
    """A copy of `example_input` in which `function` has replaced each tensor."""

    def map_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return function(leaf)
        if isinstance(leaf, PackedSequence):  # Its batch_sizes must stay on the CPU.
            data = function(leaf.data)
            return leaf.to(data.device)._replace(data=data)  # type: ignore[arg-type]
        if isinstance(leaf, Mapping):  # Such as a Hugging Face processor's BatchFeature.
            mapping = copy.copy(leaf) if isinstance(leaf, MutableMapping) else {}
            mapping.update(map_tensors(function, dict(leaf)))
            return mapping
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                value = map_tensors(function, getattr(leaf, field.name, None))
                object.__setattr__(leaf, field.name, value)  # The class may be frozen.
        return leaf

    return tree_map(map_leaf, example_input, is_leaf=lambda x: isinstance(x, PackedSequence))


def move_example_input(example_input: Any, model: nn.Module) -> Any:
    """Moves each tensor that is on none of `model`'s devices to that of its first parameter.

    An integer tensor on the CPU stays there if another tensor is on an accelerator, since
    operations such as `pack_padded_sequence` require that.
    """
    devices = [tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())]
    tensors: list[Tensor] = []

    def record_tensor(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(record_tensor, example_input)
    is_all_on_cpu = all(tensor.is_cpu for tensor in tensors)

    def move_tensor(tensor: Tensor) -> Tensor:
        is_host_argument = tensor.is_cpu and not (is_all_on_cpu or tensor.is_floating_point())
        return tensor if is_host_argument or tensor.device in devices else tensor.to(devices[0])

    return map_tensors(move_tensor, example_input) if devices else example_input
