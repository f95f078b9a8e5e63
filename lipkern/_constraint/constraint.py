"""Lipschitz caps on a whole model."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, override

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._backends.lanczos_config import TrackingOptions
from .._core.errors import check_flag
from .._core.geometry import Norm, check_method, check_norm
from .._distributed.fsdp import list_fsdp_modules, refuse_fsdp1, refuse_fsdp_copies, reshard_modules
from .._distributed.ranks import HasRanks, Ranks
from .._distributed.variances import VarianceCheck, synchronize_variances
from .._projections.base import ConstraintSet
from .._projections.layer_state import LayerState
from .._projections.metrics import Metrics
from .._projections.plan import Fusion, ProjectionPlan
from .._projections.reflection import Reflection, require_reflection
from .._utils.compat import (
    disable_dynamo,
    has_dtensor,
    is_abstract,
    is_distributed,
    is_tracing,
    refuse_capture,
)
from .adapters import create_state_batches, list_layers, measure_batches
from .attachment import AttachedProjection, Attachment, Attachments, list_parameters
from .caps import Caps, MaxNorm
from .checkpoint import load_states, save_states
from .identity import MapIdentity, match_identities
from .relative import ReferenceNorms
from .report import format_report, format_unknown_warning
from .selection import CappedMap, Selection, select_layers
from .state import InputSizes, create_states
from .watcher import StartWatcher


class Constraint(HasRanks):
    """Keeps each layer's operator norm within a cap.

    The model itself is not altered, and no weight changes before the first projection.

    Args:
        model: Its linear, convolution, attention, recurrent and batch-norm layers are capped, and
            any other parameter that a key names.
        max_norm: One cap, or a mapping from module classes and from names (`fnmatch` patterns) of
            modules and parameters to a cap or to None, which leaves a layer alone.
        p: 1, 2, `math.inf`, or `(2, math.inf)` for the largest l2 norm of a unit's weights.
        method: "nearest" removes only what exceeds the cap: line by line, or with `p=2` singular
            value by singular value. "rescale" is `W ← W / max(1, ‖W‖ₚ / cap)`, from Gouk et al.,
            "Regularisation of Neural Networks by Enforcing Lipschitz Continuity".
        relative: Each cap is `max_norm` times the layer's norm at the start of training, so
            weights may still be loaded. A layer whose norm is 0 is left alone.
        example_input: For `p=2`, an input from which the convolutions' input sizes are found. A
            tuple is passed as arguments and a mapping as keywords. It follows the model's device.
        iterations: For `p=2`, the applications of AᵀA before a layer is first tested or clipped,
            and between two clippings.
        tolerance: For `p=2`, the fraction by which a true norm may exceed its cap after a step,
            from 0.02 to 1. A larger one needs fewer applications of AᵀA.
        process_group: The ranks that hold replicas or shards of the model; by default all. Batch
            norms are capped by the running variances of the first of them.

    >>> model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    >>> constraint = Constraint(model, max_norm=2.0, p=1)
    >>> constraint.project()
    >>> max(constraint.norms().values()) <= 2.0
    True
    """

    # Assigning any other attribute raises, rather than having no effect.
    __slots__ = (
        "__weakref__", "_attachments", "_caps", "_fsdp_modules", "_identities", "_is_new_plan",
        "_method", "_model", "_options", "_p", "_plan", "_plan_key", "_ranks", "_references",
        "_sizes", "_states", "_variance_check", "_was_projected", "_watcher",
    )  # fmt: skip
    _caps: Caps

    def __init__(
        self,
        model: nn.Module,
        max_norm: MaxNorm,
        p: Norm,
        *,
        method: str = "nearest",
        relative: bool = False,
        example_input: Any = None,
        iterations: int = 6,
        tolerance: float = 0.02,
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        self._model, self._p, self._method = model, check_norm(p), check_method(method)
        self._options = TrackingOptions(iterations, tolerance).check()
        self.process_group = process_group
        self._sizes = InputSizes(example_input if p == 2 else None)
        self._states: list[LayerState] = []
        self._plan: ProjectionPlan | None = None
        self._plan_key: object = None
        self._is_new_plan = False
        self._attachments = Attachments()
        self._fsdp_modules: list[nn.Module] = []
        self._variance_check = VarianceCheck()
        self._identities: list[MapIdentity] = []
        self._references = ReferenceNorms() if check_flag("relative", relative) else None
        # It exists until training starts, which makes the references final.
        self._watcher = StartWatcher() if relative else None
        self._was_projected = False
        self._set_caps(Caps(max_norm))
        if self._watcher:
            self._watcher.watch_steps(self._handle_step)

    @property
    def relative(self) -> bool:
        return self._references is not None

    @property
    def p(self) -> Norm:
        return self._p

    @property
    def method(self) -> str:
        return self._method

    @property
    def iterations(self) -> int:
        return self._options.iterations

    @iterations.setter
    def iterations(self, iterations: int) -> None:
        self._options = self._options._replace(iterations=iterations).check()

    @property
    def tolerance(self) -> float:
        return self._options.tolerance

    @tolerance.setter
    def tolerance(self, tolerance: float) -> None:
        self._options = self._options._replace(tolerance=tolerance).check()

    @property
    def max_norm(self) -> MaxNorm:
        """A number or a read-only mapping. A new value applies from the next projection."""
        return self._caps.max_norm

    @max_norm.setter
    def max_norm(self, max_norm: MaxNorm) -> None:
        caps = Caps(max_norm)
        if not caps.has_keys_of(self._caps):
            self._set_caps(caps)
            return
        if self._plan:
            self._plan.set_caps(functools.partial(self._get_cap, caps=caps))
        self._caps = caps

    def _get_cap(self, state: LayerState, caps: Caps | None = None) -> float:
        cap = (caps or self._caps).get_tightest(state.keys)
        if not self._references:
            return cap
        return cap * self._references.values.get(state.identity, 1) * state.repeat_factor

    def _set_caps(self, caps: Caps) -> None:
        refuse_fsdp1(self._model.parameters())
        selection = select_layers(self._model, caps)
        is_first = not self._states
        if not selection.capped or (is_first and not any(map(_is_trainable, selection.capped))):
            reasons = {reason for _, reason in selection.skipped.values()}
            reasons |= {"frozen"} if selection.capped else set()
            raise ValueError(
                f"there is no layer to cap ({', '.join(sorted(reasons)) or 'none found'})"
            )
        self._update_states(selection)
        self._caps, self._plan = caps, None
        if self._references:
            self._refresh()
        if selection.unknown and is_first:
            warnings.warn(format_unknown_warning(selection.unknown), stacklevel=3)

    def _update_states(self, selection: Selection) -> None:
        identities = match_identities(selection, self._identities)
        options = self._p, self._method, self._sizes
        self._states = create_states(self._model, selection, identities, *options, self._states)
        if self._references:
            self._references.update_identities(self._identities, self._states)

    def _refresh(self) -> Selection:
        """Finds the layers again, since the model may have changed."""
        self._fsdp_modules = list_fsdp_modules(self._model)
        reshard_modules(self._fsdp_modules)
        refuse_fsdp1(self._model.parameters())
        selection = select_layers(self._model, self._caps)
        self._update_states(selection)
        if references := self._references:
            new = [x for x in self._list_active() if x.identity not in references.values]
            if names := [state.name for state in new if is_abstract(state.get_parameter())]:
                raise ValueError(f"relative=True needs the weights, but {names[0]!r} has no data")
            self._measure_references(references, new)
            references.needs_synchronization |= bool(new)
        if self._watcher:
            self._watcher.watch_loads([state.module for state in self._states], self._handle_load)
        return selection

    def _measure_references(self, references: ReferenceNorms, states: list[LayerState]) -> None:
        norms = self._compute_norms(states)
        references.store(states, {x.name: norms[x.name] / x.repeat_factor for x in states})
        if self._watcher:
            references.record_weights(states)

    def _measure_changed_weights(self, states: list[LayerState]) -> None:
        assert self._references
        states = [state for state in states if not is_abstract(state.get_parameter())]
        if changed := self._references.list_changed(states):
            self._measure_references(self._references, changed)
            self._plan, self._was_projected = None, False

    def _handle_load(self, module: nn.Module) -> None:
        states = [state for state in self._states if state.module is module]
        for state in states:  # The loaded values belong to this layer, whatever it held before.
            state.identity.token = vars(state.get_parameter())
        self._measure_changed_weights(states)

    def _handle_step(self, optimizer: Any) -> None:
        """Makes the present weights the reference, if `optimizer` is about to update the model."""
        assert self._references
        is_attached = any(each.includes(optimizer) for each in self._attachments.list_all())
        if is_attached or set(self._model.parameters()).intersection(list_parameters(optimizer)):
            self._refresh()
            self._measure_changed_weights(self._states)
            self._plan, self._references.needs_synchronization = None, True
            # Before a load, torch.distributed.checkpoint steps with lr=0 to create the state.
            groups = getattr(optimizer, "param_groups", ())
            if not groups or any(group.get("lr") != 0 for group in groups):
                self._close_watcher()

    def _handle_early_projection(self) -> None:
        """One projection may precede training. A second means a loop without a torch optimiser."""
        assert self._references
        if self._was_projected:
            self._close_watcher()
        else:
            self._references.record_weights(self._list_active())
            self._was_projected = True

    def _close_watcher(self) -> None:
        if self._watcher:
            self._watcher.close()
        self._watcher = None

    def _list_active(self) -> list[LayerState]:
        """The layers that are projected: those that are trainable and have a positive cap."""
        states = [
            state for state in self._states if _is_trainable(state) and self._get_cap(state) > 0
        ]
        refuse_fsdp_copies([s.get_parameter() for s in states], [s.name for s in states])
        return states

    def __getstate__(self) -> tuple[Any, ...]:
        names = set(Constraint.__slots__) - {"__weakref__"}
        slots = {name: getattr(self, name) for name in names} | {"_plan": None, "_plan_key": None}
        by_token = {id(vars(parameter)): parameter for parameter in self._model.parameters()}
        parameters = {x: by_token[id(x.token)] for x in self._identities if id(x.token) in by_token}
        return slots | getattr(self, "__dict__", {}), parameters

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        attributes, parameters = state
        for name, value in attributes.items():
            setattr(self, name, value)
        for identity, parameter in parameters.items():
            identity.token = vars(parameter)
        if self._watcher:
            self._watcher.watch_steps(self._handle_step)
            self._watcher.watch_loads([], self._handle_load)

    def project(self) -> None:
        """Brings each weight within its cap."""
        self._project(None, None)

    def _get_replicas(self) -> Ranks | None:
        return self._ranks if is_distributed() and self._ranks.has_peers() else None

    def _get_valid_plan(self) -> ProjectionPlan | None:
        """Returns the plan if it suits the ranks and optimisers. The model may have changed."""
        is_valid = self._plan_key == (self._get_replicas(), is_tracing())
        return self._plan if is_valid and not self._attachments.has_changed() else None

    def _get_current_plan(self) -> ProjectionPlan:
        if self._fsdp_modules:
            reshard_modules(self._fsdp_modules)
        plan = self._get_valid_plan()
        return (
            plan if plan and plan.matches(self._model) else self._create_plan(self._get_replicas())
        )

    def _get_fusion(self, attachment: Attachment) -> Fusion | None:
        plan = None if self._fsdp_modules else self._get_valid_plan()
        return plan.get_fusion(self._model, attachment) if plan else None

    def _get_reflection(self, attachment: Attachment, parameters: list[Tensor]) -> Reflection:
        return Reflection(
            self._get_current_plan().list_batches(attachment), set(parameters), self._p
        )

    @disable_dynamo
    def _project(
        self, attachment: Attachment | None, skip: Tensor | None, is_fused: bool = False
    ) -> None:
        """`is_fused` means that the optimiser's step has run the plan's `Fusion`."""
        plan = self._plan if self._plan and is_fused else self._get_current_plan()
        plan.run(attachment, skip, self._options, first=is_fused)
        if self._watcher:
            self._handle_early_projection()
        # Before a step, further calls of attach and add_param_group may still follow.
        if self._is_new_plan and attachment:
            self._is_new_plan = False
            self._attachments.report_unowned(self._model, self._list_active())

    def _create_plan(self, replicas: Ranks | None) -> ProjectionPlan:
        for device in {parameter.device for parameter in self._model.parameters()}:
            refuse_capture(device, "plan the projection of a new or changed model")
        self._plan = None
        is_exhaustive = self._refresh().has_unlisted_tensors
        if replicas and self._references and self._states:
            self._references.synchronize(self._states, replicas)
        active = [x for x in self._list_active() if not is_abstract(x.get_parameter())]
        if replicas:
            layers = {state.name: state.get_layer() for state in active if state.spec.variance}
            variances = {name: v for name, (_, _, v) in layers.items() if v is not None}
            self._variance_check.require_same(variances, replicas)
        owners = dict(
            zip(active, self._attachments.assign_layers(self._model, active), strict=True)
        )
        with torch.no_grad():
            constraint_set = ConstraintSet.from_layers(list_layers(active), self._p, self._method)
            # Variances that need a broadcast would keep other layers out of the optimiser's kernel.
            separates = bool(replicas) and not has_dtensor(constraint_set.weights)
            keys = [(owners[x], separates and x.spec.variance is not None) for x in active]
            batches = create_state_batches(active, constraint_set, keys)
        broadcast = replicas.broadcast_tensors if replicas else None
        plan = ProjectionPlan(self._model, owners, batches, broadcast, is_exhaustive)
        plan.set_caps(self._get_cap)
        self._plan, self._plan_key, self._is_new_plan = plan, (replicas, is_tracing()), True
        return plan

    def attach(self, *optimizers: Any, optimizer: Any = None) -> RemovableHandle:
        """Projects each layer at the end of the `step()` of the optimiser that updates it.

        Several calls add up, and each handle's `remove()` detaches the optimisers of its call.
        `optimizer` passes one by keyword. Layers that no attached optimiser updates get a warning
        at the next step, and the last attached optimiser projects them. A sampler's steps are
        reflected at the caps, and it is an error if a layer's norm does not allow that.
        """
        optimizers += () if optimizer is None else (optimizer,)
        return self._attachments.add(optimizers, self._create_projection)

    def _create_projection(self, attachment: Attachment) -> AttachedProjection:
        if attachment.list_samplers():
            self._refresh()
            parameters = set(attachment.list_parameters())
            require_reflection(
                [x for x in self._list_active() if x.get_parameter() in parameters], self._p
            )
        stages: Any = self._get_fusion, self._get_reflection, self._project
        return AttachedProjection(*(functools.partial(stage, attachment) for stage in stages))

    def norms(self) -> dict[str, float]:
        """Each capped layer's current norm, run to convergence. Tracking is not affected.

        With sharded weights, every rank must call this. Replicas need not, and each reports its
        batch norms with its own running variances.
        """
        self._refresh()
        return self._compute_norms(self._list_active())

    @torch.no_grad()
    def _compute_norms(self, states: list[LayerState]) -> dict[str, float]:
        layers = list_layers(states)
        if has_dtensor(layer.weight for layer in layers) and self._ranks.has_peers():
            layers = synchronize_variances(layers, self._ranks)
        constraint_set = ConstraintSet.from_layers(layers, self._p)
        values = measure_batches(
            constraint_set, create_state_batches(states, constraint_set)
        ).tolist()
        norms = dict.fromkeys((state.name for state in states), 0.0)
        for state, norm in zip(states, values, strict=True):
            norms[state.name] = max(norm, norms[state.name])
        return norms

    def get_metrics(self) -> Metrics:
        """Each layer's norm before the last projection, its cap, and its hit rate.

        They are copies of what the projection computed, so this neither waits for the device nor
        communicates.
        """
        return (self._plan or self._create_plan(None)).metrics.read()

    def state_dict(self) -> dict[str, Any]:
        """The hit counts, the vectors that l2 tracks, and the norms behind relative caps."""
        self._update_states(select_layers(self._model, self._caps))
        saved = save_states(self._states, self._p)
        if self._references:
            saved["reference_norms"] = self._references.save(self._states)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the state of a constraint with the same `p` and `relative` on the same layers."""
        self._update_states(selection := select_layers(self._model, self._caps))
        load_states(self._states, selection, self._p, self.relative, state_dict)
        if not (references := self._references):
            return
        was_positive = {identity: norm > 0 for identity, norm in references.values.items()}
        references.load(state_dict["reference_norms"])
        references.update_identities(self._identities, self._states)
        self._close_watcher()
        if was_positive != {identity: norm > 0 for identity, norm in references.values.items()}:
            self._plan = None
        elif self._plan:  # In place, so that a captured CUDA graph sees the values.
            self._plan.set_caps(self._get_cap)

    @override
    def __str__(self) -> str:
        selection = self._refresh()
        norms = self._compute_norms(self._list_active())
        return format_report(selection, self._states, norms, self._get_cap, self._p)


def _is_trainable(layer: CappedMap | LayerState) -> bool:
    return layer.spec.get_parameter(layer.module).requires_grad
