"""The entry point: validates arguments, traces the model and computes both bounds."""

import contextlib
import functools
import itertools
import math
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._core.geometry import Layer
from .._utils.example_input import move_example_input
from .certificate import Certificate, LayerBounds
from .graph import Graph, Step, flatten_tensors
from .layer_bounds import compute_mixed_lower_bound
from .module_state import isolate_module_state
from .norm_pair import NormPair
from .precision import describe_arithmetic
from .propagate import propagate_bounds
from .radii import OutputBounds
from .reader import get_tensors
from .registry import RegisteredCall
from .rounding import round_up_to_float
from .rules import Affine, apply_rules
from .search import SHORT_SEARCH_STEPS, compute_slope, search_max_slope
from .trace import trace_model

# The default search evaluates about this many activations, within these step counts.
_SEARCH_ACTIVATION_BUDGET, _MIN_SEARCH_STEPS, _MAX_SEARCH_STEPS = 2 * 10**7, SHORT_SEARCH_STEPS, 96
_PROGRESS_DELAY_SECONDS = 2.0
# This allows for rounding inside the eager model, such as TF32's, which its dtype does not reveal.
_PROBE_SLOPE_TOLERANCE = 1.01


def certify(
    model: nn.Module,
    example_input: Any,
    p: float | tuple[float, float],
    *,
    search_steps: int | None = None,
    progress: bool = True,
) -> Certificate:
    """Proves ‖model(x) - model(y)‖ₚ ≤ upper · ‖x - y‖ₚ for all x and y of the example's shape.

    The bound is for the model in eval mode and in exact arithmetic. The model is not modified.

    Args:
        model: a module that `torch.export` can trace. The bound is that of calling this object,
            with its wrappers and hooks.
        example_input: a tensor, or a tuple of `forward`'s positional arguments. Its
            floating-point tensors count as one vector, and everything else is held fixed. It is
            moved to the model's device.
        p: 1, 2 or `math.inf`, for the inputs and the outputs alike, or a pair (input, output) of
            them, such as `(1, math.inf)`.
        search_steps: gradient steps in the search for `.lower`; 0 skips it. By default 3 to 96,
            fewer for larger models.
        progress: whether a run of more than two seconds shows a progress bar.

    Raises:
        ValueError: naming the operation and its module, if one has no known bound; or if the
            exported graph differs from the eager model.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.Sigmoid())
        >>> _ = torch.nn.init.ones_(model[0].weight)
        >>> round(certify(model, torch.zeros(1, 4), math.inf).upper, 6)
        1.0
    """
    norms = NormPair.parse(p)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if search_steps is not None and (type(search_steps) is not int or search_steps < 0):
        raise ValueError(f"search_steps must be a non-negative integer, got {search_steps!r}")
    example = example_input if type(example_input) is tuple else (example_input,)
    if not any(x.is_meta for x in (*model.parameters(), *model.buffers())):  # Tracing rejects it.
        example = move_example_input(example, model)
    device_types = {"cpu", *_get_device_types(example)}
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        for device_type in device_types:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(isolate_module_state(model))
        graph = trace_model(model, example)
        with torch.device("cpu"):
            return certify_graph(graph, norms, search_steps, progress)


def _get_device_types(example: tuple[Any, ...]) -> set[str]:
    """Validates `example` and returns its tensors' device types."""
    tensors = get_tensors(example)
    if any(x.is_complex() for x in tensors) or not any(x.is_floating_point() for x in tensors):
        types = [x.dtype if isinstance(x, Tensor) else type(x).__name__ for x in example]
        raise TypeError(f"example_input must contain a real floating-point tensor, got {types}")
    if any(x.is_floating_point() and (x.numel() == 0 or not x.isfinite().all()) for x in tensors):
        raise ValueError("example_input must not be empty or contain NaN or infinity")
    return {x.device.type for x in tensors}


def certify_graph(
    graph: Graph, norms: NormPair, search_steps: int | None, progress: bool
) -> Certificate:
    rules = {p: apply_rules(graph, p) for p in norms.orders}  # This fails before any slow work.
    if graph.mismatch:
        raise graph.mismatch
    if search_steps is None:
        activation_count = 1 + sum(step.shape.numel() for step in graph.steps)
        search_steps = min(
            _MAX_SEARCH_STEPS, max(_MIN_SEARCH_STEPS, _SEARCH_ACTIVATION_BUDGET // activation_count)
        )
    calls = {step: step.op for step in graph.steps if isinstance(step.op, RegisteredCall)}
    layer_bounds: dict[Step, LayerBounds] = {}
    layer_count = sum(isinstance(rule, Affine) for rule in rules[norms.input].values())
    with tqdm(
        total=layer_count + len(calls) + search_steps,
        desc="certify",
        delay=_PROGRESS_DELAY_SECONDS,
        leave=False,
        disable=not progress,
    ) as progress_bar:

        def on_layer(step: Step, layer: Layer, upper: float) -> None:
            lower = compute_mixed_lower_bound(layer, norms, upper)
            layer_bounds[step] = LayerBounds(layer.geometry.kind, lower, upper)
            progress_bar.update()

        for step, call in calls.items():
            layer_bounds[step] = _compute_registered_bounds(step, call, norms, search_steps)
            progress_bar.update()
        bound, class_vectors = propagate_bounds(graph, rules, norms, on_layer)
        lower = 0.0
        if bound:
            dtypes = [torch.float64, *(step.dtype for step in calls)]
            precision = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
            example = flatten_tensors(list(graph.inputs.values()))
            lower = search_max_slope(
                graph.make_function, example, norms, search_steps, precision, progress_bar.update
            )

    layers: dict[str, LayerBounds] = {}
    for step in filter(layer_bounds.__contains__, graph.steps):
        # A module that runs more than once is listed with its largest upper bound.
        if step.label not in layers or layer_bounds[step].upper > layers[step.label].upper:
            layers[step.label] = layer_bounds[step]
    upper = round_up_to_float(bound)
    probe_slope = _compute_probe_slope(graph, norms)
    if lower > upper or probe_slope > _PROBE_SLOPE_TOLERANCE * upper:
        raise ValueError(
            f"cannot certify the model: the graph from torch.export has a bound of {upper:g}, "
            f"but the model has a slope of {max(lower, probe_slope):g}"
        )
    outputs = OutputBounds(
        [output.shape for output in graph.samples[0][1]],
        class_vectors,
        graph.mixes_batch,
        describe_arithmetic(graph),
    )
    p = norms.input if norms.input == norms.output else (norms.input, norms.output)
    return Certificate(p, lower, upper if upper < math.inf else bound, layers, outputs)


def _compute_probe_slope(graph: Graph, norms: NormPair) -> float:
    """The model's largest slope between two probes."""
    eps = max(torch.finfo(step.dtype).eps for step in (*graph.inputs, *graph.steps))
    samples = [(x, flatten_tensors(outputs)) for x, outputs in graph.samples if outputs]
    # The first probe runs twice, and kernels may round differently when gradients are enabled.
    pairs = (x for x in itertools.combinations(samples, 2) if not x[0][0].equal(x[1][0]))
    slopes = (compute_slope(a, b, f_a, f_b, norms, eps) for (a, f_a), (b, f_b) in pairs)
    return max(slopes, default=0.0)


def _compute_registered_bounds(
    step: Step, call: RegisteredCall, norms: NormPair, search_steps: int
) -> LayerBounds:
    def call_flattened(x: Tensor) -> Tensor:
        return call(x.view(call.example.shape)).reshape(-1)

    example = call.example.to("cpu", torch.float64).reshape(-1)
    search = functools.partial(search_max_slope, lambda _: call_flattened, example)
    lowers, uppers = {}, []
    for p in norms.orders:  # The proof may use the registered bound in each of them.
        lower, upper = search(NormPair(p, p), search_steps, step.dtype), call.get_bound(p)
        if lower > upper:
            raise step.location.make_error(
                "a registered module", f"its bound is {upper:g}, but it has a slope of {lower:g}"
            )
        lowers[NormPair(p, p)] = lower
        uppers.append(norms.convert_bound(upper, NormPair(p, p), len(example), step.shape.numel()))
    lower = lowers[norms] if norms in lowers else search(norms, search_steps, step.dtype)
    return LayerBounds("registered", lower, min(uppers))
