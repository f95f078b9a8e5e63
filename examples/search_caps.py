"""Chooses a cap λ for each layer kind by held-out accuracy, after Gouk et al.

    python examples/search_caps.py

The script tunes a small CNN on the digits. For another model, import `search_caps` and pass a
function that trains under the given caps and returns a held-out score.
"""

import argparse
import math

import torch
import torch.nn.functional as F
from common.cap_search import Caps, compute_largest_norms, make_max_norm, search_caps
from common.image_data import Split, compute_accuracy, load_digits
from common.networks import build_cnn
from tabulate import tabulate
from torch import nn

import lipkern


def train_model(data: Split, steps: int, p: float, caps: Caps | None) -> nn.Module:
    torch.manual_seed(0)  # Trials then differ only in their caps.
    model = build_cnn(data.images.shape[-1], (16, 32))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    if caps is not None:
        constraint = lipkern.Constraint(
            model, make_max_norm(caps), p, example_input=data.images[:1]
        )
        constraint.attach(optimizer)
    for batch in torch.randint(len(data.labels), (steps, 32)):
        optimizer.zero_grad()
        F.cross_entropy(model(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--p", type=float, choices=(1, 2, math.inf), default=math.inf)
    parser.add_argument("--trials", type=int, default=8, help="default: %(default)s")
    parser.add_argument("--steps", type=int, default=300, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.trials, args.steps) < 1:
        parser.error(f"--trials and --steps must be positive, got {args.trials} and {args.steps}")

    (images, labels), test = load_digits()
    training, held_out = Split(images[:200], labels[:200]), Split(images[200:], labels[200:])

    def evaluate(caps: Caps) -> float:
        return compute_accuracy(train_model(training, args.steps, args.p, caps), held_out)

    uncapped = train_model(training, args.steps, args.p, None)
    norms = compute_largest_norms(uncapped, args.p, images[:1])
    trials = search_caps(evaluate, norms, args.trials)
    rows = [["no cap", *norms.values(), compute_accuracy(uncapped, held_out)]]
    rows += [[rank, *trial.caps.values(), trial.score] for rank, trial in enumerate(trials, 1)]
    print(tabulate(rows, ["rank", *norms, "held out (%)"], floatfmt=".2f"))

    best = train_model(training, args.steps, args.p, trials[0].caps)
    print(
        f"\ntest accuracy: {compute_accuracy(best, test):.1f}% under the best caps, "
        f"{compute_accuracy(uncapped, test):.1f}% without caps"
    )


if __name__ == "__main__":
    main()
