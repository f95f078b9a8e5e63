"""Orthogonal layers: every singular value is set to the cap.

A matrix's iterations cannot end above the cap. A convolution's can, so it is then scaled by its
bound from its overlaps, or by its norm if that bound is not tight.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from .._backends.caps import upload_caps
from .._backends.lanczos_config import TrackingOptions, create_tracking_config
from .._backends.orthogonal.plan import OrthogonalPlan, can_wait, get_orthogonal_plan
from .._backends.scale import check_weights, count_hits_, scale_
from .._core.layout import find_owners, get_compute_dtype
from .._core.windows import compute_size_factor, compute_spread_factor, is_shift_invariant
from .._utils.compat import increment_versions
from .._utils.upload import upload_indices
from .base import TrackingState, select_items
from .first_projection import estimate_norms
from .spectral import SpectralProjection

_MAX_BOUND_RATIO = 1.01
"""A layer is scaled by its bound if that takes off no more than a search typically would."""


class _Layout(NamedTuple):
    plan: OrthogonalPlan
    owners: list[int]
    first_uses: list[int]
    """A weight with several uses is orthogonal in the first, and within the cap in the others."""
    unsafe: list[int]
    """The layers that can exceed their caps after the iterations."""
    bounded: list[int]
    """Those of them whose overlaps bound their norm."""
    size_factors: list[float]
    """The caps and the norms of a strategy are those of the layers, divided by these."""
    spread_factors: list[float]


class OrthogonalProjection(SpectralProjection):
    @functools.cached_property
    def _layout(self) -> _Layout:
        weights, _, geometries, *_ = self.constraint_set
        super().check_geometry()
        shapes = tuple([tuple(weight.shape) for weight in weights])
        plan, owners = get_orthogonal_plan(shapes, geometries), find_owners(weights)
        is_invariant = list(map(is_shift_invariant, geometries, shapes))
        present = [i for i, weight in enumerate(weights) if weight.numel()]
        first_uses = [i for i in present if owners[i] == i]
        unsafe = [
            i
            for i in present
            if owners[i] != i or plan.forms[i].has_overlaps or not is_invariant[i]
        ]
        bounded = [i for i in unsafe if is_invariant[i]]
        factors = (
            list(map(f, geometries, shapes)) for f in (compute_size_factor, compute_spread_factor)
        )
        return _Layout(plan, owners, first_uses, unsafe, bounded, *factors)

    @override
    def check_geometry(self) -> None:
        _ = self._layout

    def _upload(self, values: Sequence[float]) -> Tensor:
        weight = self.constraint_set.weights[0]
        return upload_caps(values, get_compute_dtype(weight), weight.device)

    def _compute_layer_caps(self) -> Tensor:
        return self._upload(self.constraint_set.caps) * self._upload(self._layout.size_factors)

    def _bound_ratios(self, ratios: Tensor, floors: Tensor) -> Tensor:
        """Takes norms on the reference inputs, and returns bounds on those at every size.

        `floors` bounds each layer's least σ² from below, in the unit of `ratios` squared. The size
        factor allows for a floor of 0, but a reference input misses only a share of the spread.
        """
        spread_factors = self._upload(self._layout.spread_factors)
        squares = floors.clamp(min=0).lerp_(ratios.square(), spread_factors.square())
        return torch.fmin(squares.sqrt_(), ratios * self._upload(self._layout.size_factors))

    @override
    @torch.no_grad()
    def measure(self) -> Tensor:
        norms, layout = super().measure(), self._layout
        if not (unsized := [i for i in layout.bounded if layout.size_factors[i] > 1]):
            return norms
        floors = 1 - layout.plan.bound_deviations(self.constraint_set.weights, unsized, norms)
        bounds = self._bound_ratios(torch.ones_like(norms), floors)
        return norms * bounds / self._upload(layout.size_factors)

    @override
    @torch.no_grad()
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        weights, *_, caps = self.constraint_set
        layout = self._layout
        check_weights(weights, caps, counts, skip, equality=True)
        norms = self.measure()
        count_hits_(counts, norms, caps, skip)
        if skip is None or not skip.item():
            layout.plan.replace_(weights, layout.first_uses, self._compute_layer_caps())
            if layout.unsafe:
                subset = self.constraint_set.select(layout.unsafe)
                scale_(subset.weights, type(self)(subset).measure(), subset.caps, None, None)
        return norms

    @override
    def _project_first_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        weights, *_, caps = self.constraint_set
        check_weights(weights, caps, counts, skip, equality=True)
        norms = estimate_norms(self.constraint_set, seed=-1)[0]
        if skip is None or not skip.item():
            layer_caps = self._compute_layer_caps()
            self._layout.plan.replace_(weights, self._layout.first_uses, layer_caps)
            self._enforce_caps_(layer_caps, counts, None, states, options)
        count_hits_(counts, norms, caps, skip)
        return norms

    @override
    def _step(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        weights, *_, caps = self.constraint_set
        check_weights(weights, caps, counts, skip, equality=True)
        layout, layer_caps = self._layout, self._compute_layer_caps()
        norms = layout.plan.restore_(weights, layout.first_uses, layer_caps, skip)
        increment_versions(weights)
        if len(layout.first_uses) < len(weights):
            norms = norms[upload_indices(layout.owners, norms.device)]
        if layout.unsafe:
            norms /= self._upload(layout.size_factors)
            self._enforce_caps_(layer_caps, counts, skip, states, options)
        count_hits_(counts, norms, caps, skip)
        return norms

    def _enforce_caps_(
        self,
        layer_caps: Tensor,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> None:
        weights, unsafe = self.constraint_set.weights, self._layout.unsafe
        limit = (1 + options.tolerance) ** 2
        deviations = self._layout.plan.bound_deviations(weights, self._layout.bounded, layer_caps)
        ratios = (deviations + 1).div_(limit).sqrt_()
        is_tight, indices, search_skip = ratios <= _MAX_BOUND_RATIO, unsafe, skip
        rows = upload_indices(unsafe, counts.device)
        if can_wait(counts.device):
            flags = is_tight.tolist()
            indices = [i for i in unsafe if not flags[i]]
        else:  # The search's kernels return at once if no layer needs them.
            is_skipped = is_tight[rows].all()
            search_skip = (
                is_skipped if skip is None else is_skipped | (skip.reshape(()) != 0)
            ).float()
        if indices:
            norms = self._search_norms(indices, counts, search_skip, states, options)
            ratios = ratios.where(
                is_tight, self._bound_ratios(norms / layer_caps, (1 - deviations) / limit)
            )
        scale_(select_items(weights, unsafe), ratios[rows], [1.0] * len(unsafe), None, skip)

    def _search_norms(
        self,
        indices: list[int],
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        """For a layer at `indices`, the norm on its reference input is within the tolerance."""
        weights, *_, caps = self.constraint_set
        config = create_tracking_config(options, 0, caps, counts[0, 1], skip)
        vectors = [state["vector"] for state in states]
        estimates = self._plan.advance_subset(indices, weights, vectors, [], config).norms
        norms = estimates.new_zeros(len(weights))
        norms.index_copy_(0, upload_indices(indices, counts.device), estimates)
        return norms.maximum(self._upload(caps))

    @override
    def correct_gradients_(self, gradients: list[Any]) -> None:
        indices = [i for i in self._layout.first_uses if gradients[i] is not None]
        self._layout.plan.correct_gradients_(self.constraint_set.weights, indices, gradients)
