"""`python -m lipkern`."""

import os
import re
import subprocess
import sys

import pytest
import torch

import lipkern
from lipkern._cli import main as command


def test_it_reports_versions_and_back_ends():
    result = subprocess.run(
        [sys.executable, "-m", "lipkern"],
        env=os.environ | {"LIPKERN_CPU": "baseline"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"lipkern {lipkern.__version__}" in result.stdout
    assert f"torch {torch.__version__}" in result.stdout
    assert "CPU instruction set: baseline" in result.stdout
    assert re.search(r"^cpu +\S+ +baseline +baseline$", result.stdout, re.MULTILINE)
    assert "self-check on cpu: passed" in result.stdout


@pytest.mark.gpu
def test_it_checks_the_gpu(capsys):
    assert command.main([]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"^cuda:0 .* cuda +triton$", printed, re.MULTILINE)
    assert "self-check on cuda:0: passed" in printed


def test_the_checks_pass_on_every_back_end(device):
    assert command._run_checks(device)


@pytest.mark.parametrize(
    ("kernel", "result", "failing"),
    [
        ("lipkern._C.step_tensors", [], ["optimiser step", "noise"]),
        (
            "lipkern._C.LineCall.launch",
            True,
            ["l1 norm", "l2 norm", "linf norm", "l1 nearest point", "linf nearest point"],
        ),
    ],
)
def test_a_kernel_that_does_nothing_fails_the_check(monkeypatch, capsys, kernel, result, failing):
    monkeypatch.setattr(kernel, lambda *_: result)
    monkeypatch.setattr("lipkern._C.PlanCache.run", lambda *_: None)
    assert command.main([]) == 1
    printed = capsys.readouterr().out
    assert "self-check on cpu: FAILED" in printed
    assert set(re.findall(r"^  (.+?)(?: and projection)?: \w+Error", printed, re.M)) == set(failing)
