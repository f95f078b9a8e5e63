"""A constraint set, and the interface of the strategies that project onto one."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .._backends import scale
from .._backends.caps import CapTable
from .._backends.lanczos_config import TrackingOptions
from .._backends.scale import LineArguments
from .._core.errors import LayerError
from .._core.geometry import FROBENIUS, Geometries, Layer, Norm

type TrackingState = dict[str, Any]
"""A layer's tensors and flags between steps. They are part of a constraint's `state_dict`."""


def select_items[T](items: Sequence[T], indices: Sequence[int]) -> list[T]:
    return [items[i] for i in indices]


def is_orthogonal(p: Norm, method: str, equality: bool) -> bool:
    """Whether these options set every singular value to the cap."""
    return p == 2 and method == "nearest" and equality


class ConstraintSet(NamedTuple):
    """The weights of some linear maps whose norm `p` must be within their caps.

    Each list has one entry for each map. A set that is only measured needs no caps.
    """

    weights: list[Tensor]
    variances: list[Tensor | None]
    geometries: Geometries
    p: Norm
    equality: bool
    """Whether the norms are raised to the caps too."""
    method: str
    caps: list[float]

    @classmethod
    def from_layers(
        cls, layers: Sequence[Layer], p: Norm, method: str = "rescale", equality: bool = False
    ) -> Self:
        weights, variances = [x.weight for x in layers], [x.variance for x in layers]
        return cls(weights, variances, tuple([x.geometry for x in layers]), p, equality, method, [])

    @property
    def is_rescaled(self) -> bool:
        """Whether each weight is scaled as a whole, which in "fro" is its nearest point too."""
        return self.method == "rescale" or self.p == FROBENIUS

    def get_search_caps(self) -> list[float]:
        """An l2 search only shows that a norm is within its cap, unless it exceeds the cap.

        An equality needs the norm itself, so it searches under caps that every norm exceeds.
        """
        return [1e-36] * len(self.caps) if self.equality else self.caps

    def get_layer(self, index: int) -> Layer:
        return Layer(self.weights[index], self.geometries[index], self.variances[index])

    def select(self, indices: Sequence[int]) -> "ConstraintSet":
        weights, variances, geometries, p, equality, method, caps = self
        if isinstance(caps, CapTable):
            caps = caps.select(indices)
        elif caps:
            caps = select_items(caps, indices)
        tensors = select_items(weights, indices), select_items(variances, indices)
        geometries = tuple(select_items(geometries, indices))
        return ConstraintSet(*tensors, geometries, p, equality, method, caps)


class Projection:
    """Projects a batch of layers on one device onto their constraint set.

    A method that takes `counts` adds (whether the cap was exceeded, 1) to each layer's row. It
    writes nothing if `skip` is not zero.
    """

    def __init__(self, constraint_set: ConstraintSet) -> None:
        self.constraint_set = constraint_set

    def set_caps(self, caps: list[float]) -> None:
        self.constraint_set = self.constraint_set._replace(caps=caps)

    def check_geometry(self) -> None:
        """Raises if the weights' shapes do not fit their geometries."""

    def check(self) -> None:
        """Raises what `project_` would, and writes nothing."""
        scale.check_weights(self.constraint_set.weights)
        self.check_geometry()

    def measure(self) -> Tensor:
        """Returns each layer's norm."""
        raise NotImplementedError

    def measure_for_gradient(self) -> tuple[Tensor, list[Tensor]]:
        """Returns the norms, and the tensors that `compute_gradients` needs beside the weights."""
        raise NotImplementedError

    def compute_gradients(self, saved: list[Tensor]) -> list[Tensor]:
        """Returns the gradient of each layer's norm."""
        raise NotImplementedError

    def reduce_(self, norms: Tensor, counts: Tensor | None, skip: Tensor | None) -> None:
        """Projects the layers, given their `norms`."""
        weights, *_, equality, _, caps = self.constraint_set
        scale.scale_(weights, norms, caps, counts, skip, equality)

    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        """Returns the norms from before the projection."""
        norms = self.measure()
        self.reduce_(norms, counts, skip)
        return norms

    def track_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        """As `project_`, for a constraint's step, which may start from the last step's `states`."""
        return self.project_(counts, skip)

    def correct_gradients_(self, gradients: list[Tensor | None]) -> None:
        """Removes the part of each layer's gradient that the projection would undo."""

    def get_line_arguments(self, norms: Tensor, counts: Tensor | None) -> LineArguments | None:
        """Returns None unless the extension can run `project_` alone, into these tensors."""
        return None


class Batch(NamedTuple):
    indices: list[int]
    """The indices of its layers in the whole constraint set."""
    projection: Projection


def run_batches(batches: Sequence[Batch], run: Callable[[Projection], Any]) -> list[Any]:
    """An error names its layer by the index in the whole constraint set."""
    results = []
    for indices, projection in batches:
        try:
            results.append(run(projection))
        except LayerError as error:
            error.relabel(indices)
            raise
    return results


def merge_norms(batches: Sequence[Batch], norms: list[Tensor]) -> Tensor:
    """Puts each batch's norms at its layers' indices, on the first batch's device."""
    if len(norms) <= 1:
        return norms[0] if norms else torch.empty(0, dtype=torch.float32)
    merged: dict[int, Tensor] = {}
    for batch, values in zip(batches, norms, strict=True):
        merged.update(zip(batch.indices, values.to(norms[0].device).unbind(), strict=True))
    return torch.stack([merged[i] for i in range(len(merged))])
