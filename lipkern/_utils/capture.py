"""Work that a CUDA graph cannot record."""

import torch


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
