"""The device table through which one launch serves all layers, and the workspace's layout.

Triton cannot index its arguments at run time, so each layer is a row of int64 fields, and each
program reads the index of its layer from `layer_indices`.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._C import MAX_BLOCK_ROWS
from ..._core.linear_operator import Operator, upload_window_tables
from ..._utils.upload import Upload

FIELD_COUNT = tl.constexpr(51)
(
    # Reported by the extension, and updated whenever a tensor's address changes.
    WEIGHT, VECTOR, BLOCK, CHANNELS_LAST,
    GROUPS, ROWS, CHANNELS, TAPS, INPUTS, OUTPUTS, BLOCK_ROWS,
    # Addresses of the pixel tables, 0 for a plain matrix.
    GATHER, SCATTER, SLOTS,
    # Each product's reduction is divided into splits, which later programs sum in order.
    FORWARD_SPLIT_SIZE, FORWARD_SPLITS, ADJOINT_SPLIT_SIZE, ADJOINT_SPLITS,
    GRADIENT_SPLIT_SIZE, GRADIENT_SPLITS,
    # The layer's first program in each of the `Grids`.
    FIRST_FORWARD, FIRST_ADJOINT, FIRST_STRIP, FIRST_BLOCK, FIRST_GROUP, FIRST_CHUNK,
    FIRST_GRADIENT_TILE, FIRST_GRADIENT_STRIP, FIRST_ROW_TILE, FIRST_COLUMN_TILE, FIRST_UPDATE_TILE,
    # The workspace stride between iterations of the regions from BASIS on.
    ITERATION_STRIDE,
    # Offsets of the regions in the workspace. For each group: the iteration at which its search
    # starts, that search's length, its norm, the factor that ends its projection, and whether its
    # block is refreshed.
    START, LENGTH, ESTIMATE, FACTOR, IS_REFRESHED,
    SCALE, IMAGE, COLUMNS, GRADIENT, GRADIENT_SUMS, BLOCK_IMAGE, GRAMS, MIXING,
    BASIS, SQUARES, DOTS, ALPHA, NORM, COEFFICIENT,
) = map(tl.constexpr, range(51))  # fmt: skip

# The START of a group that is done, which no iteration reaches.
DONE = tl.constexpr(2.0**20)

# The rows and terms of a convolution's tile. Hopper's wgmma requires at least 64 rows.
TILE_ROWS, TILE_TERMS = map(tl.constexpr, (64, 32))
# Of a convolution's forward product. Trades parallelism against the adjoint's loads.
MAX_SPLITS = tl.constexpr(4)
# Output pixels of a depthwise layer per program.
STRIP_SIZE = tl.constexpr(256)
# A matrix's tiles, rows by columns. Each keeps 8 KB of loads in flight.
FORWARD_ROWS, FORWARD_COLUMNS = map(tl.constexpr, (8, 256))
ADJOINT_ROWS, ADJOINT_COLUMNS = map(tl.constexpr, (32, 64))
# Elements of a vector per program.
BLOCK_SIZE = tl.constexpr(512)
# Elements of a weight per program.
CHUNK_SIZE = tl.constexpr(2048)
# A stored block is padded to this many rows.
RANK = tl.constexpr(MAX_BLOCK_ROWS)


@triton.jit
def locate_program(
    table: tl.tensor, layer_indices: tl.tensor, first_program_field: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's layer, and its index among that layer's programs."""
    layer = table + tl.load(layer_indices + tl.program_id(0)) * FIELD_COUNT
    return layer, tl.program_id(0) - load_field(layer, first_program_field)


@triton.jit
def load_field(layer: tl.tensor, index: tl.constexpr) -> tl.tensor:
    return tl.load(layer + index).to(tl.int32)


@triton.jit
def load_pointer(layer: tl.tensor, index: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(layer + index).to(tl.pointer_type(dtype))


@triton.jit
def get_region(
    layer: tl.tensor, workspace: tl.tensor, index: tl.constexpr, iteration: tl.tensor
) -> tl.tensor:
    return workspace + tl.load(layer + index) + iteration * tl.load(layer + ITERATION_STRIDE)


@triton.jit
def get_search_iteration(
    layer: tl.tensor, workspace: tl.tensor, group: tl.tensor, iteration: tl.tensor
) -> tl.tensor:
    """`iteration` of the schedule, counted from the start of this group's search.

    It is negative once the group is done. Between two iterations, it is 0 for the next one exactly
    if the group is being clipped.
    """
    return iteration - tl.load(get_region(layer, workspace, START, 0) + group).to(tl.int32)


@triton.jit
def load_estimate(layer: tl.tensor, workspace: tl.tensor, group: tl.tensor) -> tl.tensor:
    return tl.load(get_region(layer, workspace, ESTIMATE, 0) + group)


@triton.jit
def load_cap(caps: tl.tensor, layer_indices: tl.tensor) -> tl.tensor:
    """Of this program's layer."""
    return tl.load(caps + tl.load(layer_indices + tl.program_id(0)))


@triton.jit
def get_width(layer: tl.tensor) -> tl.tensor:
    return load_field(layer, CHANNELS) * load_field(layer, TAPS)


class Grids[T](NamedTuple):
    """One item for each kind of launch."""

    forward_tiles: T
    adjoint_tiles: T
    depthwise_strips: T
    vector_blocks: T
    groups: T
    weight_chunks: T
    gradient_tiles: T
    gradient_strips: T
    row_tiles: T
    column_tiles: T
    update_tiles: T


class Layout(NamedTuple):
    """The part of the launch plan that depends only on the shapes."""

    rows: np.ndarray
    layer_indices: Grids[Tensor]
    uploads: set[Upload]
    """Those of `layer_indices`, and of the pixel tables whose addresses are in `rows`."""
    tile_pixels: int
    fixed_size: int
    iteration_stride: int


def _split_reduction(term_count: int, granularity: int, max_splits: int) -> tuple[int, int]:
    split_size = granularity * max(1, triton.cdiv(term_count, granularity * max_splits))
    return split_size, triton.cdiv(term_count, split_size)


def _is_depthwise(op: Operator) -> bool:
    return bool(op.window) and op.rows == op.channels == 1


def _select_tile_pixels(operators: Sequence[Operator]) -> int:
    """A tile of 32 pixels takes about 1.4 times as long as one of 16, even if partly masked."""
    convolutions = [op for op in operators if op.window and not _is_depthwise(op)]

    def count_steps(pixels: int) -> int:
        return sum(
            op.groups
            * triton.cdiv(op.rows, TILE_ROWS.value)
            * op.channels
            * op.taps
            * triton.cdiv(op.outputs, pixels)
            for op in convolutions
        )

    return 1 if not convolutions else 16 if count_steps(16) < 1.4 * count_steps(32) else 32


def _plan_clipping(op: Operator) -> tuple[list[int], list[int], list[int]]:
    """As `_plan_layer`, from GRADIENT_SPLIT_SIZE, FIRST_CHUNK and GRADIENT on."""
    width, rank = op.channels * op.taps, RANK.value
    chunk_count = triton.cdiv(op.rows * width, CHUNK_SIZE.value)
    row_tiles, column_tiles = (triton.cdiv(n, TILE_ROWS.value) for n in (op.rows, width))
    if op.is_matrix:
        programs = [chunk_count, 0, 0, row_tiles, column_tiles, row_tiles * column_tiles]
        gram_size = max(row_tiles, column_tiles) * rank**2
        return [0, 0], programs, [0, 0, op.rows * rank, gram_size, rank**2]
    if _is_depthwise(op):
        split_size, splits = STRIP_SIZE.value, triton.cdiv(op.outputs, STRIP_SIZE.value)
        programs = [chunk_count, 0, splits, 0, 0, 0]
    else:
        tile_count = row_tiles * triton.cdiv(width, TILE_TERMS.value)
        split_size, splits = _split_reduction(op.outputs, 256, max(128 // max(tile_count, 1), 1))
        programs = [chunk_count, tile_count * splits, 0, 0, 0, 0]
    return [split_size, splits], programs, [splits * op.rows * width, 2 * chunk_count, 0, 0, 0]


def _plan_layer(
    op: Operator, tile_pixels: int, writes_weights: bool
) -> tuple[list[int], list[int], list[int]]:
    """A layer's splits, and one group's program counts and workspace region sizes."""
    width, size = op.channels * op.taps, op.channels * op.inputs
    strip_count = 0
    if _is_depthwise(op):
        forward, adjoint, tiles = (0, 0), (1, 1), [0, 0]
        strip_count = triton.cdiv(op.outputs, STRIP_SIZE.value)
    elif op.window:
        # With few pixels there are few tiles, so splits provide the GPU's occupancy.
        pixels = triton.cdiv(op.outputs, tile_pixels)
        tiles = [triton.cdiv(n, TILE_ROWS.value) * pixels for n in (op.rows, width)]
        max_splits = min(max(16 // pixels, 1), MAX_SPLITS.value)
        forward = _split_reduction(width, 256, max_splits)
        adjoint = _split_reduction(op.rows, 1024, 4)
    else:
        forward, adjoint = _split_reduction(width, 1024, 32), _split_reduction(op.rows, 256, 32)
        tiles = [
            triton.cdiv(op.rows, FORWARD_ROWS.value),
            triton.cdiv(width, ADJOINT_COLUMNS.value),
        ]
    block_count = max(1, triton.cdiv(size, BLOCK_SIZE.value))
    programs = [tiles[0] * forward[1], tiles[1] * adjoint[1], strip_count, block_count, 1]
    product_sizes = [forward[1] * op.rows * op.outputs, adjoint[1] * width * op.outputs]
    gradient, clip_programs, clip_sizes = (
        _plan_clipping(op) if writes_weights else ([0] * 2, [0] * 6, [0] * 5)
    )
    region_sizes = [*[1] * 6, *product_sizes, *clip_sizes, size, block_count, block_count, 1, 1, 1]
    return [*forward, *adjoint, *gradient], programs + clip_programs, region_sizes


def compute_layout(
    operators: Sequence[Operator], writes_weights: bool, device: torch.device
) -> Layout:
    rows = np.zeros((len(operators), FIELD_COUNT.value), np.int64)
    uploads = set()
    for row, op in zip(rows, operators, strict=True):
        row[GROUPS.value : GATHER.value] = *op[:6], op.block_rows
        if op.window:
            uploads.add(window_tables := upload_window_tables(op.window, device))
            gather, scatter = window_tables.tables
            row[GATHER.value : SLOTS.value + 1] = (
                gather.data_ptr(),
                scatter.data_ptr(),
                len(scatter),
            )

    tile_pixels = _select_tile_pixels(operators)
    layer_plans = [_plan_layer(op, tile_pixels, writes_weights) for op in operators]
    splits, programs, region_sizes = map(np.array, zip(*layer_plans, strict=True))
    groups = rows[:, [GROUPS.value]]
    programs, region_sizes = programs * groups, (region_sizes * groups).T
    rows[:, FORWARD_SPLIT_SIZE.value : FIRST_FORWARD.value] = splits
    rows[:, FIRST_FORWARD.value : ITERATION_STRIDE.value] = programs.cumsum(0) - programs
    region_offsets = region_sizes.cumsum().reshape(region_sizes.shape) - region_sizes
    rows[:, START.value : COEFFICIENT.value + 1] = region_offsets.T
    fixed_size = int(rows[0, BASIS.value])
    rows[:, ITERATION_STRIDE.value] = iteration_stride = int(region_sizes.sum()) - fixed_size
    layers = np.arange(len(operators), dtype=np.int32)
    uploads.add(grids := Upload([layers.repeat(counts) for counts in programs.T], device))
    return Layout(rows, Grids(*grids.tables), uploads, tile_pixels, fixed_size, iteration_stride)
