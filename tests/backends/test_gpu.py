"""What only a real GPU shows: graphs, streams, launches and mixed devices."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    BUSY_CYCLES,
    INF,
    LINE_NORMS,
    absolute_sums,
    assert_norms_at_cap,
    assert_same,
    assert_unchanged,
    every_dtype,
    every_line_norm,
    every_method,
    every_optimizer,
    every_p,
    every_sampler,
    list_parameters,
    make_constrained_training,
    make_optimizer,
    make_parameters,
    make_sampler,
    make_small_model,
    run_steps,
    sample_noise,
    set_gradients,
    take_snapshot,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_
from lipkern.optim import SigmaScheduler, layer_langevin

pytestmark = pytest.mark.gpu


def capture_graph(work):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


@every_p
@every_method
def test_a_replay_follows_scheduled_caps_and_updates_the_metrics(cuda, p, method):
    def train(captured):
        model, optimizer, constraint = make_constrained_training(p, cuda, method=method)
        run_steps(optimizer, 1)
        step = capture_graph(optimizer.step).replay if captured else optimizer.step
        for cap in (0.24, 0.22, 0.2):
            constraint.max_norm = cap
            step()
        assert max(constraint.norms().values()) == pytest.approx(0.2, rel=0.02)
        return take_snapshot(model, *constraint.get_metrics()[1:])

    assert_same(train(True), train(False))


@every_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_captured_sampler_replays_as_eager_steps(cuda, name, dtype):
    def sample(captured):
        params = make_parameters((5000,), device=cuda, dtype=dtype)
        temperature = torch.tensor(0.1, device=cuda)
        options = {"warmup_steps": 3} if name == "pSGLD" else {}
        sampler = make_sampler(name, params, temperature=temperature, **options)
        run_steps(sampler, 1)
        step = capture_graph(sampler.step).replay if captured else sampler.step
        for _ in range(5):
            temperature.mul_(0.5)
            step()
        return params

    assert_same(sample(True), sample(False))


@every_sampler
@every_line_norm
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_captured_capped_sampler_replays_as_eager_steps(cuda, name, p, dtype):
    def sample(captured):
        model = make_small_model(cuda, dtype)
        sampler, constraint = make_sampler(name, model.parameters()), Constraint(model, 0.25, p)
        constraint.attach(sampler)
        run_steps(sampler, 1)
        step = capture_graph(sampler.step).replay if captured else sampler.step
        for cap in (0.25, 0.3, 0.3):
            constraint.max_norm = cap
            step()
        return take_snapshot(model, sampler, constraint)

    assert_same(sample(True), sample(False))


@pytest.mark.parametrize(
    ("p", "equality"),
    [(1, False), (2, False), (INF, False), *((p, True) for p in [*LINE_NORMS.values(), "fro"])],
    ids=str,
)
@every_method
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_captured_step_with_projection_replays_as_eager_steps(cuda, p, equality, method, dtype):
    def train(captured):
        scalars = {"lr": torch.tensor(0.01, device=cuda), "sigma": torch.tensor(0.1, device=cuda)}
        model, optimizer, constraint = make_constrained_training(
            p, cuda, dtype, method, equality, **scalars
        )
        sigmas = SigmaScheduler(optimizer, lambda epoch: 1 / (1 + epoch))
        run_steps(optimizer, 1)
        with assert_unchanged(model, optimizer, constraint):
            step = capture_graph(optimizer.step).replay if captured else optimizer.step
        for seed in range(1, 7):
            set_gradients(list_parameters(optimizer), seed)
            optimizer.param_groups[0]["lr"].mul_(0.8)
            sigmas.step()
            step()
        assert {state["step"].item() for state in optimizer.state.values()} == {7}
        return take_snapshot(model, optimizer, constraint)

    assert_same(train(captured=True), train(captured=False))


def test_each_replay_has_fresh_noise(cuda):
    param = nn.Parameter(torch.zeros(5000, device=cuda))
    set_gradients([param], scale=0)
    optimizer = make_optimizer("SGD", [param], lr=1, sigma=1)
    optimizer.step()
    graph = capture_graph(optimizer.step)
    for step in (2, 3, 4):
        param.data.zero_()
        graph.replay()
        assert_same(param, sample_noise(5000, cuda, seed=7, step=step))


@absolute_sums
def test_tied_weights_can_be_captured(cuda, p):
    weight = torch.ones(32, 32, device=cuda)
    project_([weight, weight], [8.0, 4.0], p, method="rescale")
    graph = capture_graph(lambda: project_([weight, weight], [8.0, 4.0], p, method="rescale"))
    weight.fill_(2)
    graph.replay()
    assert weight.unique().tolist() == [1 / 8]


@contextlib.contextmanager
def assert_no_synchronization():
    """torch detects its own syncs; a sync in the extension would let the busy kernel finish."""
    torch.cuda.synchronize()
    torch.cuda._sleep(BUSY_CYCLES)
    busy = torch.cuda.current_stream().record_event()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not busy.query()


@every_p
@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_never_synchronizes_with_the_device(cuda, p, scaled):
    _, optimizer, _ = make_constrained_training(
        p, cuda, sigma=torch.tensor(0.1, device=cuda), fused=True
    )
    scaler = torch.amp.GradScaler("cuda", enabled=scaled)
    set_gradients(list_parameters(optimizer))

    def step():
        scaler.scale(torch.ones((), device=cuda))
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        step()
    with assert_no_synchronization():
        step()
    assert {state["step"].item() for state in optimizer.state.values()} == {4}


@absolute_sums
def test_norms_their_gradients_and_projection_never_synchronize(cuda, p):
    layer = make_small_model(cuda)[0]

    def work():
        operator_norm(layer, p).backward()
        return project_(layer, 0.25, p)

    for _ in range(2):
        work()
    with assert_no_synchronization():
        norm = work()
    assert norm.item() == pytest.approx(0.25, rel=2e-6)


@every_p
def test_work_goes_to_the_current_stream(cuda, p):
    def train(stream):
        model, optimizer, constraint = make_constrained_training(p, cuda)
        grads = [param.grad for param in run_steps(optimizer, 2)]
        with torch.cuda.stream(stream):
            for cycles in (
                1,
                BUSY_CYCLES // 5,
            ):  # The first pass loads kernels, which may synchronize.
                torch.cuda.synchronize()
                torch.cuda._sleep(cycles)
                torch._foreach_neg_(grads)
                optimizer.step()
        torch.cuda.synchronize()
        return take_snapshot(model, optimizer, constraint)

    assert_same(train(torch.cuda.Stream()), train(torch.cuda.default_stream()))


@absolute_sums
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_resnet50_steps_and_projects_in_five_launches(cuda, p, memory_format, tmp_path):
    model = pytest.importorskip("torchvision").models.resnet50()
    model.to(cuda, memory_format=memory_format)
    optimizer = make_optimizer("Adam", layer_langevin(model, 0.3))
    constraint = Constraint(model, 0.5, p)
    constraint.attach(optimizer)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(path := tmp_path / "trace.json"))
    events = json.loads(path.read_text())["traceEvents"]
    launches = [e["name"] for e in events if e.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
    assert 2 <= len(launches) <= 5, launches
    assert max(constraint.norms().values()) <= 0.5


@absolute_sums
def test_a_thread_without_a_context_can_launch(cuda, p):
    weight = torch.ones(32, 32, device=cuda)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(project_, weight, 8.0, p, method="rescale").result()
    assert weight.unique().tolist() == pytest.approx([0.25])


def test_noise_is_the_cpus(cuda):
    position = {"seed": 2**40 + 1, "index": 9, "step": 2**33, "offset": 2**32 - 100_001}
    actual, expected = sample_noise(2**20, cuda, **position).cpu(), sample_noise(2**20, **position)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-6)


@every_optimizer
@pytest.mark.parametrize("lr_device", ["cpu", "cuda"])
def test_cpu_and_gpu_parameters_in_one_optimiser(cuda, name, lr_device):
    mixed, plain = (make_parameters((50,), (3, 70), (5,), (9, 9)) for _ in range(2))
    for param in mixed[::2]:
        param.data = param.data.to(cuda)
    run_steps(make_optimizer(name, mixed, lr=torch.tensor(0.01, device=lr_device)), 3)
    run_steps(make_optimizer(name, plain), 3)
    assert [param.is_cuda for param in mixed] == [True, False, True, False]
    torch.testing.assert_close(mixed, plain, check_device=False, rtol=1e-5, atol=1e-4)


@every_p
def test_a_constraint_follows_layers_from_device_to_device(cuda, p):
    model, _, constraint = make_constrained_training(p)
    for move in (lambda: model[4].to(cuda), lambda: model.to(cuda), model.cpu):
        move()
        for param in model.parameters():
            param.data.mul_(3)
        constraint.project()
        assert_norms_at_cap(constraint.norms(), p)


@every_dtype
def test_a_checkpoint_moves_between_devices(cuda, dtype):
    source = make_optimizer("Adam", make_parameters((40,), device=cuda, dtype=dtype))
    run_steps(source, 2)
    for device in (torch.device("cpu"), cuda):
        target = make_optimizer("Adam", make_parameters((40,), device=device, dtype=dtype))
        target.load_state_dict(source.state_dict())
        (state,), source = target.state.values(), target
        run_steps(target, 1)
        assert {tensor.device for tensor in state.values()} == {device}
    assert state["step"] == 4


def test_a_gradient_on_another_device_is_rejected(cuda):
    params = make_parameters((4,), (4,), device=cuda)
    set_gradients(params)
    params[1].grad.data = params[1].grad.data.cpu()
    with assert_unchanged(params), pytest.raises(ValueError, match="is on cpu"):
        make_optimizer("SGD", params).step()
