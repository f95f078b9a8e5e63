"""Exports a model to a `Graph`, and checks that the graph computes the same function."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from .._ops.group_sort import trace_as_one_op
from .._utils.compat import tree_map, tree_map_only
from .constants import ExportRoot
from .dataflow import Fingerprint, compute_fingerprint, hash_values
from .functionalize import functionalize_program
from .graph import Graph, flatten_tensors
from .locations import ModuleLocator
from .module_state import isolate_module_state
from .reader import GraphReader, get_tensors, is_float, run_program
from .registry import CallRecorder

# Each probe is weight · example + std · noise. The first has noise too, since a graph can match a
# model on zeros by accident.
_PROBE_WEIGHTS_AND_STDS = ((1, 0.25), (0, 1e-2), (0, 10), (0, 1e3))

type _Inputs = tuple[Any, ...]
type _Sample = tuple[_Inputs, Any]


def trace_model(model: nn.Module, example: _Inputs) -> Graph:
    """Call it inside `isolate_module_state` and without gradients."""
    probes = _make_probes(example)
    locator = ModuleLocator(model)
    recorder = CallRecorder(model, locator)
    # The probes run any compiled code. Tracing needs the Python code that it was compiled from.
    with torch.compiler.set_stance("force_eager"):
        fingerprint = _fingerprint_first_call(model, probes[0], recorder, locator)
    samples = _run_probes(model, probes)
    with torch.compiler.set_stance("force_eager"):
        mixes_batch = _detect_batch_mixing(model, samples[0], samples[-1])
        root = ExportRoot(model, _clone(probes[0]))
        try:
            program, exported_fingerprint = _export(root, probes[0], recorder, locator)
        except Exception as error:
            raise fingerprint.error or locator.make_tracing_error(error) from error
    # A mismatch is not raised here, since the rules' errors are more specific.
    mismatch = fingerprint.find_difference(exported_fingerprint, locator.root)
    for inputs, expected in reversed(samples):  # the graph is built from the first probe
        reader = GraphReader(root, recorder, locator)
        outputs = reader.read_program(program, _clone(inputs))
        actual, expected = get_tensors([reader.values[n] for n in outputs]), get_tensors(expected)
        if not actual:
            raise ValueError("the model returns no tensor")
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            mismatch = mismatch or locator.root.make_error(
                "the computation",
                "the graph from torch.export does not reproduce the model's output. The model may "
                "be random in eval mode, keep state between calls, compute outside torch, or "
                "compute something else when it is compiled or gradients are enabled",
            )
    return Graph(
        dict(zip(reader.inputs, _to_float64(example), strict=True)),
        [step for step in reader.steps.values() if step.op is not None],
        [reader.steps[node] for node in outputs if node in reader.steps],
        mismatch,
        [(flatten_tensors(_to_float64(x)), _to_float64(y)) for x, y in samples],
        actual[0].device.type,
        mixes_batch,
    )


def _fingerprint_first_call(
    model: nn.Module, inputs: _Inputs, recorder: CallRecorder, locator: ModuleLocator
) -> Fingerprint:
    """Also records the registered calls. The model's state is the same afterwards.

    The export traces a later call, so a model that initialises itself from its first input differs.
    """
    with isolate_module_state(model):
        try:
            with recorder.intercept_calls("record"):
                model(*_clone(inputs))
        except RuntimeError as error:
            raise ValueError(f"the model does not run on example_input: {error}") from error
        hashes = {name: hash_values(x) for name, x in model.named_buffers()}
        model(*_clone(inputs))
        changed = {name for name, x in model.named_buffers() if hashes.get(name) != hash_values(x)}
    with isolate_module_state(model), recorder.intercept_calls("placeholder"), trace_as_one_op():
        state = [x for name, x in model.named_buffers() if name in changed]
        return compute_fingerprint(model, _clone(inputs), locator, state)


def _run_probes(model: nn.Module, probes: list[_Inputs]) -> list[_Sample]:
    """Calls the model as its user does. The first probe runs with and without gradients."""
    samples = [(probes[0], _clone(model(*_clone(probes[0]))))]
    for inputs in probes:
        with contextlib.suppress(Exception):  # a registered module may check its input's range
            with torch.set_grad_enabled(inputs is probes[0]):
                outputs = model(*_clone(inputs))
            samples.append((inputs, _clone(outputs)))
    return samples


def _detect_batch_mixing(model: nn.Module, first: _Sample, second: _Sample) -> bool:
    """Whether the output for `first` changes when `second` is in the same batch."""
    outputs = list(filter(is_float, get_tensors(first[1])))
    if len(outputs) != 1 or outputs[0].dim() == 0:
        return False
    (output,) = outputs
    join = torch.stack if output.dim() == 1 else torch.cat

    def join_leaves(a: Any, b: Any) -> Any:
        is_batched = isinstance(a, Tensor) and (output.dim() == 1 or a.shape[:1] == (len(output),))
        return join([a, b]) if is_batched else a

    try:
        batch = _clone(tree_map(join_leaves, first[0], second[0]))
        (result,) = filter(is_float, get_tensors(model(*batch)))
    except Exception:  # The model accepts only the example's batch size.
        return False
    if result.shape != join([output, output]).shape:
        return False
    return not _is_close(result.chunk(2)[0].reshape(output.shape), output)


def _clone[Tree](tree: Tree) -> Tree:
    """A model may write to its inputs, and to the outputs of an earlier call."""
    return tree_map_only(Tensor, Tensor.clone, tree)


def _to_float64(tree: Any) -> list[Tensor]:
    return [x.to("cpu", torch.float64) for x in get_tensors(tree) if is_float(x)]


def _make_probes(example: _Inputs) -> list[_Inputs]:
    generator = torch.Generator().manual_seed(0)

    def make_probe(weight: float, std: float) -> _Inputs:
        def perturb(x: Tensor) -> Tensor:
            noise = torch.randn(x.shape, generator=generator, device="cpu").to(x)
            return (weight * x.detach()).add_(noise, alpha=std)

        return tree_map_only(is_float, perturb, example)

    # A probe whose rounding error nears 1 would tell kernels apart, not functions.
    eps = max(torch.finfo(x.dtype).eps for x in get_tensors(example) if is_float(x))
    return [make_probe(weight, std) for weight, std in _PROBE_WEIGHTS_AND_STDS if std * eps < 0.1]


def _export(
    root: ExportRoot, inputs: _Inputs, recorder: CallRecorder, locator: ModuleLocator
) -> tuple[ExportedProgram, Fingerprint]:
    """The functional program, and its fingerprint."""
    with warnings.catch_warnings(), recorder.intercept_calls("placeholder"), trace_as_one_op():
        warnings.simplefilter("ignore")  # The eager runs have shown the model's own warnings.
        program = torch.export.export(root, _clone(inputs), strict=False)
        _remove_inactive_dropout(program.graph)
        program.graph_module.recompile()
        fingerprint = compute_fingerprint(
            lambda *args: run_program(program, args), _clone(inputs), locator
        )
        return functionalize_program(program), fingerprint


def _remove_inactive_dropout(graph: fx.Graph) -> None:
    """It aliases its input, but torch 2.11 traces a copy, which misses later in-place writes."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        x, rate, training = node.args
        if not (rate and training):
            node.target, node.args = torch.ops.aten.alias.default, (x,)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Allows for summation order and, on a GPU, for the TF32 kernels that cuDNN may choose."""
    if actual.shape != expected.shape:
        return False
    if not actual.is_floating_point() or actual.numel() == 0:
        return True
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = max(1e-2 if actual.is_cuda else 1e-3, 4 * torch.finfo(actual.dtype).eps) * scale
    return torch.allclose(actual, expected.to(actual), rtol=0, atol=tolerance, equal_nan=True)
