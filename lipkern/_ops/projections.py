"""The ops that measure and project weights, and the adapter that sends a strategy's calls to them.

`variances` has the running variance of each diagonal layer, in order. `counts[i]` is incremented by
(whether the cap was exceeded, 1), unless `skip` is set.
"""

from collections.abc import Callable, Sequence
from typing import Any, override

import torch
from torch import Tensor

from .._backends import scale, spectral
from .._backends.lanczos_config import TrackingOptions, create_tracking_config
from .._core.geometry import DIAGONAL, FROBENIUS, decode_geometries, encode_geometries
from .._core.layout import allocate_norms, require_writable
from .._projections.base import ConstraintSet, Projection, TrackingState
from .._projections.convergence import converge_norms
from .._projections.lines import LineProjection
from .._projections.orthogonal import OrthogonalProjection
from .._projections.spectral import SpectralProjection
from .._utils.compat import has_memory, increment_versions, is_tracing, is_transform_active
from .autograd import attach_gradients, chain_gradients, detach_all, refuse_second_derivative
from .library import define_op

_GEOMETRY = "int[] geometry, float[] eps"  # As `encode_geometries` returns them.
_LINES = f"Tensor[] variances, {_GEOMETRY}, float[] p"  # `p` has one number, or a pair.
_FROBENIUS_PAIR = [2.0, 2.0]  # This `p` means "fro", the l2 norm over both axes.
_CAPS = "float[] caps, Tensor(b!)? counts, Tensor? skip"
_LINE_CAPS = f"{_CAPS}, bool equality=False"


def _decode(
    weights: list[Tensor],
    variances: list[Tensor],
    geometry: list[int],
    eps: list[float],
    p: Sequence[float] = (2,),
    method: str = "rescale",
    caps: Sequence[float] = (),
    equality: bool = False,
) -> ConstraintSet:
    geometries = decode_geometries(geometry, eps)
    diagonal = [i for i, each in enumerate(geometries) if each.kind == DIAGONAL]
    if not weights or len(weights) != len(geometries):
        raise ValueError(f"the geometry describes {len(geometries)} weights, got {len(weights)}")
    if len(variances) != len(diagonal):
        raise ValueError(f"the geometry describes {len(diagonal)} variances, got {len(variances)}")
    by_layer = list(map(dict(zip(diagonal, variances, strict=True)).get, range(len(weights))))
    norm: Any = p[0] if len(p) == 1 else FROBENIUS if p == _FROBENIUS_PAIR else tuple(p)
    return ConstraintSet(weights, by_layer, geometries, norm, equality, method, list(caps))


def _compute_line_gradients(
    weights: list[Tensor], variances: list[Tensor], *rest: Any
) -> list[Tensor]:
    (strategy := LineProjection(_decode(weights, variances, *rest))).check_geometry()
    return strategy.compute_gradients(variances)


def _project_lines_(*arguments: Any) -> Tensor:
    # The dispatcher omits `equality` if it has its default.
    *layers, counts, skip = arguments[:9]
    return LineProjection(_decode(*layers, *arguments[9:])).project_(counts, skip)


def _shrink_lines_(*arguments: Any) -> None:
    *layers, norms, caps, counts, skip = arguments[:9]
    constraint_set = _decode(*layers, "nearest", caps, *arguments[9:])  # type: ignore[call-arg]
    LineProjection(constraint_set).reduce_(norms, counts, skip)


def _get_spectral_plan(weights: list[Tensor], *geometry: Any) -> spectral.SpectralPlan:
    return spectral.get_plan(weights, _decode(weights, [], *geometry).geometries)


def _track_spectral_norms_(weights: list[Tensor], *arguments: Any) -> Tensor:
    *geometry, vectors, caps, iterations, tolerance, step_count, skip = arguments
    require_writable(vectors, "vector")
    plan = _get_spectral_plan(weights, *geometry)
    if len(caps) != len(weights) or not all(cap > 0 for cap in caps):
        raise ValueError(f"caps must have {len(weights)} positive entries, got {caps}")
    options = TrackingOptions(iterations, tolerance)
    config = create_tracking_config(options, 0, caps, step_count, skip)
    norms = plan.advance(weights, vectors, [], config).norms
    increment_versions(vectors)
    return norms


def _clip_spectral_(weights: list[Tensor], *arguments: Any) -> Tensor:
    geometry, eps, caps, counts, skip = arguments
    constraint_set = _decode(weights, [], geometry, eps, method="nearest", caps=caps)
    return SpectralProjection(constraint_set).project_(counts, skip)


def _orthogonalize_(weights: list[Tensor], *arguments: Any) -> Tensor:
    geometry, eps, caps, counts, skip = arguments
    constraint_set = _decode(weights, [], geometry, eps, method="nearest", caps=caps, equality=True)
    return OrthogonalProjection(constraint_set).project_(counts, skip)


def _fake_norms(weights: list[Tensor], *_: Any) -> Tensor:
    return allocate_norms(weights)


def _fake_gradients(weights: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(weight) for weight in weights]


def _fake_spectral_norms(weights: list[Tensor], *arguments: Any) -> tuple[Tensor, list[Tensor]]:
    plan = _get_spectral_plan(weights, *arguments[:2])
    return allocate_norms(weights), plan.allocate_vectors(weights[0])


_abs_norms = define_op(
    f"abs_norms(Tensor[] weights, {_LINES}) -> Tensor",
    lambda *layers: LineProjection(_decode(*layers)).measure(),
    _fake_norms,
)
_abs_norm_gradients = define_op(
    f"abs_norm_gradients(Tensor[] weights, {_LINES}) -> Tensor[]",
    _compute_line_gradients,
    _fake_gradients,
)
_abs_project_ = define_op(
    f"abs_project_(Tensor(a!)[] weights, {_LINES}, str method, {_LINE_CAPS}) -> Tensor",
    _project_lines_,
    _fake_norms,
)
_shrink_ = define_op(
    f"shrink_(Tensor(a!)[] weights, {_LINES}, Tensor norms, {_LINE_CAPS}) -> ()", _shrink_lines_
)
_scale_ = define_op(f"scale_(Tensor(a!)[] weights, Tensor norms, {_LINE_CAPS}) -> ()", scale.scale_)
_spectral_norms = define_op(
    f"spectral_norms(Tensor[] weights, {_GEOMETRY}, bool for_gradient) -> (Tensor, Tensor[])",
    lambda weights, *rest: converge_norms(_decode(weights, [], *rest[:2]), rest[2]),
    _fake_spectral_norms,
    synchronizes=True,
)
_spectral_norm_gradients = define_op(
    f"spectral_norm_gradients(Tensor[] weights, {_GEOMETRY}, Tensor[] vectors) -> Tensor[]",
    lambda weights, *rest: _get_spectral_plan(weights, *rest[:2]).compute_gradients(
        weights, rest[2]
    ),
    _fake_gradients,
)
define_op(
    f"track_spectral_norms_(Tensor[] weights, {_GEOMETRY}, Tensor(a!)[] vectors, float[] caps, "
    "int iterations, float tolerance, Tensor step_count, Tensor? skip) -> Tensor",
    _track_spectral_norms_,
    _fake_norms,
)
_clip_ = define_op(
    f"clip_spectral_(Tensor(a!)[] weights, {_GEOMETRY}, {_CAPS}) -> Tensor",
    _clip_spectral_,
    _fake_norms,
    synchronizes=True,
)
_orthogonalize_op = define_op(
    f"orthogonalize_(Tensor(a!)[] weights, {_GEOMETRY}, {_CAPS}) -> Tensor",
    _orthogonalize_,
    _fake_norms,
    synchronizes=True,
)


def _save_lines(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights, variances, *ctx.options = inputs
    # A forward pass changes running variances without incrementing their versions.
    ctx.save_for_backward(*weights, *[variance.clone() for variance in variances])


def _differentiate_lines(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    # An absolute sum is piecewise linear, so its gradient does not vary with the weight.
    is_linear = len(ctx.options[-1]) == 1
    saved = detach_all(ctx.saved_tensors) if is_linear else list(ctx.saved_tensors)
    weights, variances = saved[: len(grad)], saved[len(grad) :]
    gradients = chain_gradients(_abs_norm_gradients(weights, variances, *ctx.options), grad)
    return gradients, [None] * len(variances), None, None, None


def _save_spectral(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, list[Tensor]]) -> None:
    weights, *ctx.geometry, _ = inputs
    ctx.save_for_backward(*weights, *output[1])
    ctx.mark_non_differentiable(*output[1])


def _differentiate_spectral(ctx: Any, grad: Tensor, _: Any) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    gradients = _spectral_norm_gradients(saved[: len(grad)], *ctx.geometry, saved[len(grad) :])
    return chain_gradients(gradients, grad), None, None, None


torch.library.register_autograd(_abs_norms, _differentiate_lines, setup_context=_save_lines)
torch.library.register_autograd(
    _spectral_norms, _differentiate_spectral, setup_context=_save_spectral
)
torch.library.register_autograd(_abs_norm_gradients, refuse_second_derivative)
torch.library.register_autograd(_spectral_norm_gradients, refuse_second_derivative)


class DispatchedProjection(Projection):
    """Runs a strategy through torch's dispatcher, where compilers and tensor subclasses see it."""

    def __init__(self, strategy: Projection) -> None:
        super().__init__(strategy.constraint_set)
        self._strategy, self._is_spectral = strategy, isinstance(strategy, SpectralProjection)

    @override
    def set_caps(self, caps: list[float]) -> None:
        super().set_caps(caps)
        self._strategy.set_caps(caps)

    def _encode_layers(self) -> tuple[Any, ...]:
        """Returns the ops' arguments from `weights` to `p`."""
        weights, variances, geometries, p, *_ = self.constraint_set
        if self._is_spectral:
            return weights, *encode_geometries(geometries)
        diagonal = [variance for variance in variances if variance is not None]
        numbers = (
            _FROBENIUS_PAIR if isinstance(p, str) else list(p) if isinstance(p, tuple) else [p]
        )
        return weights, diagonal, *encode_geometries(geometries), numbers

    @override
    def check(self) -> None:
        if _has_memory(self.constraint_set):
            self._strategy.check()

    @override
    def measure(self) -> Tensor:
        weights, *arguments = self._encode_layers()
        if is_transform_active():
            return self._measure_under_transform(weights, *arguments)
        if not self._is_spectral:
            return _abs_norms(weights, *arguments)
        return _spectral_norms(weights, *arguments, needs_gradient(weights))[0]

    def _measure_under_transform(self, weights: list[Tensor], *arguments: Any) -> Tensor:
        """torch.func does not support the autograd formula that is registered with an op."""
        compute: Callable[[list[Tensor], list[Tensor]], list[Tensor]]
        if self._is_spectral:
            # A batched tensor does not show whether the tensor inside it requires a gradient.
            norms, saved = _spectral_norms(detach_all(weights), *arguments, torch.is_grad_enabled())
            compute = lambda xs, vectors: _spectral_norm_gradients(xs, *arguments, vectors)  # noqa: E731
        else:
            saved = [variance.detach().clone() for variance in arguments[0]]
            norms = _abs_norms(detach_all(weights), saved, *arguments[1:])
            compute = lambda xs, variances: _abs_norm_gradients(xs, variances, *arguments[1:])  # noqa: E731
        return attach_gradients(
            norms, weights, saved, compute, _is_piecewise_linear(self._strategy)
        )

    @override
    def reduce_(self, norms: Tensor, counts: Tensor | None, skip: Tensor | None) -> None:
        weights, *_, equality, method, caps = self.constraint_set
        if method == "rescale":
            _scale_(weights, norms, caps, counts, skip, equality)
        else:
            _shrink_(*self._encode_layers(), norms, caps, counts, skip, equality)

    @override
    def project_(self, counts: Tensor | None, skip: Tensor | None) -> Tensor:
        *_, equality, method, caps = self.constraint_set
        if not self._is_spectral:
            return _abs_project_(*self._encode_layers(), method, caps, counts, skip, equality)
        if method == "nearest":
            op = _orthogonalize_op if equality else _clip_
            return op(*self._encode_layers(), caps, counts, skip)
        return super().project_(counts, skip)

    @override
    def track_(
        self,
        counts: Tensor,
        skip: Tensor | None,
        states: list[TrackingState],
        options: TrackingOptions,
    ) -> Tensor:
        # A wrapper cannot share the plain vectors in `states`.
        if self._is_spectral and _has_memory(self.constraint_set):
            return self._strategy.track_(counts, skip, states, options)
        return self.project_(counts, skip)

    @override
    def correct_gradients_(self, gradients: list[Tensor | None]) -> None:
        if _has_memory(self.constraint_set):
            self._strategy.correct_gradients_(gradients)


def _is_piecewise_linear(strategy: Projection) -> bool:
    return isinstance(strategy, LineProjection) and isinstance(
        strategy.constraint_set.p, (int, float)
    )


def measure_differentiably(projection: Projection) -> Tensor:
    """Calls `measure`, whose result is differentiable only if `projection` is an adapter."""
    constraint_set = projection.constraint_set
    is_strategy = isinstance(projection, (LineProjection, SpectralProjection))
    if not (is_strategy and needs_gradient(constraint_set.weights)):
        return projection.measure()

    # Only autograd keeps the weights, so that it can release them.
    strategy_type, template = type(projection), constraint_set._replace(weights=[])

    def compute_gradients(weights: list[Tensor], saved: list[Tensor]) -> list[Tensor]:
        return strategy_type(template._replace(weights=weights)).compute_gradients(saved)

    with torch.no_grad():
        norms, saved = projection.measure_for_gradient()
    is_linear = _is_piecewise_linear(projection)
    return attach_gradients(norms, constraint_set.weights, saved, compute_gradients, is_linear)


def needs_gradient(weights: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)


def _has_memory(constraint_set: ConstraintSet) -> bool:
    variances = [variance for variance in constraint_set.variances if variance is not None]
    return all(map(has_memory, constraint_set.weights + variances))


def dispatch_if_needed(strategy: Projection) -> Projection:
    """Returns the strategy itself unless something must see its ops, or cannot be read by it."""
    if is_tracing() or not _has_memory(strategy.constraint_set):
        return DispatchedProjection(strategy)
    return strategy
