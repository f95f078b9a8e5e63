"""The arguments and constants of every l2 back end. docs/l2.md explains the method."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._C import MAX_ITERATIONS

# What follows an iteration. As `Action` of csrc/common/kernels.h.
CONTINUE, TEST, TEST_OR_CLIP = range(3)

MIN_TOLERANCE = 0.02
"""The smallest that `MAX_ITERATIONS` iterations establish for every spectrum."""

BELOW_CAP = 1 - 2.0**-22
"""A norm within the resolution is reported as this times the cap, also after rounding."""

_GUARANTEED_GROWTH = 9e9


class TrackingOptions(NamedTuple):
    """The arguments of `Constraint` with these names."""

    iterations: int = 6
    tolerance: float = MIN_TOLERANCE

    def check(self) -> "TrackingOptions":
        if type(self.iterations) is not int or not 1 <= self.iterations <= MAX_ITERATIONS:
            raise ValueError(
                f"iterations must be an integer from 1 to {MAX_ITERATIONS}, got {self.iterations!r}"
            )
        is_number = isinstance(self.tolerance, (int, float)) and type(self.tolerance) is not bool
        if not is_number or not MIN_TOLERANCE <= self.tolerance <= 1:
            raise ValueError(
                f"tolerance must be a number from {MIN_TOLERANCE} to 1, got {self.tolerance!r}"
            )
        return self


class LanczosConfig(NamedTuple):
    step_count: Tensor
    """An int64 that selects the random vectors."""
    jitter: float = 1.0
    """The length of the random vector that is added to the stored one, whose length is 1."""
    schedule: bytes = bytes([CONTINUE] * (MAX_ITERATIONS - 1) + [TEST])
    """The action after each iteration."""
    max_iterations: int = MAX_ITERATIONS
    """Of one search. Clipping a group starts another search."""
    caps: Sequence[float] | None = None
    """None for a search that is part of a converged norm."""
    tolerance: float = 0.0
    skip: Tensor | None = None
    """Nothing is written if this is not zero."""
    max_overshoot: float = 0.008
    """How far below the cap one singular value of a convolution is moved, relative to it."""
    remainder_share: float = 1 / 16
    """Clipping stops when this share of the first excess remains."""
    min_deferred_excess: float = 0.002
    """A smaller relative excess is scaled away, since Gram powers would be little nearer."""

    @property
    def writes_weights(self) -> bool:
        """Whether groups are clipped, and then scaled by their remaining excess."""
        return TEST_OR_CLIP in self.schedule


class LanczosLimits(NamedTuple):
    floor: float
    """The relative residual that counts as zero."""
    squarings: int
    """How often a tridiagonal matrix is squared to find its top eigenvector."""
    resolution: float
    """A norm that exceeds its cap by less than this fraction is within the cap."""
    growth: float = 1e14
    """A search stops once it would have amplified a singular value above the tolerance this much.

    It suffices for a component as small as float32's rounding. Where it is not reached,
    `max_iterations` ensure `guaranteed_growth`.
    """
    guaranteed_growth: float = _GUARANTEED_GROWTH
    max_integer_error: float = 0.002
    """A CPU may round a convolution to 16-bit integers if that lowers its norm by at most this
    fraction of the cap. The search subtracts the error from the tolerance, and is repeated without
    integers if it then misses `guaranteed_growth`.
    """
    max_confirmed_excess: float = 0.02
    """A norm from integers is confirmed with the stored weight up to this relative excess, and at
    any excess if the search ended early.
    """
    max_overestimate: float = 1e-4
    """The search is repeated without integers if their norm is too large by this fraction."""
    max_remainder: float = 0.005
    """Clipping does not stop while the norm exceeds the cap by more than this fraction."""
    overshoot_share: float = 0.7
    """Of the excess. It covers the neighbouring frequencies, which exceed the cap by less."""
    max_step: float = 0.5
    """The largest share of a convolution's singular value that one clipping removes."""
    block_jitter: float = 1e-3
    """The length of the random vector in each row of a block, which keeps it of full rank."""
    matrix_remainder_share: float = 0.4
    """Divided by the square root of a matrix's short side, this also limits `remainder_share`.

    Scaling moves every singular value, so its distance from the nearest matrix grows as that root.
    """
    retry_iterations: int = 3
    """A block's power iterations before a step's second clipping. The first clipping has one."""
    refresh_iterations: int = 12
    """Its power iterations before each later clipping, which also has the larger jitter."""
    refresh_jitter: float = 0.3
    ridge: float = 1e-4
    """Added to the diagonal of a block's Gram matrix, relative to it."""
    max_shrinkage: float = 8.0
    """One clipping divides a matrix's singular value by at most this, for accuracy."""
    sign_resolution: float = 1e-3
    """The smallest relative eigenvalue whose sign the Newton-Schulz iteration determines."""
    sign_error: float = 1e-6
    max_block_clips: int = 3
    """A matrix is deferred to Gram powers if this many clippings fall short of its cap.

    It is deferred sooner if its whole block exceeds the cap. A clipping that falls short is
    reverted, unless `max_shrinkage` limited it: a single clipping that reaches the cap gives the
    nearest matrix, whereas a sequence of them accumulates their errors.
    """


class Estimates(NamedTuple):
    norms: Tensor
    """For each layer, before any clipping."""
    groups: Tensor
    """For each group of each layer: its norm, and its residual relative to its eigenvalue."""


@functools.cache
def get_limits(weight_dtype: torch.dtype) -> LanczosLimits:
    # Winograd's rounding reaches 1e-4, and that of a 16-bit weight half of its epsilon.
    resolution = max(2.0**-12, torch.finfo(weight_dtype).eps / 2)
    if weight_dtype == torch.float64:
        return LanczosLimits(1e-14, 40, resolution)
    return LanczosLimits(1e-8, 20, resolution)


def get_clip_count(device: torch.device) -> int:
    """The most times that a step clips a group. A GPU launches each, even if unneeded."""
    return 8 if device.type == "cpu" else 4


def count_max_iterations(tolerance: float) -> int:
    """After k iterations, the growth is at least sinh²((2k − 1) · acosh(1 + tolerance))."""
    return math.ceil((math.asinh(_GUARANTEED_GROWTH**0.5) / math.acosh(1 + tolerance) + 1) / 2)


@functools.lru_cache(maxsize=64)
def create_schedule(options: TrackingOptions, clip_count: int) -> tuple[bytes, int]:
    """`LanczosConfig.schedule` and `max_iterations`."""
    interval, tolerance = options.check()
    max_iterations = max(count_max_iterations(tolerance), interval)
    schedule = [CONTINUE] * (clip_count * interval + max_iterations)
    for index in range(interval - 1, len(schedule), 2):
        schedule[index] = TEST
    for index in range(interval - 1, clip_count * interval, interval):
        schedule[index] = TEST_OR_CLIP
    schedule[-1] = TEST
    return bytes(schedule), max_iterations


def create_tracking_config(
    options: TrackingOptions,
    clip_count: int,
    caps: Sequence[float],
    step_count: Tensor,
    skip: Tensor | None,
) -> LanczosConfig:
    schedule = create_schedule(options, clip_count)
    return LanczosConfig(step_count, 1.0, *schedule, caps, options.tolerance, skip)
