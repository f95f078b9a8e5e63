"""`example_input` follows the model's device. Without a GPU, the meta device stands in for one."""

import collections
import dataclasses
import types

import pytest
import torch
from support import make_input_batch, make_small_model
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from lipkern import Constraint, certify
from lipkern._utils.example_input import move_example_input

every_accelerator = pytest.mark.parametrize(
    "accelerator", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor


# How each form of `example_input` wraps a tensor, and how `forward` gets it from its argument.
FORMS = {
    "tensor": (lambda x: x, lambda x: x),
    "tuple": (lambda x: (x,), lambda x: x),
    "list": (lambda x: [x], lambda batch: batch[0]),
    "dict": (lambda x: {"batch": x}, lambda x: x),
    "UserDict": (lambda x: collections.UserDict(batch=x), lambda x: x),
    "read-only mapping": (lambda x: types.MappingProxyType({"batch": x}), lambda x: x),
    "nested": (lambda x: (collections.UserDict(x=[x]),), lambda batch: batch.data["x"][0]),
    "dataclass": (Batch, lambda batch: batch.x),
    "packed": (lambda x: (PackedSequence(x, torch.tensor([1])),), lambda batch: batch.data),
}


class Model(nn.Sequential):
    def __init__(self, get_tensor=lambda x: x):
        super().__init__(nn.Identity(), nn.Conv1d(1, 1, 3, padding=1))
        self.get_tensor, self.input_devices = get_tensor, []

    def forward(self, batch):
        self.input_devices.append((x := self.get_tensor(batch)).device.type)
        return super().forward(x)


def get_input_length(constraint):
    (layer,) = constraint.state_dict()["layers"].values()
    return layer["vector"].numel()


@every_accelerator
@pytest.mark.parametrize(("wrap", "get_tensor"), FORMS.values(), ids=FORMS)
def test_an_example_input_on_the_cpu_is_moved(accelerator, wrap, get_tensor):
    model, example_input = Model(get_tensor).to(accelerator), wrap(torch.zeros(1, 1, 8))
    constraint = Constraint(model, 1.0, 2, example_input=example_input)
    assert model.input_devices == [accelerator]
    assert get_input_length(constraint) == 8

    Constraint(cpu_model := Model(get_tensor), 1.0, 2, example_input=example_input)
    assert cpu_model.input_devices == ["cpu"]


@every_accelerator
@pytest.mark.parametrize(("wrap", "get_tensor"), FORMS.values(), ids=FORMS)
def test_an_example_input_follows_a_model_that_moves_later(accelerator, wrap, get_tensor):
    model = Model(get_tensor)
    constraint = Constraint(model, 1.0, 2, example_input=wrap(torch.zeros(1, 1, 8)))
    model.to(accelerator)[0] = nn.MaxPool1d(4)
    assert get_input_length(constraint) == 2
    assert model.input_devices == ["cpu", accelerator]


@every_accelerator
def test_integers_stay_on_the_cpu_only_beside_a_tensor_on_an_accelerator(accelerator):
    def list_devices(*example_input):
        moved = move_example_input(example_input, nn.Linear(1, 1, device=accelerator))
        return [tensor.device.type for tensor in moved]

    x, lengths = torch.zeros(2), torch.ones(2, dtype=torch.int64)
    assert list_devices(x, lengths) == [accelerator, accelerator]
    assert list_devices(x.to(accelerator), x, lengths) == [accelerator, accelerator, "cpu"]


@every_accelerator
def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(accelerator):
    packed = pack_sequence([torch.zeros(1), torch.zeros(2)], enforce_sorted=False)
    moved = move_example_input(packed, nn.Linear(1, 1, device=accelerator))
    assert [x.device.type for x in moved] == [accelerator, "cpu", accelerator, accelerator]


def test_a_tensor_on_any_device_of_the_model_stays():
    model = nn.Sequential(nn.Linear(1, 1, device="meta"), nn.Linear(1, 1))
    assert move_example_input(x := torch.zeros(1), model) is x


@pytest.mark.gpu
@pytest.mark.parametrize(("model_device", "input_device"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_certify_moves_its_example_input(model_device, input_device):
    model = make_small_model(model_device)
    actual, expected = (
        certify(model, make_input_batch(device), 1, search_steps=0).upper
        for device in (input_device, model_device)
    )
    assert actual == expected
