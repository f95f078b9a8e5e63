"""Layers that are one matrix: `nn.Linear`, Hugging Face's `Conv1D`, and embeddings."""

import math

from torch import nn

from .._core.geometry import Norm
from .registry import LayerKind, WeightSpec, register_kind, register_kind_by_name

_SPECS = [WeightSpec("weight")]
_TRANSPOSED = LayerKind((), ("weight",), lambda _: [WeightSpec("weight", transposed=True)])

register_kind([nn.Linear], LayerKind((), ("weight",), lambda _: _SPECS))
register_kind_by_name("transformers.pytorch_utils", "Conv1D", _TRANSPOSED)
# An embedding is capped as the linear map on one-hot inputs.
register_kind([nn.Embedding], _TRANSPOSED._replace(is_default=False))


def require_zero_padding(layer: object, p: Norm, method: str) -> None:
    """Raises if `equality=True` would make an embedding's padding vector non-zero."""
    has_padding = isinstance(layer, nn.Embedding) and layer.padding_idx is not None
    if has_padding and p in (2, math.inf) and method == "nearest":
        raise ValueError(
            f"equality=True with p={p:g} and method='nearest' would make the padding_idx vector "
            "of an Embedding non-zero. Use p=(1, 2) or p=1 for token vectors, or method='rescale'"
        )
