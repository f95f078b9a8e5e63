"""A study of the papers: its options, a log of runs that resumes, and its tables and plots."""

import argparse
import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate
from tqdm import tqdm

from examples.common.image_data import DATA_SET_HELP

from .summary import Summary
from .training import Result, Setup, load_splits, run_training


class Study:
    """A script's options, and its finished runs, which are kept one a line in a JSON-lines file."""

    def __init__(
        self,
        name: str,
        description: str,
        seeds: int = 3,
        parents: Sequence[argparse.ArgumentParser] = (),
    ) -> None:
        parser = argparse.ArgumentParser(description=description.splitlines()[0], parents=parents)
        add = parser.add_argument
        add("--data", default="fashion-mnist", help=DATA_SET_HELP)
        add("--seeds", type=int, default=seeds, help="runs of each setup (default: %(default)s)")
        add("--steps", type=int, help="the length of every run, instead of the default")
        add(
            "--results",
            type=Path,
            default=Path("build", f"{name}.jsonl"),
            help="runs found here are not repeated, and new ones are added (default: %(default)s)",
        )
        add("--plot", type=Path, default=Path("build", f"{name}.png"), help="default: %(default)s")
        self._parser = parser
        self.args = args = parser.parse_args()
        if args.seeds < 2:
            parser.error(f"a standard deviation needs --seeds of 2 or more, got {args.seeds}")
        for option, value in vars(args).items():
            if isinstance(value, int) and value < 1:
                parser.error(f"--{option} must be positive, got {value}")
        try:
            self._runs = read_runs(args.results)
        except (OSError, ValueError) as error:
            parser.error(str(error))

    def make_setup(self, steps: int, **fields: Any) -> Setup:
        return Setup(self.args.data, self.args.steps or steps, **fields)

    def run_missing(self, setups: Iterable[Setup]) -> None:
        """Trains the runs that are not in the results file."""
        setups, seeds = dict.fromkeys(setups), range(self.args.seeds)
        missing = [(s, seed) for seed in seeds for s in setups if (s, seed) not in self._runs]
        for setup, seed in tqdm(missing, unit="run"):
            self.run_once(setup, seed)

    def run_once(self, setup: Setup, seed: int) -> Result:
        """Returns the stored result, after training and storing it if there is none."""
        if (setup, seed) not in self._runs:
            try:
                load_splits(setup.data)
            except (OSError, ValueError) as error:
                self._parser.error(str(error))
            result = self._runs[setup, seed] = run_training(setup, seed)
            self.args.results.parent.mkdir(parents=True, exist_ok=True)
            with self.args.results.open("a") as file:
                print(json.dumps({"setup": asdict(setup), "seed": seed} | result), file=file)
        return self._runs[setup, seed]

    def list_results(self, setup: Setup) -> list[Result]:
        return [self._runs[setup, seed] for seed in range(self.args.seeds)]

    def get_summary(self, setup: Setup, measure: str) -> Summary:
        return Summary.from_values(result[measure] for result in self.list_results(setup))

    def list_summaries(self, setup: Setup, measure: str) -> list[Summary]:
        """`measure` names a list of values over time."""
        lists = (result[measure] for result in self.list_results(setup))
        return [Summary.from_values(values) for values in zip(*lists, strict=True)]

    def list_gains(self, setup: Setup, baseline: Setup) -> list[float]:
        """Returns each seed's gain in test accuracy. A seed's runs start from the same weights."""
        pairs = zip(self.list_results(setup), self.list_results(baseline), strict=True)
        return [result["test"] - baseline_result["test"] for result, baseline_result in pairs]

    def format_gain(self, setup: Setup, baseline: Setup) -> str:
        if setup == baseline:
            return ""
        return f"{Summary.from_values(self.list_gains(setup, baseline)):+.1f}"

    def save_plot(self, figure: Figure) -> None:
        self.args.plot.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(self.args.plot, dpi=110)
        print(f"\nmean ± standard deviation of {self.args.seeds} seeds; plot in {self.args.plot}")


def draw_gains(
    study: Study, groups: dict[str, list[Setup]], format_setup: Callable[[Setup], str]
) -> Figure:
    """Draws one panel for each group, with the gains over the group's first setup."""
    figure = Figure(figsize=(12, 2.8), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True)
    for axes, (name, (baseline, *setups)) in zip(panels, groups.items(), strict=True):
        for setup in setups:
            gains, label = study.list_gains(setup, baseline), format_setup(setup)
            axes.plot(gains, [label] * len(gains), "o", color="C0", alpha=0.5)
            axes.plot([statistics.fmean(gains)], [label], "k|", markersize=16)
        axes.axvline(0, color="grey", linestyle=":")
        axes.margins(y=0.3)
        axes.set(title=name)
    panels[0].invert_yaxis()
    figure.supxlabel("gain in test accuracy (points): each seed, and the mean", size="medium")
    return figure


def print_table(header: list[str], rows: list[list[str]]) -> None:
    alignment = ["left"] * 2 + ["right"] * (len(header) - 2)
    print(tabulate(rows, header, disable_numparse=True, colalign=alignment))


def read_runs(path: Path) -> dict[tuple[Setup, int], Result]:
    runs = {}
    for number, line in enumerate(path.read_text().splitlines() if path.exists() else [], 1):
        try:
            run = json.loads(line)
            if isinstance(cap := run["setup"]["cap"], list):
                run["setup"]["cap"] = tuple(map(tuple, cap))
            runs[Setup(**run["setup"]), run["seed"]] = run
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"line {number} of {path} is not a finished run: {error}") from None
    return runs
