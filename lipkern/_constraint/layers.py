"""Keeps the list of a model's capped maps current, and gives each its cap."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core.geometry import Norm
from .._distributed.fsdp import list_fsdp_modules, refuse_fsdp1, refuse_fsdp_copies, reshard_modules
from .._distributed.ranks import Ranks
from .._distributed.variances import VarianceCheck, synchronize_variances
from .._layers.dense import require_zero_padding
from .._projections.base import ConstraintSet
from .._projections.layer_state import LayerState
from .._projections.plan import ProjectionPlan
from .._utils.compat import has_dtensor
from .adapters import create_state_batches, list_layers, measure_batches
from .caps import Caps, require_finite_caps
from .checkpoint import load_states, save_states
from .identity import MapIdentity, match_identities
from .selection import CappedMap, Selection, select_layers
from .state import InputSizes, create_states
from .watcher import StartWatcher


class CappedLayers:
    """The maps under absolute caps. It needs a call of `select` before any other."""

    is_relative = False
    watcher: StartWatcher | None = None
    caps: Caps

    def __init__(
        self,
        model: nn.Module,
        p: Norm,
        method: str,
        equality: bool,
        sizes: InputSizes,
        ranks: Ranks,
    ) -> None:
        self.model, self.p, self.method, self.ranks = model, p, method, ranks
        self.equality = equality
        self.states: list[LayerState] = []
        self.fsdp_modules: list[nn.Module] = []
        self.plan: ProjectionPlan | None = None
        """The constraint's cached plan. New caps update it in place, or else discard it."""
        self._sizes = sizes
        self._identities: list[MapIdentity] = []
        self._variance_check = VarianceCheck()

    def __getstate__(self) -> Any:
        """A copied token is not the `__dict__` of the copied parameter, so it is bound again."""
        by_token = {id(vars(parameter)): parameter for parameter in self.model.parameters()}
        parameters = {x: by_token[id(x.token)] for x in self._identities if id(x.token) in by_token}
        return vars(self) | {"plan": None}, parameters

    def __setstate__(self, state: Any) -> None:
        attributes, parameters = state
        vars(self).update(attributes)
        for identity, parameter in parameters.items():
            identity.token = vars(parameter)

    def select(self, caps: Caps) -> Selection:
        """Applies caps that may have other keys than the current ones."""
        self._check_caps(caps)
        refuse_fsdp1(self.model.parameters())
        selection = select_layers(self.model, caps)
        if not (selection.capped and (self.states or any(map(is_trainable, selection.capped)))):
            reasons = {reason for _, reason in selection.skipped.values()}
            reasons |= {"frozen"} if selection.capped else set()
            raise ValueError(
                f"there is no layer to cap ({', '.join(sorted(reasons)) or 'none found'})"
            )
        self._update_states(selection)
        self.caps, self.plan = caps, None
        return selection

    def _check_caps(self, caps: Caps) -> None:
        if self.equality:
            require_finite_caps(caps.by_key.values())

    def set_caps(self, caps: Caps) -> None:
        self._check_caps(caps)
        if not caps.has_keys_of(self.caps):
            self.select(caps)
        elif self.plan:
            self.plan.set_caps(functools.partial(self.get_cap, caps=caps))
        self.caps = caps

    def get_cap(self, state: LayerState, caps: Caps | None = None) -> float:
        return (caps or self.caps).get_tightest(state.keys)

    def _update_states(self, selection: Selection) -> None:
        for each in selection.capped if self.equality else ():
            require_zero_padding(each.module, self.p, self.method)
        identities = match_identities(selection, self._identities)
        options = self.p, self.method == "nearest" and not self.equality, self._sizes
        self.states = create_states(self.model, selection, identities, *options, self.states)

    def refresh(self) -> Selection:
        """Finds the layers again, since the model may have changed."""
        self.fsdp_modules = list_fsdp_modules(self.model)
        reshard_modules(self.fsdp_modules)
        refuse_fsdp1(self.model.parameters())
        self._update_states(selection := select_layers(self.model, self.caps))
        trainable = list(filter(is_trainable, self.states))
        refuse_fsdp_copies([x.get_parameter() for x in trainable], [x.name for x in trainable])
        return selection

    def list_active(self) -> list[LayerState]:
        """Returns the layers that are projected: the trainable ones with a positive cap."""
        return [state for state in self.states if is_trainable(state) and self.get_cap(state) > 0]

    def handle_projection(self) -> None:
        """Runs after each projection, for as long as `watcher` is set."""

    def synchronize(self) -> None:
        """Makes sure that all of `ranks` cap the same layers in the same way."""
        layers = {x.name: x.get_layer() for x in self.list_active() if x.spec.variance}
        variances = {name: x.variance for name, x in layers.items() if x.variance is not None}
        self._variance_check.require_same(variances, self.ranks)

    @torch.no_grad()
    def compute_norms(self, states: list[LayerState]) -> dict[str, float]:
        """Returns each name's largest norm over its input sizes."""
        layers = list_layers(states)
        if has_dtensor(layer.weight for layer in layers) and self.ranks.has_peers():
            layers = synchronize_variances(layers, self.ranks)
        constraint_set = ConstraintSet.from_layers(layers, self.p, self.method, self.equality)
        values = measure_batches(constraint_set, create_state_batches(states, constraint_set))
        norms: dict[str, float] = {}
        for state, norm in zip(states, values.tolist(), strict=True):
            norms[state.name] = max(norm, norms.get(state.name, 0.0))
        return norms

    def state_dict(self) -> dict[str, Any]:
        self._update_states(select_layers(self.model, self.caps))
        return save_states(self.states, self.p, self.equality)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._update_states(selection := select_layers(self.model, self.caps))
        load_states(self.states, selection, self.p, self.equality, self.is_relative, state_dict)


def is_trainable(layer: CappedMap | LayerState) -> bool:
    return layer.spec.get_parameter(layer.module).requires_grad
