"""Tables reach a device in one copy that waits for nothing, and never during a graph's capture."""

from unittest import mock

import numpy as np
import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import (
    BUSY_CYCLES,
    assert_same,
    assert_unchanged,
    best_backends,
    every_p,
    make_constrained_training,
    make_optimizer,
    make_parameters,
    randn,
    run_steps,
    set_gradients,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_
from lipkern._projections import lines
from lipkern._utils import compat, upload

STREAM_POOL_SIZE = 32  # torch.cuda.Stream() hands out this many streams in turn.


@best_backends
def test_tables_share_one_buffer_and_keep_their_values(device):
    arrays = [
        np.arange(15, dtype=np.int32).reshape(3, 5).T,
        np.zeros(0, np.int32),
        np.linspace(0, 1, 37),
        np.array([2**40]),
    ]
    tables = upload.Upload(arrays, device).tables
    assert_same([table.cpu() for table in tables], list(map(torch.from_numpy, arrays)))
    assert len({table.untyped_storage().data_ptr() for table in tables}) == 1
    assert all(table.is_contiguous() and table.data_ptr() % 16 == 0 for table in tables)


def queue_busy_kernel(stream):
    """Returns an event that completes with the kernel."""
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
    return stream.record_event()


@pytest.mark.gpu
def test_an_upload_waits_for_no_stream_of_the_pool(cuda):
    array, busy_stream = np.arange(2**18), torch.cuda.Stream()
    for _ in range(2):  # In the first pass, torch's allocators grow, which may synchronise.
        uploads = []
        torch.cuda.synchronize()
        busy_events = list(map(queue_busy_kernel, (busy_stream, torch.cuda.current_stream())))
        uploads += [upload.Upload([array], cuda) for _ in range(STREAM_POOL_SIZE)]
    assert not any(event.query() for event in busy_events)
    for each in uploads:
        assert_same(each.tables[0].cpu(), torch.from_numpy(array))


@pytest.mark.gpu
def test_another_stream_reads_a_table_after_its_copy(cuda):
    values, first, second = [11.0, 12.0, 13.0], torch.cuda.Stream(), torch.cuda.Stream()
    queue_busy_kernel(first)
    with torch.cuda.stream(first):
        upload.upload_values(values, torch.float64, cuda)
    with torch.cuda.stream(second):
        assert upload.upload_values(values, torch.float64, cuda).tolist() == values


@pytest.mark.gpu
def test_a_stored_plan_on_another_stream_reads_its_tap_patterns_after_their_copy(cuda):
    layers = [randomize_parameters(nn.Conv2d(3, 4, 5, stride=3)).to(cuda) for _ in range(2)]
    expected = operator_norm(layers[1], 1).item()
    project_(nn.Conv2d(3, 4, 5, stride=2, device=cuda), 0.5, 1)  # Loads the kernels.
    lines._upload_patterns.cache_clear()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    busy_event = queue_busy_kernel(first)
    with torch.cuda.stream(first):
        project_(layers[0], 0.5, 1)
    with torch.cuda.stream(second):
        assert project_(layers[1], 0.5, 1).item() == pytest.approx(expected)
    assert busy_event.query()


def prepare_new_caps(device):
    weight = randn(4, 4, device=device)
    project_([weight, weight], [8.0, 4.0], 1, method="rescale")
    return weight, lambda: project_([weight, weight], [0.731, 0.732], 1, method="rescale")


def prepare_new_tap_patterns(device):
    layer = nn.Conv1d(2, 2, 13, stride=11, device=device)
    return layer, lambda: project_(layer, 0.1, 1)


def prepare_converged_norm(device):
    weight = randn(4, 4, device=device)
    project_(weight, 9.0, 2)
    return weight, lambda: project_(weight, 0.1, 2)


def prepare_first_step(device):
    set_gradients(params := make_parameters((4,), device=device))
    return params, make_optimizer("Adam", params).step


def prepare_first_projection(device):
    model = nn.Linear(4, 4, device=device)
    return model, Constraint(model, 0.1, 1).project


FIRST_CALLS = {
    "caps": (prepare_new_caps, "upload a table"),
    "tap patterns": (prepare_new_tap_patterns, "upload a table"),
    "l2 function": (prepare_converged_norm, "run an l2 norm to convergence"),
    "optimiser": (prepare_first_step, "create or convert an optimiser's state"),
    "constraint": (prepare_first_projection, "plan the projection"),
}


def record_graph(call, device):
    """The CPU only simulates a capture."""
    if device.type == "cpu":
        with mock.patch.object(compat, "is_capturing", return_value=True):
            return call()
    marker = torch.zeros((), device=device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        marker.add_(1)  # torch warns of an empty graph.
        return call()


@best_backends
@pytest.mark.parametrize(("prepare", "action"), FIRST_CALLS.values(), ids=FIRST_CALLS)
def test_work_that_a_graph_cannot_record_is_refused(device, prepare, action):
    weights, call = prepare(device)
    message = f"cannot {action}.* while a CUDA graph is captured"
    with assert_unchanged(weights), pytest.raises(RuntimeError, match=message):
        record_graph(call, device)
    call()


@best_backends
@every_p
def test_a_second_step_is_not_refused(device, p):
    _, optimizer, constraint = make_constrained_training(p, device)
    run_steps(optimizer, 1)
    if device.type == "cpu":  # Only Triton's first projection also prepares the later ones.
        run_steps(optimizer, 1)
    record_graph(optimizer.step, device)
    assert max(constraint.norms().values()) <= 0.25 * 1.02


@pytest.mark.gpu
def test_a_moved_l2_weight_needs_an_eager_projection_before_a_capture(cuda):
    model = randomize_parameters(nn.Linear(23, 19)).to(cuda)
    (constraint := Constraint(model, 0.5, 2, method="rescale")).project()
    model.weight.data = model.weight.data * 2
    with pytest.raises(RuntimeError, match="weight addresses while a CUDA graph is captured"):
        record_graph(constraint.project, cuda)
    constraint.project()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        constraint.project()
    model.weight.data.mul_(2)
    graph.replay()
    assert compute_true_norm(model.cpu(), 2) <= 0.5 * 1.02
