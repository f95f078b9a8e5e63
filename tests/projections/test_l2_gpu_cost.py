"""The launches, bytes and operations of a GPU's l2 step on GPT-2, counted from a trace."""

import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import lipkern
from lipkern._backends.gram import clipping, polynomial
from lipkern._backends.lanczos_config import TrackingOptions
from lipkern._bench.models import MODELS
from lipkern._projections import spectral
from lipkern._utils import upload

aten = torch.ops.aten
ALLOCATIONS = (aten.empty, aten.new_empty, aten.empty_like)
# These do not read their first argument.
OVERWRITES = (aten.copy_, aten._foreach_copy_, aten.zero_, aten.baddbmm_, aten.new_zeros)
# A multi-tensor launch has at most 320 blocks of 65,536 elements.
MULTI_TENSOR_ELEMENTS = 320 * 65536


class CostCounter(TorchDispatchMode):
    """Computes nothing. Each operation reads each distinct operand once, and writes its results."""

    def __init__(self):
        super().__init__()
        self.launch_count = self.byte_count = self.flop_count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, op = dict(kwargs or {}), func.overloadpacket
        if func.is_view or op in ALLOCATIONS:
            return func(*args, **kwargs)
        out = kwargs.pop("out", None)
        if op.__name__.endswith("_"):
            outputs, result = tree_leaves(args[0]), args[0] if func._schema.returns else None
        elif out is not None:
            outputs, result = [out], out
        else:
            meta = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
            allocate = lambda x: torch.zeros(x.shape, dtype=x.dtype)  # noqa: E731
            outputs = tree_leaves(
                result := tree_map_only(torch.Tensor, allocate, func(*meta, **kwargs))
            )
        inputs = [x for x in tree_leaves(args[op in OVERWRITES :]) if isinstance(x, torch.Tensor)]
        self.byte_count += sum({x.data_ptr(): x.nbytes for x in inputs}.values())
        self.byte_count += sum(x.nbytes for x in outputs)
        self.launch_count += 1
        if "foreach" in op.__name__:
            element_count = sum(x.numel() for x in inputs)
            self.launch_count += math.ceil(element_count / MULTI_TENSOR_ELEMENTS) - 1
        if op is aten._foreach_norm:  # It also clears and sums partial results.
            self.launch_count += 2
        if op is aten.baddbmm_:
            self.flop_count += 2 * args[0].numel() * args[1].shape[2]
        return result


def build_gpt2(is_transposed):
    """The weights' memory is never touched."""
    with torch.device("meta"):
        layers = [x for x in MODELS["gpt2"].build() if isinstance(x, nn.Linear)]
        if is_transposed:
            from transformers.pytorch_utils import Conv1D

            layers = [Conv1D(x.out_features, x.in_features) for x in layers]
    return nn.Sequential(*layers).to_empty(device="cpu")


@pytest.mark.parametrize("is_transposed", [False, pytest.param(True, marks=pytest.mark.extended)])
def test_gpt2_takes_at_most_150_launches_and_60_bytes_a_parameter(
    use_backend, monkeypatch, is_transposed
):
    use_backend("float16")
    model, counter = build_gpt2(is_transposed), CostCounter()

    def count_scaling(*_):
        """The scaling kernel reads no weight that is less than three times its cap."""
        counter.launch_count += 1

    def exclude_from_trace(module, name):
        function = getattr(module, name)

        def call(*arguments):
            with _disable_current_modes():
                return function(*arguments)

        monkeypatch.setattr(module, name, call)

    # Only the first step uploads tables.
    exclude_from_trace(polynomial, "_upload_tables")
    exclude_from_trace(upload, "_upload_values")
    monkeypatch.setattr(clipping, "scale_", count_scaling)
    monkeypatch.setattr(spectral, "count_hits_", count_scaling)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    (batch,) = lipkern.Constraint(model, 1.0, 2)._get_current_plan().list_batches(None)
    for state in batch.states:
        state.tracking["warm"] = True
    with counter:
        batch.project_(None, TrackingOptions())
    parameter_count = sum(layer.weight.numel() for layer in model)
    print(counter.launch_count, counter.byte_count / parameter_count, counter.flop_count)
    assert 100 < counter.launch_count <= 150
    assert 40 < counter.byte_count / parameter_count <= 60
    assert counter.flop_count == pytest.approx(565e9, rel=0.01)
