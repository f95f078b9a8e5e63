"""Estimates a Wasserstein distance of 1 with a critic whose layers are capped at 1 in ℓ2.

    python examples/wasserstein_critic.py [--seeds 3]

The two distributions are uniform on concentric spheres of radii 1 and 2 in 16 dimensions. An
estimate is divided by the critic's certified Lipschitz bound, so it is a lower bound.
"""

import argparse
import itertools
import statistics

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import lipkern
from lipkern.nn import GroupSort

METHODS = ("nearest", "rescale", "spectral_norm")
WIDTHS = (16, 64, 64, 64, 1)


def compute_gap(critic: nn.Module, sample_count: int) -> Tensor:
    inner, outer = F.normalize(torch.randn(2, sample_count, WIDTHS[0]), dim=2)
    return critic(2 * outer).mean() - critic(inner).mean()


def estimate_distance(method: str, steps: int, seed: int) -> float:
    torch.manual_seed(seed)
    layers = [nn.Linear(*sizes) for sizes in itertools.pairwise(WIDTHS)]
    critic = nn.Sequential(*[module for layer in layers for module in (layer, GroupSort())][:-1])
    if method == "spectral_norm":
        for layer in layers:
            nn.utils.parametrizations.spectral_norm(layer)
    optimizer = torch.optim.Adam(critic.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps)
    if method != "spectral_norm":
        lipkern.Constraint(critic, 1.0, p=2, method=method).attach(optimizer)
    for _ in range(steps):
        optimizer.zero_grad()
        (-compute_gap(critic, 256)).backward()
        optimizer.step()
        scheduler.step()
    certificate = lipkern.certify(critic, torch.zeros(1, WIDTHS[0]), p=2, search_steps=0)
    with torch.no_grad():
        return compute_gap(critic.eval(), 100_000).item() / float(certificate.upper)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method")
    parser.add_argument("--steps", type=int, default=1500)
    args = parser.parse_args()
    if args.seeds < 2 or args.steps < 1:
        parser.error("--seeds must be at least 2, and --steps at least 1")
    for method in METHODS:
        values = [estimate_distance(method, args.steps, seed) for seed in range(args.seeds)]
        print(f"{method:14}{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f}")


if __name__ == "__main__":
    main()
