"""How a weight acts on its input, and the descriptors in which ops receive that."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

DENSE = "dense"
CONV = "conv"
CONV_TRANSPOSE = "conv_transpose"
DIAGONAL = "batch_norm"

KINDS = (DENSE, CONV, CONV_TRANSPOSE, DIAGONAL)
type Norm = float | tuple[float, float] | str
TWO_TO_INF = (2.0, math.inf)
"""From l2 on the input to l-infinity on the output: the largest l2 norm of a unit's weights."""
ONE_TO_TWO = (1.0, 2.0)
"""From l1 on the input to l2 on the output: the largest l2 norm of the weights of one input."""
FROBENIUS = "fro"
LINE_NORMS = (1.0, math.inf, TWO_TO_INF, ONE_TO_TWO, FROBENIUS)

METHODS = ("nearest", "rescale")

PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    mode: str

    @property
    def extent(self) -> int:
        """Pixels from the first tap to the last, inclusive."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def smallest_input(self) -> int:
        """The shortest input that torch accepts."""
        widest = max(self.before, self.after)
        padding_needs = {"reflect": widest + 1, "circular": widest}.get(self.mode, 1)
        return max(1, padding_needs, self.extent - self.before - self.after)

    def count_outputs(self, inputs: int) -> int:
        return (inputs + self.before + self.after - self.extent) // self.stride + 1

    def count_transposed_outputs(self, inputs: int) -> int:
        """Of a transposed convolution without output padding."""
        return (inputs - 1) * self.stride + self.extent - self.before - self.after


class Geometry(NamedTuple):
    """Everything about a layer except its tensors. Tuples have one entry per spatial axis."""

    kind: str
    groups: int = 1
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    padding: tuple[tuple[int, int], ...] = ()
    padding_mode: str = "zeros"
    output_padding: tuple[int, ...] = ()
    input_size: tuple[int, ...] | None = None
    eps: float = 0.0

    @property
    def is_conv(self) -> bool:
        return self.kind in (CONV, CONV_TRANSPOSE)

    def get_axes(self, weight_shape: Sequence[int]) -> list[Axis]:
        return [
            Axis(taps, self.stride[i], self.dilation[i], *self.padding[i], self.padding_mode)
            for i, taps in enumerate(weight_shape[2:])
        ]

    def get_sizes(self, weight_shape: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Input and output size of the plain convolution with this weight.

        A transposed convolution is that convolution's adjoint, so its input is the second size.
        """
        assert self.input_size is not None
        axes = self.get_axes(weight_shape)
        if self.kind == CONV_TRANSPOSE:
            narrow = self.input_size
            wide = tuple(
                axis.count_transposed_outputs(n) + extra
                for n, axis, extra in zip(narrow, axes, self.output_padding, strict=True)
            )
            fits = min(wide) >= 1
        else:
            wide = self.input_size
            narrow = tuple(axis.count_outputs(n) for n, axis in zip(wide, axes, strict=True))
            fits = all(n >= axis.smallest_input for n, axis in zip(wide, axes, strict=True))
        if not fits:
            raise ValueError(
                f"input_size {self.input_size} is too small for a kernel of "
                f"{tuple(weight_shape[2:])} with dilation {self.dilation} and "
                f"{self.padding_mode} padding {self.padding}"
            )
        return wide, narrow


class Layer(NamedTuple):
    """One linear map."""

    weight: Tensor
    geometry: Geometry
    variance: Tensor | None = None
    """A diagonal layer multiplies by `weight / sqrt(variance + geometry.eps)`."""


type Geometries = tuple[Geometry, ...]


def is_spectral(geometry: Geometry, p: Norm) -> bool:
    """Whether the norm is a singular value, rather than the largest sum over a line."""
    return p == 2 and geometry.kind != DIAGONAL


def has_squares(geometry: Geometry, p: Norm) -> bool:
    """Whether a line's norm is the root of its sum of squares, rather than its absolute sum."""
    return p == FROBENIUS or (p in (TWO_TO_INF, ONE_TO_TWO) and geometry.kind != DIAGONAL)


def _is_induced_norm(p: Any) -> bool:
    is_scalar = isinstance(p, (int, float)) or getattr(p, "ndim", None) == 0
    return is_scalar and not isinstance(p, bool) and p in (1, 2, math.inf)


def check_p(p: Any) -> float:
    if not _is_induced_norm(p):
        raise ValueError(f"p must be 1, 2 or math.inf, got {p!r}")
    return float(p)


def check_norm(p: Any) -> Norm:
    if isinstance(p, (tuple, list)) and tuple(p) in (TWO_TO_INF, ONE_TO_TWO):
        return TWO_TO_INF if tuple(p) == TWO_TO_INF else ONE_TO_TWO
    if isinstance(p, str) and p == FROBENIUS:
        return FROBENIUS
    if not _is_induced_norm(p):
        raise ValueError(
            f"p must be 1, 2 or math.inf, or (2, math.inf), (1, 2) or 'fro', got {p!r}"
        )
    return float(p)


def check_method(method: Any) -> str:
    if not isinstance(method, str) or method not in METHODS:
        raise ValueError(f"method must be {' or '.join(map(repr, METHODS))}, got {method!r}")
    return method


def format_norm(p: Norm) -> str:
    if isinstance(p, str):
        return p
    return f"l{p[0]:g},{p[1]:g}" if isinstance(p, tuple) else f"l{p:g}"


def encode_geometries(geometries: Sequence[Geometry]) -> tuple[list[int], list[float]]:
    """The ops' `geometry` and `eps`.

    Each layer is its kind, groups, padding mode and rank, and then for each axis its stride,
    dilation, two paddings, output padding and input size, which is 0 if it is unknown.
    """
    fields: list[int] = []
    for g in geometries:
        rank = len(g.stride)
        fields += [KINDS.index(g.kind), g.groups, PADDING_MODES.index(g.padding_mode), rank]
        for i in range(rank):
            size = g.input_size[i] if g.input_size else 0
            fields += [g.stride[i], g.dilation[i], *g.padding[i], g.output_padding[i], size]
    return fields, [g.eps for g in geometries]


def decode_geometries(fields: Sequence[int], eps: Sequence[float]) -> Geometries:
    return _decode(tuple(fields), tuple(eps))


@functools.lru_cache(maxsize=256)
def _decode(fields: tuple[int, ...], epsilons: tuple[float, ...]) -> Geometries:
    if not 0 <= min(fields, default=0) <= max(fields, default=0) < 2**31:  # No product overflows.
        raise ValueError("the geometry's fields must be in [0, 2**31)")
    remaining, geometries = iter(fields), []

    def take_fields(count: int) -> tuple[int, ...]:
        if len(taken := tuple(itertools.islice(remaining, count))) != count:
            raise ValueError(f"the geometry has too few fields for {len(epsilons)} layers")
        return taken

    for eps in epsilons:
        kind, groups, mode, rank = take_fields(4)
        axes = take_fields(6 * rank)
        stride, dilation, before, after, output_padding, size = (axes[i::6] for i in range(6))
        if kind >= len(KINDS) or mode >= (len(PADDING_MODES) if KINDS[kind] == CONV else 1):
            raise ValueError(f"the geometry has kind {kind} with padding mode {mode}")
        geometry = Geometry(
            KINDS[kind], groups, stride, dilation, tuple(zip(before, after, strict=True)),
            PADDING_MODES[mode], output_padding, size if any(size) else None, eps,
        )  # fmt: skip
        has_valid_rank = rank in ((1, 2, 3) if geometry.is_conv else (0,))
        has_zero = 0 in (groups, *stride, *dilation, *(geometry.input_size or ()))
        if not has_valid_rank or has_zero or not 0 <= eps < math.inf:
            raise ValueError(f"invalid layer geometry: {geometry}")
        geometries.append(geometry)
    if next(remaining, None) is not None:
        raise ValueError(f"the geometry has too many fields for {len(epsilons)} layers")
    return tuple(geometries)
