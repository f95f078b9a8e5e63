"""Reads matrices from their weights and writes them back, without state or synchronisation."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.layout import (
    compute_subnormal_noise,
    get_compute_dtype,
    get_widest_dtype,
    round_to_dtype,
)
from ..._core.linear_operator import Operator
from ..._utils.compat import compute_tensor_norms, copy_tensors_
from ..._utils.upload import upload_indices
from .. import dispatch
from ..caps import upload_caps
from ..lanczos_config import LanczosConfig, get_limits
from ..reference.lanczos import get_key, hash_indices
from ..scale import scale_
from .chunks import Batch, Chunk, MatrixLayout, plan_chunks
from .polynomial import GRAM_SCALE, POLYNOMIAL_SCALE, POWER_COUNT, compute_correction
from .products import multiply_batches, require_full_precision


def get_resolution(weight_dtype: torch.dtype, product_dtype: torch.dtype) -> float:
    """Rounding the matrix and its powers moves the lower bound by up to three half-epsilons."""
    return max(get_limits(weight_dtype).resolution, 1.5 * torch.finfo(product_dtype).eps)


@torch.no_grad()
def clip_matrices_(
    operators: Sequence[Operator],
    weights: Sequence[Tensor],
    config: LanczosConfig,
    product_dtype: torch.dtype,
) -> Tensor:
    """Returns a lower bound on each layer's norm from before. The weights must not overlap.

    Of `config` it reads the caps, `skip`, and the step count that seeds the rounding to 16 bits.
    """
    assert config.caps is not None
    first, layouts, views = weights[0], [], []
    device = first.device
    has_scale_kernel = first.itemsize > 2 and dispatch.get_backend(device) != dispatch.REFERENCE
    for operator, weight in zip(operators, weights, strict=True):
        is_plain = weight.dim() == 2 and operator.groups == 1
        is_transposed = is_plain and weight.stride(0) < weight.stride(1)
        views.append(view := weight.detach().mT if is_transposed else weight.detach())
        allows_in_place = has_scale_kernel and is_plain and view.is_contiguous()
        layouts.append(MatrixLayout(operator, is_transposed, allows_in_place, first.itemsize == 2))
    caps = upload_caps(config.caps, get_widest_dtype(device), device)
    norms = caps.new_zeros(len(weights))
    with require_full_precision(device, product_dtype):
        for chunk in plan_chunks(tuple(layouts), product_dtype):
            layers = upload_indices(chunk.layers, device)
            group_norms = _clip_chunk_(chunk, views, caps[layers], config, product_dtype)
            norms.scatter_reduce_(0, layers, group_norms, "amax")
    return norms.to(get_compute_dtype(first))


def _clip_chunk_(
    chunk: Chunk, weights: list[Tensor], caps: Tensor, config: LanczosConfig, dtype: torch.dtype
) -> Tensor:
    """`caps` and the result have one entry for each matrix."""
    counts = [sum(batch.group_counts) for batch in chunk.batches]
    in_place = [weights[i] for batch in chunk.batches if batch.is_in_place for i in batch.layers]
    scales = caps.new_empty(len(caps), dtype=get_compute_dtype(weights[0]))
    if in_place:
        torch.stack(compute_tensor_norms(in_place, math.inf), out=scales[: len(in_place)])
    batches = [
        (_InPlaceMatrices if batch.is_in_place else _CopiedMatrices)(batch, weights, scale, dtype)
        for batch, scale in zip(chunk.batches, scales.split(counts), strict=True)
    ]

    powers = caps.new_empty((POWER_COUNT, len(caps), chunk.size, chunk.size), dtype=dtype)
    if any(batch.size < chunk.size for batch in batches):
        powers[0].zero_()
    for batch, grams in zip(batches, powers[0].split(counts), strict=True):
        batch.compute_grams(GRAM_SCALE / chunk.length, grams)
    resolution = get_resolution(weights[0].dtype, dtype)
    correction = compute_correction(powers, chunk.length, scales, caps, resolution, config.skip)
    del powers, grams

    parts = (tensor.split(counts) for tensor in (*correction[1:], caps))
    for batch, polynomials, *arguments in zip(batches, *parts, strict=True):
        batch.subtract_(batch.compute_changes(polynomials), *arguments, config.step_count)
    if in_place:  # Unlike a torch operation, this does not read the weights that need no scaling.
        ratios = correction.remaining_ratios[: len(in_place)]
        scale_(in_place, ratios, [1.0] * len(in_place), None, None)
    return correction.norms


class _Matrices:
    """A batch's weights, with a copy that is divided by each matrix's largest absolute element."""

    def __init__(
        self, batch: Batch, weights: list[Tensor], scales: Tensor, dtype: torch.dtype
    ) -> None:
        self.weights = [weights[i] for i in batch.layers]
        self.size, self.is_tall = min(batch.rows, batch.columns), batch.rows > batch.columns
        self.scaled = scales.new_empty((len(scales), batch.rows, batch.columns), dtype=dtype)
        self._read(batch, scales)

    def _read(self, batch: Batch, scales: Tensor) -> None:
        raise NotImplementedError

    def subtract_(
        self, changes: Tensor, scales: Tensor, ratios: Tensor, caps: Tensor, step_count: Tensor
    ) -> None:
        """Subtracts `changes` times `scales`. A change of +0 keeps every bit."""
        raise NotImplementedError

    def compute_grams(self, factor: float, out: Tensor) -> None:
        wide = self.scaled.mT if self.is_tall else self.scaled
        multiply_batches(wide, wide.mT, factor, out[:, : self.size, : self.size])

    def compute_changes(self, polynomials: Tensor) -> Tensor:
        """The changes of a matrix that is zero or not finite are 0."""
        polynomials = polynomials[:, : self.size, : self.size]
        left, right = (self.scaled, polynomials) if self.is_tall else (polynomials, self.scaled)
        changes = torch.empty_like(self.scaled)
        return multiply_batches(left, right, 1 / POLYNOMIAL_SCALE, changes).nan_to_num_(0, 0, 0)


class _InPlaceMatrices(_Matrices):
    """The caller measures the scales, and divides by the ratios, for all such batches at once."""

    def _read(self, batch: Batch, scales: Tensor) -> None:
        for weight, scale, scaled in zip(self.weights, scales, self.scaled, strict=True):
            torch.div(weight, scale, out=scaled)

    def subtract_(
        self, changes: Tensor, scales: Tensor, ratios: Tensor, caps: Tensor, step_count: Tensor
    ) -> None:
        for weight, change, scale in zip(self.weights, changes, scales, strict=True):
            weight.addcmul_(change, scale, value=-1)


class _CopiedMatrices(_Matrices):
    """Takes the same few launches for any number of weights, of any layout."""

    def _read(self, batch: Batch, scales: Tensor) -> None:
        self._group_counts = list(batch.group_counts)
        self._copy = torch.empty_like(self.scaled, dtype=scales.dtype)
        copy_tensors_(self._view_as_weights(self._copy), self.weights)
        torch.linalg.vector_norm(self._copy, math.inf, (1, 2), out=scales)
        torch.div(self._copy, scales[:, None, None], out=self.scaled)

    def _view_as_weights(self, matrices: Tensor) -> list[Tensor]:
        pairs = zip(matrices.split(self._group_counts), self.weights, strict=True)
        return [groups.view_as(weight) for groups, weight in pairs]

    def subtract_(
        self, changes: Tensor, scales: Tensor, ratios: Tensor, caps: Tensor, step_count: Tensor
    ) -> None:
        result = self._copy.addcmul_(changes, scales[:, None, None], value=-1)
        result.div_(ratios[:, None, None])
        if (dtype := self.weights[0].dtype).itemsize == 2:
            result = _round_stochastically(
                result, dtype, caps.where(scales > 0, math.inf), step_count
            )
        copy_tensors_(self.weights, self._view_as_weights(result))


def _round_stochastically(
    matrices: Tensor, dtype: torch.dtype, caps: Tensor, step_count: Tensor
) -> Tensor:
    """A change is often below a 16-bit weight's spacing, so rounding to nearest would drop it.

    The noise of rounding to subnormal numbers does not scale with the weight, so each matrix is
    first lowered by that noise's norm. The cap of a matrix that must keep its bits is infinite.
    """
    count, rows, columns = matrices.shape
    noise_norm = compute_subnormal_noise(rows, columns, dtype)
    matrices.mul_((1 - noise_norm / caps).clamp_(min=0)[:, None, None])
    # Each element gets 16 random bits from the product of hashes of its row and its column.
    like = matrices.new_empty(count * rows + columns)
    hashes = (hash_indices(like, get_key(step_count, 0)) - 2**31).int()
    products = hashes[columns:].view(count, rows, 1) * (hashes[:columns] | 1)
    return round_to_dtype(matrices, dtype, products.bitwise_right_shift_(16).bitwise_and_(0xFFFF))
