"""Gradients of the absolute-sum norms, and what autograd learns of writes in place."""

import copy
import math
import weakref

import pytest
import torch
from hypothesis import given, settings
from oracles import layers, randomize_parameters
from support import (
    INF,
    LAYOUTS,
    absolute_sums,
    assert_same,
    every_half,
    every_layout,
    every_p,
    make_constrained_training,
    make_input_batch,
    make_optimizer,
    make_small_model,
    randn,
    set_gradients,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import lipkern
from lipkern import Constraint, operator_norm, operator_norms, project_


def assert_gradcheck(modules, p, sizes, fast=True):
    modules = [copy.deepcopy(module).double() for module in modules]
    weights = [module._parameters.pop("weight") for module in modules]

    def norms(*weights):
        for module, weight in zip(modules, weights, strict=True):
            module.weight = weight.clone()
        return operator_norms(modules, p, input_sizes=sizes)

    assert torch.autograd.gradcheck(norms, weights, fast_mode=fast)
    assert torch.autograd.gradgradcheck(norms, weights, fast_mode=True)


@absolute_sums
@settings(max_examples=30)
@given(case=layers())
def test_gradcheck_on_random_layers(p, case):
    assert_gradcheck([case[0]], p, [case[1]])


@absolute_sums
def test_gradcheck_of_a_batch_on_every_back_end(device, p):
    modules = [
        nn.Linear(4, 3),
        nn.BatchNorm1d(4),
        nn.Conv1d(2, 4, 3, stride=2, padding=2, padding_mode="replicate", groups=2),
        nn.ConvTranspose1d(2, 2, 3, stride=2),
    ]
    modules[1].running_var.copy_(randn(4).square())
    assert_gradcheck([randomize_parameters(m).to(device) for m in modules], p, None, fast=False)


@absolute_sums
@every_layout
def test_gradients_are_those_of_torchs_matrix_norm_ties_included(device, p, layout):
    for values in (randn(20, 30), torch.ones(3, 4), torch.eye(3), torch.zeros(2, 2)):
        weight = layout(values.to(device)).requires_grad_()
        actual = torch.autograd.grad(3 * operator_norm(weight, p), weight)
        expected = torch.autograd.grad(3 * torch.linalg.matrix_norm(weight, p), weight)
        torch.testing.assert_close(actual, expected)


@every_half
def test_16_bit_weights_get_16_bit_gradients(device, dtype):
    weight = torch.tensor([[1, -2], [0, 1]], device=device, dtype=dtype, requires_grad=True)
    operator_norm(weight, INF).backward()
    assert_same(weight.grad, weight.new_tensor([[1, -1], [0, 0]]))


def test_a_batch_norms_gradient_uses_the_variance_that_its_norm_did():
    layer = randomize_parameters(nn.BatchNorm1d(5))
    expected = torch.autograd.grad(operator_norm(layer, 1), layer.weight)
    penalty = operator_norm(layer, 1)
    layer(10 * randn(8, 5))
    assert_same(torch.autograd.grad(penalty, layer.weight), expected)


@every_p
def test_forward_mode_is_rejected_rather_than_zero(p):
    weight = randn(3, 4)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda w: operator_norm(w, p), (weight,), (weight,))
    _, tangent = torch.func.jvp(lambda x: x * operator_norm(weight, p), (weight,), (weight,))
    assert_same(tangent, weight * operator_norm(weight, p))


@every_p
def test_two_forward_passes_then_one_backward(p):
    (model, optimizer, _), plain = make_constrained_training(p), make_small_model()
    for _ in range(2):
        plain.load_state_dict(model.state_dict())
        for each in (model, plain):
            each.zero_grad()
            (each(make_input_batch()).sum() + each(-make_input_batch()).square().sum()).backward()
        assert_same([x.grad for x in model.parameters()], [x.grad for x in plain.parameters()])
        optimizer.step()


WRITERS = {
    "step": lambda layer: make_optimizer("Adam", layer.parameters()).step(),
    "project_": lambda layer: project_(layer, 0.1, 1),
    "project_ in l2": lambda layer: project_(layer, 0.1, 2),
    "constraint": lambda layer: Constraint(layer, 0.1, INF).project(),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_a_write_between_forward_and_backward_is_autograds_usual_error(device, write, layout):
    layer = randomize_parameters(nn.Linear(4, 4)).to(device)
    layer.weight.data = LAYOUTS[layout](layer.weight.data)
    set_gradients(layer.parameters())
    loss = layer(randn(2, 4, device=device).requires_grad_()).sum()
    write(layer)
    assert layer.weight.is_leaf
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_p
def test_torch_func_gives_torchs_matrix_norm(p):
    weights = randn(3, 2, 6, 5, dtype=torch.float64)
    func = torch.func

    def apply_transforms(norm):
        return [
            func.grad(norm)(weights[0, 0]),
            func.jacrev(norm)(weights[0, 0]),
            func.vmap(func.vmap(norm))(weights),
            func.vmap(norm, in_dims=2)(weights[0]),
            func.vmap(func.grad(norm))(weights[0]),
            func.grad(lambda batch: func.vmap(norm)(batch).square().sum())(weights[0]),
        ]

    actual = apply_transforms(lambda weight: operator_norm(weight, p))
    torch.testing.assert_close(actual, apply_transforms(lambda w: torch.linalg.matrix_norm(w, p)))


@every_p
def test_torch_func_differentiates_a_models_penalty(p):
    model = make_small_model()

    class Penalty(nn.Sequential):
        def forward(self):
            return operator_norms(self, p, input_sizes=[(6, 6), None, None]).square().sum()

    penalty = Penalty(model[0], model[1], model[5])
    weights = {k: v for k, v in penalty.named_parameters() if k.endswith("weight")}
    actual = torch.func.grad(lambda w: torch.func.functional_call(penalty, w, ()))(weights)
    expected = torch.autograd.grad(penalty(), list(weights.values()))
    torch.testing.assert_close(tuple(actual.values()), expected)


def test_torch_func_rejects_a_second_derivative_in_l2():
    first = torch.func.grad(lambda weight: operator_norm(weight, 2))
    with pytest.raises(NotImplementedError, match="only once"):
        torch.func.grad(lambda weight: first(weight).sum())(randn(3, 4))


@every_p
def test_vmap_of_the_projection(p):
    weights, expected = randn(3, 4, 5), randn(3, 4, 5)
    norms = torch.func.vmap(lambda weight: project_(weight, 1.0, p))(weights)
    assert_same([norms, weights], [torch.stack([project_(w, 1.0, p) for w in expected]), expected])


@settings(max_examples=20)
@pytest.mark.parametrize("p", [(2, INF), (1, 2), "fro"], ids=str)
@given(case=layers())
def test_gradcheck_of_the_norms_of_squares(p, case):
    module = copy.deepcopy(case[0]).double()
    weight = module._parameters.pop("weight")

    def compute_norm(weight):
        module.weight = weight.clone()
        return operator_norm(module, p)

    assert torch.autograd.gradcheck(compute_norm, [weight], fast_mode=True)


def test_the_unit_norm_under_torch_func_and_its_second_derivative():
    weight = randn(4, 3).requires_grad_()
    (expected,) = torch.autograd.grad(weight.norm(dim=1).max(), weight)
    torch.testing.assert_close(
        torch.func.grad(lambda w: operator_norm(w, (2, INF)))(weight), expected
    )
    (first,) = torch.autograd.grad(operator_norm(weight, (2, INF)), weight, create_graph=True)
    with pytest.raises(NotImplementedError, match="only once"):
        first.sum().backward()


@pytest.mark.parametrize("p", [1, 2, (2, math.inf)], ids=str)
def test_a_norm_can_be_checkpointed_and_releases_a_computed_weight(p):
    weight = torch.arange(6.0).view(2, 3).requires_grad_()
    norm = checkpoint(lambda: lipkern.operator_norm(weight * 2, p), use_reentrant=False)
    (actual,) = torch.autograd.grad(norm, weight)
    norm = lipkern.operator_norm(computed := weight * 2, p)
    reference = weakref.ref(computed)
    del computed
    torch.testing.assert_close(actual, torch.autograd.grad(norm, weight)[0])
    assert reference() is None
