"""Singular value clipping of dense layers in plain PyTorch, through the smaller Gram matrix."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .timing import Call

_SIGN_ITERATIONS = 6


def _clip_by_eigh_(matrices: list[Tensor], grams: Tensor) -> None:
    eigenvalues, eigenvectors = torch.linalg.eigh(grams)
    factors = eigenvalues.clamp_(min=1).rsqrt_().sub_(1)
    # Finding the vectors that matter synchronises, which eigh does anyway.
    counts = factors.count_nonzero(1).tolist()
    for matrix, left, factor, count in zip(matrices, eigenvectors, factors, counts, strict=True):
        if count:
            top = left[:, -count:]
            matrix.addmm_(top * factor[-count:], top.T @ matrix)


def _clip_by_newton_schulz_(matrices: list[Tensor], grams: Tensor) -> None:
    """Clips approximately. The matrices are not normalised, so norm / cap must be below 1.6."""
    grams.diagonal(dim1=1, dim2=2).sub_(1)
    sign = grams
    for _ in range(_SIGN_ITERATIONS):
        sign = torch.baddbmm(sign, sign @ sign, sign, beta=1.5, alpha=-0.5)
    excess = torch.baddbmm(grams, sign, grams, beta=0.5, alpha=0.5)
    changes = torch.baddbmm(excess, excess, excess, beta=-0.5, alpha=0.375)
    for matrix, change in zip(matrices, changes, strict=True):
        matrix.add_(change @ matrix)


CLIPPING_ALGORITHMS: dict[str, Callable[[list[Tensor], Tensor], None]] = {
    "eigh": _clip_by_eigh_,
    "newton_schulz": _clip_by_newton_schulz_,
}


def make_torch_clipping(weights: Sequence[Tensor], caps: Sequence[float], algorithm: str) -> Call:
    """Gram matrices of equal size form a batch."""
    batches = defaultdict(list)
    for weight, cap in zip(weights, caps, strict=True):
        matrix = weight.detach().T if len(weight) > weight.shape[1] else weight.detach()
        batches[len(matrix)].append((matrix, cap))

    def call() -> None:
        for size, layers in batches.items():
            grams = layers[0][0].new_empty(len(layers), size, size)
            for gram, (matrix, cap) in zip(grams, layers, strict=True):
                gram.addmm_(matrix, matrix.T, beta=0, alpha=cap**-2)
            CLIPPING_ALGORITHMS[algorithm]([matrix for matrix, _ in layers], grams)

    return call
