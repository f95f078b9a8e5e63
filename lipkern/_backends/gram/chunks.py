"""Groups matrices into batches of one shape, and those into chunks that share their squarings."""

import functools
import itertools
from typing import NamedTuple

import torch

from ..._core.linear_operator import Operator
from .polynomial import POWER_COUNT

MAX_SHORT_SIDE = 8192
"""Beyond it the bound of 2% has no margin for rounding, and Lanczos is cheaper."""

MAX_LONG_SIDE = 2**18
"""Beyond it the rounding of a float32 sum can exceed that of its float16 terms."""

MAX_ELEMENTS = 2**28
"""Beyond it the underflow of a float16 Gram matrix can exceed its rounding."""

MAX_CHUNK_BYTES = 2**30
"""A larger chunk saves launches and takes more memory. One layer is never split."""

_MAX_PADDING = 2**22
"""Padding a chunk's Gram matrices by this many elements costs about as much as its launches."""

_MIN_IN_PLACE_ELEMENTS = 2**20
"""A matrix of this size is copied in about the time of the two launches that avoid the copy."""


class MatrixLayout(NamedTuple):
    operator: Operator
    is_transposed: bool
    """Whether the weight is read through its transpose, which has the same singular values."""
    allows_in_place: bool
    is_rounded: bool
    """Whether the result is rounded stochastically to 16 bits."""


class Batch(NamedTuple):
    """The groups of some layers, which are matrices of one shape."""

    is_in_place: bool
    """Whether each weight is one matrix that is read and written directly, without a copy."""
    rows: int
    columns: int
    layers: tuple[int, ...]
    group_counts: tuple[int, ...]


class Chunk(NamedTuple):
    batches: tuple[Batch, ...]
    """Those that are updated in place come first."""
    layers: tuple[int, ...]
    """The layer of each matrix."""
    size: int
    """The largest short side. Zeros pad the smaller Gram matrices to it."""
    length: int
    """The largest long side."""


def is_supported(operator: Operator) -> bool:
    short, long = sorted((operator.rows, operator.channels * operator.taps))
    fits = short <= MAX_SHORT_SIDE and long <= MAX_LONG_SIDE
    return operator.is_matrix and fits and 0 < operator.groups * short * long <= MAX_ELEMENTS


def can_defer(operator: Operator) -> bool:
    """Whether Lanczos may leave it to Gram powers. A block that spans the matrix is exact."""
    return is_supported(operator) and operator.block_rows <= operator.short_side


class _Entry(NamedTuple):
    is_in_place: bool
    rows: int
    columns: int
    copy_bytes: int
    """For each element: its float32 copy, and the temporaries of its rounding."""
    layer: int
    groups: int


def _create_entry(layer: int, layout: MatrixLayout) -> _Entry:
    operator = layout.operator
    shape = operator.rows, operator.channels * operator.taps
    rows, columns = shape[::-1] if layout.is_transposed else shape
    is_in_place = layout.allows_in_place and rows * columns >= _MIN_IN_PLACE_ELEMENTS
    copy_bytes = 0 if is_in_place else 44 if layout.is_rounded else 4
    return _Entry(is_in_place, rows, columns, copy_bytes, layer, operator.groups)


def _get_short_side(entry: _Entry) -> int:
    return min(entry.rows, entry.columns)


def _count_bytes(entry: _Entry, size: int, dtype: torch.dtype) -> int:
    """Counts the powers, their combination, the scaled matrix, its correction and its copy."""
    elements = entry.rows * entry.columns
    products = ((POWER_COUNT + 1) * size**2 + 2 * elements) * dtype.itemsize
    return entry.groups * (products + entry.copy_bytes * elements)


def _create_chunk(entries: list[_Entry]) -> Chunk:
    entries, batches = sorted(entries, reverse=True), []
    for (is_in_place, rows, columns), members in itertools.groupby(entries, lambda x: x[:3]):
        *_, layers, group_counts = zip(*members, strict=True)
        batches.append(Batch(is_in_place, rows, columns, layers, group_counts))
    layers = tuple([entry.layer for entry in entries for _ in range(entry.groups)])
    length = max(max(entry.rows, entry.columns) for entry in entries)
    return Chunk(tuple(batches), layers, max(map(_get_short_side, entries)), length)


@functools.lru_cache(maxsize=64)
def plan_chunks(layouts: tuple[MatrixLayout, ...], dtype: torch.dtype) -> list[Chunk]:
    """`dtype` is that of the products' operands."""
    entries = sorted(itertools.starmap(_create_entry, enumerate(layouts)))
    chunks: list[list[_Entry]] = []
    size = byte_count = padding = 0
    for entry in sorted(entries, key=_get_short_side, reverse=True):
        byte_count += _count_bytes(entry, size, dtype)
        padding += entry.groups * (size**2 - _get_short_side(entry) ** 2)
        if not chunks or byte_count > MAX_CHUNK_BYTES or padding > _MAX_PADDING:
            chunks.append([])
            size, padding = _get_short_side(entry), 0
            byte_count = _count_bytes(entry, size, dtype)
        chunks[-1].append(entry)
    return list(map(_create_chunk, chunks))
