"""A model with lipkern's spectral normalisation, the same with torch's, and their comparison."""

import torch
from support import randn
from torch import nn
from torch.nn.utils import parametrizations

from lipkern.nn import spectral_norm

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


class Critic(nn.Module):
    """`shared` is read twice in a forward pass, and `spare` only on request."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 10, 3, padding=1),
            nn.BatchNorm2d(10),
            nn.Tanh(),
            nn.ConvTranspose2d(10, 6, 2, groups=2),
            nn.Flatten(),
            nn.Linear(150, 9),
        )
        self.shared, self.spare = nn.Linear(9, 9), nn.Linear(9, 9)
        self.head = nn.Linear(9, 1)

    def forward(self, x, uses_spare=False):
        x = self.shared(self.shared(self.body(x)).tanh())
        return self.head(self.spare(x) if uses_spare else x.tanh())


def apply_torchs(model, apply=parametrizations.spectral_norm, **options):
    for module in list(model.modules()):
        if isinstance(module, LAYERS):
            apply(module, **options)
    return model


def make_pair(device="cpu", dtype=torch.float64, create=Critic, **options):
    """lipkern's model and torch's, from the same seed."""
    models = []
    for apply in (spectral_norm, apply_torchs):
        torch.manual_seed(0)
        models.append(apply(create().to(device, dtype), **options))
    return models


def make_input(model, seed=0):
    like = next(model.parameters())
    return randn(2, 3, 4, 4, seed=seed, device=like.device, dtype=like.dtype)


def assert_same_behaviour(models, run, **tolerances):
    """`run` returns outputs. Also compares the gradients, and the state with u and v."""
    results = [
        (run(model), [p.grad for p in model.parameters()], model.state_dict()) for model in models
    ]
    torch.testing.assert_close(*results, **tolerances)


def train(model, step_count=3, **arguments):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for seed in range(step_count):
        optimizer.zero_grad()
        outputs.append(model(make_input(model, seed), **arguments))
        outputs[-1].square().sum().backward()
        optimizer.step()
    return outputs
