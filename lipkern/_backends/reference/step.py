"""One optimiser step on one parameter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._core.layout import get_compute_dtype, round_to_dtype
from ..._core.rule_config import RuleConfig
from .noise import generate_dither, generate_normal

_NEAREST_DITHER = 0x8000


def update_parameter_(
    config: RuleConfig,
    param: Tensor,
    grad: Tensor,
    states: Sequence[Tensor],
    *,
    step: int,
    index: int,
    offset: int,
    grad_scale: float,
) -> None:
    """All tensors are flat, in the parameter's memory order. `step` counts from 1."""
    lr, noise_level = float(config.lr), float(config.noise_level)
    state = dict(zip(config.list_state_names(param), states, strict=True))
    residual = state.get(config.residual_name or "")
    theta = param.to(get_compute_dtype(param))
    if residual is not None:  # A larger one is from before something else wrote the parameter.
        limits = torch.finfo(param.dtype)
        bound = (theta.abs() + limits.tiny) * (limits.eps / 2)
        theta = theta + residual.clamp(-bound, bound)
    grad = grad.to(theta.dtype) * ((-1 if config.maximize else 1) / grad_scale)
    if config.decoupled_weight_decay:
        theta = theta * (1 - lr * config.weight_decay)
    elif config.weight_decay:
        grad = grad + config.weight_decay * theta

    stream = (config.seed or 0) % 2**64, index, step, range(offset, offset + len(param))
    xi = generate_normal(*stream, param.device).to(theta.dtype) if noise_level and lr > 0 else 0
    theta = config.update(theta, grad, state, step, xi)
    if residual is not None:
        residual.copy_(theta - param.copy_(round_to_dtype(theta, param.dtype, _NEAREST_DITHER)))
        return
    dither = generate_dither(*stream, param.device) if param.itemsize == 2 else 0
    param.copy_(round_to_dtype(theta, param.dtype, dither))
