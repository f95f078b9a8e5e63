"""Modules and parametrisations for networks with a bounded Lipschitz constant."""

from ._group_sort import GroupSort
from ._spectral_norm import remove_spectral_norm, spectral_norm

__all__ = ["GroupSort", "remove_spectral_norm", "spectral_norm"]
