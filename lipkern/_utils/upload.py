"""Small constant tables, from the host to a device."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

_captured_tables: dict[int, Tensor] = {}


def upload_table(table: NDArray[Any], device: torch.device) -> Tensor:
    """A copy that any stream may read. It waits for that copy alone, never for queued work."""
    with torch.inference_mode(False):
        host = torch.from_numpy(table).contiguous()
        if device.type != "cuda":
            return host.to(device)
        with torch.cuda.stream(side := torch.cuda.Stream(device)):
            copy = host.to(device, non_blocking=True)
    side.record_event().synchronize()
    return copy


def upload_values(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A cached copy, which must not be written."""
    return keep_alive(_upload_values(tuple(values), dtype, device))


@functools.lru_cache(maxsize=256)
def _upload_values(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return upload_table(torch.tensor(values, dtype=dtype, device="cpu").numpy(), device)


def keep_alive(first: Tensor, *others: Tensor) -> Tensor:
    """Call at each use of tables that a cache may drop while the GPU has yet to read them."""
    if first.is_cuda:
        tables = (first, *others)
        if torch.cuda.is_current_stream_capturing():
            _captured_tables.update({id(table): table for table in tables})
        else:
            stream = torch.cuda.current_stream(first.device)
            for table in tables:
                table.record_stream(stream)
    return first
