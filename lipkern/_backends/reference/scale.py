"""Scales a weight to its cap, and rounds it to its dtype."""

import torch
from torch import Tensor

from ..._core.layout import get_compute_dtype, get_widest_dtype

NEAREST_DITHER = 0x8000


def round_to_dtype(values: Tensor, dtype: torch.dtype, dither: Tensor | int = 0) -> Tensor:
    """Rounds toward zero, or stochastically with a uniform 16-bit `dither`."""
    if dtype.itemsize > 2:
        return values
    dropped = 16 if dtype == torch.bfloat16 else 13
    bits = values.view(torch.int32) + (dither >> (16 - dropped))
    rounded = (bits >> dropped << dropped).int().view(torch.float32)
    if dtype == torch.float16:  # Its subnormals are evenly spaced.
        units = ((values.abs().clamp(max=1) * 2.0**40).long() + dither) >> 16
        subnormal = (units.float() * 2.0**-24).copysign(values)
        rounded = torch.where(values.abs() < 2.0**-14, subnormal, rounded)
    return torch.where(values.isnan(), values, rounded).to(dtype)


def exceeds_cap(norm: Tensor, cap: Tensor | float) -> Tensor:
    return (norm.to(get_widest_dtype(norm.device)) > cap) & norm.isfinite()


def get_margin(weight: Tensor) -> float:
    """`kMargin` of csrc/common/sums.h."""
    return 2.0**-44 if weight.dtype == torch.float64 else 2.0**-21


def scale_(weight: Tensor, norm: Tensor, cap: float, allowed: Tensor | bool) -> None:
    """Brings `weight` to just within its cap."""
    wide = weight.to(get_compute_dtype(weight))
    ratio = cap / norm.to(get_widest_dtype(norm.device))
    factor = torch.where(ratio.frexp().mantissa == 0.5, ratio, ratio * (1 - get_margin(weight)))
    scaled = round_to_dtype(wide * factor.to(wide.dtype), weight.dtype)
    weight.copy_(torch.where(exceeds_cap(norm, cap) & allowed, scaled, weight))
