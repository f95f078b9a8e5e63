"""Keeps a sampler's chain within its caps. csrc/common/reflection.h explains the method."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .._backends.reference import reflection as reference
from .._backends.reference.lines import has_disjoint_patterns, has_row_lines
from .._core.geometry import DIAGONAL, FROBENIUS, Norm, is_spectral
from .._core.layout import allocate_norms
from .._layers.registry import WeightSpec
from .layer_state import LayerState
from .lines import LineProjection
from .plan import PlannedBatch


class Chain(NamedTuple):
    """A sampler's whole tensors for one parameter, in one layout and at least in float32."""

    position: Tensor
    """The parameter after the update."""
    start: Tensor
    """The parameter before the update. A reflection may overwrite it."""
    momentum: Tensor | None
    preconditioner: Tensor | None
    noise_variance: float | Tensor
    """The variance of an element's step without a gradient, at a preconditioner of 1."""

    def list_tensors(self) -> list[Tensor | None]:
        return [self.position, self.start, self.momentum, self.preconditioner]


def require_reflection(states: Iterable[LayerState], p: Norm, equality: bool) -> None:
    """Raises unless each weight is in one line at most, so that each line has a ball of its own."""
    uses: dict[Tensor, list[LayerState]] = {}
    for state in states:
        geometry, others = state.spec.geometry, uses.setdefault(state.get_parameter(), [])
        problem = ""
        if equality:
            problem = "equality=True leaves no interior to reflect into. Use equality=False"
        elif p == FROBENIUS and geometry.kind == DIAGONAL:
            problem = "no reflection is implemented for gains with p='fro'. Use p=math.inf"
        elif is_spectral(geometry, p):
            problem = "no reflection is implemented for p=2. Use p=(2, math.inf), math.inf or 1"
        elif not has_row_lines(geometry, p) and not has_disjoint_patterns(geometry):
            problem = f"its lines overlap under {geometry.padding_mode} padding. Use p=math.inf"
        elif tied := next((x for x in others if _have_crossing_lines(x.spec, state.spec)), None):
            problem = f"its weight is also that of {tied.name!r}, whose lines differ. Cap only one"
        if problem:
            raise ValueError(
                f"a sampler cannot keep its density under the cap of layer {state.name!r}, since "
                f"{problem}, or map the layer to None in max_norm"
            )
        others.append(state)


def _get_view_key(spec: WeightSpec) -> WeightSpec:
    """Returns equal values for two maps that are the same view of a parameter."""
    return spec._replace(name="", label="", note="")


def _have_crossing_lines(first: WeightSpec, second: WeightSpec) -> bool:
    if first.rows and second.rows and first.transposed == second.transposed:
        is_overlapping = first.rows[0] < second.rows[1] and second.rows[0] < first.rows[1]
        return is_overlapping and _get_view_key(first) != _get_view_key(second)
    return _get_view_key(first) != _get_view_key(second)


class Reflection:
    """The layers of a plan that one sampler updates."""

    def __init__(
        self, batches: Sequence[PlannedBatch], parameters: set[Tensor], p: Norm, equality: bool
    ) -> None:
        self._batches = batches
        self.uses: dict[Tensor, list[tuple[PlannedBatch, int]]] = {}
        """For each capped parameter, the batch and the index of each of its layers."""
        for batch in batches:
            for i, state in enumerate(batch.states):
                if (parameter := state.get_parameter()) in parameters:
                    self.uses.setdefault(parameter, []).append((batch, i))
        require_reflection(
            [x.states[i] for x, i in itertools.chain(*self.uses.values())], p, equality
        )

    def record_norms(self) -> None:
        """Measures what the update reached, which the metrics report. Every rank must call it."""
        for batch in self._batches:
            if not is_spectral(batch.states[0].spec.geometry, batch.projection.constraint_set.p):
                batch.synchronize_variances()
                batch.unreflected_norms = batch.projection.measure()

    def reflect_(self, chains: Mapping[Tensor, Chain]) -> None:
        layers: dict[PlannedBatch, dict[int, Chain]] = {}
        for parameter, chain in chains.items():
            uses = self.uses[parameter]
            if len(uses) > 1:  # Of tied layers, the one with the tightest cap counts.
                uses = sorted(uses, key=lambda use: -use[0].caps[use[1]])
                uses = list({x.states[i].spec.rows: (x, i) for x, i in uses}.values())
            for batch, i in uses:
                layers.setdefault(batch, {})[i] = chain
        for batch, by_index in layers.items():
            _reflect_batch_(batch, dict(sorted(by_index.items())))


def _reflect_batch_(batch: PlannedBatch, chains: Mapping[int, Chain]) -> None:
    subset, views = batch.projection.constraint_set.select(list(chains)), []
    for j, (i, chain) in enumerate(chains.items()):
        spec, variance = batch.states[i].spec, subset.variances[j]
        if batch.states[i].needs_gathering():
            variance = spec.get_layer(batch.states[i].module, chain.position).variance
        views.append([None if x is None else spec.view_weight(x) for x in chain.list_tensors()])
        subset.weights[j] = spec.view_weight(chain.position)
        subset.variances[j] = None if variance is None else variance.to(chain.position.device)
    projection = LineProjection(subset)
    call = _C.describe_lines(projection.get_line_arguments(allocate_norms(subset.weights), None))
    noise_variances = [chain.noise_variance for chain in chains.values()]
    tensors: Any = map(list, zip(*views, strict=True))
    if call.reflect(*tensors, noise_variances):  # type: ignore[call-arg]
        return
    for j, (_, start, momentum, preconditioner) in enumerate(views):
        assert start is not None
        layer, patterns = subset.get_layer(j), projection.patterns[j]
        reference.reflect_(
            layer,
            subset.p,
            patterns,
            subset.caps[j],
            start,
            momentum,
            preconditioner,
            noise_variances[j],
        )
