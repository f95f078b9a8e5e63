"""Estimates a local learning coefficient whose value is known, and plots the chains' traces.

    python examples/learning_coefficient.py [--chains 8] [--steps 20000] [--output FILE]

The model is a linear network of two 6 × 6 matrices whose target has rank 2. It has 72 parameters,
so a regular model's coefficient would be 36. Aoyagi and Watanabe's formula for reduced-rank
regression gives 16. The estimate of Lau et al. is nβ · (the mean loss of the samples - the loss at
θ₀), from a density at the temperature 1 / nβ that is localised around θ₀.
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import trange

from lipkern.optim import SGHMC

WIDTH, RANK = 6, 2
# The formula holds for equal widths, and an even sum of the hidden width and the rank.
TRUE_COEFFICIENT = (WIDTH + RANK) * (3 * WIDTH - RANK) / 8
INVERSE_TEMPERATURE = 3000
LOCALIZATION = 3


def sample_estimates(chain_count: int, step_count: int, seed: int) -> Tensor:
    """Returns nβ times the loss, which is 0 at θ₀, in the shape `[step, chain]`.

    Each chain is one index of the parameters' first axis, and so gets its own noise.
    """
    target = (torch.arange(WIDTH) < RANK).float().diag()
    first, second = (nn.Parameter(target.repeat(chain_count, 1, 1)) for _ in range(2))
    sampler = SGHMC(
        [first, second],
        lr=0.1,
        temperature=1 / INVERSE_TEMPERATURE,
        localization=LOCALIZATION / INVERSE_TEMPERATURE,
        seed=seed,
    )
    traces = torch.empty(step_count, chain_count)
    for step in trange(step_count, leave=False, disable=None):
        # This is the expected loss on standard normal inputs.
        losses = (second @ first - target).square().sum((1, 2)) / 2
        sampler.zero_grad()
        losses.sum().backward()
        sampler.step()
        traces[step] = INVERSE_TEMPERATURE * losses.detach()
    return traces


def plot_traces(traces: Tensor, path: Path) -> None:
    window = max(len(traces) // 100, 1)
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    means = traces.unfold(0, window, window).mean(2)
    axes.plot(window * (torch.arange(len(means)) + 0.5), means, linewidth=0.8)
    axes.axhline(TRUE_COEFFICIENT, color="black", linestyle="--", label="true coefficient")
    axes.set(xlabel="step", ylabel=f"nβ · loss, mean of {window} steps")
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chains", type=int, default=8)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("learning_coefficient.png"))
    options = parser.parse_args()
    if min(options.chains, options.steps) < 2:
        parser.error("--chains and --steps must be at least 2")
    if not options.output.parent.is_dir():
        parser.error(f"--output: there is no directory {options.output.parent}")

    traces = sample_estimates(options.chains, options.steps, options.seed)
    estimates = traces[options.steps // 4 :].mean(0)  # The first quarter is the burn-in.
    error = estimates.std() / options.chains**0.5
    print(f"estimate {estimates.mean():.2f} ± {error:.2f}, true value {TRUE_COEFFICIENT:g}")
    plot_traces(traces, options.output)


if __name__ == "__main__":
    main()
