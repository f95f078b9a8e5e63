"""Recognises a capped map after its model has been renamed, restructured, sharded or copied."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

from torch import nn

from .selection import CappedMap, Selection


@dataclasses.dataclass(eq=False)
class MapIdentity:
    """Stays the same object for as long as a constraint knows the map. Its fields are updated."""

    name: str
    module: nn.Module
    parameter_name: str
    layout: Hashable
    """The parameter's shape, the block that the map has, and how it acts."""
    token: dict[str, Any]
    """The parameter's `__dict__`, whose identity stands for the parameter's.

    A strong reference would keep the memory of a parameter that FSDP has replaced, and a weak
    reference would make `torch.utils.swap_tensors` raise.
    """
    reference_norm: float | None = None
    """A relative cap is a multiple of this. As in every stored format, it omits `norm_factor`."""


def _create_identity(capped: CappedMap) -> MapIdentity:
    name, module, spec, _ = capped
    parameter = spec.get_parameter(module)
    layout = parameter.shape, spec.rows, spec.transposed, spec.geometry.kind
    return MapIdentity(name, module, spec.name, layout, vars(parameter))


# The keys are in order of precedence. The last is for sharding and `load_state_dict(assign=True)`,
# which put a new parameter in the same attribute.
_MATCH_KEYS: tuple[Callable[[MapIdentity], Hashable], ...] = (
    lambda x: (x.layout, id(x.token), x.module, x.parameter_name),
    lambda x: (x.layout, id(x.token)),
    lambda x: (x.layout, x.module, x.parameter_name),
)


def match_identities(selection: Selection, known: list[MapIdentity]) -> list[MapIdentity]:
    """Returns the identity of each of `selection.capped`, and updates `known` in place.

    A map that is no longer capped stays known, unless its module has left the model and another
    map has its name.
    """
    identities, unmatched = list(map(_create_identity, selection.capped)), dict.fromkeys(known)
    pending = dict(enumerate(identities))
    for get_key in _MATCH_KEYS:
        candidates = {get_key(old): old for old in unmatched}
        for index, new in list(pending.items()):
            if old := candidates.pop(get_key(new), None):
                vars(old).update(vars(new), reference_norm=old.reference_norm)
                identities[index] = old
                del pending[index], unmatched[old]
    names, modules = {x.name for x in identities}, {module for _, module in selection.modules}
    known[:] = [x for x in unmatched if x.module in modules or x.name not in names] + identities
    return identities
