"""Reference slopes, computed without the code under test, and small helpers."""

import functools
import itertools
import math
from unittest import mock

import torch
from torch import nn

from lipkern._certify import spectral
from lipkern._certify.api import certify_graph
from lipkern._certify.layer_bounds import compute_layer_upper_bounds
from lipkern._certify.module_state import isolate_module_state
from lipkern._certify.norm_pair import NormPair
from lipkern._certify.trace import trace_model

NORM_ORDERS = (1.0, 2.0, math.inf)
# The oracles' own float64 rounding, for bounds that are exact.
ROUNDING_FACTOR = 1 + 1e-12


class LambdaModule(nn.Module):
    """`fn(self, *inputs)` as a module, with the given `attributes`."""

    def __init__(self, fn, **attributes):
        super().__init__()
        self.fn = fn
        for name, attribute in attributes.items():
            setattr(self, name, attribute)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def export_graph(model, *inputs):
    with torch.no_grad(), isolate_module_state(model):
        return trace_model(model, inputs)


def certify_all_norms(model, *inputs, search_steps=4, norms=NORM_ORDERS):
    """`certify` in each of `norms`, from a single export."""
    graph = export_graph(model, *inputs)
    with torch.no_grad():
        return {
            p: certify_graph(graph, NormPair.parse(p), search_steps, progress=False) for p in norms
        }


class FunctionSuite:
    """Certifies functions of one input each. They share an export, which takes most of the time."""

    def __init__(self, functions, shape):
        self.functions, self.shape = functions, shape

    @functools.cached_property
    def graph(self):
        functions = list(self.functions.values())
        model = LambdaModule(lambda _, *xs: [f(x) for f, x in zip(functions, xs, strict=True)])
        model.attributes = nn.ModuleList(f for f in functions if isinstance(f, nn.Module))
        return export_graph(model, *(torch.randn(self.shape).double() for _ in functions))

    @torch.no_grad()
    def certify(self, name, p, search_steps=0):
        graph, index = self.graph, list(self.functions).index(name)
        source, example = list(graph.inputs.items())[index]
        descendants = {source: None}
        for step in graph.steps:
            if any(operand in descendants for operand in step.operands):
                descendants[step] = None
        subgraph = graph._replace(
            inputs={source: example},
            steps=list(descendants)[1:],
            outputs=[graph.outputs[index]],
            samples=[(x.view(-1, example.numel())[index], [y[index]]) for x, y in graph.samples],
        )
        return certify_graph(subgraph, NormPair.parse(p), search_steps, progress=False)


def compute_layer_upper_bound(layer, p):
    return compute_layer_upper_bounds(layer, p)[0]


def compute_spectral_bound(layer, budget=spectral.EXPLICIT_MATRIX_BUDGET):
    with mock.patch.object(spectral, "EXPLICIT_MATRIX_BUDGET", budget):
        return compute_layer_upper_bound(layer, 2)


def compute_matrix_norm(matrix, p):
    return torch.linalg.matrix_norm(matrix, p).max().item()


def compute_mixed_norm(matrices, p, q):
    """The largest norm from ℓp to ℓq, from the extreme points of a unit ball."""
    if p == q:
        return compute_matrix_norm(matrices, p)
    if p == 2:  # The transpose has the same norm between the dual spaces.
        return compute_mixed_norm(matrices.mT, 1 if q == math.inf else math.inf, 2)
    if p == math.inf:
        signs = itertools.product((-1.0, 1.0), repeat=matrices.shape[-1])
        matrices = matrices @ matrices.new_tensor(list(signs)).T
    return torch.linalg.vector_norm(matrices, q, -2).max().item()


@torch.no_grad()
def compute_matrix(affine, shape):
    """From forward passes alone. `shape` has no batch axis."""
    basis = torch.eye(math.prod(shape), dtype=torch.float64).view(-1, *shape)
    return (affine(basis) - affine(torch.zeros_like(basis[:1]))).flatten(1).T


def sample_jacobians(model, shape, count=24):
    """At inputs of many sizes, some of them with one element far above the rest."""
    generator = torch.Generator().manual_seed(0)
    actual = []
    for i in range(count):
        x = torch.randn(shape, dtype=torch.float64, generator=generator) * 10.0 ** (i % 6 / 1.5 - 2)
        if i % 4 == 3:
            x.view(-1)[torch.randint(x.numel(), (), generator=generator)] += 20
        jacobian = torch.autograd.functional.jacobian(lambda x: model(x.clone()), x, vectorize=True)
        actual.append(jacobian.reshape(-1, x.numel()))
    return torch.stack(actual)


def randomize_batch_norms(model):
    """In float64 and eval mode, with batch norms that are far from the identity."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_()
            module.running_var.uniform_(0.05, 2)
            if module.affine:
                nn.init.normal_(module.weight)
    return model.double().eval()
