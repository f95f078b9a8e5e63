"""`max_norm`: which key, and so which cap, applies to a map."""

import enum
import fnmatch
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from torch import Tensor, nn

from .._layers.registry import KINDS, get_final_type, get_kind

type MaxNorm = float | Mapping[Any, float | None]
type Key = str | type


def check_cap(cap: Any, name: str = "max_norm") -> float:
    is_number = isinstance(cap, (float, int, numbers.Real)) and not isinstance(cap, bool)
    if not (is_number or (isinstance(cap, Tensor) and cap.numel() == 1)):
        raise TypeError(f"{name} must be a number, got {cap!r}")
    if not float(cap) > 0:
        raise ValueError(f"{name} must be positive, got {cap}")
    return float(cap)


def require_finite_caps(caps: Iterable[float | None]) -> None:
    if math.inf in caps:
        raise ValueError("max_norm must be finite with equality=True, got inf")


def format_names(names: Sequence[str], limit: int = 8) -> str:
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(map(repr, names[:limit])) + rest


def format_key(key: Key) -> str:
    return repr(key) if isinstance(key, str) else key.__name__


def _includes_layers(key: type) -> bool:
    return get_kind(key) is not None or any(issubclass(registered, key) for registered in KINDS)


class Caps:
    """A validated `max_norm`. A single number is the key `nn.Module`."""

    def __init__(self, max_norm: MaxNorm) -> None:
        self.by_key: dict[Key, float | None] = {}
        self._given: float | dict[Any, float | None]
        if type(max_norm) is float or not isinstance(max_norm, Mapping):
            self._given = self.by_key[nn.Module] = check_cap(max_norm)
            return
        self._given = {
            key: None if cap is None else check_cap(cap, f"max_norm[{key!r}]")
            for key, cap in max_norm.items()
        }
        for key, cap in self._given.items():
            self._add_key(key, cap)

    @property
    def max_norm(self) -> MaxNorm:
        return self._given if isinstance(self._given, float) else MappingProxyType(self._given)

    def _add_key(self, key: Any, cap: float | None) -> None:
        if isinstance(key, tuple):
            for member in key:
                self._add_key(member, cap)
            return
        if not (isinstance(key, str) or (isinstance(key, type) and issubclass(key, nn.Module))):
            raise TypeError(f"max_norm's keys must be module classes or names, got {key!r}")
        if isinstance(key, type) and cap is not None and not _includes_layers(key):
            raise TypeError(
                f"{key.__name__} cannot be capped, since lipkern does not know its weights: "
                "describe them with lipkern.register_layer, or use their names as keys"
            )
        self.by_key[key] = cap

    def has_keys_of(self, other: "Caps") -> bool:
        """Whether both select the same maps by the same keys, in any model."""
        first, second = ([(k, cap is None) for k, cap in x.by_key.items()] for x in (self, other))
        return first == second

    def get_tightest(self, keys: Iterable[Key]) -> float:
        return min(map(self.by_key.__getitem__, keys))  # type: ignore[type-var, return-value]


class Tier(enum.IntEnum):
    """What a name belongs to. A pattern applies to the first tier in which it matches a name."""

    DEFAULT = 0
    """A layer that a single number caps, or one of its maps."""
    OPTIONAL = 1
    """An embedding or a normalisation's gain."""
    PARAMETER = 2
    OWNER = 3
    """The module of a parameter that is not one of its maps. Only a None applies through it."""


type Name = tuple[str, Tier]


class KeyMatcher:
    """The keys of `caps` in one model. Raises if a name or pattern matches none of its `names`."""

    def __init__(self, caps: Caps, names: Iterable[Name]) -> None:
        self._caps = caps.by_key
        tiers: dict[Tier, dict[str, None]] = {tier: {} for tier in Tier}
        for name, tier in names:
            tiers[tier][name] = None
        self._patterns: dict[str, Sequence[Tier]] = {}
        for key, cap in reversed(self._caps.items()):
            if not isinstance(key, str):
                continue
            modules = [Tier.DEFAULT, Tier.OPTIONAL]
            choices = [[*modules, Tier.OWNER]] if cap is None else [[tier] for tier in modules]
            choices.append([Tier.PARAMETER])
            if any(key in tiers[tier] for choice in choices for tier in choice):
                continue
            for choice in choices:
                if any(fnmatch.fnmatchcase(name, key) for tier in choice for name in tiers[tier]):
                    self._patterns[key] = choice
                    break
            else:
                raise ValueError(
                    f"max_norm's key {key!r} matches no layer; {_get_hint(key, tiers)}"
                )

    def find_key(self, names: Sequence[Name], module: nn.Module) -> Key | None:
        """`names` are those of one map, the most specific first and the module's last."""
        for name, tier in names:
            if name in self._caps and (tier != Tier.OWNER or self._caps[name] is None):
                return name
        for key, tiers in self._patterns.items():
            if any(tier in tiers and fnmatch.fnmatchcase(name, key) for name, tier in names):
                return key
        tier = names[-1][1]
        for base in get_final_type(module).__mro__:
            if base in self._caps:
                is_reached = tier == Tier.DEFAULT or (tier == Tier.OPTIONAL and get_kind(base))
                return base if is_reached or self._caps[base] is None else None
        return None


def _get_hint(key: str, tiers: Mapping[Tier, Mapping[str, None]]) -> str:
    layers = [x for x in (*tiers[Tier.DEFAULT], *tiers[Tier.OPTIONAL]) if not x.endswith(".")]
    if any(name.startswith(f"{key}.") for name in layers):
        return f"for the layers inside it, use '{key}.*'"
    if parameters := [name for name in tiers[Tier.PARAMETER] if name.startswith(f"{key}.")]:
        return f"its parameters can be named: {format_names(parameters)}"
    return f"the layers are {format_names(layers)}"
