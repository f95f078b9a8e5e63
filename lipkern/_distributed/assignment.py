"""Assigns each parameter to the rank that projects it, from shapes alone, so that ranks agree."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import Geometry, Layer, Norm, is_spectral
from .._core.linear_operator import get_operator
from .._projections.base import ConstraintSet
from .exchange import Route
from .shards import ShardAxis, list_shard_axes

MAX_GATHERED_ELEMENTS = 2**26
"""The most elements that a rank gathers in one chunk, unless a single parameter has more."""

_READ_COST = 16
"""The time of reading one element of a weight, in multiply-adds of a convolution."""

_GRAM_ROWS_PER_COST = 128
"""The number of rows of a Gram matrix that add one multiply-add to the cost of an element."""


class Chunk(NamedTuple):
    """The parameters that are gathered at one time."""

    routes: dict[int, Route]
    """The route of each parameter, by the index of the first layer that uses it."""
    first_uses: dict[int, int]
    """For the index of each layer of these parameters, in order, its key in `routes`."""


class Partition(NamedTuple):
    """The parameters of one dtype that are sharded over the same ranks. Without axes, none is."""

    axes: tuple[ShardAxis, ...]
    chunks: list[Chunk]


class Workload(NamedTuple):
    """The work on one parameter. A strategy can batch the maps of equal workloads."""

    cost: int
    element_count: int
    maps: tuple[tuple[tuple[int, ...], Geometry], ...]
    """The shape and the geometry of each map that uses the parameter."""


class _Load(NamedTuple):
    """The sum of one rank's workloads in a chunk."""

    cost: int
    element_count: int
    rank: int


def create_partitions(
    constraint_set: ConstraintSet, get_layer: Callable[[int, Tensor], Layer]
) -> list[Partition]:
    """`get_layer` returns the layer at an index from its whole parameter.

    Unsharded parameters come first, so that an error in one is raised before any shard is written.
    """
    weights, _, _, p, _, method, _ = constraint_set
    uses: dict[int, list[int]] = {}
    for i, weight in enumerate(weights):
        uses.setdefault(id(weight), []).append(i)
    members: dict[tuple[tuple[ShardAxis, ...], torch.dtype], list[list[int]]] = {}
    workloads = {}
    for indices in uses.values():
        weight = weights[indices[0]]
        members.setdefault((list_shard_axes(weight), weight.dtype), []).append(indices)
        layers = [get_layer(i, torch.empty(weight.shape, device="meta")) for i in indices]
        cost = sum(_estimate_cost(layer, p, method) for layer in layers)
        maps = tuple((tuple(layer.weight.shape), layer.geometry) for layer in layers)
        workloads[indices[0]] = Workload(cost, weight.numel(), maps)
    partitions = []
    for (axes, _), parameters in members.items():
        owners = list(itertools.product(*(range(axis.size) for axis in axes)))
        chunks = []
        assigned = assign_ranks([workloads[x[0]] for x in parameters], len(owners))
        # Unsharded parameters are not copied, so they need no bound on memory.
        for ranks in assigned if axes else [dict.fromkeys(range(len(parameters)), 0)]:
            firsts = {j: parameters[j][0] for j in ranks}
            routes = {i: Route(weights[i].shape, owners[ranks[j]]) for j, i in firsts.items()}
            first_uses = sorted((i, first) for j, first in firsts.items() for i in parameters[j])
            chunks.append(Chunk(routes, dict(first_uses)))
        partitions.append(Partition(axes, chunks))
    return sorted(partitions, key=lambda partition: bool(partition.axes))


def _estimate_cost(layer: Layer, p: Norm, method: str) -> int:
    """Returns a number that is roughly proportional to the time of the layer's projection."""
    element_cost = _READ_COST
    if is_spectral(layer.geometry, p):
        operator = get_operator(layer.geometry, tuple(layer.weight.shape))
        element_cost += operator.outputs
        if operator.is_matrix and method == "nearest":
            element_cost += operator.short_side // _GRAM_ROWS_PER_COST
    return element_cost * layer.weight.numel()


def assign_ranks(workloads: Sequence[Workload], rank_count: int) -> list[dict[int, int]]:
    """Returns, for each chunk, the rank of each of its workloads by index.

    The most costly remaining workload goes to the rank with the lowest cost. Ranks wait for each
    other after each chunk, so each chunk is balanced separately. Equal workloads are in one chunk
    unless they exceed its size.
    """
    classes: dict[Workload, list[int]] = {}
    for i in sorted(range(len(workloads)), key=lambda i: -workloads[i].cost):
        classes.setdefault(workloads[i], []).append(i)
    chunks: list[dict[int, int]] = []
    loads: list[_Load] = []
    for workload, indices in classes.items():
        capacity = rank_count * max(MAX_GATHERED_ELEMENTS // max(workload.element_count, 1), 1)
        for start in range(0, len(indices), capacity):
            members = indices[start : start + capacity]
            if not chunks or not _has_capacity(loads, workload, len(members)):
                chunks.append({})
                loads = [_Load(0, 0, rank) for rank in range(rank_count)]
            chunks[-1].update({i: _add_workload(loads, workload).rank for i in members})
    return chunks


def _add_workload(loads: list[_Load], workload: Workload) -> _Load:
    """Adds `workload` to the smallest load of the heap `loads`. Returns that load from before."""
    cost, element_count, rank = loads[0]
    load = _Load(cost + workload.cost, element_count + workload.element_count, rank)
    return heapq.heapreplace(loads, load)


def _has_capacity(loads: list[_Load], workload: Workload, count: int) -> bool:
    trial, limit = list(loads), max(MAX_GATHERED_ELEMENTS - workload.element_count, 0)
    return all(_add_workload(trial, workload).element_count <= limit for _ in range(count))
