"""A kernel's overlaps, and their product with it, in torch's operations.

Kernels are `[group, row, channel and tap]`, and overlaps `[group, lag, short side, short side]`.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from ..._utils.upload import Upload, acquire_uploads
from .correlation import Correlation, get_correlation, list_tap_positions
from .form import KernelForm, orient_matrices
from .polar import multiply_in_layout


@functools.lru_cache(maxsize=64)
def _upload_tables(form: KernelForm, dtype: torch.dtype, device: torch.device) -> Upload:
    """`left` and `right` become `[product and phase, tap]`."""
    left, right, *rest = get_correlation(form.lag_counts)
    lags, phases = list_tap_positions(form.taps, form.phases)
    is_in_phase = np.arange(math.prod(form.phases))[:, None] == phases
    by_tap = [(x[:, None, lags] * is_in_phase).reshape(-1, len(lags)) for x in (left, right)]
    element_type = np.float64 if dtype == torch.float64 else np.float32
    return Upload([table.astype(element_type) for table in (*by_tap, *rest)], device)


class Correlator:
    """Correlates kernels with `kernels`, whose combinations it computes once."""

    def __init__(self, form: KernelForm, kernels: Tensor) -> None:
        self._form = form
        if not form.has_overlaps:
            self._right = orient_matrices(form, kernels)
            return
        upload = _upload_tables(form._replace(rows=1, channels=1), kernels.dtype, kernels.device)
        acquire_uploads(upload)
        self._tables = Correlation(*upload.tables)
        self._by_tap = self._arrange_by_tap(kernels)
        self._right = self._combine_taps(self._tables.right, self._by_tap)

    def _arrange_by_tap(self, kernels: Tensor) -> Tensor:
        """Returns `[tap, channel, group and row]`."""
        by_tap = kernels.reshape(-1, self._form.channels, math.prod(self._form.taps))
        return by_tap.permute(2, 1, 0).contiguous()

    def _combine_taps(self, table: Tensor, by_tap: Tensor) -> Tensor:
        """Returns `[product and group, short side, long side]`."""
        form = self._form
        combined = (table @ by_tap.flatten(1)).view(-1, form.columns, by_tap.shape[2])
        matrices = combined.unflatten(2, (-1, form.rows)).transpose(1, 2).flatten(0, 1)
        return orient_matrices(form, matrices.mT)

    def compute_overlaps(self, others: Tensor | None = None) -> Tensor:
        """Returns C + Cᵀ for the overlaps C of `others` with the kernels, or else their own."""
        form = self._form
        if not form.has_overlaps:
            left = self._right if others is None else orient_matrices(form, others)
            products = torch.bmm(left, self._right.mT)[:, None]
            return products if others is None else products + products.mT
        table = self._tables.half_overlaps if others is None else self._tables.overlaps
        by_tap = self._by_tap if others is None else self._arrange_by_tap(others)
        row_count = table.shape[1] * math.prod(form.phases)
        left = self._combine_taps(self._tables.left[:row_count], by_tap)
        products = torch.bmm(left, self._right[: len(left)].mT)
        halves = (table @ products.view(table.shape[1], -1)).view(
            len(table), -1, *products.shape[1:]
        )
        return halves.add_(halves.flip(0).mT).transpose(0, 1)

    def multiply(self, overlaps: Tensor) -> Tensor:
        """Convolves the kernels with `overlaps`, and crops the result to their taps."""
        form = self._form
        if not form.has_overlaps:
            return orient_matrices(form, multiply_in_layout(overlaps[:, 0], self._right))
        factors = self._tables.overlaps.mT @ overlaps.transpose(0, 1).flatten(1)
        products = multiply_in_layout(factors.view(-1, *overlaps.shape[2:]), self._right)
        matrices = orient_matrices(form, products).mT.unflatten(0, (-1, len(overlaps)))
        combined = matrices.transpose(1, 2).reshape(len(self._tables.left), -1)
        by_tap = (self._tables.left.mT @ combined).view(self._by_tap.shape)
        return by_tap.permute(2, 1, 0).reshape(len(overlaps), form.rows, -1)
