"""Scales a weight to its cap."""

import torch
from torch import Tensor

from ..._core.layout import get_compute_dtype, get_margin, get_widest_dtype, round_to_dtype


def exceeds_cap(norm: Tensor, cap: Tensor | float) -> Tensor:
    return (norm.to(get_widest_dtype(norm.device)) > cap) & norm.isfinite()


def scale_(weight: Tensor, norm: Tensor, cap: float, allowed: Tensor | bool) -> None:
    """Brings `weight` to just within its cap."""
    wide = weight.to(get_compute_dtype(weight))
    ratio = cap / norm.to(get_widest_dtype(norm.device))
    factor = torch.where(ratio.frexp().mantissa == 0.5, ratio, ratio * (1 - get_margin(weight)))
    scaled = round_to_dtype(wide * factor.to(wide.dtype), weight.dtype)
    weight.copy_(torch.where(exceeds_cap(norm, cap) & allowed, scaled, weight))
