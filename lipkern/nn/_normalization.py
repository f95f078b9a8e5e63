"""`W / (uᵀ W v)` for many weights at once, with its derivatives."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._core.layout import get_compute_dtype, match_layout
from .._utils.compat import get_version, needs_plain_ops
from ._result_buffers import allocate_result

type Options = tuple[int, int, float]
"""The dimension of the matrix's rows, the number of power iterations, and eps."""


@dataclasses.dataclass(slots=True)
class Normalization:
    """One call of the forward kernels: its inputs, and the vectors that it computed.

    It holds the weights itself, rather than as autograd's saved tensors, so that a backward pass
    through some of its layers leaves the others differentiable.
    """

    weights: list[Tensor]
    versions: list[int]
    options: list[Options]
    saved: Tensor
    offsets: list[int]

    def list_vectors(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's new u and v, as `Saved` in csrc/common/spectral_norm.h has them."""
        sizes: list[int] = []
        for weight, (dim, _, _) in zip(self.weights, self.options, strict=True):
            rows = weight.shape[dim]
            sizes += rows, (width := weight.numel() // rows), width + 1
        parts = self.saved.view(get_compute_dtype(self.weights[0])).split_with_sizes(sizes)
        return list(zip(parts[::3], parts[1::3], strict=True))

    def compute_gradients(self, indices: list[int], grads: list[Tensor]) -> list[Tensor]:
        weights = [self.weights[i] for i in indices]
        for i, weight in zip(indices, weights, strict=True):
            if get_version(weight) != self.versions[i]:
                raise RuntimeError(
                    f"a spectrally normalised weight of shape {tuple(weight.shape)} has been "
                    "modified by an inplace operation since the forward pass, so its gradient "
                    "cannot be computed"
                )
        dims = [self.options[i][0] for i in indices]
        if not (torch.is_grad_enabled() or any(map(needs_plain_ops, grads))):
            grads = list(map(match_layout, grads, weights))
            offsets = [self.offsets[i] for i in indices]
            arguments = weights, grads, dims, self.saved, offsets, allocate_result
            if results := _C.differentiate_weights(*arguments):
                return results
        vectors = self.list_vectors()
        layers = zip(indices, weights, grads, dims, strict=True)
        return [_compute_gradient(w, grad, dim, *vectors[i]) for i, w, grad, dim in layers]


def _compute_gradient(weight: Tensor, grad: Tensor, dim: int, u: Tensor, v: Tensor) -> Tensor:
    """In plain ops, so that it can be differentiated again."""
    direction = (u[:, None] * v).view(weight.movedim(dim, 0).shape).movedim(0, dim)
    wide_weight, wide_grad = weight.to(u.dtype), grad.to(u.dtype)
    sigma = (wide_weight * direction).sum()
    slope = (wide_grad * wide_weight).sum() / sigma
    return ((wide_grad - slope * direction) / sigma).to(weight.dtype)


class _AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Normalization, results: list[Tensor], *weights: Tensor) -> Any:
        ctx.call = call
        ctx.set_materialize_grads(False)
        pairs = zip(results, weights, strict=True)
        ctx.mark_non_differentiable(*[x for x, weight in pairs if not weight.requires_grad])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        indices = [i for i, grad in enumerate(grads) if grad is not None]
        gradients = ctx.call.compute_gradients(indices, [grads[i] for i in indices])
        return None, None, *map(dict(zip(indices, gradients, strict=True)).get, range(len(grads)))


def normalize_weights(
    weights: list[Tensor], us: list[Tensor], vs: list[Tensor], options: list[Options]
) -> tuple[Sequence[Tensor], Normalization] | None:
    """For weights of one device and dtype. `us` and `vs` are only read.

    None if no kernel takes these tensors as they are.
    """
    needs_gradient = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    allocate = allocate_result if needs_gradient else torch.empty_like
    if (outputs := _C.normalize_weights(weights, us, vs, options, allocate)) is None:
        return None
    results, saved, offsets = outputs
    versions = [-1 if weight.is_inference() else get_version(weight) for weight in weights]
    call = Normalization(weights, versions, options, saved, offsets)
    if needs_gradient:
        return _AttachGradients.apply(call, results, *weights), call
    return results, call
