"""The functions and the whole step under torch.compile."""

import pytest
import torch
from support import (
    INF,
    assert_same,
    best_backends,
    every_p,
    extend_cases,
    make_constrained_training,
    make_small_model,
    randn,
    take_snapshot,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor import config

from lipkern import operator_norm, operator_norms, project_

SIZES = [(6, 6), None, None]
pytestmark = best_backends


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def run_penalty_and_projection(model, p, wrap):
    """The results, the gradients and the weights after."""
    layers = [model[0], model[1], model[5]]

    def penalty():
        batched = operator_norms(layers, p, input_sizes=SIZES).square().sum()
        return batched + operator_norm(model[4].weight, p) * operator_norm(
            model[0], p, input_size=6
        )

    def project():
        before = project_(layers, [0.1, 0.2, 0.3], p, input_sizes=SIZES)
        return before, project_(model[4], 0.25, p), model[4].weight.detach() * 2

    value = wrap(penalty)()
    value.backward()
    grads = [module.weight.grad for module in (*layers, model[4])]
    return take_snapshot(value, grads, wrap(project)(), model)


@pytest.mark.parametrize("p", [1, 2, INF, (2, INF), (1, 2), "fro"], ids=str)
@pytest.mark.parametrize("dynamic", extend_cases([None, True]))
def test_functions_compile_to_one_graph(device, p, dynamic):
    def wrap(function):
        return torch.compile(function, fullgraph=True, dynamic=dynamic, backend="aot_eager")

    actual = run_penalty_and_projection(make_small_model(device), p, wrap)
    torch.testing.assert_close(
        actual, run_penalty_and_projection(make_small_model(device), p, lambda f: f)
    )


@pytest.mark.parametrize(
    ("p", "method"), [((2, INF), "nearest"), (1, "rescale"), ("fro", "nearest")]
)
def test_a_projection_onto_a_sphere_compiles(device, p, method):
    def project(weight):
        return project_(weight, 50.0, p, method=method, equality=True), weight

    compiled = torch.compile(project, fullgraph=True, backend="aot_eager")
    assert_same(compiled(weight := randn(5, 7, device=device)), project(randn(5, 7, device=device)))
    assert operator_norm(weight, p).item() == pytest.approx(50)


@pytest.mark.extended
def test_inductor_keeps_the_order_of_reads_and_writes(device):
    def work(weight):
        before = operator_norms([weight], 1)
        return weight * (
            before
            + project_([weight], 2.0, 2)
            + project_([weight], 0.5, INF)
            + project_([weight], 9.0, "fro", equality=True)
        )

    weight, weight_copy = (randn(5, 7, device=device) for _ in range(2))
    # For so few kernels, probing vector units and precompiling headers cost more than they save.
    with config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        result = torch.compile(work, fullgraph=True)(weight)
    torch.testing.assert_close([result, weight], [work(weight_copy), weight_copy])


@pytest.mark.parametrize("p", [1, 2])
def test_shapes_sizes_and_caps_may_change_between_calls(device, p):
    def work(weight, x, cap):
        norm = operator_norm(weight, p, input_size=x.shape[2:])
        return norm, project_(weight, cap, p, input_sizes=x.shape[2:])

    compiled = torch.compile(work, fullgraph=True, backend="aot_eager")
    for channels, size, cap in ((2, 4, 0.5), (3, 5, 0.7), (4, 7, 0.9)):
        weight, weight_copy = (randn(channels, 2, 3, device=device) for _ in range(2))
        x = torch.zeros(1, 2, size)
        assert_same([compiled(weight, x, cap), weight], [work(weight_copy, x, cap), weight_copy])


@every_p
def test_a_training_step_does_not_recompile_when_lr_or_sigma_change(device, p):
    def train(counter):
        model, optimizer, constraint = make_constrained_training(p, device)
        frames = []

        def step():
            optimizer.zero_grad()
            # Unlike a convolution's, these gradients are exact however they are compiled.
            sum((param * param).sum() for param in model.parameters()).backward()
            optimizer.step()

        run_step = torch.compile(step, backend=counter) if counter else step
        for i in range(5):
            optimizer.param_groups[0].update(lr=0.01 / (1 + i), sigma=0.1 * (4 - i))
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                run_step()
            frames.append(counter and counter.frame_count)
        assert not counter or frames[0] == frames[-1] > 0
        return take_snapshot(model, optimizer, constraint)

    assert_same(train(CompileCounterWithBackend("aot_eager")), train(None))
