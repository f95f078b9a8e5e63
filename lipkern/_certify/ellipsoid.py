"""ECLipsE-Fast (Xu and Sivaranjani, 2024) as an ellipsoid that encloses the change of a tensor.

The paper's M⁻¹ is `radius² · factor · factorᵀ`. Keeping the factor makes a dense layer a matrix
product, and gives each pair of logits its own bound. docs/certify.md has the proof.
"""

import math
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.geometry import DENSE, Geometry, Layer
from . import rounding
from .rounding import LINALG_ERROR, round_down, round_up
from .spectral import compute_spectral_bounds
from .weights import compute_max_abs


class Ellipsoid(NamedTuple):
    """Along the last axis, Δ = (factor + E) · v with ‖E‖₂ ≤ error and ‖v‖₂ ≤ radius · ‖Δ root‖₂.

    The root is the step at which a chain starts, and ‖v‖₂ is taken over all the other axes.
    A `factor` of None is the identity.
    """

    radius: Decimal
    factor: Tensor | None = None
    error: float = 0.0

    def scale(self, gain: float | Decimal) -> "Ellipsoid":
        return self._replace(radius=rounding.multiply(self.radius, gain))

    def multiply(self, weight: Tensor) -> "Ellipsoid":
        """The image under a matrix, or under a diagonal one given as a vector."""
        largest = compute_max_abs(weight)
        if largest == 0:
            return Ellipsoid(Decimal(0))
        weight = weight.double() / largest  # This keeps squares in range.
        if self.factor is None:
            product, factor_norm = weight if weight.dim() == 2 else weight.diag(), 1.0
        else:
            product = weight @ self.factor if weight.dim() == 2 else weight[:, None] * self.factor
            factor_norm = self.factor.norm().item()
        term_count = weight.shape[-1] if weight.dim() == 2 and self.factor is not None else 1
        error = weight.norm().item() * (self.error + term_count * LINALG_ERROR * factor_norm)
        return Ellipsoid(self.radius, product, round_up(error)).scale(largest)

    def normalize(self) -> "Ellipsoid":
        """The same set with ‖factor‖₂ + error ≤ 1, so that `radius` is a Lipschitz bound."""
        if self.factor is None:
            return self
        return self._divide(compute_spectral_bounds(Layer(self.factor, Geometry(DENSE)))[0])

    def activate(self, min_slope: float, max_slope: float) -> "Ellipsoid":
        """The image of a normalised ellipsoid under an elementwise function, normalised.

        Its slopes are at least `min_slope`, and at most `max_slope` in absolute value.
        """
        # For slopes in [-a, 1] and k = (1 - a) / 2, Δzᵀ(I - kG)Δz ≤ (1 - k) · ‖v‖².
        k = round_down((1 - round_up(max(0.0, -min_slope) / max_slope)) / 2)
        if self.factor is None or k <= 0:
            return Ellipsoid(self.radius).scale(max_slope)
        rows, columns = self.factor.shape
        # Covers E's share of G, the Gram product, and Cholesky's backward error.
        shift = 3 * self.error + rows * (rows + columns) * LINALG_ERROR
        if shift > 0.125:
            return Ellipsoid(self.radius).scale(max_slope)
        identity = torch.eye(rows, dtype=torch.float64)
        # Its eigenvalues are in [1/4, 1], so the factorisation and the solve are well conditioned.
        form = torch.addmm(identity, self.factor, self.factor.T, beta=1 - shift, alpha=-k)
        factor = torch.linalg.solve_triangular(torch.linalg.cholesky(form).T, identity, upper=True)
        error = rows * rows * LINALG_ERROR
        image = Ellipsoid(self.radius, factor, error).scale(round_up(max_slope * math.sqrt(1 - k)))
        return image._divide((1 - k - 2 * shift) ** -0.5 + error)

    def _divide(self, factor_norm: float) -> "Ellipsoid":
        """Normalises, given an upper bound on ‖factor‖₂."""
        assert self.factor is not None
        error = self.error + LINALG_ERROR * self.factor.norm().item()  # the division's rounding
        divisor = round_up(factor_norm + 2 * error)
        return Ellipsoid(self.radius, self.factor / divisor, error / divisor).scale(divisor)
