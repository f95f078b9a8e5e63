"""Caps that are multiples of each layer's norm at the start of training."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, override

import torch
from torch import nn

from .._core.layout import get_widest_dtype
from .._distributed.ranks import sum_tensors
from .._distributed.shards import get_shard
from .._projections.layer_state import LayerState
from .._utils.compat import get_parameters, is_abstract, is_dtensor
from .attachment import Attachments, list_parameters
from .caps import Caps
from .checkpoint import check_reference_norms
from .identity import MapIdentity
from .layers import CappedLayers, is_trainable
from .selection import Selection
from .watcher import StartWatcher


class _Checksum(NamedTuple):
    """Tells new values of a parameter from a cast, moved or sharded copy of the old ones."""

    moments: tuple[float, float]
    """These are the sum and the l2 norm of the parameter's elements."""
    eps: float

    def matches(self, other: "_Checksum") -> bool:
        tolerance = 1e-5 if self.eps == other.eps else 2 * max(self.eps, other.eps, 1e-5)
        return math.dist(self.moments, other.moments) <= tolerance * math.hypot(*self.moments)


@torch.no_grad()
def _compute_checksum(state: LayerState) -> _Checksum:
    shard = get_shard(state.get_parameter(), f"the weight of layer {state.name!r}")
    values = shard.local.to(get_widest_dtype(shard.local.device))
    local_sums = torch.stack([values.sum(), torch.linalg.vector_norm(values).square()])
    total, square = sum_tensors([local_sums], [shard.shard_groups])[0].tolist()
    return _Checksum((total, math.sqrt(square)), torch.finfo(shard.local.dtype).eps)


class RelativeLayers(CappedLayers):
    """Maintains each map's `MapIdentity.reference_norm`, which follows loads until training starts.

    A map that is first capped after that has its norm at that time as its reference.
    """

    is_relative = True

    def __init__(self, *arguments: Any, attachments: Attachments) -> None:
        super().__init__(*arguments)
        self.watcher = StartWatcher()
        """It is None once training has started, which makes the references final."""
        self._attachments = attachments
        self._checksums: dict[MapIdentity, _Checksum] = {}
        self._unclaimed: dict[str, float] = {}
        """It holds the loaded norms, by name, that no capped map has taken yet."""
        self._optimizer_ids: set[int] = set()
        self._was_projected = self._needs_synchronization = False

    @override
    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if self.watcher:
            self.watcher.watch(self, [])

    @override
    def select(self, caps: Caps) -> Selection:
        super().select(caps)
        return self.refresh()

    @override
    def get_cap(self, state: LayerState, caps: Caps | None = None) -> float:
        cap = (caps or self.caps).get_tightest(state.keys)
        return cap * (state.identity.reference_norm or 0.0) * state.norm_factor

    @override
    def _update_states(self, selection: Selection) -> None:
        super()._update_states(selection)
        self._claim_loaded_norms()

    def _claim_loaded_norms(self) -> None:
        for state in self.states:
            norm = self._unclaimed.pop(state.name, None)
            if state.identity.reference_norm is None:
                state.identity.reference_norm = norm

    @override
    def refresh(self) -> Selection:
        tokens = {identity: identity.token for identity in self._checksums}
        selection = super().refresh()
        new = [x for x in self.states if x.identity.reference_norm is None and is_trainable(x)]
        if names := [state.name for state in new if is_abstract(state.get_parameter())]:
            raise ValueError(f"relative=True needs the weights, but {names[0]!r} has no data")
        if new:
            self._measure_references(new)
            self._needs_synchronization = True
        if self.watcher:
            self.watcher.watch(self, [state.module for state in self.states])
            # An assigned parameter counts as loaded. Checking a shard would need a collective.
            assigned = [x for x in self.states if x.identity.token is not tokens.get(x.identity)]
            self._measure_changed([x for x in assigned if not is_dtensor(x.get_parameter())])
        return selection

    def _measure_references(self, states: list[LayerState]) -> None:
        check_reference_norms(norms := self.compute_norms(states))
        for state in states:
            state.identity.reference_norm = norms[state.name] / state.norm_factor
        if self.watcher:
            self._checksums |= {state.identity: _compute_checksum(state) for state in states}

    def _measure_changed(self, states: list[LayerState], is_load: bool = False) -> None:
        """A load needs no checksum for a layer that was never projected, so it is always seen."""
        changed = [
            state
            for state in states
            if state.identity in self._checksums and not is_abstract(state.get_parameter())
            if (is_load and not state.counts[1])
            or not self._checksums[state.identity].matches(_compute_checksum(state))
        ]
        if changed:
            self._measure_references(changed)
            self.plan, self._was_projected = None, False

    def handle_load(self, module: nn.Module) -> None:
        names = [name for name, value in get_parameters(module).items() if value is not None]
        states = [x for x in self.states if x.module is module and x.spec.name in names]
        for state in states:  # The loaded values belong to this layer, whatever it held before.
            state.identity.token = vars(state.get_parameter())
        self._measure_changed(states, is_load=True)

    def handle_step(self, optimizer: Any) -> None:
        """Makes the present weights the reference, if `optimizer` is about to update the model."""
        is_attached = any(each.includes(optimizer) for each in self._attachments.list_all())
        if not is_attached and set(self.model.parameters()).isdisjoint(list_parameters(optimizer)):
            return
        self.refresh()
        self._measure_changed(self.states)
        self.plan, self._needs_synchronization = None, True
        groups = getattr(optimizer, "param_groups", ())
        if not groups or any(group.get("lr") != 0 for group in groups):
            self._close_watcher()
        elif id(optimizer) not in self._optimizer_ids:
            # Before a load, torch.distributed.checkpoint steps each optimiser once with lr=0.
            self._optimizer_ids.add(id(optimizer))
            self._was_projected = False

    @override
    def handle_projection(self) -> None:
        """One projection may precede training. A second means a loop without a torch optimiser."""
        if self._was_projected:
            self._close_watcher()
        else:
            self._checksums |= {x.identity: _compute_checksum(x) for x in self.list_active()}
            self._was_projected = True

    def _close_watcher(self) -> None:
        if self.watcher:
            self.watcher.close()
        self.watcher, self._checksums = None, {}

    @override
    def synchronize(self) -> None:
        """Takes the first rank's references, since DDP may have copied its weights after them.

        Communicates only after a measurement on all ranks, since one may rebuild a plan alone.
        """
        if self._needs_synchronization and self.states:
            norms = _get_norms_by_name([state.identity for state in self.states])
            rank_norms = self.ranks.gather_objects(norms, self.states[0].get_parameter().device)
            if any(other.keys() != norms.keys() for other in rank_norms):
                raise ValueError(
                    "the ranks cap different layers, so they cannot share relative caps. Set "
                    "process_group to the ranks that hold replicas or shards of this model"
                )
            for state in self.states:
                state.identity.reference_norm = rank_norms[0].get(state.name)
            self._needs_synchronization = False
        super().synchronize()

    @override
    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        return saved | {"reference_norms": self._unclaimed | _get_norms_by_name(self._identities)}

    @override
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._close_watcher()
        signs = self._list_signs()
        for identity in self._identities:
            identity.reference_norm = None
        self._unclaimed = dict(state_dict["reference_norms"])
        self._claim_loaded_norms()
        if signs != self._list_signs():
            self.plan = None
        self.set_caps(self.caps)  # This writes in place, so a captured CUDA graph sees the caps.

    def _list_signs(self) -> list[float | None]:
        """Returns None, 0 or 1 for each reference, which decides whether a plan has its layer."""
        return [state.identity.reference_norm and 1 for state in self.states]


def _get_norms_by_name(identities: list[MapIdentity]) -> dict[str, float]:
    """Of two maps with one name, the later one is the capped one, and only it is included."""
    norms = {identity.name: identity.reference_norm for identity in identities}
    return {name: norm for name, norm in norms.items() if norm is not None}
