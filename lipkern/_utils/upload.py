"""Constant tables, from the host to a device."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .compat import is_capturing, refuse_capture

# Each table starts a cache line, which also gives all of them one Triton specialisation.
_ALIGNMENT_BYTES = 128


class Upload:
    """Tables that one copy on the current stream brings to a device. The host does not wait.

    Call `acquire_uploads` before each use of `tables`, which must not be written.
    """

    @torch.inference_mode(False)
    def __init__(self, arrays: Sequence[NDArray[Any]], device: torch.device) -> None:
        refuse_capture(device, "upload a table for new shapes, caps or weight addresses")
        sizes = [-(-array.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES for array in arrays]
        *offsets, total_bytes = itertools.accumulate(sizes, initial=0)
        is_cuda = device.type == "cuda"
        host = torch.empty(total_bytes, dtype=torch.uint8, device="cpu", pin_memory=is_cuda)
        sources = [torch.from_numpy(np.ascontiguousarray(array)) for array in arrays]
        for source, offset in zip(sources, offsets, strict=True):
            _view_table(host, offset, source).copy_(source)
        self.buffer = host.to(device, non_blocking=is_cuda)
        self.tables = [
            _view_table(self.buffer, offset, source)
            for source, offset in zip(sources, offsets, strict=True)
        ]
        if is_cuda:
            stream = torch.cuda.current_stream(device)
            self._copied, self._streams = stream.record_event(), {stream.cuda_stream}

    def add_stream(self, stream: torch.cuda.Stream) -> None:
        """Orders `stream` after the copy, and any reuse of the memory after `stream`'s work."""
        if stream.cuda_stream not in self._streams:
            stream.wait_event(self._copied)
            self.buffer.record_stream(stream)
            self._streams.add(stream.cuda_stream)


def _view_table(buffer: Tensor, offset: int, like: Tensor) -> Tensor:
    return buffer[offset : offset + like.nbytes].view(like.dtype).view(like.shape)


# Never released, since a graph may be replayed after a cache has dropped its tables.
_captured_uploads: set[Upload] = set()


def acquire_uploads(*uploads: Upload) -> None:
    """Lets the current stream read these uploads of one device, even if a cache then drops them."""
    device = uploads[0].buffer.device
    if is_capturing(device):  # A capture starts after the copy, and cannot wait for its event.
        _captured_uploads.update(uploads)
    elif device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        for upload in uploads:
            upload.add_stream(stream)


def upload_values(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """A cached copy for the current stream, which must not be written."""
    acquire_uploads(upload := _upload_values(tuple(values), dtype, device))
    return upload.tables[0]


def upload_indices(indices: Sequence[int], device: torch.device) -> Tensor:
    return upload_values(indices, torch.int64, device)


@functools.lru_cache(maxsize=256)
def _upload_values(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Upload:
    return Upload([torch.tensor(values, dtype=dtype, device="cpu").numpy()], device)
