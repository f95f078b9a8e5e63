"""Moves the rows of sharded tensors to one rank each, and back, with one all-to-all an axis."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from .ranks import exchange_tensors
from .shards import ShardAxis, split_rows


class Route(NamedTuple):
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    owner: tuple[int, ...]
    """The position, along each axis, of the rank that receives the whole tensor."""


def gather_to_owners(
    parts: dict[int, Tensor], routes: dict[int, Route], axes: Sequence[ShardAxis], like: Tensor
) -> dict[int, Tensor]:
    """Returns the whole tensors that this rank owns. All have the dtype and device of `like`.

    The inner axes run first. After them, a rank holds its rows along the outer axis of each tensor
    whose owner has the same inner positions.
    """
    if not axes:
        return parts
    axis = axes[0]
    parts = gather_to_owners(parts, _get_inner_routes(routes, axis), axes[1:], like)
    outgoing = [[x for i, x in parts.items() if routes[i].owner[0] == j] for j in range(axis.size)]
    owned = [i for i in parts if routes[i].owner[0] == axis.position]
    shapes = [[_get_part_shape(routes[i], axis, j) for i in owned] for j in range(axis.size)]
    incoming = exchange_tensors(outgoing, shapes, axis.group, axis.positions, like)
    return {i: torch.cat(rows) for i, *rows in zip(owned, *incoming, strict=True)}


def scatter_from_owners(
    wholes: dict[int, Tensor], routes: dict[int, Route], axes: Sequence[ShardAxis], like: Tensor
) -> dict[int, Tensor]:
    """The inverse of `gather_to_owners`. It returns this rank's rows of every tensor."""
    if not axes:
        return wholes
    axis, inner_positions = axes[0], tuple(x.position for x in axes[1:])
    senders: list[list[int]] = [[] for _ in range(axis.size)]
    for i, route in routes.items():
        if route.owner[1:] == inner_positions:
            senders[route.owner[0]].append(i)
    outgoing = [
        [
            wholes[i].narrow(0, *split_rows(len(wholes[i]), axis.size, j))
            for i in senders[axis.position]
        ]
        for j in range(axis.size)
    ]
    inner_routes = _get_inner_routes(routes, axis)
    shapes = [[inner_routes[i].shape for i in indices] for indices in senders]
    incoming = exchange_tensors(outgoing, shapes, axis.group, axis.positions, like)
    parts = dict(zip(chain(*senders), chain(*incoming), strict=True))
    return scatter_from_owners(parts, inner_routes, axes[1:], like)


def _get_part_shape(route: Route, axis: ShardAxis, position: int) -> tuple[int, ...]:
    return split_rows(route.shape[0], axis.size, position)[1], *route.shape[1:]


def _get_inner_routes(routes: dict[int, Route], axis: ShardAxis) -> dict[int, Route]:
    """The routes of this rank's rows along `axis`, which the remaining axes divide."""
    return {
        i: Route(_get_part_shape(route, axis, axis.position), route.owner[1:])
        for i, route in routes.items()
    }
