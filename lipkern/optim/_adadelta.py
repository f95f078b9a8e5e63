"""Adadelta."""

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
class AdadeltaConfig(RuleConfig):
    rule = "adadelta"

    rho: float = number(UNIT_INTERVAL)
    eps: float = number(NON_NEGATIVE)

    @property
    @override
    def state_names(self) -> list[str]:
        return ["square_avg", "acc_delta"]

    def get_noise_variance(self) -> Any:
        """The noise's variance at an element whose P is 1."""
        return self.noise_level**2 * self.lr * (self.lr > 0)

    @override
    def precondition(
        self, grad: Tensor, state: Mapping[str, Tensor], step: Any
    ) -> tuple[Tensor, Tensor | float]:
        square = average_square_(state["square_avg"], grad, self.rho)
        preconditioner = (state["acc_delta"] + self.eps).sqrt() / (square + self.eps).sqrt()
        direction = preconditioner * grad
        average_square_(state["acc_delta"], direction, self.rho)
        state["acc_delta"].add_(preconditioner * (self.get_noise_variance() * (1 - self.rho)))
        return direction, preconditioner.where(square != 0, 0)


class LangevinAdadelta(LangevinOptimizer):
    """`torch.optim.Adadelta` with noise, where `P = sqrt((acc_delta + eps) / (square_avg + eps))`.

    As in Bras's code, `acc_delta` counts the noise as part of the update: it also averages the
    noise's variance, `sigma² · lr · P`. The further arguments are those of `LangevinAdam`;
    `noise_eps` has no effect.
    """

    _config_type = AdadeltaConfig
    _identifying_option = "rho"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        sigma: float | Tensor = REQUIRED,
        noise_eps: float = 1e-6,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, rho=rho, eps=eps, weight_decay=weight_decay,
            foreach=foreach, capturable=capturable, maximize=maximize,
            differentiable=differentiable, sigma=sigma, noise_eps=noise_eps, seed=seed,
        )  # fmt: skip
