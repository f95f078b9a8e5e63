"""The training of the comparisons of projection methods: a margin loss and a one-cycle schedule."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.common.image_data import Split

from .certified_task import CLASS_COUNT, Loss, take_step
from .summary import Summary

BATCH_SIZE, MAX_LR = 128, 3e-3


class MarginLoss(NamedTuple):
    """Cross-entropy after subtracting `margin` from the true logit."""

    scale: float
    margin: float

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        penalties = self.margin * F.one_hot(labels, CLASS_COUNT)
        return F.cross_entropy(self.scale * (logits - penalties), labels)


def train_one_cycle(
    model: nn.Module, optimizer: torch.optim.Optimizer, data: Split, loss: Loss, steps: int
) -> None:
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, MAX_LR, steps)
    for batch in torch.randint(len(data.labels), (steps, BATCH_SIZE)):
        take_step(model, optimizer, loss, data, batch)
        scheduler.step()


def format_accuracy(radii: Tensor, radius: float) -> str:
    """Summarises the accuracy at `radius` over the seeds, which are the rows of `radii`."""
    return str(Summary.from_values((100 * (radii > radius).float().mean(1)).tolist()))
