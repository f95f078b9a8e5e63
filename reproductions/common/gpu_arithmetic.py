"""Runs a GPU's clipping of matrices on a CPU."""

import contextlib
from typing import Any
from unittest import mock

import torch

from lipkern._backends.gram import products


def emulate_gpu_clipping(is_enabled: bool = True) -> contextlib.AbstractContextManager[Any]:
    """Within it, every step of "nearest" clips matrices by Gram powers with float16 operands."""
    if not is_enabled:
        return contextlib.nullcontext()
    return mock.patch.object(products, "get_accelerator_dtype", lambda _: torch.float16)
