"""Turns the functional API's layers, modules or bare weights, into linear maps."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core.errors import LayerValueError, is_integer
from .._core.geometry import DENSE, DIAGONAL, Geometry, Layer, Norm
from .._utils.compat import get_base
from .convolution import create_conv_geometry
from .registry import WeightSpec, get_kind, is_lazy_layer

type LayerLike = nn.Module | Tensor
type InputSize = Sequence[int] | int | None

HOOK_REMEDY = (
    "Remove its hook first, with remove_spectral_norm, remove_weight_norm or prune.remove of "
    "torch.nn.utils"
)


def resolve_layer(source: LayerLike, input_size: InputSize = None, p: Norm = 1) -> Layer:
    if isinstance(source, Tensor):
        layer = Layer(source, _get_bare_geometry(source))
    else:
        spec = _get_spec(source)
        if spec.is_stack(parameter := spec.get_parameter(source)):
            raise create_axes_error(f"{type(source).__name__}.{spec.name}", parameter)
        layer = spec.simplify(p).get_layer(source, parameter)
    if input_size is None or not layer.geometry.is_conv:
        return layer
    size = _check_size(input_size, len(layer.geometry.stride))
    geometry = layer.geometry._replace(input_size=size)
    geometry.get_sizes(layer.weight.shape)  # Raises if the kernel does not fit.
    return Layer(layer.weight, geometry, layer.variance)


def _get_spec(module: nn.Module) -> WeightSpec:
    name = type(module).__name__
    if is_lazy_layer(module):
        raise ValueError(f"{name} has no weight yet: run a forward pass first")
    if (kind := get_kind(type(module))) is None:
        raise TypeError(
            f"expected a layer, such as a linear, convolution or batch-norm module, or a weight "
            f"tensor, got {name}. lipkern.register_layer adds a module class"
        )
    if kind.get_skip_reason(module):
        raise ValueError(f"{name} needs {kind.requirement}")
    specs = kind.list_specs(module)
    if len(specs) != 1:
        raise TypeError(f"{name} has {len(specs)} linear maps: pass each weight, or use Constraint")
    return specs[0]


def _get_bare_geometry(weight: Tensor) -> Geometry:
    if not 2 <= weight.dim() <= 5:
        raise ValueError(f"a bare weight must have 2 to 5 dimensions, got {tuple(weight.shape)}")
    return Geometry(DENSE) if weight.dim() == 2 else create_conv_geometry((1,) * (weight.dim() - 2))


def _check_size(input_size: Sequence[int] | int, rank: int) -> tuple[int, ...]:
    sizes: Any = tuple(input_size) if isinstance(input_size, Iterable) else (input_size,) * rank
    if len(sizes) != rank or not all(is_integer(n, minimum=1) for n in sizes):
        raise ValueError(
            f"input_size must be the {rank} positive spatial size(s) of the convolution's input, "
            f"without batch and channels, got {input_size!r}"
        )
    return tuple([operator.index(n) for n in sizes])


def require_stored_weight(source: LayerLike, index: int) -> None:
    if isinstance(source, Tensor):
        if not (torch.compiler.is_compiling() or get_base(source).is_leaf):
            raise create_computed_weight_error(index)
    elif not (spec := _get_spec(source)).is_stored_in(source):
        raise create_computed_weight_error(index, source, spec.name)


def create_computed_weight_error(
    label: int | str, module: nn.Module | None = None, name: str = ""
) -> LayerValueError:
    remedy = "Pass the parameter itself"
    if module is not None and parametrize.is_parametrized(module, name):
        remedy = (
            "Remove the parametrisation first, with lipkern.nn.remove_spectral_norm(model) or "
            f"torch.nn.utils.parametrize.remove_parametrizations(module, {name!r})"
        )
    elif module is not None:
        remedy = HOOK_REMEDY
    return LayerValueError(
        "the weight",
        label,
        "is computed from other tensors (by a parametrisation, weight_norm, pruning or a copy), "
        f"so a projection of it would be lost. {remedy}",
    )


def create_axes_error(name: str, parameter: Tensor) -> ValueError:
    return ValueError(
        f"the parameter {name!r} has shape {tuple(parameter.shape)}, and lipkern does not know "
        "which of these axes are inputs, outputs or a stack of maps. Describe a convolution kernel "
        "with lipkern.register_layer and Weight(name, convolution={...}). For a stack of (out, in) "
        "matrices, such as experts, map its name to None in max_norm and call "
        "lipkern.project_(list(parameter), max_norm, p) after each step"
    )


def has_plain_map(source: LayerLike) -> bool:
    """Whether its map's tensors are exactly those that its kind lists, as they are stored."""
    if isinstance(source, Tensor):
        return True
    spec, kind = _get_spec(source), get_kind(type(source))
    tensors = (spec.name, spec.variance) if spec.geometry.kind == DIAGONAL else (spec.name,)
    return not spec.is_view and kind is not None and kind.tensors == tensors
