"""Modules and parametrisations for networks with a bounded Lipschitz constant."""

from ._group_sort import GroupSort
from ._init import init_orthogonal_
from ._pair_margin_loss import PairMarginLoss
from ._spectral_norm import remove_spectral_norm, spectral_norm

__all__ = [
    "GroupSort",
    "PairMarginLoss",
    "init_orthogonal_",
    "remove_spectral_norm",
    "spectral_norm",
]
