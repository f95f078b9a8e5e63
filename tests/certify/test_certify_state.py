"""Global and module state after concurrent, nested and failed calls."""

import collections
import contextlib
import random
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from certify_oracles import LambdaModule
from support import extend_cases
from torch import nn

from lipkern import certify, register_bound

X = torch.ones(1, 4)


def get_global_state():
    backends = torch.backends
    return {
        "mkldnn": (backends.mkldnn.enabled, backends.mkldnn.deterministic),
        "cudnn": (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.deterministic),
        "precision": (backends.cudnn.allow_tf32, torch.get_float32_matmul_precision()),
        "nnpack": torch._C._get_nnpack_enabled(),
        "modes": (torch.is_grad_enabled(), torch.compiler.is_compiling()),
        "validation": torch.distributions.Distribution._validate_args,
        "rng": (torch.get_rng_state().tolist(), random.getstate()),
        "warnings": list(warnings.filters),
        "module": dict(vars(nn.Module)),
    }


def get_module_state(model):
    flags = [(module.training, set(vars(module))) for module in model.modules()]
    return flags, [(id(x), x.tolist()) for x in (*model.parameters(), *model.buffers())]


def make_model():
    def forward(self, x):
        time.sleep(0.02)  # releases the GIL, so that concurrent calls overlap
        return self.body(x)

    body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Softsign(), nn.Dropout())
    return LambdaModule(forward, body=body)


def certify_briefly(model):
    return certify(model, X, 2, search_steps=2)


@pytest.mark.parametrize("shared", extend_cases([True, False]))
def test_concurrent_calls(shared):
    models = [make_model()] * 3 if shared else [make_model() for _ in range(3)]
    expected = [certify_briefly(model) for model in models]
    state = get_global_state(), list(map(get_module_state, models))
    barrier = threading.Barrier(len(models), timeout=60)

    def certify_after_barrier(model):
        barrier.wait()
        return certify_briefly(model)

    with ThreadPoolExecutor(len(models)) as pool:
        assert list(pool.map(certify_after_barrier, models)) == expected
    assert (get_global_state(), list(map(get_module_state, models))) == state


@pytest.mark.parametrize("error", [None, RuntimeError, KeyboardInterrupt])
def test_state_is_restored_after_export(error, monkeypatch):
    def forward(self, x):
        self.history.append(x)
        self.cache["nested"]["last"] = x
        if not torch.compiler.is_exporting():  # export rejects writes to plain tensor attributes
            self.counter.add_(1)
        self.register_buffer("scratch", torch.ones(1), persistent=False)
        if error and torch.compiler.is_exporting():
            raise error
        return self.body(x)

    certify_briefly(make_model())  # torch's lazy imports add warning filters
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    history, cache, counter = collections.deque([1]), {"nested": {}}, torch.zeros(())
    model = LambdaModule(forward, body=make_model(), history=history, cache=cache, counter=counter)
    state = get_global_state(), get_module_state(model)
    with pytest.raises((ValueError, KeyboardInterrupt)) if error else contextlib.nullcontext():
        certify_briefly(model)
    assert (get_global_state(), get_module_state(model)) == state
    assert (list(model.history), model.cache, model.counter.item()) == ([1], {"nested": {}}, 0)
    assert not model._non_persistent_buffers_set
    with ThreadPoolExecutor(1) as pool:  # the lock was released
        assert pool.submit(certify_briefly, nn.ReLU()).result(timeout=60).upper == 1


def test_registered_bound_may_call_certify():
    model = make_model()
    expected = certify_briefly(model.body).upper
    with register_bound(LambdaModule, lambda module, *_: certify_briefly(module.body).upper):
        assert certify_briefly(model).upper == pytest.approx(expected)
