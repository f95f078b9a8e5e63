"""Certified accuracy against training time: lipkern, orthogonium, deel-torchlip, monotonicnetworks.

    python -m reproductions.certified_libraries                      # reports the stored results
    python -m reproductions.certified_libraries --results new.jsonl  # runs it all: about 80 minutes

The libraries train the same networks on Fashion-MNIST, and `Certificate.compute_radii` certifies
all. Each setup gets the same number of tuning runs on held-out training images. Time is one
thread's CPU time without evaluation. Only what the results file lacks is run, and appended to it.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from tqdm import tqdm

from examples.common.image_data import Split

from .common import certified_report as report
from .common import certified_task as task
from .common.certified_benchmarks import BENCHMARKS, Setup
from .common.certified_runs import Record, Run, train_interleaved
from .common.certified_training import Settings, Trainer

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# The first round of tuning runs the initial settings. Each later round runs the last round's best
# settings, and those multiplied by each of its sets of factors.
TUNING_FACTORS = {
    1: [{"learning_rate": 1.7}, {"learning_rate": 1 / 1.7}, {"batch_size": 2}, {"batch_size": 0.5}],
    2: [{"margin": 1.3}, {"margin": 1 / 1.3}],
    3: [{"learning_rate": 1.4, "batch_size": 2}],
}
MIN_LEARNING_RATE = 1e-4


def list_candidates(best: Settings, round_index: int) -> list[Settings]:
    candidates = [best]
    for factors in TUNING_FACTORS[round_index]:
        changes = {}
        for name, factor in factors.items():
            # A loss without a margin has its temperature tuned instead.
            key = "temperature" if getattr(best, name) is None else name
            value = getattr(best, key) * factor
            changes[key] = math.ceil(value) if key == "batch_size" else float(f"{value:.3g}")
        candidates.append(best._replace(**changes))
    return candidates


class Comparison:
    """Runs one benchmark, and appends its records to the file `path`."""

    def __init__(self, key: str, splits: list[Split], path: Path, time_scale: float) -> None:
        self.key, self.benchmark, self.path = key, BENCHMARKS[key], path
        self.training, self.test = splits
        self.time_scale = time_scale

    def find_records(self, **fields: object) -> list[Record]:
        fields["benchmark"] = self.key
        return [x for x in report.load_records(self.path) if fields.items() <= x.items()]

    def save_records(self, records: list[Record], **fields: object) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.writelines(
                json.dumps({"benchmark": self.key} | fields | x) + "\n" for x in records
            )

    def warm_up(self, setup: Setup) -> None:
        """Keeps lazy imports out of the timings."""
        network, p = self.benchmark.network, self.benchmark.p
        Trainer(setup.library, network, p, setup.initial_settings[0], self.training).take_step(0.5)

    def tune_setup(self, setup: Setup) -> Settings:
        """Returns the best settings on the last sixth of the training images."""
        count = len(self.training.labels) * 5 // 6
        training = Split(*(x[:count] for x in self.training))
        held_out = Split(*(x[count:] for x in self.training))
        best = None
        for index, seconds in enumerate(self.benchmark.tuning_seconds):
            if not (records := self.find_records(phase="tuning", name=setup.name, round=index)):
                self.warm_up(setup)
                candidates = list_candidates(best, index) if best else setup.initial_settings
                budget = seconds * self.time_scale
                runs = [Run(self.benchmark, setup, x, training, budget, index) for x in candidates]
                train_interleaved(runs)
                records = [run.evaluate(held_out, runs_attack=False) for run in runs]
                self.save_records(records, phase="tuning", round=index)
            best = Settings(**max(records, key=lambda record: record["certified"])["settings"])
        return best

    def run_seed(self, seed: int) -> None:
        """Trains every setup for every budget. A run that diverges repeats at half the rate."""
        if self.find_records(phase="test", seed=seed):
            return
        pending, records = [], []
        for setup in self.benchmark.setups:
            self.warm_up(setup)
            settings = self.tune_setup(setup)
            pending += [
                (setup, settings, x * self.time_scale) for x in self.benchmark.budget_seconds
            ]
        while pending:
            runs = [Run(self.benchmark, *x, self.training, budget, seed) for *x, budget in pending]
            train_interleaved(runs)
            pending = []
            for run in runs:
                if not run.has_diverged:
                    records.append(run.evaluate(self.test, runs_attack=True))
                elif (rate := run.settings.learning_rate / 2) >= MIN_LEARNING_RATE:
                    settings = run.settings._replace(learning_rate=rate)
                    pending.append((run.setup, settings, run.budget))
                else:
                    raise RuntimeError(f"{run.setup.name} diverges even with {run.settings}")
        self.save_records(records, phase="test")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    add("--results", type=Path, default=DOCS_DIRECTORY / "data" / "certified_libraries.jsonl")
    add("--plot", type=Path, default=DOCS_DIRECTORY / "img" / "certified_libraries.png")
    add("--benchmarks", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    add("--seeds", type=int, default=3, help="the number of runs of each setup and budget")
    add("--time-scale", type=float, default=1.0, help="multiplies every time budget")
    args = parser.parse_args(arguments)
    if args.seeds < 1 or not 0 < args.time_scale < math.inf:
        parser.error("--seeds and --time-scale must be positive")
    for path in (args.results, args.plot):
        if not path.parent.is_dir():
            parser.error(f"there is no directory {path.parent}")
    try:
        splits = task.load_splits(args.data)
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))

    args.results.touch()
    for key in args.benchmarks:
        comparison = Comparison(key, splits, args.results, args.time_scale)
        for setup in tqdm(comparison.benchmark.setups, f"tuning {key}"):
            comparison.tune_setup(setup)
        for seed in tqdm(range(1, args.seeds + 1), f"training {key}"):
            comparison.run_seed(seed)
    results = report.group_test_records(report.load_records(args.results))
    print(report.format_tables(results))
    report.save_plot(results, args.plot)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Subnormal gradients would slow some runs down.
    main()
