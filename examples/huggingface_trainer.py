"""A small vision transformer with Langevin noise and l2 caps, in Hugging Face's `Trainer`.

pip install transformers accelerate
python examples/huggingface_trainer.py [--epochs 10] [--output DIRECTORY] [--resume CHECKPOINT]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import torch
from common.image_data import load_digits
from torch import nn
from transformers import (
    Trainer,
    TrainerCallback,
    TrainerState,
    TrainingArguments,
    ViTConfig,
    ViTForImageClassification,
    set_seed,
)

import lipkern
from lipkern.optim import LangevinAdamW, layer_langevin

CAP = 1.0
CONSTRAINT_FILE = "constraint.pt"


class SaveConstraint(TrainerCallback):
    """`Trainer` saves the optimiser, and with it the seed. This adds the tracked l2 vectors."""

    def __init__(self, constraint: lipkern.Constraint) -> None:
        self.constraint = constraint

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if args.should_save:
            directory = Path(args.output_dir, f"checkpoint-{state.global_step}")
            torch.save(self.constraint.state_dict(), directory / CONSTRAINT_FILE)


def train_model(
    output: Path, epochs: int, resume: Path | None = None
) -> tuple[Trainer, lipkern.Constraint]:
    set_seed(0)
    config = ViTConfig(
        image_size=8,
        patch_size=4,
        num_channels=1,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_labels=10,
    )
    # Trainer's own loading misses the layers that transformers renames when it saves a ViT.
    model = (
        ViTForImageClassification.from_pretrained(resume)
        if resume
        else ViTForImageClassification(config)
    )
    optimizer = LangevinAdamW(layer_langevin(model, 0.3), lr=5e-3, sigma=1e-4)
    # The class token and the position embeddings are not layers; None says that this is known.
    constraint = lipkern.Constraint(model, {nn.Linear: CAP, "vit.embeddings": None}, p=2)
    constraint.attach(optimizer)
    if resume is not None:
        constraint.load_state_dict(torch.load(resume / CONSTRAINT_FILE, map_location="cpu"))

    training, test = (
        [{"pixel_values": x, "labels": y} for x, y in zip(*split, strict=True)]
        for split in load_digits()
    )
    trainer = Trainer(
        model,
        TrainingArguments(
            str(output),
            num_train_epochs=epochs,
            per_device_train_batch_size=64,
            per_device_eval_batch_size=512,
            save_strategy="epoch",
            report_to="none",
            dataloader_pin_memory=torch.cuda.is_available(),
        ),
        train_dataset=training,
        eval_dataset=test,
        compute_metrics=lambda p: {"accuracy": (p.predictions.argmax(1) == p.label_ids).mean()},
        callbacks=[SaveConstraint(constraint)],
        optimizers=(optimizer, None),  # Trainer adds its usual learning-rate schedule.
    )
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer, constraint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--output", type=Path, help="the directory for the checkpoints")
    parser.add_argument("--resume", type=Path, help="a checkpoint-* directory to resume from")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output = arguments.output or Path(temporary_directory)
        trainer, constraint = train_model(output, arguments.epochs, arguments.resume)
        accuracy = trainer.evaluate()["eval_accuracy"]
    print(constraint)
    print(f"test accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
