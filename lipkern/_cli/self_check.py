"""A quick comparison of each kind of kernel with plain PyTorch, for `python -m lipkern`."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.testing import assert_close

from .._constraint.functional import operator_norm, project_
from ..optim import LangevinAdam, LangevinSGD


def _create_matrix(seed: int) -> Tensor:
    # Odd sizes exercise the kernels' tails as well as their vector loops.
    return torch.randn(67, 259, generator=torch.Generator().manual_seed(seed))


def _check_step(device: torch.device) -> None:
    start = _create_matrix(0)
    actual, expected = start.to(device, copy=True), start.clone()
    for weight, optimizer in (
        (actual, LangevinAdam([actual], lr=0.1, sigma=0.0)),
        (expected, torch.optim.Adam([expected], lr=0.1, foreach=False)),
    ):
        for seed in (1, 2, 3):
            weight.grad = _create_matrix(seed).to(weight.device)
            optimizer.step()
    assert_close(actual.cpu() - start, expected - start, rtol=1e-4, atol=1e-5)


def _check_noise(device: torch.device) -> None:
    weight = torch.zeros(100_003, device=device)
    weight.grad = torch.zeros_like(weight)
    LangevinSGD([weight], lr=0.01, sigma=10.0, seed=0).step()
    moments = torch.stack([weight.cpu().pow(power).mean() for power in (1, 2, 4)])
    assert_close(moments, torch.tensor([0.0, 1.0, 3.0]), rtol=0.03, atol=0.02)


def _check_projection(p: float, device: torch.device) -> None:
    start = _create_matrix(0)
    weight, norm = start.to(device, copy=True), torch.linalg.matrix_norm(start, p)
    assert_close(operator_norm(weight, p).cpu(), norm, rtol=2e-4, atol=0)
    project_(weight, 3.0, p, method="rescale")
    assert_close(weight.cpu(), start * (3.0 / norm), rtol=2e-4, atol=0)


def _check_nearest_point(p: float, device: torch.device) -> None:
    start, axis = _create_matrix(0), 0 if p == 1 else 1
    weight = start.to(device, copy=True)
    project_(weight, 3.0, p)
    sums = start.abs().sort(axis, descending=True).values.cumsum(axis)
    thresholds = ((sums - 3.0) / torch.ones_like(sums).cumsum(axis)).amax(axis, keepdim=True)
    assert_close(weight.cpu(), start.sign() * (start.abs() - thresholds).relu(), rtol=0, atol=1e-5)


# Each raises if its result is wrong.
CHECKS: dict[str, Callable[[torch.device], None]] = {
    "optimiser step": _check_step,
    "noise": _check_noise,
    **{f"l{p:g} norm and projection": partial(_check_projection, p) for p in (1, 2, math.inf)},
    **{f"l{p:g} nearest point": partial(_check_nearest_point, p) for p in (1, math.inf)},
}
