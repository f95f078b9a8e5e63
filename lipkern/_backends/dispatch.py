"""Which back end serves a device."""

import functools
import importlib.util
import os
import warnings

import torch
from torch import Tensor, nn

from .. import _C
from .._core.errors import LayerTypeError, LayerValueError
from .._utils.compat import increment_versions

REFERENCE = "reference"


def _allocate_bytes(size: int, cuda_index: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu" if cuda_index < 0 else cuda_index)


def connect_extension() -> None:
    _C.connect(
        tensor_type=Tensor,
        parameter_type=nn.Parameter,
        allocate_bytes=_allocate_bytes,
        empty_like=torch.empty_like,
        increment_version=increment_versions,
        get_num_threads=torch.get_num_threads,
        layer_type_error=LayerTypeError,
        layer_value_error=LayerValueError,
    )
    if name := os.environ.get("LIPKERN_CPU"):
        _C.select_cpu_backend(name)


def get_backend(device: torch.device) -> str:
    """An instruction set's name, "cuda", or "reference" for plain PyTorch."""
    if device.type == "cpu":
        return _C.get_cpu_backend()
    return REFERENCE if get_fallback_reason(device) else "cuda"


def get_fallback_reason(device: torch.device) -> str:
    """The cause and the remedy, or an empty string if this accelerator has kernels."""
    if device.type != "cuda" or torch.version.hip:
        return "lipkern has kernels for CPUs and NVIDIA GPUs only"
    error = _C.get_cuda_error(device.index)
    if not error:
        return ""
    major, minor = torch.cuda.get_device_capability(device)
    return (
        f"{error}. Rebuild in lipkern's source directory with a CUDA toolkit (12.5 or later) "
        f"that the driver supports: CUDA_HOME=/usr/local/cuda TORCH_CUDA_ARCH_LIST={major}.{minor} "
        "pip install --force-reinstall --no-deps ."
    )


def uses_reference(device: torch.device) -> bool:
    """For work that is about to run: warns once if an accelerator has no kernels."""
    if get_backend(device) != REFERENCE:
        return False
    if device.type != "cpu":
        warn_once(
            f"lipkern runs in plain PyTorch on {device.type}, slowly: {get_fallback_reason(device)}"
        )
    return True


def get_spectral_backend(device: torch.device, warn: bool = False) -> str:
    """As `get_backend`, for the l2 norms, whose GPU kernels are Triton's."""
    if device.type == "cuda" and not torch.version.hip:
        if not _is_triton_enabled():
            return REFERENCE
        reason = _get_triton_fallback_reason(device)
        if not reason:
            return "triton"
        if warn:
            warn_once(f"lipkern's l2 norms run in plain PyTorch, slowly: {reason}")
        return REFERENCE
    return REFERENCE if warn and uses_reference(device) else get_backend(device)


def _is_triton_enabled() -> bool:
    value = os.environ.get("LIPKERN_TRITON") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"LIPKERN_TRITON must be 0 or 1, got {value!r}")
    return value == "1"


def _get_triton_fallback_reason(device: torch.device) -> str:
    """Why Triton cannot run on this NVIDIA GPU, or an empty string if it can."""
    if not _has_triton():
        return "pip install triton (it requires compute capability 8.0 or later)"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"Triton requires compute capability 8.0 or later, and {device} has {major}.{minor}"
    return ""


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
