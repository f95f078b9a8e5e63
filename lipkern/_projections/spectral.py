"""The l2 norm of dense layers and convolutions, which a constraint tracks between steps.

"nearest" lowers the singular values that exceed the cap, and scales away what then remains.
"rescale" is `W ← W / max(1, ‖W‖₂ / cap)`, or under an equality `W ← W · cap / ‖W‖₂`.
"""

import functools
from typing import override

import torch
from torch import Tensor

from .._backends import spectral
from .._backends.dispatch import get_spectral_backend
from .._backends.lanczos_config import TrackingOptions, create_tracking_config, get_clip_count
from .._backends.scale import count_hits_
from .._core.geometry import Geometry, Layer
from .._core.layout import get_compute_dtype, require_writable
from .._core.linear_operator import get_operator
from .._utils.compat import increment_versions, is_capturing
from .base import Projection, TrackingState
from .clipping import clip_
from .convergence import converge_norms
from .first_projection import project_first_


class SpectralProjection(Projection):
    """All of its weights have one dtype."""

    @functools.cached_property
    def _plan(self) -> spectral.SpectralPlan:
        return spectral.get_plan(self.constraint_set.weights, self.constraint_set.geometries)

    @override
    def check_geometry(self) -> None:
        _ = self._plan

    @override
    def measure(self) -> Tensor:
        return converge_norms(self.constraint_set, for_gradient=False)[0]

    @override
    def measure_for_gradient(self) -> tuple[Tensor, list[Tensor]]:
        return converge_norms(self.constraint_set, for_gradient=True)

    @override
    def compute_gradients(self, saved: list[Tensor]) -> list[Tensor]:
        return self._plan.compute_gradients(self.constraint_set.weights, saved)

    @override
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        if self.constraint_set.method == "nearest":
            return clip_(self.constraint_set, counts, skip)
        return super().project_(counts, skip)

    @override
    def track_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        if all(state["warm"] for state in states) or is_capturing(counts.device):
            return self._step(counts, skip, states, options)
        norms = self._project_first_(counts, skip, states, options)
        for state in states if skip is None or not skip.item() else ():
            state["warm"] = True
        if counts.is_cuda or get_spectral_backend(counts.device) == "triton":
            # A skipped step compiles the kernels and uploads the tables of the next one, which
            # a CUDA graph may capture.
            self._step(counts, counts.new_ones((), dtype=torch.float32), states, options)
        return norms

    def _project_first_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        return project_first_(self, counts, skip)

    def _step(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        weights, *_, method, caps = self.constraint_set
        require_writable(weights, "weight")
        vectors = [state["vector"] for state in states]
        blocks = [state["block"] for state in states] if method == "nearest" else []
        clip_count = get_clip_count(counts.device) if blocks else 0
        config = create_tracking_config(
            options, clip_count, self.constraint_set.get_search_caps(), counts[0, 1], skip
        )
        norms = self._plan.advance(weights, vectors, blocks, config).norms
        if blocks:
            increment_versions(weights)
            count_hits_(counts, norms, caps, skip)
        else:
            self.reduce_(norms, counts, skip)
        return norms


def create_tracking_state(layer: Layer, has_block: bool) -> TrackingState:
    """Returns zeros for the top singular vectors' estimates, which are not yet `warm`."""
    operator, dtype = (
        get_operator(layer.geometry, layer.weight.shape),
        get_compute_dtype(layer.weight),
    )
    shapes: dict[str, tuple[int, ...]] = {"vector": operator.vector_shape}
    if has_block:
        shapes["block"] = operator.block_shape
    tensors = {name: torch.zeros(x, dtype=dtype, device="cpu") for name, x in shapes.items()}
    return {**tensors, "warm": False}


def select_spectral_method(method: str, weight: Tensor, geometry: Geometry) -> str:
    """Clipping lets taps that cancel grow without bound, and so their 16-bit rounding error.

    Taps can cancel if the padding repeats pixels, and perhaps no window lies within the input.
    """
    if weight.itemsize > 2 or geometry.padding_mode == "zeros" or geometry.input_size is None:
        return method
    pairs = zip(geometry.get_axes(weight.shape), geometry.input_size, strict=True)
    can_cancel = any(size < axis.extent + axis.stride - 1 for axis, size in pairs)
    return "rescale" if can_cancel else method
