"""A constraint whose layers take more than one op call."""

import pytest
import torch
from support import assert_unchanged
from torch import nn

import lipkern


def test_a_weight_that_cannot_be_written_is_rejected_before_any_batch_is():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].weight.data = torch.ones(1).expand(4)
    constraint = lipkern.Constraint(model, 0.1, 2)
    for _ in range(2):
        with assert_unchanged(model), pytest.raises(ValueError, match=r"layer '1'.*share memory"):
            constraint.project()
