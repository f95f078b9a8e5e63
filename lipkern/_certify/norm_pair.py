"""The norms in which a certificate measures inputs and outputs."""

import math
from typing import Any, NamedTuple

from .._core.geometry import check_p
from .rounding import compute_ones_norm, round_up


class NormPair(NamedTuple):
    input: float
    output: float

    @classmethod
    def parse(cls, p: Any) -> "NormPair":
        orders = p if isinstance(p, (tuple, list)) and len(p) == 2 else (p, p)
        try:
            return cls(*map(check_p, orders))
        except ValueError:
            raise ValueError(
                f"p must be 1, 2 or math.inf, or a pair (input, output) of them, got {p!r}"
            ) from None

    @property
    def orders(self) -> list[float]:
        """Both norms and any between them, in increasing order."""
        return [p for p in (1.0, 2.0, math.inf) if min(self) <= p <= max(self)]

    def compute_identity_norm(self, size: int) -> float:
        """The largest ‖x‖ in the output norm, for ‖x‖ = 1 in the input norm and `size` elements."""
        if self.input <= self.output:
            return 1.0
        return compute_ones_norm(size, 2 if 2 in self else 1)

    def convert_bound(
        self, bound: float, norms: "NormPair", input_size: int, output_size: int
    ) -> float:
        """The bound in these norms of a function that has `bound` in `norms`."""
        factor = NormPair(self.input, norms.input).compute_identity_norm(input_size)
        factor *= NormPair(norms.output, self.output).compute_identity_norm(output_size)
        return bound if factor == 1 else round_up(bound * factor)
