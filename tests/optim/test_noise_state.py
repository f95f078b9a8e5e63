"""Which elements get noise, and that an edit of the optimiser's state never repeats it."""

import copy

import pytest
import torch
from support import (
    assert_same,
    make_optimizer,
    make_parameters,
    make_torch_optimizer,
    run_steps,
    set_gradients,
)
from torch import nn

from lipkern.optim import SigmaScheduler


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "Adadelta"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_element_that_never_had_a_gradient_gets_no_noise(device, name, dtype):
    embedding = nn.Embedding(10, 64, padding_idx=0, device=device, dtype=dtype)
    before = embedding.weight.detach().clone()
    optimizer = make_optimizer(name, embedding.parameters(), weight_decay=0, lr=0.1, sigma=1.0)
    for tokens in ([0, 1, 2], [0, 1]):
        previous = embedding.weight.detach().clone()
        optimizer.zero_grad()
        embedding(torch.tensor(tokens, device=device)).sum().backward()
        optimizer.step()
    unused = [0, *range(3, 10)]
    assert_same(embedding.weight[unused], before[unused])
    # Row 2 has no gradient at the last step, but had one before. Its update is uniform.
    assert (embedding.weight[2].float() - previous[2].float()).std() > 0.01


def draw_noise(optimizer):
    """One step of SGD with zero gradients from zero."""
    params = optimizer.param_groups[0]["params"]
    set_gradients(params, scale=0)
    for param in params:
        param.data.zero_()
    optimizer.step()
    return params[-1].detach().clone()


def create_sampler(device, seed=7):
    params = make_parameters((4096,), (4096,), device=device)
    return make_optimizer("SGD", params, lr=1, sigma=1, momentum=0, seed=seed)


def get_last_state(optimizer):
    return optimizer.state[optimizer.param_groups[0]["params"][-1]]


def load_without_seed(optimizer):
    optimizer.load_state_dict(
        make_torch_optimizer(
            "SGD", make_parameters((4096,), (4096,)), lr=1, momentum=0
        ).state_dict()
    )


def clear_and_resume(optimizer):
    optimizer.state.clear()
    optimizer.load_state_dict(optimizer.state_dict())


def resume_and_clear(optimizer):
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.state.clear()


def replace_parameter(optimizer):
    params = optimizer.param_groups[0]["params"]
    params[-1] = nn.Parameter(torch.zeros_like(params[-1]))


RESETS = {
    "clear": lambda o: o.state.clear(),
    "new dict": lambda o: setattr(o, "state", {}),
    "one parameter": lambda o: get_last_state(o).clear(),
    "step in place": lambda o: get_last_state(o)["step"].zero_(),
    "step tensor": lambda o: get_last_state(o).update(step=torch.tensor(1.0)),
    "step number": lambda o: get_last_state(o).update(step=0),
    "checkpoint without a seed": load_without_seed,
    "clear and resume": clear_and_resume,
    "resume and clear": resume_and_clear,
    "new parameter": replace_parameter,
}


@pytest.mark.parametrize("reset", RESETS.values(), ids=RESETS)
@pytest.mark.parametrize("seed", [7, None])
def test_noise_after_a_reset_is_independent(device, reset, seed):
    optimizer, draws = create_sampler(device, seed), []
    for _ in range(3):
        draws += [draw_noise(optimizer) for _ in range(3)]
        reset(optimizer)
    correlations = torch.corrcoef(torch.stack(draws)).cpu() - torch.eye(len(draws))
    assert correlations.abs().max() < 5 / 4096**0.5


def test_a_run_with_a_reset_resumes_exactly(device):
    uninterrupted = create_sampler(device)
    draw_noise(uninterrupted)
    uninterrupted.state.clear()
    for _ in range(2):  # Saved before the first step after the reset, and after it.
        resumed = create_sampler(device, seed=1)
        resumed.load_state_dict(copy.deepcopy(uninterrupted.state_dict()))
        assert_same(draw_noise(resumed), draw_noise(uninterrupted))


def test_a_checkpoint_a_moved_count_and_a_new_seed_keep_their_noise(device):
    optimizer = create_sampler(device)
    first = draw_noise(optimizer)
    checkpoint = copy.deepcopy(optimizer.state_dict())
    second, third = draw_noise(optimizer), draw_noise(optimizer)
    optimizer.load_state_dict(checkpoint)
    assert_same(draw_noise(optimizer), second)
    get_last_state(optimizer)["step"] = get_last_state(optimizer)["step"].float().cpu()
    assert_same(draw_noise(optimizer), third)

    other = create_sampler(device, seed=8)
    draw_noise(other)
    other.state.clear()
    other.param_groups[0]["seed"] = 7
    assert_same(draw_noise(other), first)


def create_groups_with_one_sigma():
    groups = [{"params": [param]} for param in make_parameters((2,), (2,), (2,))]
    return make_optimizer("Adam", groups, sigma=torch.tensor(1.0))


def test_groups_that_share_a_sigma_tensor_are_scheduled_once():
    optimizer = create_groups_with_one_sigma()
    sigma = optimizer.defaults["sigma"]
    scheduler = SigmaScheduler(optimizer, lambda epoch: 0.5 ** (epoch + 1))
    assert scheduler.get_last_sigma() == [0.5] * 3
    optimizer.add_param_group({"params": make_parameters((2,))})
    run_steps(optimizer, 1)
    scheduler.step()
    assert scheduler.get_last_sigma() == [0.25] * 4
    assert all(group["sigma"] is sigma for group in optimizer.param_groups)


def test_groups_that_share_a_sigma_tensor_may_have_their_own_schedules():
    functions = [lambda epoch, base=base: base**epoch for base in (0.5, 0.25, 2)]
    scheduler = SigmaScheduler(create_groups_with_one_sigma(), functions)
    scheduler.step()
    assert scheduler.get_last_sigma() == [0.5, 0.25, 2]
