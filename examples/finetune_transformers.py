"""Fine-tunes a pretrained transformer with and without caps, and compares the held-out losses.

    pip install transformers timm tensorboard
    python examples/finetune_transformers.py gpt2 [--text FILE]
    python examples/finetune_transformers.py vit [--data DIRECTORY | --digits]
    tensorboard --logdir runs

Each layer's cap is its pretrained norm times `--max-norm`. TensorBoard gets every layer's norm, cap
and hit rate. distilgpt2 learns a UTF-8 text, by default Python's language reference, and ViT-Tiny
learns Fashion-MNIST.
"""

import argparse
import copy
import math
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from common.image_data import load_digits, load_fashion_mnist, resize_to_rgb
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import trange

import lipkern
from lipkern.optim import LangevinAdamW

SEQUENCE_LENGTH = 64
IMAGE_SIZE = 96
LOG_INTERVAL = 10


class Task(NamedTuple):
    model: nn.Module
    train: tuple[Tensor, ...]
    held_out: tuple[Tensor, ...]
    compute_loss: Callable[..., Tensor]
    """Its arguments are the model and the tensors of a batch."""
    batch_size: int
    lr: float
    uncapped_layers: tuple[str, ...] = ()


def load_language_task(options: argparse.Namespace) -> Task:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    try:
        text = options.text.read_text("utf-8-sig") if options.text else "\n".join(topics.values())
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"--text must be a readable UTF-8 file: {error}") from None
    tokens = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    if len(tokens) < 10 * SEQUENCE_LENGTH:
        raise SystemExit(f"--text needs {10 * SEQUENCE_LENGTH} tokens or more, got {len(tokens)}")
    sequences = tokens.unfold(0, SEQUENCE_LENGTH, SEQUENCE_LENGTH)
    held_out_count = min(len(sequences) // 10, 64)
    train, held_out = sequences[:-held_out_count], sequences[-held_out_count:]

    def compute_loss(model: nn.Module, batch: Tensor) -> Tensor:
        return F.cross_entropy(model(batch[:, :-1]).logits.flatten(0, 1), batch[:, 1:].flatten())

    model = AutoModelForCausalLM.from_pretrained(name)
    # The head is tied to the embedding, whose norm says nothing about the blocks.
    return Task(model, (train,), (held_out,), compute_loss, 4, 1e-4, ("lm_head",))


def load_image_task(options: argparse.Namespace) -> Task:
    import timm

    name = "hf-hub:timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    model = timm.create_model(name, pretrained=True, num_classes=10, img_size=IMAGE_SIZE)
    train, test = load_digits() if options.digits else load_fashion_mnist(options.data)

    def compute_loss(model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(model(resize_to_rgb(images, IMAGE_SIZE)), labels)

    uncapped = "head", "cls_token", "pos_embed"  # The new head has no pretrained norm to keep.
    return Task(model, train, tuple(x[:1024] for x in test), compute_loss, 32, 1e-4, uncapped)


@torch.no_grad()
def evaluate_model(model: nn.Module, task: Task) -> float:
    model.eval()
    batches = zip(*(x.split(task.batch_size) for x in task.held_out), strict=True)
    total = sum(len(batch[0]) * task.compute_loss(model, *batch).item() for batch in batches)
    return total / len(task.held_out[0])


def finetune_model(task: Task, options: Any, is_capped: bool) -> nn.Module:
    torch.manual_seed(options.seed)
    model = copy.deepcopy(task.model).train()
    optimizer = LangevinAdamW(model.parameters(), lr=task.lr, sigma=0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, task.lr, options.steps)
    max_norm = {"*": options.max_norm} | dict.fromkeys(task.uncapped_layers)
    constraint = lipkern.Constraint(model, max_norm, math.inf, relative=True)
    if is_capped:
        constraint.attach(optimizer)
    run_name = "capped" if is_capped else "uncapped"
    with SummaryWriter(options.log_directory / options.model / run_name) as writer:
        for step in trange(options.steps, desc=run_name, leave=False, disable=None):
            indices = torch.randint(len(task.train[0]), (task.batch_size,))
            optimizer.zero_grad()
            loss = task.compute_loss(model, *(x[indices] for x in task.train))
            loss.backward()
            optimizer.step()
            schedule.step()
            if step % LOG_INTERVAL == 0:
                metrics = constraint.get_metrics().to_dict() if is_capped else {}
                for tag, value in {"loss": loss.item(), **metrics}.items():
                    writer.add_scalar(tag, value, step)
    if is_capped:
        print(constraint)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=["gpt2", "vit"])
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--text", type=Path, help="for gpt2, a text file")
    source.add_argument("--data", type=Path, help="for vit, the directory of Fashion-MNIST")
    source.add_argument("--digits", action="store_true", help="for vit, scikit-learn's digits")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--max-norm", type=float, default=1.0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--log-directory", type=Path, default=Path("runs"))
    options = parser.parse_args()
    if options.steps < 1 or not options.max_norm > 0:
        parser.error("--steps and --max-norm must be positive")

    torch.manual_seed(options.seed)
    task = (load_language_task if options.model == "gpt2" else load_image_task)(options)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    train, held_out = (tuple(x.to(device) for x in split) for split in (task.train, task.held_out))
    task = task._replace(model=task.model.to(device), train=train, held_out=held_out)
    losses = [evaluate_model(task.model, task)]
    losses += [evaluate_model(finetune_model(task, options, x), task) for x in (False, True)]
    print("held-out loss: pretrained {:.4f}, uncapped {:.4f}, capped {:.4f}".format(*losses))


if __name__ == "__main__":
    main()
