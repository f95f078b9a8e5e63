"""The training runs in data/checkpoint_format_2.pt.gz, which commit d5c4452 wrote with this module.

`python checkpoint_cases.py FILE` writes such a file. A new format gets a new file.
"""

import copy
import gzip
import math
import sys
from typing import NamedTuple

import torch
from torch import nn

import lipkern
from lipkern import optim

STEP_COUNT = 3
"""The number of steps before the checkpoint, and again after it."""


class Case(NamedTuple):
    optimizer_name: str
    options: dict
    p: object
    method: str
    relative: bool = False
    dtype: torch.dtype = torch.float32


ROW_L2 = (2, math.inf)
CASES = {
    "Adam": Case("LangevinAdam", {"amsgrad": True}, 2, "nearest"),
    "AdamW": Case("LangevinAdamW", {}, 1, "nearest", relative=True),
    "RMSprop": Case("LangevinRMSprop", {"momentum": 0.8, "centered": True}, math.inf, "nearest"),
    "Adadelta": Case("LangevinAdadelta", {}, 1, "rescale"),
    "SGD": Case("LangevinSGD", {"momentum": 0.8}, 2, "rescale", relative=True),
    "SGLD": Case("SGLD", {"localization": 2.0}, ROW_L2, "nearest"),
    "pSGLD": Case("SGLD", {"preconditioned": True, "warmup_steps": 2}, math.inf, "rescale"),
    "SGHMC": Case("SGHMC", {"localization": 2.0}, ROW_L2, "rescale"),
    "SGHMC-bfloat16": Case("SGHMC", {}, math.inf, "nearest", dtype=torch.bfloat16),
}


class Model(nn.Module):
    """`conv` runs at two input sizes, and `head` has spectral normalisation and no cap."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(2, 2, 3, padding=1), nn.BatchNorm1d(2)
        self.attention = nn.MultiheadAttention(2, 1, bias=False)
        self.recurrent = nn.LSTMCell(2, 2, bias=False)
        self.head = nn.Linear(3, 4, bias=False)

    def forward(self, x):
        return self.norm(self.conv(self.conv(x)[..., :3]))


def create_training(name, device, seed):
    """The objects with a `state_dict`. `seed` also scales the options that a checkpoint has."""
    case = CASES[name]
    torch.manual_seed(seed)
    model = Model()
    lipkern.nn.spectral_norm(model, layers=[model.head]).to(device, case.dtype)
    optimizer_type = getattr(optim, case.optimizer_name)
    if optimizer_type in (optim.SGLD, optim.SGHMC):
        params, noise = model.parameters(), {"temperature": 0.1 * seed}
        scheduler_type = optim.TemperatureScheduler
    else:
        params, noise = optim.layer_langevin(model, 0.6), {"sigma": 0.1 * seed}
        scheduler_type = optim.SigmaScheduler
    optimizer = optimizer_type(params, lr=0.02 * seed, seed=seed, **noise, **case.options)
    constraint = lipkern.Constraint(
        model,
        {nn.Module: 0.6, "head": None},
        case.p,
        method=case.method,
        relative=case.relative,
        example_input=torch.zeros(2, 2, 5, device=device, dtype=case.dtype),
    )
    if scheduler_type is optim.TemperatureScheduler:
        # The stored runs of samplers were projected, whereas `attach` now reflects their steps.
        optimizer.register_step_post_hook(lambda *_: constraint.project())
    else:
        constraint.attach(optimizer)
    scheduler = scheduler_type(optimizer, lambda epoch: 1 / (1 + epoch))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "constraint": constraint,
    }


def run_training(parts):
    """The gradients are exact in every dtype, and independent of torch's generator."""
    model = parts["model"]
    for _ in range(STEP_COUNT):
        model.head(model.conv.weight.new_zeros(3))  # One power iteration.
        for index, param in enumerate(model.parameters(), parts["scheduler"].last_epoch):
            values = (torch.arange(param.numel()) * 3 + index) % 8 - 3.5
            param.grad = (values / 4).view_as(param).to(param)
        parts["optimizer"].step()
        parts["scheduler"].step()


def copy_states(parts):
    return copy.deepcopy({key: part.state_dict() for key, part in parts.items()})


def write_checkpoint(path):
    checkpoint = {}
    for name in CASES:
        parts, checkpoint[name] = create_training(name, "cpu", seed=1), {}
        for stage in ("saved", "resumed"):
            run_training(parts)
            checkpoint[name][stage] = copy_states(parts)
    with gzip.open(path, "wb") as file:
        torch.save(checkpoint, file)


if __name__ == "__main__":
    write_checkpoint(sys.argv[1])
