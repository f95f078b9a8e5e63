"""Orthogonal layers under FSDP2 and DDP."""

import copy

import pytest
import torch
from oracles import randomize_parameters
from support import every_method, randn
from torch import nn
from torch.distributed.fsdp import fully_shard
from worlds import NCCL, THREE, TWO, assert_same_on_every_rank, parametrize_world

import lipkern


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (
            nn.Conv1d(2, 4, 3),
            nn.BatchNorm1d(4),
            nn.Flatten(),
            nn.Linear(16, 7),
            nn.GRUCell(7, 2),
        )
        self.body, self.head = nn.Sequential(*layers), nn.Linear(2, 1)

    def forward(self, x):
        return self.head(self.body(x))


def train(model, device, seed=0, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    lipkern.Constraint(model, 1.0, 2, equality=True, **options).attach(optimizer)
    for step in range(3):
        optimizer.zero_grad()
        model(randn(5, 2, 6, seed=10 * seed + step, device=device)).square().sum().backward()
        optimizer.step()
    return model


@parametrize_world(TWO, THREE, NCCL)
@every_method
def test_shards_train_as_the_whole_model(world, method):
    whole = randomize_parameters(Network()).to(world.device)
    sharded = fully_shard(copy.deepcopy(whole), mesh=world.mesh)
    for model in whole, sharded:
        train(model, world.device, method=method)
    for actual, expected in zip(sharded.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(actual.full_tensor(), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(actual.grad.full_tensor(), expected.grad, atol=1e-3, rtol=1e-3)
    with pytest.raises(ValueError, match="call init_orthogonal_ before fully_shard"):
        lipkern.nn.init_orthogonal_(sharded)


@parametrize_world(THREE, NCCL)
def test_replicas_stay_equal(world):
    model = nn.parallel.DistributedDataParallel(Network().to(world.device))
    train(model, world.device, seed=world.rank)
    assert_same_on_every_rank([parameter.detach().cpu() for parameter in model.parameters()])
