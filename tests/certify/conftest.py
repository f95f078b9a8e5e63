import functools

import pytest
import torch
from torch._export import utils as export_utils


@pytest.fixture(autouse=True, scope="package")
def scan_operators_once():
    """torch.export repeats this idempotent scan for each operator namespace, at every call."""
    with pytest.MonkeyPatch.context() as patch:
        scan = functools.cache(export_utils._materialize_cpp_cia_ops)
        patch.setattr(export_utils, "_materialize_cpp_cia_ops", scan)
        yield


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)
