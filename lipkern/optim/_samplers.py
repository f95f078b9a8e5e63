"""Samplers of the density ∝ exp(-(loss + localization / 2 · ‖θ - θ₀‖²) / temperature)."""

import dataclasses
import math
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, override

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT
from torch.utils.hooks import RemovableHandle

from .._core.rule_config import (
    BELOW_ONE,
    NON_NEGATIVE,
    POSITIVE,
    Range,
    RuleConfig,
    average_square_,
    number,
)
from .._projections.reflection import Reflection
from ._base import LangevinOptimizer
from ._chains import Chains
from ._plan import Group, list_parameters
from ._seeds import has_noise
from ._state import complete_state


@dataclasses.dataclass(kw_only=True)
class SamplerConfig(RuleConfig):
    """`noise_level` is the group's temperature."""

    noise_option = "temperature"
    residual_name = "residual"
    variance_factor: ClassVar[float]
    """This times `lr` and the temperature bounds the variance of a step without a gradient."""

    noise_eps: float = 0.0
    """A sampler does not use this option."""
    localization: float = number(NON_NEGATIVE)

    def _list_anchor(self) -> list[str]:
        return ["anchor"] * bool(self.localization)

    def compute_noise_variance(self, device: torch.device) -> float | Tensor:
        lr, temperature = (
            x.to(device) if isinstance(x, Tensor) else x for x in (self.lr, self.noise_level)
        )
        return self.variance_factor * lr * temperature

    def compute_preconditioner(self, state: Mapping[str, Tensor], step: Any) -> Tensor | None:
        """P, to which the noise's variance is proportional, or None if it is 1."""
        return None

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
        noise = xi * math.sqrt(float(self.noise_level))
        return theta + self.compute_update(grad, state, step, noise)


def _compute_initial_weight(step: Any, alpha: float, warmup_steps: float) -> Tensor:
    """What remains of v's initial value of 1. The state's `square_avg` is the rest of v."""
    count = torch.as_tensor(step, dtype=torch.float64, device=getattr(step, "device", "cpu"))
    return alpha ** count.clamp(max=warmup_steps).floor()


@dataclasses.dataclass(kw_only=True)
class SGLDConfig(SamplerConfig):
    rule = "sgld"
    variance_factor = 2

    alpha: float = number(BELOW_ONE)
    eps: float = number(POSITIVE)
    warmup_steps: float = number(Range(0, math.inf, "not negative"))
    preconditioned: bool

    @property
    @override
    def state_names(self) -> list[str]:
        return ["square_avg"] * self.preconditioned + self._list_anchor()

    @override
    def compute_preconditioner(self, state: Mapping[str, Tensor], step: Any) -> Tensor | None:
        if not self.preconditioned:
            return None
        initial_weight = _compute_initial_weight(step, self.alpha, self.warmup_steps)
        return (state["square_avg"] + initial_weight).sqrt_().add_(self.eps).reciprocal_()

    @override
    def compute_update(
        self, grad: Tensor, state: Mapping[str, Tensor], step: int, noise: Any
    ) -> Tensor:
        rate: Any = max(float(self.lr), 0)
        if self.preconditioned:
            if step <= self.warmup_steps:
                average_square_(state["square_avg"], grad, self.alpha)
            rate = rate * self.compute_preconditioner(state, step)
        return noise * (2 * rate) ** 0.5 - rate * grad


@dataclasses.dataclass(kw_only=True)
class SGHMCConfig(SamplerConfig):
    rule = "sghmc"
    variance_factor = 1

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
    _config_type: ClassVar[type[SamplerConfig]]

    @override
    def _initialize_transient_state(self) -> None:
        super()._initialize_transient_state()
        self._reflections: OrderedDict[int, Callable[[list[Tensor]], Reflection]] = OrderedDict()
        self._chains = Chains()

    def _register_reflection(
        self, get_reflection: Callable[[list[Tensor]], Reflection]
    ) -> RemovableHandle:
        handle = RemovableHandle(self._reflections)
        self._reflections[handle.id] = get_reflection
        return handle

    @override
    def _prepare_correction(self) -> Callable[[], None] | None:
        if not self._reflections:
            return None
        params = list_parameters(self.param_groups)
        reflections = [get_reflection(params) for get_reflection in self._reflections.values()]
        capped = set().union(*(reflection.uses for reflection in reflections))
        if len(capped) < sum(len(reflection.uses) for reflection in reflections):
            raise ValueError(
                "a sampler cannot keep its density under two constraints on one parameter: "
                "map its layer to None in the max_norm of one of them"
            )
        # At a temperature of 0 the density is at the constrained minimum, which projection finds.
        configs = {
            param: config
            for group in self.param_groups
            if has_noise((config := self._config_type.from_group(group)).noise_level)
            for param in group["params"]
            if param.grad is not None and param in capped
        }
        self._chains.save_starts(list(configs), self.state)

        def describe_noise(param: Tensor, state: Any) -> tuple[Tensor | None, float | Tensor]:
            config = configs[param]
            variance = config.compute_noise_variance(param.device)
            return config.compute_preconditioner(state, state["step"]), variance

        return lambda: self._chains.reflect_(reflections, self.state, describe_noise)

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


_get_average_options = operator.itemgetter("preconditioned", "alpha", "warmup_steps")


class SGLD(Sampler):
    """Stochastic gradient Langevin dynamics (Welling and Teh), or pSGLD (Li et al.).

        θ ← θ - lr · P · g + sqrt(2 · lr · temperature · P) · ξ,    ξ ~ N(0, I)

    Args:
        params: Parameters or parameter groups.
        lr: A number or a tensor.
        temperature: A number or a tensor. `1 / N` samples a posterior from a mean loss over N
            examples.
        localization: Adds `localization · (θ - θ₀)` to g, where θ₀ is the parameters at the first
            step.
        weight_decay: Adds `weight_decay · θ` to g: a Gaussian prior.
        preconditioned: P is `1 / (sqrt(v) + eps)` instead of 1, where v is a moving average of g²
            that starts at 1.
        alpha: The decay of v.
        eps: Limits P to `1 / eps`.
        warmup_steps: v is frozen after this many steps, since an adapting P biases the samples.
            `math.inf` never freezes it. If a group's `preconditioned` is switched on later, the
            steps so far are added to its `warmup_steps`.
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

    @override
    def _initialize_transient_state(self) -> None:
        super()._initialize_transient_state()
        self._last_averages: list[tuple[bool, float, float]] = []
        self._last_entry_count = 0

    @override
    def _accept_state(self) -> None:
        super()._accept_state()
        self._last_averages = []

    @override
    def _adapt_state(self) -> None:
        averages = list(map(_get_average_options, self.param_groups))
        entry_count = sum(map(len, self.state.values()))
        if (averages, entry_count) == (self._last_averages, self._last_entry_count):
            return
        previous = self._last_averages + averages[len(self._last_averages) :]
        for group, options in zip(self.param_groups, previous, strict=False):
            SGLDConfig.from_group(group)  # This validates the options, and reads no GPU tensor.
            self._adapt_averages(group, *options[1:])
        self._last_averages = list(map(_get_average_options, self.param_groups))
        self._last_entry_count = entry_count

    @torch.inference_mode(False)
    @torch.no_grad()
    def _adapt_averages(self, group: Group, last_alpha: float, last_warmup_steps: float) -> None:
        """Keeps v when its options change, and gives a new v a whole warm-up."""
        states = {p: self.state[p] for p in group["params"] if "step" in self.state.get(p, ())}
        if not group["preconditioned"]:
            for state in states.values():  # An unfinished average cannot continue after a gap.
                if "square_avg" in state and state["step"] < last_warmup_steps:
                    del state["square_avg"]
            return
        new_steps = [int(state["step"]) for state in states.values() if "square_avg" not in state]
        group["warmup_steps"] += max(new_steps, default=0)
        if not new_steps and _get_average_options(group)[1:] == (last_alpha, last_warmup_steps):
            return
        for param, state in states.items():
            previous = _compute_initial_weight(state["step"], last_alpha, last_warmup_steps)
            current = _compute_initial_weight(state["step"], group["alpha"], group["warmup_steps"])
            change = float((previous if "square_avg" in state else 1) - current)
            state.update(complete_state(param, state, ["square_avg"]))
            state["square_avg"].add_(change).clamp_(min=0)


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
