"""The benchmarks of certified_libraries.py, with the settings from which tuning starts."""

import math
from typing import NamedTuple

from .certified_training import PAIR_LOSS, Settings


class Setup(NamedTuple):
    """This is one row of a table."""

    library: str
    initial_settings: list[Settings]

    @property
    def name(self) -> str:
        is_adapted = self.library != "lipkern" and self.initial_settings[0].loss == PAIR_LOSS
        return self.library + ", lipkern's loss" * is_adapted


class Benchmark(NamedTuple):
    title: str
    network: str
    p: float
    radius: float
    budget_seconds: tuple[float, ...]
    tuning_seconds: tuple[float, ...]
    """This has the time of a run in each round of tuning."""
    setups: list[Setup]


def vary_rate(loss: str, rate: float, *settings: float) -> list[Settings]:
    return [Settings(loss, float(f"{rate * factor:.2g}"), *settings) for factor in (1, 1 / 3, 3)]


def list_torchlip_losses(rate: float, batch_size: int) -> list[Settings]:
    return [
        Settings("CategoricalHingeLoss", rate, batch_size, 1.95, None),
        Settings("TauCrossEntropyLoss", rate, batch_size, None, 1),
        Settings("HKRMulticlassLoss", rate, batch_size, 2, 0.05),
    ]


BENCHMARKS = {
    "cnn": Benchmark(
        "CNN, ℓ2 radius 0.5",
        network="cnn",
        p=2,
        radius=0.5,
        budget_seconds=(9, 45),
        tuning_seconds=(20, 20, 20, 45),
        setups=[
            Setup("lipkern", vary_rate(PAIR_LOSS, 5e-3, 128, 0.55, 0.35)),
            Setup("orthogonium", vary_rate("LossXent", 1e-3, 256, 2.1, 0.25)),
            Setup("orthogonium", vary_rate(PAIR_LOSS, 3e-3, 256, 0.55, 0.35)),
            Setup("orthogonium (Cholesky)", vary_rate(PAIR_LOSS, 7e-3, 128, 0.55, 0.35)),
            Setup("deel-torchlip", list_torchlip_losses(7e-3, 256)),
            Setup("deel-torchlip", vary_rate(PAIR_LOSS, 7e-3, 256, 0.55, 0.35)),
        ],
    ),
    "mlp": Benchmark(
        "MLP, ℓ2 radius 0.5",
        network="mlp",
        p=2,
        radius=0.5,
        budget_seconds=(5, 10, 25),
        tuning_seconds=(5, 5, 5),
        setups=[
            Setup("lipkern", vary_rate(PAIR_LOSS, 1e-2, 512, 0.55, 0.35)),
            Setup("orthogonium (Cholesky)", vary_rate(PAIR_LOSS, 1e-2, 512, 0.55, 0.35)),
            Setup("deel-torchlip", list_torchlip_losses(1e-2, 1024)),
            Setup("deel-torchlip", vary_rate(PAIR_LOSS, 1e-2, 1024, 0.55, 0.35)),
        ],
    ),
    "mlp-linf": Benchmark(
        "MLP, ℓ∞ radius 2/255",
        network="mlp",
        p=math.inf,
        radius=2 / 255,
        budget_seconds=(1, 2, 5),
        tuning_seconds=(2, 2, 2),
        setups=[
            Setup("lipkern", vary_rate(PAIR_LOSS, 6e-3, 256, 0.015, 0.77, 3)),
            Setup("monotonicnetworks", vary_rate("MarginLoss", 1e-2, 128, 0.04, 0.031)),
            Setup("monotonicnetworks", vary_rate(PAIR_LOSS, 2e-2, 128, 0.009, 0.77)),
        ],
    ),
}
