"""Convolutions and transposed convolutions."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import nn

from .._core import geometry
from .._core.geometry import Geometry
from .registry import LayerKind, WeightSpec, register_kind

CONV = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)

type AxisOption = Sequence[int] | int


def create_conv_geometry(
    kernel_size: Sequence[int],
    stride: AxisOption = 1,
    dilation: AxisOption = 1,
    padding: AxisOption | str = 0,
    output_padding: AxisOption = 0,
    groups: int = 1,
    padding_mode: str = "zeros",
    transposed: bool = False,
    input_size: tuple[int, ...] | None = None,
) -> Geometry:
    rank = len(kernel_size)
    dilations = _expand_option(dilation, rank)
    if padding == "same":
        totals = [dilations[i] * (operator.index(kernel_size[i]) - 1) for i in range(rank)]
        sides = tuple([(total // 2, total - total // 2) for total in totals])
    else:
        sides = tuple([(n, n) for n in _expand_option(0 if padding == "valid" else padding, rank)])
    return Geometry(
        geometry.CONV_TRANSPOSE if transposed else geometry.CONV,
        operator.index(groups),
        _expand_option(stride, rank),
        dilations,
        sides,
        padding_mode,
        _expand_option(output_padding, rank),
        input_size,
    )


def _expand_option(value: Any, rank: int) -> tuple[int, ...]:
    """As torch reads a convolution's option: a single number applies to every axis."""
    values = value if isinstance(value, (tuple, list)) else (value,)
    return tuple([operator.index(n) for n in values]) * (rank if len(values) == 1 else 1)


_ATTRIBUTES = (
    "kernel_size", "stride", "dilation", "padding", "output_padding", "groups", "padding_mode",
    "transposed",
)  # fmt: skip


def _list_specs(module: nn.Module) -> list[WeightSpec]:
    options = [getattr(module, name) for name in _ATTRIBUTES]
    return [WeightSpec("weight", create_conv_geometry(*options))]


register_kind(
    CONV,
    LayerKind(_ATTRIBUTES, ("weight",), _list_specs, forward_methods=("forward", "_conv_forward")),
)
