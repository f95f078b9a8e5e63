"""Running variances follow each rank's own data, so replicas project with the first rank's."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from .._core.geometry import Layer
from .ranks import Ranks


def synchronize_variances(layers: Sequence[Layer], ranks: Ranks) -> list[Layer]:
    first = iter(ranks.broadcast_tensors([v for _, _, v in layers if v is not None]))
    return [x if x.variance is None else x._replace(variance=next(first)) for x in layers]


class VarianceCheck:
    """Communicates only when the names or sizes change, since one rank may rebuild a plan alone."""

    def __init__(self) -> None:
        self._checked: Any = None

    def require_same(self, variances: Mapping[str, Tensor], ranks: Ranks) -> None:
        own = [(name, len(variance)) for name, variance in variances.items()]
        if not own or self._checked == (own, ranks):
            return
        device = next(iter(variances.values())).device
        if any(other != own for other in ranks.gather_objects(own, device)):
            raise ValueError(
                "the ranks cap different batch norms, so they cannot share running variances. Set "
                "process_group to the ranks that hold replicas or shards of this model"
            )
        self._checked = own, ranks
