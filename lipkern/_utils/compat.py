"""What lipkern asks about torch's state and tensors, with every private API that it uses."""

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import (
    _are_functorch_transforms_active,
    _increment_version,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.optim import Optimizer
from torch.utils import _python_dispatch, _pytree

OpOverload = torch._ops.OpOverload
TorchDispatchMode = _python_dispatch.TorchDispatchMode
TorchSpectralNorm = _SpectralNorm
compute_tensor_norms = torch._foreach_norm
copy_tensors_ = torch._foreach_copy_
disable_dispatch_modes = _python_dispatch._disable_current_modes
disable_torch_function = torch._C.DisableTorchFunction
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only
# Unlike torch.compiler.disable, this does not import the compiler until the first call.
disable_dynamo = torch._disable_dynamo
increment_versions = _increment_version
_PARALLEL = nn.DataParallel, nn.parallel.DistributedDataParallel
_HAS_DISTRIBUTED = torch.distributed.is_available()
is_transform_active = _are_functorch_transforms_active


def is_tracing() -> bool:
    """Whether a compiler, torch.jit.trace, a dispatch mode or torch.func must see each op."""
    return (
        is_compiling() or _len_torch_dispatch_stack() > 0 or is_transform_active() or _is_tracing()
    )


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is recording the current stream of `device`."""
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, action: str, remedy: str = "") -> None:
    """The default `remedy` is for work that only a first call does."""
    if is_capturing(device):
        remedy = remedy or "make the same call once before the capture, with the same tensors"
        raise RuntimeError(f"lipkern cannot {action} while a CUDA graph is captured: {remedy}")


def is_wrapper(tensor: Tensor) -> bool:
    """Whether its class overrides `__torch_dispatch__`, so that it has no memory of its own."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(tensor: Tensor) -> bool:
    """Whether the extension can read its elements."""
    return not (is_wrapper(tensor) or tensor.is_meta)


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and torch.distributed.is_initialized()


def has_dtensor(tensors: Iterable[Tensor]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it takes a second.
    return module is not None and module.DTensor in map(type, tensors)


def is_dtensor(tensor: Tensor) -> bool:
    return has_dtensor((tensor,))


def is_abstract(tensor: Tensor) -> bool:
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


def needs_plain_ops(tensor: Tensor) -> bool:
    """Whether the extension cannot read it, or something must see each op that is applied to it."""
    return (
        is_tracing()
        or is_wrapper(tensor)
        or not (tensor.is_cpu or tensor.is_cuda)
        or tensor._is_zerotensor()
        or has_tangent(tensor)
        or torch._C._functorch.is_legacy_batchedtensor(tensor)
    )


def get_base(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def get_version(tensor: Tensor) -> int:
    return tensor._version


def get_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def get_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def get_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def has_packed_projections(attention: nn.MultiheadAttention) -> bool:
    return attention._qkv_same_embed_dim


def get_power_vectors(parametrization: nn.Module) -> tuple[Any, Any]:
    """The u and v of torch's spectral normalisation."""
    return parametrization._buffers["_u"], parametrization._buffers["_v"]


def is_fsdp1_module(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


@contextlib.contextmanager
def disable_parallelism(module: nn.Module) -> Iterator[None]:
    """Makes a data-parallel wrapper run on one device, and without a collective."""
    changes = (
        {"device_ids": [], "_use_python_reducer": True} if isinstance(module, _PARALLEL) else {}
    )
    previous = {name: vars(module).get(name) for name in changes}
    vars(module).update(changes)
    try:
        yield
    finally:
        vars(module).update(previous)


def unwrap_module(module: nn.Module) -> nn.Module:
    """The module inside data-parallel, `torch.compile`, checkpointing and FSDP1 wrappers."""
    names = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
    for name in ("module",) if isinstance(module, _PARALLEL) else names:
        if name in module._modules:
            return unwrap_module(getattr(module, name))
    return module


def ends_with_step_hooks(optimizer: object) -> bool:
    """Whether its own post-step hooks are the last thing that its `step()` runs."""
    if not isinstance(optimizer, Optimizer) or "_optimizer_step_post_hooks" not in vars(optimizer):
        return False
    step, class_step = optimizer.step, type(optimizer).step
    inner = getattr(step, "__wrapped__", None) if hasattr(step, "_wrapped_by_lr_sched") else None
    return hasattr(class_step, "hooked") and class_step in (getattr(step, "__func__", None), inner)


def list_op_arguments(op: OpOverload) -> list[Any]:
    return op._schema.arguments


def get_device_types(process_group: Any) -> list[str]:
    return [device.type for device in process_group._device_types]


def is_fsdp1_parameter(tensor: Tensor) -> bool:
    """A flat parameter, a parameter that it replaces, or a view of either."""
    return hasattr(tensor, "_fsdp_flattened") or hasattr(tensor._base, "_fsdp_flattened")


def iterate_fsdp_copies() -> Iterator[Tensor]:
    """The temporary copies that `fully_shard` and `replicate` have put in place of parameters."""
    registry = sys.modules.get("torch.distributed._composable_state")
    for reference in list(registry._module_state_mapping.values()) if registry else ():
        state = reference()
        groups = getattr(state, "_fsdp_param_groups", None)
        for group in [getattr(state, "_fsdp_param_group", None)] if groups is None else groups:
            for param in group.fsdp_params if group and not group.is_sharded else ():
                yield getattr(param._module_info.module, param._module_info.param_name)
