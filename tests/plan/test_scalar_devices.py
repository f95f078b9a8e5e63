"""Tensor options and GradScaler's tensors may be on another device than the parameters."""

from unittest import mock

import pytest
import torch
from support import INF, assert_same, make_optimizer, make_small_model, run_steps
from torch.overrides import TorchFunctionMode

from lipkern import Constraint
from lipkern._projections.plan import PlannedBatch
from lipkern.optim._plan import StepPlan

pytestmark = pytest.mark.gpu

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


class CopyCounter(TorchFunctionMode):
    copy_count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.copy_count += func is torch.Tensor.to
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("param_device", ["cpu", pytest.param("cuda:1", marks=needs_two_gpus)])
@pytest.mark.parametrize("found_inf", [0.0, 1.0])
def test_scalars_on_another_device_are_copied_once(param_device, found_inf):
    def train(scalar_device):
        def create_scalar(value):
            return torch.tensor(value, device=scalar_device)

        model = make_small_model(param_device)
        groups = [{"params": [param]} for param in model.parameters()]
        options = {"lr": create_scalar(0.01), "sigma": create_scalar(0.1), "fused": True}
        optimizer = make_optimizer("Adam", groups, **options)
        Constraint(model, 0.25, INF).attach(optimizer)
        run_steps(optimizer, 1)
        optimizer.grad_scale, optimizer.found_inf = create_scalar(4.0), create_scalar(found_inf)
        with (
            mock.patch.object(StepPlan, "run_general") as general_step,
            mock.patch.object(PlannedBatch, "project_") as separate_projection,
            CopyCounter() as counter,
        ):
            optimizer.step()
        assert not general_step.called
        assert not separate_projection.called
        assert {state["step"].item() for state in optimizer.state.values()} == {2 - found_inf}
        return model.state_dict(), counter.copy_count

    (actual, copy_count), (expected, _) = train("cuda:0"), train(param_device)
    assert_same(actual, expected)
    assert copy_count == 4
