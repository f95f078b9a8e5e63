"""l2 norms, converged or tracked.

The weights of one call share a device and a dtype. A layer's vector has its operator's
`vector_shape`, and the dtype of the norms.
"""

import functools
from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C
from .._core.geometry import Geometries
from .._core.layout import find_owners, get_compute_dtype
from .._core.linear_operator import Operator, get_gather_table, get_operator
from .._utils.compat import refuse_capture
from .._utils.upload import upload_indices
from . import dispatch
from .caps import CapTable
from .gram import products
from .gram.chunks import can_defer, is_supported
from .gram.clipping import clip_matrices_
from .lanczos_config import (
    Estimates,
    LanczosConfig,
    TrackingOptions,
    create_schedule,
    get_limits,
)
from .reference import lanczos as reference
from .reference.tracking import track_layers_
from .scale import scale_


class SpectralPlan:
    """A batch's operators, in the form that the extension takes."""

    def __init__(self, operators: tuple[Operator, ...]) -> None:
        self.operators = operators
        self._group_count = sum(operator.groups for operator in operators)
        self._tables = [get_gather_table(op.window) if op.window else None for op in operators]
        self._gram_indices = [i for i, x in enumerate(operators) if is_supported(x)]
        self._other_indices = [i for i, x in enumerate(operators) if not is_supported(x)]
        self._native = _C.OperatorPlan()
        for operator, table in zip(operators, self._tables, strict=True):
            address = 0 if table is None else table.ctypes.data
            self._native.add_operator(operator, address, can_defer(operator))

    def allocate_vectors(self, weight: Tensor) -> list[Tensor]:
        dtype = get_compute_dtype(weight)
        return [weight.new_zeros(x.vector_shape, dtype=dtype) for x in self.operators]

    def compute_gradients(self, weights: list[Tensor], vectors: list[Tensor]) -> list[Tensor]:
        self._native.describe(weights, vectors, [], None, None)
        return list(map(reference.compute_gradient, self.operators, weights, vectors))

    def advance(
        self,
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """Runs the schedule. `blocks` is empty unless that writes the weights.

        On an accelerator, Gram powers clip the matrices instead, and `Estimates.groups` omits them.
        """
        call = self._native.describe(weights, vectors, blocks, config.step_count, config.skip)
        if blocks and (call.has_overlap or call.irregular):
            owners = find_owners(weights)
            if len(set(owners)) < len(owners):
                return self._advance_tied(owners, weights, vectors, blocks, config)
        device = weights[0].device
        if blocks and self._gram_indices and (dtype := products.get_accelerator_dtype(device)):
            return self._advance_with_gram_powers(weights, vectors, blocks, config, dtype)
        if irregular := call.irregular:
            copies = [
                _copy_contiguous(w, config) if i in irregular else w for i, w in enumerate(weights)
            ]
            estimates = self.advance(copies, vectors, blocks, config)
            for i in irregular if blocks else ():
                weights[i].detach().copy_(copies[i].detach())
            return estimates
        backend = dispatch.get_spectral_backend(device, warn=True)
        if backend == dispatch.REFERENCE:
            refuse_capture(device, "track l2 norms without Triton", "that synchronises")
            with torch.no_grad():
                if config.caps is None:
                    return reference.run_lanczos_(self.operators, weights, vectors, config)
                out, deferred = track_layers_(self.operators, weights, vectors, blocks, config)
        else:
            like, dtype = vectors[0], weights[0].dtype
            out = Estimates(like.new_empty(len(weights)), like.new_empty(self._group_count, 2))
            if backend == "triton":
                from .triton.lanczos import run_lanczos_

                run_lanczos_(self.operators, call.get_addresses(), dtype, config, out)
                return out
            deferred = call.launch(config, get_limits(dtype), *out)
        for i in deferred:  # Padding would cost a CPU more than the calls that it saves.
            self._clip_subset_([i], weights, config, torch.float32)
        return out

    def advance_subset(
        self,
        indices: list[int],
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """As `advance`, for the layers at `indices`."""
        plan = _get_operators_plan(tuple([self.operators[i] for i in indices]))
        config = config._replace(caps=config.caps and _select_caps(config.caps, indices))
        weights, vectors, blocks = (
            x and [x[i] for i in indices] for x in (weights, vectors, blocks)
        )
        return plan.advance(weights, vectors, blocks, config)

    def _clip_subset_(
        self, indices: list[int], weights: list[Tensor], config: LanczosConfig, dtype: torch.dtype
    ) -> Tensor:
        config = config._replace(caps=config.caps and _select_caps(config.caps, indices))
        operators = [self.operators[i] for i in indices]
        return clip_matrices_(operators, [weights[i] for i in indices], config, dtype)

    def _advance_with_gram_powers(
        self,
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
        dtype: torch.dtype,
    ) -> Estimates:
        matrix_norms = self._clip_subset_(self._gram_indices, weights, config, dtype)
        if not self._other_indices:
            return Estimates(matrix_norms, matrix_norms.new_empty(0, 2))
        estimates = self.advance_subset(self._other_indices, weights, vectors, blocks, config)
        indices = upload_indices(self._gram_indices + self._other_indices, matrix_norms.device)
        norms = torch.cat([matrix_norms, estimates.norms])
        return estimates._replace(norms=torch.empty_like(norms).index_copy_(0, indices, norms))

    def _advance_tied(
        self,
        owners: list[int],
        weights: list[Tensor],
        vectors: list[Tensor],
        blocks: list[Tensor],
        config: LanczosConfig,
    ) -> Estimates:
        """Clips a weight's uses in turn, then scales them, since one can raise another's norm."""
        assert config.caps is not None
        norms = vectors[0].new_empty(len(weights))
        for indices in group_by_occurrence(owners):
            estimates = self.advance_subset(indices, weights, vectors, blocks, config)
            norms[upload_indices(indices, norms.device)] = estimates.norms
        use_counts = Counter(owners)
        tied = [i for i, owner in enumerate(owners) if use_counts[owner] > 1]
        caps = _select_caps(config.caps, tied)
        schedule, _ = create_schedule(TrackingOptions(1, config.tolerance), 0)
        config = config._replace(schedule=schedule, max_iterations=len(schedule))
        remaining = self.advance_subset(tied, weights, vectors, [], config)
        scale_([weights[i] for i in tied], remaining.norms, caps, None, config.skip)
        return remaining._replace(norms=norms)


def _select_caps(caps: Sequence[float], indices: list[int]) -> list[float]:
    return caps.select(indices) if isinstance(caps, CapTable) else [caps[i] for i in indices]


def group_by_occurrence(owners: list[int]) -> list[list[int]]:
    """The indices of every weight's first use, then those of the second uses, and so on."""
    groups: dict[int, list[int]] = {}
    use_counts: Counter[int] = Counter()
    for i, owner in enumerate(owners):
        groups.setdefault(use_counts[owner], []).append(i)
        use_counts[owner] += 1
    return list(groups.values())


_contiguous_copies = WeakIdKeyDictionary()


def _copy_contiguous(weight: Tensor, config: LanczosConfig) -> Tensor:
    """A step reuses its buffer, since a new address would make Triton upload a new table."""
    if config.caps is None or dispatch.get_spectral_backend(weight.device) != "triton":
        return weight.contiguous()
    copy = _contiguous_copies.get(weight)
    description = weight.shape, weight.dtype, weight.device
    if copy is None or (copy.shape, copy.dtype, copy.device) != description:
        refuse_capture(weight.device, "allocate a weight's contiguous copy")
        with torch.inference_mode(False):
            copy = _contiguous_copies[weight] = weight.new_empty(weight.shape)
    return copy.copy_(weight.detach())


def get_plan(weights: Sequence[Tensor], geometries: Geometries) -> SpectralPlan:
    shapes = [tuple(map(int, weight.shape)) for weight in weights]
    return _get_operators_plan(tuple(map(get_operator, geometries, shapes)))


_get_operators_plan = functools.lru_cache(maxsize=64)(SpectralPlan)
