"""A checkpoint in format 2, which every later version must resume. Never regenerate it."""

import gzip
import io
from pathlib import Path

import pytest
import torch
from checkpoint_cases import CASES, copy_states, create_training, run_training
from support import assert_same
from torch.utils._pytree import tree_map_only

CHECKPOINT = Path(__file__).parents[1] / "data" / "checkpoint_format_2.pt.gz"

pytestmark = pytest.mark.parametrize("name", CASES)


@pytest.fixture(scope="module")
def checkpoint():
    return torch.load(io.BytesIO(gzip.decompress(CHECKPOINT.read_bytes())), weights_only=True)


def load_training(name, device, states):
    """The new objects differ from the stored ones in weights, options and seed."""
    parts = create_training(name, device, seed=2)
    for key, part in parts.items():
        part.load_state_dict(states[key])
    return parts


def copy_states_to_cpu(parts):
    return tree_map_only(torch.Tensor, torch.Tensor.cpu, copy_states(parts))


def test_every_stored_value_is_loaded(checkpoint, device, name):
    saved = checkpoint[name]["saved"]
    assert saved["constraint"]["format"] == 2
    assert_same(copy_states_to_cpu(load_training(name, device, saved)), saved)


def test_training_resumes_to_the_stored_values(checkpoint, device, name):
    parts = load_training(name, device, checkpoint[name]["saved"])
    run_training(parts)
    actual, expected = copy_states_to_cpu(parts), checkpoint[name]["resumed"]
    assert actual["scheduler"] == expected["scheduler"]
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]

    # Back ends differ by float32's rounding, which can move a bfloat16 value by one spacing. An l2
    # norm is only promised within the constraint's tolerance, and its vectors are not unique.
    case = CASES[name]
    tolerance = max(1e-4, torch.finfo(case.dtype).eps)
    if case.p == 2:
        tolerance = parts["constraint"].tolerance
    tolerances = {"rtol": tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(actual["model"], expected["model"], **tolerances)
    torch.testing.assert_close(
        actual["optimizer"]["state"], expected["optimizer"]["state"], **tolerances
    )
    for layer_name, layer in expected["constraint"]["layers"].items():
        hit_count, projection_count = actual["constraint"]["layers"][layer_name]["counts"]
        assert projection_count == layer["counts"][1]
        assert case.p == 2 or hit_count == layer["counts"][0]
