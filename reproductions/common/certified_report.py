"""Tables and the plot for the results of certified_libraries.py."""

import json
from pathlib import Path

from matplotlib.figure import Figure
from tabulate import tabulate

from .certified_benchmarks import BENCHMARKS
from .certified_runs import Record
from .summary import Summary

LIBRARY_COLORS = {
    "lipkern": "C0",
    "orthogonium": "C1",
    "orthogonium (Cholesky)": "C3",
    "deel-torchlip": "C2",
    "monotonicnetworks": "C4",
}

# The keys are the benchmark, the setup's name and the time budget. Each seed has one record.
type Results = dict[str, dict[str, dict[float, list[Record]]]]


def load_records(path: Path) -> list[Record]:
    return list(map(json.loads, path.read_text(encoding="utf-8").splitlines()))


def group_test_records(records: list[Record]) -> Results:
    results: Results = {key: {} for key in BENCHMARKS}
    for record in records:
        if record["phase"] == "test":
            by_budget = results[record["benchmark"]].setdefault(record["name"], {})
            by_budget.setdefault(record["budget"], []).append(record)
    return {key: by_name for key, by_name in results.items() if by_name}


def summarize_runs(runs: list[Record], key: str) -> Summary:
    return Summary.from_values(run[key] for run in runs)


def format_tables(results: Results) -> str:
    """Formats certified accuracy at each budget, and more about the largest, in Markdown."""
    tables = []
    for key, by_name in results.items():
        budgets, rows = sorted(next(iter(by_name.values()))), []
        for setup in BENCHMARKS[key].setups:
            runs = [by_name[setup.name][budget] for budget in budgets]
            accuracies = [summarize_runs(x, "certified") for x in runs]
            accuracies.append(summarize_runs(runs[-1], "clean"))
            step_count = round(summarize_runs(runs[-1], "steps").mean)
            batch_size = runs[-1][0]["settings"]["batch_size"]
            rows.append([setup.name, *map(str, accuracies), f"{step_count} × {batch_size}"])
        header = [BENCHMARKS[key].title, *(f"{x:g} s" for x in budgets), "Clean", "Steps × batch"]
        tables.append(tabulate(rows, header, "github"))
    return "\n\n".join(tables)


def save_plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(4 * len(results), 4), layout="constrained")
    for axes, key in zip(figure.subplots(1, len(results), squeeze=False)[0], results, strict=True):
        for setup in BENCHMARKS[key].setups:
            budgets, runs = zip(*sorted(results[key][setup.name].items()), strict=True)
            seconds = [summarize_runs(x, "seconds").mean for x in runs]
            accuracies = [summarize_runs(x, "certified") for x in runs]
            means, errors = [x.mean for x in accuracies], [x.deviation or 0 for x in accuracies]
            style, color = (
                "o-" if setup.name == setup.library else "o--",
                LIBRARY_COLORS[setup.library],
            )
            axes.errorbar(seconds, means, errors, fmt=style, c=color, capsize=3, label=setup.name)
        axes.set(title=f"Fashion-MNIST, {BENCHMARKS[key].title}", xscale="log")
        axes.set(xlabel="training time (CPU seconds)", ylabel="certified test accuracy (%)")
        axes.set_xticks(budgets, [f"{budget:g}" for budget in budgets])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path, dpi=110)
