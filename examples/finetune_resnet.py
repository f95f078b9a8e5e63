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
from image_data import Split, digits, fashion_mnist
from torch import Tensor, nn
from tqdm import trange

import lipkern
from lipkern.optim import LangevinAdamW, layer_langevin

MODEL = "timm/resnet18.a1_in1k"
IMAGE_SIZE = 32
BATCH_SIZE = 32


def compute_logits(model: nn.Module, images: Tensor) -> Tensor:
    return model(F.interpolate(images, IMAGE_SIZE, mode="bilinear").expand(-1, 3, -1, -1))


def finetune(model: nn.Module, data: Split, steps: int, slack: float) -> lipkern.Constraint:
    # Batch norms keep their pretrained statistics, on which their norms, and so their caps, rest.
    model.eval()
    optimizer = LangevinAdamW(layer_langevin(model, 0.3), sigma=1e-5)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, steps)
    # The new classifier has no pretrained norm to keep.
    constraint = lipkern.Constraint(model, {"*": slack, "fc": None}, p=math.inf, relative=True)
    constraint.attach(optimizer)
    for _ in trange(steps, leave=False):
        batch = torch.randint(len(data.labels), (BATCH_SIZE,))
        optimizer.zero_grad()
        F.cross_entropy(compute_logits(model, data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return constraint


@torch.no_grad()
def accuracy(model: nn.Module, data: Split) -> float:
    predictions = torch.cat(
        [compute_logits(model, images).argmax(1) for images in data.images.split(256)]
    )
    return (predictions == data.labels).float().mean().item()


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
    splits = digits() if arguments.digits else fashion_mnist(arguments.data)
    train, test = (Split(images.to(device), labels.to(device)) for images, labels in splits)
    model = timm.create_model(f"hf-hub:{MODEL}", pretrained=True, num_classes=10).to(device)
    print(finetune(model, train, arguments.steps, arguments.slack))
    print(f"test accuracy {accuracy(model, test):.1%}")


if __name__ == "__main__":
    main()
