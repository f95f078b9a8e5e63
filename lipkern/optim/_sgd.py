"""SGD."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, override

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.rule_config import (
    NON_NEGATIVE,
    UNIT_INTERVAL,
    RuleConfig,
    number,
)
from ._base import REQUIRED, LangevinOptimizer
from ._plan import Group


@dataclasses.dataclass(kw_only=True)
class SGDConfig(RuleConfig):
    rule = "sgd"

    momentum: float = number(NON_NEGATIVE)
    dampening: float = number(UNIT_INTERVAL)
    nesterov: bool

    @property
    @override
    def state_names(self) -> list[str]:
        return ["momentum_buffer"] * bool(self.momentum)

    @override
    def get_initial_config(self) -> Self:
        return dataclasses.replace(self, dampening=0.0)  # torch starts the buffer at the gradient.

    @override
    def precondition(
        self, grad: Tensor, state: Mapping[str, Tensor], step: Any
    ) -> tuple[Tensor, Tensor | float]:
        if not self.momentum:
            return grad, 1.0
        weight = 1 if step == 1 else 1 - self.dampening
        velocity = state["momentum_buffer"].mul_(self.momentum).add_(grad, alpha=weight)
        return grad + self.momentum * velocity if self.nesterov else velocity, 1.0


class LangevinSGD(LangevinOptimizer):
    """`torch.optim.SGD` with noise, where `P = 1`.

    To sample a posterior, use `SGLD` or `SGHMC`. The further arguments are those of `LangevinAdam`;
    `noise_eps` has no effect.
    """

    _config_type = SGDConfig
    _identifying_option = "nesterov"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        sigma: float | Tensor = REQUIRED,
        noise_eps: float = 1e-6,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, momentum=momentum, dampening=dampening,
            weight_decay=weight_decay, nesterov=nesterov, maximize=maximize, foreach=foreach,
            differentiable=differentiable, fused=fused, sigma=sigma, noise_eps=noise_eps, seed=seed,
        )  # fmt: skip

    @override
    def _check_group(self, group: Group) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("nesterov=True needs a positive momentum and no dampening")
