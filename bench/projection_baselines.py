"""Every PyTorch implementation of a projection, by its name `algorithm/execution`.

`lipkern._bench.torch_projections` describes those of `python -m lipkern bench`. These are added:

| Algorithm | Result |
| --- | --- |
| sort | The nearest point in l1 or l-infinity, by sorting each line |
| scale | Both methods in (2, inf) |
| renorm | The nearest point in (2, inf), by `Tensor.renorm_` |

| Execution | Meaning |
| --- | --- |
| compiled | `torch.compile` of one layer's function: dynamic shapes, or each distinct shape in l2 |
| graph, batched_graph | `torch.compile` of the whole loop, or of all batches |
"""

import functools
import math
from collections.abc import Callable

import torch
from compilation import compile_dynamic, compile_static
from torch import Tensor

from lipkern._bench import torch_projections as eager
from lipkern._bench.lines import Lines, get_magnitudes, rescale_by_norm_, soft_threshold_
from lipkern._bench.timing import Call, chain_calls
from lipkern._bench.torch_clipping import CLIPPING_ALGORITHMS, make_torch_clipping
from lipkern._bench.workload import Workload
from lipkern._core.geometry import Norm

UNIT_NORM = (2, math.inf)
_UNROLLED = ("loop", "batched", "compiled", "graph", "batched_graph")


def list_projection_implementations(workload: Workload) -> list[str]:
    executions: dict[str, tuple[str, ...]] = {"scale": _UNROLLED}
    if eager.can_clip(workload):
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


def make_torch_projection(
    workload: Workload, implementation: str, power_iterations: int = 4
) -> Call:
    if implementation not in (names := list_projection_implementations(workload)):
        raise ValueError(f"implementation must be in {names}, got {implementation!r}")
    algorithm, execution = implementation.split("/")
    is_compiled = execution == "compiled"
    if algorithm == "power":
        iterate_ = compile_static(eager.iterate_power_) if is_compiled else eager.iterate_power_
        calls = eager.make_power_calls(workload, power_iterations, iterate_)
    elif algorithm in CLIPPING_ALGORITHMS:
        calls = [make_torch_clipping(workload.weights, workload.caps, algorithm)]
    elif algorithm == "renorm":
        calls = [
            functools.partial(lines.weight[0, 0].renorm_, 2, 0, lines.cap.item())
            for lines in workload.list_lines()
        ]
    elif execution == "foreach":
        calls = eager.make_foreach_calls(workload.list_lines())
    else:
        make_calls = eager.make_batched_calls if "batched" in execution else eager.make_layer_calls
        calls = make_calls(_get_algorithm(workload, algorithm, is_compiled), workload.list_lines())
    call = chain_calls(*calls, *eager.make_batch_norm_calls(workload))
    return compile_static(call) if execution.endswith("graph") else call


def list_normalization_implementations(p: Norm) -> list[str]:
    return ["loop", "compiled", "graph", *["foreach"] * (p == "fro")]


def make_torch_normalization(matrices: list[Tensor], p: Norm, execution: str) -> Call:
    """Sets the l2 norm of each row, column or whole matrix to 1, in place."""
    if execution == "foreach":
        return lambda: torch._foreach_div_(matrices, torch._foreach_norm(matrices))
    dim = (0, 1) if p == "fro" else 1 if p == UNIT_NORM else 0
    normalize_ = compile_static(_normalize_) if execution == "compiled" else _normalize_
    call = chain_calls(*(functools.partial(normalize_, matrix, dim) for matrix in matrices))
    return compile_static(call) if execution == "graph" else call


def _normalize_(matrix: Tensor, dim: int | tuple[int, int]) -> None:
    """This is `F.normalize` without its copy."""
    matrix.div_(torch.linalg.vector_norm(matrix, dim=dim, keepdim=True).clamp_(min=1e-12))


def _get_algorithm(workload: Workload, name: str, is_compiled: bool) -> eager.LineProjection:
    wrap: Callable = compile_dynamic if is_compiled else lambda function: function
    if name == "sort":
        return wrap(_project_by_sorting_)
    if workload.p == UNIT_NORM:
        return wrap(_project_units_ if workload.method == "nearest" else _rescale_units_)
    return eager.get_line_algorithms(workload, wrap)[name]


def _sort_threshold(rows: Tensor, cap: Tensor) -> Tensor:
    """Returns the threshold of each line of the last dimension: the largest candidate."""
    sums = rows.sort(descending=True).values.cumsum(-1)
    counts = torch.arange(1, rows.shape[-1] + 1, device=rows.device)
    return sums.sub_(cap).div_(counts).amax(-1, keepdim=True).clamp_(min=0)


def _project_by_sorting_(lines: Lines) -> None:
    magnitudes, cap = get_magnitudes(lines), lines.cap[..., 0]
    if lines.is_row_wise:
        threshold = _sort_threshold(magnitudes[..., 0], cap)[..., None]
    elif not lines.phases:
        threshold = _sort_threshold(magnitudes[..., 0].mT.contiguous(), cap)[:, :, None]
    else:
        threshold = torch.zeros_like(magnitudes[:, :, :1])
        for taps in lines.phases:
            rows = magnitudes.transpose(2, 3).index_select(4, taps).flatten(3)
            threshold[..., taps] = _sort_threshold(rows, cap)[:, :, None]
    soft_threshold_(lines.weight, threshold)


def _rescale_units_(lines: Lines) -> None:
    """Rescales in the (2, inf) norm."""
    norms = torch.linalg.vector_norm(lines.weight, dim=3, keepdim=True)
    rescale_by_norm_(lines.weight, norms.amax(2, keepdim=True), lines.cap)


def _project_units_(lines: Lines) -> None:
    """Moves to the nearest point in the (2, inf) norm."""
    norms = torch.linalg.vector_norm(lines.weight, dim=3, keepdim=True)
    rescale_by_norm_(lines.weight, norms, lines.cap)
