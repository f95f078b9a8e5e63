"""Propagates a Lipschitz bound from the inputs through the graph."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal

from torch import Tensor

from .._core.geometry import DIAGONAL, Layer
from . import rounding
from .chains import ChainTracker
from .ellipsoid import Ellipsoid
from .graph import Graph, Step
from .head import compute_class_vectors, find_head
from .layer_bounds import compute_layer_upper_bounds
from .radii import ClassVectors
from .rules import Affine, Gains


def propagate_bounds(
    graph: Graph,
    rules: Mapping[Step, Gains | Affine],
    p: float,
    on_layer: Callable[[Step, Layer, float], None],
) -> tuple[Decimal, ClassVectors | None]:
    """Returns the model's bound and, if it ends in a dense layer, its class vectors.

    Calls `on_layer` with each layer's upper bound.
    """
    # ‖Δ step‖ ≤ bounds[step] · ‖Δ inputs‖
    bounds = dict.fromkeys(graph.inputs, Decimal(1))
    head = find_head(graph, rules)
    chains = ChainTracker(rules if p == 2 else {}, head.source if head else None)
    batch_norms = _find_foldable_batch_norms(rules)
    folded_bounds: dict[Step, Decimal] = {}
    for step, rule in rules.items():
        if isinstance(rule, Gains):
            terms = [rounding.multiply(bounds[operand], gain) for operand, gain in rule.terms]
            bounds[step] = rounding.compute_norm(terms, p if rule.disjoint else 1)
        else:
            layer = rule.layer._replace(weight=rule.layer.weight.double())
            norms = batch_norms.get(step, {})
            upper, *folded = compute_layer_upper_bounds(layer, p, list(norms.values()))
            if not math.isfinite(upper):
                raise step.location.make_error(
                    step.name.lstrip("_"), "its norm is too large for float64"
                )
            on_layer(step, layer, upper)
            for norm_step, gain in zip(norms, folded, strict=True):
                if math.isfinite(gain):
                    folded_bounds[norm_step] = rounding.multiply(bounds[rule.source], gain)
            bound = rounding.multiply(bounds[rule.source], upper)
            bounds[step] = min(bound, folded_bounds.get(step, bound))
        bounds[step] = chains.advance(step, bounds)
    bound = rounding.compute_norm([bounds[step] for step in graph.outputs], p)
    if head is None:
        return bound, None
    features = chains.ellipsoids.get(head.source) or Ellipsoid(bounds[head.source])
    return bound, compute_class_vectors(head, features)


def _find_foldable_batch_norms(
    rules: Mapping[Step, Gains | Affine],
) -> dict[Step, dict[Step, Tensor]]:
    """For each layer, the batch norms that scale its output channels, with their scales."""
    batch_norms: dict[Step, dict[Step, Tensor]] = {}
    for step, rule in rules.items():
        if isinstance(rule, Affine) and rule.layer.geometry.kind == DIAGONAL:
            source_rule = rules.get(rule.source)
            if isinstance(source_rule, Affine) and source_rule.channels_first:
                batch_norms.setdefault(rule.source, {})[step] = rule.layer.weight
    return batch_norms
