"""A layer's real Jacobian in float64, and random layers. Nothing here uses lipkern."""

import copy
import math

import torch
from hypothesis import strategies as st
from support import COLUMN_NORMS, use_threads
from torch import nn

_CONVS = {
    False: (nn.Conv1d, nn.Conv2d, nn.Conv3d),
    True: (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
}
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")


@torch.no_grad()
@use_threads(1)
def compute_jacobian(layer, input_size=None):
    """`[output, input]` on the CPU, from the module's own forward pass in eval mode."""
    layer = copy.deepcopy(layer).to("cpu", torch.float64).eval()
    if isinstance(layer, nn.modules.batchnorm._BatchNorm):
        shape = (layer.num_features, *(input_size or ()))
        layer.running_mean.zero_()
    elif isinstance(layer, nn.Linear):
        shape = (layer.in_features,)
    else:
        shape = (layer.in_channels, *input_size)
    if layer.bias is not None:
        layer.bias.zero_()
    return layer(torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)).flatten(1).T


@use_threads(1)
def compute_true_norm(layer, p, input_size=None):
    """The `p` operator norm of a module at `input_size`, or of a matrix."""
    is_matrix = isinstance(layer, torch.Tensor)
    matrix = layer.detach().cpu().double() if is_matrix else compute_jacobian(layer, input_size)
    if isinstance(p, tuple):
        return matrix.norm(dim=0 if p in COLUMN_NORMS else 1).max().item()
    if p == 2 and matrix.numel():  # As accurate as an SVD for the largest value, and faster.
        gram = matrix @ matrix.T if len(matrix) < matrix.shape[1] else matrix.T @ matrix
        return torch.linalg.eigvalsh(gram)[-1].sqrt().item()
    return torch.linalg.matrix_norm(matrix, p).item()


def project_rows(matrix, cap, p, equality=False):
    """Each row's nearest point in the l1 ball, by sorting, or in the l2 ball if `p` is a pair.

    With `equality` it is on the sphere, unless the row is zero.
    """
    if isinstance(p, tuple):
        ratios = matrix.norm(dim=1, keepdim=True) / cap
        return matrix / (ratios.where(ratios > 0, 1) if equality else ratios.clamp(min=1))
    sums = matrix.abs().sort(dim=1, descending=True).values.cumsum(1)
    thresholds = ((sums - cap) / torch.arange(1, matrix.shape[1] + 1)).amax(1, keepdim=True)
    thresholds = thresholds.where(sums[:, -1:] > 0, 0) if equality else thresholds.clamp(min=0)
    return (matrix.abs() - thresholds).clamp(min=0) * torch.where(matrix < 0, -1, 1)


def project_matrix(matrix, cap, p, equality=False):
    """The nearest point in any norm but l2, in float64 on the CPU."""
    matrix = matrix.detach().cpu().double()
    if p == "fro":
        return project_rows(matrix.reshape(1, -1), cap, (2, math.inf), equality).view(matrix.shape)
    if p in COLUMN_NORMS:
        return project_rows(matrix.T, cap, p, equality).T
    return project_rows(matrix, cap, p, equality)


def randomize_parameters(layer, seed=0):
    """Fills the parameters with standard normal values from `seed`. Returns `layer`."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter.copy_(torch.randn(parameter.shape, generator=generator))
    return layer


@st.composite
def dense_layers(draw):
    """`(module, None)`."""
    layer = nn.Linear(draw(st.integers(1, 70)), draw(st.integers(1, 70)))
    return randomize_parameters(layer, draw(st.integers(0, 2**16))), None


@st.composite
def convolutions(draw, transposed=None, modes=PADDING_MODES):
    """`(module, input_size)`, at sizes from the smallest that torch accepts."""
    transposed = draw(st.booleans()) if transposed is None else transposed
    rank = draw(st.integers(1, 3))

    def draw_per_axis(minimum, *maxima_by_rank):
        return tuple(draw(st.integers(minimum, maxima_by_rank[rank - 1])) for _ in range(rank))

    groups = draw(st.integers(1, 3 if rank < 3 else 2))
    channels = [groups * draw(st.integers(1, 3 if rank < 3 else 2)) for _ in range(2)]
    kernel, dilation = draw_per_axis(1, 6, 4, 3), draw_per_axis(1, 3, 2, 2)
    stride, padding = draw_per_axis(1, 4, 3, 2), draw_per_axis(0, 5, 3, 1)
    spans = [d * (k - 1) for k, d in zip(kernel, dilation, strict=True)]

    if transposed:
        extra = [draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
        options = {"output_padding": tuple(extra)}
        smallest = [
            1 + max(0, math.ceil((2 * side - span - increment) / step))
            for side, span, increment, step in zip(padding, spans, extra, stride, strict=True)
        ]
    else:
        mode = draw(st.sampled_from(modes))
        options, sides = {"padding_mode": mode}, [(side, side) for side in padding]
        named = draw(st.sampled_from([None, None, None, "same", "valid"]))
        if named == "same":
            stride, sides = 1, [(span // 2, span - span // 2) for span in spans]
        elif named == "valid":
            sides = [(0, 0)] * rank
        padding = named or padding
        smallest = [
            max(
                1, span + 1 - before - after, {"reflect": after + 1, "circular": after}.get(mode, 1)
            )
            for span, (before, after) in zip(spans, sides, strict=True)
        ]
    size = tuple(
        minimum + increment
        for minimum, increment in zip(smallest, draw_per_axis(0, 16, 5, 2), strict=True)
    )
    layer = _CONVS[transposed][rank - 1](
        *channels, kernel, stride, padding, dilation=dilation, groups=groups, **options
    )
    return randomize_parameters(layer, draw(st.integers(0, 2**16))), size


def layers():
    """`(module, input_size)`: float32 on the CPU, and mostly convolutions."""
    return st.one_of(
        convolutions(transposed=False, modes=PADDING_MODES[:1]),
        convolutions(transposed=False, modes=PADDING_MODES[1:]),
        convolutions(transposed=True),
        dense_layers(),
    )
