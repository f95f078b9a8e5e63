"""The table of every operation that `certify` supports, by its ATen name."""

import math

from ..graph import Graph, IncompletePatternError, NoBoundError, Step
from ..rounding import round_up
from . import activations, arithmetic, layers, normalization, norms, products, resampling
from .base import (
    SPLIT_OPS,
    Affine,
    Gains,
    Rule,
    make_pointwise_rule,
    make_unary_rule,
    make_unsupported_rule,
)
from .selections import CONCATENATION_OPS, PERMUTATION_OPS, SCATTER_OPS

__all__ = ["RULES", "Affine", "Gains", "apply_rule", "apply_rules"]

_UNKNOWN_ERROR = (
    "no global Lipschitz bound is known for it. If you can prove one for the module, register it "
    "with register_bound"
)

# A * stands for 1d, 2d and 3d. Slopes given as decimals are extrema, rounded outwards.
_TABLE: dict[str, Rule] = {
    # Layers
    "linear": layers.parse_linear,
    "matmul mm mv addmm": layers.parse_matmul,
    "conv* conv_transpose* convolution": layers.parse_convolution,
    "batch_norm _native_batch_norm_legit_no_training": layers.parse_batch_norm,
    "registered": layers.bound_registered,
    # Arithmetic
    "add rsub": arithmetic.bound_add,
    "sub": normalization.bound_subtraction,
    "lerp": arithmetic.bound_lerp,
    "mul": products.bound_multiply,
    "div": products.bound_divide,
    " ".join((*CONCATENATION_OPS, *SCATTER_OPS)): arithmetic.bound_concatenation,
    "where masked_fill clamp clamp_min clamp_max clip copy fill": arithmetic.bound_selection,
    "max min maximum minimum amax amin sort topk": arithmetic.bound_order_statistic,
    # Moving or dropping elements. Dropout in eval mode leaves nothing in the graph.
    " ".join((*PERMUTATION_OPS, *SPLIT_OPS)): make_unary_rule(1.0),
    "slice select diagonal tril triu": make_unary_rule(1.0),
    # Repeating elements
    "pad constant_pad_nd expand repeat tile repeat_interleave unfold im2col": make_unary_rule(
        resampling.bound_copy
    ),
    "index index_select gather": make_unary_rule(resampling.bound_copy),
    "upsample_nearest* _upsample_nearest_exact*": make_unary_rule(resampling.bound_nearest),
    # Pooling and interpolation
    " ".join((*resampling.AVERAGE_OPS, "cumsum")): make_unary_rule(resampling.bound_average),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": make_unary_rule(
        resampling.bound_interpolation
    ),
    "_upsample_bilinear2d_aa upsample_bicubic2d": make_unary_rule(resampling.bound_interpolation),
    "max_pool* max_pool*_with_indices adaptive_max_pool*": make_unary_rule(
        resampling.bound_max_pool
    ),
    # Norms
    " ".join(norms.NORM_OPS): make_unary_rule(norms.bound_norm),
    "pow square sqrt rsqrt reciprocal": norms.bound_power,
    "hypot": norms.bound_hypot,
    # Activations
    "relu relu6 hardtanh tanh atan log_sigmoid": make_pointwise_rule((0, 1.0)),
    "abs neg sin cos": make_pointwise_rule((None, 1.0)),
    "leaky_relu prelu rrelu": make_pointwise_rule(activations.bound_leaky_relu),
    "elu": make_pointwise_rule(activations.bound_elu),
    "celu": make_pointwise_rule(activations.bound_celu),
    "selu": make_pointwise_rule((0, 1.758100)),
    "gelu": make_pointwise_rule(activations.bound_gelu),
    "silu": make_pointwise_rule(activations.SILU_SLOPES),
    "mish": make_pointwise_rule((-0.112527, 1.088499)),
    "hardswish": make_pointwise_rule((-0.5, 1.5)),
    "sigmoid": make_pointwise_rule((0, 0.25)),
    "hardsigmoid": make_pointwise_rule((0, round_up(1 / 6))),
    "erf": make_pointwise_rule((0, round_up(2 / math.sqrt(math.pi)))),
    "softplus": make_pointwise_rule(activations.bound_softplus),
    "threshold": make_pointwise_rule(activations.bound_threshold),
    "lipkern::group_sort": make_unary_rule(1.0),
    "logsumexp": make_unary_rule(1.0),
    "softmax": make_unary_rule(0.5),
    "log_softmax": make_unary_rule(activations.bound_log_softmax),
    "layer_norm group_norm instance_norm": make_unary_rule(normalization.bound_standardization),
    "rms_norm": make_unary_rule(normalization.bound_rms_norm),
    # Known to have no bound
    "scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd": (
        make_unsupported_rule("attention has no global bound")
    ),
    "glu": make_unsupported_rule(arithmetic.PRODUCT_ERROR),
    "native_dropout": make_unsupported_rule("it is random, even in eval mode"),
    "_native_batch_norm_legit _native_batch_norm_legit_functional": make_unsupported_rule(
        "it normalises by the statistics of its input, not by running ones"
    ),
}

RULES: dict[str, Rule] = {
    pattern.replace("*", rank): rule
    for patterns, rule in _TABLE.items()
    for pattern in patterns.split()
    for rank in ("1d", "2d", "3d")
}


def apply_rules(graph: Graph, p: float) -> dict[Step, Gains | Affine]:
    """The rules of the steps that the outputs' bounds depend on, in the graph's order.

    The rule of a pattern's last step skips the others, which need no bound of their own.
    """
    for step in graph.steps:  # No pattern may skip one of these.
        if reason := _find_dtype_error(step):
            raise _locate_error(step, reason)
    rules: dict[Step, Gains | Affine] = {}
    errors: list[tuple[Step, NoBoundError]] = []
    required = set(graph.outputs)
    for step in filter(required.__contains__, reversed(graph.steps)):
        try:
            rules[step] = apply_rule(step, p)
        except NoBoundError as error:
            errors.insert(0, (step, error))
            required.update(step.operands)
        else:
            required.update(rules[step].sources)
    if errors:  # A pattern's last step has the reason why it does not match.
        raise _locate_error(*min(errors, key=lambda x: isinstance(x[1], IncompletePatternError)))
    return dict(reversed(rules.items()))


def _locate_error(step: Step, reason: object) -> ValueError:
    return step.location.make_error(step.name.lstrip("_"), reason)


def _find_dtype_error(step: Step) -> str | None:
    if step.dtype.is_complex:
        return "complex numbers are not supported"
    if not step.dtype.is_floating_point:
        return f"its result is {step.dtype}, so it is not continuous"
    return _UNKNOWN_ERROR if step.name == "view" and "dtype" in step.args else None


def apply_rule(step: Step, p: float) -> Gains | Affine:
    if step.shape.numel() == 0 or all(operand.shape.numel() == 0 for operand in step.operands):
        return Gains([])
    if step.name not in RULES or (step.output and step.name not in SPLIT_OPS):
        raise NoBoundError(_UNKNOWN_ERROR)
    result = RULES[step.name](step, p)
    if isinstance(result, Gains) and not all(math.isfinite(gain) for _, gain in result.terms):
        raise NoBoundError("it scales by infinity, or divides by zero")
    return result
