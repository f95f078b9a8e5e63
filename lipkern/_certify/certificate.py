"""What `certify` returns."""

import dataclasses
import decimal
from collections.abc import Mapping
from decimal import Decimal

from torch import Tensor

from .._utils.table import format_table
from . import rounding
from .norm_pair import NormPair
from .radii import OutputBounds, compute_radii


@dataclasses.dataclass(frozen=True)
class LayerBounds:
    """Lower and upper bounds on one layer's Lipschitz constant."""

    kind: str
    lower: float
    upper: float


@dataclasses.dataclass(frozen=True)
class Certificate:
    """The model's Lipschitz constant lies between `lower` and `upper`.

    Attributes:
        p: the norm of the inputs and the outputs, or the pair (input, output) if they differ.
        lower: a slope between two inputs that a search found.
        upper: a proven bound. Beyond float's range, about 1.8e308, it is a `decimal.Decimal`.
        layers: each layer's own `.lower` and `.upper`, by name, in the order they run.
    """

    p: float | tuple[float, float]
    lower: float
    upper: float | Decimal
    layers: Mapping[str, LayerBounds] = dataclasses.field(repr=False)
    # Not a field, so that comparisons and `dataclasses.asdict` see no tensors.
    _outputs: dataclasses.InitVar[OutputBounds | None] = None

    def __post_init__(self, _outputs: OutputBounds | None) -> None:
        object.__setattr__(self, "_outputs", _outputs)

    def compute_radii(self, logits: Tensor) -> Tensor:
        """For each input, a radius in the input norm within which its class cannot change.

        If the model ends in a dense layer, each pair of classes has its own bound. The radii are
        rounded down, and allow for the logits' last bit but not for earlier rounding errors.

        Args:
            logits: the certified model's output in eval mode, for any number of inputs, with the
                classes on the last axis. It must be computed in float32 or float64.

        Returns:
            A tensor of shape `logits.shape[:-1]` with the same device and dtype, and without a
            gradient. A tie has a radius of 0.

        Raises:
            ValueError: if the logits or the model have 16 bits, or if autocast or a reduced
                float32 precision such as TF32 is enabled.

        Example:
            >>> import torch, lipkern
            >>> model = torch.nn.Linear(2, 2, bias=False)
            >>> model.weight.data = torch.tensor([[1.0, 5.0], [-1.0, 5.0]])
            >>> certificate = lipkern.certify(model, torch.zeros(1, 2), 2)
            >>> certificate.compute_radii(model(torch.tensor([[0.5, 0.0], [-2.0, 1.0]])))
            tensor([0.5000, 2.0000])
        """
        p = NormPair.parse(self.p).output
        return compute_radii(logits, p, float(self.upper), vars(self).get("_outputs"))

    def __str__(self) -> str:
        rows = [
            [name or "(model)", layer.kind, *_format_interval(layer.lower, layer.upper)]
            for name, layer in self.layers.items()
        ]
        rows.append(["whole model", "", *_format_interval(self.lower, self.upper)])
        norm = "->".join(f"l{p:g}" for p in dict.fromkeys(NormPair.parse(self.p)))
        return format_table(["layer", "kind", f"{norm} lower", f"{norm} upper"], rows, left=2)


def _format_interval(lower: float, upper: float | Decimal) -> list[str]:
    """Rounds outwards to five digits, so that the printed bounds stay valid."""
    return [
        f"{rounding.make_context(5, direction).create_decimal(value):g}"
        for value, direction in ((lower, decimal.ROUND_FLOOR), (upper, decimal.ROUND_CEILING))
    ]
