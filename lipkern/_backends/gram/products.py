"""Matrix products with float32 accumulation, whatever torch's global settings are."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor


def get_accelerator_dtype(device: torch.device) -> torch.dtype | None:
    """Returns the dtype of the products' operands on an accelerator, and None on a CPU.

    float16 requires float32 accumulation and subnormal numbers. MPS does not promise the first, and
    some AMD GPUs flush the second to zero.
    """
    if device.type == "cpu":
        return None
    return torch.float16 if device.type == "cuda" and not torch.version.hip else torch.float32


def _list_settings(device: torch.device, dtype: torch.dtype) -> list[tuple[Any, str, Any, Any]]:
    """Each setting has its module, its name, the required value and the value to restore."""
    matmul: Any = (torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn).matmul
    if device.type != "cuda" or dtype == torch.float32:
        if (precision := matmul.fp32_precision) in ("none", "ieee"):
            return []
        # Reading gives a value that is inherited too, and "none" restores the inheritance.
        is_inherited = precision == cast(Any, torch.backends).fp32_precision
        return [(matmul, "fp32_precision", "ieee", "none" if is_inherited else precision)]
    name = "allow_fp16_reduced_precision_reduction"
    allows_split_k = getattr(matmul, f"{name}_split_k")
    return [
        (matmul, name, (False, allows_split_k), (getattr(matmul, name), allows_split_k)),
        (matmul, "allow_fp16_accumulation", False, matmul.allow_fp16_accumulation),
    ]


@contextlib.contextmanager
def require_full_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Disables autocast, and the settings that lower the precision of products of `dtype`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for module, name, required, current in _list_settings(device, dtype):
            if required != current:
                setattr(module, name, required)
                stack.callback(setattr, module, name, current)
        yield


def multiply_batches(left: Tensor, right: Tensor, factor: float, out: Tensor) -> Tensor:
    """Writes `factor * left @ right` to `out`, with one rounding to its dtype."""
    if out.is_cpu and out.dtype == torch.float16:  # Most CPUs have no float16 arithmetic.
        return out.copy_(torch.bmm(left.float(), right.float()).mul_(factor))
    return out.baddbmm_(left, right, beta=0, alpha=factor)
