"""A model's projection in plain PyTorch. An implementation is named `algorithm/execution`.

| Algorithm | Result |
| --- | --- |
| sort | The nearest point in l1 or l-infinity, by sorting each line |
| converge | The same, by iterating the threshold until it converges |
| fixed | The same, with the fewest iterations that suffice for the workload, and no check |
| scale | Rescaling in l1 or l-infinity, and both methods in (2, inf) |
| renorm | The nearest point in (2, inf), by `Tensor.renorm_` |
| power | Rescaling in l2, after warm-started power iterations, which promise no accuracy |
| eigh, newton_schulz | Clipping singular values, for a model without convolutions |

| Execution | Meaning |
| --- | --- |
| loop | One layer at a time |
| foreach | `torch._foreach_*` over the layers |
| batched | Layers of equal shape are concatenated, projected together and copied back |
| compiled | `torch.compile` of one layer's function: dynamic shapes, or each distinct shape in l2 |
| graph, batched_graph | `torch.compile` of the whole loop, or of all batches |
"""

import functools
from collections import defaultdict
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .._certify.layer_bounds import get_input_shape
from .._core.geometry import CONV_TRANSPOSE, DENSE, DIAGONAL, Geometry
from . import lines as line_ops
from .compilation import compile_dynamic, compile_static
from .lines import Lines, rescale_by_norm_
from .timing import Call, chain_calls
from .torch_clipping import CLIPPING_ALGORITHMS, make_torch_clipping
from .workload import UNIT_NORM, Workload

_EAGER = ("loop", "foreach", "batched")
_UNROLLED = ("loop", "batched", "compiled", "graph", "batched_graph")
_INPUT_GRADIENT_ONLY = (True, False, False)


def list_projection_implementations(workload: Workload) -> list[str]:
    executions: dict[str, tuple[str, ...]] = {"scale": _UNROLLED}
    if workload.p == 2 and workload.method == "nearest" and _has_plain_matrices(workload):
        executions = dict.fromkeys(CLIPPING_ALGORITHMS, ("batched",))
    elif workload.p == 2:
        executions = {"power": ("loop", "compiled", "graph")}
    elif workload.has_thresholds:
        executions = {"sort": _UNROLLED, "converge": _UNROLLED[:3], "fixed": _UNROLLED}
    elif workload.p != UNIT_NORM:
        executions = {"scale": (*_UNROLLED, "foreach")}
    elif workload.method == "nearest":
        executions["renorm"] = ("loop",)
    return [f"{name}/{execution}" for name in executions for execution in executions[name]]


def _has_plain_matrices(workload: Workload) -> bool:
    return all(x.geometry.kind == DENSE and x.weight.itemsize > 2 for x in workload.layers)


def is_eager(implementation: str) -> bool:
    """For the name of a projection's or a step's implementation."""
    return implementation.rpartition("/")[2] in _EAGER


def make_torch_projection(
    workload: Workload, implementation: str, power_iterations: int = 4
) -> Call:
    if implementation not in (names := list_projection_implementations(workload)):
        raise ValueError(f"implementation must be in {names}, got {implementation!r}")
    algorithm, execution = implementation.split("/")
    if algorithm == "power":
        calls = [_make_power_iteration(workload, power_iterations, execution == "compiled")]
    elif algorithm in CLIPPING_ALGORITHMS:
        calls = [make_torch_clipping(workload.weights, workload.caps, algorithm)]
    elif algorithm == "renorm":
        calls = [
            functools.partial(lines.weight[0, 0].renorm_, 2, 0, lines.cap.item())
            for lines in workload.list_lines()
        ]
    elif execution == "foreach":
        calls = [_make_foreach_rescale(workload.list_lines())]
    else:
        project_ = _get_algorithm(workload, algorithm, execution == "compiled")
        make_calls = _make_batched_calls if execution.startswith("batched") else _make_layer_calls
        calls = make_calls(project_, workload.list_lines())
    call = chain_calls(*calls, *_make_batch_norm_calls(workload))
    return compile_static(call) if execution.endswith("graph") else call


def _get_algorithm(workload: Workload, name: str, is_compiled: bool) -> Callable[[Lines], None]:
    wrap: Callable = compile_dynamic if is_compiled else lambda function: function
    if name == "converge":
        return line_ops.make_converging_projection(wrap)
    if name == "fixed":
        project_, count = line_ops.project_by_fixed_iterations_, workload.threshold_iterations
        return functools.partial(wrap(project_), iterations=count)
    if name == "sort":
        return wrap(line_ops.project_by_sorting_)
    if workload.p != UNIT_NORM:
        return wrap(line_ops.rescale_)
    return wrap(
        line_ops.project_units_ if workload.method == "nearest" else line_ops.rescale_units_
    )


def _make_layer_calls(project_: Callable[[Lines], None], layers: list[Lines]) -> list[Call]:
    # detach() hides the base tensor, whose shape the compiler would otherwise specialise on.
    return [functools.partial(project_, x._replace(weight=x.weight.detach())) for x in layers]


def _make_batched_calls(project_: Callable[[Lines], None], layers: list[Lines]) -> list[Call]:
    groups = defaultdict(list)
    for lines in layers:
        phases = tuple(tuple(taps.tolist()) for taps in lines.phases)
        groups[lines.weight.shape, lines.is_row_wise, phases].append(lines)

    def make_call(group: list[Lines]) -> Call:
        if len(group) == 1:
            return _make_layer_calls(project_, group)[0]
        weights = [lines.weight.detach() for lines in group]
        caps, first = torch.cat([lines.cap for lines in group]), group[0]

        def call() -> None:
            batch = torch.cat(weights)
            project_(Lines(batch, caps, first.is_row_wise, first.phases, first.same_phase))
            torch._foreach_copy_(weights, batch.split(1))

        return call

    return list(map(make_call, groups.values()))


def _make_foreach_rescale(layers: list[Lines]) -> Call:
    weights = [lines.weight for lines in layers]
    caps = torch.cat([lines.cap for lines in layers]).flatten()

    def call() -> None:
        sums = list(map(line_ops.sum_lines, layers, torch._foreach_abs(weights)))
        factors = (caps / torch.stack(torch._foreach_max(sums))).clamp_(max=1)
        torch._foreach_mul_(weights, factors.to(weights[0].dtype).unbind())

    return call


def _make_batch_norm_calls(workload: Workload) -> list[Call]:
    """All batch norms are concatenated, since each is too small to be worth its own calls."""
    pairs = zip(workload.layers, workload.caps, strict=True)
    selected = [(layer, cap) for layer, cap in pairs if layer.geometry.kind == DIAGONAL]
    if not selected:
        return []
    weights = [layer.weight for layer, _ in selected]
    variances = [layer.variance for layer, _ in selected if layer.variance is not None]
    sizes, device, is_nearest = (
        list(map(len, weights)),
        weights[0].device,
        workload.method == "nearest",
    )
    indices = torch.repeat_interleave(torch.tensor(sizes, device=device))
    caps = torch.tensor([cap for _, cap in selected], device=device)[indices]
    eps = torch.tensor([layer.geometry.eps for layer, _ in selected], device=device)[indices]

    def call() -> None:
        gains, limits = torch.cat(weights), (torch.cat(variances) + eps).sqrt_().mul_(caps)
        if is_nearest:
            gains = gains.clamp(-limits, limits)
        else:
            ratios = gains.abs() / limits
            largest = ratios.new_ones(len(sizes)).scatter_reduce_(0, indices, ratios, "amax")
            gains = gains / largest[indices]
        torch._foreach_copy_(weights, gains.to(weights[0].dtype).split(sizes))

    return [call]


def _iterate_power_(weight: Tensor, geometry: Geometry | None, vector: Tensor) -> Tensor:
    """Advances `vector`, and returns the squared norm. Any padding is treated as zeros."""
    if (g := geometry) is None:
        product = F.linear(vector, weight) @ weight
    else:
        padding, transposed = [before for before, _ in g.padding], g.kind == CONV_TRANSPOSE
        options = g.stride, padding, g.dilation, transposed, g.output_padding, g.groups
        output = torch.convolution(vector, weight, None, *options)
        product = torch.ops.aten.convolution_backward.default(
            output, vector, weight, None, *options, _INPUT_GRADIENT_ONLY
        )[0]
    squared_norm = torch.linalg.vector_norm(product)
    vector.copy_(product.div_(squared_norm))
    return squared_norm


def _make_power_iteration(workload: Workload, iterations: int, is_compiled: bool) -> Call:
    """On each layer's real operator, in at least float32."""
    geometries = workload.infer_geometries()
    dtype = torch.promote_types(workload.weights[0].dtype, torch.float32)
    iterate_ = compile_static(_iterate_power_) if is_compiled else _iterate_power_
    operators = []
    for module, layer, cap in zip(workload.modules, workload.layers, workload.caps, strict=True):
        if layer.geometry.kind != DIAGONAL:
            geometry = geometries[module][0] if module in geometries else None
            shape = get_input_shape(layer._replace(geometry=geometry or layer.geometry))
            vector = torch.randn(shape, dtype=dtype, device=layer.weight.device)
            operators.append((layer.weight, geometry, vector, cap))

    def call() -> None:
        for weight, geometry, vector, cap in operators:
            matrix = weight.to(dtype)
            for _ in range(iterations):
                squared_norm = iterate_(matrix, geometry, vector)
            rescale_by_norm_(weight, squared_norm.sqrt(), cap)

    return call
