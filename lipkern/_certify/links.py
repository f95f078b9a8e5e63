"""The bound of one step in terms of the bounds of earlier steps."""

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple

from . import rounding
from .graph import Step
from .rules import Gains


class Link(NamedTuple):
    """‖Δ step‖ is at most the ℓ`order` norm of gain · ‖Δ source‖ over `terms`."""

    terms: list[tuple[Step, Decimal]]
    order: float = 1

    @classmethod
    def from_gains(cls, gains: Gains) -> "Link":
        return cls([(step, Decimal.from_float(gain)) for step, gain in gains.terms], gains.order)

    def compute_bound(self, bounds: Mapping[Step, Decimal]) -> Decimal:
        products = (rounding.multiply(bounds[source], gain) for source, gain in self.terms)
        return rounding.compute_norm(products, self.order)
