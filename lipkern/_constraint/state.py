"""A constraint's per-layer state, built for a model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._core.geometry import Geometry, Norm, is_spectral
from .._core.taps import compute_norm_factor
from .._distributed.fsdp import list_fsdp_modules, reshard_modules
from .._layers.input_sizes import Kernel, infer_input_sizes
from .._layers.registry import list_specs
from .._projections.layer_state import LayerState, get_local_layer
from .._projections.spectral import create_tracking_state
from .._utils.example_input import map_tensors, move_example_input
from .identity import MapIdentity
from .selection import CappedMap, Selection


class InputSizes:
    """The geometries of a model's convolutions on its example input, until its modules change."""

    def __init__(self, example_input: Any) -> None:
        self._example = map_tensors(Tensor.detach, example_input)
        self._signature: list[Any] | None = None
        self._geometries: dict[Kernel, list[Geometry]] = {}

    def update(self, model: nn.Module, selection: Selection) -> None:
        specs = {module: list_specs(module) for _, module in selection.modules}
        signature = list(specs.items())
        if self._example is None or signature == self._signature:
            return
        convolutions = [(m, spec.name) for m in specs for spec in specs[m] if spec.geometry.is_conv]
        example = move_example_input(self._example, model)
        if self._signature is not None:  # The model may have been cast since the first pass.
            dtype = next(convolutions[0][0].parameters()).dtype
            example = map_tensors(lambda x: x.to(dtype) if x.is_floating_point() else x, example)
        try:
            self._geometries = infer_input_sizes(model, example, convolutions)
        except Exception as error:
            error.add_note("The model raised this when lipkern called it with example_input")
            raise
        self._signature = signature
        reshard_modules(list_fsdp_modules(model))

    def list_geometries(self, capped: CappedMap) -> list[Geometry]:
        """Without an example, the geometry has no input size, and so stands for all of them."""
        if self._example is None:
            return [capped.spec.geometry]
        geometries = self._geometries.get((capped.module, capped.spec.name), [])
        if not geometries and capped.spec.get_parameter(capped.module).requires_grad:
            raise ValueError(
                f"example_input does not reach convolution {capped.name!r}, so its input size is "
                "unknown. Omit example_input to cap every size, or map the name to None in max_norm"
            )
        return geometries


@torch.inference_mode(False)
def create_states(
    model: nn.Module,
    selection: Selection,
    identities: Sequence[MapIdentity],
    p: Norm,
    has_block: bool,
    sizes: InputSizes,
    previous: Sequence[LayerState],
) -> list[LayerState]:
    """A map that is unchanged keeps its counts and tracking state from `previous`.

    `has_block` says whether l2 clips singular values, and so tracks a block of their vectors.
    """
    needs_size = [p == 2 and each.spec.geometry.is_conv for each in selection.capped]
    if any(needs_size):
        sizes.update(model, selection)
    known = {(state.identity, state.spec.geometry): state for state in previous}
    states = []
    for each, identity, is_sized in zip(selection.capped, identities, needs_size, strict=True):
        for geometry in sizes.list_geometries(each) if is_sized else [each.spec.geometry]:
            spec = each.spec._replace(geometry=geometry).simplify(p)
            layer = get_local_layer(each.module, spec)
            factor = compute_norm_factor(geometry, layer.weight.shape, p)
            try:
                tracking = (
                    create_tracking_state(layer, has_block) if is_spectral(geometry, p) else {}
                )
            except ValueError:
                if each.spec.get_parameter(each.module).requires_grad:
                    raise
                continue  # A size limit applies to a frozen layer once it is unfrozen.
            if old := known.get((identity, geometry)):
                records = old.counts, old.norm, old.cap
                if list_shapes(old.tracking) == list_shapes(tracking):
                    tracking = old.tracking
            else:
                records = _create_records()
            states.append(
                LayerState(
                    identity, each.name, each.module, spec, each.keys, factor, tracking, *records
                )
            )
    return states


def _create_records() -> tuple[Tensor, Tensor, Tensor]:
    norm, cap = (torch.full((), math.nan, dtype=torch.float64, device="cpu") for _ in range(2))
    return torch.zeros(2, dtype=torch.int64, device="cpu"), norm, cap


def list_shapes(entries: Mapping[str, Any]) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in entries.items() if isinstance(value, Tensor)}
