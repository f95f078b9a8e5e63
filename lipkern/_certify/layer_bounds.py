"""Lower and upper bounds on one layer's operator norm. Weights are float64, on the CPU."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.geometry import CONV_TRANSPOSE, DIAGONAL, Layer
from .convolution import apply_linear_map
from .linear_maps import (
    TensorFunction,
    compute_nonnegative_bound,
    compute_row_or_column_sums,
    compute_vjp,
    estimate_top_singular_vector,
)
from .rounding import round_down, round_up
from .spectral import compute_scaled_spectral_bounds
from .weights import compute_max_abs, group_weight, scale_output_channels

# In a layer with more multiply-adds than this, the ℓ2 search stops this close to the upper bound.
_LARGE_LAYER_COST, _LARGE_LAYER_GAP = 10**7, 0.005


def to_float64(layer: Layer) -> Layer:
    return layer._replace(weight=layer.weight.double())


def compute_folded_upper_bounds(layer: Layer, norms: Sequence[Layer], p: float) -> list[float]:
    """The bound of `layer`, then its bound, perhaps not finite, with each batch norm folded in."""
    if layer.geometry.kind == DIAGONAL:
        return [round_up(compute_channel_scales(layer).abs().max().item())]
    if p == 2:
        return compute_scaled_spectral_bounds(layer, list(map(compute_channel_scales, norms)))
    layers = [layer, *(fold_batch_norm(layer, norm) for norm in norms)]
    sums = [_sum_absolute_channels(x, p) for x in layers]
    return [compute_nonnegative_bound(_make_linear_map(x), get_input_shape(x), p) for x in sums]


def compute_layer_lower_bound(layer: Layer, p: float, upper: float = math.inf) -> float:
    """The slope along one particular direction. A known `upper` bound can shorten the search."""
    if layer.geometry.kind == DIAGONAL:
        return round_down(compute_channel_scales(layer).abs().max().item())
    if p != 2:
        return round_down(_compute_largest_line_norm(layer, p))
    scale, shape = compute_max_abs(layer.weight), get_input_shape(layer)
    if scale == 0:
        return 0.0
    layer = layer._replace(weight=layer.weight / scale)
    is_large = layer.weight.numel() * math.prod(shape[2:]) > _LARGE_LAYER_COST
    target = upper / scale * (1 - _LARGE_LAYER_GAP) if is_large else math.inf
    apply = _make_linear_map(layer._replace(weight=layer.weight.float()))
    direction = estimate_top_singular_vector(apply, shape, target).double()
    return round_down((_make_linear_map(layer)(direction).norm() / direction.norm()).item() * scale)


def compute_channel_scales(norm: Layer) -> Tensor:
    assert norm.variance is not None
    return norm.weight / (norm.variance + norm.geometry.eps).sqrt()


def get_last_axis_weight(layer: Layer) -> Tensor:
    """In float64, a dense layer's matrix or a batch norm's diagonal."""
    layer = to_float64(layer)
    return compute_channel_scales(layer) if layer.geometry.kind == DIAGONAL else layer.weight


def fold_batch_norm(layer: Layer, norm: Layer) -> Layer:
    """`layer` and the batch norm after it, as one layer."""
    return scale_output_channels(layer, compute_channel_scales(norm))


def _get_summed_axis(layer: Layer, p: float) -> int:
    """The axis of `group_weight` along a matrix column for p = 1, or along a row for p = ∞."""
    return 1 if (p == 1) != (layer.geometry.kind == CONV_TRANSPOSE) else 2


def _sum_absolute_channels(layer: Layer, p: float) -> Layer:
    """A layer with one channel per group on one side, and the same absolute line sums."""
    sums = torch.linalg.vector_norm(
        group_weight(layer), 1, _get_summed_axis(layer, p), keepdim=True
    )
    return layer._replace(weight=sums.flatten(0, 1))


def _compute_largest_line_norm(layer: Layer, p: float) -> float:
    """The ℓ1 norm of the column (p = 1) or row (p = ∞) whose taps have the largest absolute sum."""
    summed = _sum_absolute_channels(layer, p)
    sums = compute_row_or_column_sums(_make_linear_map(summed), get_input_shape(summed), p)
    channel, pixel = divmod(int(sums.argmax()), sums[0, 0].numel())
    grouped, axis = group_weight(layer), 3 - _get_summed_axis(layer, p)
    group, index = divmod(channel, grouped.shape[axis])
    weight = grouped.narrow(axis, index, 1)[group]
    single_channel = Layer(weight, layer.geometry._replace(groups=1))
    unit = torch.zeros_like(sums[:, :1], memory_format=torch.contiguous_format)
    unit.view(-1)[pixel] = 1
    apply = _make_linear_map(single_channel)
    if p == math.inf:
        apply = compute_vjp(apply, unit.new_zeros(get_input_shape(single_channel)))[1]
    return apply(unit).abs().sum().item()


def _make_linear_map(layer: Layer) -> TensorFunction:
    return functools.partial(apply_linear_map, layer)


def get_input_shape(layer: Layer) -> tuple[int, ...]:
    weight, geometry = layer.weight, layer.geometry
    transposed = geometry.kind == CONV_TRANSPOSE
    channels = len(weight) if transposed else weight.shape[1] * geometry.groups
    return (1, channels, *(geometry.input_size or ()))
