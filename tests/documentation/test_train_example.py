"""examples/train.py and reproductions/compare_methods.py, on the digits."""

import importlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import extend_cases

from examples.common.image_data import Split, load_digits

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"


@pytest.fixture
def run_example(monkeypatch):
    def run_example(*arguments):
        monkeypatch.setattr(sys, "argv", ["train.py", "--data", "digits", *arguments])
        runpy.run_path(str(EXAMPLES / "train.py"), run_name="__main__")

    return run_example


@pytest.mark.parametrize("device_name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("p", "cap"), [pytest.param("1", 96, marks=pytest.mark.extended), ("2", 3), ("inf", 12)]
)
@pytest.mark.parametrize("method", extend_cases(["nearest", "rescale"]))
def test_model_learns_within_caps_that_bind(run_example, capsys, device_name, p, cap, method):
    pytest.importorskip("sklearn")
    run_example(
        "--device", device_name, "--p", p, "--cap", str(cap), "--epochs", "4", "--method", method
    )
    printed, progress = capsys.readouterr()

    assert float(re.search(r"test accuracy: ([\d.]+)%", printed)[1]) > 80
    rows = re.findall(rf"(?:Conv2d|Linear) +([\d.]+) +{cap} +(\d+)%", printed)
    assert len(rows) == 4
    assert max(float(norm) for norm, _ in rows) <= cap * (1.02 if p == "2" else 1)
    assert max(int(hit) for _, hit in rows) > 50
    assert re.search(r"optimiser step [\d.]+%, projection [\d.]+%", printed)
    assert re.search(r"60/60 .*sigma 0\]", progress)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--p", "3"], "invalid choice"),
        (["--method", "clip"], "invalid choice"),
        (["--cap", "0"], "--cap must be positive"),
        (["--max-steps", "-1"], "--max-steps must be positive"),
        (["--fraction", "2"], "--fraction from 0 to 1"),
        (["--device", "gpu"], "torch cannot use 'gpu'"),
        (["--data", "no-such-directory"], "no-such-directory"),
    ],
)
def test_bad_arguments_are_reported(run_example, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        run_example(*arguments)
    assert message in capsys.readouterr().err


@pytest.mark.extended
def test_an_example_runs_from_any_directory_without_pytests_path(tmp_path):
    pytest.importorskip("sklearn")
    command = [sys.executable, EXAMPLES / "train.py", "--data", "digits", "--max-steps", "2"]
    assert "test accuracy" in subprocess.check_output(command, cwd=tmp_path, text=True)


def test_examples_use_only_public_names():
    for path in EXAMPLES.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert not re.search(r"lipkern[\w.]*(\.| import .*\b)_[A-Za-z]", source), path.name


@pytest.mark.extended
def test_compare_methods_favours_the_nearest_point(monkeypatch, tmp_path, capsys):
    pytest.importorskip("sklearn")
    example = importlib.import_module("reproductions.compare_methods")
    plot_path = tmp_path / "plot.png"
    padded = [Split(torch.nn.functional.pad(x, [10] * 4, value=-1), y) for x, y in load_digits()]
    monkeypatch.setattr(example.task, "load_fashion_mnist", lambda _: padded)
    arguments = ["--seeds", "2", "--steps", "300", "--plot", str(plot_path)]
    monkeypatch.setattr(sys, "argv", ["compare_methods.py", *arguments])
    example.main()
    rows = re.findall(r"(\w+) +([\d.]+) ± [\d.]+ +([\d.]+) ±", capsys.readouterr().out)
    certified = {method: float(accuracy) for method, _, accuracy in rows}
    assert all(float(clean) >= certified[method] for method, clean, _ in rows)
    assert plot_path.read_bytes().startswith(b"\x89PNG")
    assert certified["nearest"] > certified["rescale"]
