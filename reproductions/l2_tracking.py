"""Measures how well l2 caps hold during training.

Trains three small networks on Fashion-MNIST under caps that bind, and measures each layer's true
norm after every step, for lipkern, the method of Gouk et al. and torch's `spectral_norm`.

    python -m reproductions.l2_tracking --plot l2_tracking.png
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

import lipkern
from examples.common.image_data import Split, load_fashion_mnist
from lipkern.optim import LangevinAdam

from .common.relu_networks import InputShapes, build_classifier, get_input_shapes


def build_mlp(image_size: int) -> nn.Sequential:
    return build_classifier(
        nn.Sequential(nn.Flatten(), nn.Linear(image_size * image_size, 128)),
        nn.Linear(128, 128),
        feature_count=128,
    )


def build_cnn(image_size: int) -> nn.Sequential:
    return build_classifier(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        feature_count=32 * (image_size // 4) ** 2,
    )


def build_depthwise_cnn(image_size: int) -> nn.Sequential:
    return build_classifier(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.Conv2d(16, 16, 3, padding=1, groups=16),
        nn.Conv2d(16, 32, 1),
        nn.Conv2d(32, 32, 3, stride=2, padding=1, groups=32),
        nn.Conv2d(32, 32, 1),
        feature_count=32 * (image_size // 4) ** 2,
    )


NETWORKS = {"MLP": build_mlp, "CNN": build_cnn, "depthwise CNN": build_depthwise_cnn}


def apply_gram(layer: Any, weight: Tensor, x: Tensor) -> Tensor:
    """Computes AᵀA x by torch's own operations."""
    if isinstance(layer, nn.Linear):
        return F.linear(x, weight) @ weight
    options = layer.stride, layer.padding, layer.dilation, layer.groups
    return nn.grad.conv2d_input(x.shape, weight, F.conv2d(x, weight, None, *options), *options)


def compute_arpack_norm(layer: Any, weight: Tensor, shape: torch.Size) -> float:
    """Computes the norm in float64, without any of lipkern's code."""
    weight64, size = weight.double(), shape.numel()
    operator = LinearOperator(
        (size, size),
        lambda x: apply_gram(layer, weight64, torch.tensor(x).view(shape)).numpy(),
        dtype=float,
    )
    start = torch.randn(size, dtype=torch.float64).numpy()
    return float(eigsh(operator, 1, which="LA", v0=start, ncv=min(size, 40), tol=1e-7)[0][0] ** 0.5)


# A method takes the model, its layers, an input and the cap, and returns the projection.
type Method = Callable[[nn.Module, InputShapes, Tensor, float], Callable[[], None]]


def make_lipkern_projection(
    model: nn.Module, shapes: InputShapes, example: Tensor, cap: float, **options: Any
) -> Callable[[], None]:
    return lipkern.Constraint(model, cap, 2, example_input=example, **options).project


def make_cold_start_projection(
    model: nn.Module, shapes: InputShapes, example: Tensor, cap: float
) -> Callable[[], None]:
    """Gouk et al. take two power iterations, from the same random start at every step."""
    starts = {layer: torch.randn(shape) for layer, shape in shapes.items()}

    @torch.no_grad()
    def project() -> None:
        for layer, x in starts.items():
            for _ in range(2):
                x = apply_gram(layer, layer.weight, x / x.norm())
            norm = ((x * apply_gram(layer, layer.weight, x)).sum() / x.square().sum()).sqrt()
            layer.weight /= (norm / cap).clamp(min=1)

    return project


class _Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.factor


def apply_spectral_norm(
    model: nn.Module, shapes: InputShapes, example: Tensor, cap: float
) -> Callable[[], None]:
    """torch's parametrisation sets the reshaped matrix's norm to 1, and the cap then scales it."""
    for layer in shapes:
        parametrizations.spectral_norm(layer)
        parametrize.register_parametrization(layer, "weight", _Scale(cap))
    return lambda: None


METHODS: dict[str, Method] = {
    "lipkern": make_lipkern_projection,
    "two cold iterations": make_cold_start_projection,
    "spectral_norm": apply_spectral_norm,
}


class Trace(NamedTuple):
    ratios: Tensor
    """Element `[step, layer]` is the true norm ÷ cap after the step."""
    was_projected: Tensor
    """Element `[step, layer]` is whether the step's projection changed the weight."""


def trace_training(
    network: str, method: Method, data: Split, *, sigma: float, steps: int, cap: float, seed: int
) -> Trace:
    torch.manual_seed(seed)
    model, example = NETWORKS[network](data.images.shape[-1]), data.images[:1]
    batches = torch.randint(len(data.labels), (steps, 64))
    shapes = get_input_shapes(model, example)
    sizes = [shape[2:] or None for shape in shapes.values()]
    project = method(model, shapes, example, cap)
    optimizer = LangevinAdam(model.parameters(), lr=1e-3, sigma=sigma, seed=seed)

    def copy_weights() -> list[Tensor]:
        return [layer.weight.detach().clone() for layer in shapes]

    ratios, was_projected, worst = [], [], (0.0, copy_weights(), torch.empty(0))
    for batch in batches:
        optimizer.zero_grad()
        F.cross_entropy(model.train()(data.images[batch]), data.labels[batch]).backward()
        optimizer.step()
        model.eval()  # In training mode, reading a weight advances spectral_norm's iteration.
        before = copy_weights()
        project()
        after = copy_weights()
        with torch.no_grad():
            norms = lipkern.operator_norms(shapes, 2, input_sizes=sizes)
        ratios.append(norms / cap)
        was_projected.append([not torch.equal(*pair) for pair in zip(before, after, strict=True)])
        worst = max(worst, (float(norms.max()), after, norms), key=lambda entry: entry[0])

    # lipkern's converged norms are the measurement, so the worst step is checked by ARPACK.
    checked = list(map(compute_arpack_norm, shapes, worst[1], shapes.values()))
    torch.testing.assert_close(worst[2], torch.tensor(checked), rtol=1e-4, atol=0)
    return Trace(torch.stack(ratios), torch.tensor(was_projected))


def format_summary(traces: list[Trace]) -> str:
    """Formats the worst ratio, and the median and lowest ratios of the projected layers."""
    worst = max(trace.ratios.max() for trace in traces)
    projected_ratios = torch.cat([trace.ratios[trace.was_projected] for trace in traces])
    projected_cells = (
        f"{projected_ratios.median():.4f} | {projected_ratios.min():.4f}"
        if len(projected_ratios)
        else "- | -"
    )
    return f"{worst:.4f} | {projected_cells}"


def save_plot(results: dict[tuple[str, float, str], list[Trace]], path: Path) -> None:
    """Plots the first seed's worst layer: all methods above, and lipkern alone, enlarged, below."""
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    axes = figure.subplots(2, len(NETWORKS), sharex=True, sharey="row")
    for (network, sigma, method), traces in results.items():
        above, below = axes[:, list(NETWORKS).index(network)]
        for panel in (above, below) if method == "lipkern" else (above,):
            panel.plot(
                traces[0].ratios.amax(1),
                color=f"C{list(METHODS).index(method)}",
                alpha=0.4 if sigma else 1,
                linewidth=1,
                label=f"{method}, with noise" if sigma else method,
            )
        above.set(title=network, yscale="log", yticks=[1, 1.5, 2, 3, 4], ylim=(0.8, 4.5))
        above.yaxis.set_major_formatter("{x:g}")
        above.minorticks_off()
        below.set(xlabel="step", ylim=(0.9, 1.03))
        below.axhline(1.02, color="grey", linestyle=":", linewidth=1)
    axes[0, 0].set_ylabel("true norm ÷ cap, worst layer")
    axes[1, 0].set_ylabel("lipkern alone")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--cap", type=float, default=1.5)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--tolerance", type=float, help="lipkern's, if not the default")
    parser.add_argument("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    args = parser.parse_args()

    data, methods, results = load_fashion_mnist(args.data)[0], dict(METHODS), {}
    if args.tolerance is not None:
        methods["lipkern"] = functools.partial(make_lipkern_projection, tolerance=args.tolerance)
    print("| network | sigma | method | worst | projected: median | projected: lowest |")
    print("| --- " * 6 + "|")
    for case in itertools.product(NETWORKS, (0, 1e-3), args.methods):
        network, sigma, method = case
        options = {"sigma": sigma, "steps": args.steps, "cap": args.cap}
        results[case] = [
            trace_training(network, methods[method], data, seed=seed, **options)
            for seed in args.seeds
        ]
        print(f"| {network} | {sigma:g} | {method} | {format_summary(results[case])} |", flush=True)
    if args.plot:
        save_plot(results, args.plot)


if __name__ == "__main__":
    main()
