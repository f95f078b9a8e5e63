"""How each library trains the classifier of certified_libraries.py, and its initial settings.

deel-torchlip follows its Fashion-MNIST tutorial: SpectralLinear, GroupSort2, Adam and one of its
own losses. monotonicnetworks follows its README: LipschitzLinear and GroupSort. That names no loss
for classification, so it gets cross-entropy with a temperature and a margin. Each library also runs
with the pairwise loss and the uncapped last layer of examples/common/certified_training.py.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from examples.common import certified_task as task
from examples.common import certified_training as recipe
from examples.common.certified_training import Settings
from examples.common.image_data import Split

from .margin_training import MarginLoss

PAIR_LOSS = "pairwise margin"
# These losses do not read one of the settings.
UNUSED_SETTINGS = {"TauCrossEntropyLoss": "margin", "CategoricalHingeLoss": "logit_scale"}


class Trial(NamedTuple):
    loss: str
    settings: Settings


class Baseline(NamedTuple):
    """One row of the comparison. lipkern's rows have this type too."""

    library: str
    p: float
    initial_trials: list[Trial]

    @property
    def name(self) -> str:
        is_adapted = self.library != "lipkern" and self.initial_trials[0].loss == PAIR_LOSS
        return self.library + ", lipkern's loss" * is_adapted


BASELINES = [
    Baseline("lipkern", 2, [Trial(PAIR_LOSS, recipe.DEFAULT_SETTINGS[2])]),
    Baseline(
        "deel-torchlip",
        2,
        [
            Trial("HKRMulticlassLoss", Settings(2e-2, 1024, 20, 2)),
            Trial("TauCrossEntropyLoss", Settings(2e-2, 1024, 1, 0)),
            Trial("CategoricalHingeLoss", Settings(2e-2, 1024, 0, 1.95)),
        ],
    ),
    Baseline("deel-torchlip", 2, [Trial(PAIR_LOSS, Settings(2e-2, 1024, 2.7, 0.55))]),
    Baseline("lipkern", math.inf, [Trial(PAIR_LOSS, recipe.DEFAULT_SETTINGS[math.inf])]),
    Baseline("monotonicnetworks", math.inf, [Trial("margin", Settings(1e-2, 128, 32, 0.04))]),
    Baseline("monotonicnetworks", math.inf, [Trial(PAIR_LOSS, Settings(1e-2, 128, 1.3, 0.009))]),
]


def get_layer_factories(library: str) -> tuple[Callable[[], nn.Module], Callable[..., nn.Module]]:
    """Returns the library's activation, which sorts pairs, and its 1-Lipschitz dense layer."""
    if library == "deel-torchlip":
        from deel import torchlip

        return torchlip.GroupSort2, torchlip.SpectralLinear
    import monotonicnetworks

    return (
        functools.partial(monotonicnetworks.GroupSort, n_groups=recipe.WIDTH // 2),
        functools.partial(monotonicnetworks.LipschitzLinear, kind="inf"),
    )


def create_loss(trial: Trial, head: nn.Linear, p: float) -> task.Loss:
    scale, margin = trial.settings.logit_scale, trial.settings.margin
    if trial.loss == PAIR_LOSS:
        return recipe.create_pair_margin_loss(head, p, trial.settings)
    if trial.loss == "margin":
        return MarginLoss(scale, margin)
    from deel import torchlip

    if trial.loss == "TauCrossEntropyLoss":
        return torchlip.TauCrossEntropyLoss(scale)
    if trial.loss == "HKRMulticlassLoss":  # `scale` weighs the hinge term against the KR term.
        loss = torchlip.HKRMulticlassLoss(alpha=scale / (1 + scale), min_margin=margin)
    else:
        loss = torchlip.CategoricalHingeLoss(margin)
    return lambda logits, labels: loss(logits, F.one_hot(labels, task.CLASS_COUNT))


def train_baseline(
    baseline: Baseline, trial: Trial, data: Split, progress: Iterable[float]
) -> nn.Module:
    if baseline.library == "lipkern":
        return recipe.train_capped(data, baseline.p, trial.settings, progress)
    activation, linear = get_layer_factories(baseline.library)
    head = recipe.create_orthogonal_linear if trial.loss == PAIR_LOSS else linear
    model = recipe.build_classifier(data.images, activation, linear, head)
    groups = recipe.group_parameters(model, trial.settings)
    optimizer = torch.optim.Adam(groups, betas=recipe.ADAM_BETAS, fused=True)
    loss = create_loss(trial, model[-1], baseline.p)
    recipe.run_schedule(model, optimizer, loss, data, trial.settings.batch_size, progress)
    return model
