"""Trains a small character transformer with Muon under ℓ2 caps, beside exact clipping.

    python -m reproductions.l2_muon [--techniques eigh nearest float16 rescale] [--seeds 3]

Muon raises every singular value, so most of them reach the cap. "eigh" is exact clipping, and
"float16" is "nearest" in a GPU's arithmetic. The text is the part of the Python Software
Foundation's language reference that ships with Python as `pydoc_data.topics`.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

import lipkern
from lipkern._bench.torch_clipping import make_torch_clipping

from .common.gpu_arithmetic import emulate_gpu_clipping

TECHNIQUES = ("eigh", "nearest", "float16", "rescale")
WIDTH, HEAD_COUNT, BLOCK_COUNT, CONTEXT, BATCH_SIZE, SYMBOL_COUNT = 192, 4, 2, 64, 16, 128
MUON_RATE, ADAM_RATE, CAP = 0.05, 3e-3, 1.0


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_in = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.hidden_in = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.hidden_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.attention_in(F.layer_norm(x, [WIDTH])).unflatten(2, (3, HEAD_COUNT, -1))
        mixed = F.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.attention_out(mixed.transpose(1, 2).flatten(2))
        return x + self.hidden_out(F.gelu(self.hidden_in(F.layer_norm(x, [WIDTH]))))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.symbols = nn.Parameter(torch.randn(SYMBOL_COUNT, WIDTH) / 10)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH) / 10)
        self.blocks = nn.Sequential(*(Block() for _ in range(BLOCK_COUNT)))
        self.head = nn.Linear(WIDTH, SYMBOL_COUNT)

    def forward(self, sequences: Tensor) -> Tensor:
        """Returns the loss of predicting each symbol but the first."""
        x = self.blocks(F.embedding(sequences[:, :-1], self.symbols) + self.positions)
        return F.cross_entropy(self.head(F.layer_norm(x, [WIDTH])).mT, sequences[:, 1:])


class Result(NamedTuple):
    loss: float
    median_singular_value: float
    largest_norm: float
    projection_seconds: float


def load_sequences() -> tuple[Tensor, Tensor]:
    """Topics repeat each other's lines, so each line is kept once. A tenth is held out."""
    lines = dict.fromkeys(" ".join(x.split()) for x in "\n".join(topics.values()).splitlines())
    text = torch.tensor(list("\n".join(lines).encode("ascii", "ignore")))
    sequences = text.unfold(0, CONTEXT + 1, CONTEXT + 1)
    is_held_out = torch.arange(len(sequences)) % 10 == 0
    return sequences[~is_held_out], sequences[is_held_out]


def orthogonalize(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration. `torch.optim.Muon` uses bfloat16, which is slow on a CPU."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(
            gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445
        )
    return matrix


def make_projection(blocks: nn.Module, technique: str) -> Callable[[], None]:
    """Also brings the blocks within their caps."""
    method = "rescale" if technique == "rescale" else "nearest"
    constraint = lipkern.Constraint(blocks, CAP, p=2, method=method)
    constraint.project()
    if technique != "eigh":
        return constraint.project
    weights = list(blocks.parameters())
    return make_torch_clipping(weights, [CAP] * len(weights), technique)


def train(technique: str, seed: int, steps: int) -> Result:
    torch.manual_seed(seed)
    model, (training, held_out) = Transformer(), load_sequences()
    matrices = list(model.blocks.parameters())
    momenta = [torch.zeros_like(matrix) for matrix in matrices]
    adam = torch.optim.Adam([model.symbols, model.positions, *model.head.parameters()], ADAM_RATE)
    project, seconds = make_projection(model.blocks, technique), 0.0
    for batch in torch.randint(len(training), (steps, BATCH_SIZE)):
        model.zero_grad()
        model(training[batch]).backward()
        adam.step()
        with torch.no_grad():
            for matrix, momentum in zip(matrices, momenta, strict=True):
                assert matrix.grad is not None
                direction = matrix.grad.lerp(momentum.lerp_(matrix.grad, 0.05), 0.95)
                matrix.sub_(orthogonalize(direction), alpha=MUON_RATE)
        seconds -= time.process_time()
        with emulate_gpu_clipping(technique == "float16"):
            project()
        seconds += time.process_time()
    with torch.no_grad():
        values = torch.cat([torch.linalg.svdvals(matrix) for matrix in matrices])
        return Result(model(held_out).item(), values.median().item(), values.max().item(), seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--techniques", nargs="+", choices=TECHNIQUES, default=TECHNIQUES[:3])
    parser.add_argument("--seeds", type=int, default=3, help="runs of each technique")
    parser.add_argument("--steps", type=int, default=250)
    args = parser.parse_args()
    if args.seeds < 1 or args.steps < 1:
        parser.error("--seeds and --steps must be at least 1")
    results: dict[str, list[Result]] = {technique: [] for technique in args.techniques}
    cases = list(itertools.product(results, range(args.seeds)))
    for technique, seed in tqdm(cases, leave=False, disable=None):
        results[technique].append(train(technique, seed, args.steps))
    rows = []
    for technique, runs in results.items():
        losses = ", ".join(f"{run.loss:.4f}" for run in runs)
        loss, median, _, seconds = torch.tensor(runs).mean(0).tolist()
        rows.append([technique, loss, losses, median, max(x.largest_norm for x in runs), seconds])
    header = ["Technique", "Held-out loss", "By seed", "Median singular value", "Largest norm"]
    formats = ["", ".4f", "", ".2f", ".4f", ".1f"]
    print(tabulate(rows, [*header, "Projection, CPU s"], "github", floatfmt=formats))


if __name__ == "__main__":
    main()
