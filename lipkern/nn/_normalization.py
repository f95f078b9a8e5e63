"""The parametrisation `W / (uᵀ W v)`, as one kernel call in each direction."""

from typing import Any, override

import torch
from torch import Tensor
from torch.nn.utils.parametrize import ParametrizationList
from torch.utils.hooks import RemovableHandle

from .. import _C
from .._core.layout import FLOAT_DTYPES, match_layout
from .._utils.compat import TorchSpectralNorm, get_children, get_power_vectors, needs_plain_ops


class SingleTensorChain(ParametrizationList):
    """torch's list for one `original`, without its indexing, which takes a quarter of a read."""

    @override
    def forward(self) -> Tensor:
        weight = self.original
        for parametrization in get_children(self).values():
            weight = parametrization(weight)
        return weight


class FusedSpectralNorm(TorchSpectralNorm):
    """torch's parametrisation, whose own code serves compilers, transforms and other devices."""

    load_hook: RemovableHandle
    """The layer's hook that accepts the keys of `torch.nn.utils.spectral_norm`."""

    @override
    def forward(self, weight: Tensor) -> Tensor:
        if needs_plain_ops(weight) or weight.dtype not in FLOAT_DTYPES or weight.dim() < 2:
            return super().forward(weight)
        u, v = get_power_vectors(self)
        iterations = self.n_power_iterations if self.training else 0
        outputs = _C.normalize_weight(weight, u, v, self.dim, iterations, self.eps)
        if outputs is None:
            return super().forward(weight)
        if weight.requires_grad and torch.is_grad_enabled():
            return _AttachGradient.apply(weight, outputs, self.dim)
        return outputs[0]


class _AttachGradient(torch.autograd.Function):
    """Records the derivative of a result that `_C.normalize_weight` has computed."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, outputs: tuple[Tensor, Tensor], dim: int) -> Tensor:
        result, saved = outputs
        # Activation checkpointing replaces these with the values of its recomputation.
        ctx.save_for_backward(weight, saved)
        ctx.dim = dim
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        weight, saved = ctx.saved_tensors
        grad = grad.to_dense() if grad.is_sparse else grad
        gradient = None
        if not (torch.is_grad_enabled() or needs_plain_ops(grad)):
            gradient = _C.differentiate_weight(weight, match_layout(grad, weight), saved, ctx.dim)
        if gradient is None:
            gradient = _compute_gradient(weight, grad, saved, ctx.dim)
        return gradient, None, None


def _compute_gradient(weight: Tensor, grad: Tensor, saved: Tensor, dim: int) -> Tensor:
    """Uses plain ops, so that the gradient can be differentiated again.

    `saved` starts with u, v and sigma, as `Saved` in csrc/common/spectral_norm.h describes.
    """
    shape = weight.movedim(dim, 0).shape
    sizes = [shape[0], shape[1:].numel(), 1]
    u, v, saved_sigma = saved[: sum(sizes)].split(sizes)
    direction = torch.outer(u, v).view(shape).movedim(0, dim)
    wide_weight, wide_grad = weight.to(saved.dtype), grad.to(saved.dtype)
    product = (wide_weight * direction).sum()
    # This has the forward pass's value, even after a write through `.data`.
    sigma = saved_sigma + (product - product.detach())
    slope = (wide_grad * wide_weight).sum() / sigma
    return ((wide_grad - slope * direction) / sigma).to(weight.dtype)
