"""Lanczos on AᵀA, from and to a stored vector. docs/l2.md explains the method."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._core.layout import get_widest_dtype
from ..._core.linear_operator import Operator, get_window_tables
from ..lanczos_config import Estimates, LanczosConfig, get_limits
from .noise import scramble


def get_matrices(operator: Operator, weight: Tensor) -> Tensor:
    """`[group, row, channel and tap]`, in a precision that autocast and TF32 do not touch."""
    shape = operator.groups, operator.rows, operator.channels * operator.taps
    return weight.detach().to(get_widest_dtype(weight.device)).reshape(shape)


def gather_columns(operator: Operator, x: Tensor) -> Tensor:
    """From `[group, channel and input]` to `[group, channel and tap, output]`."""
    padded = F.pad(x.unflatten(1, (operator.channels, operator.inputs)), (0, 1))
    return padded[:, :, get_window_tables(operator.window, x.device)[0]].flatten(1, 2)


def apply_gram(operator: Operator, matrix: Tensor, x: Tensor) -> Tensor:
    """AᵀA x for each group."""
    columns = matrix.mT @ (matrix @ gather_columns(operator, x))
    padded = F.pad(columns.unflatten(1, (operator.channels, operator.taps)).flatten(2), (0, 1))
    return padded[:, :, get_window_tables(operator.window, x.device)[1]].sum(2).flatten(1)


def run_lanczos_(
    operators: Sequence[Operator],
    weights: Sequence[Tensor],
    vectors: Sequence[Tensor],
    config: LanczosConfig,
) -> Estimates:
    """One restart of a converged search."""
    limits, key = get_limits(vectors[0].dtype), get_key(config.step_count, 0)
    groups = []
    for operator, weight, vector in zip(operators, weights, vectors, strict=True):
        matrices = get_matrices(operator, weight)
        scaled = matrices / (scale := find_scale(matrices))
        basis = KrylovBasis(perturb(vector, config.jitter, key), limits.floor)
        for _ in range(config.max_iterations):
            basis.extend(apply_gram(operator, scaled, basis.vectors[-1]))
        value, residual, next_vector = basis.compute_ritz_pair(limits.squarings)
        vector.copy_(torch.where(((value > 0) & value.isfinite())[:, None], next_vector, vector))
        groups.append(torch.stack([value.sqrt() * scale, residual], dim=1).to(vector.dtype))
    return collect_estimates(groups)


def collect_estimates(groups: list[Tensor]) -> Estimates:
    return Estimates(torch.stack([layer[:, 0].max() for layer in groups]), torch.cat(groups))


def find_scale(matrices: Tensor) -> Tensor:
    """A divisor that keeps squares in range."""
    largest = F.pad(matrices.flatten(), (0, 1)).abs().max()
    return largest.clamp(min=torch.finfo(matrices.dtype).tiny)


def get_key(step_count: Tensor, first_iteration: int) -> Tensor:
    """Of the random numbers of a search that starts at this index of the schedule."""
    step_key = (step_count.reshape(()) & 0x7FFFFFFF) * 0x7FEB352D
    return (step_key + first_iteration * 0x2C1B3C6D) & 0xFFFFFFFF


def hash_indices(like: Tensor, key: Tensor) -> Tensor:
    """32 bits for each element."""
    indices = torch.arange(like.numel(), device=like.device).view(like.shape)
    return scramble(indices & 0xFFFFFFFF, key, key)


def perturb(vectors: Tensor, length: float, key: Tensor) -> Tensor:
    """Adds uniform noise of this root mean square length along the last axis."""
    bits = (hash_indices(vectors, key) >> 8).to(get_widest_dtype(vectors.device))
    uniform = bits * 2.0**-23 - 1 + 2.0**-24
    return vectors + length * (3 / max(vectors.shape[-1], 1)) ** 0.5 * uniform


def safe_divide(x: Tensor, divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 0, x / divisor)


class KrylovBasis:
    """An orthonormal basis of the power iterates of each group, and AᵀA in that basis."""

    def __init__(self, start: Tensor, floor: float) -> None:
        self.vectors = [safe_divide(start, start.norm(dim=1, keepdim=True))]
        self.floor = floor
        self.alphas: list[Tensor] = []
        self.betas: list[Tensor] = []

    def extend(self, z: Tensor) -> None:
        beta = self.betas[-1] if self.betas else 0
        alpha = (z * self.vectors[-1]).sum(1, keepdim=True)
        residual = z - alpha * self.vectors[-1] - beta * self.vectors[max(len(self.vectors) - 2, 0)]
        length = residual.norm(dim=1, keepdim=True)
        self.alphas.append(alpha)
        self.betas.append(torch.where(length <= self.floor * (alpha + beta), 0, length))
        self.vectors.append(safe_divide(residual, self.betas[-1]))

    def compute_growth(self, point: Tensor) -> Tensor:
        """The sum of the squared Lanczos polynomials at `point`, which exceeds every Ritz value.

        At most its inverse is the start's squared component on eigenvalues from `point` upward.
        """
        previous = previous_beta = torch.zeros_like(point)
        current = total = torch.ones_like(point)
        for alpha, beta in zip(self.alphas, self.betas, strict=True):
            following = ((point - alpha[:, 0]) * current - previous_beta * previous) / beta[:, 0]
            previous, current, previous_beta = current, following, beta[:, 0]
            total = total + current.square()
        return total.nan_to_num(torch.inf)

    def compute_ritz_pair(self, squarings: int) -> tuple[Tensor, Tensor, Tensor]:
        """A lower bound on the top eigenvalue, the relative residual, and the next vector."""
        # Entry (i, j) of `hessenberg` is the coefficient of basis vector i in AᵀA times vector j.
        alphas, betas = torch.cat(self.alphas, 1), torch.cat(self.betas, 1)
        subdiagonal = betas.diag_embed(-1)
        hessenberg = (F.pad(alphas, (0, 1)).diag_embed() + subdiagonal + subdiagonal.mT)[:, :, :-1]
        power = hessenberg[:, :-1]
        for index in range(squarings):  # Unlike eigh, this never synchronizes with the device.
            # After this the top eigenvalue is from 1 to 31, whose 8th power has a float32 square.
            if index % 3 == 0:
                power = safe_divide(power, power.abs().amax((1, 2), keepdim=True))
            power = power @ power
        eigenvector = safe_divide(power[:, :, :1], power[:, :, :1].norm(dim=1, keepdim=True))
        image, eigenvector = (
            (hessenberg @ eigenvector)[:, :, 0],
            F.pad(eigenvector[:, :, 0], (0, 1)),
        )
        value = image.norm(dim=1)
        residual = (image - (image * eigenvector).sum(1, keepdim=True) * eigenvector).norm(dim=1)
        # The image is one more power iteration, at no extra cost.
        next_vector = (
            torch.stack(self.vectors, 1) * safe_divide(image, value[:, None])[:, :, None]
        ).sum(1)
        return value, safe_divide(residual, value), next_vector


def compute_gradient(operator: Operator, weight: Tensor, vector: Tensor) -> Tensor:
    """u vᵀ of the largest group, folded onto the weight."""
    if not weight.numel():
        return torch.zeros_like(weight)
    matrix = get_matrices(operator, weight)
    vector = vector.to(matrix.dtype)
    columns = gather_columns(operator, safe_divide(vector, vector.norm(dim=1, keepdim=True)))
    image = safe_divide(matrix, matrix.abs().max()) @ columns
    lengths = image.norm(dim=(1, 2), keepdim=True)
    largest = (lengths == lengths.max()).to(matrix.dtype)
    gradient = safe_divide(image, lengths) @ columns.mT * (largest / largest.sum())
    return torch.empty_like(weight).copy_(gradient.view(weight.shape))
