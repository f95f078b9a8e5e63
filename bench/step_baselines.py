"""Every PyTorch implementation of a Langevin step, by its name.

| Implementation | Meaning |
| --- | --- |
| loop, foreach | torch's optimiser, fused where it can be, and then the noise in eager mode |
| compiled | The same, with one tensor's noise compiled for dynamic shapes |
| graph | The same, with the noise of all tensors compiled as one graph |
| update_graph | The whole update and its noise, compiled as one graph |
"""

import dataclasses
import functools
from typing import Any

import torch
from compilation import compile_dynamic, compile_static, is_eager
from torch import Tensor

from lipkern._bench.timing import Call
from lipkern._bench.torch_steps import Noise, add_noise_, allocate_samples, make_eager_step
from lipkern._bench.workload import SIGMA, Workload

STEP_IMPLEMENTATIONS = ("loop", "foreach", "compiled", "graph", "update_graph")


def make_torch_step(
    workload: Workload, implementation: str, name: str = "Adam", sigma: float = SIGMA
) -> Call:
    """Takes one step without noise, which creates the state, and returns the call for the next."""
    if implementation == "update_graph":
        return _make_update_graph(workload, name, sigma)
    if is_eager(implementation):
        return make_eager_step(workload, implementation == "foreach", name, sigma)
    make_noise = functools.partial(_make_compiled_noise, is_one_graph=implementation == "graph")
    return make_eager_step(workload, True, name, sigma, make_noise)


def _draw_and_add_noise_(
    param: Tensor, scale: Tensor, *states: Tensor, variance_factor: float
) -> None:
    add_noise_(param, scale * torch.randn_like(param), *states, variance_factor=variance_factor)


def _make_compiled_noise(noise: Noise, is_one_graph: bool) -> Call:
    params, states, scales, variance_factor = noise
    # The compiler's generator saves a pass on a GPU, and is slower than `normal_` on a CPU.
    is_drawn_inline = not params[0].is_cpu
    if is_drawn_inline:
        add_, buffer = _draw_and_add_noise_, params[0].new_empty(())
        inputs = [buffer] * len(params)
    else:
        add_, (buffer, inputs) = add_noise_, allocate_samples(params)
    add_ = functools.partial(
        add_ if is_one_graph else compile_dynamic(add_), variance_factor=variance_factor
    )

    def add_to_each() -> None:
        for arguments in zip(params, inputs, *states, strict=True):
            add_(*arguments)

    add_to_all = compile_static(add_to_each) if is_one_graph else add_to_each

    def call() -> None:
        if is_drawn_inline:
            buffer.fill_(next(scales))
        else:
            buffer.normal_(std=next(scales))
        add_to_all()

    return call


def _make_update_graph(workload: Workload, name: str, sigma: float) -> Call:
    """Compiles the reference's rule as one graph, which can be fused into one pass a tensor."""
    optimizer = workload.make_optimizer(name, sigma)
    params = [param.detach() for param in workload.params]
    grads = [param.grad for param in workload.params]
    config, lr = optimizer._config_type.from_group(optimizer.defaults), optimizer.defaults["lr"]
    noiseless = dataclasses.replace(config, noise_level=0.0)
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
