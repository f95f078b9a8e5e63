"""The table of every operation that `certify` supports, by its ATen name."""

import math

from ..graph import NoBoundError, Step
from ..rounding import round_up
from . import activations, arithmetic, concatenation, layers, resampling
from .base import (
    SPLIT_OPS,
    VIEW_OPS,
    Affine,
    Gains,
    Rule,
    make_pointwise_rule,
    make_unary_rule,
    make_unsupported_rule,
)

__all__ = ["RULES", "Affine", "Gains", "apply_rule"]

# A * stands for 1d, 2d and 3d. Slopes given as decimals are extrema, rounded outwards.
_TABLE: dict[str, Rule] = {
    # Layers
    "linear": layers.parse_linear,
    "matmul mm mv addmm": layers.parse_matmul,
    "conv* conv_transpose* convolution": layers.parse_convolution,
    "batch_norm _native_batch_norm_legit_no_training": layers.parse_batch_norm,
    "registered": make_unary_rule(layers.bound_registered),
    # Arithmetic
    "add sub rsub": arithmetic.bound_add,
    "mul": arithmetic.bound_multiply,
    "div": arithmetic.bound_divide,
    "cat concat concatenate stack hstack vstack slice_scatter select_scatter": (
        concatenation.bound_concatenation
    ),
    "where masked_fill clamp clamp_min clamp_max clip copy fill": arithmetic.bound_selection,
    "max min maximum minimum amax amin sort topk": arithmetic.bound_order_statistic,
    # Moving or dropping elements. Dropout in eval mode leaves nothing in the graph.
    " ".join((*VIEW_OPS, *SPLIT_OPS)): make_unary_rule(1.0),
    "permute transpose t flip roll rot90": make_unary_rule(1.0),
    "pixel_shuffle pixel_unshuffle channel_shuffle": make_unary_rule(1.0),
    "slice select diagonal tril triu": make_unary_rule(1.0),
    # Repeating elements
    "pad constant_pad_nd expand repeat tile repeat_interleave unfold im2col": make_unary_rule(
        resampling.bound_copy
    ),
    "index index_select gather": make_unary_rule(resampling.bound_copy),
    "upsample_nearest* _upsample_nearest_exact*": make_unary_rule(resampling.bound_nearest),
    # Pooling and interpolation
    "sum mean cumsum avg_pool* adaptive_avg_pool*": make_unary_rule(resampling.bound_average),
    "upsample_linear1d upsample_bilinear2d upsample_trilinear3d": make_unary_rule(
        resampling.bound_interpolation
    ),
    "_upsample_bilinear2d_aa upsample_bicubic2d": make_unary_rule(resampling.bound_interpolation),
    "max_pool* max_pool*_with_indices": make_unary_rule(resampling.bound_max_pool),
    "adaptive_max_pool*": make_unary_rule(resampling.bound_adaptive_max_pool),
    # Activations
    "relu relu6 hardtanh tanh atan log_sigmoid": make_pointwise_rule((0, 1.0)),
    "abs neg sin cos": make_pointwise_rule((None, 1.0)),
    "leaky_relu prelu rrelu": make_pointwise_rule(activations.bound_leaky_relu),
    "elu": make_pointwise_rule(activations.bound_elu),
    "celu": make_pointwise_rule(activations.bound_celu),
    "selu": make_pointwise_rule((0, 1.758100)),
    "gelu": make_pointwise_rule(activations.bound_gelu),
    "silu": make_pointwise_rule((-0.099840, 1.099840)),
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
    "layer_norm group_norm instance_norm": make_unary_rule(activations.bound_normalization),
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


def apply_rule(step: Step, p: float) -> Gains | Affine:
    try:
        return _evaluate_rule(step, p)
    except NoBoundError as reason:
        raise step.location.make_error(step.name.lstrip("_"), reason) from None


def _evaluate_rule(step: Step, p: float) -> Gains | Affine:
    if step.dtype.is_complex:
        raise NoBoundError("complex numbers are not supported")
    if not step.dtype.is_floating_point:
        raise NoBoundError(f"its result is {step.dtype}, so it is not continuous")
    if step.shape.numel() == 0 or all(operand.shape.numel() == 0 for operand in step.operands):
        return Gains([])
    reinterprets = step.name == "view" and "dtype" in step.args
    if step.name not in RULES or reinterprets or (step.output and step.name not in SPLIT_OPS):
        raise NoBoundError(
            "no global Lipschitz bound is known for it. If you can prove one for the module, "
            "register it with register_bound"
        )
    result = RULES[step.name](step, p)
    if isinstance(result, Gains) and not all(math.isfinite(gain) for _, gain in result.terms):
        raise NoBoundError("it scales by infinity, or divides by zero")
    return result
