"""Caps that may change between the replays of a CUDA graph."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._utils.compat import is_capturing
from .._utils.upload import upload_indices, upload_values


class CapTable(list[float]):
    """The caps of a batch, with a copy on its device, which kernels read when they run."""

    def __init__(self, values: Sequence[float], tensor: Tensor) -> None:
        super().__init__(values)
        self.tensor = tensor

    def assign(self, values: list[float]) -> None:
        """Queues the copy, and does not wait for the device."""
        if is_capturing(self.tensor.device):
            raise RuntimeError(
                "caps cannot be set while a CUDA graph is captured: project once before the "
                "capture, and assign max_norm between replays"
            )
        self[:] = values
        host = torch.tensor(values, dtype=self.tensor.dtype, device="cpu")
        self.tensor.copy_(host, non_blocking=self.tensor.is_cuda)

    def select(self, indices: Sequence[int]) -> "CapTable":
        values, first = [self[i] for i in indices], min(indices, default=0)
        if list(indices) == list(range(first, first + len(indices))):
            return CapTable(values, self.tensor[first : first + len(indices)])
        return CapTable(values, self.tensor[upload_indices(indices, self.tensor.device)])


def upload_caps(caps: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(caps, CapTable):
        return caps.tensor.to(device, dtype)
    return upload_values(caps, dtype, device)
