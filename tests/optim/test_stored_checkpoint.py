"""A checkpoint of version 0.1, which every later version must resume. Never regenerate it.

It holds the state of each optimiser and of a constraint for each p after two steps of
`make_training`, and the model's weights after two more.
"""

import math
from pathlib import Path

import pytest
import torch
from support import INF, make_optimizer
from torch import nn

from lipkern import Constraint
from lipkern._backends.reference import step
from lipkern._backends.reference.noise import multiply_wide
from lipkern.optim._adadelta import AdadeltaConfig

CHECKPOINT = Path(__file__).parents[1] / "data" / "checkpoint_0.1.pt"
CASES = {"Adam": 2, "AdamW": 1, "RMSprop": INF, "Adadelta": 1, "SGD": INF}


def make_training(name, device, **options):
    model = nn.Sequential(nn.Conv1d(1, 2, 3), nn.BatchNorm1d(2), nn.Linear(3, 2)).to(device)
    optimizer = make_optimizer(name, model.parameters(), **options)
    example = torch.zeros(1, 1, 5, device=device)
    constraint = Constraint(model, 0.25, CASES[name], method="rescale", example_input=example)
    constraint.attach(optimizer)
    return {"model": model, "optimizer": optimizer, "constraint": constraint}


def run_training_steps(parts):
    """With gradients that do not depend on torch's generator."""
    for _ in range(2):
        for param in parts["model"].parameters():
            param.grad = (3 * param.detach()).cos()
        parts["optimizer"].step()


def generate_stored_noise(seed, index, step, elements, device):
    """The generator that wrote the checkpoint: Philox4x32-10, with two words for each pair."""
    values = []
    for element in elements:
        a, b, c, d = element // 4, 0, step, index
        for i in range(10):
            (high0, low0), (high1, low1) = (
                multiply_wide(a, 0xD2511F53),
                multiply_wide(c, 0xCD9E8D57),
            )
            key0, key1 = (seed + i * 0x9E3779B9) % 2**32, ((seed >> 32) + i * 0xBB67AE85) % 2**32
            a, b, c, d = high1 ^ b ^ key0, low1, high0 ^ d ^ key1, low0
        first, second = (c, d) if element & 2 else (a, b)
        radius = math.sqrt(-2 * math.log((first // 2 + 0.5) / 2**31))
        values.append(radius * (math.cos, math.sin)[element % 2](math.tau * second / 2**32))
    return torch.tensor(values)


def resume_training(name, device, stored):
    parts = make_training(name, device, lr=9.0, sigma=9.0, seed=None)
    for key, part in parts.items():
        part.load_state_dict(stored[key])
    for key, layer in parts["constraint"].state_dict()["layers"].items():
        torch.testing.assert_close(layer, stored["constraint"]["layers"][key], check_device=False)
    run_training_steps(parts)
    counts = [layer["counts"][1] for layer in parts["constraint"].state_dict()["layers"].values()]
    assert counts == [4, 4, 4]
    return parts["model"].state_dict()


@pytest.mark.parametrize("name", CASES)
def test_the_stored_checkpoint_resumes(device, use_backend, monkeypatch, name):
    """Every back end resumes as the reference, which with the old noise gives the stored result."""
    stored = torch.load(CHECKPOINT, weights_only=True)[name]
    error = 0.02 if CASES[name] == 2 else 1e-4  # l2 tracking may change within its tolerance.
    tolerances = {"rtol": error, "atol": error / 10, "check_device": False}
    actual, cpu = resume_training(name, device, stored), use_backend("reference")
    torch.testing.assert_close(actual, resume_training(name, cpu, stored), **tolerances)
    monkeypatch.setattr(step, "generate_normal", generate_stored_noise)
    monkeypatch.setattr(AdadeltaConfig, "get_noise_variance", lambda _: 0)  # As in that version.
    torch.testing.assert_close(resume_training(name, cpu, stored), stored["later"], **tolerances)
