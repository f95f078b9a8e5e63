"""Scales a weight to its cap."""

import torch
from torch import Tensor

from ..._core.layout import (
    get_compute_dtype,
    get_margin,
    get_widest_dtype,
    needs_raising,
    round_to_dtype,
)


def exceeds_cap(norm: Tensor, cap: Tensor | float) -> Tensor:
    return (norm.to(get_widest_dtype(norm.device)) > cap) & norm.isfinite()


def scale_(
    weight: Tensor, norm: Tensor, cap: float, equality: bool, allowed: Tensor | bool
) -> None:
    """Brings `weight` to just within its cap, with `equality` from below too."""
    norm, dtype = norm.to(get_widest_dtype(norm.device)), get_compute_dtype(weight)
    ratio = cap / norm
    factor = torch.where(ratio.frexp().mantissa == 0.5, ratio, ratio * (1 - get_margin(weight)))
    # As in the kernels, the factor is rounded to `dtype` if that holds it to full precision.
    factor = factor.to(dtype).where((factor > 2.0**-126) & (factor < 2.0**127), factor)
    scaled = round_to_dtype((weight.to(factor.dtype) * factor).to(dtype), weight.dtype)
    is_changed = exceeds_cap(norm, cap) | (equality and needs_raising(norm, cap, weight))
    weight.copy_(torch.where(is_changed & allowed, scaled, weight))
