"""Projects sharded weights whose maps need all of their rows, each on one rank: its owner.

The owner gathers a parameter, runs the strategy on all of its maps, and sends the rows back. One
all-reduce then gives every rank the owners' norms, hit counts and tracking states. Replicas of a
shard group repeat the computation, whose kernels are deterministic.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, override

import torch
import torch.distributed as dist
from torch import Tensor

from .._backends.lanczos_config import TrackingOptions
from .._backends.scale import check_weights
from .._core.geometry import Layer, is_spectral
from .._core.layout import get_compute_dtype
from .._ops.autograd import attach_gradients
from .._ops.projections import needs_gradient
from .._projections.base import Batch, Projection, TrackingState, run_batches
from .._utils.compat import copy_tensors_, disable_dynamo, increment_versions, refuse_capture
from .._utils.upload import upload_indices
from .assignment import Chunk, Partition, create_partitions
from .exchange import gather_to_owners, scatter_from_owners
from .ranks import share_tensors_
from .reports import Report, deliver_reports, gather_reports
from .shards import ShardAxis, get_local, list_shards

# The columns of a table of results, which has a row for each layer.
_NORM, _COUNT_INCREMENTS, _COLUMN_COUNT = 0, slice(1, 3), 3


class _Call(NamedTuple):
    """One call of a method of `Projection`."""

    run: Callable[[Projection, Any, list[TrackingState]], tuple[Tensor, list[Tensor]]]
    """Takes a strategy with its layers' counts and states. Returns norms, and any gradients."""
    writes_weights: bool = False
    returns_gradients: bool = False
    counts: Tensor | None = None
    states: Sequence[TrackingState] = ()
    converges: bool = False
    """Whether the strategy runs l2 searches to convergence, which waits for the device."""


class GatheredProjection(Projection):
    """Runs `strategy` on whole weights.

    A map that is a block or a transpose has its parameter as its weight in the constraint set. Its
    entry in `views` then returns its layer from the whole parameter.
    """

    def __init__(
        self, strategy: Projection, views: Mapping[int, Callable[[Tensor], Layer]]
    ) -> None:
        super().__init__(strategy.constraint_set)
        self._strategy_type, self._views = type(strategy), views
        self._is_spectral = is_spectral(self.constraint_set.geometries[0], self.constraint_set.p)

    def _get_layer(self, index: int, whole: Tensor) -> Layer:
        if index in self._views:
            return self._views[index](whole)
        return self.constraint_set.get_layer(index)._replace(weight=whole)

    @functools.cached_property
    def _partitions(self) -> list[Partition]:
        return create_partitions(self.constraint_set, self._get_layer)

    @disable_dynamo
    @torch.no_grad()
    def _run(self, call: _Call) -> tuple[Tensor, dict[int, Tensor]]:
        """Returns all norms, and this rank's rows of any gradients."""
        weights = self.constraint_set.weights
        parts = [shard.local for shard in list_shards(weights)]
        if self.constraint_set.p == 2 and any(axes for axes, _ in self._partitions):
            refuse_capture(parts[0].device, "gather shards in l2", "run such a step eagerly")
        table = parts[0].new_zeros(len(parts), _COLUMN_COUNT, dtype=get_compute_dtype(*parts))
        gradients: dict[int, Tensor] = {}
        report = Report()
        reports = {dist.get_rank(): report}
        for partition in self._partitions:
            results = torch.zeros_like(table)
            for chunk in partition.chunks:
                gradients |= self._run_chunk(call, parts, partition.axes, chunk, results, report)
            if partition.axes:
                reports |= _share_results_(call, partition, results, report)
            table += results
        if call.writes_weights:
            increment_versions(weights)
        if call.counts is not None:
            call.counts.add_(table[:, _COUNT_INCREMENTS].long())
        deliver_reports(reports, call.states)
        return table[:, _NORM].clone(), gradients

    def _run_chunk(
        self,
        call: _Call,
        parts: list[Tensor],
        axes: tuple[ShardAxis, ...],
        chunk: Chunk,
        table: Tensor,
        report: Report,
    ) -> dict[int, Tensor]:
        """Fills the rows of `table` whose layers this rank owns.

        An error goes into `report`, so that this rank still takes part in each collective.
        """
        routes, first_uses = chunk
        like = parts[min(routes)]
        wholes = gather_to_owners({i: parts[i] for i in routes}, routes, axes, like)
        owned = {i: wholes[first] for i, first in first_uses.items() if first in wholes}
        gradients = owned  # After an error, the weights are sent in place of their gradients.
        if owned and not report.error:
            # Recording makes Python forget which warnings it has shown, so a warm step avoids it.
            with report.record(list(owned), includes_warnings=bool(axes) and call.converges):
                gradients = self._run_strategy(call, owned, table, report)
        if owned and report.error:
            table[:, _NORM].index_fill_(0, upload_indices(list(owned), table.device), math.nan)
        if call.writes_weights and axes:
            projected = scatter_from_owners(wholes, routes, axes, like)
            with report.record(list(routes), includes_warnings=False):
                copy_tensors_([parts[i] for i in projected], list(projected.values()))
        if not call.returns_gradients:
            return {}
        layer_routes = {i: routes[first] for i, first in first_uses.items()}
        return scatter_from_owners(gradients, layer_routes, axes, like)

    def _create_strategy(self, wholes: dict[int, Tensor]) -> Projection:
        """`wholes` has the whole parameter of each of its layers, by index."""
        subset = self.constraint_set.select(list(wholes))
        for j, (i, whole) in enumerate(wholes.items()):
            subset.weights[j], _, subset.variances[j] = self._get_layer(i, whole)
        return self._strategy_type(subset)

    def _run_strategy(
        self, call: _Call, wholes: dict[int, Tensor], table: Tensor, report: Report
    ) -> dict[int, Tensor]:
        """Runs on the layers whose indices are the keys of `wholes`, and returns any gradients.

        A strategy chooses a first projection and its random key for a whole batch, so these layers
        get the whole batch's `warm` flag and its first layer's step count.
        """
        indices = list(wholes)
        rows = upload_indices(indices, table.device)
        counts = initial_counts = None
        if call.counts is not None:
            initial_counts = call.counts[rows]
            initial_counts[0, 1] = call.counts[0, 1]
            counts = initial_counts.clone()
        cold = {"warm": False} if call.converges else {}
        initial_states = {i: call.states[i] | cold for i in indices if call.states}
        states = [dict(state) for state in initial_states.values()]
        batch = Batch(indices, self._create_strategy(wholes))
        ((norms, gradients),) = run_batches([batch], lambda x: call.run(x, counts, states))
        table[:, _NORM].index_copy_(0, rows, norms.to(table.dtype))
        if counts is not None and initial_counts is not None:
            table[:, _COUNT_INCREMENTS].index_copy_(0, rows, (counts - initial_counts).to(table))
        for (i, initial), state in zip(initial_states.items(), states, strict=True):
            for name, value in state.items():
                if isinstance(value, Tensor):
                    call.states[i][name] = value
                elif value != initial.get(name):
                    report.flags[i, name] = value
        return dict(zip(indices, gradients, strict=call.returns_gradients))

    @override
    @torch.no_grad()
    def check(self) -> None:
        check_weights([shard.local for shard in list_shards(self.constraint_set.weights)])
        _ = self._partitions  # The estimate of a layer's cost checks its geometry.

    @override
    @disable_dynamo
    def measure(self) -> Tensor:
        if not needs_gradient(self.constraint_set.weights):
            return self._run(_Call(lambda x, *_: (x.measure(), []), converges=self._is_spectral))[0]

        def differentiate(strategy: Projection, *_: object) -> tuple[Tensor, list[Tensor]]:
            norms, saved = strategy.measure_for_gradient()
            return norms, strategy.compute_gradients(saved)

        parts = [shard.local for shard in list_shards(self.constraint_set.weights)]
        call = _Call(differentiate, returns_gradients=True, converges=self._is_spectral)
        norms, gradients = self._run(call)
        saved = [gradients[i] for i in range(len(parts))]
        return attach_gradients(norms, parts, saved, lambda _, x: x, False)

    @override
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        call = _Call(
            lambda strategy, counts, _: (strategy.project_(counts, skip), []),
            writes_weights=True,
            counts=counts,
            converges=self._is_spectral,
        )
        return self._run(call)[0]

    @override
    def track_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        call = _Call(
            lambda strategy, counts, states: (strategy.track_(counts, skip, states, options), []),
            writes_weights=True,
            counts=counts,
            states=states,
            converges=self._is_spectral and not all(state["warm"] for state in states),
        )
        return self._run(call)[0]

    @override
    def correct_gradients_(self, gradients: list[Tensor | None]) -> None:
        """Every rank must have gradients for the same layers, as FSDP ensures."""
        parts = [shard.local for shard in list_shards(self.constraint_set.weights)]
        for axes, chunks in self._partitions:
            if axes:
                refuse_capture(parts[0].device, "gather shards in l2", "run such a step eagerly")
            for all_routes, first_uses in chunks:
                local = {i: get_local(x) for i in all_routes if (x := gradients[i]) is not None}
                if not (routes := {i: all_routes[i] for i in local}):
                    continue
                like = parts[min(routes)]
                weights = gather_to_owners({i: parts[i] for i in routes}, routes, axes, like)
                wholes = gather_to_owners(local, routes, axes, local[min(routes)])
                if owned := {i: first for i, first in first_uses.items() if first in weights}:
                    strategy = self._create_strategy({i: weights[x] for i, x in owned.items()})
                    strategy.correct_gradients_(
                        [self._get_layer(i, wholes[x]).weight for i, x in owned.items()]
                    )
                corrected = scatter_from_owners(wholes, routes, axes, local[min(routes)])
                copy_tensors_([local[i] for i in corrected], list(corrected.values()))


def _share_results_(
    call: _Call, partition: Partition, table: Tensor, report: Report
) -> dict[int, Report]:
    """Gives every rank the owners' rows of `table` and their states. Returns the ranks' reports."""
    axes, chunks = partition
    groups, position = tuple(axis.group for axis in axes), tuple(axis.position for axis in axes)
    has_report = table.new_zeros([axis.size for axis in axes])
    has_report[position].fill_(bool(report))
    tensors, is_source = [table, has_report], [True, True]
    for routes, first_uses in chunks if call.states else ():
        for i, first in first_uses.items():
            state_tensors = [x for x in call.states[i].values() if isinstance(x, Tensor)]
            tensors += state_tensors
            is_source += [routes[first].owner == position] * len(state_tensors)
    share_tensors_(tensors, is_source, groups)
    if _must_not_wait(call, table.device):
        # Reading `has_report` would wait for the device, so only this rank raises its error.
        assert not report.flags, "a step that does not wait for the device must keep its flags"
        return {}
    return gather_reports(report, groups, table.device) if has_report.any() else {}


def _must_not_wait(call: _Call, device: torch.device) -> bool:
    return device.type != "cpu" and not call.converges
