"""A Langevin Adam step with an l1 or l-infinity projection, and the projection alone."""

import math

import pytest
import torch

from lipkern._bench.timing import in_sequence
from lipkern._bench.torch_projections import torch_projection
from lipkern._bench.torch_steps import torch_step

NAMES = pytest.mark.parametrize("name", ["mlp30", "resnet20", "vgg19", "resnet50"], scope="module")
NORMS = pytest.mark.parametrize("p", [1, math.inf])
TORCH_WAYS = ["loop", "foreach", "compile"]


def assert_every_cap_bound(constraint):
    for layer in constraint.state_dict()["layers"].values():
        hits, steps = layer["counts"].tolist()
        assert hits == steps > 0


@NAMES
@NORMS
@pytest.mark.parametrize("way", ["lipkern", "lipkern_bfloat16", "bare_adam", *TORCH_WAYS])
def test_step(timed, workload, name, p, way):
    work = workload(name, p, torch.bfloat16 if way == "lipkern_bfloat16" else torch.float32)
    if way.startswith("lipkern"):
        optimizer = work.optimizer()
        (constraint := work.constraint()).attach(optimizer)
        timed(optimizer.step)
        assert_every_cap_bound(constraint)
    elif way == "bare_adam":
        timed(torch_step(work, "loop", sigma=0))
    else:
        timed(in_sequence(torch_step(work, way), torch_projection(work, way)))


@NAMES
@NORMS
@pytest.mark.parametrize("way", ["lipkern", *TORCH_WAYS])
def test_projection(timed, workload, name, p, way):
    work = workload(name, p)
    if way == "lipkern":
        constraint = work.constraint()
        timed(constraint.project, work.exceed_caps)
        assert_every_cap_bound(constraint)
    else:
        timed(torch_projection(work, way), work.exceed_caps)


@NAMES
@pytest.mark.parametrize("optimizer", ["Adam", "SGD"])
@pytest.mark.parametrize("way", ["lipkern", "fused"])
def test_without_noise(timed, workload, name, optimizer, way):
    work = workload(name, 1)
    if way == "lipkern":
        timed(work.optimizer(optimizer, sigma=0).step)
    else:
        timed(torch_step(work, "loop", optimizer, sigma=0))


@pytest.mark.parametrize("way", ["copy"])
def test_bandwidth(timed, benchmark, device, way):
    """The ceiling: a copy far larger than any cache, counting the bytes read and written."""
    source = torch.rand(2**27, device=device)
    target = torch.empty_like(source)
    benchmark.extra_info["bytes"] = 2 * source.nbytes
    timed(lambda: target.copy_(source))
