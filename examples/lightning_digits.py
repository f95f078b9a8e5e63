"""Layer Langevin under Lipschitz caps, in PyTorch Lightning.

pip install lightning
python examples/lightning_digits.py [--epochs 10] [--precision bf16-mixed] [--devices 2]
"""

import argparse
import math
from typing import Any

import lightning
import torch.nn.functional as F
from common.image_data import load_digits
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset

import lipkern
from lipkern.optim import LangevinAdam, layer_langevin


class Classifier(lightning.LightningModule):
    def __init__(self, cap: float = 6.0) -> None:
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
            *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(32 * 4 * 4, 10)),
        )
        # It follows the model to whichever device Lightning picks.
        self.constraint = lipkern.Constraint(self.net, cap, p=math.inf)

    def configure_optimizers(self) -> Optimizer:
        optimizer = LangevinAdam(layer_langevin(self.net, 0.5), lr=3e-3, sigma=5e-4)
        self.constraint.attach(optimizer)
        return optimizer

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        accuracy = (self.net(batch[0]).argmax(1) == batch[1]).float().mean()
        self.log("accuracy", accuracy, prog_bar=True, sync_dist=True)

    # Lightning saves the optimiser, and with it the seed. These two add the constraint.
    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["constraint"] = self.constraint.state_dict()

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.constraint.load_state_dict(checkpoint["constraint"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--devices", type=int, default=1)
    arguments = parser.parse_args()

    lightning.seed_everything(0)
    train, test = (TensorDataset(*split) for split in load_digits())
    model = Classifier()
    trainer = lightning.Trainer(
        max_epochs=arguments.epochs,
        precision=arguments.precision,
        devices=arguments.devices,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
    )
    trainer.fit(model, DataLoader(train, 64, shuffle=True), DataLoader(test, 512))
    trainer.print(model.constraint)
    trainer.print(f"test accuracy {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
