"""`str(constraint)`, and the warning about the weights that are not capped."""

import re
from collections.abc import Mapping
from typing import Any

from .._core.geometry import format_norm
from .._layers.registry import join_names, list_specs
from .._utils.compat import get_children
from .._utils.table import format_table
from .caps import format_names
from .layers import CappedLayers, is_trainable
from .selection import CappedMap, Selection

_LORA_FACTOR = re.compile(r"lora_?(embedding_)?(a|b|up|down)\b", re.IGNORECASE)


def format_unknown_warning(axis_counts: Mapping[str, int]) -> str:
    text = "lipkern cannot cap these weights of unknown module types."
    if matrices := [name for name, count in axis_counts.items() if count == 2]:
        text += (
            f" Matrices: {format_names(matrices, 20)}. Name them in max_norm, with a cap or None, "
            "or describe their modules with lipkern.register_layer."
        )
    if others := [name for name, count in axis_counts.items() if count > 2]:
        text += (
            f" Weights of three or more axes: {format_names(others, 20)}. Map them to None in "
            "max_norm to leave them uncapped, or describe a convolution kernel with "
            "lipkern.register_layer."
        )
    return text


def _get_note(capped: CappedMap) -> str:
    if _LORA_FACTOR.search(capped.name):
        return "one LoRA factor: the merged weight is not capped"
    return capped.spec.note


def format_report(layers: CappedLayers) -> str:
    selection = layers.refresh()
    norms = layers.compute_norms(layers.list_active())
    hit_rates: dict[str, float] = {}
    for state in layers.states:
        hits, steps = state.counts.tolist()
        if steps:
            hit_rates[state.name] = max(hits / steps, hit_rates.get(state.name, 0))
    caps = {state.name: layers.get_cap(state) for state in layers.states}
    rows, skipped = [], dict(selection.skipped)
    for each in selection.capped:
        name, module, spec, _ = each
        if name in norms:
            hit_rate = f"{hit_rates[name]:.0%}" if name in hit_rates else "-"
            cells = [f"{norms[name]:.4g}", f"{caps[name]:.4g}", hit_rate, _get_note(each)]
            rows.append([name or "(model)", type(module).__name__, *cells])
        else:
            is_frozen = not is_trainable(each)
            reason = "frozen" if is_frozen else "a cap relative to its norm of 0 would freeze it"
            skipped[name if spec.label else join_names(name, spec.name)] = module, reason
    _add_parametrized(selection, skipped)

    header = ["layer", "kind", f"{format_norm(layers.p)} norm", "cap", "hit", "note"]
    width = 5 + any(row[5] for row in rows)
    text = format_table(header[:width], [row[:width] for row in rows], left=2, last_left=width > 5)
    if skipped:
        rows = [
            [name or "(model)", type(m).__name__, reason] for name, (m, reason) in skipped.items()
        ]
        text += "\n\n" + format_table(["left alone", "kind", "reason"], rows, left=3)
    return text


def _add_parametrized(selection: Selection, skipped: dict[str, Any]) -> None:
    """Adds the parametrised tensors that are not among a layer's maps."""
    for name, module in selection.modules:
        described = {spec.name for spec in list_specs(module)}
        for attribute in get_children(module).get("parametrizations") or ():
            if attribute not in described and attribute != "bias":
                skipped.setdefault(join_names(name, attribute), (module, "parametrised"))
