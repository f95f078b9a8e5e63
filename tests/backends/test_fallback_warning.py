"""A GPU that ends up on the plain PyTorch path gets one warning, with the reason and the remedy."""

import math
import warnings

import pytest
import torch
from torch import nn

import lipkern
from lipkern import _C
from lipkern._backends import dispatch, step
from lipkern._projections import lines
from lipkern.optim import LangevinAdam

GPU = torch.device("cuda", 0)


@pytest.fixture
def warned():
    dispatch.warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    dispatch.warn_once.cache_clear()


def run_training(device):
    model = nn.Sequential(nn.Linear(5, 4), nn.Linear(4, 3)).to(device)
    optimizer = LangevinAdam(model.parameters(), sigma=1e-3)
    lipkern.Constraint(model, 0.1, math.inf).attach(optimizer)
    for _ in range(3):
        model(torch.ones(2, 5, device=device)).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("ops", [[step], [lines], [step, lines]], ids=["step", "sums", "both"])
def test_a_gpu_without_kernels_warns_once(monkeypatch, use_backend, warned, ops):
    monkeypatch.setattr(_C, "get_cuda_error", lambda _: "the driver is too old")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    # The CPU's reference path does the work, and is taken for the GPU's.
    for module in ops:
        monkeypatch.setattr(module, "uses_reference", lambda _: dispatch.uses_reference(GPU))
    run_training(use_backend("reference"))

    (warning,) = warned
    assert warning.category is RuntimeWarning
    for part in ("plain PyTorch", "driver is too old", "TORCH_CUDA_ARCH_LIST=8.6", "pip install"):
        assert part in str(warning.message)


def test_the_chosen_back_end_does_not_warn(device, warned):
    run_training(device)
    assert not [w for w in warned if "lipkern" in str(w.message)]


def test_another_accelerator_warns_once_for_both_kinds_of_kernel(warned):
    device = torch.device("mps", 0)
    assert dispatch.uses_reference(device)
    assert dispatch.get_spectral_backend(device, warn=True) == "reference"
    (warning,) = warned
    assert "on mps" in str(warning.message)
    assert "NVIDIA GPUs only" in str(warning.message)


def test_a_gpu_without_triton_warns_once(monkeypatch, warned):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: False)
    assert dispatch.get_spectral_backend(GPU) == "reference"
    assert not warned
    for _ in range(2):
        assert dispatch.get_spectral_backend(GPU, warn=True) == "reference"
    (warning,) = warned
    assert "pip install triton" in str(warning.message)


@pytest.mark.parametrize(("major", "minor"), [(6, 1), (7, 0), (7, 5)])
def test_a_gpu_that_triton_does_not_support_warns_once(monkeypatch, warned, major, minor):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, minor))
    assert dispatch.get_spectral_backend(GPU) == "reference"
    assert not warned
    for _ in range(2):
        assert dispatch.get_spectral_backend(GPU, warn=True) == "reference"
    (warning,) = warned
    assert warning.category is RuntimeWarning
    assert f"8.0 or later, and cuda:0 has {major}.{minor}" in str(warning.message)


def test_triton_is_selected_per_gpu(monkeypatch, warned):
    capabilities = [(7, 5), (8, 0), (9, 0), (12, 0)]
    monkeypatch.setattr(dispatch, "_has_triton", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    selected = [dispatch.get_spectral_backend(torch.device("cuda", i), warn=True) for i in range(4)]
    assert selected == ["reference", "triton", "triton", "triton"]
    assert len(warned) == 1


def test_the_extension_gives_a_reason_for_a_gpu_that_does_not_exist():
    assert _C.get_cuda_error(torch.cuda.device_count())
