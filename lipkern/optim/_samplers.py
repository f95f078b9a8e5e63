"""Samplers of the density ∝ exp(-(loss + localization / 2 · ‖θ - θ₀‖²) / temperature)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, override

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._core.rule_config import (
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    RuleConfig,
    average_square_,
    number,
)
from .._distributed.shards import get_local
from .._plan.optimizer_state import complete_state
from .._plan.step import Group
from ._base import LangevinOptimizer


@dataclasses.dataclass(kw_only=True)
class SamplerConfig(RuleConfig):
    """`sigma` is the group's temperature."""

    noise_option = "temperature"
    residual_name = "residual"

    noise_eps: float = 0.0
    """Not used."""
    localization: float = number(NON_NEGATIVE)

    def _list_anchor(self) -> list[str]:
        return ["anchor"] * bool(self.localization)

    def compute_update(
        self, grad: Tensor, state: Mapping[str, Tensor], step: int, noise: Any
    ) -> Tensor:
        """Advances `state`, and returns the change of θ. `noise` is N(0, temperature)."""
        raise NotImplementedError

    @override
    def update(
        self, theta: Tensor, grad: Tensor, state: Mapping[str, Tensor], step: int, xi: Any
    ) -> Tensor:
        if self.localization:
            grad = grad + self.localization * (theta - state["anchor"])
        return theta + self.compute_update(grad, state, step, xi * math.sqrt(float(self.sigma)))


@dataclasses.dataclass(kw_only=True)
class SGLDConfig(SamplerConfig):
    rule = "sgld"

    alpha: float = number(BELOW_ONE)
    eps: float = number(POSITIVE)
    warmup_steps: float = number(Range(0, math.inf, "not negative"))
    preconditioned: bool

    @property
    @override
    def state_names(self) -> list[str]:
        return ["square_avg"] * self.preconditioned + self._list_anchor()

    @override
    def compute_update(
        self, grad: Tensor, state: Mapping[str, Tensor], step: int, noise: Any
    ) -> Tensor:
        rate: Any = max(float(self.lr), 0)
        if self.preconditioned:
            if step <= self.warmup_steps:
                average_square_(state["square_avg"], grad, self.alpha)
            initial_weight = self.alpha ** int(min(step, self.warmup_steps))
            rate = rate / ((state["square_avg"] + initial_weight).sqrt() + self.eps)
        return noise * (2 * rate) ** 0.5 - rate * grad


@dataclasses.dataclass(kw_only=True)
class SGHMCConfig(SamplerConfig):
    rule = "sghmc"

    momentum: float = number(BELOW_ONE)

    @property
    @override
    def state_names(self) -> list[str]:
        return ["momentum_buffer", *self._list_anchor()]

    @override
    def compute_update(
        self, grad: Tensor, state: Mapping[str, Tensor], step: int, noise: Any
    ) -> Tensor:
        time_step, buffer = math.sqrt(max(float(self.lr), 0)), state["momentum_buffer"]
        before = buffer - time_step * grad
        buffer.copy_(self.momentum * before + math.sqrt(1 - self.momentum**2) * noise)
        return (before + buffer) * (time_step / 2)


class Sampler(LangevinOptimizer):
    @override
    def _initialize_transient_state(self) -> None:
        super()._initialize_transient_state()
        self._new_anchors: list[tuple[Tensor, Tensor]] = []

    @override
    def add_param_group(self, param_group: Group) -> None:
        """With `localization`, the parameters' present values become their θ₀."""
        super().add_param_group(param_group)
        if not any(group["localization"] for group in self.param_groups):
            return
        # All of the state, since torch.distributed.checkpoint loads only what a state already has.
        for group in self.param_groups:
            config = self._config_type.from_group(group)
            for param in group["params"]:
                if param.requires_grad and not self.state.get(param):
                    with torch.inference_mode(False):
                        state = complete_state(param, {}, config.list_state_names(param))
                    self.state[param] = state
                    self._new_anchors += [(param, state["anchor"])] if "anchor" in state else []

    @override
    def _check_parameters(self) -> None:
        if self._new_anchors and self._ranks.has_peers():
            self._require_current_anchors()
        self._new_anchors = []

    def _require_current_anchors(self) -> None:
        """Replicas with different anchors would diverge."""
        for param, anchor in self._new_anchors:
            is_used = self.state[param].get("anchor") is anchor and not self.state[param]["step"]
            if is_used and not torch.equal(get_local(param).to(anchor.dtype), get_local(anchor)):
                raise RuntimeError(
                    f"a parameter has changed since {type(self).__name__} took it as the anchor of "
                    "localization, as when DistributedDataParallel copies the first rank's: create "
                    "the sampler after wrapping the model, or give an independent chain a "
                    "process_group of one rank"
                )

    @override
    def _merge_group(self, current: Group, saved: Group) -> Group:
        if "temperature" not in saved:
            raise ValueError("the checkpoint is not from a sampler: it has no 'temperature'")
        return super()._merge_group(current, saved)

    @override
    def _check_group(self, group: Group) -> None:
        if "sigma" in group:
            raise ValueError(f"{type(self).__name__} has no sigma: set the group's temperature")
        super()._check_group(group)


class SGLD(Sampler):
    """Stochastic gradient Langevin dynamics (Welling and Teh), or pSGLD (Li et al.).

        θ ← θ - lr · P · g + sqrt(2 · lr · temperature · P) · ξ,    ξ ~ N(0, I)

    Args:
        params: Parameters or parameter groups.
        lr: A number or a tensor.
        temperature: A number or a tensor. `1 / N` samples a posterior from a mean loss over N
            examples.
        localization: Adds `localization · (θ - θ₀)` to g, where θ₀ is the present parameters.
        weight_decay: Adds `weight_decay · θ` to g: a Gaussian prior.
        preconditioned: P is `1 / (sqrt(v) + eps)` instead of 1, where v is a moving average of g²
            that starts at 1.
        alpha: The decay of v.
        eps: Limits P to `1 / eps`.
        warmup_steps: v is frozen after these, since an adapting P biases the samples. `math.inf`
            never freezes it.
        maximize: The gradients are those of a log density rather than of a loss.
        fused: Makes `GradScaler` leave unscaling and skipping to the step.
        seed, process_group: As in `LangevinAdam`.
    """

    _config_type = SGLDConfig
    _identifying_option = "preconditioned"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        temperature: float | Tensor,
        localization: float = 0,
        weight_decay: float = 0,
        preconditioned: bool = False,
        alpha: float = 0.99,
        eps: float = 1e-8,
        warmup_steps: float = 1000,
        maximize: bool = False,
        fused: bool | None = None,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, temperature=temperature, localization=localization,
            weight_decay=weight_decay, preconditioned=preconditioned, alpha=alpha, eps=eps,
            warmup_steps=warmup_steps, maximize=maximize, fused=fused, seed=seed,
        )  # fmt: skip


class SGHMC(Sampler):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen et al.), in the BAOAB splitting.

        v' = v - lr · g
        v ← momentum · v' + sqrt((1 - momentum²) · lr · temperature) · ξ
        θ ← θ + (v' + v) / 2

    On a Gaussian, its variance is exact at any stable `lr`. Other arguments are as in `SGLD`.
    """

    _config_type = SGHMCConfig
    _identifying_option = "momentum"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor,
        *,
        temperature: float | Tensor,
        momentum: float = 0.9,
        localization: float = 0,
        weight_decay: float = 0,
        maximize: bool = False,
        fused: bool | None = None,
        seed: int | None = None,
        process_group: Any = None,
    ) -> None:
        super().__init__(
            params, process_group, lr=lr, temperature=temperature, momentum=momentum,
            localization=localization, weight_decay=weight_decay, maximize=maximize, fused=fused,
            seed=seed,
        )  # fmt: skip
