"""A loss on the certified radii of a classifier."""

import math
from numbers import Real
from typing import Literal, override

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_DUAL_NORMS = {1: math.inf, 2: 2.0, math.inf: 1.0}
# On CUDA, the backward pass of `cdist` in ℓ1 and ℓ∞ allocates the differences of all its pairs.
# This limit on their elements trades launches for memory.
_MAX_DIFFERENCE_COUNT = 1 << 26


class PairMarginLoss(nn.Module):
    """Trains a classifier for certified accuracy at a radius of about `margin` in the `p`-norm.

    The classifier must be 1-Lipschitz up to its last layer, which is dense and needs no cap. With
    rows w of that layer's weight, an input of class y has a signed radius against each class j:

        r[j] = (logits[y] - logits[j]) / ‖w[y] - w[j]‖, in the dual norm of `p`.

    The smallest is the radius of `Certificate.compute_radii`. The loss is (1 - P^q) / q, where q is
    `saturation` and P = 1 / (1 + Σ exp((1 - r[j] / margin) / temperature)), summed over j ≠ y.

    Args:
        margin: The target radius. A larger one trades clean for certified accuracy. If the earlier
            layers are L-Lipschitz, pass L times the radius.
        p: The norm of the input's perturbation: 1, 2 or `math.inf`.
        temperature: The width of the transition around `margin`, as a fraction of `margin`.
        saturation: From 0 to 1. Zero gives the cross-entropy -log P. A positive value bounds the
            loss, so inputs that cannot be certified have almost no gradient. From about 0.8,
            training can stop fitting whole classes.
        reduction: "mean", "sum" or "none".

    >>> head = torch.nn.Linear(2, 2, bias=False)
    >>> _ = torch.nn.init.eye_(head.weight)
    >>> features, target = torch.tensor([[1.0, 0.0], [0.0, 1.0]]), torch.tensor([0, 0])
    >>> criterion = PairMarginLoss(margin=0.5, reduction="none")
    >>> criterion(head(features), target, head.weight).detach()
    tensor([0.2534, 2.3417])
    """

    def __init__(
        self,
        margin: float,
        p: float = 2,
        *,
        temperature: float = 0.35,
        saturation: float = 0.4,
        reduction: Literal["mean", "sum", "none"] = "mean",
    ) -> None:
        super().__init__()
        numbers = {"margin": margin, "p": p, "temperature": temperature, "saturation": saturation}
        for name, value in numbers.items():
            if isinstance(value, bool) or not isinstance(value, Real):
                raise TypeError(f"{name} must be a real number, got {value!r}")
        for name in ("margin", "temperature"):
            if not 0 < numbers[name] < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {numbers[name]}")
        if p not in _DUAL_NORMS:
            raise ValueError(f"p must be 1, 2 or math.inf, got {p}")
        if not 0 <= saturation <= 1:
            raise ValueError(f"saturation must be from 0 to 1, got {saturation}")
        if reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction must be "mean", "sum" or "none", got {reduction!r}')
        self.margin, self.p, self.temperature, self.saturation = map(float, numbers.values())
        self.reduction = reduction

    @override
    def forward(self, logits: Tensor, target: Tensor, head_weight: Tensor) -> Tensor:
        """Returns the loss, in float32 if `logits` has fewer bits.

        Args:
            logits: The last layer's output, of shape `(batch, classes)`.
            target: The int64 class indices, of shape `(batch,)`.
            head_weight: The last layer's weight, of shape `(classes, features)`. Do not detach it.
        """
        _check_arguments(logits, target, head_weight)
        dtype = torch.promote_types(logits.dtype, torch.float32)
        logits = logits.to(dtype)
        is_target = target[:, None] == torch.arange(logits.shape[1], device=target.device)
        differences = logits.gather(1, target[:, None]) - logits
        radii = differences / _compute_slopes(head_weight.to(dtype), target, _DUAL_NORMS[self.p])
        violations = ((1 - radii / self.margin) / self.temperature).masked_fill(is_target, 0)
        losses = F.cross_entropy(violations, target, reduction="none")
        if self.saturation:
            losses = torch.expm1(-self.saturation * losses) / -self.saturation
        if self.reduction == "none":
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()

    @override
    def extra_repr(self) -> str:
        names = "margin", "p", "temperature", "saturation", "reduction"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _check_arguments(logits: Tensor, target: Tensor, head_weight: Tensor) -> None:
    for name, value in (("logits", logits), ("target", target), ("head_weight", head_weight)):
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
        if name != "target" and not (value.is_floating_point() and value.dim() == 2):
            raise ValueError(
                f"{name} must be a floating-point matrix, got {value.dtype} of shape "
                f"{tuple(value.shape)}"
            )
    batch_size, class_count = logits.shape
    if class_count < 2:
        raise ValueError(f"logits must have at least 2 classes, got shape {tuple(logits.shape)}")
    if target.dtype != torch.int64 or target.shape != (batch_size,):
        raise ValueError(
            f"target must hold int64 class indices of shape ({batch_size},), got {target.dtype} of "
            f"shape {tuple(target.shape)}"
        )
    if len(head_weight) != class_count:
        raise ValueError(
            f"head_weight must have a row for each of the {class_count} classes of logits, got "
            f"shape {tuple(head_weight.shape)}"
        )


def _compute_slopes(weight: Tensor, target: Tensor, dual_norm: float) -> Tensor:
    """Returns the distance from each target's row to every row, or 1 where the two are equal.

    Equal rows have no finite radius. A slope of 1 gives a finite gradient that separates them.
    """
    # In ℓ2, `cdist` subtracts inner products, so an offset that all rows share costs precision.
    weight = weight - weight.detach().mean(0)
    uses_all_pairs = len(weight) <= len(target)
    rows = weight if uses_all_pairs else weight.index_select(0, target)
    chunks = [rows] if dual_norm == 2 else rows.split(_MAX_DIFFERENCE_COUNT // weight.numel() or 1)
    distances = torch.cat([torch.cdist(chunk, weight, dual_norm) for chunk in chunks])
    # That subtraction leaves equal rows a relative distance of about √ε.
    norms = torch.linalg.vector_norm(rows.detach(), dual_norm, dim=1, keepdim=True)
    slopes = distances.masked_fill(distances <= 4 * torch.finfo(weight.dtype).eps ** 0.5 * norms, 1)
    return slopes.index_select(0, target) if uses_all_pairs else slopes
