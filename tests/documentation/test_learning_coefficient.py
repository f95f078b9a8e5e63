"""examples/learning_coefficient.py."""

import importlib
import re

import pytest


def test_the_estimate_is_near_the_known_coefficient(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    plot = tmp_path / "traces.png"
    monkeypatch.setattr("sys.argv", ["example", "--steps", "3000", "--output", str(plot)])
    importlib.import_module("learning_coefficient").main()
    estimate = re.fullmatch(r"estimate (.*) ± .*, true value 16\n", capsys.readouterr().out)[1]
    assert float(estimate) == pytest.approx(16, rel=0.08)
    assert plot.read_bytes().startswith(b"\x89PNG")
