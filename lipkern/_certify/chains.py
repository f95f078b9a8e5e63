"""Follows chains of dense layers and slope-restricted activations with an `Ellipsoid`."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal

from .ellipsoid import Ellipsoid
from .graph import Step
from .links import Link
from .rules import Affine, Gains
from .rules.arithmetic import is_scalar_multiple

# An activation costs a few products of matrices of its width: a few seconds at this one.
MAX_WIDTH = 2048


class ChainTracker:
    """Call `advance` for every step, in the graph's order. Its bounds hold in ℓ2."""

    def __init__(self, rules: Mapping[Step, Gains | Affine], kept: Step | None) -> None:
        """`get_ellipsoid` knows the ellipsoid of the step `kept` until the end."""
        self._ellipsoids: dict[Step, tuple[Step, Ellipsoid]] = {}
        self._rules = rules
        self._sources: dict[Step, Step] = {}
        self._use_counts = Counter([kept])
        for step, rule in reversed(list(rules.items())):
            source = _get_chain_source(step, rule)
            # Only a later layer gains from an activation's ellipsoid.
            if source is not None and (isinstance(rule, Affine) or self._use_counts[step]):
                self._sources[step] = source
                self._use_counts[source] += 1

    def get_ellipsoid(self, step: Step) -> tuple[Step, Ellipsoid]:
        """The root of the step's chain, and the step's change relative to that of the root."""
        return self._ellipsoids.get(step) or (step, Ellipsoid(Decimal(1)))

    def restart(self, step: Step) -> None:
        """Makes `step` the root of the chains that continue from it."""
        self._ellipsoids.pop(step, None)

    def advance(self, step: Step) -> Link | None:
        """Returns the bound from the chain's root to `step`, if it is in a chain."""
        if step not in self._sources:
            return None
        source, rule = self._sources[step], self._rules[step]
        root, ellipsoid = self.get_ellipsoid(source)
        self._use_counts[source] -= 1
        if not self._use_counts[source]:
            self._ellipsoids.pop(source, None)
        is_needed = self._use_counts[step] > 0
        if isinstance(rule, Affine):
            is_needed = is_needed and step.shape[-1] <= MAX_WIDTH
            if ellipsoid.factor is None and not is_needed:
                return None
            ellipsoid = ellipsoid.multiply(rule.layer.weight).normalize()
        elif rule.min_slope is None:
            ellipsoid = ellipsoid.scale(rule.terms[0][1])
        else:
            ellipsoid = ellipsoid.activate(rule.min_slope, rule.terms[0][1])
        if is_needed:
            self._ellipsoids[step] = root, ellipsoid
        return Link([(root, ellipsoid.radius)])


def _get_chain_source(step: Step, rule: Gains | Affine) -> Step | None:
    if isinstance(rule, Affine):
        return rule.source if rule.acts_on_last_axis else None
    if len(rule.terms) != 1 or not rule.terms[0][1]:
        return None
    is_link = rule.min_slope is not None or is_scalar_multiple(step)
    return rule.terms[0][0] if is_link else None
