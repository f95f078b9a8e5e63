"""Very large tensors, temporaries, long runs and threads."""

import ctypes
import gc
import math
import mmap
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from backend_registry import L2_BACKENDS
from support import (
    INF,
    absolute_sums,
    assert_same,
    best_backends,
    call_step_op,
    every_dtype,
    every_method,
    every_p,
    extend_cases,
    make_constrained_training,
    make_optimizer,
    run_steps,
    take_snapshot,
    use_threads,
)
from torch import nn

from lipkern import Constraint, operator_norm, project_


def read_proc_bytes(file, field):
    path = Path("/proc", file)
    match = path.exists() and re.search(rf"{field}:\s*(\d+) kB", path.read_text())
    if not match:
        pytest.skip(f"needs {field} in {path}")
    return 1024 * int(match[1])


@best_backends
@pytest.mark.extended
def test_more_than_2_to_the_31_elements(device):
    rows, columns = 2**16 + 1, 2**15 + 1
    on_gpu = device.type == "cuda"
    free = torch.cuda.mem_get_info()[0] if on_gpu else read_proc_bytes("meminfo", "MemAvailable")
    if free < 5 * 2**30:
        pytest.skip("needs 5 GiB of free memory")
    param = nn.Parameter(torch.ones(rows, columns, device=device, dtype=torch.bfloat16))
    weight = param.grad = param.detach()  # Its own gradient, to halve the memory.
    optimizer = make_optimizer("SGD", [param], lr=0.5, sigma=0, momentum=0)

    optimizer.step()
    weight[-1] *= 2
    assert operator_norm(weight, 1) == rows / 2 + 0.5
    assert project_(weight, columns / 2, INF, method="rescale") == columns
    assert [x.item() for x in (*weight[:-1].aminmax(), *weight[-1].aminmax())] == [
        0.25,
        0.25,
        0.5,
        0.5,
    ]

    last = weight[-1].clone()
    optimizer.param_groups[0]["sigma"] = 1.0
    optimizer.step()
    position = {"seed": 7, "step": 2, "offset": (rows - 1) * columns}
    assert_same(weight[-1], call_step_op(last, last.clone(), lr=0.5, **position))


def allocate_before_guard_page(shape, dtype):
    """Ones, with nothing readable after them."""
    size, page = math.prod(shape) * dtype.itemsize, mmap.PAGESIZE
    end = -(-size // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, end + page), dtype=torch.uint8)
    guard = ctypes.c_void_p(memory.data_ptr() + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(page), 0) == 0
    return memory[end - size : end].view(dtype).view(shape).fill_(1)


@every_p
@every_dtype
@pytest.mark.parametrize("backend", [name for name in L2_BACKENDS if name != "cuda"])
def test_nothing_is_read_past_the_end_of_a_weight(use_backend, backend, p, dtype):
    use_backend(backend)
    for rows, columns in ((1, 1), (29, 1), (8, 3), (13, 21), (4, 33_001), (50, 3001)):
        expected = {1: rows, 2: math.sqrt(rows * columns), INF: columns}[p]
        norm = operator_norm(allocate_before_guard_page((rows, columns), dtype), p)
        assert norm.item() == pytest.approx(expected, rel=1e-4)


def release_freed_memory():
    """Freed pages that stay resident would hide new allocations."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "malloc_trim"):
        pytest.skip("needs glibc")
    libc.malloc_trim(0)


def measure_peak_growth(work, device):
    """The most bytes that `work` held at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    release_freed_memory()
    try:
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size.
    except OSError:
        pytest.skip("needs Linux's peak resident size")
    before = read_proc_bytes("self/status", "VmHWM")
    work()
    return read_proc_bytes("self/status", "VmHWM") - before


@best_backends
@absolute_sums
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@every_method
def test_a_step_makes_no_temporary_the_size_of_a_parameter(device, p, dtype, method):
    layer = nn.utils.skip_init(nn.Conv2d, 1400, 1400, 3, stride=2, device=device, dtype=dtype)
    layer.to(memory_format=torch.channels_last)
    layer.weight.grad = torch.ones_like(nn.init.ones_(layer.weight))
    optimizer = make_optimizer("Adam", [layer.weight], amsgrad=False)
    Constraint(layer, 1.0, p, method=method).attach(optimizer)
    optimizer.step()
    size = layer.weight.nbytes
    assert measure_peak_growth(layer.weight.clone, device) > 0.9 * size
    assert measure_peak_growth(optimizer.step, device) < 0.1 * size


@best_backends
@pytest.mark.parametrize("p", extend_cases([1, 2]))
def test_10000_steps_leak_no_memory(device, p):
    model, optimizer, _ = make_constrained_training(p, device)
    run_steps(optimizer, 1)
    group, weight = optimizer.param_groups[0], model[0].weight

    def after(steps):
        for _ in range(steps):
            group["lr"] *= 0.9999
            group["sigma"] *= 0.9999
            optimizer.step()
        gc.collect()
        release_freed_memory()
        return {
            "objects": len(gc.get_objects()),
            "blocks": sys.getallocatedblocks(),
            "references": sys.getrefcount(weight),
            "resident": read_proc_bytes("self/status", "VmRSS"),
            "gpu": torch.cuda.memory_allocated() if device.type == "cuda" else 0,
        }

    with use_threads(1):
        first, last = after(1000), after(9000)
    allowed = {"objects": 100, "blocks": 1000, "references": 0, "resident": 2**20, "gpu": 0}
    for name, growth in allowed.items():
        assert last[name] - first[name] <= growth, name
    assert all(param.isfinite().all() for param in model.parameters())


@best_backends
@every_p
def test_two_threads_match_sequential_results(device, p):
    def train(parts):
        run_steps(parts[1], 40)
        return take_snapshot(*parts)

    sequential_results = [train(make_constrained_training(p, device, seed=seed)) for seed in (1, 2)]
    with ThreadPoolExecutor(2) as pool:
        concurrent_results = pool.map(
            train, [make_constrained_training(p, device, seed=seed) for seed in (1, 2)]
        )
        assert_same(list(concurrent_results), sequential_results)
