"""One suite over every back end: a test that takes `device` runs once on each.

`pytest` runs the cases on `PRIMARY_BACKENDS`. `pytest --extended` adds those marked `extended`.
"""

import gc
import os
import socket

import hypothesis
import pytest
import torch
from backend_registry import (
    ALL_BACKENDS,
    BEST_CPU_BACKEND,
    CAN_INTERPRET,
    COMPILED_BACKENDS,
    HAS_GPU,
    L2_BACKENDS,
    PRIMARY_BACKENDS,
)
from support import use_threads

from lipkern import _C
from lipkern._backends import dispatch
from lipkern._backends.gram import products

# The test parameters whose value is the name of a back end.
BACKEND_PARAMETERS = ("device", "l2_device", "backend")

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


def pytest_addoption(parser):
    parser.addoption("--extended", action="store_true", help="also run the tests marked extended")


def pytest_report_header(config):
    scope = "included" if config.getoption("extended") else "deselected (add --extended)"
    gpu = torch.cuda.get_device_name() if HAS_GPU else "none"
    return f"best CPU back end: {BEST_CPU_BACKEND}, GPU: {gpu}, extended tests: {scope}"


def pytest_collectstart():
    """torch.testing._internal loads its own profile, which later modules would inherit."""
    hypothesis.settings.load_profile("lipkern")


def pytest_generate_tests(metafunc):
    """Gives `l2_device` its back ends, unless the test names its own."""
    marks = metafunc.definition.iter_markers("parametrize")
    if "l2_device" not in metafunc.fixturenames or any(
        "l2_device" in str(m.args[:1]) for m in marks
    ):
        return
    names = list(L2_BACKENDS)
    if CAN_INTERPRET and metafunc.definition.get_closest_marker("interpreter"):
        names.append("interpreter")
    metafunc.parametrize("l2_device", names, indirect=True)


def pytest_itemcollected(item):
    """Adds the markers that follow from a case's back end."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    for backend in (parameters[name] for name in BACKEND_PARAMETERS if name in parameters):
        if backend == "cuda":
            item.add_marker("gpu")
        elif backend in {*ALL_BACKENDS, *L2_BACKENDS, "interpreter"} - {*PRIMARY_BACKENDS}:
            item.add_marker("extended")
    if item.get_closest_marker("download"):
        item.add_marker("extended")
    if item.get_closest_marker("gpu") and not HAS_GPU:
        item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_modifyitems(config, items):
    """Without a GPU, its cases are reported as skipped only if `-m` names them."""
    excluded_markers = set()
    if not config.getoption("extended"):
        excluded_markers.add("extended")
    if not HAS_GPU and "gpu" not in config.getoption("markexpr"):
        excluded_markers.add("gpu")
    selected, deselected = [], []
    for item in items:
        is_excluded = any(marker.name in excluded_markers for marker in item.iter_markers())
        (deselected if is_excluded else selected).append(item)
    config.hook.pytest_deselected(items=deselected)
    items[:] = selected


def pytest_collection_finish():
    """Spares the garbage collector from scanning torch's modules and the cases over and over."""
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_unconfigure():
    """Triton's extension would report frozen objects as leaks at exit."""
    gc.unfreeze()


@pytest.fixture(autouse=True)
def block_network(request, monkeypatch):
    """Only a test marked `download` may resolve a remote host."""
    resolve_host = socket.getaddrinfo

    def resolve_local_host(host, *arguments, **options):
        if host not in (None, "localhost", "127.0.0.1", "::1"):
            pytest.fail(f"a test that connects to {host!r} needs the download marker")
        return resolve_host(host, *arguments, **options)

    if not request.node.get_closest_marker("download"):
        monkeypatch.setattr(socket, "getaddrinfo", resolve_local_host)


@pytest.fixture
def use_backend(request):
    """Selects a back end by name until the test ends, and returns its device.

    "interpreter" is Triton's l2 kernels in its interpreter, with the rest on the best CPU kernels.
    It and "float16" clip matrices as an NVIDIA GPU does, with Gram powers in float16.
    The CPU kernels run on two threads, so that large inputs take their parallel paths.
    """
    before, patch = _C.get_cpu_backend(), pytest.MonkeyPatch()

    def use(name):
        patch.undo()
        if name in [*COMPILED_BACKENDS, "interpreter"]:
            assert request.node.get_closest_marker("extended"), f"{name} needs the extended marker"
        if name in COMPILED_BACKENDS:
            COMPILED_BACKENDS[name]()
        if name in ("interpreter", "float16"):
            patch.setattr(products, "get_accelerator_dtype", lambda _: torch.float16)
        if name == "float16":
            name = BEST_CPU_BACKEND
        elif name == "emulated":
            patch.setattr(dispatch, "get_spectral_backend", lambda *_, **__: "reference")
        elif name == "interpreter":
            if not CAN_INTERPRET:
                pytest.skip("Triton's interpreter is used where there is Triton and no GPU")
            patch.setattr(dispatch, "get_spectral_backend", lambda *_, **__: "triton")
            name = BEST_CPU_BACKEND
        device = torch.device("cuda", 0) if name == "cuda" else torch.device("cpu")
        torch.set_num_threads(1 if name in ("reference", "emulated") else 2)
        if name != "cuda":
            _C.select_cpu_backend(name)
        assert dispatch.get_backend(device) == name
        return device

    with use_threads(1):
        yield use
    patch.undo()
    _C.select_cpu_backend(before)


@pytest.fixture(params=ALL_BACKENDS)
def device(request, use_backend):
    """For the optimisers, the absolute-sum norms and scaling."""
    return use_backend(request.param)


@pytest.fixture
def cuda(use_backend):
    return use_backend("cuda")


@pytest.fixture
def l2_device(request, use_backend):
    """For the l2 norms. Only a test marked `interpreter` also gets Triton's slow interpreter."""
    device = use_backend(request.param)
    expected = {"cuda": "triton", "interpreter": "triton", "float16": BEST_CPU_BACKEND}
    assert dispatch.get_spectral_backend(device) == expected.get(request.param, request.param)
    return device
