"""Runs a batch of orthogonal layers: small ones in the CPU's kernel, and others in stacks."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _C
from ..._core.errors import LayerValueError
from ..._core.geometry import Geometries
from ..._core.layout import compute_subnormal_noise
from ..._utils.upload import upload_indices
from .. import dispatch
from ..gram import products
from . import step
from .correlation import count_products, count_table_elements, get_correlation, list_tap_positions
from .form import KernelForm, get_kernel_form, read_kernels, write_kernels_
from .nearest import find_orthogonal_kernels

_MAX_TABLE_ELEMENTS = 2**25
"""It allows 31 × 31 or 7 × 7 × 7 taps at stride 1."""

_MAX_NATIVE_TABLE_ELEMENTS = 2**16
"""The CPU's kernel converts the tables for each group. This allows 7 × 7 taps."""

_MAX_NATIVE_SHORT_SIDE = 128
"""Beyond it the products outweigh all else, and torch's use every thread."""

_MAX_NATIVE_ELEMENTS = 2**21
"""Of one group's combinations of lags. Each thread keeps three times as many."""

_MAX_CPU_STACK_ELEMENTS = 2**17
"""A stack of this size stays in cache, and its products take longer than their calls."""

_MAX_STACK_ELEMENTS = 2**26
"""On an accelerator a larger stack saves launches, and takes more memory."""


class _Stack(NamedTuple):
    """Layers of one shape, whose groups form one batch."""

    form: KernelForm
    group_count: int
    """Of each layer."""
    layers: tuple[int, ...]


type _Run = Callable[[_Stack, list[Tensor], Tensor], Tensor]
"""Takes a stack's weights and its groups' caps, and returns a number for each group."""


def can_wait(device: torch.device) -> bool:
    return products.get_accelerator_dtype(device) is None


def require_supported_taps(form: KernelForm, label: int | str) -> None:
    if count_table_elements(form.lag_counts) > _MAX_TABLE_ELEMENTS:
        problem = f"has too many taps for an orthogonal layer: {form.taps}"
        raise LayerValueError("the weight", label, problem)


def _count_elements(form: KernelForm) -> int:
    return count_products(form.lag_counts) * form.rows * form.columns


class OrthogonalPlan:
    """A method takes all weights with a tensor of their caps, and acts on the layers at `indices`.

    A result has one number for each layer. The weights share a device and a dtype.
    """

    def __init__(self, shapes: tuple[tuple[int, ...], ...], geometries: Geometries) -> None:
        self.forms = list(map(get_kernel_form, geometries, shapes))
        self._group_counts = [geometry.groups for geometry in geometries]
        self._get_stacks = functools.lru_cache(maxsize=16)(self._create_stacks)
        self._native, self._native_indices = _C.OrthogonalPlan(step.LIMITS), set[int]()
        for index, form in enumerate(self.forms):
            require_supported_taps(form, index)
            fits = count_table_elements(form.lag_counts) <= _MAX_NATIVE_TABLE_ELEMENTS
            fits &= _count_elements(form) <= _MAX_NATIVE_ELEMENTS
            if fits and form.short_side <= _MAX_NATIVE_SHORT_SIDE:
                lags, phases = list_tap_positions(form.taps, form.phases).tolist()
                tables = [table.ravel().tolist() for table in get_correlation(form.lag_counts)]
                self._native.add_layer(index, self._group_counts[index], lags, phases, tables)
                self._native_indices.add(index)

    def _split_native(
        self, weights: list[Tensor], indices: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """Returns the layers for the CPU's kernel, and the others."""
        device = weights[0].device
        has_kernel = can_wait(device) and dispatch.get_backend(device) != dispatch.REFERENCE
        native = self._native_indices if has_kernel and weights[0].itemsize > 2 else ()
        return [i for i in indices if i in native], [i for i in indices if i not in native]

    def _create_stacks(self, indices: tuple[int, ...], limit: int) -> list[_Stack]:
        members: dict[tuple[KernelForm, int], list[int]] = {}
        for i in indices:
            members.setdefault((self.forms[i], self._group_counts[i]), []).append(i)
        stacks = []
        for (form, group_count), layers in members.items():
            size = max(limit // (group_count * _count_elements(form)), 1)
            chunks = [tuple(layers[i : i + size]) for i in range(0, len(layers), size)]
            stacks += [_Stack(form, group_count, chunk) for chunk in chunks]
        return stacks

    def _list_stacks(self, weight: Tensor, indices: Sequence[int]) -> list[_Stack]:
        limit = _MAX_CPU_STACK_ELEMENTS if can_wait(weight.device) else _MAX_STACK_ELEMENTS
        return self._get_stacks(tuple(indices), limit)

    def _run_stacks_(
        self, run: _Run, weights: list[Tensor], indices: Sequence[int], caps: Tensor, out: Tensor
    ) -> None:
        """Writes the largest of each layer's numbers to `out`."""
        if not indices:
            return
        with products.require_full_precision(caps.device, torch.float32):
            for stack in self._list_stacks(weights[0], indices):
                rows = upload_indices(stack.layers, caps.device)
                group_caps = caps[rows].repeat_interleave(stack.group_count).view(-1, 1, 1)
                values = run(stack, [weights[i] for i in stack.layers], group_caps)
                out.index_copy_(0, rows, values.view(len(rows), -1).amax(1))

    def replace_(self, weights: list[Tensor], indices: Sequence[int], caps: Tensor) -> None:
        """Makes any finite weights orthogonal. It waits for the device."""
        self._run_stacks_(_replace_stack_, weights, indices, caps, torch.empty_like(caps))

    def restore_(
        self, weights: list[Tensor], indices: Sequence[int], caps: Tensor, skip: Tensor | None
    ) -> Tensor:
        """Makes nearly orthogonal weights orthogonal, and estimates their norms from before."""
        norms = torch.zeros_like(caps)
        if not can_wait(caps.device):
            self._run_stacks_(
                functools.partial(_restore_stack_, skip=skip), weights, indices, caps, norms
            )
        elif skip is None or not skip.item():
            native, others = self._split_native(weights, indices)
            if native:
                others += self._native.run(_C.OrthogonalTask.RESTORE, weights, native, caps, norms)
            self._run_stacks_(_converge_stack_, weights, others, caps, norms)
        return norms

    def bound_deviations(
        self, weights: list[Tensor], indices: Sequence[int], caps: Tensor
    ) -> Tensor:
        """Bounds |σ² / cap² - 1| at every frequency. Other layers get infinity."""
        deviations = torch.full_like(caps, math.inf)
        native, others = self._split_native(weights, indices)
        if native:
            self._native.run(_C.OrthogonalTask.BOUND, weights, native, caps, deviations)
        self._run_stacks_(_bound_stack, weights, others, caps, deviations)
        return deviations

    def correct_gradients_(
        self, weights: list[Tensor], indices: Sequence[int], gradients: list[Tensor]
    ) -> None:
        native, others = self._split_native(weights, indices)
        others += self._native.correct(weights, native, gradients) if native else []
        if not others:
            return
        with products.require_full_precision(weights[0].device, torch.float32):
            for form, _, layers in self._list_stacks(weights[0], others):
                tensors = [gradients[i] for i in layers]
                kernels, stacked = (
                    read_kernels(form, [weights[i] for i in layers]),
                    read_kernels(form, tensors),
                )
                normal = step.compute_normal_component(form, kernels, stacked.to(kernels.dtype))
                write_kernels_(tensors, stacked - normal)


get_orthogonal_plan = functools.lru_cache(maxsize=64)(OrthogonalPlan)


def _bound_stack(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    return step.bound_deviations(stack.form, read_kernels(stack.form, weights) / caps)


def _restore_stack_(
    stack: _Stack, weights: list[Tensor], caps: Tensor, skip: Tensor | None
) -> Tensor:
    kernels = read_kernels(stack.form, weights)
    result, norms = step.restore_kernels(stack.form, kernels, _lower_caps(stack, weights, caps))
    _write_finite_(weights, kernels, result, norms, skip)
    return norms


def _converge_stack_(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    kernels = read_kernels(stack.form, weights)
    restored = step.try_restoring_kernels(stack.form, kernels, _lower_caps(stack, weights, caps))
    if restored is None:
        return _replace_stack_(stack, weights, caps)
    write_kernels_(weights, restored[0])
    return restored[1]


def _replace_stack_(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    kernels = read_kernels(stack.form, weights)
    norms = step.restore_kernels(stack.form, kernels, caps)[1]
    result = find_orthogonal_kernels(stack.form, kernels) * _lower_caps(stack, weights, caps)
    _write_finite_(weights, kernels, result, norms, None)
    return norms


def _lower_caps(stack: _Stack, weights: list[Tensor], caps: Tensor) -> Tensor:
    """The noise of rounding to float16's subnormal numbers does not scale with the weight."""
    if weights[0].dtype != torch.float16:
        return caps
    form = stack.form
    noise_norm = compute_subnormal_noise(form.rows, form.columns, torch.float16)
    return (caps - noise_norm * math.sqrt(math.prod(form.lag_counts))).clamp(min=0)


def _write_finite_(
    weights: list[Tensor], kernels: Tensor, result: Tensor, norms: Tensor, skip: Tensor | None
) -> None:
    """A group that is not finite keeps its weight, as under any other cap."""
    is_written = norms.isfinite() if skip is None else norms.isfinite() & (skip.reshape(()) == 0)
    write_kernels_(weights, torch.where(is_written, result, kernels))
