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
from .._distributed.fsdp import reshard_modules
from .._distributed.ranks import Ranks
from .._projections.base import ConstraintSet, is_orthogonal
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
from .adapters import create_state_batches, list_layers
from .attachment import AttachedProjection, Attachment, Attachments
from .caps import Caps, MaxNorm
from .layers import CappedLayers
from .relative import RelativeLayers
from .report import format_report, format_unknown_warning
from .state import InputSizes


class Constraint:
    """Keeps each layer's operator norm within a cap.

    The model itself is not altered, and no weight changes before the first projection.

    Args:
        model: Its linear, convolution, attention, recurrent and batch-norm layers are capped, and
            any other parameter that a key names.
        max_norm: One cap, or a mapping from module classes and from names (`fnmatch` patterns) of
            modules and parameters to a cap or to None, which leaves a layer alone.
        p: 1, 2, `math.inf`, `(2, math.inf)` for the largest l2 norm of a unit's weights, `(1, 2)`
            for that of the weights that read one input, or "fro" for that of the whole weight.
        method: "nearest" removes only what exceeds the cap: line by line, or with `p=2` singular
            value by singular value. "rescale" is `W ← W / max(1, ‖W‖ₚ / cap)`, from Gouk et al.,
            "Regularisation of Neural Networks by Enforcing Lipschitz Continuity".
        equality: The norm is also raised to the cap. With "nearest", every line or singular value
            is, which gives unit rows or orthogonal layers. With "rescale", the weight is scaled.
        relative: Each cap is `max_norm` times the layer's norm at the start of training, so
            weights may still be loaded. A layer whose norm is 0 is left alone.
        example_input: For `p=2`, an input at whose size the convolutions are capped. Without one,
            a cap holds at every input size. A tuple is passed as arguments and a mapping as
            keywords. It follows the model's device.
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
    __slots__ = ("__weakref__", "_attachments", "_layers", "_options", "_plan_key")

    def __init__(
        self,
        model: nn.Module,
        max_norm: MaxNorm,
        p: Norm,
        *,
        method: str = "nearest",
        equality: bool = False,
        relative: bool = False,
        example_input: Any = None,
        iterations: int = 6,
        tolerance: float = 0.02,
        process_group: Any = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
        p, method = check_norm(p), check_method(method)
        self._options = TrackingOptions(iterations, tolerance).check()
        self._attachments = Attachments()
        self._plan_key: object = None
        sizes = InputSizes(example_input if p == 2 else None)
        arguments = model, p, method, check_flag("equality", equality), sizes, Ranks(process_group)
        self._layers = (
            RelativeLayers(*arguments, attachments=self._attachments)
            if check_flag("relative", relative)
            else CappedLayers(*arguments)
        )
        if unknown := self._layers.select(Caps(max_norm)).unknown:
            warnings.warn(format_unknown_warning(unknown), stacklevel=2)

    @property
    def relative(self) -> bool:
        return self._layers.is_relative

    @property
    def p(self) -> Norm:
        return self._layers.p

    @property
    def method(self) -> str:
        return self._layers.method

    @property
    def equality(self) -> bool:
        return self._layers.equality

    @property
    def process_group(self) -> Any:
        """The group that was passed in. Set it again after unpickling."""
        return self._layers.ranks.group

    @process_group.setter
    def process_group(self, group: Any) -> None:
        self._layers.ranks = Ranks(group)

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
        return self._layers.caps.max_norm

    @max_norm.setter
    def max_norm(self, max_norm: MaxNorm) -> None:
        self._layers.set_caps(Caps(max_norm))

    def project(self) -> None:
        """Brings each weight within its cap."""
        self._project(None, None)

    def _get_replicas(self) -> Ranks | None:
        return self._layers.ranks if is_distributed() and self._layers.ranks.has_peers() else None

    def _get_valid_plan(self) -> ProjectionPlan | None:
        """Returns the plan if it suits the ranks and optimisers. The model may have changed."""
        is_valid = self._plan_key == (self._get_replicas(), is_tracing())
        return self._layers.plan if is_valid and not self._attachments.has_changed() else None

    def _get_current_plan(self) -> ProjectionPlan:
        if self._layers.fsdp_modules:
            reshard_modules(self._layers.fsdp_modules)
        if (plan := self._get_valid_plan()) and plan.matches(self._layers.model):
            return plan
        return self._create_plan(self._get_replicas())

    def _get_fusion(self, attachment: Attachment) -> Fusion | None:
        plan = None if self._layers.fsdp_modules else self._get_valid_plan()
        return plan.get_fusion(self._layers.model, attachment) if plan else None

    def _get_reflection(self, attachment: Attachment, parameters: list[Tensor]) -> Reflection:
        plan, key = self._get_current_plan(), (attachment, *map(id, parameters))
        if key not in plan.reflections:
            batches = plan.list_batches(attachment)
            plan.reflections[key] = Reflection(batches, set(parameters), self.p, self.equality)
        return plan.reflections[key]

    @disable_dynamo
    def _project(
        self, attachment: Attachment | None, skip: Tensor | None, is_fused: bool = False
    ) -> None:
        """`is_fused` means that the optimiser's step has run the plan's `Fusion`."""
        layers = self._layers
        plan = layers.plan if layers.plan and is_fused else self._get_current_plan()
        plan.run(attachment, skip, self._options, first=is_fused)
        if layers.watcher:
            layers.handle_projection()
        # Before a step, further calls of attach and add_param_group may still follow.
        if attachment and self._attachments.needs_report:
            self._attachments.report_unowned(layers.model, layers.list_active())

    @disable_dynamo
    def _correct_gradients(self, attachment: Attachment) -> None:
        batches = self._get_current_plan().list_batches(attachment)
        with torch.no_grad():
            for batch in batches:
                if batch.states[0].tracking:  # Batch norms have no correction.
                    batch.correct_gradients_()

    def _create_plan(self, replicas: Ranks | None) -> ProjectionPlan:
        layers = self._layers
        for device in {parameter.device for parameter in layers.model.parameters()}:
            refuse_capture(device, "plan the projection of a new or changed model")
        layers.plan = None
        is_exhaustive = layers.refresh().has_unlisted_tensors
        if replicas:
            layers.synchronize()
        active = [x for x in layers.list_active() if not is_abstract(x.get_parameter())]
        owners = self._attachments.assign_layers(layers.model, active)
        with torch.no_grad():
            options = layers.p, layers.method, layers.equality
            constraint_set = ConstraintSet.from_layers(list_layers(active), *options)
            # Variances that need a broadcast would keep other layers out of the optimiser's kernel.
            separates = bool(replicas) and not has_dtensor(constraint_set.weights)
            keys = [(owners[x], separates and x.spec.variance is not None) for x in active]
            batches = create_state_batches(active, constraint_set, keys)
        broadcast = replicas.broadcast_tensors if replicas else None
        plan = ProjectionPlan(layers.model, owners, batches, broadcast, is_exhaustive)
        plan.set_caps(layers.get_cap)
        layers.plan, self._plan_key = plan, (replicas, is_tracing())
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
            self._layers.refresh()
            parameters = set(attachment.list_parameters())
            states = [x for x in self._layers.list_active() if x.get_parameter() in parameters]
            require_reflection(states, self.p, self.equality)
        stages: Any = self._get_fusion, self._get_reflection, self._project, self._correct_gradients
        get_fusion, get_reflection, run, correct = (
            functools.partial(x, attachment) for x in stages
        )
        has_correction = is_orthogonal(self.p, self.method, self.equality)
        return AttachedProjection(
            get_fusion, get_reflection, run, correct if has_correction else None
        )

    def norms(self) -> dict[str, float]:
        """Each capped layer's current norm, run to convergence. Tracking is not affected.

        With sharded weights, every rank must call this. Replicas need not, and each reports its
        batch norms with its own running variances.
        """
        self._layers.refresh()
        return self._layers.compute_norms(self._layers.list_active())

    def get_metrics(self) -> Metrics:
        """Each layer's norm before the last projection, its cap, and its hit rate.

        They are copies of what the projection computed, so this neither waits for the device nor
        communicates.
        """
        return (self._layers.plan or self._create_plan(None)).metrics.read()

    def state_dict(self) -> dict[str, Any]:
        """The hit counts, the vectors that l2 tracks, and the norms behind relative caps."""
        return self._layers.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes the state of a constraint with the same `p` and `relative` on the same layers."""
        self._layers.load_state_dict(state_dict)

    @override
    def __str__(self) -> str:
        return format_report(self._layers)
