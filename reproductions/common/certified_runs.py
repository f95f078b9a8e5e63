"""Training runs of fixed CPU time, interleaved so that a shared machine slows them all alike."""

import time
from typing import Any

import torch

from examples.common.certified_attack import find_robust_images
from examples.common.image_data import Split

from .certified_benchmarks import Benchmark, Setup
from .certified_task import certify_images
from .certified_training import Settings, Trainer

# More time slices follow the machine's speed more closely, and each starts with cold caches.
SLICE_COUNT = 20
# PGD attacks this many images of each evaluation.
ATTACKED_IMAGE_COUNT = 1000

type Record = dict[str, Any]


class Run:
    """Its time starts before the model is built, and its schedule spans `budget` seconds."""

    def __init__(
        self,
        benchmark: Benchmark,
        setup: Setup,
        settings: Settings,
        data: Split,
        budget: float,
        seed: int,
    ) -> None:
        self.benchmark, self.setup, self.settings = benchmark, setup, settings
        self.budget, self.seed = budget, seed
        torch.manual_seed(seed)
        start = time.process_time()
        self.trainer = Trainer(setup.library, benchmark.network, benchmark.p, settings, data)
        self.seconds, self.step_count = time.process_time() - start, 0
        self.has_diverged = False

    def train_until(self, progress: float) -> None:
        while self.seconds < progress * self.budget and not self.has_diverged:
            start = time.process_time()
            try:
                self.trainer.take_step(self.seconds / self.budget)
            except torch.linalg.LinAlgError:
                self.has_diverged = True
            self.seconds += time.process_time() - start
            self.step_count += 1
        self.has_diverged |= not all(x.isfinite().all() for x in self.trainer.model.parameters())

    def evaluate(self, data: Split, runs_attack: bool) -> Record:
        """Certifies `data`. A run that diverged has an accuracy of zero."""
        radii, p = torch.zeros(len(data.labels)), self.benchmark.p
        if not self.has_diverged:
            model = self.trainer.export_model()
            radii = certify_images(model, data, p)
            if runs_attack:
                images, labels, limits = (x[:ATTACKED_IMAGE_COUNT] for x in (*data, radii))
                # The margin of 0.1% allows for the float32 rounding of the forward pass.
                sizes = limits - 1e-3 * self.benchmark.radius
                is_robust = find_robust_images(model, Split(images, labels), sizes.relu(), p)
                if not is_robust[sizes > 0].all():
                    raise RuntimeError(f"PGD flipped a certified prediction of {self.setup.name}")
        return {
            "name": self.setup.name,
            "seed": self.seed,
            "budget": self.budget,
            "seconds": round(self.seconds, 3),
            "steps": self.step_count,
            "clean": round(100 * (radii > 0).double().mean().item(), 2),
            "certified": round(100 * (radii > self.benchmark.radius).double().mean().item(), 2),
            "settings": self.settings._asdict(),
        }


def train_interleaved(runs: list[Run]) -> None:
    for index in range(SLICE_COUNT):
        for run in runs:
            run.train_until((index + 1) / SLICE_COUNT)
