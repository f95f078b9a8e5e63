"""Adam and AdamW."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self, override

from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.rule_config import (
    BELOW_ONE,
    NON_NEGATIVE,
    RuleConfig,
    average_square_,
    number,
)
from ._base import REQUIRED, LangevinOptimizer
from ._plan import Group


@dataclasses.dataclass(kw_only=True)
class AdamConfig(RuleConfig):
    rule = "adam"

    beta1: float = number(BELOW_ONE, "betas[0]")
    beta2: float = number(BELOW_ONE, "betas[1]")
    eps: float = number(NON_NEGATIVE)
    amsgrad: bool

    @classmethod
    @override
    def from_group(cls, group: Mapping[str, Any]) -> Self:
        if "betas" in group:
            try:
                beta1, beta2 = group["betas"]
            except (TypeError, ValueError) as error:
                raise type(error)(f"betas must be two numbers, got {group['betas']!r}") from None
            group = {**group, "beta1": beta1, "beta2": beta2}
        return super().from_group(group)

    @property
    @override
    def state_names(self) -> list[str]:
        return ["exp_avg", "exp_avg_sq"] + ["max_exp_avg_sq"] * self.amsgrad

    @override
    def precondition(
        self, grad: Tensor, state: Mapping[str, Tensor], step: Any
    ) -> tuple[Tensor, Tensor | float]:
        mean = state["exp_avg"].lerp_(grad, 1 - self.beta1) / (1 - self.beta1**step)
        square = average_square_(state["exp_avg_sq"], grad, self.beta2)
        if self.amsgrad:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        root = square.sqrt() / (1 - self.beta2**step) ** 0.5
        preconditioner = 1 / (root + max(self.eps, self.noise_eps))
        return mean / (root + self.eps), preconditioner.where(square != 0, 0)


class LangevinAdam(LangevinOptimizer):
    """`torch.optim.Adam` with noise, where `P = 1 / (sqrt(v̂) + max(eps, noise_eps))`.

    An element whose second moment is zero, because it has never had a gradient, gets no noise.

    Args:
        sigma: The size of the noise, for each group. With 0 this is torch's optimiser.
        noise_eps: Bounds the noise on weights whose gradient is very small.
        seed: Fixes the noise. By default torch's generator gives one at the first noisy step.
        process_group: The ranks that synchronise a drawn seed; by default all.

    >>> import torch
    >>> weight = torch.zeros(3, requires_grad=True)
    >>> optimizer = LangevinAdam([weight], lr=0.1, sigma=0.01, seed=0)
    >>> weight.sum().backward()
    >>> optimizer.step()
    >>> torch.allclose(weight, torch.tensor(-0.1), atol=0.02)
    True
    """

    _config_type = AdamConfig
    _identifying_option = "betas"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        sigma: float | Tensor = REQUIRED,
        noise_eps: float = 1e-6,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay,
            amsgrad=amsgrad, foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay, sigma=sigma, noise_eps=noise_eps,
            seed=seed,
        )  # fmt: skip


class LangevinAdamW(LangevinAdam):
    """`torch.optim.AdamW` with the noise, and the further arguments, of `LangevinAdam`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        sigma: float | Tensor = REQUIRED,
        noise_eps: float = 1e-6,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, foreach=foreach, maximize=maximize,
            capturable=capturable, differentiable=differentiable, fused=fused,
            decoupled_weight_decay=True, sigma=sigma, noise_eps=noise_eps, seed=seed,
            process_group=process_group,
        )  # fmt: skip

    @override
    def _check_group(self, group: Group) -> None:
        group["decoupled_weight_decay"] = True  # Also after loading Adam's state, as in torch.
        super()._check_group(group)
