"""Each sharded l2 weight is projected by one rank, which shares the results with the others."""

import contextlib
import copy
import itertools
import warnings
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from oracles import randomize_parameters
from support import assert_same, assert_unchanged, every_method, randn
from test_shards import assert_shards_close, make_dtensor, make_dtensor_like
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard
from worlds import (
    FOUR,
    NCCL,
    SHARED_GPU,
    THREE,
    TWO,
    assert_same_on_every_rank,
    gather_from_ranks,
    parametrize_world,
    record_collectives,
)

import lipkern
from lipkern._core.errors import LayerValueError
from lipkern._core.geometry import DENSE, Geometry, Layer
from lipkern._distributed import assignment, exchange, gathering
from lipkern._distributed.shards import ShardAxis
from lipkern._layers.registry import WeightSpec
from lipkern._projections.base import ConstraintSet
from lipkern._projections.convergence import ConvergenceWarning
from lipkern._projections.spectral import SpectralProjection


def distribute_weights(model, mesh, placements=None):
    """A copy whose weights are DTensors. A layer with the entry None keeps its plain tensors."""
    model, replacements = copy.deepcopy(model), {}
    for layer, how in zip(model, placements or [[Shard(0)]] * len(model), strict=True):
        for name, weight in list(layer.named_parameters(recurse=False)) if how else ():
            sharded = replacements.setdefault(weight, nn.Parameter(make_dtensor(weight, mesh, how)))
            setattr(layer, name, sharded)
    return model


def make_linear_layers(*shapes):
    layers = [nn.Linear(columns, rows, bias=False) for rows, columns in shapes]
    return randomize_parameters(nn.Sequential(*layers))


@torch.no_grad()
def perturb_weights(model, seed):
    for i, weight in enumerate(model.parameters()):
        noise = randn(*weight.shape, seed=100 * seed + i, device=weight.device, dtype=weight.dtype)
        weight.add_(make_dtensor_like(noise * 0.05, weight))


def assert_same_constraint(actual, expected):
    assert_same(actual.state_dict(), expected.state_dict())
    assert_same(list(actual.get_metrics()), list(expected.get_metrics()))


@contextlib.contextmanager
def patch_strategy(name, wrapper):
    """`wrapper` takes the strategy, a function that runs the method, and the method's arguments."""
    method = getattr(SpectralProjection, name)

    def run_wrapper(self, *arguments):
        return wrapper(self, lambda: method(self, *arguments), *arguments)

    with mock.patch.object(SpectralProjection, name, run_wrapper):
        yield


@parametrize_world(THREE)
def test_each_rank_projects_and_receives_only_its_share(world):
    model = distribute_weights(make_linear_layers(*[(12, 6), (6, 6)] * 3), world.mesh)
    constraint = lipkern.Constraint(model, 0.5, 2, method="rescale")
    calls, received_bytes = [], []
    all_to_all = dist.all_to_all_single

    def record_shapes(strategy, run, *_):
        calls.append(sorted(weight.shape for weight in strategy.constraint_set.weights))
        return run()

    def record_bytes(output, sent, output_sizes, *arguments):
        received_bytes.append(output.nbytes - output_sizes[world.rank] * output.itemsize)
        all_to_all(output, sent, output_sizes, *arguments)

    with (
        patch_strategy("track_", record_shapes),
        mock.patch.object(dist, "all_to_all_single", record_bytes),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce,
    ):
        constraint.project()
        constraint.project()
    assert calls == [[(6, 6), (12, 6)]] * 2
    # It receives two thirds of its own two weights, and then a third of the other four.
    assert received_bytes == [4 * (12 * 6 + 6 * 6) * 2 // 3] * 4
    # Each layer has a norm, two counts and a vector, and each rank has a flag.
    assert [x.args[0].nbytes for x in all_reduce.call_args_list] == [4 * (6 * (3 + 6) + 3)] * 2


@parametrize_world(THREE)
@every_method
@pytest.mark.parametrize("max_elements", [2**26, 30])
def test_weights_and_states_equal_those_of_one_process(world, method, max_elements):
    whole = make_linear_layers((7, 5), (1, 4), (5, 5), (5, 5), (4, 6), (6, 3), (8, 3), (5, 4))
    whole[3].weight = whole[2].weight
    whole[6].bfloat16()
    whole[7].double()
    randomize_parameters(whole.extend([nn.GRUCell(3, 2), nn.GRUCell(1, 1)]))
    placements = [[Shard(0)]] * 4 + [None, [Replicate()]] + [[Shard(0)]] * 3 + [None]
    models = distribute_weights(whole, world.mesh, placements), whole
    constraints = [lipkern.Constraint(model, 0.5, 2, method=method) for model in models]
    with mock.patch.object(assignment, "MAX_GATHERED_ELEMENTS", max_elements):
        for step in range(4):
            for model, constraint in zip(models, constraints, strict=True):
                perturb_weights(model, step)
                if step == 2:  # One cold layer gives its whole batch a first projection.
                    state = constraint.state_dict()
                    state["layers"]["0"]["warm"] = False
                    state["layers"]["0"]["counts"][1] = 17  # This becomes the batch's random key.
                    constraint.load_state_dict(state)
                constraint.project()
            assert_shards_close(*(model.parameters() for model in models))
            assert_same_constraint(*constraints)
        assert constraints[0].norms() == constraints[1].norms()


@parametrize_world(FOUR)
def test_weights_on_several_meshes_equal_those_of_one_process(world):
    mesh = DeviceMesh("cpu", [[3, 2], [1, 0]])  # Its groups sort the ranks in the opposite order.
    whole = make_linear_layers((5, 3), (1, 3), (7, 2), (2, 2), (9, 2), (3, 3), (5, 4), (4, 2))
    placements = [[Shard(0), Shard(0)]] * 5 + [[Replicate(), Shard(0)]] * 2
    models = distribute_weights(whole, mesh, [*placements, [Shard(0), Replicate()]]), whole
    constraints = [lipkern.Constraint(model, 0.5, 2) for model in models]
    for step in range(2):
        for model, constraint in zip(models, constraints, strict=True):
            perturb_weights(model, step)
            constraint.project()
    assert_shards_close(*(model.parameters() for model in models))
    assert_same_constraint(*constraints)


@parametrize_world(THREE)
def test_the_state_of_rank_0_resumes_exactly_without_shards(world):
    whole = make_linear_layers((7, 5), (6, 6), (4, 9))
    model = distribute_weights(whole, world.mesh)
    constraint, resumed = (lipkern.Constraint(each, 0.5, 2) for each in (model, whole))
    for step in range(2):
        perturb_weights(model, step)
        constraint.project()
    with record_collectives() as names:
        state = constraint.state_dict()
    assert not names
    resumed.load_state_dict(gather_from_ranks(state)[0])
    whole.load_state_dict({name: x.full_tensor() for name, x in model.state_dict().items()})
    for each, each_constraint in ((model, constraint), (whole, resumed)):
        perturb_weights(each, 2)
        each_constraint.project()
    assert_shards_close(model.parameters(), whole.parameters())
    assert_same_constraint(constraint, resumed)


@parametrize_world(THREE)
def test_whatever_a_strategy_writes_in_a_state_reaches_every_rank(world):
    model = distribute_weights(make_linear_layers((3, 2), (3, 2)), world.mesh)
    (constraint := lipkern.Constraint(model, 0.5, 2)).project()

    def write_state(strategy, run, counts, skip, states, options):
        norms = run()
        states[0].update(vector=torch.tensor([[-0.0, 1.0 + world.rank]]), warm=world.rank == 0)
        return norms

    with patch_strategy("track_", write_state):
        constraint.project()
    layers = constraint.state_dict()["layers"].values()
    assert [(x["vector"].tolist(), x["warm"]) for x in layers] == [
        ([[0, 1]], True),
        ([[0, 2]], False),
    ]
    assert all(x["vector"][0, 0].signbit() for x in layers)


@parametrize_world(THREE)
@pytest.mark.parametrize("action", ["first projection", "step", "gradient"])
@pytest.mark.parametrize("is_picklable", [True, False])
def test_an_error_on_one_rank_is_raised_on_all(world, action, is_picklable):
    model = distribute_weights(make_linear_layers((4, 3), (4, 3), (4, 3)), world.mesh)
    constraint = lipkern.Constraint(model, 0.5, 2)
    if action == "step":
        constraint.project()

    class LocalError(RuntimeError):
        pass

    def fail(strategy, run, *_):
        if world.rank == 1:
            raise LayerValueError("the weight", 0, "is bad") if is_picklable else LocalError("bad")
        return run()

    expected = (ValueError, "layer '?1'? is bad") if is_picklable else (RuntimeError, "bad")
    with (
        patch_strategy("measure_for_gradient" if action == "gradient" else "track_", fail),
        pytest.raises(expected[0], match=expected[1]),
    ):
        lipkern.operator_norms(model, 2) if action == "gradient" else constraint.project()
    assert_same_on_every_rank([constraint.state_dict(), list(constraint.get_metrics())])
    constraint.project()
    assert list(constraint.norms().values()) == pytest.approx([0.5] * 3, rel=1e-4)


@parametrize_world(TWO)
def test_bad_weights_are_rejected_on_all_ranks(world):
    valid, plain = make_dtensor(randn(4, 3), world.mesh, [Shard(0)]), randn(4, 3)
    with assert_unchanged(valid.to_local()), pytest.raises(ValueError, match="shares part"):
        lipkern.project_([valid, plain[:3], plain[1:]], 0.1, 2)
    local = torch.ones(1, 3).expand(2, 3) if world.rank == 1 else torch.ones(2, 3)
    expanded = type(valid).from_local(local, world.mesh, [Shard(0)], shape=(4, 3), stride=(3, 1))
    with pytest.raises(RuntimeError, match="single memory location"):
        lipkern.project_(expanded, 0.1, 2)


@parametrize_world(TWO)
def test_an_owners_convergence_warning_is_issued_on_every_rank(world):
    weights = [make_dtensor(randn(size, 2), world.mesh, [Shard(0)]) for size in (2, 3)]

    def warn(strategy, run):
        if world.rank == 0:
            warnings.warn("layer 0 did not converge", ConvergenceWarning, stacklevel=1)
        return run()

    with (
        patch_strategy("measure", warn),
        pytest.warns(ConvergenceWarning, match=r"did not converge.*the list \[1\]") as caught,
    ):
        lipkern.operator_norms(weights, 2)
    assert len(caught) == 1


@parametrize_world(TWO)
def test_a_tied_weight_gets_the_gradient_of_each_use(world):
    whole = randn(5, 3, dtype=torch.float64).requires_grad_()
    sharded = nn.Parameter(make_dtensor(whole, world.mesh, [Shard(0)]))
    for weight in (sharded, whole):
        (lipkern.operator_norms([weight, weight], 2) * torch.tensor([1, 3])).sum().backward()
    assert_shards_close([sharded.grad], [whole.grad])


@parametrize_world(TWO)
def test_an_error_in_a_step_that_must_not_wait_leaves_no_rank_in_a_collective(world):
    model = distribute_weights(make_linear_layers((4, 3), (4, 3)), world.mesh)
    (constraint := lipkern.Constraint(model, 0.5, 2)).project()

    def fail(strategy, run, *_):
        if world.rank == 1:
            raise MemoryError
        return run()

    with (
        mock.patch.object(gathering, "_must_not_wait", return_value=True),
        patch_strategy("track_", fail),
        pytest.raises(MemoryError) if world.rank == 1 else contextlib.nullcontext(),
    ):
        constraint.project()
    layers = constraint.state_dict()["layers"].values()
    assert [int(layer["counts"][1]) for layer in layers] == [2, 1]


@parametrize_world(SHARED_GPU)
@every_method
def test_a_warm_step_does_not_wait_for_the_gpu(world, method):
    """Gloo itself waits for a GPU, so its calls are exempt."""
    whole = make_linear_layers((7, 5), (6, 6), (4, 9)).to(world.device)
    models = distribute_weights(whole, world.mesh), whole
    constraints = [lipkern.Constraint(model, 0.5, 2, method=method) for model in models]

    def allow_waiting(name):
        collective = getattr(dist, name)

        def run(*arguments, **options):
            torch.cuda.set_sync_debug_mode("default")
            collective(*arguments, **options)
            torch.cuda.set_sync_debug_mode("error")

        return mock.patch.object(dist, name, run)

    for model, constraint in zip(models, constraints, strict=True):
        constraint.project()
        constraint.project()
        perturb_weights(model, 0)
    constraints[1].project()
    with allow_waiting("all_reduce"), allow_waiting("all_to_all_single"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            constraints[0].project()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert_shards_close(*(model.parameters() for model in models), atol=1e-3)
    assert_same_on_every_rank(constraints[0].state_dict())


@parametrize_world(NCCL)
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_rows_are_exchanged_over_nccl(world, is_offloaded):
    """Weights on a mesh of one rank are not sharded, so this calls the exchange directly."""
    part = randn(5, 3, device="cpu" if is_offloaded else world.device, dtype=torch.bfloat16)
    arguments = {0: exchange.Route((5, 3), (0,))}, [ShardAxis(dist.group.WORLD, 0, (0,))], part
    wholes = exchange.gather_to_owners({0: part}, *arguments)
    assert_same([wholes, exchange.scatter_from_owners(wholes, *arguments)], [{0: part}] * 2)


def list_gpt2_maps():
    """The parameter and the spec of each map. `Conv1D` stores (in, out), and packs attention."""
    for _ in range(12):
        packed = torch.empty(768, 2304, device="meta")
        for i in range(3):
            yield packed, WeightSpec("weight", rows=(768 * i, 768 * (i + 1)), transposed=True)
        for shape in (768, 768), (768, 3072), (3072, 768):
            yield torch.empty(shape, device="meta"), WeightSpec("weight")


@pytest.mark.parametrize("method", ["nearest", "rescale"])
@pytest.mark.parametrize("rank_count", [2, 8])
def test_gpt2_is_divided_evenly_in_one_chunk(rank_count, method):
    parameters, specs = zip(*list_gpt2_maps(), strict=True)
    layers = [Layer(parameter, Geometry(DENSE)) for parameter in parameters]
    axes = (ShardAxis(None, 0, tuple(range(rank_count))),)
    with mock.patch.object(assignment, "list_shard_axes", return_value=axes):
        ((_, ((routes, first_uses),)),) = assignment.create_partitions(
            ConstraintSet.from_layers(layers, 2, method),
            lambda i, whole: specs[i].get_layer(None, whole),
        )
    assert list(first_uses) == list(range(72))
    element_counts = Counter()
    for i, route in routes.items():
        element_counts[route.owner] += parameters[i].numel()
    assert list(element_counts.values()) == [12 * 12 * 768**2 // rank_count] * rank_count


@pytest.mark.parametrize("rank_count", [1, 3, 8])
def test_chunks_are_bounded_and_keep_equal_workloads_together(rank_count):
    limit = assignment.MAX_GATHERED_ELEMENTS
    sizes = [limit // 2 + 1, limit // 5, limit // 5, limit // 9, 0] * 2 * rank_count + [3 * limit]
    chunks = assignment.assign_ranks([assignment.Workload(x, x, ()) for x in sizes], rank_count)
    assert sorted(itertools.chain(*chunks)) == list(range(len(sizes)))
    for chunk, rank in itertools.product(chunks, range(rank_count)):
        owned = [sizes[i] for i, owner in chunk.items() if owner == rank]
        assert sum(owned) <= limit or len(owned) == 1
    for size in (limit // 5, limit // 9):
        assert sum(size in [sizes[i] for i in chunk] for chunk in chunks) == 1


def test_a_convolution_on_a_large_input_outweighs_larger_matrices():
    geometry = Geometry("conv", 1, (1, 1), (1, 1), ((1, 1), (1, 1)), input_size=(32, 32))
    layers = [Layer(torch.empty(64, 64), Geometry(DENSE)) for _ in range(3)]
    layers.append(Layer(torch.empty(8, 8, 3, 3), geometry))
    with mock.patch.object(
        assignment, "list_shard_axes", return_value=(ShardAxis(None, 0, (0, 1)),)
    ):
        ((_, ((routes, _),)),) = assignment.create_partitions(
            ConstraintSet.from_layers(layers, 2), lambda i, _: layers[i]
        )
    assert [routes[i].owner for i in range(4)] == [(1,), (1,), (1,), (0,)]
