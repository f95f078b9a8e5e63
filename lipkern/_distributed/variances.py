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
        local_sizes = [(name, len(variance)) for name, variance in variances.items()]
        if not local_sizes or self._checked == (local_sizes, ranks):
            return
        device = next(iter(variances.values())).device
        if any(other != local_sizes for other in ranks.gather_objects(local_sizes, device)):
            raise ValueError(
                "the ranks cap different batch norms, so they cannot share running variances. Set "
                "process_group to the ranks that hold replicas or shards of this model"
            )
        self._checked = local_sizes, ranks
