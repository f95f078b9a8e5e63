"""Follows chains of dense layers and slope-restricted activations with an `Ellipsoid`."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal

from .ellipsoid import Ellipsoid
from .graph import Step
from .rules import Affine, Gains
from .rules.arithmetic import is_scalar_multiple

# An activation costs a few products of matrices of its width: a few seconds at this one.
MAX_WIDTH = 2048


class ChainTracker:
    """Call `advance` for every step, in the graph's order. Its bounds hold in ℓ2."""

    def __init__(self, rules: Mapping[Step, Gains | Affine], kept: Step | None) -> None:
        """The ellipsoid of the step `kept`, if it has one, stays in `ellipsoids`."""
        self.ellipsoids: dict[Step, Ellipsoid] = {}
        self._rules = rules
        self._sources: dict[Step, Step] = {}
        self._use_counts = Counter([kept])
        for step, rule in reversed(list(rules.items())):
            source = _get_chain_source(step, rule)
            # Only a later layer gains from an activation's ellipsoid.
            if source is not None and (isinstance(rule, Affine) or self._use_counts[step]):
                self._sources[step] = source
                self._use_counts[source] += 1

    def advance(self, step: Step, bounds: Mapping[Step, Decimal]) -> Decimal:
        """Returns the smaller of `bounds[step]` and the chain's bound."""
        if step not in self._sources:
            return bounds[step]
        source, rule = self._sources[step], self._rules[step]
        ellipsoid = self.ellipsoids.get(source) or Ellipsoid(bounds[source])
        self._use_counts[source] -= 1
        if not self._use_counts[source]:
            self.ellipsoids.pop(source, None)
        is_needed = self._use_counts[step] > 0
        if isinstance(rule, Affine):
            is_needed = is_needed and step.shape[-1] <= MAX_WIDTH
            if ellipsoid.factor is None and not is_needed:
                return bounds[step]
            ellipsoid = ellipsoid.multiply(rule.layer.weight).normalize()
        elif rule.min_slope is None:
            ellipsoid = ellipsoid.scale(rule.terms[0][1])
        else:
            ellipsoid = ellipsoid.activate(rule.min_slope, rule.terms[0][1])
        if is_needed:
            self.ellipsoids[step] = ellipsoid
        return min(bounds[step], ellipsoid.radius)


def _get_chain_source(step: Step, rule: Gains | Affine) -> Step | None:
    if isinstance(rule, Affine):
        return rule.source if rule.acts_on_last_axis else None
    if len(rule.terms) != 1 or not rule.terms[0][1]:
        return None
    is_link = rule.min_slope is not None or is_scalar_multiple(step)
    return rule.terms[0][0] if is_link else None
