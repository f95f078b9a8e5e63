"""A model's projection in eager PyTorch. An implementation is named `algorithm/execution`.

| Algorithm | Result |
| --- | --- |
| converge | The nearest point in l1 or l-infinity, by iterating a threshold until it converges |
| fixed | The same, with the fewest iterations that suffice for the workload, and no check |
| scale | Rescaling in l1 or l-infinity |
| power | Rescaling in l2, after warm-started power iterations, which promise no accuracy |
| eigh, newton_schulz | Clipping singular values, for a model without convolutions |

| Execution | Meaning |
| --- | --- |
| loop | One layer at a time |
| foreach | `torch._foreach_*` over the layers |
| batched | Layers of equal shape are concatenated, projected together and copied back |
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
from .lines import Lines, rescale_by_norm_
from .timing import Call, chain_calls
from .torch_clipping import CLIPPING_ALGORITHMS, make_torch_clipping
from .workload import Workload

type LineProjection = Callable[[Lines], None]

_INPUT_GRADIENT_ONLY = (True, False, False)


def make_eager_projections(workload: Workload) -> dict[str, Call]:
    """Returns every implementation of the workload's norm and method."""
    if can_clip(workload):
        return {
            f"{name}/batched": make_torch_clipping(workload.weights, workload.caps, name)
            for name in CLIPPING_ALGORITHMS
        }
    layers, calls = workload.list_lines(), {}
    if workload.p == 2:
        calls["power/loop"] = make_power_calls(workload)
    else:
        for name, project_ in get_line_algorithms(workload).items():
            calls[f"{name}/loop"] = make_layer_calls(project_, layers)
            calls[f"{name}/batched"] = make_batched_calls(project_, layers)
        if workload.method == "rescale":
            calls["scale/foreach"] = make_foreach_calls(layers)
    batch_norm_calls = make_batch_norm_calls(workload)
    return {name: chain_calls(*calls[name], *batch_norm_calls) for name in calls}


def can_clip(workload: Workload) -> bool:
    """Returns whether the projection clips singular values of float32 or float64 matrices."""
    is_dense = all(x.geometry.kind == DENSE and x.weight.itemsize > 2 for x in workload.layers)
    return is_dense and workload.p == 2 and workload.method == "nearest"


def get_line_algorithms(
    workload: Workload, wrap: Callable = lambda function: function
) -> dict[str, LineProjection]:
    """Returns the algorithms for l1 and l-infinity. `wrap` can compile them."""
    if workload.method == "rescale":
        return {"scale": wrap(line_ops.rescale_)}
    fixed_ = wrap(line_ops.project_by_fixed_iterations_)
    return {
        "converge": line_ops.make_converging_projection(wrap),
        "fixed": functools.partial(fixed_, iterations=workload.threshold_iterations),
    }


def make_layer_calls(project_: LineProjection, layers: list[Lines]) -> list[Call]:
    # detach() hides the base tensor, whose shape the compiler would otherwise specialise on.
    return [functools.partial(project_, x._replace(weight=x.weight.detach())) for x in layers]


def make_batched_calls(project_: LineProjection, layers: list[Lines]) -> list[Call]:
    groups = defaultdict(list)
    for lines in layers:
        phases = tuple(tuple(taps.tolist()) for taps in lines.phases)
        groups[lines.weight.shape, lines.is_row_wise, phases].append(lines)

    def make_call(group: list[Lines]) -> Call:
        if len(group) == 1:
            return make_layer_calls(project_, group)[0]
        weights = [lines.weight.detach() for lines in group]
        caps, first = torch.cat([lines.cap for lines in group]), group[0]

        def call() -> None:
            batch = torch.cat(weights)
            project_(Lines(batch, caps, first.is_row_wise, first.phases, first.same_phase))
            torch._foreach_copy_(weights, batch.split(1))

        return call

    return list(map(make_call, groups.values()))


def make_foreach_calls(layers: list[Lines]) -> list[Call]:
    weights = [lines.weight for lines in layers]
    caps = torch.cat([lines.cap for lines in layers]).flatten()

    def call() -> None:
        sums = list(map(line_ops.sum_lines, layers, torch._foreach_abs(weights)))
        factors = (caps / torch.stack(torch._foreach_max(sums))).clamp_(max=1)
        torch._foreach_mul_(weights, factors.to(weights[0].dtype).unbind())

    return [call]


def make_batch_norm_calls(workload: Workload) -> list[Call]:
    """All batch norms are concatenated, since each is too small to be worth its own calls."""
    pairs = zip(workload.layers, workload.caps, strict=True)
    selected = [(layer, cap) for layer, cap in pairs if layer.geometry.kind == DIAGONAL]
    if not selected:
        return []
    weights = [layer.weight for layer, _ in selected]
    variances = [layer.variance for layer, _ in selected if layer.variance is not None]
    sizes, device = list(map(len, weights)), weights[0].device
    is_nearest = workload.method == "nearest"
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


def iterate_power_(weight: Tensor, geometry: Geometry | None, vector: Tensor) -> Tensor:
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


def make_power_calls(
    workload: Workload, iterations: int = 4, iterate_: Callable[..., Tensor] = iterate_power_
) -> list[Call]:
    """The iterations apply each layer's real operator, in at least float32."""
    geometries = workload.infer_geometries()
    dtype = torch.promote_types(workload.weights[0].dtype, torch.float32)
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

    return [call]
