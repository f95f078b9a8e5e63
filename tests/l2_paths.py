"""A layer for every path through the l2 kernels."""

import copy
import functools

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from torch import nn

PATHS = {
    "dense, tiny": (nn.Linear(2, 3), None),
    "dense, one row": (nn.Linear(67, 1), None),
    "dense, one column": (nn.Linear(1, 67), None),
    "dense, tall": (nn.Linear(37, 4500), None),
    "dense, 1030 wide": (nn.Linear(1030, 50), None),
    "dense, 4096 wide": (nn.Linear(4096, 19), None),
    "dense, 9001 wide": (nn.Linear(9001, 70), None),
    "dense, shared by threads": (nn.Linear(1100, 700), None),
    "pointwise": (nn.Conv2d(70, 33, 1), (2, 2)),
    "patches": (nn.Conv2d(3, 40, 4, stride=4), (8, 8)),
    "one pixel": (nn.Conv2d(20, 30, 3, padding=1), (1, 1)),
    "three pixels": (nn.Conv1d(200, 50, 3, padding=1), (3,)),
    "few pixels": (nn.Conv2d(19, 53, 3, padding=1), (4, 6)),
    "few pixels, many channels": (nn.Conv2d(260, 300, 3, padding=1), (2, 2)),
    "many pixels": (nn.Conv2d(3, 17, 3, padding=1, padding_mode="reflect"), (13, 15)),
    "many pixels, one channel": (nn.Conv2d(1, 5, 5, stride=2, padding=2), (23, 20)),
    "many pixels, one row": (nn.Conv2d(5, 1, 4), (9, 9)),
    "many pixels, many rows": (nn.Conv1d(20, 330, 4, padding=2, padding_mode="circular"), (27,)),
    "many pixels, many channels": (nn.Conv1d(400, 6, 4, padding=14), (2,)),
    "many pixels, shared by threads": (nn.Conv2d(8, 100, 7, padding=3), (9, 9)),
    "depthwise": (nn.Conv2d(9, 9, 3, padding=1, groups=9), (7, 9)),
    "depthwise, many groups": (nn.Conv1d(300, 300, 2, groups=300), (3,)),
    "depthwise, two rows": (nn.Conv2d(4, 8, 3, stride=2, groups=4), (11, 11)),
    "grouped": (nn.Conv2d(12, 18, 3, padding=2, dilation=2, groups=3), (6, 7)),
    "transposed": (nn.ConvTranspose2d(10, 6, 4, stride=2, padding=1, groups=2), (6, 5)),
    "dense, few long rows": (nn.Linear(8203, 7), None),
    "depthwise, 3-d": (nn.Conv3d(3, 3, 2, (1, 2, 1), 1, (2, 1, 1), 3), (5, 6, 4)),
    "depthwise, circular": (nn.Conv2d(2, 2, 5, 2, 2, groups=2, padding_mode="circular"), (9, 12)),
    "depthwise, far apart": (nn.Conv2d(2, 2, 3, 9, 1, groups=2), (20, 28)),
    "tiles of 3 × 3": (nn.Conv2d(21, 9, 3, padding=1), (10, 11)),
    "tiles, many rows": (nn.Conv2d(8, 101, 3, padding=(0, 2)), (9, 6)),
    "tiles of 3 × 3, several blocks": (nn.Conv2d(7, 2, 3, padding=1), (15, 19)),
    "tiles of 5 × 5": (nn.Conv2d(8, 10, 5, padding=2, padding_mode="reflect"), (7, 12)),
    "tiles of 3": (nn.Conv2d(16, 12, (2, 3), (2, 1), 1, padding_mode="circular"), (7, 15)),
    "tiles of 5": (nn.Conv1d(23, 20, 5, padding=1), (37,)),
    "tiles, 3-d": (nn.Conv3d(8, 6, 3, (2, 1, 1), 1, padding_mode="replicate"), (3, 8, 7)),
    "tiles, transposed groups": (nn.ConvTranspose2d(20, 16, 3, groups=2), (7, 8)),
    "3-d": (nn.Conv3d(2, 5, 3, padding=1, padding_mode="replicate"), (4, 5, 3)),
}
every_path = pytest.mark.parametrize("path", PATHS)


def make_layer(path, device, dtype=torch.float32):
    layer, size = PATHS[path]
    return randomize_parameters(copy.deepcopy(layer)).to(device, dtype), size


@functools.cache
def get_true_norm(path):
    layer, size = make_layer(path, "cpu")
    return compute_true_norm(layer if size else layer.weight, 2, size)
