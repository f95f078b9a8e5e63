"""A Langevin step in eager PyTorch: torch's optimiser, fused where it can be, and then the noise.

16-bit parameters have float32 state.
"""

import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .timing import Call, chain_calls
from .workload import SIGMA, Workload, get_optimizer_options

_NOISE_EPS = 1e-6
_NOISE_STATES = {"SGD": [], "RMSprop": ["square_avg"], "Adadelta": ["square_avg", "acc_delta"]}


class Noise(NamedTuple):
    params: list[Tensor]
    states: list[list[Tensor]]
    """Each state that preconditions the noise has one flat tensor for each parameter."""
    scales: Iterator[float]
    """Each step's scale has Adam's bias correction. A CUDA graph keeps the one of its capture."""
    variance_factor: float
    """Adadelta's `acc_delta` gains this multiple of the preconditioner."""


def make_eager_step(
    workload: Workload,
    foreach: bool,
    name: str,
    sigma: float = SIGMA,
    make_noise: Callable[[Noise], Call] | None = None,
) -> Call:
    """Takes one step without noise, which creates the state, and returns the call for the next."""
    params = [param.detach() for param in workload.params]
    grads = [param.grad for param in workload.params if param.grad is not None]
    is_16_bit = params[0].itemsize == 2
    masters = [param.float() for param in params] if is_16_bit else params
    master_grads = [grad.float() for grad in grads] if is_16_bit else grads
    for master, grad in zip(masters, master_grads, strict=True):
        master.grad = grad
    optimizer = _make_fastest_optimizer(masters, name, foreach)
    optimizer.step()
    calls: list[Call] = [optimizer.step]
    if sigma:
        make_noise = make_noise or (_make_foreach_noise if foreach else _make_loop_noise)
        calls.append(make_noise(_describe_noise(optimizer, name, sigma)))
    if is_16_bit:
        calls.insert(0, lambda: torch._foreach_copy_(master_grads, grads))
        calls.append(lambda: torch._foreach_copy_(params, masters))
    return chain_calls(*calls)


def _make_fastest_optimizer(params: list[Tensor], name: str, foreach: bool) -> Any:
    optimizer_type = getattr(torch.optim, name)
    keywords = inspect.signature(optimizer_type).parameters
    flags = {"fused": True} if "fused" in keywords else {"foreach": foreach}
    if "capturable" in keywords:
        flags["capturable"] = params[0].is_cuda
    return optimizer_type(params, **get_optimizer_options(name), **flags)


def add_noise_(param: Tensor, samples: Tensor, *states: Tensor, variance_factor: float) -> None:
    if not states:
        param.add_(samples)
    elif len(states) == 1:
        param.addcdiv_(samples, states[0].sqrt().add_(_NOISE_EPS).sqrt_())
    else:
        preconditioner = (states[1] + _NOISE_EPS).div_(states[0] + _NOISE_EPS).sqrt_()
        states[1].add_(preconditioner, alpha=variance_factor)
        param.addcmul_(samples, preconditioner.sqrt_())


def _flatten(tensor: Tensor) -> Tensor:
    """Returns a view in memory order, without a base tensor for a compiler to specialise on."""
    return tensor.as_strided((tensor.numel(),), (1,)).detach()


def _describe_noise(optimizer: Any, name: str, sigma: float) -> Noise:
    params: list[Tensor] = optimizer.param_groups[0]["params"]
    keys = _NOISE_STATES.get(name, ["exp_avg_sq"])
    states = [[_flatten(optimizer.state[param][key]) for param in params] for key in keys]
    beta = optimizer.defaults.get("betas", (0, 0))[1]
    scale = sigma * math.sqrt(optimizer.defaults["lr"])
    scales = (scale * (1 - beta**step) ** 0.25 for step in itertools.count(2))
    variance_factor = scale**2 * (1 - optimizer.defaults.get("rho", 1))
    return Noise(list(map(_flatten, params)), states, scales, variance_factor)


def allocate_samples(params: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Returns one buffer for all parameters' noise, and each parameter's view of it."""
    sizes = [param.numel() for param in params]
    buffer = params[0].new_empty(sum(sizes))
    return buffer, list(map(_flatten, buffer.split(sizes)))


def _make_loop_noise(noise: Noise) -> Call:
    _, samples = allocate_samples(noise.params)

    def call() -> None:
        scale = next(noise.scales)
        # Each tensor's samples are used while they are in the cache.
        for arguments in zip(noise.params, samples, *noise.states, strict=True):
            arguments[1].normal_(std=scale)
            add_noise_(*arguments, variance_factor=noise.variance_factor)

    return call


def _make_foreach_noise(noise: Noise) -> Call:
    (buffer, samples), params, states = allocate_samples(noise.params), noise.params, noise.states

    def call() -> None:
        buffer.normal_(std=next(noise.scales))
        if not states:
            torch._foreach_add_(params, samples)
        elif len(states) == 1:
            roots = torch._foreach_sqrt(states[0])
            torch._foreach_add_(roots, _NOISE_EPS)
            torch._foreach_sqrt_(roots)
            torch._foreach_addcdiv_(params, samples, roots)
        else:
            preconditioners = torch._foreach_add(states[1], _NOISE_EPS)
            torch._foreach_div_(preconditioners, torch._foreach_add(states[0], _NOISE_EPS))
            torch._foreach_sqrt_(preconditioners)
            torch._foreach_add_(states[1], preconditioners, alpha=noise.variance_factor)
            torch._foreach_sqrt_(preconditioners)
            torch._foreach_addcmul_(params, samples, preconditioners)

    return call
