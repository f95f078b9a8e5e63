"""16-bit parameters, autocast and GradScaler."""

import io
import math

import pytest
import torch
from oracles import compute_true_norm
from support import (
    FLOATS,
    HALVES,
    INF,
    LAYOUTS,
    absolute_sums,
    assert_norms_at_cap,
    assert_same,
    assert_unchanged,
    best_backends,
    call_step_op,
    every_half,
    every_optimizer,
    every_p,
    make_constrained_training,
    make_input_batch,
    make_optimizer,
    make_parameters,
    make_small_model,
    randn,
    run_steps,
    set_gradients,
    take_snapshot,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_


def make_all_values(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(device)


@every_half
def test_all_65536_values_are_read_and_written_exactly(device, dtype):
    values = make_all_values(dtype, device)
    momentum = torch.zeros(2**16, device=device)
    call_step_op(torch.zeros_like(values), values, [momentum], sigma=0)
    assert_same(momentum, values.float())
    assert_same(call_step_op(values.clone(), torch.zeros_like(values), sigma=0), values)


@every_half
def test_scaling_rounds_all_65536_values_toward_zero(device, dtype):
    values = make_all_values(dtype, device)
    scaled = values.clone()
    torch.ops.lipkern.scale_([scaled], torch.tensor([7.0], device=device), [5.0], None, None)
    values, scaled = values.cpu().double(), scaled.cpu().double()
    finite = values.isfinite()
    assert_same(scaled[~finite], values[~finite])
    grid, exact = values[finite].abs().unique(), values[finite].abs() * 5 / 7
    below = grid[torch.searchsorted(grid, exact * (1 - 1e-6), right=True) - 1]
    size = scaled[finite].abs()
    assert ((below <= size) & (size <= exact)).all()
    assert_same(scaled[finite].signbit(), values[finite].signbit())


@every_half
@pytest.mark.parametrize("start", [1.0, -3.0, 2.0**-20])
def test_stochastic_rounding_is_unbiased(device, dtype, start):
    param = torch.full((2**14,), start, device=device, dtype=dtype)
    outward = math.copysign(INF, start)
    gap = (
        torch.tensor(start, dtype=dtype).nextafter(torch.tensor(outward, dtype=dtype)).item()
        - start
    )
    for step, share in enumerate((0.01, 0.3, 0.9), 1):
        moved = call_step_op(
            param.clone(), -torch.ones_like(param), sigma=0, lr=share * gap, step=step
        )
        gaps = (moved.double() - start) / gap
        assert gaps.unique().tolist() == [0, 1]
        assert abs(gaps.mean() - share) < 4.5 * math.sqrt(share * (1 - share) / len(param))


@pytest.mark.parametrize("sign", [1, -1])
def test_float16_overflows_to_infinity(device, sign):
    param = torch.full((256,), sign * 65504.0, device=device, dtype=torch.float16)
    for lr, expected in ((16, [65504, INF]), (32, [INF]), (1e30, [INF])):
        moved = call_step_op(param.clone(), -param.sign(), sigma=0, lr=lr)
        assert (sign * moved).unique().tolist() == expected


@every_half
def test_rounding_errors_are_independent_from_step_to_step(device, dtype):
    param = nn.Parameter(torch.ones(2048, device=device, dtype=dtype))
    param.grad, gap = -torch.ones_like(param), torch.finfo(dtype).eps
    optimizer = make_optimizer("SGD", [param], lr=gap / 4, sigma=0, seed=None, momentum=0)
    for _ in range(48):
        optimizer.step()
    gaps = (param.double() - 1) / gap  # Binomial, with 48 trials of 1/4.
    # Under 5 standard errors of 2,048 samples: 3 / √2048, and √(2 / 2048) of the variance.
    assert gaps.mean().item() == pytest.approx(12, abs=0.3)
    assert gaps.var().item() == pytest.approx(9, rel=0.15)


def test_bfloat16_ones_diffuse_under_noise_far_below_their_spacing(device):
    param = nn.Parameter(torch.ones(4096, device=device, dtype=torch.bfloat16))
    set_gradients([param], scale=0)
    optimizer = make_optimizer("SGD", [param], lr=1, sigma=3e-4, momentum=0)
    for _ in range(50):
        optimizer.step()
    spread = param.double().std().item()
    assert 3e-4 * math.sqrt(50) < spread < 0.02
    assert abs(param.double().mean() - 1) < 4.5 * spread / 64


@every_half
def test_golden_rounding(device, dtype):
    param = torch.ones(32, device=device, dtype=dtype)
    position = {"seed": 5, "index": 2, "step": 3, "offset": 2**32 - 15}
    call_step_op(param, -param, sigma=0, lr=torch.finfo(dtype).eps / 2, **position)
    assert "".join(str(int(x)) for x in param > 1) == "11101111000000100000110011001100"


@every_optimizer
@every_half
def test_16_bit_parameters_have_the_state_of_float32_ones(device, name, dtype):
    narrow, wide = (
        make_optimizer(name, make_parameters((70,), device=device, dtype=d), weight_decay=0)
        for d in (dtype, torch.float32)
    )
    (param,), (exact,) = run_steps(narrow, 3), run_steps(wide, 3)
    torch.testing.assert_close(narrow.state[param], wide.state[exact], rtol=1e-5, atol=1e-6)
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(param.float(), exact, rtol=4 * eps, atol=4 * eps)

    file = io.BytesIO()
    torch.save(narrow.state_dict(), file)
    loaded = make_optimizer(name, [param])
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same(loaded.state[param], narrow.state[param])


def test_several_dtypes_in_one_optimiser(device):
    dtypes = 2 * (HALVES + FLOATS)
    separate = {
        dtype: run_steps(
            make_optimizer("Adam", make_parameters(*[(33,)] * 8, device=device, dtype=dtype)), 2
        )
        for dtype in set(dtypes)
    }
    mixed = [nn.Parameter(randn(33, seed=i, device=device, dtype=d)) for i, d in enumerate(dtypes)]
    assert_same(
        run_steps(make_optimizer("Adam", mixed), 2), [separate[d][i] for i, d in enumerate(dtypes)]
    )


@every_half
def test_16_bit_sums_neither_stagnate_nor_overflow(device, dtype):
    assert operator_norm(torch.ones(1, 5120, device=device, dtype=dtype), INF) == 5120
    assert operator_norm(torch.full((64, 2), 2.0**15, device=device, dtype=dtype), 1) == 2**21


@absolute_sums
@every_half
def test_caps_hold_in_the_stored_dtype_while_training(device, p, dtype):
    model, optimizer, _ = make_constrained_training(p, device, dtype)
    for seed in range(3):
        run_steps(optimizer, [seed])
        for i, size in ((0, (6, 6)), (1, (1, 1)), (4, None), (5, None)):
            assert 0.24 < compute_true_norm(model[i], p, size) <= 0.25


@absolute_sums
@every_half
def test_autocast_and_tf32_change_nothing(device, p, dtype):
    def results():
        model, optimizer, _ = make_constrained_training(p, device)
        run_steps(optimizer, 2)
        weight = randn(40, 50, device=device).requires_grad_()
        norm = operator_norm(weight, p)
        return take_snapshot(model, norm, torch.autograd.grad(norm, weight), project_(weight, 1, p))

    expected, before = results(), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, dtype):
            assert_same(results(), expected)
    finally:
        torch.set_float32_matmul_precision(before)


def test_the_default_dtype_changes_nothing(device):
    def results():
        params = [nn.Parameter(randn(9, 9, seed=1, device=device, dtype=d)) for d in HALVES]
        params[0].data = LAYOUTS["sliced"](params[0].data)
        return project_(run_steps(make_optimizer("Adam", params), 1), 1.0, 1), params

    expected = results()
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(results(), expected)
    finally:
        torch.set_default_dtype(torch.float32)


def run_scaled_step(scaler, optimizer, params, seed, overflow=False, unscale_first=False):
    scaler.scale(torch.ones((), device=params[0].device))  # A scaler starts at its first loss.
    set_gradients(params, seed, scale=scaler.get_scale())
    if overflow:
        params[-1].grad[0] = INF
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@every_optimizer
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_and_a_skipped_step_has_no_side_effects(
    device, name, unscale_first, fused
):
    def make():
        params = make_parameters((5, 7), (5, 7), (40,), device=device)
        params[1].data = LAYOUTS["sliced"](params[1].data)
        optimizer = make_optimizer(name, params, weight_decay=0.1)
        optimizer.defaults["fused"] = fused  # Also for the rules whose constructor lacks it.
        return params, optimizer

    (params, scaled), (_, plain) = make(), make()
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    with assert_unchanged(params):
        run_scaled_step(scaler, scaled, params, 9, True, unscale_first)
    for seed in range(2):
        run_scaled_step(scaler, scaled, params, seed, False, unscale_first)
        with assert_unchanged(params, scaled):
            run_scaled_step(scaler, scaled, params, 9, True, unscale_first)
    assert scaler.get_scale() == 128
    assert_same(params, run_steps(plain, 2))
    assert_same(scaled.state_dict(), plain.state_dict())


OPTIMIZERS = {
    "default": lambda params: make_optimizer("Adam", params),
    "ours": lambda params: make_optimizer("Adam", params, fused=True),
    "fused": lambda params: torch.optim.Adam(params, fused=True),
    "loop": lambda params: torch.optim.Adam(params, foreach=False),
}


def assert_skipped_steps_project_nothing(device, p, make, layout="contiguous"):
    model, scaler = make_small_model(device), torch.amp.GradScaler(device.type)
    model[5].weight.data = LAYOUTS[layout](model[5].weight.data)
    params = list(model.parameters())
    optimizer, constraint = (
        make(params),
        Constraint(model, 0.25, p, example_input=make_input_batch(device)),
    )
    constraint.attach(optimizer)
    with assert_unchanged(model):
        run_scaled_step(scaler, optimizer, params, 0, overflow=True)
    run_scaled_step(scaler, optimizer, params, 1)
    assert_norms_at_cap(constraint.norms(), p)
    for param in params:
        param.data.mul_(2)
    with assert_unchanged(model, optimizer, constraint):
        run_scaled_step(scaler, optimizer, params, 2, overflow=True)


@pytest.mark.parametrize("layout", ["contiguous", "sliced"])
def test_every_back_end_skips_the_projection(device, layout):
    assert_skipped_steps_project_nothing(device, 1, OPTIMIZERS["ours"], layout)


@best_backends
@every_p
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_a_skipped_step_of_any_optimiser_projects_nothing(device, p, make):
    assert_skipped_steps_project_nothing(device, p, make)


@best_backends
def test_training_under_autocast_with_a_scaler_lowers_the_loss(device):
    model, optimizer, constraint = make_constrained_training(INF, device, sigma=1e-3)
    scaler, losses = torch.amp.GradScaler(device.type), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = (model(make_input_batch(device)).float() - 1).square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[1]
    assert max(constraint.norms().values()) <= 0.25
