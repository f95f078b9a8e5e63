"""Projects each layer at the end of the `step()` of the optimiser that updates it."""

import os
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from .._projections.layer_state import LayerState
from .._projections.plan import Fusion, Owners
from .._projections.reflection import Reflection
from .._utils.compat import ends_with_step_hooks
from .caps import format_names
from .gradient_hook import Correction, prepare_step, register_correction
from .ties import Ties
from .watcher import notify_step

# Their wrappers only decide whether the optimiser inside steps, and write no weight.
_FRAMEWORKS = ("accelerate", "lightning", "lightning_fabric", "pytorch_lightning")
_LIBRARY_DIRECTORIES = tuple(
    os.path.dirname(path) + os.sep for path in (os.path.dirname(__file__), torch.__file__)
)


class AttachedProjection(NamedTuple):
    """The stages of an optimiser's step that a constraint supplies."""

    get_fusion: Callable[[], Fusion | None]
    """Returns the part of the projection that the update's kernel can run."""
    get_reflection: Callable[[list[Tensor]], Reflection]
    """Takes a sampler's parameters, before its update."""
    run: Callable[..., None]
    """Takes GradScaler's `found_inf` or None, and whether the step has run the fusion."""
    correct_gradients: Correction
    """Runs before the update, if the constraint has such a stage."""


class Attachment:
    """An attached optimiser and those inside it, which are referenced weakly."""

    def __init__(self, optimizer: Any) -> None:
        _check_optimizer(optimizer)
        target = _unwrap_framework(optimizer)
        self._references = list(map(weakref.ref, [target, *_list_inner_optimizers(target)]))

    def list_optimizers(self) -> list[Any]:
        return [x for reference in self._references if (x := reference()) is not None]

    def list_parameters(self) -> list[Tensor]:
        return [param for each in self.list_optimizers() for param in list_parameters(each)]

    def list_samplers(self) -> list[Any]:
        return [each for each in self.list_optimizers() if hasattr(each, "_register_reflection")]

    def includes(self, optimizer: Any) -> bool:
        return any(each is optimizer for each in self.list_optimizers())

    def may_update_copy(self, weight: Tensor, model_parameters: set[Tensor]) -> bool:
        """Whether it may write `weight` from a tensor outside the model, such as a master copy."""
        parameters = self.list_parameters()
        copies = [x for x in parameters if x.shape == weight.shape and x not in model_parameters]
        if not model_parameters.isdisjoint(parameters):  # Others may be another module's weights.
            return any(copy.dtype != weight.dtype for copy in copies)
        is_wrapper = len(self._references) > 1 or not parameters
        return is_wrapper or bool(copies)


class Attachments:
    """A constraint's attached optimisers. A copy or a pickle has none."""

    def __init__(self) -> None:
        self._by_handle: OrderedDict[int, list[Attachment]] = OrderedDict()
        self._assigned: dict[int, list[Attachment]] = {}
        self._parameter_ids: list[list[int]] = []
        """It is empty for a single optimiser, which projects every layer whatever it holds."""
        self._reported_names: set[str] = set()
        self.needs_report = False

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return Attachments, ()

    def add(
        self,
        optimizers: Sequence[Any],
        create_projection: Callable[[Attachment], AttachedProjection],
    ) -> RemovableHandle:
        if not optimizers:
            raise TypeError("attach() requires at least one optimizer")
        attachments = list(map(Attachment, optimizers))  # All are checked before any is changed.
        projections = list(map(create_projection, attachments))
        handle = _Handle(self._by_handle)
        self._by_handle[handle.id] = attachments
        handle.hooks = [x for hooks in map(_install_hooks, optimizers, projections) for x in hooks]
        for attachment, projection in zip(attachments, projections, strict=True):
            for sampler in attachment.list_samplers():
                handle.hooks.append(sampler._register_reflection(projection.get_reflection))
        return handle

    def list_all(self) -> list[Attachment]:
        return [each for attachments in self._by_handle.values() for each in attachments]

    def _list_parameter_ids(self) -> list[list[int]]:
        return [list(map(id, each.list_parameters())) for each in self.list_all()]

    def has_changed(self) -> bool:
        """Whether the result of the last `assign_layers` may be outdated."""
        if self._by_handle != self._assigned:
            return True
        return bool(self._parameter_ids) and self._parameter_ids != self._list_parameter_ids()

    def _list_distinct(self) -> list[Attachment]:
        """Omits an attachment if another one already runs at each step of its optimiser."""
        distinct: list[Attachment] = []
        for each in sorted(self.list_all(), key=lambda x: -len(x.list_optimizers())):
            optimizers = each.list_optimizers()
            if optimizers and not any(other.includes(optimizers[0]) for other in distinct):
                distinct.append(each)
        return distinct

    def _find_owners(self, model: nn.Module, states: Sequence[LayerState]) -> Owners:
        """Returns, for each layer, the attachments whose step writes its weight."""
        attachments, model_parameters = self._list_distinct(), set[Tensor](model.parameters())
        ties = {each: Ties((x, each) for x in each.list_parameters()) for each in attachments}
        owners = {}
        for state in states:
            weight = state.get_parameter()
            found = [each for each in attachments if ties[each].find(weight)]
            found = found or [x for x in attachments if x.may_update_copy(weight, model_parameters)]
            owners[state] = tuple(found)
        return owners

    def assign_layers(self, model: nn.Module, states: Sequence[LayerState]) -> Owners:
        """Returns the attachments that project each layer: its owners, or else the last one."""
        self.needs_report = True
        self._assigned = dict(self._by_handle)
        self._parameter_ids = self._list_parameter_ids() if len(self.list_all()) > 1 else []
        last = tuple(self._list_distinct()[-1:])
        return {state: owners or last for state, owners in self._find_owners(model, states).items()}

    def report_unowned(self, model: nn.Module, states: Sequence[LayerState]) -> None:
        self.needs_report = False
        pairs = self._find_owners(model, states).items()
        unowned = dict.fromkeys(state.name for state, owners in pairs if not owners)
        if names := [name for name in unowned if name not in self._reported_names]:
            self._reported_names.update(names)
            warnings.warn(
                f"no attached optimiser updates the capped layers {format_names(names, 20)}, so "
                "another optimiser's step can leave them above their caps. Pass every optimiser "
                "to attach(), or freeze these layers, or map them to None in max_norm",
                skip_file_prefixes=_LIBRARY_DIRECTORIES,
            )


class _Handle(RemovableHandle):
    """Detaches all optimisers of one `attach` call."""

    hooks: list[RemovableHandle]

    @override
    def remove(self) -> None:
        super().remove()
        for hook in self.hooks:
            hook.remove()

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy detaches nothing, since copied optimisers are not attached."""
        return RemovableHandle, (OrderedDict(),)


def list_parameters(optimizer: Any) -> list[Tensor]:
    return [param for group in getattr(optimizer, "param_groups", ()) for param in group["params"]]


def _check_optimizer(optimizer: Any) -> None:
    inner = _list_inner_optimizers(optimizer)
    is_optimizer = isinstance(optimizer, Optimizer) or hasattr(optimizer, "param_groups") or inner
    has_step = callable(getattr(optimizer, "step", None)) and hasattr(optimizer, "__dict__")
    if not (is_optimizer and has_step) or isinstance(optimizer, LRScheduler):
        raise TypeError(
            "each optimizer must be a torch.optim.Optimizer or a wrapper of one, "
            f"got {type(optimizer).__name__}"
        )
    for each in (optimizer, *inner):
        has_modes = all(callable(getattr(type(each), name, None)) for name in ("train", "eval"))
        if has_modes and not _is_framework_wrapper(each):
            raise TypeError(
                f"{type(each).__name__} replaces the weights in train() and eval(), as "
                "schedule-free optimisers do, with iterates that no projection reaches, so the "
                "caps cannot hold. Use an optimiser that keeps one set of weights"
            )


def _unwrap_framework(optimizer: Any) -> Any:
    while _is_framework_wrapper(optimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _install_hooks(optimizer: Any, projection: AttachedProjection) -> list[RemovableHandle]:
    target = _unwrap_framework(optimizer)
    if not ends_with_step_hooks(target) or _list_inner_optimizers(target):
        return [_wrap_step(optimizer, _list_inner_optimizers(optimizer), projection)]
    register = getattr(target, "_register_projection", None)
    hook = (register and register(projection)) or target.register_step_post_hook(
        lambda stepped, *_: projection.run(_get_found_inf(stepped))
    )
    if correct := projection.correct_gradients:
        return [hook, register_correction(target, lambda: correct)]
    return [hook]


def _is_framework_wrapper(optimizer: Any) -> bool:
    module = getattr(getattr(type(optimizer), "step", None), "__module__", None) or ""
    return module.partition(".")[0] in _FRAMEWORKS and hasattr(optimizer, "optimizer")


def _list_inner_optimizers(optimizer: Any) -> list[Optimizer]:
    found = [optimizer]
    for outer in found:
        for value in getattr(outer, "__dict__", {}).values():
            if isinstance(value, Optimizer) and not any(value is known for known in found):
                found.append(value)
    return found[1:]


def _get_found_inf(optimizer: Any) -> Tensor | None:
    found_inf = getattr(optimizer, "found_inf", None)
    return found_inf if isinstance(found_inf, Tensor) else None


def _wrap_step(
    optimizer: Any, inner: list[Optimizer], projection: AttachedProjection
) -> RemovableHandle:
    """Replaces the instance's `step`. An inner optimiser that is stepped directly projects too."""
    attached: OrderedDict[int, AttachedProjection] = OrderedDict()
    handle = RemovableHandle(attached)
    attached[handle.id] = projection
    original, depth, has_inner_stepped = optimizer.step, 0, False
    hooked = list(filter(ends_with_step_hooks, inner))
    # A framework's step also runs for each accumulated batch, without stepping the optimiser.
    may_be_idle = bool(hooked) and _is_framework_wrapper(optimizer)

    def get_correction() -> Correction:
        return attached[handle.id].correct_gradients if attached else None

    def project_after(stepped: Any, *_: Any) -> None:
        nonlocal has_inner_stepped
        has_inner_stepped = True
        if depth == 0 and attached:
            attached[handle.id].run(_get_found_inf(stepped))

    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal depth, has_inner_stepped
        if self is not optimizer:  # A copy of the optimiser is not attached.
            return type(self).step(self, *args, **kwargs)
        if attached:  # It may not be a torch optimiser, whose step runs the global hooks.
            notify_step(_unwrap_framework(self))
        if not may_be_idle:
            args, kwargs = prepare_step(get_correction(), args, kwargs)
        depth, has_inner_stepped = depth + 1, False
        try:
            result = original(*args, **kwargs)
        finally:
            depth -= 1
        if has_inner_stepped or not may_be_idle:
            project_after(self)
        return result

    vars(step).update(getattr(original, "__dict__", {}))  # An LR scheduler checks for its marker.
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
    for each in hooked:
        each.register_step_post_hook(project_after)
        if projection.correct_gradients:
            register_correction(each, get_correction)
    return handle
