"""Maps a module class to the linear maps that its instances apply."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from .._core.geometry import DENSE, DIAGONAL, Geometry, Layer, Norm
from .._core.layout import get_memory_order
from .._utils.compat import get_buffers, get_parameters


class WeightSpec(NamedTuple):
    """One linear map of a module."""

    name: str
    """This is the name of the parameter in its module."""
    geometry: Geometry = Geometry(DENSE)
    rows: tuple[int, int] | None = None
    """The range of the parameter's outputs that the map has."""
    transposed: bool = False
    """Whether the parameter is stored as `(in, out)`."""
    flattened: bool = False
    """Whether a diagonal map's axes are merged."""
    variance: str | None = None
    """The name of a diagonal map's running variance. Without one, the weight is the gain."""
    label: str = ""
    """The label follows the module's name, if the module has several maps."""
    note: str = ""
    """What the cap does not bound, for `str(constraint)`."""

    @property
    def is_view(self) -> bool:
        return self.rows is not None or self.transposed or self.flattened

    def simplify(self, p: Norm) -> "WeightSpec":
        """A matrix has the singular values of its transpose, so l2 takes it as it is stored."""
        return self._replace(transposed=False) if p == 2 and self.rows is None else self

    def is_stack(self, parameter: Tensor) -> bool:
        """Whether this map is a matrix, but `parameter` has further axes, of unknown meaning."""
        return self.geometry.kind == DENSE and parameter.dim() > 2

    def get_parameter(self, module: nn.Module) -> Tensor:
        return _get_tensor(module, self.name)

    def view_weight(self, parameter: Tensor) -> Tensor:
        weight = parameter
        if self.flattened:
            weight = _flatten_axes(weight)
        if self.transposed:
            weight = weight.T
        return weight if self.rows is None else weight[slice(*self.rows)]

    def get_layer(self, module: nn.Module, parameter: Tensor | None = None) -> Layer:
        """The map's view of the module's parameter, or of a `parameter` in its place."""
        weight = self.view_weight(self.get_parameter(module) if parameter is None else parameter)
        is_diagonal = self.geometry.kind == DIAGONAL
        if self.variance is not None:
            return Layer(weight, self.geometry, _get_tensor(module, self.variance))
        ones = torch.ones(weight.shape, device=weight.device) if is_diagonal else None
        return Layer(weight, self.geometry, ones)

    def is_stored_in(self, module: nn.Module) -> bool:
        """False if a parametrisation, pruning or `weight_norm` computes the weight."""
        return self.name in get_parameters(module) or self.name in get_buffers(module)


def _get_tensor(module: nn.Module, name: str) -> Tensor:
    parameters = get_parameters(module)  # This is much faster than Module.__getattr__.
    return parameters[name] if name in parameters else getattr(module, name)


def _flatten_axes(weight: Tensor) -> Tensor:
    """A view in memory order, since no norm depends on the order of a diagonal's elements."""
    try:
        return weight.permute(get_memory_order(weight)).view(-1)
    except RuntimeError:
        raise ValueError(
            f"a parameter of shape {tuple(weight.shape)} with strides {weight.stride()} cannot be "
            "viewed as a vector: make it contiguous"
        ) from None


def join_names(*names: str) -> str:
    return ".".join(filter(None, names))


def split_rows(spec: WeightSpec, sizes: dict[str, int]) -> list[WeightSpec]:
    """Returns one map for each label in `sizes`, with that many outputs."""
    specs, start = [], 0
    for label, size in sizes.items():
        specs.append(spec._replace(rows=(start, start + size), label=join_names(spec.label, label)))
        start += size
    return specs


class LayerKind(NamedTuple):
    """A family of modules. A plan is rebuilt when one of `attributes` or `tensors` changes."""

    attributes: tuple[str, ...]
    """All that `list_specs` reads, other than tensors."""
    tensors: tuple[str, ...]
    """The tensors that the specs name. If it lacks one, a plan depends on every parameter."""
    list_specs: Callable[[Any], list[WeightSpec]]
    get_skip_reason: Callable[[Any], str] = lambda _: ""
    """Why this instance has no norm, or an empty string."""
    requirement: str = ""
    """What an instance needs in order to have a norm."""
    forward_methods: tuple[str, ...] = ("forward",)
    """A subclass that overrides one of these may not use its weight as it is stored."""
    is_default: bool = True
    """If False, the kind is capped only if a key of `max_norm` names it."""


KINDS: dict[type, LayerKind] = {}
_KINDS_BY_NAME: dict[tuple[str, str], LayerKind] = {}


def register_kind(module_types: Iterable[type[nn.Module]], kind: LayerKind) -> None:
    KINDS.update(dict.fromkeys(module_types, kind))


def register_kind_by_name(module_name: str, class_name: str, kind: LayerKind) -> None:
    """Registers a class of a package that lipkern does not import."""
    _KINDS_BY_NAME[module_name, class_name] = kind


def get_kind(module_type: type) -> LayerKind | None:
    for base in module_type.__mro__:
        if base in KINDS:
            return KINDS[base]
        if kind := _KINDS_BY_NAME.get((base.__module__, base.__name__)):
            return KINDS.setdefault(base, kind)
    return None


def get_final_type(module: object) -> type:
    """Returns the module's class, or the class that a lazy module becomes."""
    is_lazy_class = isinstance(module, LazyModuleMixin) and module.cls_to_become is not None
    return module.cls_to_become if is_lazy_class else type(module)  # type: ignore[attr-defined]


def is_layer(module: object) -> bool:
    return get_kind(get_final_type(module)) is not None


def is_lazy_layer(module: object) -> bool:
    """Whether it becomes usable as a layer only at its first forward pass."""
    return (
        isinstance(module, LazyModuleMixin)
        and is_layer(module)
        and (get_kind(type(module)) is None or module.has_uninitialized_params())  # type: ignore[misc]
    )


def list_specs(module: nn.Module) -> list[WeightSpec]:
    """Returns a module's maps: none if it is not a layer, is lazy, or has to be skipped."""
    kind = get_kind(type(module))
    if kind is None or is_lazy_layer(module) or kind.get_skip_reason(module):
        return []
    return kind.list_specs(module)


def find_forward_override(module: nn.Module, kind: LayerKind) -> type | None:
    """The subclass that replaces the registered class's forward pass, if any."""
    for base in type(module).__mro__:
        if base in KINDS:
            break
        if any(name in vars(base) for name in kind.forward_methods):
            return base
    return None
