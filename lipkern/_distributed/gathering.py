"""Projects sharded weights whose maps need all of their rows, a few layers at a time.

Every rank repeats the computation, whose kernels are deterministic, and keeps its own rows.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import override

import torch
from torch import Tensor

from .._backends.lanczos_config import TrackingOptions
from .._backends.scale import check_weights, count_hits_
from .._core.geometry import Layer
from .._core.layout import allocate_norms
from .._ops.autograd import attach_gradients
from .._ops.projections import needs_gradient
from .._projections.base import (
    Batch,
    Projection,
    TrackingState,
    run_batches,
    select_items,
)
from .._utils.compat import disable_dynamo, increment_versions, refuse_capture
from .._utils.upload import upload_indices
from .shards import gather_rows, list_shards

MAX_GATHERED_ELEMENTS = 2**26
"""The most elements in one collective, unless a single weight has more."""


class GatheredProjection(Projection):
    """Runs `strategy` on whole weights.

    A map that is a block or a transpose has its parameter as its weight in the constraint set. Its
    entry in `views` then returns its layer from the whole parameter.
    """

    def __init__(
        self, strategy: Projection, views: Sequence[Callable[[Tensor], Layer]] = ()
    ) -> None:
        super().__init__(strategy.constraint_set)
        self._strategy, self._views = strategy, views

    @disable_dynamo
    @torch.no_grad()
    def _run(self, run: Callable[[list[int], Projection], Tensor], is_written: bool) -> Tensor:
        """`run` takes some layers' indices and the strategy for those. Returns all norms."""
        weights = self.constraint_set.weights
        shards = list_shards(weights)
        norms = allocate_norms([shard.local for shard in shards])
        if self.constraint_set.p == 2 and any(shard.shard_groups for shard in shards):
            refuse_capture(norms.device, "gather shards in l2", "run such a step eagerly")
        for uses in _split_gathers(weights):
            gathered = [shards[indices[0]] for indices in uses]
            wholes = gather_rows(gathered)
            indices = [i for each in uses for i in each]
            subset = self.constraint_set.select(indices)
            subset.weights[:] = [x for x, each in zip(wholes, uses, strict=True) for _ in each]
            for j, i in enumerate(indices if self._views else ()):
                subset.weights[j], _, subset.variances[j] = self._views[i](subset.weights[j])
            batch = Batch(indices, type(self._strategy)(subset))
            (result,) = run_batches([batch], lambda strategy: run(indices, strategy))  # noqa: B023
            norms[upload_indices(indices, norms.device)] = result.to(norms.dtype)
            for shard, whole in zip(gathered, wholes, strict=True):
                if is_written and shard.shard_groups:
                    shard.local.copy_(shard.select_rows(whole))
        if is_written:
            increment_versions(weights)
        return norms

    @override
    @torch.no_grad()
    def check(self) -> None:
        check_weights([shard.local for shard in list_shards(self.constraint_set.weights)])
        if not self._views:
            self._strategy.check_geometry()

    @override
    @disable_dynamo
    def measure(self) -> Tensor:
        if not needs_gradient(self.constraint_set.weights):
            return self._run(lambda _, strategy: strategy.measure(), is_written=False)
        shards, gradients = list_shards(self.constraint_set.weights), {}

        def differentiate(indices: list[int], strategy: Projection) -> Tensor:
            """Each rank keeps only its own rows of a gradient."""
            norms, saved = strategy.measure_for_gradient()
            for i, x in zip(indices, strategy.compute_gradients(saved), strict=True):
                gradients[i] = shards[i].select_rows(x).clone()
            return norms

        norms = self._run(differentiate, is_written=False)
        saved = [gradients[i] for i in range(len(shards))]
        return attach_gradients(norms, [x.local for x in shards], saved, lambda _, x: x, False)

    @override
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        norms = self._run(lambda _, strategy: strategy.project_(None, skip), is_written=True)
        count_hits_(counts, norms, self.constraint_set.caps, skip)
        return norms

    @override
    def track_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        def track_subset(indices: list[int], strategy: Projection) -> Tensor:
            rows = upload_indices(indices, counts.device)
            subset_counts = counts[rows]
            norms = strategy.track_(subset_counts, skip, select_items(states, indices), options)
            counts[rows] = subset_counts
            return norms

        return self._run(track_subset, is_written=True)


def _split_gathers(weights: Sequence[Tensor]) -> Iterator[list[list[int]]]:
    """For each collective, yields the indices of the layers that use each of its weights."""
    uses: dict[int, list[int]] = {}
    for i, weight in enumerate(weights):
        uses.setdefault(id(weight), []).append(i)
    batch: list[list[int]] = []
    element_count = 0
    for indices in uses.values():
        size = weights[indices[0]].numel()
        if batch and element_count + size > MAX_GATHERED_ELEMENTS:
            yield batch
            batch, element_count = [], 0
        batch.append(indices)
        element_count += size
    yield batch
