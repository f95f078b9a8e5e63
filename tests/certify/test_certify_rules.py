"""Each rule against the Jacobians of its operation."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from certify_oracles import (
    NORM_ORDERS,
    ROUNDING_FACTOR,
    LambdaModule,
    certify_all_norms,
    compute_matrix,
    compute_matrix_norm,
    export_graph,
    sample_jacobians,
)
from support import extend_cases
from torch import nn

from lipkern._certify.rules import apply_rule

SHAPE = (2, 4, 3, 3)
W = torch.randn(3, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
C = W[0].view(3, 1) * 3
INDEX = torch.tensor([0, 2, 0, 0])


def compute_gains(functions, shapes):
    """The gain in every p of each one-operation function, from a single export."""
    model = LambdaModule(lambda _, *xs: [f(x) for f, x in zip(functions, xs, strict=True)])
    model.attributes = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
    graph = export_graph(model, *(torch.zeros(shape, dtype=torch.float64) for shape in shapes))

    def gain(step, p):
        if step in graph.inputs:
            return 1.0
        return sum(factor * gain(operand, p) for operand, factor in apply_rule(step, p).terms)

    return [{p: gain(step, p) for p in NORM_ORDERS} for step in graph.outputs]


ACTIVATIONS = [
    *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(), nn.LeakyReLU(-3), nn.PReLU(init=2.5).double()),
    *(nn.ELU(), nn.ELU(2.5), nn.ELU(-2), nn.CELU(3), nn.SELU(), nn.GELU(), nn.GELU("tanh")),
    *(nn.SiLU(), nn.Mish(), nn.Hardswish(), nn.Hardsigmoid(), nn.Hardtanh(-2, 3), nn.Sigmoid()),
    *(nn.Tanh(), nn.Softplus(), nn.Softplus(5), nn.Softshrink(), nn.Threshold(1, 1)),
    *(nn.LogSigmoid(), nn.RReLU().eval(), torch.abs, torch.neg, torch.sin, torch.cos),
    *(torch.atan, torch.erf, F.relu6, nn.Softsign()),
]


def test_activation_gains_match_max_slope():
    x = torch.linspace(-16, 16, 2**19 + 1, dtype=torch.float64)
    for f, gain in zip(
        ACTIVATIONS, compute_gains(ACTIVATIONS, [(3,)] * len(ACTIVATIONS)), strict=True
    ):
        max_slope = (f(x).diff() / x.diff()).abs().max().item()
        # Softplus's jump of 2e-9 at its threshold shows in a quotient over so short a step.
        noise = 1e-5 if isinstance(f, nn.Softplus) else 1e-9
        for p in NORM_ORDERS:
            assert max_slope * (1 - noise) <= gain[p] <= max_slope * (1 + 1e-4), f


def make_random_resampling(rng):
    """A linear operation with random options, and an input shape without the batch axis."""
    rank = rng.choice((1, 2, 2, 3))
    size = [rng.randint(3, (30, 9, 5)[rank - 1]) for _ in range(rank)]
    target = [rng.randint(1, 2 * n + 3) for n in size]
    kind = rng.choice(("average", "adaptive", "interpolate", "interpolate", "pad"))
    if kind == "average":
        kernel = rng.randint(1, 3)
        options = [kernel, rng.randint(1, 3), rng.randint(0, kernel // 2)]
        options += [rng.random() < 0.5, rng.random() < 0.5]
        options += [rng.choice((None, 2, -3))] * (rank > 1)
        return getattr(nn, f"AvgPool{rank}d")(*options), (1, *size)
    if kind == "adaptive":
        return getattr(nn, f"AdaptiveAvgPool{rank}d")(target), (1, *size)
    if kind == "pad":
        sides = [rng.randint(-1, 2) for _ in range(2 * rank)]
        mode = rng.choice(("constant", "reflect", "replicate", "circular"))
        sides = [abs(side) for side in sides] if mode == "circular" else sides
        value = 7.0 if mode == "constant" else None
        return lambda x: F.pad(x, sides, mode, value), (1, *size)
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    options = {"mode": rng.choice(["nearest", "nearest-exact", *smooth, *smooth])}
    if options["mode"] in smooth:
        options["align_corners"] = rng.random() < 0.5
        options["antialias"] = options["mode"] == "bilinear" and rng.random() < 0.3
    scale = rng.choice((None, None, 0.7, 0.9, 1.4, 1.5, 2, 2.4, 2.7))
    if options.get("antialias"):  # one column is rejected
        target[-1] += 1
    options.update({"size": target} if scale is None else {"scale_factor": scale})
    return LambdaModule(lambda _, x: F.interpolate(x, **options), options=options), (1, *size)


@pytest.mark.parametrize("indices", extend_cases([slice(40), slice(40, 200)]), ids=str)
def test_resampling_gains_match_the_matrix(indices):
    rng = random.Random(0)
    functions, shapes = zip(
        *[make_random_resampling(rng) for _ in range(200)][indices], strict=True
    )
    actual = compute_gains(functions, [(1, *shape) for shape in shapes])
    for f, shape, gain in zip(functions, shapes, actual, strict=True):
        matrix, options = compute_matrix(f, shape), getattr(f, "options", {})
        for p in NORM_ORDERS:
            exact = compute_matrix_norm(matrix, p)
            assert exact <= gain[p] * ROUNDING_FACTOR, (f, options, shape, p)
            if "nearest" not in options.get("mode", ""):  # float32 may pick other pixels
                max_ratio = 1.1 if p == 2 else 1 + 1e-8
                assert gain[p] <= max_ratio * compute_matrix_norm(matrix.abs(), p), (
                    f,
                    options,
                    shape,
                    p,
                )


def test_antialiasing_to_one_column_is_bounded_or_rejected():
    def f(x):
        return F.interpolate(x, (4, 1), mode="bilinear", antialias=True)

    try:
        (gain,) = compute_gains([f], [(1, 1, 5, 2)])
    except ValueError as error:
        assert "kernels disagree" in str(error)
    else:
        assert all(
            compute_matrix_norm(compute_matrix(f, (1, 5, 2)), p) <= gain[p] for p in NORM_ORDERS
        )


def test_max_pooling_counts_the_windows_that_share_a_pixel():
    rng, pools, shapes = random.Random(0), [], []
    for _ in range(60):
        rank, kernel = rng.randint(1, 3), rng.randint(1, 3)
        shapes.append((1, *(rng.randint(5, 7) for _ in range(rank))))
        if rng.random() < 0.4:
            pools.append(getattr(nn, f"AdaptiveMaxPool{rank}d")(rng.randint(1, 9)))
            continue
        options = (kernel, rng.randint(1, 3), rng.randint(0, kernel // 2), rng.randint(1, 2))
        pools.append(getattr(nn, f"MaxPool{rank}d")(*options, ceil_mode=rng.random() < 0.5))
    for pool, shape, gain in zip(pools, shapes, compute_gains(pools, shapes), strict=True):
        # Raising one pixel of a zero image raises every window that holds it.
        matrix = compute_matrix(lambda x, pool=pool: pool(x).clamp_min(0), shape)
        for p in NORM_ORDERS:
            max_slope = torch.linalg.vector_norm(matrix, p, dim=0).max().item()
            assert max_slope <= gain[p] <= max_slope * (1 + 1e-8), (pool, shape, p)


def test_nearest_upsampling_covers_float32_indices():
    sizes = [(n, n * factor) for n in (1, 2, 3) for factor in range(40, 62)]
    functions = [nn.Upsample(size) for _, size in sizes]
    actual = compute_gains(functions, [(1, 1, n) for n, _ in sizes])
    for f, (n, _), gain in zip(functions, sizes, actual, strict=True):
        assert (
            compute_matrix_norm(compute_matrix(lambda x, f=f: f(x.float()).double(), (1, n)), 1)
            <= gain[1]
        )


def write_through_a_view(x):
    y = x.clone()
    y.view(-1).mul_(3)
    return y


def write_through_an_alias(x):
    y = x.clone()
    F.dropout(y, training=False).contiguous().to(x).mul_(3)
    return y


def write_after_use(x):
    y = x.clone()
    before = y + 0
    y.mul_(4)
    return before + y


def write_to_the_input(x):
    x.transpose(0, 1).mul_(5)
    return x


def assign_slices(x):
    y = torch.empty_like(x)
    y[:, :1] = x[:, :1] * 2
    y[:, 1:] = x[:, :1] * 2
    y[0] += x[1]
    y[1, 1] = 0
    y[1, 2].zero_()
    y[1, 3] = x[0, 0, 0, 0]
    return y


EXACT = {
    "residual": lambda x: x + 2 * x,
    "alpha": lambda x: torch.add(x, x, alpha=3),
    "rsub": lambda x: torch.rsub(x, 1, alpha=3),
    "subtract": lambda x: torch.sub(x, -x, alpha=2),
    "broadcast constant": lambda x: x[..., :1] + W,
    "broadcast scale": lambda x: C * x[:, :, :1],
    "scale": lambda x: x * C,
    "divide": lambda x: x / C / 2,
    "cat": lambda x: torch.cat([x, 2 * x, x], 1),
    "cat with empty": lambda x: torch.cat([x, x[:, :0]], 1),
    "stack": lambda x: torch.stack([x, -3 * x]),
    "expand": lambda x: x[:, :1].expand_as(x),
    "repeat": lambda x: x.repeat(1, 2, 1, 3).repeat_interleave(2, 0).tile(2),
    "index": lambda x: x[:, INDEX],
    "gather": lambda x: x.index_select(1, INDEX[:2]).gather(3, INDEX.view(1, 1, 1, 4)),
    "unfold": lambda x: F.unfold(x, 2),
    "windows": lambda x: x.unfold(1, 2, 1),
    "reshape": lambda x: x.permute(0, 2, 3, 1).flatten(1).unflatten(1, (4, 9)).mT.contiguous(),
    "shuffle": lambda x: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 2), 2), 2),
    "move": lambda x: x.flip(0).roll(1, 1).movedim(0, 1).rot90().narrow(0, 0, 1).squeeze(0).tril(),
    "split": lambda x: x.chunk(2, 1)[1].split([1, 2], 2)[1].unbind(0)[1].diagonal().T.unsqueeze(0),
    "transpose": lambda x: x[...].swapaxes(0, 1)[0, 0].t().triu(),
    "other joins": lambda x: torch.vstack([torch.hstack([torch.concat([x, x])] * 2)] * 2),
    "3-D": lambda x: F.conv3d(x[:1, None], W.view(1, 1, 3, 3, 1), padding=1),
    "transposed 1-D": lambda x: F.conv_transpose1d(x[0], W.view(3, 1, 3), stride=2, groups=3),
    "transposed 3-D": lambda x: F.conv_transpose3d(x[:1], W.view(1, 1, 1, 3, 3), stride=2),
    "instance norm, tracked": lambda x: F.instance_norm(
        x[:, :3], W[0], W[1].abs(), W[2], use_input_stats=False
    ),
    "write through an alias": write_through_an_alias,
    "sum": lambda x: x.sum((2, 3)),
    "mean": lambda x: x.mean(),
    "dropout": lambda x: F.alpha_dropout(F.dropout2d(F.dropout(x, training=False), 0.5, False)),
    "casts": lambda x: x.float().type_as(x).to("cpu") + x.new_ones(1),
    "matmul": lambda x: x @ W,
    "matmul on the left": lambda x: W[:2] @ x,
    "matmul by a vector": lambda x: x @ W[0],
    "mm": lambda x: x.view(-1, 3).mm(W[:, :2]),
    "mv": lambda x: W.mv(x[0, 0, 0]),
    "addmm": lambda x: torch.addmm(W[0], x.view(-1, 3), W, alpha=-2),
    "same padding": lambda x: F.conv2d(x[0, :1], W[None, None], padding="same"),
    "padding of its own": lambda x: F.conv2d(
        F.pad(x[:, :1], (2, 0, 1, 0), "replicate"), W.abs()[None, None, :2]
    ),
    "convolution": lambda x: torch.convolution(
        x[:, :1], W[None, None], None, [2], [1], [1], True, [1], 1
    ),
    "write through a view": write_through_a_view,
    "write after use": write_after_use,
    "write to the input": write_to_the_input,
}

BOUNDED = {
    "assign slices": assign_slices,
    "broadcast sum": lambda x: x + x[:1, :1],
    "cumsum": lambda x: x.cumsum(1),
    "maximum": lambda x: torch.maximum(x[:, :1] * 3, x),
    "min of two": lambda x: torch.min(x[:, :1] * 3, x),
    "max over an axis": lambda x: x.max(1).values,
    "min of all": lambda x: x.min(),
    "amax": lambda x: x.amax((1, 2)).amin(),
    "minimum": lambda x: x.clip(-1, 1).minimum(2 * x).clamp_min(-3),
    "pool with indices": lambda x: F.max_pool2d(x, 2, 1, return_indices=True)[0],
    "sort": lambda x: x.sort(1).values.topk(2).values,
    "logsumexp": lambda x: x.logsumexp(1),
    "clamp": lambda x: x[..., :1].clamp(min=W).clamp_max(4),
    "clamp by an activation": lambda x: x.clamp(max=3 * x[:1]),
    "where": lambda x: torch.where(W > 0, x[..., :1], 2 * x),
    "masked softmax": lambda x: x.masked_fill(torch.eye(3) > 0, -math.inf).softmax(-1),
    "softmax": lambda x: x.flatten()[:2].softmax(0),
    "log softmax": lambda x: x.log_softmax(1),
    "layer norm": lambda x: F.layer_norm(x, (3, 3), W, eps=0.01),
    "instance norm": lambda x: F.instance_norm(x, eps=0.1),
    "group norm": lambda x: F.group_norm(x, 2, eps=0.1),
}


@pytest.mark.parametrize("name", [*EXACT, *BOUNDED])
def test_operation(name):
    f = {**EXACT, **BOUNDED}[name]
    slopes = sample_jacobians(f, SHAPE, count=1 if name in EXACT else 24)
    model = LambdaModule(lambda _, x: f(x))
    for p, actual in certify_all_norms(model, torch.randn(SHAPE, dtype=torch.float64)).items():
        max_slope = compute_matrix_norm(slopes, p)
        assert 0 < max_slope <= actual.upper * ROUNDING_FACTOR
        assert 0 < actual.lower <= actual.upper
        if name in EXACT:
            assert actual.upper == pytest.approx(max_slope, rel=1e-7)


def test_wide_layer_norm_bound_is_near_max_slope():
    # One feature is an outlier, and the variance is near eps.
    size, eps = 400, 0.01
    x = torch.ones(size, dtype=torch.float64)
    x[::2], x[0] = -1, size**0.5
    norm = nn.LayerNorm(size, eps, dtype=torch.float64)
    slopes = torch.stack([torch.func.jacrev(norm)(x * scale) for scale in (0, 0.1)])
    for p, actual in certify_all_norms(norm, x).items():
        assert actual.upper / 2.5 <= compute_matrix_norm(slopes, p) <= actual.upper
