"""Rejects logits that were computed with less than float32's precision.

Their rounding errors are comparable to margins, so their radii can exceed the true distances.
"""

from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from .graph import Graph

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


def describe_arithmetic(graph: Graph) -> Arithmetic:
    descriptions = (
        f"the certified model computes {step.name.lstrip('_')} in {step.dtype}"
        + (f" in module '{step.location.name}'" if step.location.name else "")
        for step in graph.steps
        if step.dtype.itemsize < 4
    )
    names = {step.name for step in graph.steps if step.dtype == torch.float32}
    operations: tuple[str, ...] = () if names.isdisjoint(_MATMUL_OPS) else ("matmul",)
    if any(name.startswith("conv") for name in names):  # Some kernels use a matrix product.
        operations = ("matmul", "conv")
    return Arithmetic(graph.device_type, next(descriptions, None), operations)


def check_precision(logits: Tensor, arithmetic: Arithmetic) -> None:
    if logits.itemsize < 4:
        _reject(f"logits.dtype is {logits.dtype}")
    if arithmetic.low_precision_step:
        _reject(arithmetic.low_precision_step, "and certify it again")
    device_types = {arithmetic.device_type, logits.device.type}
    if any(map(torch.is_autocast_enabled, device_types)):
        _reject("autocast is enabled", "and call compute_radii outside autocast")
    for (device_type, operation), (backend, remedy) in _SETTINGS.items():
        if device_type in device_types and operation in arithmetic.float32_operations:
            precision = getattr(getattr(torch.backends, backend), operation).fp32_precision
            if precision not in ("none", "ieee"):
                setting = f"torch.backends.{backend}.{operation}.fp32_precision"
                _reject(f"{setting} is {precision!r}", f"after {remedy}")
    for dtype in (torch.bfloat16, torch.float16):
        if _is_cast_from(logits.detach(), dtype):
            _reject(f"every logit is a {dtype} value that was cast to {logits.dtype}")


def _reject(cause: str, remedy: str = "without autocast") -> NoReturn:
    raise ValueError(
        f"{cause}, so rounding errors could make a radius exceed the true distance. Run the model "
        f"in float32 {remedy}"
    )


def _is_cast_from(logits: Tensor, dtype: torch.dtype) -> bool:
    """Whether all values fit `dtype`, and at least two different ones are not round numbers.

    A logit that was computed in float32 fits by chance with a probability of about 2⁻¹³.
    """
    if not logits.to(dtype).to(logits.dtype).equal(logits):
        return False
    mantissas = logits[logits.isfinite()].abs().unique().frexp().mantissa
    return int((mantissas * 2**_ROUND_NUMBER_BITS).frac().count_nonzero()) >= 2
