"""Projections onto convex sets that contain every weight within the cap.

Each therefore moves a weight closer to all of those, and does not change one of them. Weights are
`[group, row, column]`, and `norm` has an estimate for each group.
"""

import torch
from torch import Tensor

from ..._core.linear_operator import Operator
from ..lanczos_config import LanczosLimits
from .lanczos import gather_columns


def clip_convolution(
    operator: Operator,
    weight: Tensor,
    vector: Tensor,
    norm: Tensor,
    cap: float,
    max_overshoot: float,
    limits: LanczosLimits,
) -> Tensor:
    """The nearest weight with uᵀ A v at the target, where u is the direction of A v."""
    columns = gather_columns(operator, torch.nn.functional.normalize(vector))
    image = weight @ columns / norm[:, None, None]
    length = image.norm(dim=(1, 2), keepdim=True)
    gradient = image / length @ columns.mT
    gain = length * norm[:, None, None]
    excess = (gain - cap).clamp(min=0)
    distance = excess + (limits.overshoot_share * excess).clamp(max=max_overshoot * cap)
    distance = distance.minimum(gain * limits.max_step)
    return weight - distance * gradient / gradient.square().sum((1, 2), keepdim=True)


def iterate_block(scaled: Tensor, block: Tensor, limits: LanczosLimits) -> tuple[Tensor, Tensor]:
    """One power iteration: an orthonormal basis of the block's image, and the next block."""
    image = block @ scaled.mT
    gram = image @ image.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.copy_(torch.where(diagonal > 0, diagonal * (1 + limits.ridge), 1))
    left = torch.linalg.solve_triangular(torch.linalg.cholesky(gram), image, upper=False)
    return left, left @ scaled


def clip_matrix(
    weight: Tensor, block: Tensor, iterations: int, norm: Tensor, cap: float, limits: LanczosLimits
) -> tuple[Tensor, Tensor]:
    """The nearest weight that is within the cap on the iterated block's image, and that block."""
    right = block
    for _ in range(iterations):
        left, right = iterate_block(weight / norm[:, None, None], right, limits)
    level = (cap / norm).clamp(min=1 / limits.max_shrinkage)[:, None, None]
    eigenvalues, eigenvectors = torch.linalg.eigh(right @ right.mT / level.square())
    shrinkage = eigenvectors * (1 - eigenvalues.clamp(min=1).rsqrt())[:, None] @ eigenvectors.mT
    return weight - left.mT @ shrinkage @ right * norm[:, None, None], right
