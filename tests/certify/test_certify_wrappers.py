"""The bound is that of the object that was passed, with its wrappers and hooks."""

import pytest
import torch
import torch.distributed as dist
from certify_oracles import LambdaModule, compute_matrix_norm
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import parametrize

from lipkern import certify

X = torch.zeros(1, 8)


@pytest.fixture(autouse=True)
def reset_compiler():
    yield
    torch.compiler.reset()


def compute_upper(model):
    return certify(model, X, 2, search_steps=0).upper


def add_hooks(module):
    """Multiplies the slope by 2 / 0.225."""
    module.register_forward_pre_hook(lambda _, args: (args[0] - 0.45) / 0.225)
    module.register_forward_hook(lambda _, args, kwargs, output: 2 * output, with_kwargs=True)
    return module


def compile_in_place(module):
    module.compile(backend="eager")
    return module


WRAPPERS = {
    "torch.compile": lambda module: torch.compile(module, backend="eager"),
    "Module.compile": compile_in_place,
    "DataParallel": lambda module: nn.DataParallel(module).cpu(),
    "checkpoint_wrapper": checkpoint_wrapper,
    "AveragedModel": torch.optim.swa_utils.AveragedModel,
    "symbolic_trace": torch.fx.symbolic_trace,
    "export": lambda module: torch.export.export(module, (X,)).module(),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_hooks_of_wrapper_and_inner_module_are_bounded(name):
    layer = add_hooks(nn.Linear(8, 2))
    model = add_hooks(WRAPPERS[name](nn.Sequential(LambdaModule(call_layer, layer=layer))))
    expected = compute_matrix_norm(layer.weight, 2) * (2 / 0.225) ** 2
    assert compute_upper(model) == pytest.approx(expected)


def call_layer(self, x):
    return self.layer(x)


def test_radius_of_compiled_model_with_hook_is_the_distance_to_the_boundary():
    layer, x = nn.Linear(8, 2), torch.randn(1, 8)
    model = add_hooks(torch.compile(layer, backend="eager"))
    certificate, logits = certify(model, x, 2, search_steps=0), model(x)
    expected = logits.diff().abs() / (layer.weight.diff(dim=0).norm() * 2 / 0.225)
    assert certificate.compute_radii(logits).item() == pytest.approx(expected.item(), rel=1e-4)
    assert list(certificate.layers) == [""]


def test_distributed_data_parallel_is_bounded_without_collectives(monkeypatch):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        norm = nn.BatchNorm1d(8, eps=3)
        model = add_hooks(nn.parallel.DistributedDataParallel(nn.Sequential(norm)))
        monkeypatch.setattr(dist, "_broadcast_coalesced", None)
        state = dict(vars(model))
        certificate = certify(model, X, 2, search_steps=0)
        assert vars(model) == state
    finally:
        dist.destroy_process_group()
    assert certificate.upper == pytest.approx(1 / 0.225)
    assert list(certificate.layers) == ["0"]


class OverriddenCall(nn.ReLU):
    def __call__(self, x):
        return 5 * super().__call__(x)


class OverriddenCallImpl(nn.ReLU):
    def _call_impl(self, x):
        return 5 * super()._call_impl(x)


@pytest.mark.parametrize("module_type", [OverriddenCall, OverriddenCallImpl])
def test_overridden_call_is_bounded(module_type):
    assert compute_upper(module_type()) == 5


def test_replaced_forward_does_not_get_the_registered_bound():
    model = nn.Softsign()
    model.forward = lambda x: x + 9 * (x - 1e20).relu()  # no probe reaches the steep part
    assert compute_upper(model) == 10


def test_parametrization_is_bounded():
    layer = nn.Linear(8, 2)
    expected = 5 * compute_matrix_norm(layer.weight, 2)
    parametrize.register_parametrization(layer, "weight", LambdaModule(lambda _, w: 5 * w))
    assert compute_upper(layer) == pytest.approx(expected)


def test_global_hook_is_bounded_or_named():
    model = nn.Sequential(nn.ReLU())
    with register_module_forward_hook(lambda m, _, y: 3 * y if m is model[0] else None):
        assert compute_upper(model) == 3
    with (
        register_module_forward_hook(lambda m, _, y: 3 * y),
        pytest.raises(ValueError, match="global hook"),
    ):
        compute_upper(model)


def test_probes_run_the_compiled_code():
    def compile_incorrectly(graph, _):
        return lambda *args: [3 * output for output in graph(*args)]

    with pytest.raises(ValueError, match="does not reproduce"):
        compute_upper(torch.compile(nn.Linear(8, 2), backend=compile_incorrectly))


def test_hook_that_the_compiled_code_ignores_is_rejected():
    layer = nn.Linear(8, 2)
    model = torch.compile(nn.Sequential(layer), backend="eager").eval()
    expected = model(X)
    layer.register_forward_hook(lambda _, args, output: 0.1 * output)
    assert model(X).equal(expected)  # torch.compile has no guard on hooks
    with pytest.raises(ValueError, match="does not reproduce"):
        compute_upper(model)


def test_branch_on_grad_mode_is_rejected():
    with pytest.raises(ValueError, match="gradients are enabled"):
        compute_upper(LambdaModule(lambda _, x: 5 * x if torch.is_grad_enabled() else x))
