"""What a constraint prepares once, and runs at every step until its model changes."""

import operator
from collections.abc import Callable, Hashable, Mapping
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
from .._core.taps import compute_repeat_factor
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


type Owners = Mapping[LayerState, tuple[Hashable, ...]]
"""For each layer, the keys of the optimisers whose step projects it."""


class _Batch:
    """Moves its layers' state to their device."""

    @torch.inference_mode(False)
    def __init__(self, states: list[LayerState], projection: Projection) -> None:
        self.states, self.projection = states, projection
        self.names = [state.name for state in states]
        self.tracking = [state.tracking for state in states]
        self.variances = projection.variances
        self.has_statistics = any(state.spec.variance for state in states)
        self.factors = [
            compute_repeat_factor(geometry, weight.shape, projection.p)
            for geometry, weight in zip(projection.geometries, projection.weights, strict=True)
        ]
        """`caps` and `norms` are those of the lines of weights: the layers' divided by these."""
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
        factors = self.norms.new_tensor(self.factors) if max(self.factors) > 1 else None
        hit_counts, step_counts = self.counts.unbind(1)
        return Records(self.names, self.norms, self.caps.tensor, hit_counts, step_counts, factors)


class _Schedule(NamedTuple):
    """The batches that one call projects."""

    batches: list[_Batch]
    arguments: LineArguments | None
    """Those of the first batch, if the extension can run it alone."""


_EMPTY_SCHEDULE = _Schedule([], None)


@torch.no_grad()
def _create_batches(
    states: list[LayerState], owners: Owners, p: Norm, method: str, has_replicas: bool
) -> list[_Batch]:
    gathered = [state for state in states if state.needs_gathering()]
    states = [state for state in states if not state.needs_gathering()]
    layers = [state.get_layer() for state in states]
    # Variances that need a broadcast would keep all other layers out of the optimiser's kernel.
    separates = has_replicas and not has_dtensor(layer.weight for layer in layers)
    partitions = [(owners[x], separates and x.spec.variance is not None) for x in states]
    batches = [
        _Batch(select_items(states, indices), projection)
        for indices, projection in create_batches(layers, p, method, partitions)
    ]
    for keys in dict.fromkeys(owners[state] for state in gathered):
        members = [state for state in gathered if owners[state] == keys]
        batches.append(_Batch(members, GatheredProjection(members, p, method)))
    return batches


class ProjectionPlan:
    """A method's `owner` selects the layers of one optimiser, or all layers if it is None."""

    def __init__(
        self,
        model: nn.Module,
        owners: Owners,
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
        active = [state for state in owners if not is_abstract(state.get_parameter())]
        self._batches = _create_batches(active, owners, p, method, replicas is not None)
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
        owned_batches: dict[Hashable, list[_Batch]] = {}
        for batch in self._batches:
            for owner in (None, *owners[batch.states[0]]):
                owned_batches.setdefault(owner, []).append(batch)
        self._schedules = {}
        for owner, batches in owned_batches.items():
            needs_broadcast = replicas and batches[0].has_statistics
            arguments = None if needs_broadcast else batches[0].create_line_arguments()
            self._schedules[owner] = _Schedule(batches, arguments)
        self._native = _C.ProjectionPlan(KINDS, model, is_exhaustive)
        self._views = WeightViews(
            (batch.states, batch.projection.weights) for batch in self._batches
        )

    def _rebind_views(self, model: nn.Module) -> None:
        if self._views.are_stale() and self._native.matches(model):
            self._views.rebind()

    def set_caps(self, get_cap: Callable[[LayerState], float]) -> None:
        for batch in self._batches:
            caps = list(map(operator.truediv, map(get_cap, batch.states), batch.factors))
            if caps != batch.caps:
                batch.caps.assign(caps)

    def get_fusion(self, model: nn.Module, owner: Hashable) -> Fusion | None:
        self._rebind_views(model)
        arguments = self._schedules.get(owner, _EMPTY_SCHEDULE).arguments
        return arguments and Fusion(self._native, model, arguments)

    def run_if_current(
        self, model: nn.Module, owner: Hashable, skip: Tensor | None, options: TrackingOptions
    ) -> bool:
        """Projects, unless the model has changed since the plan was built."""
        self._rebind_views(model)
        batches, arguments = self._schedules.get(owner, _EMPTY_SCHEDULE)
        arguments, skips = None if is_tracing() else arguments, _copy_skip(skip, batches)
        try:
            first_skip = skips.get(arguments.counts.device) if arguments and skips else None
            ran_first = self._native.run(model, arguments, first_skip)
        except LayerError as error:
            error.relabel(batches[0].names)
            raise
        if ran_first is None:
            return False
        self._run_batches(batches[ran_first:], skips, options)
        return True

    def run(
        self, owner: Hashable, skip: Tensor | None, options: TrackingOptions, first: int = 0
    ) -> None:
        if batches := self._schedules.get(owner, _EMPTY_SCHEDULE).batches[first:]:
            self._run_batches(batches, _copy_skip(skip, batches), options)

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


def _copy_skip(skip: Tensor | None, batches: list[_Batch]) -> dict[torch.device, Tensor]:
    """One copy on each device of `batches`."""
    if skip is None:
        return {}
    return {device: skip.to(device) for device in {batch.counts.device for batch in batches}}
