"""Finds the input sizes of a model's convolutions, by a forward pass without side effects."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, override

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from .._core.geometry import CONV_TRANSPOSE, Geometry
from .._utils.compat import disable_parallelism, get_buffers, get_parameters
from .batch_norm import BATCH_NORM
from .convolution import CONV, create_conv_geometry
from .registry import list_specs
from .resolution import resolve_layer

_OPERANDS = ("input", "weight", "bias", "stride", "padding")
_SIGNATURES: dict[Any, tuple[str, ...]] = {
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), (*_OPERANDS, "dilation", "groups")),
    **dict.fromkeys(
        (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
        (*_OPERANDS, "output_padding", "groups", "dilation"),
    ),
}

type Kernel = tuple[nn.Module, str]
"""A module, and the name of its convolution's weight."""


def _is_torch_convolution(kernel: Kernel) -> bool:
    return isinstance(kernel[0], CONV) and kernel[1] == "weight"


def infer_input_sizes(
    model: nn.Module, example_input: Any, convolutions: Sequence[Kernel]
) -> dict[Kernel, list[Geometry]]:
    """Each geometry that each convolution's weight is applied with."""
    recorder = _Recorder(convolutions)
    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.enter_context(disable_parallelism(module))
        for module, _ in filter(_is_torch_convolution, convolutions):
            stack.enter_context(_intercept_forward(module, recorder.run_forward))
        stack.enter_context(_suppress_side_effects(model))
        with recorder:
            call_model(model, example_input)
    return recorder.geometries


def call_model(model: nn.Module, example_input: Any) -> Any:
    """A tuple is positional arguments, and a mapping keyword arguments."""
    if isinstance(example_input, Mapping):
        return model(**example_input)
    return model(*example_input if isinstance(example_input, tuple) else (example_input,))


class _Recorder(TorchFunctionMode):
    """Sees calls of a module's `forward`, and functional convolutions with its weight."""

    def __init__(self, convolutions: Sequence[Kernel]) -> None:
        super().__init__()
        self.geometries: dict[Kernel, list[Geometry]] = {kernel: [] for kernel in convolutions}
        self._running: list[nn.Module] = []

    def _record(self, kernel: Kernel, geometry: Geometry) -> None:
        if geometry not in self.geometries[kernel]:
            self.geometries[kernel].append(geometry)

    def run_forward(self, module: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._running.append(module)
        try:
            output = forward(*args, **kwargs)
        finally:
            self._running.pop()
        rank = len(module.kernel_size)
        x = args[0] if args else next(iter(kwargs.values()))
        weight, geometry, _ = resolve_layer(module)
        geometry = geometry._replace(input_size=tuple(x.shape[-rank:]))
        if geometry.kind == CONV_TRANSPOSE:  # The call's output_size overrides output_padding.
            sizes = zip(
                geometry.get_axes(weight.shape), x.shape[-rank:], output.shape[-rank:], strict=True
            )
            extra = tuple(actual - axis.count_transposed_outputs(n) for axis, n, actual in sizes)
            geometry = geometry._replace(output_padding=extra)
        self._record((module, "weight"), geometry)
        return output

    @override
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func in _SIGNATURES and not self._running:
            options = dict[str, Any](zip(_SIGNATURES[func], args, strict=False), **kwargs or {})
            x, weight = options.pop("input"), options.pop("weight")
            options.pop("bias", None)
            for kernel in self.geometries:
                if weight is get_parameters(kernel[0]).get(kernel[1], kernel):
                    transposed = "output_padding" in _SIGNATURES[func]
                    geometry = create_conv_geometry(
                        weight.shape[2:], transposed=transposed, **options
                    )
                    size = tuple(x.shape[2 - weight.dim() :])
                    self._record(kernel, _restore_padding(kernel, geometry, size))
        return output


def _restore_padding(kernel: Kernel, geometry: Geometry, size: tuple[int, ...]) -> Geometry:
    """A module with another mode than zeros pads first, and then convolves without padding."""
    declared = next(spec.geometry for spec in list_specs(kernel[0]) if spec.name == kernel[1])
    unpadded = declared._replace(padding=((0, 0),) * len(size), padding_mode="zeros")
    inner = tuple(n - sum(sides) for n, sides in zip(size, declared.padding, strict=True))
    if declared.padding_mode != "zeros" and geometry == unpadded and min(inner) > 0:
        return declared._replace(input_size=inner)
    return geometry._replace(input_size=size)


@contextlib.contextmanager
def _intercept_forward(module: nn.Module, run: Callable[..., Any]) -> Iterator[None]:
    """Unlike a forward hook, this also sees a direct call of `module.forward`."""
    original = vars(module).get("forward")
    vars(module)["forward"] = functools.partial(run, module, module.forward)
    try:
        yield
    finally:
        del vars(module)["forward"]
        if original is not None:
            vars(module)["forward"] = original


@contextlib.contextmanager
def _suppress_side_effects(model: nn.Module) -> Iterator[None]:
    """The model keeps its mode, so that training-only branches run, but on copies of its buffers.

    Only batch norms go to eval mode, in which they take a batch of one and need no other rank.
    """
    saved = [(module, module.training, dict(get_buffers(module))) for module in model.modules()]
    states = random.getstate(), np.random.get_state()
    gpus = {p.device for p in model.parameters() if p.device.type not in ("cpu", "meta")}
    device_type = next(iter(gpus)).type if gpus else "cuda"
    try:
        for module, training, buffers in saved:
            module.training = training and not isinstance(module, BATCH_NORM)
            get_buffers(module).update({k: v.clone() for k, v in buffers.items() if v is not None})
        with (
            torch.no_grad(),
            torch.random.fork_rng([gpu.index for gpu in gpus], device_type=device_type),
            torch.compiler.set_stance("force_eager"),
        ):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        for module, training, buffers in saved:
            module.training = training
            get_buffers(module).update(buffers)
