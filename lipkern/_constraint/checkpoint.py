"""The stored format of a constraint's state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.geometry import Norm, check_norm
from .._layers.batch_norm import BATCH_NORM
from .._layers.convolution import CONV
from .._projections.layer_state import LayerState
from .._utils.compat import tree_map_only
from .selection import Selection
from .state import list_shapes

_FORMAT = 2


def _key_states(states: Sequence[LayerState]) -> dict[str, LayerState]:
    """A key is the layer's name, followed by its input size for a convolution in l2."""
    keyed: dict[str, LayerState] = {}
    for state in states:
        size, extra = state.spec.geometry.input_size, state.spec.geometry.output_padding
        parts = [] if size is None else [size, extra] if any(extra) else [size]
        key = "@".join([state.name, *("x".join(map(str, part)) for part in parts)])
        while key in keyed:  # One weight may be applied at one size with several options.
            key += "@"
        keyed[key] = state
    return keyed


def _get_entries(state: LayerState) -> dict[str, Any]:
    return {"counts": state.counts, **state.tracking}


def save_states(states: Sequence[LayerState], p: Norm, equality: bool) -> dict[str, Any]:
    layers = {
        key: tree_map_only(Tensor, Tensor.clone, _get_entries(state))
        for key, state in _key_states(states).items()
    }
    return {"format": _FORMAT, "p": p, "layers": layers} | ({"equality": True} if equality else {})


def _fill_block(stored: Mapping[str, Any], state: LayerState) -> Mapping[str, Any]:
    """States from release 0.1 and from `method="rescale"` have no block. Zeros start a new one."""
    block = state.tracking.get("block")
    return stored if block is None else {"block": torch.zeros_like(block), **stored}


def _migrate_layers(
    layers: Mapping[str, Any], keyed: Mapping[str, LayerState], selection: Selection
) -> dict[str, Any]:
    """Format 1 has only linear layers, convolutions and batch norms. Others keep their state.

    It has a head that is tied to an embedding, which now needs a key and may be uncapped.
    """
    added = {
        key: _get_entries(state)
        for key, state in keyed.items()
        if state.spec.name != "weight"
        or not isinstance(state.module, (nn.Linear, *CONV, *BATCH_NORM))
    }
    return added | {key: layer for key, layer in layers.items() if key not in selection.tied}


def _merge_input_sizes(
    layers: Mapping[str, Any], keyed: Mapping[str, LayerState]
) -> dict[str, Any]:
    """A convolution that had an example input, and now covers every size, keeps only its counts."""
    merged = {}
    for key, layer in layers.items():
        name = key.partition("@")[0]
        if key not in keyed and name in keyed and keyed[name].spec.geometry.is_conv:
            key, layer = name, {**_get_entries(keyed[name]), "counts": layer.get("counts")}
        merged[key] = layer
    return merged


def _may_be_absent(state: LayerState) -> bool:
    """Stored states may lack a frozen convolution in l2 that had no example input."""
    geometry = state.spec.geometry
    has_no_size = geometry.is_conv and geometry.input_size is None and bool(state.tracking)
    return has_no_size and not state.get_parameter().requires_grad


def _check_options(saved: Mapping[str, Any], p: Norm, equality: bool, relative: bool) -> None:
    if not isinstance(saved, Mapping):
        raise TypeError(f"state_dict must be a mapping, got {type(saved).__name__}")
    if saved.get("format") not in (1, _FORMAT):
        raise ValueError(
            f"expected a Constraint's state in format 1 or {_FORMAT}, got format "
            f"{saved.get('format')!r} with the keys {list(saved)[:5]}"
        )
    for key, expected_type in {"p": object, "layers": Mapping}.items():
        if key not in saved or not isinstance(saved[key], expected_type):
            raise ValueError(f"state_dict has no valid entry {key!r}")
    if check_norm(saved["p"]) != p:
        raise ValueError(f"the state is for p={saved['p']}, but this constraint has p={p}")
    if saved.get("equality", False) != equality:
        raise ValueError(
            f"the state is for equality={not equality}, but this constraint has equality={equality}"
        )
    if ("reference_norms" in saved) != relative:
        raise ValueError(
            f"the state is for relative={not relative}, but this constraint has "
            f"relative={relative}, so max_norm would give other caps"
        )


def check_reference_norms(norms: Mapping[str, Any]) -> None:
    for name, norm in norms.items():
        if not isinstance(norm, float) or not 0 <= norm < math.inf:
            raise ValueError(
                f"relative=True needs a finite norm for each layer, but {name!r} has {norm}"
            )


def _check_references(norms: Any, projected_names: Sequence[str]) -> None:
    """A layer has no reference only if it was frozen or new when the state was saved."""
    if not isinstance(norms, Mapping):
        raise ValueError(f"reference_norms must be a mapping, got {type(norms).__name__}")
    check_reference_norms(norms)
    if missing := [name for name in projected_names if name not in norms]:
        raise ValueError(f"the state's reference_norms lacks the layers {missing}")


def load_states(
    states: Sequence[LayerState],
    selection: Selection,
    p: Norm,
    equality: bool,
    relative: bool,
    saved: Mapping[str, Any],
) -> None:
    """Checks all of `saved`, its reference norms too, before it writes any layer's state."""
    _check_options(saved, p, equality, relative)
    keyed, layers = _key_states(states), saved["layers"]
    if saved["format"] == 1:
        layers = _migrate_layers(layers, keyed, selection)
    layers = _merge_input_sizes(layers, keyed)
    # A further input size of a stored layer starts without tracking state.
    stored_names = {keyed[key].name for key in layers if key in keyed}
    missing = sorted(
        key
        for key, state in keyed.items()
        if state.name not in stored_names and not _may_be_absent(state)
    )
    if missing or layers.keys() - keyed.keys():
        raise ValueError(
            f"the state is for other layers: it lacks {missing} "
            f"and has the unknown {sorted(layers.keys() - keyed.keys())}"
        )
    layers = {key: _fill_block(layer, keyed[key]) for key, layer in layers.items()}
    for key, layer in layers.items():
        for name, shape in list_shapes(_get_entries(keyed[key])).items():
            if not isinstance(layer.get(name), Tensor) or layer[name].shape != shape:
                raise ValueError(f"{name} of layer {key!r} must have shape {tuple(shape)}")
            if not layer[name].isfinite().all():
                raise ValueError(f"{name} of layer {key!r} has values that are not finite")
    if relative:
        projected = [keyed[key].name for key, layer in layers.items() if layer["counts"][1]]
        _check_references(saved["reference_norms"], projected)
    for key, layer in layers.items():  # This writes in place, so a captured CUDA graph sees it.
        keyed[key].counts.copy_(layer["counts"])
        for name, value in (tracking := keyed[key].tracking).items():
            tracking[name] = (
                value.copy_(layer[name]) if isinstance(value, Tensor) else bool(layer.get(name))
            )
