"""Adds torch's spectral normalisation to a model's layers, in fused form, and removes it."""

import copy
import functools
import gc
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from .._core.geometry import DIAGONAL
from .._layers.registry import WeightSpec, get_final_type, get_kind, is_lazy_layer, list_specs
from .._layers.resolution import HOOK_REMEDY
from .._utils.compat import TorchSpectralNorm, get_buffers, get_children, get_parameters
from ._normalization import FusedSpectralNorm, SingleTensorChain


def spectral_norm[M: nn.Module](
    model: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
    *,
    layers: Iterable[nn.Module | type[nn.Module]] | None = None,
) -> M:
    """`torch.nn.utils.parametrizations.spectral_norm` for all of a model's layers at once.

    Outputs, gradients and `state_dict` are those of torch's, but each read of a weight is one fused
    call, and so is its backward pass. Layers that already have torch's parametrisation keep their
    state, and are fused too.

    Args:
        model: A layer, or a module that contains layers. It is changed in place, and returned.
        name, n_power_iterations, eps, dim: As in torch.
        layers: The modules, or classes of modules, to normalise. By default, `model` itself if it
            has the tensor `name`, and otherwise its linear layers and convolutions.

    >>> model = spectral_norm(nn.Sequential(nn.Linear(3, 1), nn.Linear(1, 2)))
    >>> round(model[0].weight.norm().item(), 4)
    1.0
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if type(n_power_iterations) is not int or not 0 < n_power_iterations < 2**31:
        raise ValueError(f"n_power_iterations must be a positive int, got {n_power_iterations!r}")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps must be finite and not negative, got {eps}")
    targets = _select_modules(model, name, layers)
    existing = _list_normalizations(model)
    if not targets and not existing:
        raise ValueError(f"there is no layer with a {name!r} to normalise")
    normalized = {module for module, tensor_name, _ in existing if tensor_name == name}
    targets = {label: x for label, x in targets.items() if x not in normalized}
    for label, module in targets.items():
        _check_module(label, module, name, dim)
    for module in targets.values():
        parametrizations.spectral_norm(module, name, n_power_iterations, eps, dim)
    for module, tensor_name, parametrization in _list_normalizations(model):
        if type(parametrization) is TorchSpectralNorm:
            parametrization.__class__ = FusedSpectralNorm
            hook = functools.partial(_rename_old_keys, tensor_name)
            parametrization.load_hook = module.register_load_state_dict_pre_hook(hook)
            if (chain := module.parametrizations[tensor_name]).is_tensor:
                chain.__class__ = SingleTensorChain
    return model


def remove_spectral_norm[M: nn.Module](model: M, leave_parametrized: bool = True) -> M:
    """Undoes `spectral_norm`, lipkern's or torch's parametrisation, on all of a model's layers.

    Each weight is the same parameter as before, with the value that eval mode gives it, or with
    the unnormalised one unless `leave_parametrized`. A weight that another module shares becomes a
    new parameter instead of changing its value, so that outputs stay the same. Returns the model.
    """
    normalizations = _list_normalizations(model)
    if not normalizations:
        raise ValueError(f"this {type(model).__name__} has no spectrally normalised layer")
    for module, name, _ in normalizations:
        if len(module.parametrizations[name]) > 1:
            raise ValueError(
                f"{name!r} of a {type(module).__name__} has other parametrisations too: remove "
                "them all with torch.nn.utils.parametrize.remove_parametrizations"
            )
    owner_counts = _count_owners(model) if leave_parametrized else Counter()
    if any(
        owner_counts[id(x.parametrizations[name].original)] > 1 for x, name, _ in normalizations
    ):
        gc.collect()  # An unreachable module is not an owner.
        owner_counts = _count_owners(model)
    for module, name, parametrization in normalizations:
        chain = module.parametrizations[name].eval()
        if owner_counts[id(weight := chain.original)] > 1:
            owner_counts[id(weight)] -= 1
            chain.original = copy.deepcopy(weight)
        if isinstance(parametrization, FusedSpectralNorm):
            parametrization.load_hook.remove()
        # Deep copies share a class, from which torch deletes the weight's property.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        parametrize.remove_parametrizations(module, name, leave_parametrized)
        del chain.original  # The caller may still refer to the chain.
    return model


def _count_owners(model: nn.Module) -> Counter[int]:
    """Maps the `id` of each parameter and buffer to the number of times that it is registered.

    It searches all live modules, since `model` may be one layer that is tied to its siblings.
    """
    live_modules = (x for x in gc.get_objects() if issubclass(type(x), nn.Module))
    modules = {id(x): x for x in (*model.modules(), *live_modules) if hasattr(x, "_buffers")}
    registries = (get(x) for x in modules.values() for get in (get_parameters, get_buffers))
    return Counter(id(tensor) for registry in registries for tensor in registry.values())


def _select_modules(model: nn.Module, name: str, layers: Any) -> dict[str, nn.Module]:
    modules = dict(model.named_modules())
    if layers is None:
        is_layer = _has_tensor(model, name)
        return (
            {"": model} if is_layer else {k: x for k, x in modules.items() if _is_default(x, name)}
        )
    is_single = isinstance(layers, (type, nn.Module)) and not isinstance(layers, Iterable)
    layers = [layers] if is_single else list(layers)
    classes = tuple(x for x in layers if isinstance(x, type))
    selected = {id(x): x for x in layers if not isinstance(x, type)}
    if unknown := selected.keys() - map(id, modules.values()):
        raise ValueError(
            f"layers has {selected[unknown.pop()]!r}, which is not a module of the model"
        )
    return {k: x for k, x in modules.items() if id(x) in selected or isinstance(x, classes)}


def _has_tensor(module: nn.Module, name: str) -> bool:
    """Without reading a parametrised one, which could take a power step."""
    return parametrize.is_parametrized(module, name) or isinstance(
        getattr(module, name, None), Tensor
    )


def _is_default(module: nn.Module, name: str) -> bool:
    kind = get_kind(get_final_type(module))
    if kind is None or not kind.is_default:
        return False
    specs = list_specs(module)
    return is_lazy_layer(module) or any(
        s.name == name and s.geometry.kind != DIAGONAL for s in specs
    )


def _check_module(label: str, module: nn.Module, name: str, dim: int | None) -> None:
    if parametrize.is_parametrized(module, name):
        return
    if not _has_tensor(module, name):
        raise ValueError(f"layer {label!r} has no parameter or buffer {name!r}")
    weight = getattr(module, name)
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"layer {label!r} is still lazy: run a forward pass first")
    if not WeightSpec(name).is_stored_in(module):
        raise ValueError(f"{name!r} of layer {label!r} is computed by a hook. {HOOK_REMEDY}")
    if dim is not None and not -weight.dim() <= dim < weight.dim():
        raise IndexError(f"dim={dim} does not fit layer {label!r} of shape {tuple(weight.shape)}")


def _list_normalizations(model: nn.Module) -> list[tuple[Any, str, Any]]:
    """Returns the module, the name and the parametrisation of each normalised tensor."""
    return [
        (module, name, parametrization)
        for module in model.modules()
        for name, chain in (get_children(module).get("parametrizations") or {}).items()
        for parametrization in chain
        if type(parametrization) in (TorchSpectralNorm, FusedSpectralNorm)
    ]


def _rename_old_keys(
    name: str, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Takes the keys of `torch.nn.utils.spectral_norm`, whose u and v mean the same."""
    if parametrize.is_parametrized(module, name):
        for old, new in (("orig", "original"), ("u", "0._u"), ("v", "0._v")):
            if (key := f"{prefix}{name}_{old}") in state:
                state[f"{prefix}parametrizations.{name}.{new}"] = state.pop(key)
