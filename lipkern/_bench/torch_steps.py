"""A Langevin step in plain PyTorch. 16-bit parameters have float32 state.

| Implementation | Meaning |
| --- | --- |
| loop, foreach | torch's optimiser, fused where it can be, and then the noise in eager mode |
| compiled | The same, with one tensor's noise compiled for dynamic shapes |
| graph | The same, with the noise of all tensors compiled as one graph |
| update_graph | The whole update and its noise, compiled as one graph |
"""

import dataclasses
import functools
import inspect
import itertools
import math
from typing import Any

import torch
from torch import Tensor

from .compilation import compile_dynamic, compile_static
from .timing import Call, chain_calls
from .workload import SIGMA, Workload, get_optimizer_options

STEP_IMPLEMENTATIONS = ("loop", "foreach", "compiled", "graph", "update_graph")

_NOISE_EPS = 1e-6
_NOISE_STATES = {"SGD": [], "RMSprop": ["square_avg"], "Adadelta": ["square_avg", "acc_delta"]}


def make_torch_step(
    workload: Workload, implementation: str, name: str = "Adam", sigma: float = SIGMA
) -> Call:
    """Takes one step without noise, which creates the state, and returns the call for the next."""
    params = [param.detach() for param in workload.params]
    grads = [param.grad for param in workload.params if param.grad is not None]
    if implementation == "update_graph":
        return _make_update_graph(workload.make_optimizer(name, sigma), params, grads, sigma)
    is_16_bit = params[0].itemsize == 2
    masters = [param.float() for param in params] if is_16_bit else params
    master_grads = [grad.float() for grad in grads] if is_16_bit else grads
    for master, grad in zip(masters, master_grads, strict=True):
        master.grad = grad
    optimizer = _make_fastest_optimizer(masters, name, foreach=implementation != "loop")
    optimizer.step()
    calls: list[Call] = [optimizer.step]
    if sigma:
        calls.append(_make_noise(optimizer, name, sigma, implementation))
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


def _add_noise_(param: Tensor, noise: Tensor, *states: Tensor, share: float) -> None:
    """Adadelta's `acc_delta` gains `share` times the preconditioner."""
    if not states:
        param.add_(noise)
    elif len(states) == 1:
        param.addcdiv_(noise, states[0].sqrt().add_(_NOISE_EPS).sqrt_())
    else:
        preconditioner = (states[1] + _NOISE_EPS).div_(states[0] + _NOISE_EPS).sqrt_()
        states[1].add_(preconditioner, alpha=share)
        param.addcmul_(noise, preconditioner.sqrt_())


def _draw_and_add_noise_(param: Tensor, scale: Tensor, *states: Tensor, share: float) -> None:
    _add_noise_(param, scale * torch.randn_like(param), *states, share=share)


def _add_noise_foreach_(
    params: list[Tensor], noise: list[Tensor], *states: list[Tensor], share: float
) -> None:
    if not states:
        torch._foreach_add_(params, noise)
        return
    if len(states) == 1:
        roots = torch._foreach_sqrt(states[0])
        torch._foreach_add_(roots, _NOISE_EPS)
        torch._foreach_sqrt_(roots)
        torch._foreach_addcdiv_(params, noise, roots)
        return
    preconditioners = torch._foreach_add(states[1], _NOISE_EPS)
    torch._foreach_div_(preconditioners, torch._foreach_add(states[0], _NOISE_EPS))
    torch._foreach_sqrt_(preconditioners)
    torch._foreach_add_(states[1], preconditioners, alpha=share)
    torch._foreach_sqrt_(preconditioners)
    torch._foreach_addcmul_(params, noise, preconditioners)


def _flatten(tensor: Tensor) -> Tensor:
    """In memory order, and without a base tensor for the compiler to specialise on."""
    return tensor.as_strided((tensor.numel(),), (1,)).detach()


def _make_noise(optimizer: Any, name: str, sigma: float, implementation: str) -> Call:
    originals: list[Tensor] = optimizer.param_groups[0]["params"]
    keys = _NOISE_STATES.get(name, ["exp_avg_sq"])
    states = [[_flatten(optimizer.state[param][key]) for param in originals] for key in keys]
    params, sizes = list(map(_flatten, originals)), [param.numel() for param in originals]
    beta = optimizer.defaults.get("betas", (0, 0))[1]
    base_scale, step_counts = sigma * math.sqrt(optimizer.defaults["lr"]), itertools.count(2)

    def get_scale() -> float:
        """With Adam's bias correction. A CUDA graph keeps the value from its capture."""
        return base_scale * (1 - beta ** next(step_counts)) ** 0.25

    # The compiler's generator saves a pass on a GPU, and is slower than `normal_` on a CPU.
    is_drawn_inline = implementation in ("compiled", "graph") and not params[0].is_cpu
    add_: Any = _draw_and_add_noise_ if is_drawn_inline else _add_noise_
    share = base_scale**2 * (1 - optimizer.defaults.get("rho", 1))
    add_ = functools.partial(
        compile_dynamic(add_) if implementation == "compiled" else add_, share=share
    )
    buffer = params[0].new_empty(() if is_drawn_inline else (sum(sizes),))
    noise = [buffer] * len(sizes) if is_drawn_inline else list(map(_flatten, buffer.split(sizes)))

    def add_to_each() -> None:
        if implementation == "foreach":
            _add_noise_foreach_(params, noise, *states, share=share)
            return
        for arguments in zip(params, noise, *states, strict=True):
            add_(*arguments)

    add_to_all = compile_static(add_to_each) if implementation == "graph" else add_to_each

    def call() -> None:
        scale = get_scale()
        if implementation == "loop":  # Each tensor's noise is used while it is in the cache.
            for arguments in zip(params, noise, *states, strict=True):
                arguments[1].normal_(std=scale)
                add_(*arguments)
            return
        _ = buffer.fill_(scale) if is_drawn_inline else buffer.normal_(std=scale)
        add_to_all()

    return call


def _make_update_graph(
    optimizer: Any, params: list[Tensor], grads: list[Tensor], sigma: float
) -> Call:
    """The reference's rule as one graph, which the compiler can fuse into one pass a tensor."""
    config, lr = optimizer._config_type.from_group(optimizer.defaults), optimizer.defaults["lr"]
    noiseless = dataclasses.replace(config, sigma=0.0)
    dtype = torch.promote_types(params[0].dtype, torch.float32)
    states = [{k: torch.zeros_like(p, dtype=dtype) for k in config.state_names} for p in params]
    step_count = torch.zeros((), device=params[0].device)

    def update(sigma: float, step: Any) -> None:
        for param, grad, state in zip(params, grads, states, strict=True):
            rule = config if sigma else noiseless
            direction, preconditioner = rule.precondition(grad.to(dtype), state, step)
            theta = param.to(dtype) * (1 - lr * config.weight_decay) - lr * direction
            if sigma:
                theta += sigma * (lr * preconditioner) ** 0.5 * torch.randn_like(theta)
            param.copy_(theta)

    update(0, 1)
    step_count += 1
    return compile_static(lambda: update(sigma, step_count.add_(1) if config.rule == "adam" else 2))
