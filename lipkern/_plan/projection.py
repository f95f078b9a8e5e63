"""What a constraint prepares once, and runs at every step until its model changes."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .. import _C
from .._backends.caps import CapTable
from .._backends.lanczos_config import TrackingOptions
from .._backends.spectral import select_items
from .._core.errors import LayerError
from .._core.geometry import Norm
from .._core.layout import get_compute_dtype, get_widest_dtype
from .._distributed.ranks import Ranks
from .._distributed.shards import has_dtensor
from .._layers.registry import KINDS
from .._projections.base import Projection, create_batches
from .._utils.compat import is_abstract, is_tracing
from .gathered import GatheredProjection
from .layer_state import LayerState, stack_field
from .metrics import MetricsReader, Records
from .views import WeightViews


class LineArguments(NamedTuple):
    """The arguments of `_C.LinePlan.describe`."""

    plan: _C.LinePlan
    weights: list[Tensor]
    extras: list[Tensor | None]
    caps: list[float]
    norms: Tensor
    counts: Tensor


class Fusion(NamedTuple):
    """The arguments of `_C.ProjectionPlan.run`, for a step that projects in its own kernel."""

    plan: _C.ProjectionPlan
    model: nn.Module
    arguments: LineArguments


class AttachedProjection(NamedTuple):
    run: Callable[..., None]
    """Takes GradScaler's `found_inf` or None, and whether the step has run the fusion."""
    get_fusion: Callable[[], Fusion | None]


class _Batch:
    """Moves its layers' state to their device."""

    @torch.inference_mode(False)
    def __init__(self, states: list[LayerState], projection: Projection) -> None:
        self.states, self.projection = states, projection
        self.names = [state.name for state in states]
        self.tracking = [state.tracking for state in states]
        self.variances = projection.variances
        self.has_statistics = any(state.spec.variance for state in states)
        device = projection.weights[0].device
        self.counts = stack_field(states, "counts", device, torch.int64)
        self.norms = stack_field(states, "norm", device, get_widest_dtype(device))
        self.caps = CapTable([], stack_field(states, "cap", device, self.norms.dtype))
        for tracking, weight in zip(self.tracking, projection.weights, strict=True):
            dtype = get_compute_dtype(weight)
            tracking.update(
                {k: v.to(device, dtype) for k, v in tracking.items() if isinstance(v, Tensor)}
            )

    def create_line_arguments(self) -> LineArguments | None:
        if (plan := self.projection.get_line_plan()) is None:
            return None
        weights = self.projection.weights
        extras = plan.list_extras(weights, self.variances)
        return LineArguments(plan.native, weights, extras, self.caps, self.norms, self.counts)

    def get_records(self) -> Records:
        return Records(self.names, self.norms, self.caps.tensor, *self.counts.unbind(1))


@torch.no_grad()
def _create_batches(
    states: list[LayerState], p: Norm, method: str, has_replicas: bool
) -> list[_Batch]:
    gathered = [state for state in states if state.needs_gathering()]
    states = [state for state in states if not state.needs_gathering()]
    layers = [state.get_layer() for state in states]
    # Variances that need a broadcast would keep all other layers out of the optimiser's kernel.
    separates = has_replicas and not has_dtensor(layer.weight for layer in layers)
    is_separate = [separates and state.spec.variance is not None for state in states]
    batches = [
        _Batch(select_items(states, indices), projection)
        for indices, projection in create_batches(layers, p, method, is_separate)
    ]
    if gathered:
        batches.append(_Batch(gathered, GatheredProjection(gathered, p, method)))
    return batches


class ProjectionPlan:
    def __init__(
        self,
        model: nn.Module,
        states: Sequence[LayerState],
        p: Norm,
        method: str,
        replicas: Ranks | None,
        is_exhaustive: bool,
    ) -> None:
        """Checks every batch, so that a bad layer is refused before any other is written.

        It needs `set_caps` before it runs. If `is_exhaustive`, it ends when any parameter changes
        in more than its values and its address.
        """
        self.replicas = replicas
        active = [state for state in states if not is_abstract(state.get_parameter())]
        self._batches = _create_batches(active, p, method, replicas is not None)
        for batch in self._batches:
            try:
                batch.projection.check()
            except LayerError as error:
                error.relabel(batch.names)
                raise
        self.metrics = MetricsReader(
            [state.name for state in active], [batch.get_records() for batch in self._batches]
        )
        self._batches.sort(
            key=lambda batch: (
                batch.projection.get_line_plan() is None,
                bool(replicas and batch.has_statistics),
            )
        )
        self._arguments = None
        if self._batches and not (replicas and self._batches[0].has_statistics):
            self._arguments = self._batches[0].create_line_arguments()
        self._native = _C.ProjectionPlan(KINDS, model, is_exhaustive)
        self._views = WeightViews(
            (batch.states, batch.projection.weights) for batch in self._batches
        )

    def _rebind_views(self, model: nn.Module) -> None:
        if self._views.are_stale() and self._native.matches(model):
            self._views.rebind()

    def set_caps(self, get_cap: Callable[[LayerState], float]) -> None:
        for batch in self._batches:
            if (caps := list(map(get_cap, batch.states))) != batch.caps:
                batch.caps.assign(caps)

    def get_fusion(self, model: nn.Module) -> Fusion | None:
        self._rebind_views(model)
        return self._arguments and Fusion(self._native, model, self._arguments)

    def run_if_current(
        self, model: nn.Module, skip: Tensor | None, options: TrackingOptions
    ) -> bool:
        """Projects, unless the model has changed since the plan was built."""
        self._rebind_views(model)
        arguments, skips = None if is_tracing() else self._arguments, self._copy_skip(skip)
        try:
            first_skip = skips.get(arguments.counts.device) if arguments and skips else None
            ran_first = self._native.run(model, arguments, first_skip)
        except LayerError as error:
            error.relabel(self._batches[0].names)
            raise
        if ran_first is None:
            return False
        self._run_batches(self._batches[ran_first:], skips, options)
        return True

    def run(self, skip: Tensor | None, options: TrackingOptions, first: int = 0) -> None:
        if batches := self._batches[first:]:
            self._run_batches(batches, self._copy_skip(skip, first), options)

    def _copy_skip(self, skip: Tensor | None, first: int = 0) -> dict[torch.device, Tensor]:
        """One copy on each device of the batches from `first` on."""
        if skip is None:
            return {}
        devices = {batch.counts.device for batch in self._batches[first:]}
        return {device: skip.to(device) for device in devices}

    def _run_batches(
        self, batches: list[_Batch], skips: dict[torch.device, Tensor], options: TrackingOptions
    ) -> None:
        for batch in batches:
            if self.replicas and batch.has_statistics:  # Each rank's variances follow its own data.
                batch.projection.variances = self.replicas.broadcast_tensors(batch.variances)
            own_skip = skips.get(batch.counts.device)
            try:
                with torch.no_grad():
                    norms = batch.projection.track(
                        batch.caps, batch.counts, own_skip, batch.tracking, options
                    )
            except LayerError as error:
                error.relabel(batch.names)
                raise
            if own_skip is not None:
                norms = torch.where(own_skip.reshape(()) == 0, norms, batch.norms)
            batch.norms.copy_(norms)
