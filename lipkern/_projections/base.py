"""The interface of a projection, and the choice of one for each layer."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from torch import Tensor

from .._backends import scale
from .._backends.lanczos_config import TrackingOptions
from .._backends.lines import LinePlan
from .._core.geometry import Geometry, Layer, Norm
from .._distributed.ops import select_ops
from .._distributed.shards import get_local
from .._utils.compat import is_abstract, is_wrapper

type TrackingState = dict[str, Any]
"""A layer's tensors and flags between steps. They are part of a constraint's `state_dict`."""


class Projection:
    """Projects a batch of layers on one device."""

    needs_one_dtype: ClassVar[bool] = False
    needs_input_size: ClassVar[bool] = False

    def __init__(self, layers: Sequence[Layer], p: Norm, method: str) -> None:
        self.p, self.method = p, method
        self.weights = [layer.weight for layer in layers]
        self.variances = [layer.variance for layer in layers if layer.variance is not None]
        self.geometries = tuple([layer.geometry for layer in layers])
        self.ops = select_ops(self.weights)

    @staticmethod
    def accepts(geometry: Geometry, p: Norm, method: str) -> bool:
        raise NotImplementedError

    @classmethod
    def select_for_weight(cls, weight: Tensor, geometry: Geometry) -> type["Projection"]:
        """This projection, or one that replaces it for this weight and accepts the same state."""
        return cls

    def project(self, caps: list[float], counts: Tensor | None, skip: Tensor | None) -> Tensor:
        """Returns the norms from before.

        Adds (whether the cap was exceeded, 1) to each row of `counts`. If `skip` is not zero,
        nothing is written.
        """
        raise NotImplementedError

    def check(self) -> None:
        """Raises what `project` would, and writes nothing."""
        weights = [get_local(weight).detach() for weight in self.weights]
        if not any(is_wrapper(weight) or is_abstract(weight) for weight in weights):
            scale.check_weights(weights)

    @classmethod
    def create_state(cls, layer: Layer) -> TrackingState:
        return {}

    def track(
        self,
        caps: list[float],
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        """As `project`, for a constraint's step, which may start from the last step's result."""
        return self.project(caps, counts, skip)

    def get_line_plan(self) -> LinePlan | None:
        """The extension's plan for the whole projection, if it has one."""
        return None

    def has_plain_tensors(self) -> bool:
        return not any(is_wrapper(t) or t.is_meta for t in self.weights + self.variances)


PROJECTIONS: list[type[Projection]] = []


def register_projection[T: type[Projection]](projection: T) -> T:
    PROJECTIONS.append(projection)
    return projection


def select_projection(geometry: Geometry, p: Norm, method: str) -> type[Projection]:
    for projection in PROJECTIONS:
        if projection.accepts(geometry, p, method):
            return projection
    raise ValueError(f"no projection takes a {geometry.kind} layer with p={p}, method={method!r}")


def create_batches(
    layers: Sequence[Layer], p: Norm, method: str, partitions: Sequence[Hashable] = ()
) -> list[tuple[list[int], Projection]]:
    """The indices of each batch's layers, and its projection.

    Layers that differ in `partitions` are in different batches.
    """
    batches: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for i, (weight, geometry, _) in enumerate(layers):
        projection = select_projection(geometry, p, method).select_for_weight(weight, geometry)
        dtype = weight.dtype if projection.needs_one_dtype else None
        batches[projection, weight.device, dtype, partitions[i] if partitions else None].append(i)
    return [
        (indices, key[0]([layers[i] for i in indices], p, method))
        for key, indices in batches.items()
    ]
