"""Chooses each parameter group's seed."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from .._distributed.ranks import Ranks
from .._distributed.seeds import synchronize_seed
from ._plan import Group, list_parameters


def has_noise(noise_level: float | Tensor) -> bool:
    """A tensor on a GPU counts as noise, since reading it would synchronise."""
    return (isinstance(noise_level, Tensor) and not noise_level.is_cpu) or bool(noise_level != 0)


def fill_seeds(
    groups: Sequence[Group], noise_option: str, ranks: Ranks, global_parameters: list[Tensor]
) -> None:
    """At the first step with noise, gives each unseeded group another group's seed or a new one."""
    unseeded = [group for group in groups if group["seed"] is None]
    if not unseeded or not any(has_noise(group[noise_option]) for group in unseeded):
        return
    seed = next((group["seed"] for group in groups if group["seed"] is not None), None)
    if seed is None:
        seed = int(torch.randint(2**63 - 1, (), device="cpu"))
        if ranks.has_peers():
            seed = synchronize_seed(seed, global_parameters or list_parameters(groups), ranks)
    for group in unseeded:
        group["seed"] = seed


def renew_seeds(groups: Sequence[Group], used: Collection[int | None]) -> None:
    """Replaces each used seed by a hash of it, which is the same on all ranks and in all runs."""
    for group in groups:
        if group["seed"] is not None and group["seed"] in used:
            words = np.random.SeedSequence(group["seed"] % 2**64).generate_state(1, np.uint64)
            group["seed"] = int(words[0]) >> 1
