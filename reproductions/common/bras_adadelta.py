"""The Langevin Adadelta rule of Bras's code, in plain PyTorch, for comparison with lipkern's."""

import torch
from torch.optim.optimizer import ParamsT


class BrasAdadelta(torch.optim.Optimizer):
    """Adadelta whose `acc_delta` averages the squared change of the parameter.

    That change includes `lr` and the noise. `lipkern.optim.LangevinAdadelta` follows torch, and
    averages the squared direction `P * grad`, without `lr`, plus the variance of the noise.
    """

    def __init__(
        self, params: ParamsT, lr: float, rho: float, sigma: float, seed: int, eps: float = 1e-6
    ) -> None:
        super().__init__(params, {"lr": lr, "rho": rho, "sigma": sigma, "eps": eps})
        self.generator = torch.Generator().manual_seed(seed)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            lr, rho, sigma, eps = (group[name] for name in ("lr", "rho", "sigma", "eps"))
            for param in group["params"]:
                if not (state := self.state[param]):
                    state["square_avg"] = torch.zeros_like(param)
                    state["acc_delta"] = torch.zeros_like(param)
                square_avg = state["square_avg"].lerp_(param.grad.square(), 1 - rho)
                step_size = lr * ((state["acc_delta"] + eps) / (square_avg + eps)).sqrt_()
                change = -step_size * param.grad
                if sigma:
                    noise = torch.randn(param.shape, generator=self.generator)
                    change.addcmul_(step_size.sqrt_(), noise, value=sigma)
                state["acc_delta"].lerp_(change.square(), 1 - rho)
                param.add_(change)
