"""Projected gradient descent (PGD) on a classifier's margin, to test its certified radii."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .image_data import Split

BATCH_SIZE = 1000


def compute_margins(logits: Tensor, labels: Tensor) -> Tensor:
    """Returns the true logit minus the largest other one: negative for a misclassified image."""
    other_logits = logits.scatter(1, labels[:, None], -math.inf)
    return logits.gather(1, labels[:, None])[:, 0] - other_logits.amax(1)


def find_robust_images(
    model: nn.Module, data: Split, radii: Tensor | float, p: float, step_count: int = 10
) -> Tensor:
    """Returns which images keep their label under an attack within `radii`. p is 2 or infinity."""
    radii = torch.as_tensor(radii, dtype=data.images.dtype).expand(len(data.labels))
    batches = zip(*(x.split(BATCH_SIZE) for x in (*data, radii)), strict=True)
    return torch.cat([attack_batch(model, Split(x, y), r, p, step_count) for x, y, r in batches])


@torch.enable_grad()
def attack_batch(model: nn.Module, data: Split, radii: Tensor, p: float, step_count: int) -> Tensor:
    offsets = torch.zeros_like(data.images).flatten(1)  # They stay within the unit ball.
    is_correct = torch.ones_like(data.labels, dtype=torch.bool)
    for _ in range(step_count + 1 if radii.any() else 1):
        perturbation = (offsets.requires_grad_() * radii[:, None]).view_as(data.images)
        margins = compute_margins(model(data.images + perturbation), data.labels)
        is_correct &= margins > 0
        (gradient,) = torch.autograd.grad(margins.sum(), offsets)
        direction = F.normalize(gradient) if p == 2 else gradient.sign()
        offsets = offsets.detach() - direction * (2.5 / step_count)
        offsets = offsets.renorm(2, 0, 1) if p == 2 else offsets.clamp(-1, 1)
    return is_correct
