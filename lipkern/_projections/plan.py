"""What a constraint prepares once, and runs at every step until its model changes."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _C
from .._backends.caps import CapTable
from .._backends.lanczos_config import TrackingOptions
from .._backends.scale import LineArguments, count_hits_
from .._core.errors import LayerError
from .._core.layout import get_compute_dtype, get_widest_dtype
from .._layers.registry import KINDS
from .._utils.compat import get_version
from .base import Batch, Projection, select_items
from .layer_state import LayerState, stack_field
from .metrics import MetricsReader, Records
from .views import WeightViews

type Broadcast = Callable[[list[Tensor]], list[Tensor]]
"""Returns the first rank's values of these tensors."""

type Owners = Mapping[LayerState, tuple[Hashable, ...]]
"""For each layer, the keys of the optimisers whose step projects it."""


class Fusion(NamedTuple):
    """A step's kernel projects the layers in `arguments`, if `model` still matches `snapshot`."""

    snapshot: _C.ModelSnapshot
    model: nn.Module
    arguments: LineArguments


class PlannedBatch:
    """A batch with its layers' state, which it moves to their device."""

    @torch.inference_mode(False)
    def __init__(
        self, states: list[LayerState], projection: Projection, broadcast: Broadcast | None
    ) -> None:
        self.states, self.projection = states, projection
        self.names = [state.name for state in states]
        constraint_set = projection.constraint_set
        self.device = device = constraint_set.weights[0].device
        self.counts = stack_field(states, "counts", device, torch.int64)
        self.norms = stack_field(states, "norm", device, get_widest_dtype(device))
        self.caps = CapTable([], stack_field(states, "cap", device, self.norms.dtype))
        projection.set_caps(self.caps)
        self.unreflected_norms: Tensor | None = None
        """The norms that a sampler's update reached, until the projection records them."""
        self._corrected: dict[Tensor, int] = {}
        """The versions of the gradients that were corrected since the last projection."""
        for state, weight in zip(states, constraint_set.weights, strict=True):
            for name, value in state.tracking.items():
                if isinstance(value, Tensor):
                    state.tracking[name] = value.to(device, get_compute_dtype(weight))
        self._tracking = [state.tracking for state in states]
        self._broadcast = broadcast if any(state.spec.variance for state in states) else None
        self._variances = {i: x for i, x in enumerate(constraint_set.variances) if x is not None}
        self.arguments = (
            None if self._broadcast else projection.get_line_arguments(self.norms, self.counts)
        )

    def get_records(self) -> Records:
        values = [state.norm_factor for state in self.states]
        factors = self.norms.new_tensor(values) if max(values) > 1 else None
        hit_counts, step_counts = self.counts.unbind(1)
        return Records(self.names, self.norms, self.caps.tensor, hit_counts, step_counts, factors)

    def synchronize_variances(self) -> None:
        """Each rank's running variances follow its own data, so all use the first rank's."""
        if self._broadcast:
            values = self._broadcast(list(self._variances.values()))
            for i, value in zip(self._variances, values, strict=True):
                self.projection.constraint_set.variances[i] = value

    def correct_gradients_(self) -> None:
        """A layer is left out until its first projection, since it is not yet orthogonal.

        A step that calls another step runs this twice, so an unchanged gradient is left out too.
        """
        sources = [state.get_parameter().grad for state in self.states]
        gradients = [
            state.view_gradient(x)
            if x is not None
            and state.tracking.get("warm")
            and self._corrected.get(x) != get_version(x)
            else None
            for state, x in zip(self.states, sources, strict=True)
        ]
        self.projection.correct_gradients_(gradients)
        self._corrected = {x: get_version(x) for x in sources if x is not None}

    def project_(self, skip: Tensor | None, options: TrackingOptions) -> None:
        norms, self.unreflected_norms = self.unreflected_norms, None
        self._corrected.clear()
        if norms is None and self.arguments and _C.project_lines(self.arguments, skip):
            return
        with torch.no_grad():
            if norms is None:
                self.synchronize_variances()
                norms = self.projection.track_(self.counts, skip, self._tracking, options)
            else:
                self.projection.project_(None, skip)
                count_hits_(self.counts, norms, self.caps, skip)
        self.norms.copy_(norms if skip is None else norms.where(skip.reshape(()) == 0, self.norms))


class ProjectionPlan:
    """A method's `owner` selects the layers of one optimiser, or all layers if it is None."""

    def __init__(
        self,
        model: nn.Module,
        owners: Owners,
        batches: Sequence[Batch],
        broadcast: Broadcast | None,
        is_exhaustive: bool,
    ) -> None:
        """Checks every batch, so that a bad layer is refused before any other is written.

        It needs `set_caps` before it runs. If `is_exhaustive`, it ends when any parameter changes
        in more than its values and its address.
        """
        states = list(owners)
        self._batches = [PlannedBatch(select_items(states, i), x, broadcast) for i, x in batches]
        for batch in self._batches:
            try:
                batch.projection.check()
            except LayerError as error:
                error.relabel(batch.names)
                raise
        records = [batch.get_records() for batch in self._batches]
        self.metrics = MetricsReader([state.name for state in states], records)
        self._by_owner: dict[Hashable, list[PlannedBatch]] = {}
        # An optimiser's kernel can project the first of its batches.
        for batch in sorted(self._batches, key=lambda batch: batch.arguments is None):
            for owner in (None, *owners[batch.states[0]]):
                self._by_owner.setdefault(owner, []).append(batch)
        self.reflections: dict[Hashable, Any] = {}
        """The constraint keeps each sampler's `Reflection` here, since it is of these batches."""
        self._snapshot = _C.ModelSnapshot(KINDS, model, is_exhaustive)
        self._views = WeightViews(
            (batch.states, batch.projection.constraint_set.weights) for batch in self._batches
        )

    def list_batches(self, owner: Hashable) -> list[PlannedBatch]:
        return self._by_owner.get(owner, [])

    def matches(self, model: nn.Module) -> bool:
        """Whether it is still valid for the model. It then follows weights that have moved."""
        if not self._snapshot.matches(model):
            return False
        if self._views.are_stale():
            self._views.rebind()
        return True

    def set_caps(self, get_cap: Callable[[LayerState], float]) -> None:
        for batch in self._batches:
            caps = [get_cap(state) / state.norm_factor for state in batch.states]
            if caps != batch.caps:
                batch.caps.assign(caps)

    def get_fusion(self, model: nn.Module, owner: Hashable) -> Fusion | None:
        batches = self.list_batches(owner)
        arguments = batches[0].arguments if batches else None
        if arguments is None or (self._views.are_stale() and not self.matches(model)):
            return None
        return Fusion(self._snapshot, model, arguments)

    def run(
        self, owner: Hashable, skip: Tensor | None, options: TrackingOptions, first: int = 0
    ) -> None:
        """Projects the owner's batches from the index `first` on."""
        batches = self._by_owner.get(owner, ())[first:]
        skips = None if skip is None else {x: skip.to(x) for x in {each.device for each in batches}}
        for batch in batches:
            try:
                batch.project_(skips[batch.device] if skips else None, options)
            except LayerError as error:
                error.relabel(batch.names)
                raise
