"""Bounds a concatenation whose operands depend on different parts of one tensor.

In ℓ1 and ℓ2, ‖Δ result‖ₚᵖ is kept below a weighted sum of |Δ element|ᵖ over a frontier of steps.
The latest step is replaced by its sources until one step remains, whose largest weight gives the
bound. Weights on disjoint slices do not add up, which is what bounds of whole tensors miss.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import torch
from torch import Tensor

from .._utils.compat import tree_map_only
from . import rounding
from .graph import Step
from .links import Link
from .rounding import CEILING_CONTEXT, round_up, round_up_to_float
from .rules import Affine, Gains
from .rules.arithmetic import is_scalar_multiple
from .rules.selections import CONCATENATION_OPS, PERMUTATION_OPS, SCATTER_OPS, SELECTION_OPS
from .sorted_pairs import find_sorted_pairs

_JOIN_OPS = (*CONCATENATION_OPS, *SCATTER_OPS)
# A rescaled weight is raised to this value, which exceeds any that underflows.
_MIN_RELATIVE_WEIGHT = 2.0**-100
# A longer search stores its result, so that an unrolled loop takes linear time. A shorter one is
# repeated, which is tighter if the concatenation shares a step with another operand.
_MAX_REPEATED_EXPANSIONS = 64


class _Weights(NamedTuple):
    """The weight of each element is `scale`, times its entry in the flat `elements`, if any."""

    scale: Decimal
    elements: Tensor | None = None

    def compute_max(self) -> Decimal:
        largest = 1.0 if self.elements is None else self.elements.max().item()
        return rounding.multiply(self.scale, largest)

    def add(self, other: "_Weights") -> "_Weights":
        if self.elements is None and other.elements is None:
            return _Weights(CEILING_CONTEXT.add(self.scale, other.scale))
        scale = max(self.scale, other.scale)
        first, second = self._rescale(scale), other._rescale(scale)
        total = first + second  # A sum with zero is exact.
        return _Weights(scale, total.where((first == 0) | (second == 0), total * round_up(1.0)))

    def _rescale(self, scale: Decimal) -> Tensor:
        elements = torch.ones(1, dtype=torch.float64) if self.elements is None else self.elements
        if scale == self.scale:
            return elements
        ratio = round_up(round_up_to_float(CEILING_CONTEXT.divide(self.scale, scale)))
        return (elements * ratio).clamp_min(_MIN_RELATIVE_WEIGHT)


class PartitionTracker:
    """`links` and `bounds` are read when they are needed, so they may grow after construction."""

    def __init__(
        self,
        rules: Mapping[Step, Gains | Affine],
        links: Mapping[Step, Link],
        bounds: Mapping[Step, Decimal],
        p: float,
    ) -> None:
        self._rules, self._links, self._bounds, self._p = rules, links, bounds, p
        self._indices = {step: index for index, step in enumerate(rules)}
        self._stored_frontiers: dict[Step, dict[Step, _Weights]] = {}
        # The search from a concatenation also covers the concatenations that only it reads.
        self._starts = {
            source
            for step, rule in rules.items()
            if step.name not in _JOIN_OPS
            for source in rule.sources
            if source.name in _JOIN_OPS
        }

    @functools.cached_property
    def _partners(self) -> dict[Step, Step]:
        return find_sorted_pairs(self._rules)

    def refine_bound(self, step: Step) -> Decimal:
        """The bound of `step`, which is smaller than before if it concatenates disjoint parts."""
        return self.compute_joint_bound([step]) if step in self._starts else self._bounds[step]

    def compute_joint_bound(self, steps: Sequence[Step]) -> Decimal:
        """The bound of `steps` as one vector."""
        bound = rounding.compute_norm([self._bounds[step] for step in steps], self._p)
        if self._p not in (1, 2):  # The ℓ∞ norm of the bounds is already the largest of them.
            return bound
        frontier: dict[Step, _Weights] = {}
        self._merge(frontier, ((step, _Weights(Decimal(1))) for step in steps))
        expansion_count = 0
        while frontier and (len(frontier) > 1 or _is_join_in(frontier, steps)):
            step = max(frontier, key=self._get_priority)
            if step not in self._rules:  # Only inputs remain, and they count as one vector.
                break
            self._merge(frontier, self._expand(step, frontier))
            expansion_count += 1
        if len(steps) == 1 and expansion_count > _MAX_REPEATED_EXPANSIONS:
            self._stored_frontiers[steps[0]] = frontier
        products = (
            rounding.multiply(self._bounds[step], self._compute_root(weights.compute_max()))
            for step, weights in frontier.items()
        )
        return min(bound, max(products, default=Decimal(0)))

    def _compute_root(self, weight: Decimal) -> Decimal:
        return weight if self._p == 1 else rounding.compute_sqrt(weight)

    def _get_priority(self, step: Step) -> int:
        """A sorted pair has the index of its first step, so both weights are final by then."""
        return min(self._indices.get(x, -1) for x in (step, self._partners.get(step, step)))

    def _merge(
        self, frontier: dict[Step, _Weights], entries: Iterator[tuple[Step, _Weights]]
    ) -> None:
        for step, weights in entries:
            if step.shape.numel() and self._bounds[step] and weights.compute_max():
                frontier[step] = frontier[step].add(weights) if step in frontier else weights

    def _expand(
        self, step: Step, frontier: dict[Step, _Weights]
    ) -> Iterator[tuple[Step, _Weights]]:
        """Removes `step` from `frontier`, and returns the weights that replace it."""
        weights, rule = frontier.pop(step), self._rules[step]
        if (partner := self._partners.get(step)) in frontier:
            # The rule of either step bounds both together. Any other link bounds only its own.
            largest = max(weights.compute_max(), frontier.pop(partner).compute_max())
            first = self._rules[min(step, partner, key=self._indices.__getitem__)]
            assert isinstance(first, Gains)
            return self._distribute(Link.from_gains(first), _Weights(largest))
        is_uniform = weights.elements is None
        if is_uniform and step in self._stored_frontiers:
            return (
                (source, stored._replace(scale=rounding.multiply(stored.scale, weights.scale)))
                for source, stored in self._stored_frontiers[step].items()
            )
        keeps_uniform = is_uniform and step.name in (*PERMUTATION_OPS, *CONCATENATION_OPS)
        if step.name in (*SELECTION_OPS, *_JOIN_OPS) and not keeps_uniform:
            return _scatter_weights(step, weights)
        if isinstance(rule, Gains) and not is_uniform and _is_elementwise(step, rule):
            return self._distribute(Link.from_gains(rule), weights)
        return self._distribute(self._links[step], _Weights(weights.compute_max()))

    def _distribute(self, link: Link, weights: _Weights) -> Iterator[tuple[Step, _Weights]]:
        terms = [(source, gain) for source, gain in link.terms if gain and self._bounds[source]]
        total = link.compute_bound(self._bounds)
        for source, gain in terms:
            scale = rounding.multiply(weights.scale, gain)
            if self._p == 2 and (link.order == 2 or len(terms) == 1):
                scale = rounding.multiply(scale, gain)
            elif self._p == 2:  # By Cauchy-Schwarz, (Σ gᵢaᵢ)² ≤ (Σ gᵢbᵢ) · Σ gᵢaᵢ² / bᵢ.
                scale = CEILING_CONTEXT.divide(
                    rounding.multiply(scale, total), self._bounds[source]
                )
            yield source, weights._replace(scale=scale)


def _is_elementwise(step: Step, rule: Gains) -> bool:
    is_activation = rule.min_slope is not None or step.name in ("abs", "sin", "cos")
    return is_activation or is_scalar_multiple(step)


def _is_join_in(frontier: Mapping[Step, _Weights], steps: Sequence[Step]) -> bool:
    return any(step in frontier and step.name in _JOIN_OPS for step in steps)


def _scatter_weights(step: Step, weights: _Weights) -> Iterator[tuple[Step, _Weights]]:
    """Adds the weight of each element of `step` to the operand's element that it copies."""
    labels, count = {}, 1  # The label of a constant is 0.
    for operand in dict.fromkeys(step.operands):
        labels[operand] = torch.arange(count, count + operand.shape.numel()).view(operand.shape)
        count += operand.shape.numel()
    args = step.args
    if step.name in _JOIN_OPS:
        args = tree_map_only(Tensor, lambda x: torch.zeros(x.shape, dtype=torch.long), args)
    copied = step.call(tree_map_only(Step, labels.__getitem__, args)).reshape(-1)
    totals = copied.bincount(minlength=count)[1:].double()
    if weights.elements is not None:
        margin = round_up(1.0) if totals.max() > 1 else 1.0
        totals = copied.bincount(weights.elements, minlength=count)[1:] * margin
    chunks = totals.split([operand.shape.numel() for operand in labels])
    for operand, elements in zip(labels, chunks, strict=True):
        yield operand, _Weights(weights.scale, elements)
