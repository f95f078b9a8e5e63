"""Fine-tunes a pretrained ResNet-18 so that no layer's norm outgrows its pretrained value.

    pip install timm
    python examples/finetune_resnet.py [--data DIRECTORY | --digits] [--steps 300] [--slack 1.0]

One cap cannot suit a pretrained model, whose layers' norms differ by orders of magnitude. So each
layer's cap is its own norm times `--slack`.
"""

import argparse
import math
from pathlib import Path

import timm
import torch
import torch.nn.functional as F
from common.image_data import (
    Split,
    compute_accuracy,
    load_digits,
    load_fashion_mnist,
    resize_to_rgb,
)
from torch import nn
from tqdm import trange

import lipkern
from lipkern.optim import LangevinAdamW, layer_langevin

MODEL = "timm/resnet18.a1_in1k"
IMAGE_SIZE = 32
BATCH_SIZE = 32


def finetune_model(model: nn.Module, data: Split, steps: int, slack: float) -> lipkern.Constraint:
    # Batch norms keep their pretrained statistics, on which their norms and caps depend.
    model.eval()
    optimizer = LangevinAdamW(layer_langevin(model, 0.3), sigma=1e-5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps)
    # The new classifier has no pretrained norm to keep.
    constraint = lipkern.Constraint(model, {"*": slack, "fc": None}, p=math.inf, relative=True)
    constraint.attach(optimizer)
    for _ in trange(steps, leave=False):
        batch = torch.randint(len(data.labels), (BATCH_SIZE,))
        optimizer.zero_grad()
        logits = model(resize_to_rgb(data.images[batch], IMAGE_SIZE))
        F.cross_entropy(logits, data.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return constraint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--data", type=Path, help="the directory that holds Fashion-MNIST")
    source.add_argument("--digits", action="store_true", help="use scikit-learn's digits instead")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--slack", type=float, default=1.0)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    splits = load_digits() if arguments.digits else load_fashion_mnist(arguments.data)
    train, test = (Split(images.to(device), labels.to(device)) for images, labels in splits)
    model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=10).to(device)
    print(finetune_model(model, train, arguments.steps, arguments.slack))
    test = Split(resize_to_rgb(test.images, IMAGE_SIZE), test.labels)
    print(f"test accuracy {compute_accuracy(model, test):.1f}%")


if __name__ == "__main__":
    main()
