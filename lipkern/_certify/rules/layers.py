"""Rules that recognise dense layers, convolutions, batch norm and registered modules."""

import math

import torch
from torch import Tensor

from ..._core.geometry import CONV, DENSE, DIAGONAL, Geometry, Layer
from ..._layers.convolution import create_conv_geometry
from ..graph import NoBoundError, Step
from ..registry import MONOTONE_ACTIVATIONS, RegisteredCall
from ..weights import compute_max_abs
from .arithmetic import PRODUCT_ERROR
from .base import Affine, Gains, get_only_operand


def _get_source(step: Step, name: str | None = None) -> Step:
    source = get_only_operand(step, name)
    for key, value in step.args.items():
        if isinstance(value, Tensor) and not math.isfinite(compute_max_abs(value)):
            raise NoBoundError(f"its {key} contains infinity")
    return source


def bound_registered(step: Step, p: float) -> Gains:
    assert isinstance(step.op, RegisteredCall)
    min_slope = 0.0 if type(step.op.module) in MONOTONE_ACTIVATIONS else None
    return Gains([(get_only_operand(step), step.op.get_bound(p))], min_slope=min_slope)


def parse_linear(step: Step, p: float) -> Affine:
    weight = step.args["weight"]
    source = _get_source(step)
    channels_first = len(step.shape) == weight.dim() == 2
    layer = Layer(torch.atleast_2d(weight), Geometry(DENSE))
    return Affine(source, layer, channels_first, -1 if weight.dim() == 2 else None)


def parse_matmul(step: Step, p: float) -> Affine:
    names = [name for name, value in step.args.items() if isinstance(value, (Step, Tensor))]
    left, right = names[-2:]
    if all(isinstance(step.args[name], Step) for name in (left, right)):
        raise NoBoundError(PRODUCT_ERROR)
    matrix_is_right = isinstance(step.args[left], Step)
    source = _get_source(step, left if matrix_is_right else right)
    matrix = step.args[right if matrix_is_right else left]
    if matrix.dim() > 2:
        raise NoBoundError("a batch of constant matrices has no rule")
    weight = torch.atleast_2d(matrix.t() if matrix_is_right else matrix)
    if step.args.get("alpha", 1) != 1:
        weight = weight.double() * step.args["alpha"]
    channels_first = matrix_is_right and len(step.shape) == matrix.dim() == 2
    acts_on_last_axis = matrix_is_right or len(source.shape) == 1
    axis = None if matrix.dim() < 2 else -1 if acts_on_last_axis else -2
    return Affine(source, Layer(weight, Geometry(DENSE)), channels_first, axis)


def parse_convolution(step: Step, p: float) -> Affine:
    source, weight = _get_source(step), step.args["weight"]
    rank = weight.dim() - 2
    args = step.args
    geometry = create_conv_geometry(
        weight.shape[2:],
        args["stride"],
        args["dilation"],
        args["padding"],
        args.get("output_padding", 0),
        args["groups"],
        padding_mode="zeros",
        transposed=args.get("transposed", "transpose" in step.name),
        input_size=tuple(source.shape[-rank:]),
    )
    if _is_padding_mode(source, step, geometry):
        pad, source = source, get_only_operand(source)
        sides = pad.args["pad"]
        geometry = geometry._replace(
            padding=tuple(zip(sides[-2::-2], sides[::-2], strict=True)),
            padding_mode=pad.args["mode"],
            input_size=tuple(source.shape[-rank:]),
        )
    return Affine(source, Layer(weight, geometry), len(step.shape) == weight.dim(), -1 - rank)


def _is_padding_mode(pad: Step, conv: Step, geometry: Geometry) -> bool:
    """A module's `padding_mode` is traced as a separate padding, but belongs to the layer."""
    return (
        pad.name == "pad"
        and pad.location == conv.location
        and pad.args["mode"] != "constant"
        and len(pad.args["pad"]) == 2 * len(geometry.padding)
        and min(pad.args["pad"]) >= 0
        and geometry.kind == CONV
        and not any(map(any, geometry.padding))
    )


def parse_batch_norm(step: Step, p: float) -> Affine:
    assert not step.args.get("training")  # functionalize_program gives that another name
    source, gamma = _get_source(step), step.args["weight"]
    variance = step.args["running_var"].double() + step.args["eps"]
    if (variance <= 0).any():
        raise NoBoundError("running_var + eps must be positive")
    channel_scales = (1 if gamma is None else gamma) / variance.sqrt()
    return Affine(source, Layer(channel_scales, Geometry(DIAGONAL)), False, 1 - len(step.shape))
