"""Layers that are one matrix: `nn.Linear`, Hugging Face's `Conv1D`, and embeddings."""

from torch import nn

from .registry import LayerKind, WeightSpec, register_kind, register_kind_by_name

_SPECS = [WeightSpec("weight")]
_TRANSPOSED = LayerKind((), ("weight",), lambda _: [WeightSpec("weight", transposed=True)])

register_kind([nn.Linear], LayerKind((), ("weight",), lambda _: _SPECS))
register_kind_by_name("transformers.pytorch_utils", "Conv1D", _TRANSPOSED)
# An embedding is capped as the linear map on one-hot inputs.
register_kind([nn.Embedding], _TRANSPOSED._replace(is_default=False))
