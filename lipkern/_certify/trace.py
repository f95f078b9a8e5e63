"""Exports a model to a `Graph`, and checks that the graph computes the same function."""

import contextlib
import warnings
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from .._utils.compat import tree_map_only
from .dataflow import DataflowError, compute_fingerprint
from .functionalize import functionalize_program
from .graph import Graph, flatten_tensors
from .reader import GraphReader, get_tensors, is_float, run_program
from .registry import CallRecorder

# Each probe is weight · example + std · noise. The first has noise too, since a graph can match a
# model on zeros by accident.
_PROBE_WEIGHTS_AND_STDS = ((1, 0.25), (0, 1e-2), (0, 10), (0, 1e3))

type _Inputs = tuple[Any, ...]


def trace_model(model: nn.Module, example: _Inputs) -> Graph:
    """Call it inside `isolate_module_state` and without gradients."""
    probe, *other_probes = _make_probes(example)
    recorder = CallRecorder(model)
    try:
        with recorder.use_mode("record"):
            samples = [(probe, _clone(model(*_clone(probe))))]
    except RuntimeError as error:
        raise ValueError(f"the model does not run on example_input: {error}") from error
    for inputs in other_probes:
        with contextlib.suppress(Exception):  # a registered module may check its input's range
            samples.append((inputs, _clone(model(*_clone(inputs)))))

    program, mismatch = _export_and_compare(model, probe, recorder)
    for inputs, expected in reversed(samples):  # the graph is built from the first probe
        reader = GraphReader(model, recorder)
        outputs = reader.read_program(program, _clone(inputs))
        actual, expected = get_tensors([reader.values[n] for n in outputs]), get_tensors(expected)
        if not actual:
            raise ValueError("the model returns no tensor")
        if len(actual) != len(expected) or not all(map(_is_close, actual, expected)):
            mismatch = mismatch or (
                "the graph from torch.export does not reproduce the model's output. The model may "
                "be random in eval mode, keep state between calls, or compute outside torch"
            )
    return Graph(
        dict(zip(reader.inputs, _to_float64(example), strict=True)),
        [step for step in reader.steps.values() if step.op is not None],
        [reader.steps[node] for node in outputs if node in reader.steps],
        mismatch,
        [(flatten_tensors(_to_float64(x)), _to_float64(y)) for x, y in samples],
    )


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


def _export_and_compare(
    model: nn.Module, inputs: _Inputs, recorder: CallRecorder
) -> tuple[ExportedProgram, str | None]:
    """The functional program, and how its dataflow differs from eager mode's, if it does."""
    with recorder.use_mode("placeholder"):
        expected = _try_fingerprint(model, inputs)
    try:
        with warnings.catch_warnings(), recorder.use_mode("placeholder"):
            warnings.simplefilter("ignore")  # the eager runs have shown the model's own warnings
            program = torch.export.export(model, _clone(inputs), strict=False)
            _remove_inactive_dropout(program.graph)
            program.graph_module.recompile()
            actual = _try_fingerprint(lambda *args: run_program(program, args), inputs)
            functional_program = functionalize_program(program)
    except Exception as error:
        raise ValueError(
            f"torch.export cannot trace the model: {_summarize_error(error)}\nIf one module is the "
            "cause, such as one that branches on its input's values, use register_bound for it"
        ) from error
    if isinstance(expected, str):
        return functional_program, expected
    if actual != expected:
        return functional_program, (
            "the model runs different operations under torch.export than in eager mode. It may "
            "branch on torch.compiler.is_compiling() or on a tensor's type, catch an error of the "
            "tracer, be random in eval mode, or keep state between calls"
        )
    return functional_program, None


def _try_fingerprint(function: Any, inputs: _Inputs) -> list[int] | str:
    """Returns a failure as a message, since the rules' errors are more specific and come first."""
    try:
        return compute_fingerprint(function, _clone(inputs))
    except DataflowError as error:
        return str(error)
    except Exception as error:
        return f"the model cannot be compared with torch.export's graph: {_summarize_error(error)}"


def _summarize_error(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def _remove_inactive_dropout(graph: fx.Graph) -> None:
    """It aliases its input, but torch 2.11 traces a copy, which misses later in-place writes."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.dropout.default):
        x, rate, training = node.args
        if not (rate and training):
            node.target, node.args = torch.ops.aten.alias.default, (x,)


def _is_close(actual: Tensor, expected: Tensor) -> bool:
    """Both ran the same kernels, so the tolerance need only allow for a GPU's summation order."""
    if actual.shape != expected.shape:
        return False
    if not actual.is_floating_point() or actual.numel() == 0:
        return True
    scale = expected.nan_to_num(0, 0, 0).abs().max().item()
    tolerance = max(1e-3, 4 * torch.finfo(actual.dtype).eps) * scale
    return torch.allclose(actual, expected.to(actual), rtol=0, atol=tolerance, equal_nan=True)
