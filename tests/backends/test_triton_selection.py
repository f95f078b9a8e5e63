"""Triton without a C compiler gives an error, whose advice selects the PyTorch path."""

import os
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from support import make_constrained_training, run_steps

from lipkern._backends import dispatch

GPU = torch.device("cuda", 0)
ADVICE = "needs a C compiler.*LIPKERN_TRITON=0"


def launch_mock_kernel(launch):
    from lipkern._backends.triton.lanczos import _compile_and_launch

    kernel = mock.MagicMock(__name__="kernel")
    kernel.__getitem__.return_value = lambda **_: launch()
    _compile_and_launch(kernel, (1, 1, 1), (), torch.float32)


def test_a_failed_c_build_gives_the_cause_and_both_remedies(monkeypatch, tmp_path):
    build = pytest.importorskip("triton.runtime.build")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(subprocess, "check_call", mock.Mock(side_effect=FileNotFoundError("gcc")))
    with pytest.raises(RuntimeError, match=f"{ADVICE}.*failed with: "):
        launch_mock_kernel(lambda: build.compile_module_from_src("", "launcher"))


def test_another_error_of_a_launch_is_unchanged():
    pytest.importorskip("triton")
    with pytest.raises(ZeroDivisionError):
        launch_mock_kernel(lambda: 1 / 0)


@pytest.mark.filterwarnings("error")
def test_the_variable_selects_pytorch_without_a_warning(monkeypatch):
    monkeypatch.setattr(dispatch, "_get_triton_fallback_reason", lambda _: "")
    for value, expected in {"0": "reference", "1": "triton", "": "triton"}.items():
        monkeypatch.setenv("LIPKERN_TRITON", value)
        assert dispatch.get_spectral_backend(GPU, warn=True) == expected
    monkeypatch.setenv("LIPKERN_TRITON", "off")
    with pytest.raises(ValueError, match="LIPKERN_TRITON must be 0 or 1, got 'off'"):
        dispatch.get_spectral_backend(GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["nearest", "rescale"])
def test_a_gpu_trains_under_l2_caps_without_triton(monkeypatch, method):
    monkeypatch.setenv("LIPKERN_TRITON", "0")
    _, optimizer, constraint = make_constrained_training(2, GPU, method=method)
    run_steps(optimizer, 3)
    assert max(constraint.norms().values()) == pytest.approx(0.25, rel=0.02)


@pytest.mark.gpu
def test_a_first_launch_without_a_compiler_gives_the_advice(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "CC"}
    environment |= {"PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    program = "import torch, lipkern; lipkern.operator_norm(torch.ones(3, 3, device='cuda'), 2)"
    process = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert re.search(f"RuntimeError: .*{ADVICE}", process.stderr), process.stderr
