"""`lipkern.nn.spectral_norm` against torch's parametrisation."""

import copy
import io
import pickle
import threading

import emulation
import pytest
import torch
from support import LAYOUTS, assert_same, every_dtype, every_layout, randn, use_threads
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from lipkern import _C, Constraint
from lipkern.nn import remove_spectral_norm, spectral_norm

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.ConvTranspose1d, nn.ConvTranspose2d)


class Critic(nn.Module):
    """`shared` is read twice in a forward pass, and `spare` only on request."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 10, 3, padding=1),
            nn.BatchNorm2d(10),
            nn.Tanh(),
            nn.ConvTranspose2d(10, 6, 2, groups=2),
            nn.Flatten(),
            nn.Linear(150, 9),
        )
        self.shared, self.spare = nn.Linear(9, 9), nn.Linear(9, 9)
        self.head = nn.Linear(9, 1)

    def forward(self, x, uses_spare=False):
        x = self.shared(self.shared(self.body(x)).tanh())
        return self.head(self.spare(x) if uses_spare else x.tanh())


def apply_torchs(model, apply=parametrizations.spectral_norm, **options):
    for module in list(model.modules()):
        if isinstance(module, LAYERS):
            apply(module, **options)
    return model


def make_pair(device="cpu", dtype=torch.float64, create=Critic, **options):
    """lipkern's model and torch's, from the same seed."""
    models = []
    for apply in (spectral_norm, apply_torchs):
        torch.manual_seed(0)
        models.append(apply(create().to(device, dtype), **options))
    return models


def make_input(model, seed=0):
    like = next(model.parameters())
    return randn(2, 3, 4, 4, seed=seed, device=like.device, dtype=like.dtype)


def assert_same_behaviour(models, run, **tolerances):
    """`run` returns outputs. Also compares the gradients, and the state with u and v."""
    results = [
        (run(model), [p.grad for p in model.parameters()], model.state_dict()) for model in models
    ]
    torch.testing.assert_close(*results, **tolerances)


def train(model, step_count=3, **arguments):
    optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
    for seed in range(step_count):
        optimizer.zero_grad()
        outputs.append(model(make_input(model, seed), **arguments))
        outputs[-1].square().sum().backward()
        optimizer.step()
    return outputs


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


def run_interrupted(model):
    for error in (ValueError, KeyboardInterrupt):

        def interrupt(*_, error=error):
            raise error

        with model.body[3].register_forward_pre_hook(interrupt), pytest.raises(error):
            model(make_input(model))
    return train(model, 2)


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
    "interrupted": run_interrupted,
    "write": run_with_a_write_inside_forward,
    "functional": run_functional_call,
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_it_behaves_as_torchs(device, scenario):
    assert_same_behaviour(make_pair(device), SCENARIOS[scenario])


@pytest.mark.parametrize("options", [{"n_power_iterations": 3}, {"dim": -1}, {"eps": 5.0}], ids=str)
def test_torchs_options(device, options):
    assert_same_behaviour(make_pair(device, **options), run_two_forward_passes)


def assert_layers_match(layers, device, dtype, layout=torch.clone, tolerance=1e-5):
    """Each normalised weight and its gradient, against torch's in float64."""

    class Weights(nn.ModuleList):
        def forward(self):
            return [layer.weight for layer in self]

    torch.manual_seed(0)
    oracle = apply_torchs(copy.deepcopy(Weights(layers))).double()
    # torch initialises u and v with its own products, whose rounding depends on the thread count.
    with use_threads(1):
        model = spectral_norm(Weights(layers)).to(device, dtype)
    for name, param in model.named_parameters():
        if "original" in name:
            param.data = layout(randn(*param.shape, device=device, dtype=dtype))
    oracle.load_state_dict(model.state_dict())
    for is_training in (True, False):
        results = []
        for each in (oracle, model):
            weights = each.train(is_training)()
            grads = [(w.detach() + randn(*w.shape, seed=1, dtype=dtype).to(w)) for w in weights]
            originals = [layer.parametrizations.weight.original for layer in each]
            results.append([*weights, *torch.autograd.grad(weights, originals, grads)])
            results[-1] += each.buffers()
        for expected, actual in zip(*results, strict=True):
            assert (actual.cpu() - expected).norm() <= tolerance * expected.norm()
    return results[1]


def make_small_layers():
    return [
        nn.Linear(37, 21),
        nn.Linear(1, 5),
        nn.Conv2d(5, 6, 3),
        nn.ConvTranspose2d(7, 9, (2, 5)),
        nn.ConvTranspose1d(3, 1, 4),
    ]


@every_dtype
def test_every_dtype(device, dtype):
    tolerance = {4: 1e-5, 8: 1e-12}.get(dtype.itemsize, 2 * torch.finfo(dtype).eps)
    if dtype.itemsize == 2 and _C.get_cpu_backend() == "reference":
        tolerance *= 4  # torch's own rounds each intermediate result.
    assert_layers_match(make_small_layers(), device, dtype, tolerance=tolerance)


@every_layout
def test_every_layout(device, layout):
    assert_layers_match(make_small_layers(), device, torch.float32, layout)


def test_large_layers_and_many_layers(device):
    def run():
        torch.manual_seed(0)
        layers = [nn.Linear(2100, 70), nn.Linear(3, 700), nn.ConvTranspose1d(40, 60, 59)]
        layers += [nn.Linear(2, 3) for _ in range(65)]
        return assert_layers_match(layers, device, torch.float32, LAYOUTS["contiguous"])

    with use_threads(3):
        results = run()
    if _C.get_cpu_backend() not in ("reference", "emulated"):
        with use_threads(1):
            assert_same(run(), results)


@pytest.mark.extended
def test_launches_do_not_grow_with_the_layers(use_backend):
    use_backend("emulated")
    model = spectral_norm(nn.Sequential(*(nn.Linear(3, 3) for _ in range(20))))
    before = emulation.get_launch_count()
    model(randn(2, 3)).sum().backward()
    assert emulation.get_launch_count() - before == 7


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


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(use_reentrant):
    def run(model):
        forward = model.eval().body.forward
        model.body.forward = lambda x: checkpoint(
            forward, x.requires_grad_(), use_reentrant=use_reentrant
        )
        return train(model)

    assert_same_behaviour(make_pair(), run)
    model = make_pair()[0]
    checkpoint(
        model, make_input(model).requires_grad_(), use_reentrant=use_reentrant
    ).sum().backward()
    assert model.head.parametrizations.weight.original.grad.abs().sum() > 0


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


@pytest.mark.extended
def test_a_deep_copy_is_still_batched(use_backend):
    models = make_pair()
    assert_same_behaviour(models, train)
    use_backend("emulated")
    body, before = copy.deepcopy(models[0].body), emulation.get_launch_count()
    body(make_input(body))
    assert emulation.get_launch_count() - before == 5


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
    assert "Batched" in repr(adopted.head)
    assert_same_behaviour([adopted, torchs], train)


def test_layers_selects_modules_and_classes():
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 3), nn.Linear(3, 3), nn.LayerNorm(3))

    def list_normalized(model):
        return [i for i, layer in enumerate(model) if parametrize.is_parametrized(layer)]

    assert list_normalized(spectral_norm(copy.deepcopy(model))) == [1, 2]
    assert list_normalized(spectral_norm(model, layers=[nn.Embedding, model[2]])) == [0, 2]
    assert spectral_norm(model[3]).weight.norm().item() == pytest.approx(1)
    model(torch.tensor([1])).sum().backward()


@pytest.mark.parametrize("leave_parametrized", [False, True])
def test_removal_leaves_a_plain_model(leave_parametrized):
    model, torchs = make_pair()
    train(model), train(torchs)
    parameters = set(model.parameters())
    with pytest.raises(ValueError, match=r"lipkern\.nn\.remove_spectral_norm\(model\)"):
        Constraint(model, 1.0, 1)
    remove_spectral_norm(model, leave_parametrized)
    head = torchs.eval().head
    expected = head.weight if leave_parametrized else head.parametrizations.weight.original
    torch.testing.assert_close(model.head.weight, expected)
    assert set(model.parameters()) == parameters
    assert b"lipkern" not in pickle.dumps(model)
    Constraint(model, 1.0, 1).project()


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


def test_a_large_results_memory_is_reused_only_once_nothing_refers_to_it():
    def create():
        return nn.Sequential(nn.Linear(300, 300), nn.Linear(300, 300))

    def run(model):
        retained = [model[0].weight[1:].detach(), model[0].weight, model[1].weight.detach().numpy()]
        for _ in range(2):
            sum(model(randn(2, 300, seed=i).double()).square().sum() for i in range(3)).backward()
        return retained

    models = make_pair(create=create)
    assert_same_behaviour(models, run)
    models[0].zero_grad()
    address, other = models[0][0].weight.data_ptr(), torch.empty(300, 300, dtype=torch.float64)
    assert models[0][0].weight.data_ptr() == address != other.data_ptr()
