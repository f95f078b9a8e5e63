"""A model in which every line exceeds its cap after every step."""

import copy
import functools
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import Constraint, optim
from .._backends import spectral
from .._backends.lanczos_config import TrackingOptions, create_tracking_config
from .._C import MAX_ITERATIONS
from .._constraint.caps import Caps
from .._constraint.selection import select_layers
from .._core.geometry import DIAGONAL, Geometry, Layer
from .._layers.input_sizes import infer_input_sizes
from .lines import Lines, count_iterations, get_lines, make_converging_projection, sum_lines

type Norm = float | tuple[float, float]

METHODS = ("nearest", "rescale")
OPTIMIZERS = ("Adam", "AdamW", "RMSprop", "Adadelta", "SGD")
# The noise is about a seventh of a step: enough to spread the elements, too little to reverse one.
SIGMA = 2e-2
# Rounding toward zero takes up to 1% off a 16-bit weight, which a step has to outweigh.
_STEP_SIZE = 0.02
_SPECTRAL_RATIO = 1.05


def get_optimizer_options(name: str) -> dict[str, Any]:
    if name == "SGD":
        return {"lr": _STEP_SIZE, "momentum": 0.9}
    return {"lr": 6.0 if name == "Adadelta" else _STEP_SIZE}


class Workload:
    """A copy of `model`, with caps of half of each layer's smallest line norm.

    The gradients have random magnitudes, and signs that move every weight away from zero. The
    nearest point zeroes part of each line, and the noise spreads those elements around the next
    threshold, so that the search takes several iterations at every step, as it does in training.
    In l2, each layer starts 5% above its cap, as after a large step of training.
    """

    def __init__(
        self, model: nn.Module, example: Any = None, p: Norm = math.inf, method: str = "nearest"
    ) -> None:
        self.model, self.example, self.p, self.method = copy.deepcopy(model), example, p, method
        self._find_tensors()
        for param in self.params:
            param.grad = torch.empty_like(param).uniform_(0.5, 1.5).copysign_(-param.detach())
        self.caps = [self._get_smallest_norm(layer) / 2 or 1.0 for layer in self.layers]
        if self.has_thresholds:
            self._simulate_step()
        if p == 2:
            self._set_spectral_caps()

    def _find_tensors(self) -> None:
        self.params: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        capped = select_layers(self.model, Caps(1.0)).capped
        selected = [x for x in capped if x.spec.get_parameter(x.module).requires_grad]
        self.names = [choice.name for choice in selected]
        self.modules: list[Any] = [choice.module for choice in selected]
        self._specs = [choice.spec for choice in selected]
        self.layers = self._view_layers(Tensor.detach)
        self.weights: list[Tensor] = [layer.weight for layer in self.layers]

    def _view_layers(self, select: Callable[[Tensor], Any]) -> list[Layer]:
        """Returns each map's view of the tensor that `select` gives for its parameter."""
        return [
            spec.get_layer(module, select(spec.get_parameter(module)))
            for module, spec in zip(self.modules, self._specs, strict=True)
        ]

    def _get_smallest_norm(self, layer: Layer) -> float:
        if layer.variance is not None:
            return float((layer.weight.abs() / (layer.variance + layer.geometry.eps).sqrt()).min())
        lines = get_lines(layer, 1 if self.p == 1 else math.inf, 1)
        values = lines.weight.to(lines.cap.dtype)
        if self.p in (1, math.inf):
            return float(sum_lines(lines, values.abs()).min())
        return float(sum_lines(lines, values.square()).min().sqrt())

    def infer_geometries(self) -> dict[nn.Module, list[Geometry]]:
        pairs = zip(self.modules, self._specs, strict=True)
        kernels = [(module, spec.name) for module, spec in pairs if spec.geometry.is_conv]
        geometries = infer_input_sizes(self.model, self.example, kernels) if kernels else {}
        return {module: geometry_list for (module, _), geometry_list in geometries.items()}

    def _set_spectral_caps(self) -> None:
        geometries = self.infer_geometries()
        for i, (module, (weight, geometry, _)) in enumerate(
            zip(self.modules, self.layers, strict=True)
        ):
            if geometry.kind != DIAGONAL:
                layer_geometries = (geometries[module][0] if geometries.get(module) else geometry,)
                plan = spectral.get_plan([weight], layer_geometries)
                options = TrackingOptions(MAX_ITERATIONS, 1.0)
                step_count = weight.new_ones((), dtype=torch.int64)
                config = create_tracking_config(options, 0, [math.inf], step_count, None)
                norm = plan.advance([weight], plan.allocate_vectors(weight), [], config).norms
                self.caps[i] = norm.item() / _SPECTRAL_RATIO or 1.0

    def _simulate_step(self) -> None:
        """Starts from the steady state: a projection, followed by a noisy step."""
        project_ = make_converging_projection()
        for lines in self.list_lines():
            project_(lines)
        for weight, grad in zip(self.weights, self._view_layers(lambda x: x.grad), strict=True):
            weight.sub_(grad.weight.sign(), alpha=_STEP_SIZE)
            weight.add_(torch.randn_like(weight), alpha=SIGMA * _STEP_SIZE**0.5)

    @property
    def has_thresholds(self) -> bool:
        return self.method == "nearest" and self.p in (1, math.inf)

    @functools.cached_property
    def threshold_iterations(self) -> int:
        """The slowest line needs this many iterations at the initial weights."""
        return max(map(count_iterations, self.list_lines()), default=1)

    def list_lines(self) -> list[Lines]:
        """Returns the lines of each layer other than the batch norms."""
        return [
            get_lines(layer, 1 if self.p == 1 else math.inf, cap)
            for layer, cap in zip(self.layers, self.caps, strict=True)
            if layer.geometry.kind != DIAGONAL
        ]

    def clone(self) -> Self:
        """The clone has its own weights, and shares the gradients, which nothing writes."""
        if self.has_thresholds:
            _ = self.threshold_iterations  # The clones then share the cached value.
        clone = copy.copy(self)
        clone.model = copy.deepcopy(self.model)
        clone._find_tensors()
        for param, source in zip(clone.params, self.params, strict=True):
            param.grad = source.grad
        return clone

    def make_optimizer(self, name: str = "Adam", sigma: float = SIGMA) -> Any:
        optimizer_type = getattr(optim, f"Langevin{name}")
        return optimizer_type(self.params, sigma=sigma, **get_optimizer_options(name))

    def make_constraint(self, **options: Any) -> Constraint:
        caps = dict(zip(self.names, self.caps, strict=True))
        options |= {"p": self.p, "method": self.method}
        constraint = Constraint(self.model, caps, example_input=self.example, **options)
        # The first l2 projection would run to convergence. A later one costs the same without that.
        state = constraint.state_dict()
        for layer in state["layers"].values():
            layer["warm"] = True
        constraint.load_state_dict(state)
        return constraint

    def make_reset(self) -> functools.partial:
        """Returns a call that restores the current weights, to time a projection without a step."""
        saved = [weight.clone() for weight in self.weights]
        return functools.partial(torch._foreach_copy_, self.weights, saved)
