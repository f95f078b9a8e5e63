"""Finds pairs of steps that together change by no more than their common arguments.

Sorting is 1-Lipschitz in every ℓp norm, so the maximum and the minimum of the same values are such
a pair. So are relu(x) and relu(-x), which sort x and 0 up to a sign.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .graph import Step
from .rules.selections import Selection, trace_selection

_MAXIMUM_OPS, _MINIMUM_OPS = ("max", "maximum", "amax"), ("min", "minimum", "amin")


class _Extremum(NamedTuple):
    step: Step
    is_maximum: bool
    values: list[Selection]

    def complements(self, other: "_Extremum") -> bool:
        return self.is_maximum != other.is_maximum and any(
            all(map(Selection.matches, self.values, values))
            for values in (other.values, other.values[::-1])
        )


def find_sorted_pairs(steps: Iterable[Step]) -> dict[Step, Step]:
    """Maps each step of a pair to the other."""
    partners: dict[Step, Step] = {}
    unpaired: dict[object, list[_Extremum]] = {}
    for extremum in filter(None, map(_parse_extremum, steps)):
        step, roots = extremum.step, frozenset(x.root for x in extremum.values)
        key = roots, len(extremum.values), step.name == "relu", str(step.args.get("dim"))
        candidates = unpaired.setdefault(key, [])
        if other := next(filter(extremum.complements, candidates), None):
            candidates.remove(other)
            partners[step], partners[other.step] = other.step, step
        else:
            candidates.append(extremum)
    return partners


def _parse_extremum(step: Step) -> _Extremum | None:
    if step.name not in ("relu", *_MAXIMUM_OPS, *_MINIMUM_OPS):
        return None
    operands, is_maximum = step.operands, step.name in _MAXIMUM_OPS
    if step.name == "relu":
        is_negated = operands[0].name == "neg"
        (source,) = operands[0].operands if is_negated else operands
        return _Extremum(step, not is_negated, [trace_selection(source, step.shape)])
    if len(operands) == 2:
        return _Extremum(step, is_maximum, [trace_selection(x, step.shape) for x in operands])
    # The maximum and the minimum of a single element are two copies of it.
    if "other" in step.args or operands[0].shape.numel() <= step.shape.numel():
        return None
    return _Extremum(step, is_maximum, [trace_selection(operands[0], operands[0].shape)])
