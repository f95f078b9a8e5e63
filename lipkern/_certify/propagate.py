"""Propagates Lipschitz bounds from the inputs through the graph.

If the norms of the inputs and the outputs differ, each step has a bound in both and in any norm
between them. Layers and the inequalities between norms carry a bound from one norm to another.
"""

import itertools
import math
from collections.abc import Callable, Mapping
from decimal import Decimal

from torch import Tensor

from .._core.geometry import DIAGONAL, Layer
from . import rounding
from .chains import ChainTracker
from .graph import Graph, Step
from .head import compute_class_vectors, find_head
from .layer_bounds import compute_layer_upper_bounds, compute_mixed_upper_bound
from .links import Link
from .norm_pair import NormPair
from .partitions import PartitionTracker
from .potential import bound_potential_layer
from .radii import ClassVectors
from .rules import Affine, Gains

type Rules = Mapping[Step, Gains | Affine]


def propagate_bounds(
    graph: Graph,
    rules: Mapping[float, Rules],
    norms: NormPair,
    on_layer: Callable[[Step, Layer, float], None],
) -> tuple[Decimal, list[ClassVectors]]:
    """Returns the model's bound and, if it ends in a dense layer, its class vectors in each norm.

    `rules` has the rules in each of `norms.orders`. Calls `on_layer` with each layer's upper bound.
    """
    trackers = {p: _BoundTracker(graph, rules[p], norms.input, p) for p in norms.orders}
    for step, rule in rules[norms.input].items():
        if isinstance(rule, Gains):
            for tracker in trackers.values():
                tracker.advance(step)
        else:
            layer = rule.layer._replace(weight=rule.layer.weight.double())
            on_layer(step, layer, _advance_layer(step, rule.source, layer, trackers, norms))
        for source, target in itertools.permutations(trackers.values(), 2):
            gain = NormPair(source.p, target.p).compute_identity_norm(step.shape.numel())
            target.tighten(step, rounding.multiply(source.bounds[step], gain))
    size = sum(step.shape.numel() for step in graph.outputs)
    bound = min(
        rounding.multiply(
            tracker.partitions.compute_joint_bound(graph.outputs),
            NormPair(p, norms.output).compute_identity_norm(size),
        )
        for p, tracker in trackers.items()
    )
    return bound, list(filter(None, (x.compute_class_vectors() for x in trackers.values())))


def _advance_layer(
    step: Step,
    source: Step,
    layer: Layer,
    trackers: Mapping[float, "_BoundTracker"],
    norms: NormPair,
) -> float:
    """Returns the layer's own bound from `norms.input` to `norms.output`."""
    uppers = {NormPair(p, p): x.advance_layer(step, source, layer) for p, x in trackers.items()}
    for pair in itertools.starmap(NormPair, itertools.combinations(norms.orders, 2)):
        uppers[pair] = compute_mixed_upper_bound(layer, pair)
        if math.isfinite(uppers[pair]):
            bound = rounding.multiply(trackers[pair.input].bounds[source], uppers[pair])
            trackers[pair.output].tighten(step, bound)
    sizes = source.shape.numel(), step.shape.numel()
    return min(norms.convert_bound(upper, pair, *sizes) for pair, upper in uppers.items())


class _BoundTracker:
    """Keeps ‖Δ step‖ₚ ≤ bounds[step] · ‖Δ inputs‖. It must advance in the graph's order."""

    def __init__(self, graph: Graph, rules: Rules, input_order: float, p: float) -> None:
        size = sum(step.shape.numel() for step in graph.inputs)
        input_bound = Decimal.from_float(NormPair(input_order, p).compute_identity_norm(size))
        self.p, self.bounds = p, dict.fromkeys(graph.inputs, input_bound)
        self._rules = rules
        self._links: dict[Step, Link] = {}
        self._layer_norms: dict[Step, float] = {}
        self._batch_norms = _find_foldable_batch_norms(rules)
        self._folded_gains: dict[Step, Gains] = {}
        self._head = find_head(graph, rules)
        self._chains = ChainTracker(rules if p == 2 else {}, self._head and self._head.source)
        self.partitions = PartitionTracker(rules, self._links, self.bounds, p)

    def advance(self, step: Step) -> None:
        rule = self._rules[step]
        assert isinstance(rule, Gains)
        potential = None
        if self.p == 2:
            potential = bound_potential_layer(step, self._rules, self._layer_norms)
        self._select_link(step, [rule, rule.alternative, potential])
        self.bounds[step] = self.partitions.refine_bound(step)

    def advance_layer(self, step: Step, source: Step, layer: Layer) -> float:
        """Returns the layer's own bound."""
        batch_norms = self._batch_norms.get(step, {})
        upper, *folded = compute_layer_upper_bounds(layer, self.p, list(batch_norms.values()))
        if not math.isfinite(upper):
            raise step.location.make_error(
                step.name.lstrip("_"), "its norm is too large for float64"
            )
        self._layer_norms[step] = upper
        for norm_step, gain in zip(batch_norms, folded, strict=True):
            if math.isfinite(gain):
                self._folded_gains[norm_step] = Gains([(source, gain)])
        self._select_link(step, [Gains([(source, upper)]), self._folded_gains.get(step)])
        return upper

    def _select_link(self, step: Step, candidates: list[Gains | None]) -> None:
        links = [Link.from_gains(gains) for gains in candidates if gains is not None]
        links += filter(None, [self._chains.advance(step)])
        self._links[step] = min(links, key=lambda link: link.compute_bound(self.bounds))
        self.bounds[step] = self._links[step].compute_bound(self.bounds)

    def tighten(self, step: Step, bound: Decimal) -> None:
        """Applies a bound that was proved in another norm."""
        if bound < self.bounds[step]:
            self.bounds[step] = bound
            self._chains.restart(step)

    def compute_class_vectors(self) -> ClassVectors | None:
        if self._head is None:
            return None
        root, features = self._chains.get_ellipsoid(self._head.source)
        return compute_class_vectors(self._head, features.scale(self.bounds[root]), self.p)


def _find_foldable_batch_norms(rules: Rules) -> dict[Step, dict[Step, Tensor]]:
    """For each layer, the batch norms that scale its output channels, with their scales."""
    batch_norms: dict[Step, dict[Step, Tensor]] = {}
    for step, rule in rules.items():
        if isinstance(rule, Affine) and rule.layer.geometry.kind == DIAGONAL:
            source_rule = rules.get(rule.source)
            if isinstance(source_rule, Affine) and source_rule.channels_first:
                batch_norms.setdefault(rule.source, {})[step] = rule.layer.weight
    return batch_norms
