"""Draws docs/img/speed.png: the eager step with nearest-point ℓ∞ caps, in each data set."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from results import BARE_ADAM, DATA_DIRECTORY, EAGER, LIPKERN, ROOT, Row, load_data_sets

CASE = {"norm": "linf", "method": "nearest"}
BARS = {
    "PyTorch: Adam + noise + ℓ∞ caps, fastest variant": (None, "#c0504d"),
    "lipkern: the same": (LIPKERN, "#1f6fb2"),
    "PyTorch: fused Adam alone": (BARE_ADAM, "#b8b8b8"),
}


def is_plotted(row: Row) -> bool:
    return (row.table, row.mode) == ("step", EAGER) and CASE.items() <= row.case.items()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_sets", nargs="*", help="such as cpu; by default all")
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="a directory")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "img" / "speed.png")
    options = parser.parse_args(arguments)
    panels = [
        rows
        for name, data_set in load_data_sets(options.data).items()
        if name in (options.data_sets or [name]) and (rows := list(filter(is_plotted, data_set)))
    ]
    if not panels:
        parser.error(f"no selected data set in {options.data} has a test_step row with {CASE}")
    figure = Figure(figsize=(max(9, 5.5 * len(panels)), 3.6), layout="constrained")
    for index, rows in enumerate(panels):
        environment = rows[0].machine
        axes, positions = figure.add_subplot(1, len(panels), index + 1), np.arange(len(rows))
        for i, (label, (implementation, color)) in enumerate(BARS.items()):
            times = [
                row.timings[implementation or row.get_fastest_baseline()].median / 1e3
                for row in rows
            ]
            bars = axes.bar(positions + 0.28 * (i - 1), times, 0.27, label=label, color=color)
            axes.bar_label(bars, [f"{t:.2g}" if t < 10 else f"{t:.0f}" for t in times], fontsize=8)
        cpu = "{cpu}, {threads} threads, {backend}".format(**environment)
        axes.set(title=environment["gpu"] or cpu, ylabel="ms a step (log scale)", yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("")
        axes.set_xticks(positions, [row.case["model"] for row in rows])
        axes.margins(y=0.12)
        axes.spines[["top", "right"]].set_visible(False)
    handles = axes.get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(options.output, dpi=110)


if __name__ == "__main__":
    main()
