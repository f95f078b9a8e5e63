"""Orthogonal layers: every singular value is set to the cap.

A matrix's iterations cannot end above the cap. A convolution's can, so it is then scaled by its
norm, unless the bound from its overlaps shows that it is within the tolerance.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor

from .._backends.caps import upload_caps
from .._backends.gram import products
from .._backends.lanczos_config import TrackingOptions, create_tracking_config
from .._backends.orthogonal import step
from .._backends.orthogonal.nearest import find_orthogonal_kernels
from .._backends.orthogonal.response import (
    KernelForm,
    get_kernel_form,
    read_kernels,
    write_kernels_,
)
from .._backends.scale import check_weights, count_hits_, scale_
from .._core.layout import find_owners, get_compute_dtype, require_writable
from .._core.windows import compute_size_factor, compute_spread_factor, is_shift_invariant
from .._utils.upload import upload_indices, upload_values
from .base import TrackingState, select_items
from .first_projection import estimate_norms
from .spectral import SpectralProjection

_MAX_CPU_STACK_ELEMENTS = 2**17
"""A stack of this size stays in cache, and its products take longer than their calls."""

_MAX_STACK_ELEMENTS = 2**26
"""On an accelerator a larger stack saves launches, and takes more memory."""


class _Stack(NamedTuple):
    """Layers of one shape, whose groups form one batch of matrices."""

    form: KernelForm
    layers: list[int]
    group_count: int
    """Of each layer."""


class _Layout(NamedTuple):
    owners: list[int]
    """A weight with several uses is orthogonal in the first, and within the cap in the others."""
    stacks: list[_Stack]
    """They have each weight's first use."""
    bounded_stacks: list[_Stack]
    """They have the layers of `unsafe` whose overlaps bound their norm."""
    unsafe: list[int]
    """The layers that can exceed their caps after the iterations."""
    size_factors: list[float]
    """The caps and the norms of a strategy are those of the layers, divided by these."""


class OrthogonalProjection(SpectralProjection):
    @functools.cached_property
    def _layout(self) -> _Layout:
        weights, _, geometries, *_ = self.constraint_set
        self.check_geometry()
        owners, unsafe, bounded = find_owners(weights), [], []
        present = [i for i, weight in enumerate(weights) if weight.numel()]
        for i in present:
            arguments = geometries[i], weights[i].shape
            is_invariant = is_shift_invariant(*arguments)
            if owners[i] != i or not is_invariant or get_kernel_form(*arguments).has_overlaps:
                unsafe.append(i)
                bounded += [i] * is_invariant
        stacks = self._create_stacks(i for i in present if owners[i] == i)
        factors = list(map(compute_size_factor, geometries, [weight.shape for weight in weights]))
        return _Layout(owners, stacks, self._create_stacks(bounded), unsafe, factors)

    def _create_stacks(self, indices: Iterable[int]) -> list[_Stack]:
        weights, _, geometries, *_ = self.constraint_set
        members: dict[tuple[KernelForm, int], list[int]] = {}
        for i in indices:
            form = get_kernel_form(geometries[i], weights[i].shape)
            members.setdefault((form, geometries[i].groups), []).append(i)
        limit = _MAX_CPU_STACK_ELEMENTS if weights[0].is_cpu else _MAX_STACK_ELEMENTS
        stacks = []
        for (form, groups), layers in members.items():
            size = max(limit // (2 * groups * form.frequency_count * form.rows * form.columns), 1)
            stacks += [_Stack(form, list(x), groups) for x in itertools.batched(layers, size)]
        return stacks

    def _run_stacks(
        self, stacks: list[_Stack], run: Callable[[_Stack, list[Tensor], Tensor], Tensor]
    ) -> Tensor:
        """`run` takes a stack with its weights and its groups' caps, and returns a value for each
        group. The result has each layer's largest value, or NaN for a layer in no stack.
        """
        weights, *_, caps = self.constraint_set
        dtype, device = get_compute_dtype(weights[0]), weights[0].device
        layer_caps = upload_caps(caps or [1.0] * len(weights), dtype, device) * self._get_factors()
        results = torch.full_like(layer_caps, math.nan)
        with products.require_full_precision(device, torch.float32):
            for stack in stacks:
                indices = upload_indices(stack.layers, device)
                group_caps = layer_caps[indices].repeat_interleave(stack.group_count).view(-1, 1, 1)
                values = run(stack, select_items(weights, stack.layers), group_caps)
                results[indices] = values.view(len(indices), -1).amax(1)
        return results

    def _get_factors(self) -> Tensor:
        weight = self.constraint_set.weights[0]
        return upload_values(self._layout.size_factors, get_compute_dtype(weight), weight.device)

    @override
    @torch.no_grad()
    def measure(self) -> Tensor:
        norms = super().measure()
        if max(self._layout.size_factors) == 1:
            return norms
        # Any scale gives a bound, and that of the norm gives a tight one.
        scaled = type(self)(
            self.constraint_set._replace(caps=(norms / self._get_factors()).tolist())
        )
        return norms * self._compute_refinements(1 - scaled._bound_deviations()).nan_to_num(1)

    def _bound_deviations(self) -> Tensor:
        """Returns, for each layer, a bound on |σ² / cap² - 1| at any frequency, or else NaN."""
        return self._run_stacks(
            self._layout.bounded_stacks,
            lambda x, weights, caps: step.bound_deviations(
                x.form, read_kernels(x.form, weights) / caps
            ),
        )

    def _compute_refinements(self, floors: Tensor) -> Tensor:
        """Returns factors of at most 1 for the norms on reference inputs.

        `floors` bounds each layer's least σ² from below, as a share of its squared norm. The size
        factor allows for a floor of 0, but a reference input misses only a share of the spread.
        """
        weights, _, geometries, *_ = self.constraint_set
        shapes = [weight.shape for weight in weights]
        factors = list(map(compute_spread_factor, geometries, shapes))
        squares = upload_values(factors, floors.dtype, floors.device).square()
        floors = floors.nan_to_num(0).clamp(0, 1)
        return (floors.lerp(torch.ones_like(floors), squares).sqrt() / self._get_factors()).clamp(
            max=1
        )

    @override
    @torch.no_grad()
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        weights, *_, caps = self.constraint_set
        self._check_caps()
        check_weights(weights, caps, counts, skip)
        norms = self.measure()
        count_hits_(counts, norms, caps, skip)
        if skip is None or not skip.item():
            self._run_stacks(self._layout.stacks, _replace_stack_)
            if self._layout.unsafe:
                subset = self.constraint_set.select(self._layout.unsafe)
                scale_(subset.weights, type(self)(subset).measure(), subset.caps, None, None)
        return norms

    def _check_caps(self) -> None:
        pass

    @override
    @torch.no_grad()
    def _project_first_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        weights, *_, caps = self.constraint_set
        check_weights(weights, caps, counts, skip)
        norms = estimate_norms(self.constraint_set, seed=-1)[0]
        if skip is None or not skip.item():
            self._run_stacks(self._layout.stacks, _replace_stack_)
            self._enforce_caps_(counts, None, states, options)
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
        require_writable(weights, "weight")
        can_wait = _can_wait(counts.device)
        if can_wait and skip is not None and skip.item():
            return counts.new_zeros(len(weights), dtype=get_compute_dtype(weights[0]))
        run = functools.partial(_restore_stack_, skip=skip, can_wait=can_wait)
        norms = self._run_stacks(self._layout.stacks, run)
        norms = norms[upload_indices(self._layout.owners, norms.device)] / self._get_factors()
        self._enforce_caps_(counts, skip, states, options)
        count_hits_(counts, norms, caps, skip)
        return norms

    def _enforce_caps_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> None:
        if not (indices := self._layout.unsafe):
            return
        weights, *_, caps = self.constraint_set
        device, limit = counts.device, (1 + options.tolerance) ** 2
        deviations = self._bound_deviations()
        is_proven = deviations <= limit - 1
        if _can_wait(device):
            flags = is_proven.tolist()
            if not (indices := [i for i in indices if not flags[i]]):
                return
        rows = upload_indices(indices, device)
        if not _can_wait(device):  # The search's kernels return at once if no layer needs them.
            is_skipped = is_proven[rows].all()
            skip = (is_skipped if skip is None else is_skipped | (skip.reshape(()) != 0)).float()
        config = create_tracking_config(options, 0, caps, counts[0, 1], skip)
        vectors = [state["vector"] for state in states]
        norms = torch.zeros_like(deviations)
        norms[rows] = self._plan.advance_subset(indices, weights, vectors, [], config).norms
        # The search shows that the norm on the reference input is within the tolerance of this.
        ratios = (norms / upload_caps(caps, norms.dtype, device)).clamp(min=1)
        floors = (1 - deviations) * (self._get_factors() / ratios).square() / limit
        ratios = (ratios * self._compute_refinements(floors)).masked_fill(is_proven, 0)
        scale_(select_items(weights, indices), ratios[rows], [1.0] * len(indices), None, skip)

    @override
    def correct_gradients_(self, gradients: Sequence[Tensor | None]) -> None:
        weights = self.constraint_set.weights
        with products.require_full_precision(weights[0].device, torch.float32):
            for form, layers, _ in self._layout.stacks:
                if present := [i for i in layers if gradients[i] is not None]:
                    tensors: list[Any] = select_items(gradients, present)
                    kernels = read_kernels(form, select_items(weights, present))
                    stacked = read_kernels(form, tensors)
                    stacked.sub_(step.compute_normal_component(form, kernels, stacked))
                    write_kernels_(tensors, stacked)


def _can_wait(device: torch.device) -> bool:
    return products.get_accelerator_dtype(device) is None


def _restore_stack_(
    stack: _Stack, weights: list[Tensor], caps: Tensor, skip: Tensor | None, can_wait: bool
) -> Tensor:
    """Returns each group's norm from before."""
    kernels = read_kernels(stack.form, weights)
    arguments = stack.form, kernels, _lower_caps(stack, weights, caps)
    if not can_wait:
        _write_finite_(stack, weights, kernels, result := step.restore_kernels(*arguments), skip)
        return result.norms
    if restored := step.try_restoring_kernels(*arguments):
        write_kernels_(weights, restored.kernels)
        return restored.norms
    return _replace_stack_(stack, weights, caps)


def _replace_stack_(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    """As `_restore_stack_`, from any weights."""
    kernels = read_kernels(stack.form, weights)
    norms = step.restore_kernels(stack.form, kernels, caps).norms
    found = find_orthogonal_kernels(stack.form, kernels) * _lower_caps(stack, weights, caps)
    _write_finite_(stack, weights, kernels, step.StepResult(found, norms, norms), None)
    return norms


def _lower_caps(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    """The noise of rounding to float16's subnormal numbers does not scale with the weight."""
    if weights[0].dtype != torch.float16:
        return caps
    form = stack.form
    noise_norm = (form.rows**0.5 + form.columns**0.5) * math.prod(form.lag_counts) ** 0.5 * 2.0**-25
    return (caps - noise_norm).clamp(min=0)


def _write_finite_(
    stack: _Stack,
    weights: list[Tensor],
    kernels: Tensor,
    result: step.StepResult,
    skip: Tensor | None,
) -> None:
    """A layer that is not finite keeps its weight, as under any other cap."""
    is_written = result.norms.isfinite().view(len(weights), -1).all(1)
    is_written = is_written if skip is None else is_written & (skip.reshape(()) == 0)
    mask = is_written.repeat_interleave(stack.group_count).view(-1, 1, 1)
    write_kernels_(weights, torch.where(mask, result.kernels, kernels))
