"""Fingerprints the operations that lead from a function's inputs to its outputs.

Each input-dependent element gets an integer label: a hash of the ATen operation that produced it,
of its operands' labels and of its constants' values. Equal output labels imply the same computation
on every input, provided that Python never reads an input-dependent value. Views and clones keep
their labels, so memory layout and unused results do not matter.
"""

import ctypes
import hashlib
import inspect
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from .._utils.compat import TorchDispatchMode, list_op_arguments, tree_leaves, tree_map_only
from .locations import ModuleLocation, ModuleLocator
from .reader import SHAPE_ONLY_ARGUMENTS, bind_arguments, get_tensors, is_float

# These expose a tensor's values without dispatching an ATen operation.
_READ_METHODS = {
    *("tolist", "numpy", "__array__", "__dlpack__", "apply_", "map_"),
    *("data_ptr", "storage", "untyped_storage"),
}
# So do these, for the tensors in a list.
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_READ_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These raise on some values, and the model may catch the error.
_CHECK_OPS = {"_assert_async", "_linalg_check_errors"}


class Fingerprint(NamedTuple):
    hashes: list[int]
    """Each output tensor has one hash."""
    operations: dict[str, tuple[str, ModuleLocation]]
    """The name and location of each input-dependent operation, by a key of its arguments."""
    error: ValueError | None
    """The function's first action that no graph from torch.export represents."""

    def find_difference(self, exported: "Fingerprint", root: ModuleLocation) -> ValueError | None:
        if self.error or (self.hashes == exported.hashes and not exported.error):
            return self.error
        missing = (x for key, x in self.operations.items() if key not in exported.operations)
        name, location = next(missing, ("the computation", root))
        return location.make_error(
            name,
            "the model runs different operations under torch.export than in eager mode. It may "
            "branch on torch.compiler.is_compiling() or on a tensor's type, catch an error of the "
            "tracer, be random in eval mode, keep state between calls, or have a global hook that "
            "changes the inputs or outputs of every module",
        )


def compute_fingerprint(
    function: Callable[..., Any],
    inputs: tuple[Any, ...],
    locator: ModuleLocator,
    state: Sequence[Tensor] = (),
) -> Fingerprint:
    """The floating-point tensors in `inputs` are variables, as is `state`, which calls change."""
    tracker = _LabelTracker(locator)
    for index, x in enumerate([*filter(is_float, tree_leaves(inputs)), *state]):
        tracker.assign_labels(x, f"input {index}")
    try:
        with _AccessMonitor(tracker), tracker:
            outputs = function(*inputs)
        hashes = [tracker.hash_tensor(x) for x in get_tensors(outputs)]
    except Exception as error:
        return Fingerprint([], {}, tracker.error or locator.make_tracing_error(error))
    return Fingerprint(hashes, tracker.operations, tracker.error)


def _get_storage(x: Tensor) -> UntypedStorage | None:
    return x.untyped_storage() if x.layout == torch.strided else None


class _LabelTracker(TorchDispatchMode):
    def __init__(self, locator: ModuleLocator) -> None:
        super().__init__()
        self.operations: dict[str, tuple[str, ModuleLocation]] = {}
        self.error: ValueError | None = None
        self._locator = locator
        # Each element of a storage has a label. Consecutive labels are stored as a range.
        self._labels = weakref.WeakKeyDictionary[Any, Tensor | range]()

    def depends_on_input(self, tree: Any) -> bool:
        return any(_get_storage(x) in self._labels for x in get_tensors(tree))

    def _get_location(self) -> ModuleLocation:
        return self._locator.find_in_frames(traceback.walk_stack(inspect.currentframe()))

    def report_error(self, operation: str, reason: str) -> None:
        """Stores the first error. If it were raised, the model could catch it."""
        self.error = self.error or self._get_location().make_error(operation, reason)

    def check_read(self, operation: str, operands: Any) -> None:
        if self.depends_on_input(operands):
            self.report_error(
                operation.replace("_local_scalar_dense", "a conversion to a number or bool"),
                "it reads input-dependent values, random numbers or changing buffers into Python, "
                "so torch.export cannot trace all of its branches. If you can prove a bound for "
                "the module, register it with register_bound",
            )

    def get_labels(self, x: Tensor) -> Tensor:
        """A writable view of the labels of `x`. Constant elements are labelled by their values."""
        storage = x.untyped_storage()
        labels = self._labels.get(storage)
        if labels is None:
            values = x.new_empty(0).set_(storage).real.to("cpu", torch.float64, copy=True)
            labels = self._labels[storage] = values.view(torch.int64)
        if len(labels) * x.itemsize != storage.nbytes():  # It has a new size or dtype.
            labels = _make_labels(str(_hash_labels(labels)), storage.nbytes() // x.itemsize)
        labels = self._labels[storage] = _to_tensor(labels)
        return labels.as_strided(x.shape, x.stride(), x.storage_offset())

    def assign_labels(self, x: Tensor, key: str) -> None:
        labels = _make_labels(key, x.numel())
        if _spans_storage(x):
            self._labels[x.untyped_storage()] = labels
        else:
            self.get_labels(x).copy_(_to_tensor(labels).view(x.shape))

    def hash_tensor(self, x: Tensor) -> int:
        labels = self._labels.get(storage) if (storage := _get_storage(x)) is not None else None
        if labels is None:
            return hash((x.dtype, x.shape, hash_values(x)))
        if not (isinstance(labels, range) and _spans_storage(x) and len(labels) == x.numel()):
            labels = self.get_labels(x)
        return hash((x.dtype, x.shape, _hash_labels(labels)))

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types:  # A tensor subclass dispatches again, with plain tensors.
            return NotImplemented
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        arguments = bind_arguments(func, args, kwargs)
        written = [
            arguments[argument.name]
            for argument in list_op_arguments(func)
            if argument.alias_info and argument.alias_info.is_write
        ]
        arguments.pop(SHAPE_ONLY_ARGUMENTS.get(name, ""), None)
        if name in _CHECK_OPS or _READ_TAGS.intersection(func.tags):
            self.check_read(name, arguments.get("indices", arguments))
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_view or not (is_random or self.depends_on_input(arguments)):
            result = func(*args, **kwargs)
            return result.zero_() if "empty" in name else result  # Its hash must be repeatable.
        key = f"{func}{tree_map_only(Tensor, self.hash_tensor, arguments)}"
        result = func(*args, **kwargs)
        if name == "clone":
            self.get_labels(result).copy_(self.get_labels(args[0]))
        else:
            self.operations[key] = name, self._get_location()
            for index, x in enumerate(get_tensors((result, written))):
                self.assign_labels(x, f"{key}[{index}]")
        return result


class _AccessMonitor(TorchFunctionMode):
    """Reports the tensor accesses that bypass the dispatcher."""

    def __init__(self, tracker: _LabelTracker) -> None:
        super().__init__()
        self.tracker = tracker

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            self.tracker.report_error("an assignment to .data", "torch.export ignores it")
        elif name in _READ_METHODS:
            self.tracker.check_read(name, args)
        elif name in _CONSTRUCTORS:
            values = (*args, *(kwargs or {}).values())
            self.tracker.check_read(name, [x for x in values if not isinstance(x, Tensor)])
        return func(*args, **(kwargs or {}))


def _spans_storage(x: Tensor) -> bool:
    return x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes()


def _make_labels(key: str, count: int) -> range:
    start = hash(key) >> 1
    return range(start, start + count)


def _to_tensor(labels: Tensor | range) -> Tensor:
    if isinstance(labels, Tensor):
        return labels
    return torch.arange(len(labels), device="cpu").add_(labels.start)


def _hash_labels(labels: Tensor | range) -> int:
    """Equal for a range and for a tensor with the same elements."""
    if isinstance(labels, Tensor):
        flat = labels.reshape(-1)
        if not (flat.diff() == 1).all():
            return hash_values(flat)
        start = int(flat[0]) if len(flat) else 0
        labels = range(start, start + len(flat))
    return hash(labels)


def hash_values(x: Tensor) -> int:
    is_plain = type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout == torch.strided
    if not (is_plain and x.is_contiguous() and x.data_ptr()) or x.is_conj() or x.is_neg():
        x = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.to_dense())
    memory = (ctypes.c_char * x.nbytes).from_address(x.data_ptr())
    return hash(hashlib.sha256(memory).digest())
