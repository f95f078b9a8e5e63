"""Certified radii from logits: each margin, divided by a bound on that margin's slope."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .precision import Arithmetic, check_precision
from .reader import is_float
from .rounding import LINALG_ERROR, compute_ones_norm, get_dual_order, round_down, round_up

# With this many logits in a chunk, each temporary takes 8 MiB, whatever the number of classes.
_MAX_CHUNK_ENTRIES = 2**20


class ClassVectors(NamedTuple):
    """Logit i minus logit j has a slope of at most `scale · ‖rows[i] - rows[j]‖`, in the dual norm.

    The exact rows differ from `rows` by a matrix whose spectral norm is at most `error`.
    """

    rows: Tensor
    error: float
    scale: float
    p: float
    """The norm of the features, whose dual measures the rows."""

    def compute_slopes(self, classes: Tensor) -> Tensor:
        """Element `[k, j]` is the bound for `classes[k]` against class j."""
        rows, width, p = self.rows, self.rows.shape[1], self.p
        relative_error = (width + 2) * LINALG_ERROR
        if p == 2:  # A matrix product is an order of magnitude faster than the differences.
            squares = torch.linalg.vector_norm(rows, dim=1).square_()
            sums = squares[classes, None] + squares
            distances = sums.addmm_(rows[classes], rows.T, beta=1 + relative_error, alpha=-2)
            distances.clamp_min_(0).sqrt_()
        else:
            distances = torch.cdist(rows[classes], rows, get_dual_order(p))
        error = 2 * self.error * (math.sqrt(width) if p == math.inf else 1)
        return distances.mul_(round_up(1 + relative_error)).add_(error).mul_(self.scale)


class OutputBounds(NamedTuple):
    """What a certificate knows about the model's outputs, besides their Lipschitz bound."""

    shapes: list[torch.Size]
    """The shapes of the floating-point outputs on the example input."""
    class_vectors: list[ClassVectors]
    mixes_batch: bool = False
    arithmetic: Arithmetic = Arithmetic()


def compute_radii(logits: Tensor, p: float, upper: float, outputs: OutputBounds | None) -> Tensor:
    """`p` is the logits' norm. `outputs` is None for a certificate constructed from its fields."""
    if not is_float(logits):
        actual = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise TypeError(f"logits must be a floating-point tensor, got {actual}")
    outputs = outputs or OutputBounds([logits.shape], [])
    _check_shape(logits, outputs)
    check_precision(logits.detach(), outputs.arithmetic)
    class_count = logits.shape[-1]
    flat = logits.detach().reshape(-1, class_count)
    top_logits, predictions = (x.cpu() for x in flat.max(1))
    if not top_logits.isfinite().all():  # `max` propagates NaN.
        index = int(top_logits.isfinite().logical_not().nonzero()[0])
        raise ValueError(
            f"logits must have no NaN and a finite maximum, but that of input {index} is "
            f"{top_logits[index].item()}"
        )
    max_slope = round_up(upper * compute_ones_norm(2, get_dual_order(p)))
    radii = torch.empty(len(flat), dtype=torch.float64, device="cpu")
    # The inputs are sorted by prediction, so that a class's slopes are computed about once.
    for indices in predictions.argsort().split(max(1, _MAX_CHUNK_ENTRIES // class_count)):
        margins = _compute_margins(flat[indices.to(flat.device)].cpu(), predictions[indices])
        slopes = margins.new_tensor(max_slope)
        classes, inverse = predictions[indices].unique(return_inverse=True)
        for class_vectors in outputs.class_vectors:
            slopes = class_vectors.compute_slopes(classes)[inverse].fmin(slopes)
        if upper > 0:  # A slope that underflowed is not zero.
            slopes = slopes.clamp_min(torch.finfo(torch.float64).tiny)
        ratios = (margins / slopes).nan_to_num_(0, math.inf)
        radii[indices] = ratios.scatter_(1, predictions[indices, None], math.inf).amin(1)
    return _cast_down(radii, logits.dtype).view(logits.shape[:-1]).to(logits.device)


def _check_shape(logits: Tensor, outputs: OutputBounds) -> None:
    if len(outputs.shapes) != 1:
        raise ValueError(
            "compute_radii needs a model with one floating-point output, but this one has "
            f"{len(outputs.shapes)}: certify a module that returns only the logits"
        )
    (shape,) = outputs.shapes
    if not shape:
        raise ValueError("compute_radii needs at least 2 classes, but the output is a scalar")
    expected = shape[1:] or shape
    if logits.shape[-len(expected) :] != expected:
        raise ValueError(
            f"logits.shape must end in {tuple(expected)}, since the certified model's output has "
            f"shape {tuple(shape)}, got {tuple(logits.shape)}"
        )
    if outputs.mixes_batch and logits.shape != shape:
        raise ValueError(
            f"logits must have the certified output's shape {tuple(shape)}, got "
            f"{tuple(logits.shape)}: the model's result for one input depends on the others in "
            "its batch, so the bound holds only for the example's batch size"
        )
    if logits.shape[-1] < 2:
        raise ValueError(
            f"logits must have at least 2 classes on the last axis, got shape {tuple(logits.shape)}"
            ". For one logit with a threshold of 0, the radius is logits.abs() / certificate.upper"
        )


def _compute_margins(logits: Tensor, predictions: Tensor) -> Tensor:
    """The predicted logit minus each logit, less one unit in the last place of both."""
    info, values = torch.finfo(logits.dtype), logits.double()
    errors = values.abs().add_(info.tiny).mul_(info.eps).nan_to_num_(posinf=0)
    lowest_top = (values - errors).gather(1, predictions[:, None])
    return (lowest_top - (values + errors)).clamp_min_(0)


def _cast_down(radii: Tensor, dtype: torch.dtype) -> Tensor:
    radii = radii * round_down(1.0)
    nearest = radii.to(dtype)
    return torch.where(nearest > radii, nearest.nextafter(torch.zeros_like(nearest)), nearest)
