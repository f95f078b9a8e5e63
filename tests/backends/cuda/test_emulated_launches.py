"""The launch code, run on the CPU: how many kernels a step starts, and the bytes that they move."""

import pytest
import torch
from emulation import count_traffic, get_launch_count, run_device_guard
from support import absolute_sums, every_method, make_optimizer, run_steps
from torch import nn

import lipkern

pytestmark = pytest.mark.extended


@absolute_sums
@every_method
def test_a_resnet50_step_with_projection_takes_at_most_five_launches(use_backend, p, method):
    torchvision = pytest.importorskip("torchvision")
    torch.manual_seed(0)
    # The count depends on the number of tensors, so a narrow ResNet-50 is sufficient.
    model = torchvision.models.resnet50(width_per_group=2, num_classes=10)
    optimizer = make_optimizer("Adam", model.parameters())
    constraint = lipkern.Constraint(model, 0.01, p, method=method)
    constraint.attach(optimizer)
    use_backend("baseline")
    run_steps(optimizer, 1)

    use_backend("emulated")
    before = get_launch_count()
    optimizer.step()
    assert get_launch_count() - before == (5 if (p, method) == (1, "rescale") else 4)
    use_backend("reference")
    norms = list(constraint.norms().values())  # A step can move a small layer to within its cap.
    assert max(norms) <= 0.01
    assert sum(norm > 0.01 * (1 - 1e-5) for norm in norms) >= 105


def test_columns_that_only_fit_in_narrow_strips_add_no_launch(use_backend):
    """As in ResNet-50's last stage: 8 channels of 512 × 9 floats exceed the shared memory."""
    use_backend("emulated")
    layer = nn.Conv2d(16, 512, 3, bias=False).to(memory_format=torch.channels_last)
    optimizer = make_optimizer("Adam", layer.parameters())
    lipkern.Constraint(layer, 0.5, 1).attach(optimizer)
    run_steps(optimizer, 1)
    before = get_launch_count()
    optimizer.step()
    assert get_launch_count() - before == 4
    assert layer.weight.double().abs().sum((0, 2, 3)).tolist() == pytest.approx([0.5] * 16, 1e-5)


@absolute_sums
@pytest.mark.parametrize(("method", "weight_passes"), [("nearest", 1), ("rescale", 2)])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_fused_step_reads_and_writes_each_array_once(
    use_backend, p, method, weight_passes, memory_format
):
    """Rescaling needs the whole layer's norm first, and so passes over the weight again."""
    use_backend("baseline")
    layer = nn.Conv2d(24, 70, 3, stride=2, bias=False).to(memory_format=memory_format)
    optimizer = make_optimizer("Adam", layer.parameters(), amsgrad=False)
    lipkern.Constraint(layer, 0.5, p, method=method).attach(optimizer)
    (weight,) = run_steps(optimizer, 1)
    state = optimizer.state[weight]
    traffic = count_traffic(
        optimizer.step, [weight, weight.grad, state["exp_avg"], state["exp_avg_sq"]]
    )
    size = weight.nbytes
    assert traffic == [(weight_passes * size,) * 2, (size, 0), (size, size), (size, size)]


@pytest.mark.parametrize("initial_device", [-1, 0, 1], ids=["new thread", "0", "1"])
@pytest.mark.parametrize("device", [0, 1])
def test_a_launch_restores_the_context_and_creates_no_other(initial_device, device):
    uses_gpu_0 = 0 in (initial_device, device)
    assert run_device_guard(initial_device, device) == (device, initial_device, uses_gpu_0)
