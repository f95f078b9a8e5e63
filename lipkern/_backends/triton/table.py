"""The device tables through which one launch serves all layers, and the workspace's layout.

Triton cannot index its arguments at run time, so each layer is a row of int64 fields in `table`,
and each program reads its layer, group and tile from its row of `programs`.
Loops with a run-time bound are `while` loops, since Triton 3.6's interpreter cannot run the others.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from ..._core.linear_operator import Operator, upload_window_tables
from ..._utils.upload import Upload
from ..lanczos_config import get_limits

(
    # The extension reports these, which are updated whenever a tensor's address changes.
    WEIGHT, VECTOR, CHANNELS_LAST,
    GROUPS, ROWS, CHANNELS, TAPS, INPUTS, OUTPUTS,
    # The addresses of the pixel tables, and the number of the scatter table's rows, are 0 for a
    # plain matrix.
    GATHER, SCATTER, SLOTS,
    # Each product's reduction is divided into splits, which later programs sum in order.
    FORWARD_SPLIT_SIZE, FORWARD_SPLITS, ADJOINT_SPLIT_SIZE, ADJOINT_SPLITS,
    GRADIENT_SPLIT_SIZE, GRADIENT_SPLITS,
    # The width of the tile that holds whole rows of a plain matrix.
    BAND_WIDTH,
    # Whether gradient steps clip the layer. Any other layer is only scaled.
    IS_CLIPPABLE,
    # The index of the layer's first group among the groups of all layers.
    FIRST_GROUP,
    # The workspace stride between iterations of the regions from BASIS on.
    ITERATION_STRIDE,
    # The other fields are the offsets of regions in the workspace. The first four regions hold the
    # iteration at which a group's search starts, that search's length, the group's norm, and the
    # factor that ends its projection.
    START, LENGTH, ESTIMATE, FACTOR,
    SCALE, IMAGE, COLUMNS, DOTS, GRADIENT, GRADIENT_SQUARES, GRADIENT_DOTS,
    BASIS, SQUARES, ALPHA, NORM, COEFFICIENT,
) = map(tl.constexpr, range(38))  # fmt: skip
# A region's size for one group follows its offset by this many fields.
REGION_COUNT = COEFFICIENT + 1 - START

# The START of a group that is done, which no iteration reaches.
DONE = tl.constexpr(2.0**20)
# Only `floor` and `squarings` differ between these.
LIMITS, LIMITS_64 = (tl.constexpr(get_limits(dtype)) for dtype in (torch.float32, torch.float64))

# The rows and terms of a convolution's tile. Hopper's wgmma requires at least 64 rows.
TILE_ROWS, TILE_TERMS = map(tl.constexpr, (64, 32))
# More splits of a convolution's forward product add parallelism, but also loads in the adjoint.
MAX_SPLITS = tl.constexpr(4)
# Output pixels of a depthwise layer per program.
STRIP_SIZE = tl.constexpr(256)
# A band's tile has this many elements in whole rows, which is 32 for each thread of 8 warps.
MAX_BAND_WIDTH = tl.constexpr(8192)
# A band has a multiple of this many rows. Its partial sum costs the traffic of two more rows.
BAND_ROWS = tl.constexpr(32)
# More bands of one matrix add parallelism, but `extend_basis` sums them serially.
_MAX_BANDS = 256
# The tile of a matrix whose rows exceed MAX_BAND_WIDTH, and the limit on either product's splits.
WIDE_ROWS, WIDE_COLUMNS, MAX_WIDE_SPLITS = map(tl.constexpr, (16, 256, 16))
# Elements of a vector per block.
BLOCK_SIZE = tl.constexpr(512)
# Each program of `extend_basis` reads all of DOTS and SQUARES, so a group has at most this many.
MAX_BASIS_PROGRAMS = tl.constexpr(1024)
# Elements of a weight per program.
CHUNK_SIZE = tl.constexpr(2048)
# The size of the widest load and store.
VECTOR_BYTES = tl.constexpr(16)
# Each layer's part of a region starts at a multiple of this many elements, so it is aligned.
REGION_ALIGNMENT = tl.constexpr(VECTOR_BYTES.value // torch.float32.itemsize)


class Program(NamedTuple):
    """One program's operands. `tile` and `column_tile` index the two axes of its result."""

    workspace: tl.tensor
    layer: tl.tensor
    layer_index: tl.tensor
    group: tl.tensor
    split: tl.tensor
    tile: tl.tensor
    column_tile: tl.tensor


@triton.jit
def load_program(table: tl.tensor, programs: tl.tensor, workspace: tl.tensor) -> Program:
    row = programs + tl.program_id(0).to(tl.int64) * 5
    layer_index, group = tl.load(row), tl.load(row + 1).to(tl.int64)
    layer = table + layer_index * (START + 2 * REGION_COUNT)
    split, tile, column_tile = tl.load(row + 2), tl.load(row + 3), tl.load(row + 4)
    return Program(workspace, layer, layer_index, group, split, tile, column_tile)


@triton.jit
def load_field(program: Program, field: tl.constexpr) -> tl.tensor:
    return tl.load(program.layer + field).to(tl.int32)


@triton.jit
def load_pointer(program: Program, field: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.load(program.layer + field).to(tl.pointer_type(dtype))


@triton.jit
def get_region(program: Program, region: tl.constexpr, iteration: tl.tensor = 0) -> tl.tensor:
    """A pointer to the group's part of `region`. Outside IMAGE to SQUARES, it is one element."""
    is_scalar: tl.constexpr = region < IMAGE or region > SQUARES
    size = 1 if is_scalar else tl.load(program.layer + REGION_COUNT + region)
    offset = tl.load(program.layer + region) + program.group * size
    return program.workspace + offset + iteration * tl.load(program.layer + ITERATION_STRIDE)


@triton.jit
def get_search_iteration(program: Program, iteration: tl.tensor) -> tl.tensor:
    """`iteration` of the schedule, counted from the start of this group's search.

    It is negative once the group is done. Between two iterations, it is 0 for the next one exactly
    if the group is being clipped.
    """
    return iteration - tl.load(get_region(program, START)).to(tl.int32)


@triton.jit
def get_width(program: Program) -> tl.tensor:
    return load_field(program, CHANNELS) * load_field(program, TAPS)


@triton.jit
def get_split(program: Program, field: tl.constexpr, count: tl.tensor) -> tuple[tl.tensor, ...]:
    """The start and end of the program's split of `count` terms, whose size is in `field`."""
    split_size = load_field(program, field)
    start = program.split * split_size
    return start, tl.minimum(start + split_size, count)


@triton.jit
def align_pointer(pointer: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """Returns `pointer`, with the hint, if ALIGNED, that it is a multiple of VECTOR_BYTES.

    The rounding makes a false hint fail in the interpreter too. It also gives the hint an operation
    of its own, which a branch without ALIGNED cannot share.
    """
    if ALIGNED:
        pointer = (pointer.to(tl.int64) // VECTOR_BYTES * VECTOR_BYTES).to(pointer.dtype)
        pointer = tl.multiple_of(pointer, VECTOR_BYTES)
    return pointer


@triton.jit
def align_count(count: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    """As `align_pointer`, for the size of `count` elements of DTYPE."""
    LANES: tl.constexpr = VECTOR_BYTES * 8 // DTYPE.primitive_bitwidth
    if ALIGNED:
        count = count // LANES * LANES
    return count


class Grids(NamedTuple):
    """The `programs` of each kind of launch."""

    groups: Tensor
    vector_blocks: Tensor
    basis_blocks: Tensor
    matrix_chunks: Tensor
    bands: Tensor
    wide_forward_tiles: Tensor
    wide_adjoint_tiles: Tensor
    forward_tiles: Tensor
    adjoint_tiles: Tensor
    depthwise_strips: Tensor
    weight_chunks: Tensor
    gradient_tiles: Tensor
    gradient_strips: Tensor
    gradient_chunks: Tensor


class Layout(NamedTuple):
    """The part of the launch plan that depends only on the shapes."""

    rows: np.ndarray
    grids: Grids
    uploads: set[Upload]
    """The uploads of `grids`, and of the pixel tables whose addresses are in `rows`."""
    tile_pixels: int
    fixed_size: int
    iteration_stride: int


type _Shapes = dict[str, tuple[int, int, int]]
"""One group's numbers of splits, tiles and column tiles, in each of the `Grids` that it is in."""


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

    return 16 if count_steps(16) < 1.4 * count_steps(32) else 32


def _round_up[T: (int, np.ndarray)](size: T) -> T:
    return -(-size // REGION_ALIGNMENT.value) * REGION_ALIGNMENT.value


def _count_chunks(op: Operator) -> int:
    return triton.cdiv(op.rows * op.channels * op.taps, CHUNK_SIZE.value)


def _plan_matrix(op: Operator, row: np.ndarray) -> _Shapes:
    """Writes the splits and region sizes of a plain matrix's products into `row`."""
    width, sizes = op.channels, row[REGION_COUNT:]
    shapes = {"matrix_chunks": (1, _count_chunks(op), 1)}
    if width <= MAX_BAND_WIDTH.value:
        min_width = MAX_BAND_WIDTH.value // BAND_ROWS.value
        row[BAND_WIDTH] = triton.next_power_of_2(max(width, min_width))
        forward, adjoint = (0, 0), _split_reduction(op.rows, BAND_ROWS.value, _MAX_BANDS)
        shapes["bands"] = dot_shape = adjoint[1], 1, 1
    else:
        forward = _split_reduction(width, 1024, MAX_WIDE_SPLITS.value)
        adjoint = _split_reduction(op.rows, 256, MAX_WIDE_SPLITS.value)
        dot_shape = adjoint[1], triton.cdiv(width, WIDE_COLUMNS.value), 1
        shapes["wide_forward_tiles"] = forward[1], triton.cdiv(op.rows, WIDE_ROWS.value), 1
        shapes["wide_adjoint_tiles"] = dot_shape
    row[FORWARD_SPLIT_SIZE:GRADIENT_SPLIT_SIZE] = *forward, *adjoint
    sizes[IMAGE], sizes[COLUMNS] = forward[1] * op.rows, adjoint[1] * _round_up(width)
    sizes[DOTS] = math.prod(dot_shape)
    return shapes


def _plan_convolution(op: Operator, row: np.ndarray, tile_pixels: int) -> _Shapes:
    """Writes the splits and region sizes of a convolution's products into `row`."""
    width, sizes = op.channels * op.taps, row[REGION_COUNT:]
    if _is_depthwise(op):
        forward, adjoint = (0, 0), (1, 1)
        dot_shape = 1, triton.cdiv(op.outputs, STRIP_SIZE.value), 1
        shapes = {"depthwise_strips": dot_shape}
    else:
        # With few pixels there are few tiles, so splits provide the GPU's occupancy.
        pixel_tiles = triton.cdiv(op.outputs, tile_pixels)
        forward = _split_reduction(width, 256, min(max(16 // pixel_tiles, 1), MAX_SPLITS.value))
        adjoint = _split_reduction(op.rows, 1024, 4)
        dot_shape = adjoint[1], triton.cdiv(width, TILE_ROWS.value), pixel_tiles
        shapes = {"adjoint_tiles": dot_shape}
        shapes["forward_tiles"] = forward[1], triton.cdiv(op.rows, TILE_ROWS.value), pixel_tiles
    row[FORWARD_SPLIT_SIZE:GRADIENT_SPLIT_SIZE] = *forward, *adjoint
    sizes[IMAGE] = forward[1] * op.rows * op.outputs
    sizes[COLUMNS] = adjoint[1] * width * op.outputs
    sizes[DOTS] = math.prod(dot_shape)
    return shapes


def _plan_search(op: Operator, row: np.ndarray, tile_pixels: int) -> _Shapes:
    """Writes the splits and region sizes of the Lanczos iteration into `row`."""
    sizes = row[REGION_COUNT:]
    sizes[START:IMAGE] = sizes[ALPHA:] = 1
    sizes[BASIS] = vector_size = op.channels * op.inputs
    sizes[SQUARES] = block_count = max(1, triton.cdiv(vector_size, BLOCK_SIZE.value))
    shapes = {"groups": (1, 1, 1), "vector_blocks": (1, block_count, 1)}
    shapes["basis_blocks"] = 1, min(block_count, MAX_BASIS_PROGRAMS.value), 1
    return shapes | (
        _plan_convolution(op, row, tile_pixels) if op.window else _plan_matrix(op, row)
    )


def _plan_clipping(op: Operator, row: np.ndarray) -> _Shapes:
    """Writes the splits and region sizes of the clipping into `row`."""
    width, sizes, chunk_count = op.channels * op.taps, row[REGION_COUNT:], _count_chunks(op)
    shapes = {"weight_chunks": (1, chunk_count, 1)}
    if op.is_matrix:
        return shapes
    row[IS_CLIPPABLE] = True
    if _is_depthwise(op):
        split_size, splits = STRIP_SIZE.value, triton.cdiv(op.outputs, STRIP_SIZE.value)
        shapes["gradient_strips"] = 1, splits, 1
    else:
        row_tiles = triton.cdiv(op.rows, TILE_ROWS.value)
        term_tiles = triton.cdiv(width, TILE_TERMS.value)
        max_splits = max(128 // max(row_tiles * term_tiles, 1), 1)
        split_size, splits = _split_reduction(op.outputs, 256, max_splits)
        shapes["gradient_tiles"] = splits, row_tiles, term_tiles
    row[GRADIENT_SPLIT_SIZE], row[GRADIENT_SPLITS] = split_size, splits
    sizes[GRADIENT] = splits * op.rows * width
    sizes[GRADIENT_SQUARES] = sizes[GRADIENT_DOTS] = chunk_count
    return shapes | {"gradient_chunks": (1, chunk_count, 1)}


def _list_programs(groups: np.ndarray, layer_shapes: list[_Shapes], grid: str) -> np.ndarray:
    """A row for each program of `grid`: its layer, group, split, tile and column tile."""
    shapes = np.column_stack([groups, [layer.get(grid, (0, 0, 0)) for layer in layer_shapes]])
    counts = shapes.prod(1)
    layers = np.arange(len(counts)).repeat(counts)
    indices = np.arange(len(layers)) - (counts.cumsum() - counts)[layers]
    strides = counts[:, None] // shapes.cumprod(1).clip(min=1)
    coordinates = indices[:, None] // strides[layers] % shapes[layers]
    return np.column_stack([layers, coordinates]).astype(np.int32)


def compute_layout(
    operators: Sequence[Operator], writes_weights: bool, device: torch.device
) -> Layout:
    rows = np.zeros((len(operators), START + 2 * REGION_COUNT), np.int64)
    tile_pixels, uploads, shapes = _select_tile_pixels(operators), set(), []
    for row, op in zip(rows, operators, strict=True):
        row[GROUPS:GATHER] = op[:6]
        if op.window:
            uploads.add(window_tables := upload_window_tables(op.window, device))
            gather, scatter = window_tables.tables
            row[GATHER : SLOTS + 1] = gather.data_ptr(), scatter.data_ptr(), len(scatter)
        clipping_shapes = _plan_clipping(op, row) if writes_weights else {}
        shapes.append(_plan_search(op, row, tile_pixels) | clipping_shapes)

    groups = rows[:, GROUPS]
    rows[:, FIRST_GROUP] = groups.cumsum() - groups
    sizes = _round_up(rows[:, START + REGION_COUNT :].T * groups)
    rows[:, START : START + REGION_COUNT] = (sizes.cumsum().reshape(sizes.shape) - sizes).T
    fixed_size = int(rows[0, BASIS])
    rows[:, ITERATION_STRIDE] = iteration_stride = int(sizes.sum()) - fixed_size
    grids = Upload([_list_programs(groups, shapes, grid) for grid in Grids._fields], device)
    uploads.add(grids)
    return Layout(rows, Grids(*grids.tables), uploads, tile_pixels, fixed_size, iteration_stride)
