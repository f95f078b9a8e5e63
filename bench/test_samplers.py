"""Each sampler's update in lipkern, posteriors, devinterp and PyTorch, without the gradient."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from compilation import compile_dynamic, compile_static
from measurement import Timer
from recording import Recorder
from results import LIPKERN
from torch import Tensor
from workloads import DEFAULT_MODELS, NORMS, build_model, is_large_on_cpu

from lipkern import Constraint, optim
from lipkern._bench.timing import Call, chain_calls

SAMPLERS = ("SGLD", "pSGLD", "SGHMC")
LR, TEMPERATURE, MOMENTUM, ALPHA, EPS = 1e-4, 1e-3, 0.9, 0.99, 1e-8


def update_sgld_(param: Tensor, grad: Tensor, _: Tensor, noise: Tensor) -> None:
    param.add_(grad, alpha=-LR).add_(noise, alpha=math.sqrt(2 * LR * TEMPERATURE))


def update_psgld_(param: Tensor, grad: Tensor, square: Tensor, noise: Tensor) -> None:
    root = square.mul_(ALPHA).addcmul_(grad, grad, value=1 - ALPHA).sqrt().add_(EPS)
    param.addcdiv_(grad, root, value=-LR)
    param.addcdiv_(noise, root.sqrt_(), value=math.sqrt(2 * LR * TEMPERATURE))


def update_sghmc_(param: Tensor, grad: Tensor, velocity: Tensor, noise: Tensor) -> None:
    scale = math.sqrt(2 * (1 - MOMENTUM) * LR * TEMPERATURE)
    param.add_(velocity.mul_(MOMENTUM).add_(grad, alpha=-LR).add_(noise, alpha=scale))


UPDATES = {"SGLD": update_sgld_, "pSGLD": update_psgld_, "SGHMC": update_sghmc_}


def make_torch_update(params: list[Any], name: str, execution: str) -> Call:
    """The noise is one `normal_` into a reused buffer, unless `execution` ends in "inline"."""
    sizes = [param.numel() for param in params]
    buffer = params[0].new_empty(sum(sizes))
    arguments = [
        (
            p.detach().flatten().detach(),
            p.grad.flatten().detach(),
            p.new_ones(p.numel()),
            z.detach(),
        )
        for p, z in zip(params, buffer.split(sizes), strict=True)
    ]
    update_: Callable[..., None] = UPDATES[name]

    def draw_and_update_(param: Tensor, grad: Tensor, state: Tensor, _: Tensor) -> None:
        UPDATES[name](param, grad, state, torch.randn_like(param))

    is_inline = execution.endswith("inline")
    update_ = draw_and_update_ if is_inline else update_
    update_ = compile_dynamic(update_) if execution.startswith("compiled") else update_
    call = chain_calls(*(functools.partial(update_, *each) for each in arguments))
    call = compile_static(call) if execution.startswith("graph") else call
    return call if is_inline else chain_calls(buffer.normal_, call)


def make_posteriors_update(params: list[Any], name: str, monkeypatch: pytest.MonkeyPatch) -> Call:
    """Its update computes the gradient, which stored values replace here."""
    from posteriors import sgmcmc

    module = sgmcmc.sgld if name == "SGLD" else sgmcmc.sghmc
    values = {str(i): param.detach() for i, param in enumerate(params)}
    result = {str(i): param.grad for i, param in enumerate(params)}, (torch.zeros(()), None)
    transform = module.build(None, lr=LR, temperature=TEMPERATURE)
    state = transform.init(values)
    monkeypatch.setattr(module, "grad_and_value", lambda *_, **__: lambda *_: result)
    return lambda: transform.update(state, None, inplace=True)


def make_devinterp_update(params: list[Any], name: str) -> Call:
    from devinterp.optim import SGMCMC

    create = SGMCMC.sgld if name == "SGLD" else SGMCMC.rmsprop_sgld
    return create(params, lr=2 * LR * TEMPERATURE, nbeta=1 / TEMPERATURE).step


def make_lipkern_update(params: list[Any], name: str) -> Call:
    """pSGLD keeps adapting, as the others do."""
    if name == "SGHMC":
        return optim.SGHMC(params, LR, temperature=TEMPERATURE).step
    options = {"preconditioned": name == "pSGLD", "warmup_steps": math.inf}
    return optim.SGLD(params, LR, temperature=TEMPERATURE, **options).step


@pytest.mark.parametrize(
    ("model", "sampler"), [(m, s) for s in SAMPLERS for m in DEFAULT_MODELS if m != "vgg19"]
)
def test_sampler(
    timer: Timer, recorder: Recorder, monkeypatch: pytest.MonkeyPatch, model: str, sampler: str
) -> None:
    """posteriors has no pSGLD, and devinterp no SGHMC."""
    originals = list(build_model(model, timer.device).parameters())
    grads = [torch.randn_like(param) for param in originals]

    def copy_parameters() -> list[Any]:
        params = copy.deepcopy(originals)
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        return params

    def is_default(execution: str) -> bool:
        """On a CPU the compiler's generator makes an update 4 to 5 times slower."""
        if execution.endswith("inline") and timer.device.type == "cpu":
            return False
        return not execution.startswith("graph" if is_large_on_cpu(originals) else "compiled")

    executions = ("loop", "graph", "graph_inline", "compiled", "compiled_inline")
    calls = {
        execution: make_torch_update(copy_parameters(), sampler, execution)
        for execution in timer.select_baselines(executions, is_default)
    }
    if sampler != "pSGLD" and recorder.check_library("posteriors"):
        calls["posteriors"] = make_posteriors_update(copy_parameters(), sampler, monkeypatch)
    if sampler != "SGHMC" and recorder.check_library("devinterp"):
        calls["devinterp"] = make_devinterp_update(copy_parameters(), sampler)
    calls[LIPKERN] = make_lipkern_update(copy_parameters(), sampler)
    recorder.add_rows(timer.measure(calls))


@pytest.mark.parametrize("norm", ["linf", "l1"])
@pytest.mark.parametrize("model", ["mlp30", "resnet50"])
def test_capped_sampler(timer: Timer, recorder: Recorder, model: str, norm: str) -> None:
    """Times SGHMC on gradients of zero, in a model whose lines all started at their caps."""
    calls = {}
    for name in ("uncapped", "capped"):
        network = copy.deepcopy(build_model(model, timer.device))
        for param in network.parameters():
            param.grad = torch.zeros_like(param)
        sampler = optim.SGHMC(network.parameters(), LR, temperature=TEMPERATURE)
        if name == "capped":
            Constraint(network, 0.5, NORMS[norm], relative=True).attach(sampler)
        for _ in range(20):  # The chain leaves the sparse weights of the first projection.
            sampler.step()
        calls[f"{LIPKERN}/{name}"] = sampler.step
    recorder.add_rows(timer.measure(calls))
