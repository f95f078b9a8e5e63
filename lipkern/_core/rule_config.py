"""The validated options of one parameter group, under torch's names."""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from .errors import check_flag
from .layout import FLOAT_DTYPES


class Range(NamedTuple):
    """A closed interval, and its description in errors."""

    low: float
    high: float
    description: str


_MAX_FLOAT = math.nextafter(math.inf, 0)
FINITE = Range(-_MAX_FLOAT, _MAX_FLOAT, "finite")
NON_NEGATIVE = Range(0, _MAX_FLOAT, "finite and not negative")
POSITIVE = Range(math.nextafter(0, 1), _MAX_FLOAT, "finite and positive")
UNIT_INTERVAL = Range(0, 1, "in [0, 1]")
BELOW_ONE = Range(0, math.nextafter(1, 0), "in [0, 1)")


def check_number(name: str, value: Any, allowed: Range) -> float:
    if type(value) is not float:
        if isinstance(value, Tensor) and value.numel() != 1:
            raise ValueError(f"{name} must have 1 element, got shape {tuple(value.shape)}")
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"{name} must be a number or a tensor, got {value!r}")
        value = float(value.detach() if isinstance(value, Tensor) else value)
    if not allowed.low <= value <= allowed.high:
        raise ValueError(f"{name} must be {allowed.description}, got {value}")
    return value


def _check_scalar(name: str, value: Any, allowed: Range) -> float | Tensor:
    """A tensor on a GPU is left for the kernel to read, since reading it here would synchronise."""
    if type(value) is not float and isinstance(value, Tensor):
        if value.dtype not in FLOAT_DTYPES or value.layout != torch.strided:
            raise TypeError(f"{name} must be a dense floating-point tensor, got {value.dtype}")
        if not value.is_cpu:
            return value
    return check_number(name, value, allowed)


def _check_seed(seed: Any) -> int:
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an int or None, got {seed!r}")
    if not -(2**63) <= (seed := operator.index(seed)) < 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return seed


def number(allowed: Range, label: str = "") -> Any:
    """Declares a numeric option. A field that is declared without this is a flag."""
    return dataclasses.field(metadata={"allowed": allowed, "label": label})


RULES: dict[str, type["RuleConfig"]] = {}


@dataclasses.dataclass(kw_only=True)
class RuleConfig:
    """A subclass adds its options, its state and its update in plain PyTorch.

    The kernels run it if csrc/common/step.h lists a rule of the same name.
    """

    rule: ClassVar[str]
    noise_option: ClassVar[str] = "sigma"
    """The group's key for `noise_level`."""
    residual_name: ClassVar[str | None] = None
    """The name of a further buffer, which holds a 16-bit parameter's rounding error."""

    lr: float | Tensor
    noise_level: float | Tensor
    seed: int | None
    weight_decay: float = number(NON_NEGATIVE)
    noise_eps: float = number(NON_NEGATIVE)
    maximize: bool
    decoupled_weight_decay: bool

    def __init_subclass__(cls) -> None:
        if "rule" in vars(cls):
            RULES[cls.rule] = cls
        _list_options.cache_clear()

    @property
    def state_names(self) -> list[str]:
        """torch's names for a parameter's buffers, in the order of the kernel's slots."""
        raise NotImplementedError

    def list_state_names(self, param: Tensor) -> list[str]:
        has_residual = self.residual_name is not None and param.itemsize == 2
        return [*self.state_names, *[self.residual_name or ""] * has_residual]

    def update(
        self, theta: Tensor, grad: Tensor, state: Mapping[str, Tensor], step: int, xi: Any
    ) -> Tensor:
        """Advances `state`, and returns the new parameter. `xi` is standard normal, or 0."""
        lr = float(self.lr)
        direction, preconditioner = self.precondition(grad, state, step)
        theta = theta - lr * direction
        if not isinstance(xi, Tensor):
            return theta
        return theta + float(self.noise_level) * (lr * preconditioner) ** 0.5 * xi

    def precondition(
        self, grad: Tensor, state: Mapping[str, Tensor], step: Any
    ) -> tuple[Tensor, Tensor | float]:
        """Advances `state`. Returns the update's direction, and the noise's preconditioner."""
        raise NotImplementedError

    def get_initial_config(self) -> Self:
        """The options of the step that creates a buffer after the parameter's first step."""
        return self

    @classmethod
    def check_flags(cls, group: Mapping[str, Any]) -> None:
        """Checks the rule's flags and torch's, for which None means False."""
        names = [name for name, allowed, _ in _list_options(cls.rule) if allowed is None]
        for name in (*names, "foreach", "fused", "capturable", "differentiable"):
            if group.get(name) is not None:
                check_flag(name, group[name])

    @classmethod
    def from_group(cls, group: Mapping[str, Any]) -> Self:
        values: dict[str, Any] = {
            name: bool(group.get(name))
            if allowed is None
            else check_number(label, group[name], allowed)
            for name, allowed, label in _list_options(cls.rule)
        }
        seed = group["seed"]
        return cls(
            lr=_check_scalar("lr", group["lr"], FINITE),
            noise_level=_check_scalar(cls.noise_option, group[cls.noise_option], NON_NEGATIVE),
            seed=None if seed is None else _check_seed(seed),
            **values,
        )

    def list_options(self) -> list[float]:
        """The fields after `seed`, as the op takes them."""
        return [float(getattr(self, name)) for name, _, _ in _list_options(self.rule)]

    @classmethod
    def from_lists(
        cls, options: list[float], lrs: list[Tensor], sigmas: list[Tensor], seeds: list[int]
    ) -> list[Self]:
        """Each group's config, from the op's arguments."""
        names = [name for name, _, _ in _list_options(cls.rule)]
        if not len(lrs) == len(sigmas) == len(seeds) == len(options) / len(names):
            raise ValueError(f"each group needs one lr, sigma and seed, and the options {names}")
        values = iter(options)
        return [
            cls.from_group(
                dict(zip(names, values, strict=False), lr=lr, seed=seed) | {cls.noise_option: sigma}
            )
            for lr, sigma, seed in zip(lrs, sigmas, seeds, strict=True)
        ]


@functools.cache
def _list_options(rule: str) -> Sequence[tuple[str, Range | None, str]]:
    return [
        (field.name, field.metadata.get("allowed"), field.metadata.get("label") or field.name)
        for field in dataclasses.fields(RULES[rule])
        if field.name not in ("lr", "noise_level", "seed")
    ]


def average_square_(average: Tensor, value: Tensor, decay: float) -> Tensor:
    return average.mul_(decay).addcmul_(value, value, value=1 - decay)
