"""Tables and the plot for the results of certified_libraries.py."""

import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from tabulate import tabulate

from .summary import Summary

NORM_KEYS = {2: "l2", math.inf: "linf"}
TITLES = {"l2": "ℓ2, radius 0.5", "linf": "ℓ∞, radius 2/255"}

# The keys are the norm, the baseline and the time budget. Each seed has one record.
type Records = dict[str, dict[str, dict[float, list[dict[str, Any]]]]]


def load_test_records(path: Path) -> Records:
    records: Records = {}
    for record in map(json.loads, path.read_text(encoding="utf-8").splitlines()):
        if record["phase"] == "test":
            by_budget = records.setdefault(record["norm"], {}).setdefault(record["name"], {})
            by_budget.setdefault(record["budget"], []).append(record)
    return records


def summarize_runs(runs: list[dict[str, Any]], key: str) -> Summary:
    return Summary.from_values(run[key] for run in runs)


def format_tables(records: Records) -> str:
    """Formats certified accuracy at each budget, and clean accuracy at the largest, in Markdown."""
    tables = []
    for norm, baselines in records.items():
        budgets = sorted(next(iter(baselines.values())))
        columns = [*((budget, "certified") for budget in budgets), (budgets[-1], "clean")]
        rows = [
            [name, *(str(summarize_runs(runs[b], key)) for b, key in columns)]
            for name, runs in baselines.items()
        ]
        header = [TITLES[norm], *(f"{b:g} s" for b in budgets), f"Clean, {budgets[-1]:g} s"]
        tables.append(tabulate(rows, header, "github"))
    return "\n\n".join(tables)


def save_plot(records: Records, path: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, norm in zip(figure.subplots(1, len(records), squeeze=False)[0], records, strict=True):
        for name, by_budget in records[norm].items():
            seconds = [summarize_runs(runs, "seconds").mean for runs in by_budget.values()]
            accuracies = [summarize_runs(runs, "certified") for runs in by_budget.values()]
            means, errors = [x.mean for x in accuracies], [x.deviation or 0 for x in accuracies]
            axes.errorbar(seconds, means, errors, fmt="o-", capsize=3, label=name)
        axes.set(title=f"Fashion-MNIST, {TITLES[norm]}", xscale="log")
        axes.set(xlabel="training time (CPU seconds)", ylabel="certified test accuracy (%)")
        axes.set_xticks(list(by_budget), [f"{budget:g}" for budget in by_budget])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)
