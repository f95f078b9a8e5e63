"""`attach` removes the normal component of an orthogonal layer's gradient before each step."""

import copy

import pytest
import torch
import torch.nn.functional as F
from l2_support import best_l2_backends
from oracles import randomize_parameters
from orthogonal_support import (
    assert_orthogonal,
    make_orthogonal_case,
    make_orthogonal_constraint,
)
from support import assert_same, assert_unchanged, every_dtype, every_layout, randn
from torch import nn

import lipkern
from lipkern.optim import SGLD, LangevinAdam


def compute_tangent(layer, size, gradient, cap):
    """Subtracts the derivative of <C + Cᵀ, A Aᵀ> / 4 for the Jacobians' product C, by autograd.

    On a ring, the Jacobian repeats the kernel once for each output pixel.
    """
    layer = copy.deepcopy(layer).to("cpu", torch.float64)
    weight, gradient = layer.weight.detach().requires_grad_(), gradient.cpu().double()
    shape = (layer.in_channels, *size) if size else (layer.in_features,)
    basis = torch.eye(torch.Size(shape).numel(), dtype=torch.float64).view(-1, *shape)
    operator, change = (
        torch.func.functional_call(layer, {"weight": x, "bias": None}, basis).flatten(1)
        for x in (weight, gradient)
    )
    pixel_count = operator.shape[1] // len(weight)
    if len(operator) >= operator.shape[1]:
        operator, change = operator.T, change.T
    product = change @ operator.detach().T
    ((product + product.T) * (operator @ operator.T)).sum().backward()
    return gradient - weight.grad / (4 * pixel_count * cap**2)


def run_recorded_step(layer, constraint, gradient):
    optimizer = torch.optim.SGD(layer.parameters(), lr=0)
    constraint.attach(optimizer)
    layer.weight.grad = gradient
    optimizer.step()
    return layer.weight.grad


@pytest.mark.parametrize(
    "name",
    [
        "wide", "tall", "square", "beyond the kernel", "patches", "pointwise groups", "3 × 3",
        "strided", "strided, square", "strided, tall", "dilated groups", "depthwise", "5 taps",
        "3-d",
    ],
)  # fmt: skip
def test_the_gradient_loses_its_normal_component(l2_device, name):
    layer, size = make_orthogonal_case(name, l2_device)
    (constraint := make_orthogonal_constraint(layer, size, 3.0)).project()
    gradient = randn(*layer.weight.shape, seed=4, device=l2_device)
    expected = compute_tangent(layer, size, gradient, 3.0)
    actual = run_recorded_step(layer, constraint, gradient.clone())
    assert (expected - gradient.cpu()).norm() > 0.03 * gradient.norm()
    torch.testing.assert_close(actual.cpu().double(), expected, atol=2e-3, rtol=0)


@every_dtype
@every_layout
def test_every_dtype_and_layout_is_corrected(l2_device, dtype, layout):
    layer, size = make_orthogonal_case("3 × 3", l2_device, dtype)
    (constraint := make_orthogonal_constraint(layer, size)).project()
    gradient = randn(*layer.weight.shape, seed=4, device=l2_device, dtype=dtype)
    expected = compute_tangent(layer, size, gradient, 1.0)
    actual = run_recorded_step(layer, constraint, layout(gradient))
    tolerance = max(5 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close(actual.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"p": 2}, {"p": 2, "equality": True, "method": "rescale"}, {"p": 1, "equality": True}],
)
def test_other_constraints_leave_the_gradient_alone(options):
    layer, gradient = nn.Linear(5, 5), randn(5, 5)
    (constraint := lipkern.Constraint(layer, 1.0, **options)).project()
    assert_same(run_recorded_step(layer, constraint, gradient.clone()), gradient)


def test_a_weight_that_was_never_projected_keeps_its_gradient():
    layer, gradient = randomize_parameters(nn.Linear(5, 5)), randn(5, 5, seed=1)
    assert_same(
        run_recorded_step(layer, make_orthogonal_constraint(layer), gradient.clone()), gradient
    )
    assert_orthogonal(layer)


def test_each_block_of_a_parameter_is_corrected_alone():
    cell = randomize_parameters(nn.GRUCell(4, 4))
    optimizer = torch.optim.SGD(cell.parameters(), lr=0)
    (constraint := lipkern.Constraint(cell, 1.0, 2, equality=True)).project()
    constraint.attach(optimizer)
    cell.weight_ih.grad = randn(12, 4)  # The other weight has no gradient.
    optimizer.step()
    products = cell.weight_ih.grad.view(3, 4, 4) @ cell.weight_ih.detach().view(3, 4, 4).mT
    torch.testing.assert_close(products, -products.mT)
    assert products.norm() > 1


class WrappedOptimizer:
    def __init__(self, parameters, lr):
        self.inner = torch.optim.Adam(parameters, lr)
        self.zero_grad = self.inner.zero_grad

    def step(self, closure=None):
        return self.inner.step(closure)


class Training:
    """Each way of stepping should give the weights of `run_plain_step`."""

    def __init__(self, device="cpu", create_optimizer=torch.optim.Adam):
        layers = nn.Conv1d(3, 3, 3), nn.Flatten(), nn.Tanh(), nn.Linear(12, 5)
        self.model = randomize_parameters(nn.Sequential(*layers)).to(device)
        self.optimizer = create_optimizer(self.model.parameters(), lr=0.02)
        self.constraint = lipkern.Constraint(self.model, 1.0, 2, equality=True)
        self.constraint.project()
        self.handle = self.constraint.attach(self.optimizer)
        self.inputs, self.targets = randn(8, 3, 6, device=device), randn(8, 5, device=device)

    def compute_loss(self, rows=slice(None)):
        return F.mse_loss(self.model(self.inputs[rows]), self.targets[rows], reduction="sum")

    def evaluate(self):
        self.optimizer.zero_grad()
        (loss := self.compute_loss()).backward()
        return loss

    def run_plain_step(self):
        self.evaluate()
        self.optimizer.step()

    def run_accumulated_step(self):
        self.optimizer.zero_grad()
        for rows in slice(3), slice(3, 8):
            self.compute_loss(rows).backward()
        self.optimizer.step()

    def run_scaled_step(self, scale=1024.0):
        scaler = torch.amp.GradScaler(self.inputs.device.type, init_scale=scale)
        self.optimizer.zero_grad()
        scaler.scale(self.compute_loss()).backward()
        scaler.step(self.optimizer)

    def train(self, run_step=run_plain_step, step_count=3):
        for _ in range(step_count):
            run_step(self)
        return self.model.state_dict()


def create_fused_adam(parameters, lr):
    return torch.optim.Adam(parameters, lr, fused=True)


def create_langevin_adam(parameters, lr):
    return LangevinAdam(parameters, lr, sigma=0, fused=True)


class DerivedAdam(torch.optim.Adam):
    """torch runs the hooks in both classes' steps, once each class has had an instance."""

    def __init__(self, parameters, lr):
        torch.optim.Adam([torch.zeros(1)])
        super().__init__(parameters, lr)

    def step(self, closure=None):
        return super().step(closure)


def run_inner_step(training):
    training.evaluate()
    training.optimizer.inner.step()


WAYS_TO_STEP = {
    "accumulated": (torch.optim.Adam, Training.run_accumulated_step),
    "closure": (torch.optim.Adam, lambda x: x.optimizer.step(x.evaluate)),
    "closure by keyword": (create_langevin_adam, lambda x: x.optimizer.step(closure=x.evaluate)),
    "scaled": (torch.optim.Adam, Training.run_scaled_step),
    "scaled, fused": (create_fused_adam, Training.run_scaled_step),
    "scaled, lipkern": (create_langevin_adam, Training.run_scaled_step),
    "wrapper": (WrappedOptimizer, Training.run_plain_step),
    "wrapper with a closure": (WrappedOptimizer, lambda x: x.optimizer.step(x.evaluate)),
    "inside a wrapper": (WrappedOptimizer, run_inner_step),
}


@best_l2_backends
@pytest.mark.parametrize("name", WAYS_TO_STEP)
def test_every_way_to_step_corrects_once(l2_device, name):
    create_optimizer, run_step = WAYS_TO_STEP[name]
    actual = Training(l2_device, create_optimizer).train(run_step)
    torch.testing.assert_close(actual, Training(l2_device).train(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_closure", [False, True])
def test_a_step_that_calls_its_base_class_corrects_once(has_closure):
    actual, expected = Training(create_optimizer=DerivedAdam), Training()
    for each in actual, expected:
        each.evaluate()
        each.optimizer.step(each.evaluate if has_closure else None)
    assert_same(actual.model[0].weight.grad, expected.model[0].weight.grad)


def test_accelerate_accumulates_before_a_wrapped_optimizer_corrects():
    accelerate = pytest.importorskip("accelerate")
    timm_optim = pytest.importorskip("timm.optim")
    actual, expected = Training(), Training()
    actual.handle.remove()
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    actual.constraint.attach(
        optimizer := accelerator.prepare(timm_optim.Lookahead(actual.optimizer))
    )
    for rows in slice(3), slice(3, 8):
        with accelerator.accumulate():
            actual.compute_loss(rows).backward()
            optimizer.step()
    expected.run_plain_step()
    torch.testing.assert_close(
        actual.model[0].weight.grad, expected.model[0].weight.grad, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("arguments", [(130, 130, 1), (1, 4, 2, 2), (4, 4, 3, 1, 0, 1, 4)])
def test_channels_last_with_an_axis_of_size_one(l2_device, arguments):
    expected = randomize_parameters(nn.Conv2d(*arguments)).to(l2_device)
    layer, gradients = copy.deepcopy(expected).to(memory_format=torch.channels_last), []
    for each in layer, expected:
        (constraint := make_orthogonal_constraint(each)).project()
        gradient = torch.empty_like(each.weight).copy_(randn(*each.weight.shape, seed=4))
        gradients.append(run_recorded_step(each, constraint, gradient))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


@pytest.mark.extended
@pytest.mark.parametrize("create_optimizer", [torch.optim.Adam, create_langevin_adam])
def test_a_compiled_step_equals_an_eager_one(create_optimizer):
    training = Training(create_optimizer=create_optimizer)
    step = torch.compile(lambda: training.optimizer.step(), backend="aot_eager")
    actual = training.train(lambda x: (x.evaluate(), step()))
    torch.testing.assert_close(actual, Training().train(), atol=1e-4, rtol=0)


@pytest.mark.extended
def test_lightning_accumulates_and_then_corrects_once():
    lightning = pytest.importorskip("lightning")
    training = Training()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = training.model

        def training_step(self, rows):
            return 2 * training.compute_loss(rows)  # Lightning averages the two batches.

        def configure_optimizers(self):
            return training.optimizer

    trainer = lightning.Trainer(
        accelerator="cpu", barebones=True, max_epochs=3, accumulate_grad_batches=2
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(range(8), batch_size=4))
    torch.testing.assert_close(training.model.state_dict(), Training().train(), atol=1e-4, rtol=0)


def test_a_removed_handle_ends_the_correction():
    training = Training()
    training.handle.remove()
    training.evaluate()
    with assert_unchanged([parameter.grad for parameter in training.model.parameters()]):
        training.optimizer.step()


@pytest.mark.parametrize("create_optimizer", [create_fused_adam, create_langevin_adam])
def test_an_overflow_skips_the_whole_step(l2_device, create_optimizer):
    training = Training(l2_device, create_optimizer)
    training.train()
    training.model[3].weight.data *= 1.5
    with assert_unchanged(training.model, training.constraint):
        training.run_scaled_step(scale=3e38)


def test_a_resumed_run_is_bit_identical(l2_device):
    first, second = Training(l2_device), Training(l2_device)
    first.train()
    for name in "model", "optimizer", "constraint":
        getattr(second, name).load_state_dict(copy.deepcopy(getattr(first, name).state_dict()))
    assert_same(second.train(), first.train())
    assert_same(second.constraint.state_dict(), first.constraint.state_dict())


def test_two_optimizers_each_correct_their_own_layers():
    training, expected = Training(), Training().train()
    training.handle.remove()
    optimizers = [torch.optim.Adam(training.model[i].parameters(), lr=0.02) for i in (0, 3)]
    training.constraint.attach(*optimizers)
    for _ in range(3):
        training.evaluate()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(training.model.state_dict(), expected, atol=1e-3, rtol=0)


@best_l2_backends
def test_adam_finds_the_nearest_orthogonal_map(l2_device):
    """Without the correction, its preconditioner turns the normal component into a bias."""
    target = randn(6, 10, device=l2_device) * torch.logspace(0, 1, 10, device=l2_device)
    left, _, right = torch.linalg.svd(target, full_matrices=False)
    layer = randomize_parameters(nn.Linear(10, 6, bias=False), seed=3).to(l2_device)
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
    make_orthogonal_constraint(layer).attach(optimizer)
    for _ in range(200):
        layer.weight.grad = layer.weight.detach() - target
        optimizer.step()
    torch.testing.assert_close(layer.weight.detach(), left @ right, atol=0.02, rtol=0)


def test_a_sampler_is_refused():
    layer = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="equality"):
        make_orthogonal_constraint(layer).attach(SGLD(layer.parameters(), 0.1, temperature=1.0))


@pytest.mark.gpu
def test_a_captured_step_equals_an_eager_one(cuda):
    def create_optimizer(parameters, lr):
        return torch.optim.Adam(parameters, lr, capturable=True)

    eager, captured = (Training(cuda, create_optimizer) for _ in range(2))
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        captured.train()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured.run_plain_step()
    for _ in range(3):
        graph.replay()
    torch.testing.assert_close(captured.model.state_dict(), eager.train(step_count=6))
