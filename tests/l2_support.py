"""Layers with known spectra, and the tracking op, for the l2 tests."""

import math

import pytest
import torch
from backend_registry import PRIMARY_BACKENDS
from oracles import randomize_parameters
from support import randn
from torch import nn

import lipkern
from lipkern._backends.gram import products
from lipkern._core.geometry import encode_geometries
from lipkern._core.linear_operator import get_operator
from lipkern._layers.resolution import resolve_layer

# For cases that are too large to repeat, or that test the layers above the back ends.
best_l2_backends = pytest.mark.parametrize("l2_device", PRIMARY_BACKENDS, indirect=True)


def approx_norm(expected):
    """Compares within the documented tolerance of a converged l2 norm."""
    return pytest.approx(expected, rel=1e-4, abs=0)


@torch.no_grad()
def compute_l2_norm(layer, size=None):
    return lipkern.operator_norm(layer, 2, input_size=size).item()


def set_weight(layer, weight):
    """Sets `layer.weight` to a tensor or fills it with a scalar. Returns `layer`."""
    is_tensor = isinstance(weight, torch.Tensor)
    layer.weight.data = weight if is_tensor else torch.full_like(layer.weight, weight)
    return layer


def make_matrix_with_spectrum(values, seed=0):
    """A square float64 matrix with those singular values and random singular vectors."""
    left, right = torch.linalg.qr(randn(2, len(values), len(values), seed=seed).double())[0]
    return left * torch.as_tensor(values, dtype=torch.float64) @ right


def compute_ones_kernel_norm(length):
    """For the kernel [1, 1, 1] with zero padding: a tridiagonal Toeplitz matrix's norm."""
    return 1 + 2 * math.cos(math.pi / (length + 1))


def make_mixed_layers(device="cpu", dtype=torch.float32):
    """Small layers of each family, and their input sizes."""
    cases = [
        (nn.Linear(21, 9), None),
        (nn.Conv2d(3, 4, 3, stride=2, padding=1), (5, 4)),
        (nn.Conv1d(3, 3, 3, padding=1, groups=3, padding_mode="reflect"), (6,)),
        (nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (27,)),
    ]
    layers = [
        randomize_parameters(layer, seed).to(device, dtype) for seed, (layer, _) in enumerate(cases)
    ]
    return layers, [size for _, size in cases]


def compute_singular_values(matrix):
    return torch.linalg.svdvals(matrix.detach().cpu().double())


def clip_by_svd(matrix, cap):
    left, values, right = torch.linalg.svd(matrix.detach().cpu().double(), full_matrices=False)
    return left * values.clamp(max=cap) @ right


def uses_gram_powers(device):
    """Whether every step clips matrices by a polynomial, which only approximates the SVD's."""
    return products.get_accelerator_dtype(device) is not None


def assert_near_clipping(result, original, cap=1.0):
    expected = clip_by_svd(original, cap)
    distance, correction = ((x.detach().cpu() - expected).norm() for x in (result, original))
    assert distance <= 0.25 * correction
    assert compute_singular_values(result)[0] <= 1.02 * cap


def make_tracking_constraint(layer, cap, size=None, **options):
    """A constraint whose next projection is a step's, without a warm start."""
    example = size and layer.weight.new_zeros(1, layer.in_channels, *size)
    constraint = lipkern.Constraint(layer, cap, 2, example_input=example, **options)
    state = constraint.state_dict()
    for entry in state["layers"].values():
        entry["warm"] = True
    constraint.load_state_dict(state)
    return constraint


class TrackingArguments:
    """The arguments of the tracking op, with random unit vectors."""

    def __init__(self, layers, sizes):
        self.weights = [layer.weight.detach() for layer in layers]
        geometries = [resolve_layer(*pair).geometry for pair in zip(layers, sizes, strict=True)]
        self.geometry = encode_geometries(geometries)
        device = self.weights[0].device
        dtype = torch.promote_types(self.weights[0].dtype, torch.float32)
        shapes = [
            get_operator(geometry, weight.shape).vector_shape
            for geometry, weight in zip(geometries, self.weights, strict=True)
        ]
        self.vectors = [nn.functional.normalize(randn(*s)).to(device, dtype) for s in shapes]
        self.step_count = torch.tensor(5, device=device)
        self.caps = [1e-30] * len(layers)
        self.iterations, self.tolerance, self.skip = 4, 0.5, None

    def step(self):
        options = self.caps, self.iterations, self.tolerance, self.step_count, self.skip
        return torch.ops.lipkern.track_spectral_norms_(
            self.weights, *self.geometry, self.vectors, *options
        )
