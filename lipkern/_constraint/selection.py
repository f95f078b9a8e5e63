"""Finds a model's linear maps, and gives each its keys or the reason why it is not capped."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._layers.custom import create_parameter_spec
from .._layers.registry import (
    WeightSpec,
    find_forward_override,
    get_final_type,
    get_kind,
    is_lazy_layer,
    join_names,
    list_specs,
)
from .._layers.resolution import create_axes_error, create_computed_weight_error
from .._utils.compat import get_children, get_parameters, unwrap_module
from .caps import Caps, Key, KeyMatcher, Name, Tier, format_key
from .ties import Ties


class CappedMap(NamedTuple):
    name: str
    module: nn.Module
    spec: WeightSpec
    keys: tuple[Key, ...]
    """There is one key for each of the module's names. The tightest cap applies."""


class Selection(NamedTuple):
    modules: list[tuple[str, nn.Module]]
    capped: list[CappedMap]
    """It includes frozen layers, since they may be unfrozen."""
    skipped: dict[str, tuple[nn.Module, str]]
    """Every other parameter that is not a bias, with the reason."""
    unknown: dict[str, int]
    """The weights of unknown module types that no key excludes, with their numbers of axes."""
    tied: list[str]
    """The layers that only their tie to an embedding or a gain excludes."""
    has_unlisted_tensors: bool
    """Whether it depends on more than the tensors that the modules' kinds list, as they are."""


class _Candidate(NamedTuple):
    """A map or another parameter, under one of its module's names."""

    module: nn.Module
    spec: WeightSpec | None
    """None stands for a whole layer that has no maps: it is lazy, or has a reason to be skipped."""
    names: list[Name]
    """The map's name is the first, and the parameter's and the module's are the last two."""

    @property
    def tier(self) -> Tier:
        return self.names[-1][1]

    @property
    def identity(self) -> tuple[nn.Module, WeightSpec | None]:
        return self.module, self.spec

    def find_parameter(self) -> Tensor | None:
        parameter: Any = self.spec and get_parameters(self.module).get(self.spec.name)
        return None if nn.parameter.is_lazy(parameter) else parameter


def _iterate_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    module = unwrap_module(module)
    yield name, module
    for child_name, child in get_children(module).items():
        if child is not None and child_name != "parametrizations":
            yield from _iterate_modules(child, join_names(name, child_name))


def _iterate_candidates(name: str, module: nn.Module) -> Iterator[_Candidate]:
    specs = list_specs(module)
    if kind := get_kind(get_final_type(module)):
        tier = Tier.DEFAULT if kind.is_default else Tier.OPTIONAL
        if not specs:
            yield _Candidate(module, None, [(name, tier)])
        for spec in specs:
            names = [(join_names(name, spec.label), tier)]
            if spec.label.startswith(spec.name):  # "*weight*" is about parameters in any model.
                block = spec.label.removeprefix(spec.name).lstrip(".")
                names = [(names[0][0], Tier.PARAMETER), (f"{name}.{block}".lstrip("."), tier)]
            names += (join_names(name, spec.name), Tier.PARAMETER), (name, tier)
            yield _Candidate(module, spec, names)
    described = {spec.name for spec in specs}
    for attribute, parameter in get_parameters(module).items():
        if parameter is None or attribute in described:
            continue
        is_lazy = nn.parameter.is_lazy(parameter)
        spec = WeightSpec(attribute) if is_lazy else create_parameter_spec(attribute, parameter)
        names = [(join_names(name, attribute), Tier.PARAMETER), (name, Tier.OWNER)]
        yield _Candidate(module, spec, names)


def _get_skip_reason(candidate: _Candidate, key: Key) -> str:
    """Returns why a candidate with a cap is skipped, or "". Raises if capping it is unsafe."""
    (module, spec, names), name = candidate, candidate.names[-1][0]
    kind = get_kind(type(module))
    if is_lazy_layer(module) or (
        candidate.tier == Tier.OWNER and candidate.find_parameter() is None
    ):
        raise ValueError(f"layer {name!r} is still lazy: run a forward pass first")
    if spec and (parameter := candidate.find_parameter()) is not None and spec.is_stack(parameter):
        if parameter.requires_grad:
            raise create_axes_error(names[-2][0], parameter)
        return "frozen"
    if kind is None or candidate.tier == Tier.OWNER:
        return ""
    if spec is None:
        return kind.get_skip_reason(module) or "no weights"
    error: ValueError | None = None
    subclass = find_forward_override(module, kind)
    if not spec.is_stored_in(module):
        error = create_computed_weight_error(names[0][0], module, spec.name)
    elif subclass and isinstance(key, type) and not issubclass(key, subclass):
        error = ValueError(
            f"layer {name!r} is a {subclass.__name__}, whose own forward may not use its "
            f"weight as it is stored. If it does, add {subclass.__name__} or {name!r} to "
            "max_norm with a cap; to leave it alone, add it with None"
        )
    if error and any(parameter.requires_grad for parameter in module.parameters()):
        raise error
    return "frozen" if error else ""


def select_layers(model: nn.Module, caps: Caps) -> Selection:
    modules = list(_iterate_modules(model))
    candidates = [each for pair in modules for each in _iterate_candidates(*pair)]
    matcher = KeyMatcher(caps, (name for each in candidates for name in each.names))
    optional = Ties((x.find_parameter(), x) for x in candidates if x.tier == Tier.OPTIONAL)

    capped: dict[object, CappedMap] = {}
    rest: list[tuple[_Candidate, Key | None, str]] = []
    tied_names = []
    for each in candidates:
        key, reason = matcher.find_key(each.names, each.module), ""
        if key is None or caps.by_key[key] is None:
            reason = "its cap is None" if key is not None else ""
        elif key is nn.Module and (tied := optional.find(each.find_parameter())):
            reason = f"tied to {tied.names[0][0]!r}, which no key names"
            tied_names.append(each.names[0][0])
        elif not (reason := _get_skip_reason(each, key)) and each.spec:
            first = capped.get(
                each.identity, CappedMap(each.names[0][0], each.module, each.spec, ())
            )
            capped[each.identity] = first._replace(keys=(*first.keys, key))
            continue
        rest.append((each, key, reason))
    is_unlisted = not all(map(_is_listed_by_kind, capped.values()))
    # Whether a skipped layer stays frozen depends on parameters that its kind does not list.
    is_unlisted |= any(reason == "frozen" for _, _, reason in rest)
    explained = _explain_skipped(rest, capped, caps)
    return Selection(modules, list(capped.values()), *explained, tied_names, is_unlisted)


def _is_listed_by_kind(capped: CappedMap) -> bool:
    kind = get_kind(type(capped.module))
    return kind is not None and capped.spec.name in kind.tensors and not capped.spec.is_view


def _explain_skipped(
    rest: list[tuple[_Candidate, Key | None, str]], capped: dict[object, CappedMap], caps: Caps
) -> tuple[dict[str, tuple[nn.Module, str]], dict[str, int]]:
    """Returns `Selection.skipped` and `Selection.unknown`."""
    ties = Ties((each.spec.get_parameter(each.module), each) for each in capped.values())
    skipped: dict[object, tuple[str, nn.Module, str]] = {}
    unknown = {}
    for each, key, reason in rest:
        (module, spec, names), parameter = each, each.find_parameter()
        tied = capped.get(each.identity) or ties.find(parameter)
        if tied and tied.module is module and each.identity not in capped:
            tied = None  # The capped map is another block of the same parameter.
        is_trainable = parameter is not None and parameter.requires_grad
        if tied and is_trainable and key is not None and caps.by_key[key] is None:
            raise ValueError(
                f"{names[-1][0]!r} and {tied.name!r} share a weight, but max_norm's key "
                f"{format_key(key)} maps to None and {format_key(tied.keys[0])} to a cap. "
                f"Map {tied.name!r} to None too, or remove the key {format_key(key)}"
            )
        if each.identity in capped or not _is_reported(each, key, parameter):
            continue
        name = names[0][0] if spec is None or spec.rows else names[-2][0]
        if parameter is not None and not is_trainable:
            reason = "frozen"
        elif tied:
            reason = f"none: capped through its tie to {tied.name!r}"
        elif not reason and each.tier == Tier.OWNER and parameter is not None:
            kind = get_kind(type(module))
            reason = kind.get_skip_reason(module) if kind else "unknown module type"
            if kind is None and parameter.dim() >= 2:
                unknown[name] = parameter.dim()
        reason = reason or ("no key matches" if each.tier == Tier.DEFAULT else "no key names it")
        skipped.setdefault(each.identity, (name, module, reason))
    return {name: (module, reason) for name, module, reason in skipped.values()}, unknown


def _is_reported(candidate: _Candidate, key: Key | None, parameter: Tensor | None) -> bool:
    """Returns False for a bias, and for a layer without maps that has no key or has a weight."""
    if candidate.spec is None:
        return key is not None and get_parameters(candidate.module).get("weight") is None
    name = candidate.spec.name
    is_vector = parameter is None or parameter.dim() <= 1 or name in ("bias_k", "bias_v")
    return not (candidate.tier == Tier.OWNER and "bias" in name and is_vector)
