"""One suite over every back end: a test that takes `device` runs once on each."""

import importlib.util
import os

import emulation
import hypothesis
import pytest
import torch

from lipkern import _C
from lipkern._backends import dispatch

HAS_GPU = torch.cuda.is_available()
CPU_BACKENDS = _C.list_cpu_backends()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

hypothesis.settings.register_profile(
    "lipkern",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("lipkern")


def pytest_collectstart():
    """torch.testing._internal loads its own profile, which later modules would inherit."""
    hypothesis.settings.load_profile("lipkern")


GPU = pytest.param("cuda", marks=pytest.mark.gpu)
CAN_INTERPRET = not HAS_GPU and importlib.util.find_spec("triton") is not None


def pytest_generate_tests(metafunc):
    """Gives `l2_device` its back ends, unless the test names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "l2_device" not in metafunc.fixturenames or any(
        "l2_device" in str(m.args[:1]) for m in marks
    ):
        return
    names = [*CPU_BACKENDS, GPU]
    if CAN_INTERPRET and metafunc.definition.get_closest_marker("interpreter"):
        names.append("interpreter")
    metafunc.parametrize("l2_device", names, indirect=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture
def use_backend():
    """Selects a back end by name until the test ends, and returns its device.

    "emulated" is the CUDA kernels compiled for the host, with the l2 norms in plain PyTorch.
    "interpreter" is Triton's l2 kernels in its interpreter, with the rest on the best CPU kernels.
    """
    before, patch = _C.get_cpu_backend(), pytest.MonkeyPatch()

    def use(name):
        patch.undo()
        if name == "emulated":
            emulation.register_backend()
            patch.setattr(dispatch, "get_spectral_backend", lambda *_, **__: "reference")
        elif name == "interpreter":
            if not CAN_INTERPRET:
                pytest.skip("Triton's interpreter is used where there is Triton and no GPU")
            patch.setattr(dispatch, "get_spectral_backend", lambda *_, **__: "triton")
            name = CPU_BACKENDS[0]
        device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        if name != "cuda":
            _C.select_cpu_backend(name)
        assert dispatch.get_backend(device) == name
        return device

    yield use
    patch.undo()
    _C.select_cpu_backend(before)


@pytest.fixture(params=[*CPU_BACKENDS, "emulated", GPU])
def device(request, use_backend):
    """For the optimisers, the absolute-sum norms and scaling."""
    return use_backend(request.param)


@pytest.fixture
def l2_device(request, use_backend):
    """For the l2 norms. Only a test marked `interpreter` also gets Triton's slow interpreter."""
    device = use_backend(request.param)
    expected = "triton" if request.param in ("cuda", "interpreter") else request.param
    assert dispatch.get_spectral_backend(device) == expected
    return device
