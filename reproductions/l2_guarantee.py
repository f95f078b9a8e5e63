"""Checks l2 caps in random training runs, by a dense float64 SVD of each layer at every step.

    python -m reproductions.l2_guarantee --seed 7 [--runs 240] [--tolerance 0.02] [--device cuda]

A run draws its network, optimiser, learning rate, noise, cap and method. Half of the runs replace
their weights midway. Each ends with idle steps, in which no layer may fall below its cap.
"""

import argparse
import copy
import math
import random
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import lipkern

from .common.gpu_arithmetic import emulate_gpu_clipping
from .common.relu_networks import build_classifier, get_input_shapes

NETWORKS = ("dense", "strided", "depthwise")
LEARNING_RATES = {
    "SGD": (3e-3, 1.0),
    "Adam": (3e-5, 3e-2),
    "RMSprop": (3e-5, 1e-2),
    "Muon": (3e-4, 1e-1),
}
IDLE_STEPS = 10


class Case(NamedTuple):
    network: str
    optimizer: str
    lr: float
    sigma: float
    cap: float
    method: str
    is_replaced: bool
    seed: int


class Result(NamedTuple):
    """Each value is a true norm divided by the cap."""

    largest: float
    projected_norms: list[float]
    """These are the norms of the layers that a projection has just changed."""
    idle_loss: float
    """The idle steps lowered a norm by at most this, not counting any excess over the cap."""


def sample_case(seed: int, index: int) -> Case:
    """Every 24 consecutive cases have each network with each optimiser and method."""
    generator = random.Random(f"{seed} {index}")
    optimizer = list(LEARNING_RATES)[index % 4]
    lr = math.exp(generator.uniform(*map(math.log, LEARNING_RATES[optimizer])))
    sigma = generator.choice([0, 10 ** generator.uniform(-4, -1.5)])
    cap, method = generator.choice([0.3, 0.5, 1, 2]), ("nearest", "rescale")[index // 12 % 2]
    options = cap, method, generator.random() < 0.5, generator.getrandbits(31)
    return Case(NETWORKS[index % 3], optimizer, lr, sigma, *options)


def build_network(name: str, generator: random.Random) -> nn.Sequential:
    """The network classifies 8 × 8 images."""
    if name == "dense":
        first, second = generator.randint(16, 200), generator.randint(16, 200)
        layers = [nn.Sequential(nn.Flatten(), nn.Linear(64, first)), nn.Linear(first, second)]
        feature_count = second
    else:
        width, size = generator.randint(3, 8), generator.choice([3, 3, 5])
        mode = generator.choice(["zeros", "zeros", "circular", "reflect"])
        groups = width if name == "depthwise" else 1
        layers = [
            nn.Conv2d(1, width, size, padding=size // 2, padding_mode=mode),
            nn.Conv2d(width, 2 * width, 3, 2, 1, groups=groups),
            nn.Conv2d(2 * width, 2 * width, 3, padding=1, groups=2 * width if groups > 1 else 1),
        ]
        feature_count = 32 * width
    return build_classifier(*layers, feature_count=feature_count)


def make_step(case: Case, model: nn.Module) -> Callable[[], Any]:
    parameters = list(model.parameters())
    if case.optimizer != "Muon":
        options = {"momentum": 0.9} if case.optimizer == "SGD" else {}
        optimizer_type = getattr(lipkern.optim, f"Langevin{case.optimizer}")
        return optimizer_type(
            parameters, lr=case.lr, sigma=case.sigma, seed=case.seed, **options
        ).step
    # Muon takes matrices only, so it gets flattened views of the weights.
    weights = [parameter for parameter in parameters if parameter.dim() > 1]
    matrices = [weight.detach().flatten(1) for weight in weights]
    optimizer = torch.optim.Muon(matrices, lr=case.lr, weight_decay=0)

    def step() -> None:
        for matrix, weight in zip(matrices, weights, strict=True):
            matrix.grad = weight.grad.flatten(1)
            matrix.add_(torch.randn_like(matrix), alpha=case.sigma * case.lr**0.5)
        optimizer.step()

    return step


@torch.no_grad()
def compute_true_norm(layer: Any, shape: torch.Size) -> float:
    matrix = layer.weight.cpu().double()
    if isinstance(layer, nn.Conv2d):
        linear = copy.deepcopy(layer).to("cpu", torch.float64)
        linear.bias = None
        basis = torch.eye(shape.numel(), dtype=torch.float64).view(-1, *shape[1:])
        matrix = linear(basis).flatten(1)
    return torch.linalg.svdvals(matrix)[0].item()


def run_case(case: Case, steps: int, device: torch.device, **options: Any) -> Result:
    torch.manual_seed(case.seed)
    model = build_network(case.network, random.Random(case.seed)).to(device)
    pixels, targets = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=device).view(-1, 1, 8, 8)
    labels, shapes = torch.tensor(targets, device=device), get_input_shapes(model, images[:1])
    step = make_step(case, model)
    constraint = lipkern.Constraint(
        model, case.cap, 2, method=case.method, example_input=images[:1], **options
    )

    def compute_ratios() -> Tensor:
        return torch.tensor([compute_true_norm(*item) / case.cap for item in shapes.items()])

    largest, projected_norms = 0.0, []
    for index, batch in enumerate(torch.randint(len(labels), (steps, 32))):
        model.zero_grad()
        F.cross_entropy(8 * model(images[batch]), labels[batch]).backward()
        step()
        if case.is_replaced and index == steps // 2:
            for layer in shapes:
                layer.reset_parameters()
                layer.weight.data *= case.cap * (1 + case.seed % 5)
        before = [layer.weight.detach().clone() for layer in shapes]
        constraint.project()
        ratios = compute_ratios()
        is_changed = [not x.equal(layer.weight) for x, layer in zip(before, shapes, strict=True)]
        largest = max(largest, ratios.max().item())
        projected_norms += ratios[torch.tensor(is_changed)].tolist()
    for _ in range(IDLE_STEPS):
        constraint.project()
    return Result(largest, projected_norms, (ratios.clamp(max=1) - compute_ratios()).max().item())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--runs", type=int, default=240)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--tolerance", type=float, default=0.02)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--float16", action="store_true", help="clip matrices as a GPU does")
    args = parser.parse_args()
    results = defaultdict(list)
    for index in tqdm(range(args.runs), leave=False, disable=None):
        case = sample_case(args.seed, index)
        with emulate_gpu_clipping(args.float16):
            result = run_case(case, args.steps, args.device, tolerance=args.tolerance)
        results[case.method, case.network].append(result)
        if not result.largest <= 1 + args.tolerance:
            tqdm.write(f"{result.largest:.4f} times the cap in {case}")
    rows = []
    for key, case_results in results.items():
        norms = torch.tensor([x for result in case_results for x in result.projected_norms])
        largest, _, idle_loss = map(max, zip(*case_results, strict=True))
        rows.append([*key, len(norms), largest, norms.median(), norms.min(), idle_loss])
    header = ["Method", "Network", "Projections", "Largest", "Median", "Lowest", "Idle loss"]
    print(tabulate(rows, header, "github", floatfmt=".4f"))


if __name__ == "__main__":
    main()
