"""The update rules against torch.optim, and their traversal of memory."""

import itertools

import pytest
import torch
from support import (
    FLOATS,
    HALVES,
    LAYOUTS,
    assert_no_write_outside_view,
    assert_same,
    call_step_op,
    every_dtype,
    every_layout,
    every_optimizer,
    list_parameters,
    make_optimizer,
    make_parameters,
    make_torch_optimizer,
    randn,
    run_steps,
    sample_noise,
    set_gradients,
    take_snapshot,
    use_threads,
)
from torch import nn

from lipkern._backends.reference.noise import generate_normal

BOTH = (False, True)
SHARED = {"maximize": BOTH, "weight_decay": (0, 0.3)}
ADAM = {"betas": ((0.9, 0.999), (0.0, 0.5)), "eps": (1e-8, 0.1), "amsgrad": BOTH}
OPTIONS = {
    "Adam": {**ADAM, "decoupled_weight_decay": BOTH},
    "AdamW": ADAM,
    "RMSprop": {"alpha": (0.99, 0.7), "eps": (1e-8, 0.1), "momentum": (0, 0.8), "centered": BOTH},
    "Adadelta": {"rho": (0.9, 0.3), "eps": (1e-6, 0.1)},
    "SGD": {"momentum": (0, 0.8), "dampening": (0, 0.4), "nesterov": BOTH},
}


def make_option_groups(name, size, device, dtype):
    choices = OPTIONS[name] | SHARED
    groups = [dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())]
    groups = [g for g in groups if not g.get("nesterov") or (g["momentum"] and not g["dampening"])]
    params = make_parameters(*[(size,)] * len(groups), device=device, dtype=dtype)
    return [group | {"params": [param]} for group, param in zip(groups, params, strict=True)]


@every_optimizer
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_without_noise_every_option_is_torchs(device, name, dtype, error):
    actual = make_optimizer(name, make_option_groups(name, 37, device, dtype), lr=0.5, sigma=0)
    reference = make_torch_optimizer(name, make_option_groups(name, 37, "cpu", dtype), lr=0.5)
    starts = take_snapshot(*list_parameters(reference))
    for actual_param, other, start in zip(
        run_steps(actual, 4), run_steps(reference, 4), starts, strict=True
    ):
        change = other - start
        allowed = error * (change.abs().max() + 0.05).item()
        assert change.abs().max() > 100 * allowed
        torch.testing.assert_close(actual_param.cpu() - start, change, rtol=0, atol=allowed)
        assert actual.state[actual_param].keys() == reference.state[other].keys() | {"step"}
        assert actual.state[actual_param]["step"] == 4
        for key in reference.state[other].keys() - {"step"}:
            state = reference.state[other][key]
            allowed = error * state.abs().max().item()
            torch.testing.assert_close(
                actual.state[actual_param][key].cpu(), state, rtol=0, atol=allowed
            )


def compute_preconditioner(name, group, before, after):
    """P, from the state of torch's optimiser around the step."""
    if name == "SGD":
        return 1.0
    if name == "Adadelta":
        eps = group["eps"]
        return ((before.get("acc_delta", 0) + eps) / (after["square_avg"] + eps)).sqrt()
    if name == "RMSprop":
        square = after["square_avg"] - after.get("grad_avg", 0) ** 2
    else:
        square = after["max_exp_avg_sq" if group["amsgrad"] else "exp_avg_sq"]
        square = square / (1 - group["betas"][1] ** after["step"].item())
    return 1 / (square.sqrt() + max(group["eps"], 1e-3))


@every_optimizer
def test_noise_is_torchs_update_plus_preconditioned_xi(device, name):
    groups = [make_option_groups(name, 19, d, torch.float64) for d in (device, "cpu")]
    actual = make_optimizer(name, groups[0], lr=0.04, sigma=0.3, noise_eps=1e-3)
    reference = make_torch_optimizer(name, groups[1], lr=0.04)
    pairs = list(zip(list_parameters(actual), list_parameters(reference), strict=True))
    for step in (1, 2, 3):
        initial_values = take_snapshot(*[reference.state[other] for _, other in pairs])
        for optimizer in (actual, reference):
            set_gradients(list_parameters(optimizer), step)
            for param in list_parameters(optimizer):
                param.grad[:3] = 0  # These get no noise, unless weight decay gives them a gradient.
                param.grad[3:6] = 1e-12  # Here noise_eps alone bounds the noise.
            optimizer.step()
        for i, (actual_param, other) in enumerate(pairs):
            size = compute_preconditioner(
                name, reference.param_groups[i], initial_values[i], reference.state[other]
            )
            if name == "Adadelta":  # Its average of the updates includes the noise's variance.
                share = 1 - reference.param_groups[i]["rho"]
                reference.state[other]["acc_delta"] += share * 0.3**2 * 0.04 * size
            for key in {"exp_avg_sq", "square_avg"} & reference.state[other].keys():
                size = size * (reference.state[other][key] != 0)
            xi = generate_normal(7, i, step, range(19), torch.device("cpu")).double()
            expected = 0.3 * (0.04 * size) ** 0.5 * xi
            torch.testing.assert_close(actual_param.cpu() - other, expected, rtol=1e-5, atol=1e-5)
            other.data.copy_(actual_param)


@every_optimizer
@every_dtype
def test_every_length_agrees_with_the_reference(device, use_backend, name, dtype):
    shapes = [(n,) for n in (1, 3, 4, 15, 16, 17, 255, 257, 2047, 2053)] + [()]
    actual = run_steps(
        make_optimizer(name, make_parameters(*shapes, device=device, dtype=dtype)), 1
    )
    use_backend("reference")
    expected = run_steps(make_optimizer(name, make_parameters(*shapes, dtype=dtype)), 1)
    actual, expected = (torch.cat([x.cpu().flatten() for x in xs]) for xs in (actual, expected))
    if dtype in HALVES:  # The same dither, so only a value at a threshold may round otherwise.
        assert (actual != expected).float().mean() < 0.005
    torch.testing.assert_close(actual, expected, rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)


@every_layout
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_layouts_get_the_update_of_contiguous_copies(device, layout, dtype):
    values, grad = (randn(5, 6, 3, 7, seed=i, device=device, dtype=dtype) for i in (0, 1))
    plain = nn.Parameter(values.clone())
    params = [plain] + [nn.Parameter(layout(values)) for _ in LAYOUTS]
    for param, grad_layout in zip(params, [torch.clone, *LAYOUTS.values()], strict=True):
        param.grad = grad_layout(grad)
    optimizer = make_optimizer("Adam", params, sigma=0)
    for _ in range(2):
        optimizer.step()
    assert not torch.equal(plain, values)
    for param in params[1:]:
        assert_same([param, optimizer.state[param]], [plain, optimizer.state[plain]])
        assert_same(param.grad, grad)
        assert_no_write_outside_view(param)


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_noise_follows_memory_order(device, layout, dtype):
    param = nn.Parameter(layout(torch.zeros(5, 6, 3, 7, device=device, dtype=dtype)))
    param.grad = param.new_zeros(()).expand(param.shape)
    make_optimizer("SGD", [param], lr=1, sigma=1, momentum=0).step()
    in_memory = param.permute(sorted(range(4), key=param.stride, reverse=True)).flatten()
    assert_same(in_memory, sample_noise(param.numel(), device, dtype, seed=7))
    assert_no_write_outside_view(param)


def test_a_layout_may_change_between_steps(device):
    moved, plain = (
        make_optimizer("Adam", make_parameters((4, 3, 2, 2), device=device), sigma=0) for _ in "ab"
    )
    (param,) = run_steps(moved, [0])
    param.data = LAYOUTS["channels_last"](param.data)
    assert_same(run_steps(moved, [1, 2]), run_steps(plain, 3))


def test_empty_and_tiny_tensors_among_thousands(device):
    sizes = [(0, 1, 5, 0, 0, 2, 1, 19)[i % 8] for i in range(2100)]
    buffer = torch.zeros(sum(sizes) + len(sizes), device=device)
    params = [nn.Parameter(part[1:]) for part in buffer.split([size + 1 for size in sizes])]
    for i, param in enumerate(params):
        param.grad = torch.full_like(param, i + 1)
    optimizer = make_optimizer("SGD", params, lr=1, sigma=0)
    optimizer.step()
    expected = [x for i, size in enumerate(sizes) for x in [0] + [-i - 1] * size]
    assert buffer.tolist() == expected
    assert {optimizer.state[param]["step"].item() for param in params} == {1}


def test_each_of_hundreds_of_tensors_has_its_own_noise(device):
    params = [nn.Parameter(torch.zeros(6, device=device)) for _ in range(400)]
    set_gradients(params, scale=0)
    make_optimizer("SGD", params, lr=1, sigma=1).step()
    for index in (0, 1, 191, 192, 193, 383, 384, 399):  # CUDA prepares 192 at a launch.
        assert_same(params[index], sample_noise(6, device, seed=7, index=index))


def test_parameters_that_share_memory_step_sequentially(device):
    results = []
    for make in (
        lambda p: make_optimizer("SGD", p, sigma=0),
        lambda p: make_torch_optimizer("SGD", p),
    ):
        buffer = randn(9000, device=device)
        run_steps(make([nn.Parameter(part) for part in (buffer, buffer, buffer[100:5000])]), 2)
        results.append(buffer)
    torch.testing.assert_close(*results)


@every_dtype
@pytest.mark.parametrize("start", [0, 2**32 - 1001, 2**34 - 2050])
def test_shards_equal_the_whole_bit_for_bit(device, dtype, start):
    def run_one_step(cuts):
        param, grad = (randn(4500, seed=i, device=device, dtype=dtype) for i in (0, 1))
        states = torch.ones(2, 4500, device=device, dtype=torch.promote_types(dtype, torch.float32))
        for low, high in itertools.pairwise([0, *cuts, 4500]):
            parts = param[low:high], grad[low:high], states[:, low:high].unbind()
            call_step_op(*parts, rule="adam", offset=start + low, step=3, lr=0.1)
        return param, states

    assert_same(run_one_step([1, 3, 3, 258, 1001, 2051, 4499]), run_one_step([]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_thread_count_changes_nothing(device, dtype):
    results = []
    for count in (1, 2, 5):
        params = make_parameters((30_001,), (7,), (90, 101), device=device, dtype=dtype)
        with use_threads(count):
            results.append(run_steps(make_optimizer("Adam", params), 1))
    assert_same(results[1:], results[:1] * 2)


@every_optimizer
def test_a_non_finite_gradient_corrupts_only_its_own_element(device, name):
    params, clean = (make_parameters((40,), device=device) for _ in range(2))
    set_gradients(params)
    params[0].grad[[3, 38]] = torch.tensor([torch.nan, torch.inf], device=device)
    make_optimizer(name, params).step()
    finite = params[0].isfinite()
    assert (~finite).nonzero().flatten().tolist() == [3, 38]
    assert_same(params[0][finite], run_steps(make_optimizer(name, clean), 1)[0][finite])


def test_centred_rmsprop_stays_finite_with_a_constant_gradient(device):
    (param,) = make_parameters((64,), device=device)
    param.grad = randn(64, seed=1, device=device)
    optimizer = make_optimizer("RMSprop", [param], alpha=0.3, eps=1e-3)
    for _ in range(25):
        optimizer.step()
    assert param.isfinite().all()
