"""Batch norms, which in eval mode multiply each channel by γ / sqrt(running_var + eps)."""

from typing import Any

from torch import nn

from .._core.geometry import DIAGONAL, Geometry
from .registry import LayerKind, WeightSpec, register_kind

BATCH_NORM = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def _list_specs(module: Any) -> list[WeightSpec]:
    return [WeightSpec("weight", Geometry(DIAGONAL, eps=float(module.eps)), variance="running_var")]


def _get_skip_reason(module: Any) -> str:
    if module.weight is None:
        return "no γ"
    return "no running statistics" if module.running_var is None else ""


register_kind(
    BATCH_NORM,
    LayerKind(
        attributes=("eps",),
        tensors=("weight", "running_var"),
        list_specs=_list_specs,
        get_skip_reason=_get_skip_reason,
        requirement="affine=True and track_running_stats=True",
    ),
)
