"""RMSprop."""

import dataclasses
from collections.abc import Mapping
from typing import Any, override

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.rule_config import (
    NON_NEGATIVE,
    UNIT_INTERVAL,
    RuleConfig,
    average_square_,
    number,
)
from ._base import REQUIRED, LangevinOptimizer


@dataclasses.dataclass(kw_only=True)
class RMSpropConfig(RuleConfig):
    rule = "rmsprop"

    alpha: float = number(UNIT_INTERVAL)
    momentum: float = number(NON_NEGATIVE)
    eps: float = number(NON_NEGATIVE)
    centered: bool

    @property
    @override
    def state_names(self) -> list[str]:
        return (
            ["square_avg"]
            + ["momentum_buffer"] * bool(self.momentum)
            + ["grad_avg"] * self.centered
        )

    @override
    def precondition(
        self, grad: Tensor, state: Mapping[str, Tensor], step: Any
    ) -> tuple[Tensor, Tensor | float]:
        square = variance = average_square_(state["square_avg"], grad, self.alpha)
        if self.centered:
            variance = (square - state["grad_avg"].lerp_(grad, 1 - self.alpha) ** 2).clamp(min=0)
        root = variance.sqrt()
        direction = grad / (root + self.eps)
        if self.momentum:
            direction = state["momentum_buffer"].mul_(self.momentum).add_(direction)
        preconditioner = 1 / (root + max(self.eps, self.noise_eps))
        return direction, preconditioner.where(square != 0, 0)


class LangevinRMSprop(LangevinOptimizer):
    """`torch.optim.RMSprop` with noise, where `P = 1 / (sqrt(v) + max(eps, noise_eps))`.

    `v` is centred if `centered`. The further arguments are those of `LangevinAdam`.
    """

    _config_type = RMSpropConfig
    _identifying_option = "alpha"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        sigma: float | Tensor = REQUIRED,
        noise_eps: float = 1e-6,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay,
            momentum=momentum, centered=centered, capturable=capturable, foreach=foreach,
            maximize=maximize, differentiable=differentiable, sigma=sigma, noise_eps=noise_eps,
            seed=seed,
        )  # fmt: skip
