"""Rejects logits that were computed with less than float32's precision.

Their rounding errors are comparable to margins, so their radii can exceed the true distances.
"""

import os
from typing import Any, NamedTuple, NoReturn, override

import torch
from torch import Tensor

from .._utils.compat import TorchDispatchMode
from .graph import Graph, Step
from .reader import get_tensors, is_float
from .registry import RegisteredCall

# The significant bits of bfloat16 and float16 are 8 and 11. Most of their values use more than
# this many, and few round numbers do.
_ROUND_NUMBER_BITS = 5
_MATMUL_OPS = ("linear", "matmul", "mm", "mv", "addmm", "registered")
# By device type and operation: the module of `torch.backends`, and code that sets full precision.
_SETTINGS = {
    ("cpu", "matmul"): ("mkldnn", "torch.set_float32_matmul_precision('highest')"),
    ("cuda", "matmul"): ("cuda", "torch.set_float32_matmul_precision('highest')"),
    ("cpu", "conv"): ("mkldnn", "torch.backends.mkldnn.conv.fp32_precision = 'ieee'"),
    ("cuda", "conv"): ("cudnn", "torch.backends.cudnn.allow_tf32 = False"),
}


class Arithmetic(NamedTuple):
    """What the precision of a certified model's logits depends on."""

    device_type: str = "cpu"
    low_precision_step: str | None = None
    """A description of the first step that has fewer than 32 bits."""
    float32_operations: tuple[str, ...] = ("matmul",)
    """The operations in `_SETTINGS` that the model may run in float32."""
    has_float64_step: bool = False


class _OperationRecorder(TorchDispatchMode):
    """Collects the name and dtype of each operation with a new floating-point result."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[tuple[str, torch.dtype]] = []

    @override
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            name = func.overloadpacket.__name__
            self.operations += [(name, x.dtype) for x in get_tensors(result) if is_float(x)]
        return result


def _list_operations(step: Step) -> list[tuple[str, torch.dtype]]:
    """The step's name and dtype and, for a registered module, those of the operations inside."""
    if not isinstance(step.op, RegisteredCall):
        return [(step.name, step.dtype)]
    with _OperationRecorder() as recorder:
        step.op.forward(step.op.example)
    return [(step.name, step.dtype), *recorder.operations]


def describe_arithmetic(graph: Graph) -> Arithmetic:
    results = [(*x, step.location.name) for step in graph.steps for x in _list_operations(step)]
    descriptions = (
        f"the certified model computes {name.lstrip('_')} in {dtype}"
        + (f" in module '{module_name}'" if module_name else "")
        for name, dtype, module_name in results
        if dtype.itemsize < 4
    )
    names = {name for name, dtype, _ in results if dtype == torch.float32}
    operations: tuple[str, ...] = () if names.isdisjoint(_MATMUL_OPS) else ("matmul",)
    if any("conv" in name for name in names):  # Some kernels use a matrix product.
        operations = ("matmul", "conv")
    has_float64_step = any(dtype == torch.float64 for _, dtype, _ in results)
    return Arithmetic(graph.device_type, next(descriptions, None), operations, has_float64_step)


def check_precision(logits: Tensor, arithmetic: Arithmetic) -> None:
    if logits.itemsize < 4:
        _reject(f"logits.dtype is {logits.dtype}")
    if arithmetic.low_precision_step:
        _reject(arithmetic.low_precision_step, "and certify it again")
    # Logits that do not fit float32 come from `model.double()`, which no setting affects.
    if arithmetic.has_float64_step or _fits_dtype(logits, torch.float32):
        _check_settings({arithmetic.device_type, logits.device.type}, arithmetic.float32_operations)
    for dtype in (torch.bfloat16, torch.float16):
        if _is_cast_from(logits, dtype):
            _reject(f"every logit is a {dtype} value that was cast to {logits.dtype}")


def _check_settings(device_types: set[str], operations: tuple[str, ...]) -> None:
    if operations and any(map(torch.is_autocast_enabled, device_types)):
        _reject("autocast is enabled", "and call compute_radii outside autocast")
    for (device_type, operation), (backend, remedy) in _SETTINGS.items():
        if device_type in device_types and operation in operations:
            precision = getattr(getattr(torch.backends, backend), operation).fp32_precision
            if precision not in ("none", "ieee") and _is_supported(backend, precision):
                setting = f"torch.backends.{backend}.{operation}.fp32_precision"
                _reject(f"{setting} is {precision!r}", f"after {remedy}")


def _is_supported(backend: str, precision: str) -> bool:
    """Whether `backend` is enabled, and the hardware has instructions for `precision`."""
    if not getattr(getattr(torch.backends, backend), "enabled", True):
        return False
    if backend == "mkldnn":  # torch uses TF32 only on processors with AMX-FP16.
        feature = "amx_fp16" if precision == "tf32" else "bf16"
        return any(value for name, value in torch.cpu.get_capabilities().items() if feature in name)
    capabilities = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return os.environ.get("NVIDIA_TF32_OVERRIDE") != "0" and any(x >= (8, 0) for x in capabilities)


def _reject(cause: str, remedy: str = "without autocast") -> NoReturn:
    raise ValueError(
        f"{cause}, so rounding errors could make a radius exceed the true distance. Run the model "
        f"in float32 {remedy}"
    )


def _fits_dtype(logits: Tensor, dtype: torch.dtype) -> bool:
    return logits.to(dtype).to(logits.dtype).equal(logits)


def _is_cast_from(logits: Tensor, dtype: torch.dtype) -> bool:
    """Whether all values fit `dtype`, and at least two different ones are not round numbers.

    A logit that was computed in float32 fits by chance with a probability of about 2⁻¹³.
    """
    if not _fits_dtype(logits, dtype):
        return False
    mantissas = logits[logits.isfinite()].abs().unique().frexp().mantissa
    return int((mantissas * 2**_ROUND_NUMBER_BITS).frac().count_nonzero()) >= 2
