"""The norms of any list of layers, from one op call for each batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.errors import LayerError
from .._core.geometry import Layer, Norm, is_spectral
from .._core.taps import compute_repeat_factor
from .._utils.compat import has_tangent
from .base import create_batches


def compute_norms(layers: Sequence[Layer], p: Norm) -> Tensor:
    # torch would give a custom op's result a tangent of zero.
    if any(has_tangent(layer.weight) for layer in layers):
        raise NotImplementedError("operator norms have no forward-mode derivative: use backward()")
    results = []
    for indices, batch in create_batches(layers, p, "rescale"):
        weights, geometries = batch.weights, batch.geometries
        try:
            if is_spectral(geometries[0], p):
                for_gradient = torch.is_grad_enabled() and any(w.requires_grad for w in weights)
                norms, _ = batch.ops.compute_spectral_norms(weights, geometries, for_gradient)
            else:
                norms = batch.ops.compute_line_norms(weights, batch.variances, geometries, p)
        except LayerError as error:
            error.relabel(indices)
            raise
        results.append((indices, norms))
    return apply_repeat_factors(merge_norms(results), list_repeat_factors(layers, p))


def list_repeat_factors(layers: Sequence[Layer], p: Norm) -> list[float]:
    """What each layer's cap is divided by for a `Projection`, and its result multiplied by."""
    return [compute_repeat_factor(layer.geometry, layer.weight.shape, p) for layer in layers]


def apply_repeat_factors(norms: Tensor, factors: list[float]) -> Tensor:
    if all(factor == 1 for factor in factors):
        return norms
    return torch.stack([norms[i] * factor for i, factor in enumerate(factors)])


def merge_norms(results: list[tuple[list[int], Tensor]]) -> Tensor:
    """Each batch's norms at its layers' indices, on the first batch's device."""
    if len(results) <= 1:
        return results[0][1] if results else torch.empty(0, dtype=torch.float32)
    merged: dict[int, Tensor] = {}
    for indices, norms in results:
        merged.update(zip(indices, norms.to(results[0][1].device).unbind(), strict=True))
    return torch.stack([merged[i] for i in range(len(merged))])
