"""Restarts Lanczos until each layer's l2 norm has converged."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from .._backends import spectral
from .._backends.lanczos_config import TEST, LanczosConfig
from .._C import MAX_ITERATIONS
from .._utils.compat import refuse_capture
from .base import ConstraintSet
from .peak_frequency import create_peak_vector, has_useful_peak

_MAX_RESTARTS = 200
_NEGLIGIBLE = 1e-5  # A tenth of the documented tolerance.
_PEAK_LENGTH = 1e4  # The random vector that is added to a start has a length of 1.
_PROGRESS_DELAY_SECONDS = 3.0

type History = list[NDArray[np.float64]]
"""A layer's `Estimates.groups` after each restart."""


class ConvergenceWarning(RuntimeWarning):
    """An l2 norm, or its gradient, did not converge. The value returned is a lower bound."""


def create_progress_bar(description: str, total: int) -> Any:
    """It appears only if the work takes a few seconds, and is erased afterwards."""
    return tqdm(
        desc=f"lipkern: {description}",
        total=total,
        delay=_PROGRESS_DELAY_SECONDS,
        miniters=0,
        leave=False,
    )


def converge_norms(
    constraint_set: ConstraintSet, for_gradient: bool
) -> tuple[Tensor, list[Tensor]]:
    """Returns the norms, and for each layer its groups' top singular vectors.

    A start that is nearly orthogonal to the top vector converges to the second singular value,
    with a negligible residual: a few starts in a hundred do, at a gap of 1e-4. So two searches run
    from independent starts, and the second is used if its norm is larger. Both use the step's
    faster products, and exact products then measure the vectors that they found.
    """
    weights = constraint_set.weights
    remedy = "that synchronises. Capture a Constraint's projection instead"
    refuse_capture(weights[0].device, "run an l2 norm to convergence", remedy)
    plan = spectral.get_plan(weights, constraint_set.geometries)
    with create_progress_bar("l2 norms", total=3 * len(weights)) as progress_bar:
        search = _Search(plan, weights, progress_bar)
        vectors = search.find_vectors()
        norms = search.measure_vectors(vectors, for_gradient)
    if search.unconverged:
        warnings.warn(
            f"the l2 {'gradient' if for_gradient else 'norm'} of layer(s) "
            f"{sorted(search.unconverged)} did not converge in "
            f"{_MAX_RESTARTS * MAX_ITERATIONS} iterations: the largest singular values are too "
            f"close together, and the relative residual is {max(search.unconverged.values()):.1e}",
            ConvergenceWarning,
            stacklevel=2,
        )
    return vectors[0].new_tensor(norms), vectors


class _Search:
    def __init__(
        self, plan: spectral.SpectralPlan, weights: list[Tensor], progress_bar: Any
    ) -> None:
        self._plan, self._weights, self._progress_bar = plan, weights, progress_bar
        self._max_residual = 1e-11 if weights[0].dtype == torch.float64 else 2e-6
        self.unconverged: dict[int, float] = {}
        """The residual of each layer that reached `_MAX_RESTARTS`."""

    def find_vectors(self) -> list[Tensor]:
        plan, weights = self._plan, self._weights
        vectors, other_vectors = (plan.allocate_vectors(weights[0]) for _ in range(2))
        peaked = [i for i, operator in enumerate(plan.operators) if has_useful_peak(operator)]
        for i in peaked:
            peak_vector = _PEAK_LENGTH * create_peak_vector(plan.operators[i], weights[i])
            vectors[i].copy_(peak_vector.to(vectors[i].dtype))

        def is_first_done(_: int, history: History) -> bool:
            return self._has_converged(history, _NEGLIGIBLE)

        def is_second_done(layer: int, history: History) -> bool:
            # A random start would approach the peak's norm for many restarts, and not exceed it.
            lead = norms[layer] / float(history[-1][:, 0].max() or math.inf) - 1
            is_behind = layer in peaked and lead >= 0
            return self._has_converged(history, lead + 5e-5 if is_behind else _NEGLIGIBLE)

        norms = self._run_restarts(vectors, self._create_config(0), is_first_done)
        other_norms = self._run_restarts(other_vectors, self._create_config(1), is_second_done)
        is_larger = np.array(other_norms) > np.array(norms) * (1 + _NEGLIGIBLE)
        return [other_vectors[i] if is_larger[i] else x for i, x in enumerate(vectors)]

    def measure_vectors(self, vectors: list[Tensor], for_gradient: bool) -> list[float]:
        """A norm's error is quadratic in its vector's, so only a gradient needs more restarts."""
        config = self._create_config(0)._replace(jitter=0.0, caps=None)
        if for_gradient:
            return self._run_restarts(vectors, config, lambda _, x: self._has_converged(x))
        config = config._replace(schedule=bytes([TEST]), max_iterations=1)
        return self._run_restarts(vectors, config, lambda *_: True)

    def _create_config(self, seed: int) -> LanczosConfig:
        """With caps, a back end may use products whose rounding is larger, such as Winograd's."""
        step_count = self._weights[0].new_full((), seed, dtype=torch.int64)
        return LanczosConfig(step_count, caps=[math.inf] * len(self._weights))

    def _run_restarts(
        self, vectors: list[Tensor], config: LanczosConfig, is_done: Callable[[int, History], bool]
    ) -> list[float]:
        """Returns each layer's norm. Only the first restart adds `config.jitter`."""
        histories: list[History] = [[] for _ in vectors]
        active = list(range(len(vectors)))
        for _ in range(_MAX_RESTARTS):
            groups = self._plan.advance_subset(active, self._weights, vectors, [], config).groups
            ends = np.cumsum([len(vectors[i]) for i in active])[:-1]
            for i, rows in zip(active, np.split(groups.cpu().double().numpy(), ends), strict=True):
                histories[i].append(rows)
            remaining = [i for i in active if not is_done(i, histories[i])]
            self._progress_bar.update(len(active) - len(remaining))
            active, config = remaining, config._replace(jitter=0.0)
            if not active:
                break
        self.unconverged |= {i: histories[i][-1][:, 1].max() for i in active}
        return [float(history[-1][:, 0].max()) for history in histories]

    def _has_converged(self, history: History, max_error: float | None = None) -> bool:
        """`max_error` is relative to the norm. Without it, the vector must have converged."""
        norms, residuals = history[-1].T
        if not np.isfinite(norms).all():
            return True
        done = (residuals <= self._max_residual) | (norms * (1.05 + residuals) < norms.max())
        # A convolution's top singular values are clustered, so its norm converges long before its
        # vector. At worst the error falls as 1 / restarts, which is the last gain times that count.
        if max_error is not None and len(history) >= 3:
            done |= (norms - history[-2][:, 0]) * len(history) <= max_error * norms.max()
        return bool(done.all())
