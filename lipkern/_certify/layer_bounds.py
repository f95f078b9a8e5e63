"""Lower and upper bounds on one layer's operator norm. Weights are float64, on the CPU."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.geometry import CONV_TRANSPOSE, DENSE, DIAGONAL, Layer
from .linear_maps import (
    TensorFunction,
    compute_nonnegative_bound,
    compute_row_or_column_sums,
    compute_vjp,
    estimate_top_singular_vector,
)
from .norm_pair import NormPair
from .rounding import round_down, round_up
from .spectral import compute_spectral_bounds, count_coinciding_taps
from .weights import compute_max_abs, group_weight, scale_output_channels

# In a layer with more multiply-adds than this, the ℓ2 search stops this close to the upper bound.
_LARGE_LAYER_COST, _LARGE_LAYER_GAP = 10**7, 0.005


def compute_layer_upper_bounds(
    layer: Layer, p: float, channel_scales: Sequence[Tensor] = ()
) -> list[float]:
    """The bound of `layer`, then its bound, perhaps not finite, under each of `channel_scales`."""
    if layer.geometry.kind == DIAGONAL:
        return [round_up(compute_max_abs(layer.weight))]
    if p == 2:
        return compute_spectral_bounds(layer, channel_scales)
    layers = [layer, *(scale_output_channels(layer, scales) for scales in channel_scales)]
    sums = [_sum_absolute_channels(x, p) for x in layers]
    return [compute_nonnegative_bound(_make_linear_map(x), get_input_shape(x), p) for x in sums]


def compute_layer_lower_bound(layer: Layer, p: float, upper: float = math.inf) -> float:
    """The slope along one particular direction. A known `upper` bound can shorten the search."""
    if layer.geometry.kind == DIAGONAL:
        return round_down(compute_max_abs(layer.weight))
    if p != 2:
        return round_down(_compute_largest_line_norm(layer, p, 1))
    scale, shape = compute_max_abs(layer.weight), get_input_shape(layer)
    if scale == 0:
        return 0.0
    layer = layer._replace(weight=layer.weight / scale)
    is_large = layer.weight.numel() * math.prod(shape[2:]) > _LARGE_LAYER_COST
    target = upper / scale * (1 - _LARGE_LAYER_GAP) if is_large else math.inf
    apply = _make_linear_map(layer._replace(weight=layer.weight.float()))
    direction = estimate_top_singular_vector(apply, shape, target).double()
    return round_down((_make_linear_map(layer)(direction).norm() / direction.norm()).item() * scale)


def compute_mixed_upper_bound(layer: Layer, norms: NormPair) -> float:
    """The bound for an input norm below the output norm: the largest norm of a column or row."""
    scale = compute_max_abs(layer.weight)
    if layer.geometry.kind == DIAGONAL or scale == 0:
        return round_up(scale)
    # An entry of the matrix is a sum of at most this many taps.
    tap_count = count_coinciding_taps(layer) if layer.geometry.padding_mode != "zeros" else 1
    p, order = _get_line_norm(norms)
    if order == math.inf:
        return round_up(tap_count * scale)
    squares = (layer.weight / scale).square_().clamp_min_(torch.finfo(torch.float64).tiny)
    (line_sum,) = compute_layer_upper_bounds(layer._replace(weight=squares), p)
    return round_up(math.sqrt(tap_count * line_sum) * scale)


def compute_mixed_lower_bound(layer: Layer, norms: NormPair, upper: float) -> float:
    """`compute_layer_lower_bound` for any pair of norms."""
    if norms.input >= norms.output or layer.geometry.kind == DIAGONAL:
        # The slope is at least that in any norm between the two, since ‖x‖ₚ falls as p grows.
        return max(compute_layer_lower_bound(layer, p, upper) for p in norms.orders)
    return round_down(_compute_largest_line_norm(layer, *_get_line_norm(norms)))


def _get_line_norm(norms: NormPair) -> tuple[float, float]:
    """1 for the matrix's columns or ∞ for its rows, and the norm of them that gives its own."""
    return (1, norms.output) if norms.input == 1 else (math.inf, 2)


def _get_summed_axis(layer: Layer, p: float) -> int:
    """The axis of `group_weight` along a matrix column for p = 1, or along a row for p = ∞."""
    return 1 if (p == 1) != (layer.geometry.kind == CONV_TRANSPOSE) else 2


def _sum_absolute_channels(layer: Layer, p: float) -> Layer:
    """A layer with one channel per group on one side, and the same absolute line sums."""
    sums = torch.linalg.vector_norm(
        group_weight(layer), 1, _get_summed_axis(layer, p), keepdim=True
    )
    return layer._replace(weight=sums.flatten(0, 1))


def _compute_largest_line_norm(layer: Layer, p: float, order: float) -> float:
    """The ℓ`order` norm of the column (p = 1) or row (p = ∞) whose taps have the largest one."""
    scale = compute_max_abs(layer.weight) or 1.0
    powers = layer.weight if order == 1 else (layer.weight.abs() / scale) ** order
    summed = _sum_absolute_channels(layer._replace(weight=powers), p)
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
    return torch.linalg.vector_norm(apply(unit) / scale, order).item() * scale


def _make_linear_map(layer: Layer) -> TensorFunction:
    """The dense layer or convolution without its bias, as a function of a batch."""
    weight, g = layer.weight, layer.geometry
    if g.kind == DENSE:
        return lambda x: F.linear(x, weight)
    is_transposed = g.kind == CONV_TRANSPOSE

    def convolve(x: Tensor) -> Tensor:
        padding = [before for before, _ in g.padding]
        if not is_transposed:
            sides = [side for pair in reversed(g.padding) for side in pair]
            x = F.pad(x, sides, "constant" if g.padding_mode == "zeros" else g.padding_mode)
            padding = [0] * len(padding)
        return torch.convolution(
            x,
            weight,
            None,
            g.stride,
            padding,
            g.dilation,
            is_transposed,
            g.output_padding,
            g.groups,
        )

    return convolve


def get_input_shape(layer: Layer) -> tuple[int, ...]:
    weight, geometry = layer.weight, layer.geometry
    transposed = geometry.kind == CONV_TRANSPOSE
    channels = len(weight) if transposed else weight.shape[1] * geometry.groups
    return (1, channels, *(geometry.input_size or ()))
