"""Certified accuracy against training time: lipkern, deel-torchlip and monotonicnetworks.

    python -m reproductions.certified_libraries           # tunes and trains: about 14 minutes
    python -m reproductions.certified_libraries --report  # tables and plot from the stored results

All train one MLP on Fashion-MNIST, and `Certificate.compute_radii` certifies all. Each gets the
same number of tuning trials on held-out training images. A run's learning-rate schedule spans its
time budget. Time is one thread's CPU time without evaluation, and the libraries alternate.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from examples.common import certified_task as task
from examples.common import certified_training as recipe
from examples.common.image_data import Split

from .common import certified_report
from .common.certified_baselines import BASELINES, UNUSED_SETTINGS, Baseline, Trial, train_baseline

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
BUDGET_SECONDS = {2: (2, 5, 10, 25), math.inf: (1, 2, 5)}
TUNING_SECONDS = {2: 10, math.inf: 2}
# Tuning changes the settings in this order, each by powers of its factor.
TUNING_FACTORS = {"learning_rate": 2, "batch_size": 0.5, "margin": 1.3, "logit_scale": 1.5}
MIN_LEARNING_RATE = 1e-4

type Record = dict[str, Any]


def run_trial(
    baseline: Baseline, trial: Trial, splits: list[Split], budget: float, seed: int
) -> Record:
    """Trains on the first split for `budget` seconds, and certifies the second.

    A run that diverges is repeated at half the learning rate, and its time is not counted.
    """
    torch.manual_seed(seed)
    start, step_count = time.process_time(), 0

    def iterate_progress() -> Iterator[float]:
        nonlocal step_count
        while (fraction := (time.process_time() - start) / budget) < 1 or not step_count:
            step_count += 1
            yield min(fraction, 1)

    model = train_baseline(baseline, trial, splits[0], iterate_progress())
    seconds = time.process_time() - start
    if not all(tensor.isfinite().all() for tensor in model.state_dict().values()):
        settings = trial.settings._replace(learning_rate=trial.settings.learning_rate / 2)
        if settings.learning_rate < MIN_LEARNING_RATE:
            raise RuntimeError(f"{baseline.name} diverges at every learning rate, with {trial}")
        return run_trial(baseline, trial._replace(settings=settings), splits, budget, seed)
    radii = task.certify_images(model, splits[1], baseline.p)
    return {
        "norm": certified_report.NORM_KEYS[baseline.p],
        "name": baseline.name,
        "seed": seed,
        "budget": budget,
        "seconds": round(seconds, 3),
        "steps": step_count,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "clean": round(100 * (radii > 0).double().mean().item(), 2),
        "certified": round(
            100 * (radii > recipe.TARGET_RADII[baseline.p]).double().mean().item(), 2
        ),
        "loss": trial.loss,
        **trial.settings._asdict(),
    }


def propose_trial(baseline: Baseline, scores: dict[Trial, float]) -> Trial:
    """Returns each initial trial, and then an untried neighbour of the best trial so far.

    This coordinate search cycles through the settings, so that a few trials reach all of them.
    """
    if len(scores) < len(baseline.initial_trials):
        return baseline.initial_trials[len(scores)]
    best = max(scores, key=scores.__getitem__)
    names = [name for name in TUNING_FACTORS if name != UNUSED_SETTINGS.get(best.loss)]
    name = names[(len(scores) - len(baseline.initial_trials)) % len(names)]
    value = getattr(best.settings, name)
    tried = [getattr(trial.settings, name) for trial in scores if trial.loss == best.loss]
    exponents = (sign * size for size in range(1, len(scores) + 2) for sign in (1, -1))
    candidates = (value * TUNING_FACTORS[name] ** exponent for exponent in exponents)
    value = next(x for x in candidates if not any(math.isclose(x, y, rel_tol=0.01) for y in tried))
    value = max(1, round(value)) if name == "batch_size" else float(f"{value:.3g}")
    return best._replace(settings=best.settings._replace(**{name: value}))


def run_norm(
    p: float, splits: list[Split], args: argparse.Namespace, save: Callable[[Record], None]
) -> None:
    baselines = [baseline for baseline in BASELINES if baseline.p == p]
    training_count = len(splits[0].labels) * 5 // 6
    held_out = [
        Split(*(x[part] for x in splits[0]))
        for part in (slice(training_count), slice(training_count, None))
    ]
    scores: list[dict[Trial, float]] = [{} for _ in baselines]
    for baseline in baselines:  # This keeps lazy imports out of the timings.
        train_baseline(baseline, baseline.initial_trials[0], splits[0], [0.5])
    for _ in tqdm(range(args.trials), desc=f"tuning for p={p:g}"):
        for baseline, trial_scores in zip(baselines, scores, strict=True):
            trial = propose_trial(baseline, trial_scores)
            record = run_trial(baseline, trial, held_out, TUNING_SECONDS[p] * args.time_scale, 0)
            trial_scores[trial] = record["certified"]
            save({"phase": "tuning", **record})
    runs = [(seed, budget) for seed in range(1, args.seeds + 1) for budget in BUDGET_SECONDS[p]]
    for seed, budget in tqdm(runs, desc=f"training for p={p:g}"):
        for baseline, trial_scores in zip(baselines, scores, strict=True):
            best = max(trial_scores, key=trial_scores.__getitem__)
            record = run_trial(baseline, best, splits, budget * args.time_scale, seed)
            save({"phase": "test", **record})


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--data", type=Path, help="a directory with Fashion-MNIST's idx files")
    add("--results", type=Path, default=DOCS_DIRECTORY / "data" / "certified_libraries.jsonl")
    add("--plot", type=Path, default=DOCS_DIRECTORY / "img" / "certified_libraries.png")
    add("--report", action="store_true", help="read --results instead of updating it")
    add("--norms", type=float, nargs="+", choices=BUDGET_SECONDS, default=list(BUDGET_SECONDS))
    add("--trials", type=int, default=8, help="tuning trials of each baseline")
    add("--seeds", type=int, default=3)
    add("--time-scale", type=float, default=1.0, help="multiplies every time budget")
    args = parser.parse_args(arguments)
    if args.trials < 1 or args.seeds < 1 or not 0 < args.time_scale < math.inf:
        parser.error("--trials, --seeds and --time-scale must be positive")
    for path in (args.results, args.plot):
        if not path.parent.is_dir():
            parser.error(f"there is no directory {path.parent}")
    if args.report and not args.results.is_file():
        parser.error(f"--report: there is no file {args.results}")
    if not args.report:
        try:
            splits = task.load_splits(args.data)
        except (FileNotFoundError, ValueError) as error:
            parser.error(str(error))
        norms = {certified_report.NORM_KEYS[p] for p in args.norms}
        lines = args.results.read_text("utf-8").splitlines(True) if args.results.is_file() else []
        with args.results.open("w", encoding="utf-8", buffering=1) as file:
            file.writelines(line for line in lines if json.loads(line)["norm"] not in norms)
            for p in args.norms:
                run_norm(p, splits, args, lambda record: print(json.dumps(record), file=file))
    records = certified_report.load_test_records(args.results)
    print(certified_report.format_tables(records))
    certified_report.save_plot(records, args.plot)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Subnormal gradients would slow some runs down.
    main()
