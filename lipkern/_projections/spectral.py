"""Projections of dense layers and convolutions in l2, which a constraint tracks between steps."""

import functools
from typing import ClassVar, override

import torch
from torch import Tensor

from .._backends import scale, spectral
from .._backends.dispatch import get_spectral_backend
from .._backends.lanczos_config import TrackingOptions, create_tracking_config, get_clip_count
from .._core.geometry import Geometry, Layer, Norm, is_spectral
from .._core.layout import get_compute_dtype, require_writable
from .._core.linear_operator import Operator, get_operator
from .._distributed.gathering import run_on_whole_weights
from .._distributed.shards import has_dtensor, list_shards, list_whole_weights
from .._utils.capture import is_capturing, refuse_capture
from .._utils.compat import increment_versions
from .base import Projection, TrackingState, register_projection


class SpectralProjection(Projection):
    needs_one_dtype = True
    needs_input_size = True
    is_clipping: ClassVar[bool]

    @override
    def check(self) -> None:
        super().check()
        spectral.list_operators(self.weights, self.geometries)

    @classmethod
    @override
    def create_state(cls, layer: Layer) -> TrackingState:
        """Estimates of the top singular vectors, and whether the layer has been projected."""
        operator = get_operator(layer.geometry, layer.weight.shape)
        shapes = {"vector": operator.vector_shape, "block": operator.block_shape}
        dtype = get_compute_dtype(layer.weight)
        names = ("vector", "block") if cls.is_clipping else ("vector",)
        tensors = {name: torch.zeros(shapes[name], dtype=dtype, device="cpu") for name in names}
        return {**tensors, "warm": False}

    @functools.cached_property
    def _operators(self) -> tuple[Operator, ...]:
        return spectral.list_operators(self.weights, self.geometries)

    @functools.cached_property
    def _plan(self) -> spectral.SpectralPlan | None:
        return spectral.get_plan(self._operators) if self.has_plain_tensors() else None

    @override
    def track(
        self,
        caps: list[float],
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        if self._plan is None and not has_dtensor(self.weights):
            return self.project(caps, counts, skip)  # A wrapper cannot share a plain vector.
        if all(state["warm"] for state in states) or is_capturing(counts.device):
            return self._step(caps, counts, skip, states, options)
        norms = self.project(caps, counts, skip)
        for state in states if skip is None or not skip.item() else ():
            state["warm"] = True
        if self._plan and get_spectral_backend(counts.device) == "triton":
            # A skipped step compiles the kernels and uploads the tables of the next one, which
            # a CUDA graph may capture.
            self._step(caps, counts, counts.new_ones((), dtype=torch.float32), states, options)
        return norms

    def _step(
        self,
        caps: list[float],
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        vectors = [state["vector"] for state in states]
        blocks = [state["block"] for state in states] if self.is_clipping else []
        clip_count = get_clip_count(counts.device) if self.is_clipping else 0
        config = create_tracking_config(options, clip_count, caps, counts[0, 1], skip)

        def advance(indices: list[int], weights: list[Tensor]) -> Tensor:
            plan = spectral.get_plan(self._operators)
            return plan.advance_subset(indices, weights, vectors, blocks, config).norms

        require_writable(self.weights, "weight")
        if self._plan:
            norms = self._plan.advance(self.weights, vectors, blocks, config).norms
        else:
            if not list_whole_weights(list_shards(self.weights)):
                refuse_capture(counts.device, "gather shards in l2", "run such a step eagerly")
            norms = run_on_whole_weights(self.weights, advance, is_written=bool(blocks))
        if blocks:
            increment_versions(self.weights)
            scale.count_hits_(counts, norms, caps, skip)
        else:
            scale_ = scale.scale_ if self._plan else self.ops.scale_
            scale_(self.weights, norms, caps, counts, skip)
        return norms


def _can_cancel_taps(geometry: Geometry, shape: torch.Size) -> bool:
    """Whether the padding repeats pixels, and perhaps no window lies within the input."""
    if geometry.padding_mode == "zeros" or geometry.input_size is None:
        return False
    pairs = zip(geometry.get_axes(shape), geometry.input_size, strict=True)
    return any(size < axis.extent + axis.stride - 1 for axis, size in pairs)


@register_projection
class SpectralRescale(SpectralProjection):
    """`W ← W / max(1, ‖W‖₂ / cap)`."""

    is_clipping = False

    @staticmethod
    @override
    def accepts(geometry: Geometry, p: Norm, method: str) -> bool:
        return method == "rescale" and is_spectral(geometry, p)

    @override
    def project(self, caps: list[float], counts: Tensor | None, skip: Tensor | None) -> Tensor:
        norms, _ = self.ops.compute_spectral_norms(self.weights, self.geometries, False)
        self.ops.scale_(self.weights, norms, caps, counts, skip)
        return norms


@register_projection
class SpectralNearest(SpectralProjection):
    """Lowers the singular values that exceed the cap, and scales away what then remains."""

    is_clipping = True

    @staticmethod
    @override
    def accepts(geometry: Geometry, p: Norm, method: str) -> bool:
        return method == "nearest" and is_spectral(geometry, p)

    @classmethod
    @override
    def select_for_weight(cls, weight: Tensor, geometry: Geometry) -> type[Projection]:
        """Clipping lets taps that cancel grow without bound, and so their 16-bit rounding error."""
        is_inexact = weight.itemsize == 2 and _can_cancel_taps(geometry, weight.shape)
        return SpectralRescale if is_inexact else cls

    @override
    def project(self, caps: list[float], counts: Tensor | None, skip: Tensor | None) -> Tensor:
        return self.ops.clip_spectral_(self.weights, self.geometries, caps, counts, skip)
