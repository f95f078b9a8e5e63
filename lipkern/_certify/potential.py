"""The ℓ2 bound of a convex potential layer, a·x - Wᵀ·H·σ(W·x + b), for a diagonal H ≥ 0.

If σ has slopes in [0, 1], the layer changes by (a·I - WᵀHSW)·Δx for a diagonal S in [0, 1]. That
matrix is symmetric, and has eigenvalues from a - ‖√H·W‖² to a.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._core.geometry import CONV, CONV_TRANSPOSE, DENSE, Layer
from .graph import Step
from .layer_bounds import compute_layer_upper_bounds
from .rounding import LINALG_ERROR, round_down, round_up
from .rules import Affine, Gains
from .rules.arithmetic import get_linear_factor, get_scalar
from .rules.base import VIEW_OPS
from .rules.selections import SELECTION_OPS, Selection
from .weights import compute_max_abs, get_output_rows, group_weight, scale_output_channels

# The second weight may be off a multiple of the first by this fraction, as one rounding to
# bfloat16 is. The difference is added to the bound.
_MAX_RELATIVE_RESIDUAL = 2.0**-8


def bound_potential_layer(
    step: Step, rules: Mapping[Step, Gains | Affine], layer_norms: Mapping[Step, float]
) -> Gains | None:
    """`layer_norms` has the ℓ2 bound of each earlier layer."""
    if step.name not in ("add", "sub", "rsub") or len(step.operands) != 2:
        return None
    alpha = step.args["alpha"]
    coefficients = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[step.name]
    summands = [
        _trace_multiple(operand, step.shape, coefficient)
        for operand, coefficient in zip(step.operands, coefficients, strict=True)
    ]
    for skip, branch in (summands, summands[::-1]):
        if gains := _match_summands(skip, branch, rules, layer_norms):
            return gains
    return None


type _Multiple = tuple[Selection, list[float]]
"""A selection times a list of scalars, plus a constant."""


def _trace_multiple(step: Step, shape: torch.Size, coefficient: float) -> _Multiple:
    path, factors = [], [coefficient]
    while True:
        if step.name in SELECTION_OPS:
            path.append(step)
        elif (factor := get_scalar(get_linear_factor(step))) and _keeps_shape(step):
            factors.append(factor)
        else:
            return Selection(step, tuple(reversed(path)), shape), factors
        (step,) = step.operands


def _keeps_shape(step: Step) -> bool:
    return [operand.shape for operand in step.operands] == [step.shape]


def _match_summands(
    skip: _Multiple,
    branch: _Multiple,
    rules: Mapping[Step, Gains | Affine],
    layer_norms: Mapping[Step, float],
) -> Gains | None:
    (skip_selection, skip_factors), (branch_selection, branch_factors) = skip, branch
    if not isinstance(second := rules.get(branch_selection.root), Affine):
        return None
    hidden, slope_factors = _trace_monotone(second.source, rules)
    first = rules.get(hidden)
    if not isinstance(first, Affine) or first.axis is None or first.axis != second.axis:
        return None
    source, source_factors = _trace_multiple(first.source, first.source.shape, 1)
    if source.root is not skip_selection.root or source.shape != branch_selection.root.shape:
        return None
    # Each element of the branch must meet the element of the first layer's input at its index.
    indices = branch_selection.compute_indices()
    met_indices = source.compute_indices().reshape(-1)[indices]
    if not met_indices.equal(skip_selection.compute_indices()):
        return None
    if indices.reshape(-1).bincount().max() > 1:
        return None
    adjoint = _convert_to_adjoint_weight(first, second)
    if adjoint is None or (fit := _fit_unit_scales(first.layer, adjoint)) is None:
        return None

    unit_scales, residual = fit
    skip_scale = _multiply([*skip_factors, *(1 / x for x in source_factors)])
    factors = [-skip_scale.sign(), *branch_factors, *slope_factors]
    steps = _multiply([*factors, unit_scales.view(-1, *[1] * (-1 - first.axis))])
    if not (steps >= 0).all():
        return None
    # A step that varies with the pixel or the input's index counts with its largest value.
    steps = steps.movedim(first.axis, 0).reshape(len(unit_scales), -1).amax(1)
    if (steps == steps[0]).all():
        norm = layer_norms[hidden] * math.sqrt(steps[0])
    else:
        weight = first.layer.weight.double()
        scaled = scale_output_channels(first.layer._replace(weight=weight), steps.sqrt())
        (norm,) = compute_layer_upper_bounds(scaled, 2)
    identity_gain = abs(skip_scale.item())
    excess = round_up(norm * norm) - round_down(identity_gain)
    error = compute_max_abs(_multiply([*factors, residual, layer_norms[hidden]]))
    if not math.isfinite(excess + error) or not identity_gain:
        return None
    return Gains([(first.source, round_up(max(identity_gain, excess) + error))])


def _trace_monotone(
    step: Step, rules: Mapping[Step, Gains | Affine]
) -> tuple[Step, list[Tensor | float]]:
    """The source of a chain of elementwise steps, whose slope is from 0 to the factors' product."""
    factors: list[Tensor | float] = []
    while isinstance(rule := rules.get(step), Gains) and _keeps_shape(step):
        if (factor := get_linear_factor(step)) is not None:
            factors.append(factor)
        elif rule.min_slope is not None and rule.min_slope >= 0:
            factors.append(rule.terms[0][1])
        elif step.name not in VIEW_OPS:
            break
        (step,) = step.operands
    return step, factors


def _multiply(factors: Sequence[Tensor | float]) -> Tensor:
    """The product, through logarithms, so that no partial product overflows or underflows."""
    tensors = [torch.as_tensor(x, dtype=torch.float64) for x in factors]
    logarithm = sum((x.abs().log() for x in tensors), torch.zeros((), dtype=torch.float64))
    return math.prod((x.sign() for x in tensors), start=logarithm.exp())


def _convert_to_adjoint_weight(first: Affine, second: Affine) -> Tensor | None:
    """The weight that makes a layer with the geometry of `first` the adjoint of `second`.

    The input of each must have the shape of the other's output.
    """
    weight, geometry, target = second.layer.weight, second.layer.geometry, first.layer.geometry
    kinds = {geometry.kind, target.kind}
    if kinds == {DENSE}:
        return weight.T
    options = ("groups", "stride", "dilation", "padding_mode")
    if any(getattr(geometry, name) != getattr(target, name) for name in options):
        return None
    offsets = [before for before, _ in geometry.padding]
    if kinds == {CONV} and set(geometry.stride) == {1}:
        is_periodic = (
            geometry.padding_mode == "circular" and geometry.input_size == target.input_size
        )
        if geometry.padding_mode != "zeros" and not is_periodic:
            return None
        offsets = [axis.extent - 1 - axis.before for axis in geometry.get_axes(weight.shape)]
        weight = group_weight(second.layer).transpose(1, 2).flatten(0, 1)
        weight = weight.flip(list(range(2, weight.dim())))
    elif kinds != {CONV, CONV_TRANSPOSE}:
        return None
    return weight if offsets == [before for before, _ in target.padding] else None


def _fit_unit_scales(layer: Layer, weight: Tensor) -> tuple[Tensor, float] | None:
    """Scales of the output channels of `layer` that give `weight`, and the residual's ℓ2 bound."""
    scale, target_scale = compute_max_abs(layer.weight), compute_max_abs(weight)
    if weight.shape != layer.weight.shape or not (scale and target_scale):
        return None
    rows = get_output_rows(layer).double() / scale  # This keeps squares in range.
    targets = get_output_rows(layer._replace(weight=weight)).double() / target_scale
    ratios = ((rows * targets).sum(1) / (rows * rows).sum(1)).nan_to_num(0, 0, 0)
    residual, norm = (targets - ratios[:, None] * rows).norm().item(), targets.norm().item()
    if not residual <= _MAX_RELATIVE_RESIDUAL * norm:
        return None
    # A convolution's norm is at most the sum of its taps' norms.
    residual = (residual + LINALG_ERROR * norm) * math.sqrt(weight[0, 0].numel())
    return _multiply([ratios, target_scale, 1 / scale]), residual * target_scale
