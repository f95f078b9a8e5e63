"""FSDP2 and other DTensors, against the same work in one process and against real Jacobians."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from oracles import compute_true_norm, randomize_parameters
from support import (
    INF,
    assert_same,
    assert_unchanged,
    every_fused_norm,
    every_line_norm,
    every_method,
    every_optimizer,
    every_p,
    every_sampler,
    extend_cases,
    make_input_batch,
    make_optimizer,
    make_sampler,
    make_small_model,
    randn,
    run_steps,
    set_gradients,
)
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from worlds import (
    FOUR,
    NCCL,
    SHARED_GPU,
    THREE,
    TWO,
    assert_norm_at_cap,
    assert_same_on_every_rank,
    gather_from_ranks,
    parametrize_world,
    record_collectives,
)

import lipkern
from lipkern._distributed import assignment
from lipkern._utils import compat
from lipkern.optim import LangevinAdam, LangevinSGD


def make_uneven_layers():
    """Layers and input sizes whose shards are uneven, are empty, and cut through groups."""
    layers = [
        (nn.Linear(5, 7), None),
        (nn.Linear(3, 1), None),
        (nn.Conv2d(2, 4, 3, stride=2, padding=1), (4, 4)),
        (nn.Conv1d(5, 15, 3, padding=1, groups=5, padding_mode="reflect"), (6,)),
        (nn.Conv1d(4, 10, 2, groups=2), (3,)),
        (nn.Conv1d(2, 2, 3, padding=1, groups=2), (4,)),
        (nn.ConvTranspose1d(9, 6, 3, stride=2, groups=3), (4,)),
        (nn.BatchNorm1d(7), None),
        (nn.BatchNorm1d(1), None),
    ]
    model = randomize_parameters(nn.Sequential(*(layer for layer, _ in layers)))
    model[7].running_var.copy_(torch.linspace(0.1, 3, 7))
    return model, [size for _, size in layers]


def make_sharded_copy(model, mesh, **options):
    """A copy in which the last layer is an FSDP unit of its own, and the rest are the root's."""
    model = copy.deepcopy(model)
    fully_shard(model[-1], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def make_dtensor(tensor, mesh, placements):
    return distribute_tensor(tensor.detach().clone(), mesh, placements, src_data_rank=None)


def make_dtensor_like(tensor, like):
    return (
        make_dtensor(tensor, like.device_mesh, like.placements) if type(like) is DTensor else tensor
    )


def assert_shards_close(parts, full_tensors, rtol=0.0, atol=0.0):
    for part, whole in zip(parts, full_tensors, strict=True):
        pair = [
            t.to_local() if type(t) is DTensor else t
            for t in (part, make_dtensor_like(whole, part))
        ]
        torch.testing.assert_close(*map(torch.flatten, pair), rtol=rtol, atol=atol, equal_nan=True)


def run_sharded_steps(optimizer, seeds):
    """With the gradients that `run_steps` gives."""
    params = optimizer.param_groups[0]["params"]
    full_tensors = [torch.empty(p.shape, dtype=p.dtype, device=p.device) for p in params]
    for seed in seeds:
        set_gradients(full_tensors, seed)
        for param, whole in zip(params, full_tensors, strict=True):
            param.grad = make_dtensor_like(whole.grad, param)
        optimizer.step()
    return params


def attach_constraint(model, p, method="nearest", **options):
    optimizer = make_optimizer("Adam", model.parameters(), **options)
    example = make_input_batch(model[0].weight.device)
    # FSDP's forward pass over gloo is not made for GPUs, so there the convolution is skipped.
    caps = {nn.Linear: 0.25, nn.BatchNorm2d: 0.25} if example.is_cuda and p == 2 else 0.25
    constraint = lipkern.Constraint(model, caps, p, method=method, example_input=example)
    constraint.attach(optimizer)
    return optimizer, constraint


@parametrize_world(TWO, THREE, SHARED_GPU)
@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_shards_get_the_noise_and_rounding_of_one_process(world, name, dtype):
    whole = make_uneven_layers()[0].to(world.device, dtype)
    optimizer = make_optimizer(name, make_sharded_copy(whole, world.mesh).parameters())
    reference = make_optimizer(name, whole.parameters())
    assert_shards_close(run_sharded_steps(optimizer, range(3)), run_steps(reference, 3))
    for state, expected in zip(optimizer.state.values(), reference.state.values(), strict=True):
        assert_shards_close(state.values(), expected.values())


@parametrize_world(THREE, SHARED_GPU)
@every_sampler
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sharded_samplers_follow_one_process(world, name, dtype):
    model = make_uneven_layers()[0].to(world.device, dtype)
    sharded = make_sharded_copy(model, world.mesh)
    parts = run_sharded_steps(make_sampler(name, sharded.parameters()), range(3))
    assert_shards_close(parts, run_steps(make_sampler(name, model.parameters()), 3))


@parametrize_world(THREE, SHARED_GPU)
@every_line_norm
@pytest.mark.parametrize(("name", "dtype"), [("pSGLD", torch.float64), ("SGHMC", torch.bfloat16)])
def test_capped_samplers_on_shards_follow_one_process(world, p, name, dtype):
    layers = [nn.Conv1d(4, 10, 3, 2, groups=2), nn.BatchNorm1d(7), nn.GRU(3, 2), nn.Linear(5, 7)]
    model = randomize_parameters(nn.Sequential(*layers)).to(world.device, dtype)
    lipkern.Constraint(model, 0.5, p, method="rescale").project()
    results = []
    for each, run in (
        (make_sharded_copy(model, world.mesh), run_sharded_steps),
        (model, run_steps),
    ):
        sampler = make_sampler(name, each.parameters(), temperature=5.0)
        (constraint := lipkern.Constraint(each, 0.6, p)).attach(sampler)
        results.append((run(sampler, range(2)), constraint.get_metrics().hit_rates))
    assert_shards_close(results[0][0], results[1][0], atol=4 * torch.finfo(dtype).eps + 1e-9)
    assert_same(results[0][1], results[1][1])
    assert results[1][1].sum() >= 2


@parametrize_world(THREE, SHARED_GPU)
@pytest.mark.parametrize(
    ("p", "equality"),
    [(1, False), (2, False), (INF, False), ((1, 2), True), ("fro", True)],
    ids=str,
)
@every_method
def test_blocks_transposes_and_gains_on_shards_follow_one_process(world, p, equality, method):
    layers = [
        nn.TransformerEncoderLayer(4, 2, 5),
        nn.GRU(3, 2),
        nn.Embedding(7, 5),
        nn.Linear(2, 2),
    ]
    model = randomize_parameters(nn.Sequential(*layers)).to(world.device)
    sharded, metrics = make_sharded_copy(model, world.mesh), []
    for each, run in ((model, run_steps), (sharded, run_sharded_steps)):
        optimizer = make_optimizer("Adam", each.parameters())
        caps = dict.fromkeys((nn.Module, nn.Embedding, nn.LayerNorm), 0.5)
        constraint = lipkern.Constraint(
            each, caps, p, method=method, equality=equality, relative=True
        )
        constraint.attach(optimizer)
        run(optimizer, range(3))
        metrics.append((constraint.get_metrics().to_dict(), constraint.norms()))
    tolerance = 0.02 if p == 2 else 1e-5
    assert_shards_close(sharded.parameters(), model.parameters(), tolerance, tolerance)
    assert metrics[1][1] == pytest.approx(metrics[0][1], rel=tolerance)
    assert metrics[1][0] == pytest.approx(metrics[0][0], rel=tolerance)


@parametrize_world(TWO)
def test_the_sphere_of_a_sharded_tied_embedding_keeps_both_caps(world):
    model = randomize_parameters(nn.Sequential(nn.Embedding(9, 2), nn.Linear(2, 9)))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=world.mesh)
    caps = {"0": 1.0, "1": 1.0}
    (constraint := lipkern.Constraint(model, caps, INF, method="rescale", equality=True)).project()
    assert max(constraint.norms().values()) == pytest.approx(1)
    with pytest.raises(ValueError, match="tied to a layer with other lines"):
        lipkern.Constraint(model, caps, INF, equality=True).project()


@parametrize_world(TWO)
def test_relative_caps_from_before_sharding_with_a_load_and_two_optimizers(world):
    convolution = nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect")
    model = randomize_parameters(nn.Sequential(convolution, nn.GRUCell(3, 2), nn.Linear(3, 5)))
    constraint = lipkern.Constraint(model, 0.5, (2, INF), relative=True)
    expected = {name: norm / 2 for name, norm in constraint.norms().items()}
    constraint.project()
    fully_shard(model, mesh=world.mesh)
    model[2].load_state_dict({name: 8 * x for name, x in model[2].state_dict().items()})
    expected["2"] *= 4
    optimizers = [LangevinSGD(part.parameters(), sigma=0) for part in (model[:1], model[1:])]
    constraint.attach(*optimizers)
    for optimizer in optimizers:
        optimizer.step()
    assert constraint.norms() == pytest.approx(expected, rel=1e-5)
    assert {int(x["counts"][1]) for x in constraint.state_dict()["layers"].values()} == {2}


@parametrize_world(TWO)
@pytest.mark.parametrize("reshards", [False, True])
def test_spectral_norm_on_shards_follows_one_process(world, reshards):
    torch.manual_seed(0)
    model = lipkern.nn.spectral_norm(make_small_model()[4:])
    sharded = make_sharded_copy(model, world.mesh, reshard_after_forward=reshards)
    for each in (model, sharded):
        for _ in range(2):
            (each(randn(2, 54)) - each(randn(2, 54, seed=1))).square().sum().backward()
    assert_shards_close(*([p.grad for p in x.parameters()] for x in (sharded, model)), 1e-5, 1e-6)


@parametrize_world(THREE)
def test_shards_agree_on_a_drawn_seed(world):
    whole = make_uneven_layers()[0]
    optimizer = make_optimizer("Adam", make_sharded_copy(whole, world.mesh).parameters(), seed=None)
    params, seed = run_sharded_steps(optimizer, [0]), optimizer.param_groups[0]["seed"]
    assert_same_on_every_rank(seed)
    assert_shards_close(params, run_steps(make_optimizer("Adam", whole.parameters(), seed=seed), 1))


@parametrize_world(TWO)
def test_replicated_plain_and_sharded_parameters_share_an_optimiser(world):
    full_tensors = [nn.Parameter(randn(*shape)) for shape in [(5, 3), (5, 3), (), (5, 3)]]
    placements = [Shard(0), Replicate(), Replicate(), None]
    params = [
        nn.Parameter(make_dtensor(whole, world.mesh, [how]) if how else whole.detach().clone())
        for whole, how in zip(full_tensors, placements, strict=True)
    ]
    optimizer, reference = make_optimizer("Adam", params), make_optimizer("Adam", full_tensors)
    assert_shards_close(run_sharded_steps(optimizer, [0]), run_steps(reference, 1))
    params[1].grad = DTensor.from_local(full_tensors[1].grad / 2, world.mesh, [Partial()])
    optimizer.step()
    reference.step()
    assert_shards_close(params, full_tensors)


@parametrize_world(TWO, THREE, SHARED_GPU)
@every_p
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_norms_and_projection_are_of_the_whole_weight(world, p, dtype):
    whole, sizes = make_uneven_layers()
    model = make_sharded_copy(whole.to(world.device, dtype), world.mesh)
    expected = [compute_true_norm(layer, p, size) for layer, size in zip(whole, sizes, strict=True)]
    caps = [norm * (2 if i == 1 else 0.3) for i, norm in enumerate(expected)]
    norms = lipkern.project_(list(model), caps, p, input_sizes=sizes, method="rescale")
    assert (type(norms), norms.dtype) == (torch.Tensor, torch.float32)
    assert norms.tolist() == pytest.approx(expected, rel=1e-4 if p == 2 else 2e-6)
    assert_same_on_every_rank(norms)

    scaled = [layer.weight * (1 if i == 1 else 0.3) for i, layer in enumerate(whole)]
    tolerance = 1e-4 if dtype == torch.float32 else 2**-6
    assert_shards_close([layer.weight for layer in model], scaled, rtol=tolerance)
    assert_shards_close([model[1].weight], [whole[1].weight])


@parametrize_world(THREE)
@pytest.mark.parametrize("p", [1, 2, INF, (2, INF), (1, 2), "fro"], ids=str)
def test_gradients_of_norms_are_those_of_one_process(world, p):
    whole, sizes = make_uneven_layers()
    model = make_sharded_copy(whole.double(), world.mesh)
    for layers in (model, whole):
        norms = lipkern.operator_norms(list(layers), p, input_sizes=sizes)
        (norms * torch.arange(1, 10)).square().sum().backward()
    grads = [[layer.weight.grad for layer in layers] for layers in (model, whole)]
    assert_shards_close(*grads, rtol=1e-6, atol=1e-6)


@parametrize_world(THREE)
@every_p
@pytest.mark.parametrize("value", [0.0, 1e-200, 1e200, INF, float("nan")])
def test_extreme_values_in_the_last_shard(world, p, value):
    full_tensors = [torch.zeros(6, 2, dtype=torch.float64), torch.ones(4, 4, dtype=torch.float64)]
    full_tensors[0][-1, 0] = value
    weights = [make_dtensor(whole, world.mesh, [Shard(0)]) for whole in full_tensors]
    first, second = lipkern.project_(weights, [1e300, 2], p)
    if value < INF:
        assert first.item() == pytest.approx(value, rel=1e-9, abs=0)
    else:
        assert not first.isfinite()
    assert second.item() == pytest.approx(4)
    assert_shards_close(weights, [full_tensors[0], full_tensors[1] / 2], rtol=1e-9)


@parametrize_world(TWO, THREE, SHARED_GPU)
@every_p
@every_method
def test_capped_steps_follow_one_process(world, p, method):
    whole = make_small_model(world.device)
    model = make_sharded_copy(whole, world.mesh)
    model[1].running_var += world.rank  # Only rank 0's may count.
    (optimizer, constraint), (reference, expected) = (
        attach_constraint(model, p, method),
        attach_constraint(whole, p, method),
    )
    assert_shards_close(
        run_sharded_steps(optimizer, range(4)),
        run_steps(reference, 4),
        rtol=2e-3 if p == 2 else 1e-5,
        # A step can cancel an element, which keeps the absolute error of its last l2 scaling.
        atol=5e-6 if p == 2 else 1e-6 if method == "rescale" else 1e-5 * 0.25,
    )
    assert constraint.norms() == pytest.approx(expected.norms(), rel=2e-3)
    assert_same_on_every_rank([constraint.state_dict(), str(constraint)])


@parametrize_world(TWO)
@pytest.mark.parametrize("p", [1, 2])
def test_a_projection_that_a_cuda_graph_cannot_record_names_the_remedy(world, p):
    model = make_sharded_copy(make_small_model(), world.mesh)
    optimizer, constraint = attach_constraint(model, p, "nearest")
    run_sharded_steps(optimizer, range(2))
    with (
        mock.patch.object(compat, "is_capturing", return_value=True),
        pytest.raises(RuntimeError, match=r"shards.* is captured: run such a step eagerly"),
    ):
        constraint.project()


@parametrize_world(THREE, NCCL)
@every_p
@pytest.mark.parametrize("compute_dtype", extend_cases([torch.bfloat16, torch.float32]), ids=str)
def test_real_training_with_evaluation_keeps_the_caps(world, p, compute_dtype):
    whole = make_small_model(world.device)
    del whole[1]
    model = make_sharded_copy(whole, world.mesh, mp_policy=MixedPrecisionPolicy(compute_dtype))
    # Larger outputs need larger norms, so the steps exceed the caps.
    optimizer, x = (
        LangevinAdam(model.parameters(), sigma=1e-3, maximize=True),
        make_input_batch(world.device),
    )
    constraint = lipkern.Constraint(model, 0.25, p, example_input=x)
    constraint.attach(optimizer)
    shards = list(model.parameters())
    assert {type(shard) for shard in shards} == {DTensor}
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn_like(x)).square().mean().backward()
        optimizer.step()
        with torch.no_grad():
            model(x)  # This leaves gathered copies in the root's layers.

    with torch.no_grad():
        for param, shard in zip(whole.parameters(), shards, strict=True):
            param.copy_(shard.full_tensor())
    norms = [compute_true_norm(whole[i], p, (6, 6)) for i in (0, 3, 4)]
    assert_norm_at_cap(max(norms), 0.25, p)
    assert list(constraint.norms().values()) == pytest.approx(norms, rel=1e-4)


@parametrize_world(NCCL)
@every_p
def test_shards_that_are_offloaded_to_the_cpu(world, p):
    model = make_sharded_copy(
        make_small_model(world.device), world.mesh, offload_policy=CPUOffloadPolicy()
    )
    optimizer, x = LangevinAdam(model.parameters(), sigma=1e-3), make_input_batch(world.device)
    constraint = lipkern.Constraint(model, 0.25, p, example_input=x)
    constraint.attach(optimizer)
    model(x).square().mean().backward()
    optimizer.step()
    assert (model[1].weight.device.type, model[1].running_var.device) == ("cpu", world.device)
    assert compute_true_norm(model[4].weight.to_local(), p) == pytest.approx(0.25, rel=1e-4)
    assert list(constraint.norms().values()) == pytest.approx([0.25] * 4, rel=1e-4)


@parametrize_world(TWO)
@pytest.mark.parametrize("reshard_after_forward", [False, True])
def test_projection_reaches_the_shards_and_not_a_gathered_copy(world, reshard_after_forward):
    model = randomize_parameters(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3)))
    constraint = lipkern.Constraint(model, 1.0, INF)  # Before sharding, as a framework may.
    lipkern.Constraint(model, 100.0, INF).project()
    fully_shard(model, mesh=world.mesh, reshard_after_forward=reshard_after_forward)
    shard = model[0].weight
    model(torch.ones(4))
    if not reshard_after_forward:
        with pytest.raises(ValueError, match=r"layer 0 is a copy.*reshard\(\)"):
            lipkern.project_(model[0], 1.0, INF)
        with pytest.raises(ValueError, match="is a copy"):
            lipkern.Constraint(model[0], 1.0, INF).project()
    constraint.project()
    assert compute_true_norm(shard.full_tensor(), INF) == pytest.approx(1)


@parametrize_world(TWO)
@every_p
def test_a_tied_sharded_weight_is_scaled_once(world, p):
    model = randomize_parameters(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)))
    model[1].weight = model[0].weight
    fully_shard(model, mesh=world.mesh)
    lipkern.Constraint(model, {"0": 0.5, "1": 0.25}, p).project()
    assert compute_true_norm(model[0].weight.full_tensor(), p) == pytest.approx(0.25, rel=1e-4)


@parametrize_world(TWO)
@every_p
def test_collectives_are_batched_over_layers(world, p):
    optimizer, _ = attach_constraint(
        make_sharded_copy(make_small_model(), world.mesh), p, method="rescale"
    )
    run_sharded_steps(optimizer, [0])
    with record_collectives() as names:
        optimizer.step()
    # In l2, the weights go to their owners and back, and the owners share their results.
    spectral = ["allreduce_", "alltoall_base_", "alltoall_base_"] if p == 2 else []
    assert sorted(names) == ["allreduce_", *spectral, "broadcast_"]


@parametrize_world(TWO)
@every_method
def test_l2_steps_on_shards_equal_those_of_one_process_in_any_batches(world, method):
    def build():
        model = nn.Sequential(
            nn.Linear(70, 45), nn.Linear(45, 45), nn.Linear(45, 1), nn.Linear(45, 45)
        )
        model[3].weight = model[1].weight
        return randomize_parameters(model)

    whole, sharded = build(), fully_shard(build(), mesh=world.mesh)
    constraints = [lipkern.Constraint(m, 1.0, 2, method=method) for m in (whole, sharded)]
    with mock.patch.object(assignment, "MAX_GATHERED_ELEMENTS", 2100), torch.no_grad():
        for _ in range(3):
            for model, constraint in zip((whole, sharded), constraints, strict=True):
                constraint.project()
                for parameter in model.parameters():
                    parameter.mul_(1.1)
    for actual, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor(), expected, rtol=0, atol=1e-3)
    assert compute_true_norm(sharded[1].weight.full_tensor(), 2) == pytest.approx(1.1, rel=0.005)


@parametrize_world(TWO)
@pytest.mark.parametrize("writer", ["step", "project"])
def test_a_write_between_forward_and_backward_is_detected(world, writer):
    weight = nn.Parameter(make_dtensor(randn(3, 4), world.mesh, [Shard(0)]))
    loss = weight.square().sum()
    if writer == "step":
        run_sharded_steps(LangevinSGD([weight], sigma=1e-3), [0])
    else:
        lipkern.project_(weight, 0.1, 1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@parametrize_world(TWO)
@every_p
@pytest.mark.parametrize("fused", [None, True])
def test_an_overflow_on_one_rank_skips_the_step_on_all(world, p, fused):
    model = make_sharded_copy(make_small_model(), world.mesh)
    (optimizer, constraint), scaler = (
        attach_constraint(model, p, fused=fused),
        torch.amp.GradScaler("cpu"),
    )

    def step(overflow):
        optimizer.zero_grad()
        scaler.scale(model(make_input_batch()).square().mean()).backward()
        if overflow and world.rank == 1:
            model[4].weight.grad.to_local()[0, 0] = INF
        scaler.step(optimizer)
        scaler.update()

    step(overflow=False)
    with assert_unchanged([param.to_local() for param in model.parameters()], constraint):
        step(overflow=True)
    assert {state["step"].item() for state in optimizer.state.values()} == {1}


@parametrize_world(FOUR)
@every_p
@pytest.mark.parametrize("outer", extend_cases(["replicate", "shard"]))
def test_two_dimensional_meshes(world, p, outer):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    whole = make_small_model()
    del whole[:4]
    if outer == "replicate":
        model = make_sharded_copy(whole, mesh)
    else:
        model = copy.deepcopy(whole)
        for layer in model:
            layer.weight = nn.Parameter(make_dtensor(layer.weight, mesh, [Shard(0), Shard(0)]))
    optimizer, _ = attach_constraint(model, p, seed=None)
    params, seed = run_sharded_steps(optimizer, range(2)), optimizer.param_groups[0]["seed"]
    assert_same_on_every_rank(seed)
    expected = run_steps(attach_constraint(whole, p, seed=seed)[0], 2)
    assert_shards_close(params, expected, rtol=2e-3 if p == 2 else 1e-5, atol=1e-6)
    if outer == "replicate":
        parts = gather_from_ranks([param.to_local().detach() for param in params])
        assert_same(parts[:2], parts[2:])


@parametrize_world(THREE)
@pytest.mark.parametrize("p", [2, INF])
@pytest.mark.parametrize("flatten", extend_cases([False, True]))
def test_a_distributed_checkpoint_resumes_at_any_world_size(world, p, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)

    def start(group, seed):
        model = make_small_model()
        if group is not None:
            model = make_sharded_copy(model, DeviceMesh.from_group(group, "cpu"))
        optimizer = make_optimizer("Adam", model.parameters(), seed=seed, process_group=group)
        constraint = lipkern.Constraint(
            model, 0.25, p, example_input=make_input_batch(), process_group=group
        )
        constraint.attach(optimizer)
        return model, optimizer, constraint

    def get_state(model, optimizer, constraint):
        weights, moments = get_state_dict(model, optimizer, options=options)
        return {"model": weights, "optimizer": moments, "constraint": constraint}

    original = start(dist.group.WORLD, seed=None)
    run_sharded_steps(original[1], [0, 1])
    dcp.save(get_state(*original), checkpoint_id=tmp_path)
    expected = [param.full_tensor() for param in run_sharded_steps(original[1], [2, 3])]

    for ranks in ([0, 1, 2], [1, 2], [0]):
        group = dist.new_group(ranks)
        if world.rank not in ranks:
            continue
        model, optimizer, constraint = resumed = start(group, seed=123)
        state = get_state(*resumed)
        dcp.load(state, checkpoint_id=tmp_path, process_group=group)
        set_state_dict(
            model,
            optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
            options=options,
        )
        assert optimizer.param_groups[0]["seed"] == original[1].param_groups[0]["seed"]
        tolerance = {"rtol": 1e-4, "atol": 1e-6} if len(ranks) != world.size else {}
        assert_shards_close(run_sharded_steps(optimizer, [2, 3]), expected, **tolerance)
        torch.testing.assert_close(
            constraint.state_dict(), original[2].state_dict(), rtol=0, atol=1e-3 * bool(tolerance)
        )


@parametrize_world(TWO)
@pytest.mark.parametrize("placement", [Shard(1), Partial()], ids=str)
def test_other_placements_are_rejected_before_any_write(world, placement):
    valid = nn.Parameter(make_dtensor(torch.ones(4, 4), world.mesh, [Shard(0)]))
    invalid = nn.Parameter(DTensor.from_local(torch.ones(4, 4), world.mesh, [placement]))
    valid.grad, invalid.grad = valid.detach().clone(), invalid.detach().clone()
    optimizer = LangevinSGD([valid, invalid], sigma=1e-3, seed=0)
    actions = [optimizer.step, lambda: lipkern.operator_norm(invalid, 2)]
    actions += [lambda p=p: lipkern.project_([valid, invalid], 0.1, p) for p in (1, 2)]
    for action in actions:
        with (
            assert_unchanged(valid.to_local()),
            pytest.raises(ValueError, match=r"only Shard\(0\)"),
        ):
            action()
    assert not optimizer.state


@parametrize_world(TWO)
def test_rows_that_are_not_divided_as_chunks_are_rejected(world):
    local = torch.ones(1 + 2 * world.rank, 2)
    weight = DTensor.from_local(local, world.mesh, [Shard(0)], shape=(4, 2), stride=(2, 1))
    with pytest.raises(ValueError, match=r"should be \(2, 2\)"):
        lipkern.operator_norm(weight, 1)


@parametrize_world(TWO)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_rejected(world, use_orig_params):
    net = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    early = LangevinSGD(net.parameters(), sigma=1e-3, seed=0), lipkern.Constraint(net, 0.1, 1)
    early[1].project()
    model = FullyShardedDataParallel(net, device_id=world.device, use_orig_params=use_orig_params)
    actions = [
        lambda: LangevinSGD(model.parameters(), sigma=1e-3),
        lambda: lipkern.Constraint(model, 0.1, 1),
        lambda: lipkern.operator_norm(net[0], 1),
        lambda: lipkern.project_(net[0], 0.1, 1),
        early[1].project,
        early[1].norms,
    ]
    if use_orig_params:
        model(torch.ones(4)).sum().backward()
        actions.append(early[0].step)
    for action in actions:
        with pytest.raises(ValueError, match="FSDP1"):
            action()


@parametrize_world(TWO)
@pytest.mark.parametrize("wrap", [fully_shard, replicate])
def test_a_projection_of_fsdps_copy_is_rejected_and_a_constraints_persists(world, wrap):
    model = randomize_parameters(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 2)))
    lipkern.project_(copy.deepcopy(model[0]), 1.0, INF)
    wrap(model, mesh=world.mesh)
    model(torch.ones(4))
    for layer in (model[0], model[0].weight, model[0].weight.data[:2]):
        with pytest.raises(ValueError, match="copy that FSDP has gathered"):
            lipkern.project_(layer, 1.0, INF)
    lipkern.Constraint(model, 1.0, INF).project()
    model.reshard()
    assert compute_true_norm(model[0].weight.full_tensor(), INF) == pytest.approx(1)
    lipkern.project_(model[0], 0.5, INF)
    assert compute_true_norm(model[0].weight.full_tensor(), INF) == pytest.approx(0.5)


@parametrize_world(TWO)
@every_p
def test_parameters_that_fsdp_ignores_are_capped(world, p):
    model = make_small_model()
    fully_shard(model, mesh=world.mesh, ignored_params={*model[1].parameters(), model[5].weight})
    constraint = lipkern.Constraint(model, 0.25, p, example_input=make_input_batch())
    model(make_input_batch())
    constraint.project()
    assert list(constraint.norms().values()) == pytest.approx([0.25] * 4, rel=1e-4)
    lipkern.project_([model[1], model[5]], 0.125, p)
    assert compute_true_norm(model[5].weight, p) == pytest.approx(0.125, rel=1e-4)


@parametrize_world(TWO)
def test_sharded_gradients_may_have_another_dtype(world):
    def train(grad_dtype):
        model = make_sharded_copy(make_small_model(dtype=torch.bfloat16), world.mesh)
        optimizer = make_optimizer("Adam", model.parameters())
        for param in model.parameters():
            param.grad_dtype = grad_dtype
            param.grad = torch.full_like(param, 0.5, dtype=grad_dtype)
        optimizer.step()
        return [param.full_tensor() for param in model.parameters()]

    assert_same(train(torch.float32), train(torch.bfloat16))


@parametrize_world(TWO, THREE, SHARED_GPU)
@every_fused_norm
@pytest.mark.parametrize(
    ("method", "equality"), [("nearest", False), ("nearest", True), ("rescale", True)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sharded_lines_are_projected_as_in_one_process(world, p, method, equality, dtype):
    whole, sizes = make_uneven_layers()
    model = make_sharded_copy(whole.to(world.device, dtype), world.mesh)
    norms = lipkern.operator_norms(whole, p, input_sizes=sizes)
    factors = [2, 0.8] * 5 if equality else [0.3, 2] + [0.3] * 7
    caps = [norm * factors[i] for i, norm in enumerate(norms.tolist())]
    options = {"method": method, "equality": equality, "input_sizes": sizes}
    torch.testing.assert_close(lipkern.project_(list(model), caps, p, **options), norms)
    lipkern.project_(list(whole), caps, p, **options)
    weights = [[layer.weight for layer in layers] for layers in (model, whole)]
    assert_shards_close(*weights, rtol=0 if dtype == torch.float32 else 2**-7, atol=1e-5)
    assert (lipkern.operator_norms(model, p, input_sizes=sizes).cpu() <= torch.tensor(caps)).all()


@parametrize_world(TWO)
def test_the_threshold_search_has_one_collective_a_pass_for_all_layers(world):
    def count_collectives(layer_count):
        weights = [make_dtensor(randn(8, 5), world.mesh, [Shard(0)]) for _ in range(layer_count)]
        with record_collectives() as names:
            lipkern.project_(weights, 1.0, 1)
        assert set(names) == {"allreduce_"}
        return len(names)

    assert count_collectives(6) == count_collectives(1) <= 1 + 8
