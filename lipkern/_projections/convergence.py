"""Restarts Lanczos until each layer's l2 norm has converged."""

import warnings
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._backends import spectral
from .._backends.lanczos_config import LanczosConfig
from .._C import MAX_ITERATIONS
from .._utils.compat import refuse_capture
from .base import ConstraintSet

_MAX_RESTARTS = 200
_NEGLIGIBLE = 1e-5  # A tenth of the documented tolerance.

type History = list[NDArray[np.float64]]
"""A layer's `Estimates.groups` after each restart."""


class ConvergenceWarning(RuntimeWarning):
    """An l2 norm, or its gradient, did not converge. The value returned is a lower bound."""


def converge_norms(
    constraint_set: ConstraintSet, for_gradient: bool
) -> tuple[Tensor, list[Tensor]]:
    """Returns the norms, and for each layer its groups' top singular vectors.

    A start that is nearly orthogonal to the top vector converges to the second singular value,
    with a residual below float32's resolution: about one start in a hundred does, at a gap of 1e-4.
    So two searches run from independent starts, and the second is used if its norm is larger.
    """
    weights = constraint_set.weights
    remedy = "that synchronises. Capture a Constraint's projection instead"
    refuse_capture(weights[0].device, "run an l2 norm to convergence", remedy)
    plan = spectral.get_plan(weights, constraint_set.geometries)
    vectors = plan.allocate_vectors(weights[0])
    tolerance = 1e-11 if vectors[0].dtype == torch.float64 else 2e-6
    norms, unconverged = _run_search(
        plan,
        weights,
        vectors,
        0,
        lambda _, history: _has_converged(history, tolerance, for_gradient),
    )
    first_vectors = [vector.clone() for vector in vectors]

    def is_larger(layer: int, norm: float) -> bool:
        return norm > norms[layer] * (1 + _NEGLIGIBLE)

    def is_done(layer: int, history: History) -> bool:
        needs_vector = for_gradient and is_larger(layer, history[-1][:, 0].max())
        return _has_converged(history, tolerance, needs_vector)

    second_norms, second_unconverged = _run_search(plan, weights, vectors, 1, is_done)
    for layer, norm in enumerate(second_norms):
        if is_larger(layer, norm):
            norms[layer], unconverged[layer] = norm, second_unconverged[layer]
        else:
            vectors[layer].copy_(first_vectors[layer])
    if any(unconverged):
        warnings.warn(
            f"the l2 {'gradient' if for_gradient else 'norm'} of layer(s) "
            f"{np.flatnonzero(unconverged).tolist()} did not converge in "
            f"{_MAX_RESTARTS * MAX_ITERATIONS} iterations: the largest singular values are too "
            f"close together, and the relative residual is {max(unconverged):.1e}",
            ConvergenceWarning,
            stacklevel=2,
        )
    return vectors[0].new_tensor(norms), vectors


def _run_search(
    plan: spectral.SpectralPlan,
    weights: list[Tensor],
    vectors: list[Tensor],
    seed: int,
    is_done: Callable[[int, History], bool],
) -> tuple[list[float], list[float]]:
    """Starts at random. Returns each layer's norm, and its residual unless it converged."""
    for vector in vectors:
        vector.zero_()
    step_count = torch.full((), seed, dtype=torch.int64, device=vectors[0].device)
    histories: list[History] = [[] for _ in vectors]
    active = list(range(len(vectors)))
    for restart in range(_MAX_RESTARTS):
        config = LanczosConfig(step_count, jitter=float(restart == 0))
        groups = plan.advance_subset(active, weights, vectors, [], config).groups
        ends = np.cumsum([len(vectors[i]) for i in active])[:-1]
        for i, layer_groups in zip(
            active, np.split(groups.cpu().double().numpy(), ends), strict=True
        ):
            histories[i].append(layer_groups)
        active = [i for i in active if not is_done(i, histories[i])]
        if not active:
            break
    maxima = [history[-1].max(0).tolist() for history in histories]
    return [norm for norm, _ in maxima], [
        r if i in active else 0 for i, (_, r) in enumerate(maxima)
    ]


def _has_converged(history: History, tolerance: float, needs_vector: bool) -> bool:
    norms, residuals = history[-1].T
    if not np.isfinite(norms).all():
        return True
    done = (residuals <= tolerance) | (norms * (1.05 + residuals) < norms.max())
    # A convolution's top singular values are clustered, so its norm converges long before its
    # vector. At worst the error falls as 1 / restarts, and then equals the gain of the last half.
    if not needs_vector and len(history) >= 4:
        done |= norms - history[len(history) // 2 - 1][:, 0] <= _NEGLIGIBLE * norms.max()
    return bool(done.all())
