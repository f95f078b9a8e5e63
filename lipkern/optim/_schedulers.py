"""Schedulers for an optimiser's `sigma` and a sampler's `temperature`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim import Optimizer

from .._core.errors import is_integer
from .._core.rule_config import NON_NEGATIVE, check_number


class _Scheduler:
    _option: ClassVar[str]
    _initial_key: ClassVar[str]
    _optimizer_names: ClassVar[str]
    """The optimisers that have the option."""

    def __init__(
        self,
        optimizer: Optimizer,
        fn: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        groups = getattr(optimizer, "param_groups", None)
        if groups is None or any(self._option not in group for group in groups):
            raise TypeError(
                f"optimizer must be {self._optimizer_names}, but {type(optimizer).__name__} has no "
                f"{self._option}"
            )
        if not callable(fn) and not (isinstance(fn, Sequence) and all(map(callable, fn))):
            raise TypeError(f"fn must be a function or a sequence of functions, got {fn!r}")
        if not callable(fn) and len(fn) != len(groups):
            raise ValueError(f"fn must be one function or {len(groups)}, got {len(fn)}")
        if not is_integer(last_epoch, -1):
            raise ValueError(f"last_epoch must be an integer of at least -1, got {last_epoch!r}")
        self.optimizer, self.fn = optimizer, fn
        self._set_epoch(last_epoch + 1)

    def step(self) -> None:
        self._set_epoch(self.last_epoch + 1)

    def _list_values(self) -> list[float]:
        return [float(group[self._option]) for group in self.optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        initial = [group.get(self._initial_key) for group in self.optimizer.param_groups]
        return {"last_epoch": self.last_epoch, f"{self._initial_key}s": initial}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        groups, initial = self.optimizer.param_groups, state_dict[f"{self._initial_key}s"]
        if len(initial) != len(groups):
            raise ValueError(f"the state is for {len(initial)} groups, but there are {len(groups)}")
        for group, value in zip(groups, initial, strict=True):
            if value is not None:
                group[self._initial_key] = value
        self._set_epoch(state_dict["last_epoch"])

    def _set_epoch(self, epoch: int) -> None:
        groups = self.optimizer.param_groups
        functions = [self.fn] * len(groups) if callable(self.fn) else self.fn
        factors = [check_number(f"fn({epoch})", fn(epoch), NON_NEGATIVE) for fn in functions]
        # Groups may share one tensor, which must be read before any of them writes it.
        tensor_schedules: dict[int, tuple[Any, float]] = {}
        for group, fn in zip(groups, functions, strict=False):
            value = group[self._option]
            schedule = tensor_schedules.get(id(value))
            if self._initial_key not in group:
                group[self._initial_key] = schedule[1] if schedule else float(value)
            if schedule and schedule != (fn, group[self._initial_key]):
                group[self._option] = value.clone()
            if isinstance(value, Tensor):
                tensor_schedules.setdefault(id(value), (fn, group[self._initial_key]))
        for group, factor in zip(groups, factors, strict=False):
            if isinstance(group[self._option], Tensor):
                group[self._option].fill_(group[self._initial_key] * factor)
            else:
                group[self._option] = float(group[self._initial_key] * factor)
        self.last_epoch: int = epoch


class SigmaScheduler(_Scheduler):
    """`LambdaLR` for `sigma`: sets each group's to its initial value times `fn(epoch)`.

    `fn` is one function, or one for each group. A `sigma` that is a tensor is changed in place.

    >>> from torch import nn
    >>> from lipkern.optim import LangevinSGD
    >>> optimizer = LangevinSGD(nn.Linear(2, 2).parameters(), sigma=0.5)
    >>> scheduler = SigmaScheduler(optimizer, lambda epoch: 1 / (1 + epoch))
    >>> scheduler.step()
    >>> scheduler.get_last_sigma()
    [0.25]
    """

    _option, _initial_key, _optimizer_names = "sigma", "initial_sigma", "a Langevin optimiser"

    def get_last_sigma(self) -> list[float]:
        return self._list_values()


class TemperatureScheduler(_Scheduler):
    """`SigmaScheduler` for a sampler's `temperature`."""

    _option, _initial_key, _optimizer_names = "temperature", "initial_temperature", "SGLD or SGHMC"

    def get_last_temperature(self) -> list[float]:
        return self._list_values()
