"""A model as a list of pure operations on its inputs, with constants folded."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._utils.compat import tree_leaves, tree_map_only
from .locations import ModuleLocation

# These preserve values up to rounding. Running them would block the search's gradients or change
# its dtype.
IDENTITY_OPS = ("_to_copy", "type_as", "detach")


class NoBoundError(ValueError):
    """A rule's reason for rejecting an operation. The caller adds its name and location."""


class IncompletePatternError(NoBoundError):
    """The operation has a bound only as a part of a pattern, such as the square in a norm."""


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """A tensor that depends on the model's input, and the operation that produces it."""

    name: str
    """The ATen operation without its overload, or "input", or "registered"."""
    op: Callable[..., Any] | None
    args: dict[str, Any]
    """Steps and CPU constants, keyed by argument name in the operation's schema."""
    shape: torch.Size
    dtype: torch.dtype
    location: ModuleLocation
    output: int | None = None
    """The output index, if the operation has multiple outputs."""
    label: str = ""
    """The key in `Certificate.layers`, if this step is a layer."""

    @property
    def operands(self) -> list["Step"]:
        return [leaf for leaf in tree_leaves(self.args) if isinstance(leaf, Step)]

    def call(self, args: Mapping[str, Any]) -> Tensor:
        """Runs the operation on `args`, in their precision."""
        assert self.op is not None
        if self.name in IDENTITY_OPS:
            return args["self"]
        if self.name in ("view", "_unsafe_view"):  # strides may differ from the traced ones
            return args["self"].reshape(self.shape)
        if self.name == "copy":  # has no derivative
            return args["src"].expand(self.shape)
        result = self.op(**{key: value for key, value in args.items() if key != "dtype"})
        return result if self.output is None else result[self.output]


class Graph(NamedTuple):
    inputs: dict[Step, Tensor]
    """The floating-point inputs, with their example values."""
    steps: list[Step]
    outputs: list[Step]
    mismatch: ValueError | None
    """How the graph differs from the model, if it does."""
    samples: list[tuple[Tensor, list[Tensor]]]
    """Flattened probe inputs with the model's outputs, in float64 on the CPU."""
    device_type: str
    mixes_batch: bool
    """Whether an input's result depends on the other inputs of its batch."""

    def make_function(self, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
        """The map from all inputs, as one vector, to all outputs, on the CPU and in `dtype`."""

        def cast(constant: Tensor) -> Tensor:
            return constant.to(dtype) if constant.is_floating_point() else constant

        arguments = [tree_map_only(Tensor, cast, step.args) for step in self.steps]
        sizes = [step.shape.numel() for step in self.inputs]

        def run(x: Tensor) -> Tensor:
            chunks = zip(self.inputs, x.split(sizes), strict=True)
            values = {step: piece.view(step.shape) for step, piece in chunks}
            for step, args in zip(self.steps, arguments, strict=True):
                values[step] = step.call(tree_map_only(Step, values.__getitem__, args))
            return flatten_tensors([values[step] for step in self.outputs])

        return run


def flatten_tensors(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])
