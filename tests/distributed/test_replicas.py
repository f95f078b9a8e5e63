"""DDP, ZeRO and pipelines: which ranks share noise, and which must not."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from oracles import compute_true_norm
from support import (
    INF,
    assert_same,
    assert_unchanged,
    every_optimizer,
    every_p,
    extend_cases,
    make_input_batch,
    make_optimizer,
    make_sampler,
    make_small_model,
    run_steps,
    set_gradients,
)
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from worlds import (
    NCCL,
    SHARED_GPU,
    THREE,
    TWO,
    assert_norm_at_cap,
    assert_same_on_every_rank,
    create_single_rank_group,
    gather_from_ranks,
    parametrize_world,
    record_collectives,
)

import lipkern
from lipkern._distributed.ranks import Ranks, sum_tensors
from lipkern.optim import SGHMC, LangevinAdam, LangevinSGD, layer_langevin


def run_training(model, optimizer, world, steps=4):
    """Each rank has data of its own, at a scale of its own."""
    for _ in range(steps):
        optimizer.zero_grad()
        x = torch.randn_like(make_input_batch(world.device)) * (1 + 30 * world.rank)
        model(x).square().mean().backward()
        optimizer.step()


def measure_noise(optimizer, param):
    before = param.detach().clone()
    optimizer.step()
    return param.detach() - before


def assert_independent(noises):
    rows = torch.stack([noise.flatten().cpu() for noise in noises])
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 5 / rows.shape[1] ** 0.5


@parametrize_world(TWO, THREE, SHARED_GPU)
@pytest.mark.parametrize(
    ("p", "equality"), [(1, False), (2, False), (INF, False), ((1, 2), True)], ids=str
)
def test_ddp_replicas_stay_bit_identical_with_capped_batch_norm(world, p, equality):
    net = make_small_model(world.device)
    model = DistributedDataParallel(net)
    optimizer = LangevinAdam(layer_langevin(model, 0.5), lr=1e-3, sigma=1e-3)
    example = make_input_batch(world.device)
    constraint = lipkern.Constraint(model, 0.25, p, equality=equality, example_input=example)
    constraint.attach(optimizer)
    run_training(model, optimizer, world)

    assert_same_on_every_rank([list(model.parameters()), constraint.state_dict()])
    first, second, *_ = gather_from_ranks(net[1].running_var)
    assert not torch.allclose(first, second, rtol=0.05)  # The buffers are unchanged.
    assert (net[1].weight / (first + net[1].eps).sqrt()).abs().max().item() == pytest.approx(0.25)
    if world.rank == 0:  # On one rank only, as logging code calls it.
        assert_norm_at_cap(max(constraint.norms().values()), 0.25, p)


@parametrize_world(TWO)
@every_p
@pytest.mark.parametrize("batch_norm_cap", [None, 0.1])
def test_a_replicas_step_has_one_broadcast_for_all_batch_norms(world, p, batch_norm_cap):
    model = nn.Sequential(
        *(layer for _ in range(3) for layer in (nn.Linear(4, 4), nn.BatchNorm1d(4)))
    )
    optimizer = LangevinAdam(model.parameters(), sigma=1e-3)
    lipkern.Constraint(model, {nn.Linear: 1, lipkern.BATCH_NORM: batch_norm_cap}, p).attach(
        optimizer
    )
    with torch.no_grad():
        for param in model.parameters():
            dist.broadcast(param, 0)
    run_steps(optimizer, 1)
    with record_collectives() as names:
        run_steps(optimizer, 1)
    assert names == ["broadcast_"] * (batch_norm_cap is not None)


@parametrize_world(TWO)
def test_ranks_agree_on_a_seed_at_the_first_noisy_step(world):
    weight = nn.Parameter(torch.zeros(8))
    optimizer = LangevinSGD([weight], sigma=0)
    with record_collectives() as names, assert_unchanged(torch.default_generator.get_state()):
        run_steps(optimizer, 2)
    assert not names
    assert optimizer.param_groups[0]["seed"] is None

    optimizer.param_groups[0]["sigma"] = 1.0
    run_steps(optimizer, 1)
    assert type(optimizer.param_groups[0]["seed"]) is int
    assert_same_on_every_rank([optimizer.param_groups[0]["seed"], weight])


@parametrize_world(TWO)
def test_a_rank_without_gradients_does_not_skip_seed_synchronization(world):
    weight = nn.Parameter(torch.zeros(8))
    weight.grad = torch.zeros(8) if world.rank else None
    optimizer = LangevinSGD([weight], sigma=1e-3)
    optimizer.step()
    assert_same_on_every_rank(optimizer.param_groups[0]["seed"])


@parametrize_world(TWO)
def test_replicas_that_differ_by_rounding_share_their_noise(world):
    weight = nn.Parameter(torch.linspace(1, 2, 50) * (1 + 1e-6 * world.rank))
    optimizer = LangevinSGD([weight], sigma=1e-3)
    run_steps(optimizer, 1)
    assert_same_on_every_rank(optimizer.param_groups[0]["seed"])


@parametrize_world(TWO)
@pytest.mark.parametrize("way", ["seed", "process_group"])
def test_independent_chains(world, way):
    weight = nn.Parameter(torch.zeros(4096))
    weight.grad = torch.zeros(4096)
    option = world.rank if way == "seed" else create_single_rank_group(world)
    with record_collectives() as names:
        noise = measure_noise(LangevinSGD([weight], sigma=1e-3, **{way: option}), weight)
    assert not names
    assert_independent(gather_from_ranks(noise))


@parametrize_world(THREE)
@pytest.mark.parametrize("difference", ["shape", "weights", "gradients"])
def test_pipeline_stages_get_independent_noise_and_their_replicas_the_same(world, difference):
    stage = world.rank % 2
    torch.manual_seed(0)
    weight = nn.Parameter(torch.zeros((64, 64) if stage and difference == "shape" else 4096))
    weight.data += stage * (difference == "weights")
    set_gradients([weight], seed=stage, scale=1e-6 * (difference == "gradients"))
    noises = gather_from_ranks(measure_noise(LangevinSGD([weight], lr=1, sigma=1), weight))
    assert_independent(noises[:2])
    assert_same(noises[2], noises[0])


@parametrize_world(TWO)
def test_a_mix_of_replicated_and_own_parameters_needs_explicit_seeds(world):
    shared, expert = nn.Parameter(torch.ones(4096)), nn.Parameter(torch.randn(4096))
    set_gradients([shared, expert], scale=1e-6)
    with (
        assert_unchanged(shared, expert),
        pytest.raises(ValueError, match="give each group a seed"),
    ):
        LangevinSGD([shared, expert], sigma=1e-3).step()

    groups = [{"params": [shared], "seed": 0}, {"params": [expert], "seed": 1 + world.rank}]
    assert_independent(gather_from_ranks(measure_noise(LangevinSGD(groups, sigma=1), expert)))
    assert_same_on_every_rank(shared)


@parametrize_world(TWO)
def test_stages_with_different_batch_norms_need_their_own_process_group(world):
    model = nn.Sequential(nn.BatchNorm1d(3 + world.rank))
    model[0].running_var.fill_(4 + 5 * world.rank)
    with assert_unchanged(model), pytest.raises(ValueError, match="Set process_group"):
        lipkern.Constraint(model, 0.1, 1).project()
    lipkern.Constraint(model, 0.1, 1, process_group=create_single_rank_group(world)).project()
    assert model[0].weight[0].item() == pytest.approx(0.2 + 0.1 * world.rank, rel=1e-5)


@parametrize_world(THREE)
def test_a_subgroup_works_while_the_other_ranks_do_nothing(world):
    group = dist.new_group([1, 2])
    if world.rank == 0:
        with pytest.raises(TypeError, match="includes this rank"):
            LangevinSGD(make_small_model().parameters(), sigma=1e-3, process_group=group)
        outcome = None
    else:
        model = DistributedDataParallel(make_small_model(), process_group=group)
        optimizer = LangevinSGD(model.parameters(), sigma=1, process_group=group)
        lipkern.Constraint(model, 0.25, INF, process_group=group).attach(optimizer)
        run_training(model, optimizer, world)
        outcome = list(model.parameters())
    assert_same(*gather_from_ranks(outcome)[1:])


@parametrize_world(TWO)
def test_a_copy_keeps_its_process_group_and_a_pickle_requires_it(world):
    group, model = create_single_rank_group(world), make_small_model()
    optimizer = LangevinSGD(model.parameters(), sigma=1e-3, process_group=group)
    constraint = lipkern.Constraint(model, 0.25, 1, process_group=group)
    for owner, action in ((optimizer, "step"), (constraint, "project")):
        assert copy.deepcopy(owner).process_group is group
        unpickled = pickle.loads(pickle.dumps(owner))
        with pytest.raises(RuntimeError, match="set process_group"):
            getattr(unpickled, action)()
        unpickled.process_group = group
        with record_collectives() as names:
            getattr(unpickled, action)()
        assert not names


@parametrize_world(TWO, THREE)
@pytest.mark.parametrize("seed", [None, 5])
def test_zero_gives_each_ranks_first_parameter_its_own_noise(world, seed):
    weights = [nn.Parameter(torch.zeros(4096)) for _ in range(2)]  # A third rank gets none.
    set_gradients(weights, scale=0)
    optimizer = ZeroRedundancyOptimizer(weights, LangevinSGD, lr=1, sigma=1, seed=seed)
    optimizer.step()
    assert_independent([weight.detach() for weight in weights])
    assert_same_on_every_rank([weights, optimizer.param_groups[0]["seed"]])


@parametrize_world(THREE, SHARED_GPU)
@every_optimizer
def test_zero_with_added_groups_and_a_resume_is_the_plain_optimiser(world, name):
    def make(zero):
        model = make_small_model(world.device)
        params = list(model.parameters())
        optimizer = make_optimizer(name, params[:5])
        if zero:
            options = dict(optimizer.defaults)
            if name == "AdamW":
                del options["decoupled_weight_decay"]
            optimizer = ZeroRedundancyOptimizer(params[:5], type(optimizer), **options)
        optimizer.add_param_group({"params": params[5:], "sigma": 0.3})
        lipkern.Constraint(model, 0.25, 1).attach(optimizer)
        return model, optimizer

    model, optimizer = make(zero=True)
    run_steps(optimizer, [0, 1])
    optimizer.consolidate_state_dict()
    saved = gather_from_ranks(optimizer.state_dict() if world.rank == 0 else None)[0]
    resumed, optimizer = make(zero=True)
    resumed.load_state_dict(model.state_dict())
    optimizer.load_state_dict(saved)
    assert_same(run_steps(optimizer, [2, 3]), run_steps(make(zero=False)[1], 4))


@parametrize_world(THREE, SHARED_GPU)
def test_capped_samplers_of_replicas_and_of_zero_are_reflected_alike(world):
    def run(uses_zero):
        model = make_small_model(world.device)
        lipkern.Constraint(model, 0.2, INF, method="rescale").project()
        model[1].running_var.fill_(1 + world.rank)
        options = {"lr": 0.01, "temperature": 1.0, "seed": 3}
        if uses_zero:
            sampler = ZeroRedundancyOptimizer(list(model.parameters()), SGHMC, **options)
        else:
            sampler = SGHMC(model.parameters(), **options)
        lipkern.Constraint(model, 0.25, INF).attach(sampler)
        run_steps(sampler, 3)
        assert model[1].weight.abs().max() < 0.2499
        return list(model.parameters())

    assert_same(parameters := run(uses_zero=True), run(uses_zero=False))
    assert_same_on_every_rank(parameters)


@parametrize_world(TWO)
@pytest.mark.parametrize("p", extend_cases([1, 2, INF]))
def test_the_functions_still_compile_to_one_graph(world, p):
    def measure_and_project(layer):
        return lipkern.operator_norm(layer, p).detach(), lipkern.project_(layer, 0.25, p)

    layer = make_small_model()[4]
    expected = compute_true_norm(layer, p)
    norms = torch.compile(measure_and_project, backend="eager", fullgraph=True)(layer)
    assert list(map(float, norms)) == pytest.approx([expected] * 2, rel=1e-4)
    assert compute_true_norm(layer, p) == pytest.approx(0.25, rel=1e-4)


@parametrize_world(TWO, NCCL)
def test_collectives_take_tensors_on_any_device(world):
    ranks = Ranks(None)
    for device in (world.device, torch.device("cpu")):
        tensors = [torch.full(shape, world.rank + 1.0, device=device) for shape in [(2, 3), ()]]
        ones = list(map(torch.ones_like, tensors))
        assert_same(ranks.broadcast_tensors(tensors), ones)
        assert_same(sum_tensors(ones, [(dist.group.WORLD,), ()]), [ones[0] * world.size, ones[1]])
        assert ranks.gather_objects(world.rank, device) == list(range(world.size))


@parametrize_world(TWO)
def test_a_constraint_attaches_to_post_local_sgd(world):
    model = make_small_model()
    optimizer = PostLocalSGDOptimizer(
        make_optimizer("SGD", model.parameters()), PeriodicModelAverager(2)
    )
    lipkern.Constraint(model, {nn.Linear: 0.25}, INF).attach(optimizer)
    run_training(model, optimizer, world, steps=3)
    assert model[4].weight.abs().sum(1).max() <= 0.25


@parametrize_world(TWO)
def test_relative_caps_from_before_ddps_broadcast_are_the_first_ranks(world):
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    constraint = lipkern.Constraint(model, {"0": 0.5, "1": 0.5}, 1, relative=True)
    expected = gather_from_ranks(constraint.norms()["0"])[0] / 2
    nn.parallel.DistributedDataParallel(model)
    constraint.project()
    assert_same_on_every_rank(model.state_dict())
    assert constraint.norms() == pytest.approx({"0": expected, "1": 0.5}, rel=1e-5)
    with record_collectives() as names:
        constraint.project()
    assert not names


class Branches(nn.ModuleList):
    def forward(self, x, index):
        return self[index](self[0](x)).square().sum()


@parametrize_world(TWO)
@pytest.mark.parametrize("branch_count", [1, 3])
def test_spectral_norm_under_ddp_is_torchs(world, branch_count):
    """With three branches, each rank leaves two unused, and one of those is used by none."""
    results = []
    for is_torchs in (False, True):
        torch.manual_seed(0)
        model = Branches(nn.Linear(4, 4) for _ in range(1 + branch_count))
        for part in model if is_torchs else ():
            nn.utils.parametrizations.spectral_norm(part)
        model = model if is_torchs else lipkern.nn.spectral_norm(model)
        wrapped = nn.parallel.DistributedDataParallel(
            model, find_unused_parameters=branch_count > 1
        )
        for seed in range(3):
            model.zero_grad()
            inputs = torch.randn(
                2, 3, 4, generator=torch.Generator().manual_seed(seed + world.rank)
            )
            sum(wrapped(x, 1 + world.rank % branch_count) for x in inputs).backward()
        results.append(([p.grad for p in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results)


@parametrize_world(TWO)
def test_a_sampler_from_before_ddps_broadcast_has_the_same_anchor_on_every_rank(world):
    model = nn.Linear(4, 4)
    early = make_sampler("SGLD", model.parameters())
    DistributedDataParallel(model)
    assert_same_on_every_rank(run_steps(early, 3))
