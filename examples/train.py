"""Trains Gouk et al.'s MNIST network with Layer Langevin Adam, under Lipschitz caps.

    python examples/train.py --data digits    # about a minute, with nothing to download
    python examples/train.py                  # Fashion-MNIST

The first layers get noise. For the last fifth of the steps σ is 0 and the learning rate a tenth.
"""

import argparse
import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from common.image_data import DATA_SET_HELP, Split, compute_accuracy, load_data_set
from common.networks import build_cnn
from torch import nn
from tqdm import tqdm

import lipkern
from lipkern.optim import LangevinAdam, SigmaScheduler, layer_langevin

# These are the paper's caps by p, for Fashion-MNIST and for handwritten digits (MNIST).
FASHION_CAPS = {1: 48.0, 2: 8.0, math.inf: 36.0}
DIGIT_CAPS = {1: 32.0, 2: 8.0, math.inf: 16.0}
BATCH_SIZE = 100
NOISY_STEP_FRACTION = 0.8


class SectionTimer:
    """Sums the seconds of each part. It synchronises a GPU after each, which training need not."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.seconds = device, Counter[str]()

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.seconds[part] += time.perf_counter() - start

    def __str__(self) -> str:
        total = sum(self.seconds.values())
        shares = (f"{part} {seconds / total:.1%}" for part, seconds in self.seconds.items())
        return f"{total:.1f} s of training: {', '.join(shares)}"


def train_model(
    model: nn.Module, constraint: lipkern.Constraint, data: Split, args: argparse.Namespace
) -> SectionTimer:
    orders = (torch.randperm(len(data.labels)).to(args.device) for _ in range(args.epochs))
    batches = [batch for order in orders for batch in order.split(BATCH_SIZE)][: args.max_steps]
    decay_step = int(NOISY_STEP_FRACTION * len(batches))

    groups = layer_langevin(model, args.fraction)
    optimizer = LangevinAdam(groups, lr=args.lr, sigma=args.sigma, amsgrad=True)
    schedulers = [
        torch.optim.lr_scheduler.MultiStepLR(optimizer, [decay_step], gamma=0.1),
        SigmaScheduler(optimizer, lambda step: float(step < decay_step)),
    ]

    timer, progress = SectionTimer(args.device), tqdm(batches, unit="step")
    for batch in progress:
        with timer("forward and backward"):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data.images[batch]), data.labels[batch])
            loss.backward()
        with timer("optimiser step"):
            optimizer.step()
        # After constraint.attach(optimizer) the step would do this. Here it is timed separately.
        with timer("projection"):
            constraint.project()
        sigma = optimizer.param_groups[0]["sigma"]
        progress.set_postfix_str(f"loss {loss.item():.3f}, sigma {sigma:g}", refresh=False)
        for scheduler in schedulers:
            scheduler.step()
    return timer


def parse_device(name: str) -> torch.device:
    try:
        torch.zeros(1, device=name).item()
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise argparse.ArgumentTypeError(f"torch cannot use {name!r}: {reason}") from None
    return torch.device(name)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", default="fashion-mnist", help=DATA_SET_HELP)
    add("--p", type=float, choices=DIGIT_CAPS, default=math.inf, help="the norm (default: inf)")
    add("--cap", type=float, help="each layer's largest norm (default: the paper's for this p)")
    add("--method", choices=("nearest", "rescale"), default="nearest", help="default: nearest")
    add("--sigma", type=float, default=5e-4, help="the noise's size (default: %(default)s)")
    add("--fraction", type=float, default=0.3, help="the fraction of noisy layers (default: 0.3)")
    add("--lr", type=float, default=1e-3, help="the learning rate (default: %(default)s)")
    add("--epochs", type=int, help="default: 5, or 100 on the digits")
    add("--max-steps", type=int, help="shortens the run, and its schedule, to this many steps")
    add("--device", type=parse_device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--seed", type=int, default=0)
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    uses_digits = args.data == "digits"
    if args.epochs is None:
        args.epochs = 100 if uses_digits else 5
    if args.cap is None:
        args.cap = (DIGIT_CAPS if uses_digits else FASHION_CAPS)[args.p]
    for name in ("cap", "lr", "epochs", "max_steps"):
        if (value := getattr(args, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive and finite, got {value}")
    if not (0 <= args.sigma < math.inf and 0 <= args.fraction <= 1):
        parser.error("--sigma must be finite and not negative, and --fraction from 0 to 1")
    try:
        splits = load_data_set(args.data)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))
    except ModuleNotFoundError as error:
        parser.error(f'{error}: run pip install ".[examples]" in the source directory')
    training, test = (Split(*(tensor.to(args.device) for tensor in split)) for split in splits)

    torch.manual_seed(args.seed)
    model = build_cnn(training.images.shape[-1]).to(args.device, memory_format=torch.channels_last)
    constraint = lipkern.Constraint(
        model, args.cap, args.p, method=args.method, example_input=training.images[:1]
    )
    timer = train_model(model, constraint, training, args)
    print(f"\ntest accuracy: {compute_accuracy(model, test):.1f}%\n\n{constraint}\n\n{timer}")


if __name__ == "__main__":
    main()
