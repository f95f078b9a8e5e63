"""`lipkern.nn.spectral_norm` against torch's parametrisation."""

import copy
import io
import pickle
import threading

import pytest
import torch
from spectral_norm_support import (
    Critic,
    apply_torchs,
    assert_same_behaviour,
    make_input,
    make_pair,
    train,
)
from support import randn
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from lipkern.nn import remove_spectral_norm, spectral_norm


def run_two_forward_passes(model):
    real, fake = model(make_input(model)), model(make_input(model, 1), uses_spare=True)
    (real - fake).sum().backward()
    return real, fake


def run_gradient_penalty(model):
    x = make_input(model).requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    gradient.square().sum().backward()
    return gradient


def run_hessian_product(model):
    weights = [p for name, p in model.named_parameters() if "original" in name]
    loss = model(make_input(model), uses_spare=True).square().sum()
    gradients = torch.autograd.grad(loss, weights, create_graph=True)
    sum(gradient.square().sum() for gradient in gradients).backward()
    return gradients


def run_modes(model):
    outputs = train(model.eval(), 2)
    model.train().body[0].eval()
    with torch.no_grad():
        outputs.append(model(make_input(model)))
    with torch.inference_mode():
        outputs.append(model(make_input(model)))
    return outputs + train(model, 1)


def run_submodules(model):
    outputs = [model.body(make_input(model)), model.body[0](make_input(model)), model.head.weight]
    sum(output.sum() for output in outputs).backward()
    return outputs + train(model, 1)


def run_frozen(model):
    model.body[3].requires_grad_(False)
    seen = []
    model.body[3].parametrizations.weight.register_forward_hook(lambda *x: seen.append(x[2]))
    outputs = train(model, 1)
    assert not seen[0].requires_grad
    return outputs


def run_cached(model):
    with parametrize.cached():
        outputs = run_two_forward_passes(model)
    return outputs, train(model, 2)


def run_interrupted(model, error=KeyboardInterrupt):
    """Loads a checkpoint after a forward pass that stopped at its second layer."""

    def interrupt(*_):
        raise error

    state = make_pair()[1].state_dict()
    state = {key: value.flip(-1) if key.endswith("_v") else value for key, value in state.items()}
    with model.body[3].register_forward_pre_hook(interrupt), pytest.raises(error):
        model(make_input(model))
    model.load_state_dict(state)
    return train(model, 2)


def run_with_a_target_network(model):
    """The forward pass updates a later layer through `.data`, which bumps no version counter."""

    def update_target(*_):
        weight = model.head.parametrizations.weight.original
        weight.data.lerp_(model.spare.parametrizations.weight.original[:1].data, 0.5)

    model.body.register_forward_hook(update_target)
    return train(model, 2)


def run_checkpointed(model, use_reentrant):
    forward = model.body.forward
    model.body.forward = lambda x: checkpoint(
        forward, x.requires_grad_(), use_reentrant=use_reentrant
    )
    return train(model, 2), train(model.eval(), 1)


def run_with_a_write_inside_forward(model):
    def write(*_):
        with torch.no_grad():
            model.head.parametrizations.weight.original.add_(1)

    model.body.register_forward_hook(write)
    return train(model, 2)


def run_functional_call(model):
    values = {name: (2 * p + 1).detach().requires_grad_() for name, p in model.named_parameters()}

    def compute_loss(values):
        return torch.func.functional_call(model, values, make_input(model)).sum()

    compute_loss(values).backward()
    model.eval()
    return [value.grad for value in values.values()], torch.func.grad(compute_loss)(values)


def run_vmap(model):
    """Batches the weights, and then only the gradients of a fused forward pass."""
    head, x = model.eval().head, randn(2, 9).to(make_input(model))
    weight = head.parametrizations.weight.original

    def call_head(value):
        return torch.func.functional_call(head, {"parametrizations.weight.original": value}, x)

    outputs = torch.vmap(call_head)(torch.stack([weight, weight + 0.1]))
    return outputs, torch.autograd.grad(head(x), weight, outputs, is_grads_batched=True)


def run_with_gradient_hooks(model):
    for param in (*model.spare.parameters(), *model.head.parameters()):
        param.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    return train(model, 2)


SCENARIOS = {
    "training": train,
    "two forward passes": run_two_forward_passes,
    "an unused layer is used": lambda model: train(model) + train(model, uses_spare=True),
    "gradient penalty": run_gradient_penalty,
    "Hessian": run_hessian_product,
    "Hessian in eval mode": lambda model: run_hessian_product(model.eval()),
    "hooks": run_with_gradient_hooks,
    "modes": run_modes,
    "submodules": run_submodules,
    "frozen": run_frozen,
    "cached": run_cached,
    "load after an interruption": run_interrupted,
    "load after an error": lambda model: run_interrupted(model, ValueError),
    "target network": run_with_a_target_network,
    "checkpoint": lambda model: run_checkpointed(model, use_reentrant=False),
    "reentrant checkpoint": lambda model: run_checkpointed(model, use_reentrant=True),
    "vmap": run_vmap,
    "write": run_with_a_write_inside_forward,
    "functional": run_functional_call,
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_behaves_as_torchs(device, scenario):
    assert_same_behaviour(make_pair(device), SCENARIOS[scenario])


@pytest.mark.parametrize("options", [{"n_power_iterations": 3}, {"dim": -1}, {"eps": 5.0}], ids=str)
def test_torchs_options(device, options):
    assert_same_behaviour(make_pair(device, **options), run_two_forward_passes)


def test_mixed_dtypes_and_other_parametrisations():
    def create():
        model = Critic()
        parametrizations.weight_norm(model.head)
        model.spare.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        model.spare.register_forward_hook(lambda *x: x[2].double())
        return model

    models = make_pair(create=create)
    for model in models:
        model.spare.float()
    assert_same_behaviour(models, lambda m: train(m, uses_spare=True), rtol=1e-4, atol=1e-5)


def test_autocast(device):
    def run(model):
        with torch.autocast(device.type, torch.bfloat16):
            output, weight = model(make_input(model)), model.head.weight
        output.sum().backward()
        return output, weight

    # About one bfloat16 epsilon, 0.8%, for each of the six products in a forward pass.
    assert_same_behaviour(make_pair(device, torch.float32), run, rtol=0.05, atol=0.05)


def test_heads_are_differentiated_separately():
    class Heads(nn.ModuleList):
        def forward(self, x):
            return [head(x).sum() for head in self]

    def run(model):
        for loss in model(randn(2, 3).double()):
            loss.backward()

    assert_same_behaviour(make_pair(create=lambda: Heads([nn.Linear(3, 3), nn.Linear(3, 2)])), run)


def test_gradients_on_a_multiprocessing_queue_keep_their_values():
    """The queue moves each tensor to shared memory, where the sender could still overwrite it."""

    def run(layer):
        queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
        for seed in range(4):
            layer.zero_grad()
            layer(randn(2, 512, seed=seed).double()).square().sum().backward()
            queue.put(layer.parametrizations.weight.original.grad)
        return [queue.get() for _ in range(4)]

    assert_same_behaviour(make_pair(create=lambda: nn.Linear(512, 256)), run)


@pytest.mark.parametrize(
    "compute_output",
    [lambda layer: layer(torch.tensor([1, 3])), lambda layer: layer.weight.sgn()],
    ids=["sparse", "zero"],
)
def test_a_gradient_without_dense_memory(compute_output):
    layers = []
    for apply in (spectral_norm, parametrizations.spectral_norm):
        torch.manual_seed(0)
        layers.append(apply(nn.Embedding(5, 3, sparse=True)))
    assert_same_behaviour(layers, lambda layer: compute_output(layer).sum().backward())


def test_a_read_in_training_mode_counts_as_a_write_to_the_vectors():
    layer = spectral_norm(nn.Linear(3, 3))
    loss = layer.bias @ layer.parametrizations.weight[0]._u
    layer(randn(2, 3))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_between_forward_and_backward_raises():
    model = spectral_norm(nn.Linear(3, 3))
    loss = model.weight.sum()
    nn.init.ones_(model.parametrizations.weight.original)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("part", ["model", "submodule"])
def test_compilation(part):
    def run(model):
        torch.compiler.reset()
        (model if part == "model" else model.body).compile(backend="aot_eager", fullgraph=True)
        return train(model, 2)

    ours, torchs = make_pair()
    assert_same_behaviour([ours, torchs], lambda m: run(m) if m is ours else train(m, 2))


def test_threads_share_a_model_in_eval_mode():
    model, torchs = (each.eval() for each in make_pair())
    barrier, outputs = threading.Barrier(2, timeout=60), []
    model.body.register_forward_hook(lambda _, inputs, output: output + 0 * barrier.wait())
    threads = [
        threading.Thread(target=lambda: outputs.append(model(make_input(model)))) for _ in range(2)
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    torch.testing.assert_close(outputs, [torchs(make_input(model))] * 2)


def test_a_deep_copy_is_independent():
    models = make_pair()
    copies = copy.deepcopy(models)
    assert_same_behaviour(copies, train)
    assert_same_behaviour(models, train)
    remove_spectral_norm(copies[0])
    assert_same_behaviour(models, train)


@pytest.mark.parametrize("apply", [parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_checkpoints_of_both_versions_load_and_the_newer_is_written(apply):
    source = apply_torchs(Critic().double(), apply)
    train(source)
    torch.save(source.state_dict(), file := io.BytesIO())
    ours, torchs = make_pair()
    ours = copy.deepcopy(ours)
    ours.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    stored = pickle.dumps(ours.state_dict())
    assert b"lipkern" not in stored
    torchs.load_state_dict(pickle.loads(stored))
    outputs = [each.eval()(make_input(ours), uses_spare=True) for each in (ours, torchs, source)]
    torch.testing.assert_close(outputs[:2], [outputs[2]] * 2)


def test_layers_with_torchs_parametrisation_are_adopted():
    torchs = make_pair()[1]
    adopted = spectral_norm(spectral_norm(copy.deepcopy(torchs)), layers=())
    assert "Fused" in repr(adopted.head)
    assert_same_behaviour([adopted, torchs], train)


def test_layers_selects_modules_and_classes():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.LayerNorm(3))

    def list_normalized(model):
        return [i for i, layer in enumerate(model) if parametrize.is_parametrized(layer)]

    assert list_normalized(spectral_norm(copy.deepcopy(model))) == [1, 2]
    assert list_normalized(spectral_norm(model, layers=[nn.Embedding, model[2]])) == [0, 2]
    assert spectral_norm(model[3]).weight.norm().item() == pytest.approx(1)
    model(torch.tensor([1])).sum().backward()


@pytest.mark.parametrize(
    ("create", "options", "error", "message"),
    [
        (nn.ReLU, {"layers": [nn.ReLU]}, ValueError, "'1' has no parameter or buffer 'weight'"),
        (nn.ReLU, {"layers": [nn.Linear(2, 2)]}, ValueError, "not a module of the model"),
        (nn.ReLU, {"name": "wieght"}, ValueError, "no layer with a 'wieght'"),
        (nn.ReLU, {"n_power_iterations": 0}, ValueError, "n_power_iterations"),
        (nn.ReLU, {"eps": -1.0}, ValueError, "eps"),
        (lambda: nn.Linear(2, 2), {"dim": 2}, IndexError, "does not fit layer '1'"),
        (lambda: nn.LazyLinear(2), {}, ValueError, "'1' is still lazy"),
        (lambda: nn.utils.spectral_norm(nn.Linear(2, 2)), {}, ValueError, "computed by a hook"),
    ],
)
def test_bad_input_is_refused_before_any_layer_changes(create, options, error, message):
    model = nn.Sequential(nn.Conv1d(2, 2, 2), create())
    with pytest.raises(error, match=message):
        spectral_norm(model, **options)
    assert not parametrize.is_parametrized(model[0])
