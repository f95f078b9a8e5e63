"""A tracked l2 projection, against a PyTorch loop over the layers with as many iterations."""

import pytest

from lipkern._bench.models import MODELS
from lipkern._bench.torch_projections import torch_projection


@pytest.mark.parametrize("name", MODELS, scope="module")
@pytest.mark.parametrize("way", ["lipkern", "loop"])
def test_l2(timed, workload, name, way):
    work = workload(name, 2)
    constraint = work.constraint()
    call = (
        constraint.project
        if way == "lipkern"
        else torch_projection(work, way, constraint.iterations)
    )
    timed(call, work.exceed_caps)
