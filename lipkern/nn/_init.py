"""Orthogonal initialisation of the operators that layers apply."""

import torch
from torch import nn

from .._backends.gram.products import require_full_precision
from .._backends.orthogonal.form import get_kernel_form, read_kernels, write_kernels_
from .._backends.orthogonal.nearest import sample_orthogonal_kernels
from .._backends.orthogonal.plan import require_supported_taps
from .._constraint.caps import Caps, check_cap
from .._constraint.layers import is_trainable
from .._constraint.selection import select_layers
from .._core.geometry import DIAGONAL
from .._distributed.fsdp import refuse_fsdp1
from .._utils.compat import get_parameters, is_abstract, is_dtensor


@torch.no_grad()
def init_orthogonal_[M: nn.Module](
    model: M, gain: float = 1.0, *, generator: torch.Generator | None = None
) -> M:
    """Gives each trainable linear map a random orthogonal weight, and zeroes its layer's biases.

    `torch.nn.init.orthogonal_` treats a convolution's kernel as a matrix. This makes the
    convolution itself orthogonal, with its stride, dilation and groups.

    Args:
        model: A layer or a model, which is also returned. The maps are those that `Constraint`
            selects for a single cap, without the batch norms.
        gain: The value of every singular value.
        generator: The source of the random numbers, on the weights' device.

    >>> layer = init_orthogonal_(nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"))
    >>> x = torch.randn(4, 8, 8)
    >>> torch.allclose(layer(x).norm(), x.norm())
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    gain = check_cap(gain, "gain")
    refuse_fsdp1(model.parameters())
    capped = select_layers(model, Caps(gain)).capped
    maps = [x for x in capped if is_trainable(x) and x.spec.geometry.kind != DIAGONAL]
    if not maps:
        raise ValueError("the model has no trainable linear map to initialise")
    for name, module, spec, _ in maps:
        if is_dtensor(parameter := spec.get_parameter(module)):
            raise ValueError(f"layer {name!r} is sharded: call init_orthogonal_ before fully_shard")
        if gain > torch.finfo(parameter.dtype).max:
            raise ValueError(f"gain must be finite in {parameter.dtype}, got {gain}")
        require_supported_taps(get_kernel_form(spec.geometry, parameter.shape), name)
    for _, module, spec, _ in maps:
        weight, geometry, _ = spec.get_layer(module)
        if weight.numel() and not is_abstract(weight):
            form = get_kernel_form(geometry, weight.shape)
            with require_full_precision(weight.device, torch.float32):
                kernels = sample_orthogonal_kernels(form, read_kernels(form, [weight]), generator)
            write_kernels_([weight], kernels * gain)
        for name, parameter in get_parameters(module).items():
            if parameter is not None and parameter.requires_grad and "bias" in name:
                parameter.zero_()
    return model
