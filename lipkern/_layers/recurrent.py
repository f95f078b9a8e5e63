"""RNN, LSTM and GRU, and their cells. Each gate's block of each matrix is a map."""

import functools
from typing import Any

from torch import nn

from .registry import LayerKind, WeightSpec, register_kind, split_rows

_ATTRIBUTES = ("hidden_size", "num_layers", "bidirectional", "proj_size")


def _list_specs(gates: tuple[str, ...], module: Any) -> list[WeightSpec]:
    suffixes = [""]
    if isinstance(module, nn.RNNBase):
        directions = ["", "_reverse"][: 1 + bool(module.bidirectional)]
        suffixes = [f"_l{i}{end}" for i in range(module.num_layers) for end in directions]
    specs = []
    for suffix in suffixes:
        for name in (f"weight_ih{suffix}", f"weight_hh{suffix}"):
            whole = WeightSpec(name, label=name)
            specs += split_rows(whole, dict.fromkeys(gates, module.hidden_size)) or [whole]
        if getattr(module, "proj_size", 0):
            specs.append(WeightSpec(f"weight_hr{suffix}", label=f"weight_hr{suffix}"))
    return specs


for _types, _gates in {
    (nn.RNN, nn.RNNCell): (),
    (nn.LSTM, nn.LSTMCell): ("input", "forget", "cell", "output"),
    (nn.GRU, nn.GRUCell): ("reset", "update", "new"),
}.items():
    register_kind(_types, LayerKind(_ATTRIBUTES, (), functools.partial(_list_specs, _gates)))
