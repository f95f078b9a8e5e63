"""Weights that no built-in kind describes: a user's own classes, and single parameters."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, KeysView, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._core.errors import check_flag, is_integer
from .._core.geometry import DIAGONAL, PADDING_MODES, Geometry
from .._utils.compat import get_parameters
from .convolution import create_conv_geometry
from .registry import LayerKind, WeightSpec, register_kind, split_rows

_CONVOLUTION_OPTIONS = list(inspect.signature(create_conv_geometry).parameters)[1:-2]


@dataclasses.dataclass(frozen=True)
class Weight:
    """How a parameter of a module acts: a matrix `(out, in)`, or a vector of gains.

    Args:
        name: The parameter's name in its module.
        transposed: The matrix is stored as `(in, out)`, or the convolution is transposed.
        blocks: Splits a matrix's outputs into separately capped maps: labels of equal parts, or a
            mapping from each label to its number of outputs.
        convolution: The parameter is a kernel, with these options of `nn.Conv2d`: `stride`,
            `dilation`, `padding`, `output_padding`, `groups` and `padding_mode`.
    """

    name: str
    _: dataclasses.KW_ONLY
    transposed: bool = False
    blocks: Sequence[str] | Mapping[str, int] = ()
    convolution: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a Weight's name must be a str, got {type(self.name).__name__}")
        check_flag("transposed", self.transposed)
        _check_blocks(self.blocks)
        if self.convolution is not None:
            _check_convolution(self.convolution, self.transposed)
            if self.blocks:
                raise ValueError(
                    "blocks need a matrix, so they cannot be combined with convolution"
                )


def _check_blocks(blocks: Any) -> None:
    is_ordered = isinstance(blocks, (Sequence, Mapping, KeysView)) and not isinstance(blocks, str)
    has_labels = is_ordered and all(isinstance(label, str) and label for label in blocks)
    if not has_labels or len(set(blocks)) != len(blocks):
        raise ValueError(
            "blocks must be a sequence of distinct labels (non-empty strings), or a mapping from "
            f"labels to sizes, got {blocks!r}"
        )
    if isinstance(blocks, Mapping) and not all(is_integer(n, minimum=1) for n in blocks.values()):
        raise ValueError(f"the sizes in blocks must be positive integers, got {blocks!r}")


def _check_convolution(options: Any, transposed: bool) -> None:
    if not isinstance(options, Mapping):
        raise TypeError(f"convolution must be a mapping of options or None, got {options!r}")
    for name, value in options.items():
        if name not in _CONVOLUTION_OPTIONS:
            raise ValueError(f"convolution takes {_CONVOLUTION_OPTIONS}, got {name!r}")
        if name == "padding_mode":  # As in torch, a transposed convolution has only zeros.
            modes = PADDING_MODES[:1] if transposed else PADDING_MODES
            is_valid, expected = value in modes, f"one of {modes}"
        elif name == "padding" and isinstance(value, str):
            is_valid, expected = value in ("same", "valid"), "integers, 'same' or 'valid'"
        else:
            minimum = 0 if name.endswith("padding") else 1
            values = value if isinstance(value, (tuple, list)) and name != "groups" else [value]
            is_valid = bool(values) and all(is_integer(n, minimum) for n in values)
            expected = f"an integer of at least {minimum}"
            expected += "" if name == "groups" else ", or one for each axis"
        if not is_valid:
            raise ValueError(f"convolution[{name!r}] must be {expected}, got {value!r}")


type Weights = Sequence[str | Weight] | str | Weight


def register_layer(
    module_type: type[nn.Module], weights: Weights | Callable[[Any], Weights]
) -> None:
    """Makes a module class and its subclasses layers, which constraints cap as they do `nn.Linear`.

    `weights` has a `Weight` or a name for each parameter that is a linear map, or is a function
    that returns these for an instance.

    >>> import torch, lipkern
    >>> class Gated(nn.Module):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.packed = nn.Parameter(torch.ones(4, 3))
    >>> register_layer(Gated, Weight("packed", blocks=("gate", "value")))
    >>> lipkern.Constraint(Gated(), 1.0, p=1).norms()
    {'gate': 2.0, 'value': 2.0}
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"module_type must be a subclass of nn.Module, got {module_type!r}")
    if not callable(weights):
        weights = _list_weights(weights)
    register_kind([module_type], LayerKind((), (), functools.partial(_list_specs, weights)))


def _list_weights(weights: Weights) -> list[Weight]:
    given: Any = weights if isinstance(weights, (list, tuple)) else [weights]
    if not all(isinstance(x, (str, Weight)) for x in given):
        raise TypeError(f"weights must be parameter names or Weights, got {weights!r}")
    listed = [x if isinstance(x, Weight) else Weight(x) for x in given]
    if len({weight.name for weight in listed}) != len(listed):
        raise ValueError(f"weights names a parameter twice: {[x.name for x in listed]}")
    return listed


def _list_specs(given: Weights | Callable[[Any], Weights], module: Any) -> list[WeightSpec]:
    weights, specs = _list_weights(given(module) if callable(given) else given), []
    for weight in weights:
        owner = f"{type(module).__name__}.{weight.name}"
        parameter = get_parameters(module).get(weight.name)
        if parametrize.is_parametrized(module, weight.name):  # Computing it may have side effects.
            parameter = getattr(module.parametrizations[weight.name], "original", None)
        if parameter is None:  # An optional parameter stays None.
            parameter = getattr(module, weight.name, ...)
        if parameter is None:
            continue
        if not isinstance(parameter, Tensor):
            raise ValueError(f"register_layer was given {owner}, which is not a parameter")
        spec = _create_spec(weight, parameter, owner)
        spec = spec._replace(label=weight.name if len(weights) > 1 else "")
        specs += split_rows(spec, _count_block_rows(weight, parameter, owner)) or [spec]
    return specs


def _create_spec(weight: Weight, parameter: Tensor, owner: str) -> WeightSpec:
    if weight.convolution is not None and 3 <= parameter.dim() <= 5:
        rank, values = parameter.dim() - 2, weight.convolution.values()
        if any(isinstance(x, (tuple, list)) and len(x) not in (1, rank) for x in values):
            raise ValueError(f"{owner} has {rank} spatial axes, which does not fit {weight}")
        options = {**weight.convolution, "transposed": weight.transposed}
        return WeightSpec(weight.name, create_conv_geometry(parameter.shape[2:], **options))
    is_gain = parameter.dim() < 2 and not (weight.blocks or weight.transposed)
    if weight.convolution is not None or not (parameter.dim() == 2 or is_gain):
        raise ValueError(
            f"{owner} has shape {tuple(parameter.shape)}, which does not fit {weight}: blocks need "
            "a matrix, and exactly the weights of 3 to 5 dimensions need convolution={...}"
        )
    return create_parameter_spec(weight.name, parameter)._replace(transposed=weight.transposed)


def _count_block_rows(weight: Weight, parameter: Tensor, owner: str) -> dict[str, int]:
    if not (blocks := weight.blocks):
        return {}
    total = parameter.shape[weight.transposed]
    sizes = (
        dict(blocks) if isinstance(blocks, Mapping) else dict.fromkeys(blocks, total // len(blocks))
    )
    if sum(sizes.values()) != total or min(sizes.values()) < 1:
        raise ValueError(f"{owner} has {total} outputs, which do not split into blocks={blocks}")
    return sizes


def create_parameter_spec(name: str, parameter: Tensor) -> WeightSpec:
    """A scalar or a vector is a diagonal map, and any other parameter must be a matrix."""
    if parameter.dim() < 2:
        return WeightSpec(name, Geometry(DIAGONAL), flattened=parameter.dim() == 0, label=name)
    return WeightSpec(name, label=name)
