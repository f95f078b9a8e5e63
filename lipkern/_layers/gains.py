"""The gains of LayerNorm, RMSNorm and GroupNorm, as diagonal maps."""

from typing import Any

from torch import nn

from .._core.geometry import DIAGONAL, Geometry
from .registry import LayerKind, WeightSpec, register_kind

_SPEC = WeightSpec("weight", Geometry(DIAGONAL), note="the gain only, not the normalisation")


def _list_specs(module: Any) -> list[WeightSpec]:
    return [_SPEC._replace(flattened=len(getattr(module, "normalized_shape", [1])) != 1)]


register_kind(
    [nn.LayerNorm, nn.RMSNorm, nn.GroupNorm],
    LayerKind(
        attributes=(),
        tensors=("weight",),
        list_specs=_list_specs,
        get_skip_reason=lambda module: "no γ" if module.weight is None else "",
        requirement="a weight",
        is_default=False,
    ),
)
