"""The query, key and value projections of `nn.MultiheadAttention`."""

from torch import nn

from .._utils.compat import has_packed_projections
from .registry import LayerKind, WeightSpec, register_kind, split_rows

_LABELS = ("q_proj", "k_proj", "v_proj")


def _list_specs(module: nn.MultiheadAttention) -> list[WeightSpec]:
    if has_packed_projections(module):
        return split_rows(WeightSpec("in_proj_weight"), dict.fromkeys(_LABELS, module.embed_dim))
    return [WeightSpec(f"{label}_weight", label=label) for label in _LABELS]


_TENSORS = ("in_proj_weight", *(f"{label}_weight" for label in _LABELS))

register_kind([nn.MultiheadAttention], LayerKind(("embed_dim",), _TENSORS, _list_specs))
