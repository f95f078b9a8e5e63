import importlib
from pathlib import Path

import pytest


@pytest.fixture
def import_bench_module(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    return importlib.import_module
