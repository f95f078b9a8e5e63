"""A pattern search for one cap λ for each layer kind."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from tqdm import tqdm

import lipkern

type Caps = dict[str, float]

LAYER_KINDS = {"conv": lipkern.CONV, "dense": nn.Linear, "batch_norm": lipkern.BATCH_NORM}
# A larger factor reaches tight caps sooner, but can step over the narrow range in which caps help.
STEP_FACTOR = math.sqrt(2)


class Trial(NamedTuple):
    caps: Caps
    score: float


def make_max_norm(caps: Mapping[str, float]) -> dict[Any, float]:
    """Converts caps by name in `LAYER_KINDS` to the `max_norm` of a `lipkern.Constraint`."""
    return {LAYER_KINDS[kind]: cap for kind, cap in caps.items()}


def compute_largest_norms(model: nn.Module, p: float, example_input: Tensor) -> Caps:
    """Returns the largest operator norm of each layer kind that `model` contains."""
    norms = lipkern.Constraint(model, math.inf, p, example_input=example_input).norms()
    largest: Caps = {}
    for kind, types in LAYER_KINDS.items():
        if values := [
            v for name, v in norms.items() if isinstance(model.get_submodule(name), types)
        ]:
            largest[kind] = max(values)
    return largest


def iterate_neighbors(caps: Caps) -> Iterator[Caps]:
    """Scales all caps, then each, down and up by `STEP_FACTOR`, then by its root, and so on."""
    factor = STEP_FACTOR
    while factor > 1.01:
        for kinds in [list(caps), *([kind] for kind in caps)]:
            for scale in (1 / factor, factor):
                yield caps | {kind: caps[kind] * scale for kind in kinds}
        factor **= 0.5


def search_caps(
    evaluate: Callable[[Caps], float], uncapped_norms: Mapping[str, float], trial_count: int
) -> list[Trial]:
    """Maximises `evaluate` by a pattern search in log λ. Returns the trials, the best first.

    The search starts one step below `uncapped_norms`. Each later trial is the first untried
    neighbour of the best so far that has a cap below its uncapped norm; the search ends early if
    there is none. A tie goes to the smaller product of caps, and a NaN score ranks last.
    """
    if trial_count < 1:
        raise ValueError(f"trial_count must be positive, got {trial_count}")
    if not uncapped_norms or not all(0 < norm < math.inf for norm in uncapped_norms.values()):
        raise ValueError(f"uncapped_norms must be positive and finite, got {uncapped_norms}")

    def is_candidate(caps: Caps) -> bool:
        is_binding = any(caps[kind] < 0.999 * norm for kind, norm in uncapped_norms.items())
        return is_binding and not any(
            all(math.isclose(caps[kind], trial.caps[kind]) for kind in caps) for trial in trials
        )

    def get_rank(trial: Trial) -> tuple[float, float]:
        return math.inf if math.isnan(trial.score) else -trial.score, math.prod(trial.caps.values())

    trials: list[Trial] = []
    caps: Caps | None = {kind: norm / STEP_FACTOR for kind, norm in uncapped_norms.items()}
    for _ in tqdm(range(trial_count), unit="trial", leave=False):
        if caps is None:
            break
        trials.append(Trial(caps, evaluate(caps)))
        trials.sort(key=get_rank)
        caps = next(filter(is_candidate, iterate_neighbors(trials[0].caps)), None)
    return trials
