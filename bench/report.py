"""Rewrites the tables of docs/benchmarks.md from the data files in docs/data/timings.

A table fills the region between `<!-- table:NAME -->` and `<!-- /table -->`. NAME is
`environments`, or `FILE/SUITE` with a data file's stem, such as `cpu/step`.
"""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from results import (
    BARE_ADAM,
    DATA_DIRECTORY,
    LIPKERN,
    PLAIN,
    ROOT,
    UNTRANSPOSED,
    Row,
    get_fastest_baseline,
    load_results,
)

REGION = re.compile(r"<!-- table:(\S+) -->.*?<!-- /table -->", re.DOTALL)
NORM_LABELS = {"1": "ℓ1", "2": "ℓ2", "inf": "ℓ∞", "2,inf": "2→∞", "": ""}
SLOWEST_CELL_COUNT = 5

type Cells = dict[str, str]


def format_table(rows: list[Cells]) -> str:
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = [header, ["---"] * len(header), *([row.get(c, "") for c in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def format_timing(row: Row, way: str) -> str:
    median, spread = row["timings"][way]
    return f"{median:,.{int(median < 100)}f} ±{spread:.0%}"


def get_ratio(row: Row, numerator: str, denominator: str = LIPKERN) -> float:
    return row["timings"][numerator][0] / row["timings"][denominator][0]


def get_speedup(row: Row) -> float:
    return get_ratio(row, get_fastest_baseline(row))


def format_comparison(row: Row) -> Cells:
    if "10x" in row["timings"]:
        cells = {f"{way}, µs": format_timing(row, way) for way in row["timings"]}
        return cells | {"Ratio": f"{get_ratio(row, '10x', '1x'):.1f}×"}
    if PLAIN in row["timings"]:
        way, plain = get_fastest_baseline(row), row["timings"][PLAIN][0]
        own, other = (row["timings"][x][0] - plain for x in (LIPKERN, way))
        return {
            "Plain model, µs": format_timing(row, PLAIN),
            "lipkern adds, µs": f"{own:,.0f}",
            "torch adds, µs": f"{other:,.0f} ({way})",
            "Ratio": f"{own / other:.2f}",
        }
    cells = {"lipkern, µs": format_timing(row, LIPKERN)}
    if way := get_fastest_baseline(row):
        cells["Projection, µs" if way == "project" else "Fastest PyTorch, µs"] = (
            f"{format_timing(row, way)} ({way})"
        )
        cells["Speed-up"] = f"{get_speedup(row):.2f}×"
    if BARE_ADAM in row["timings"]:
        cells["÷ bare Adam"] = f"{get_ratio(row, LIPKERN, BARE_ADAM):.2f}×"
    if UNTRANSPOSED in row["timings"]:
        cells["`nn.Linear` ÷ bare Adam"] = f"{get_ratio(row, UNTRANSPOSED, BARE_ADAM):.2f}×"
    return cells


def format_suite(rows: list[Row]) -> str:
    """Case fields that are the same in every row get no column, except for the first."""
    first, *others = [key for key in rows[0]["case"] if key != "suite"]
    keys = [first, *(key for key in others if len({row["case"][key] for row in rows}) > 1)]

    def format_case(case: dict[str, Any]) -> Cells:
        return dict(
            ("Norm", NORM_LABELS[case[key]]) if key == "p" else (key.capitalize(), case[key])
            for key in keys
        )

    return format_table([format_case(row["case"]) | format_comparison(row) for row in rows])


def get_cell_kind(case: dict[str, Any]) -> str:
    if not case["optimizer"]:
        return "ℓ2 projection" if case["p"] == "2" else "Projection"
    return "Capped step" if case["p"] else "Noisy step" if case["noise"] else "Noiseless step"


def format_sample(rows: list[Row]) -> str:
    speedups = defaultdict(list)
    for row in rows:
        speedups[get_cell_kind(row["case"])].append(get_speedup(row))
    summaries = {"Lowest speed-up": min, "Median": statistics.median, "Highest": max}
    summary = [
        {"Kind": kind, "Cells": str(len(values))}
        | {name: f"{summarize(values):.2f}×" for name, summarize in summaries.items()}
        for kind, values in speedups.items()
    ]
    slowest = []
    for row in sorted(rows, key=get_speedup)[:SLOWEST_CELL_COUNT]:
        case = row["case"] | {"p": NORM_LABELS[row["case"]["p"]]}
        case |= {"threads": f"{case['threads']} thread{'s' * (case['threads'] > 1)}", "suite": ""}
        parts = [key if value is True else value for key, value in case.items() if value]
        slowest.append({"Cell with a low speed-up": ", ".join(parts)} | format_comparison(row))
    return f"{format_table(summary)}\n\n{format_table(slowest)}"


def format_environment(name: str, data: dict[str, Any]) -> Cells:
    environment = data["environment"]
    return {
        "Data": name + (f", seed {environment['seed']}" if "seed" in environment else ""),
        "Hardware": environment["gpu"] or environment["cpu"],
        "Back end": environment["backend"],
        "Threads": str(environment["threads"]),
        "Software": f"torch {environment['torch']}, Python {environment['python']}",
        "Commit": ", ".join(dict.fromkeys(row["commit"] for row in data["rows"])),
    }


def build_tables(directory: Path) -> dict[str, str]:
    results, suites = load_results(directory), defaultdict(list)
    for name, data in results.items():
        for row in data["rows"]:
            suites[f"{name}/{row['case']['suite']}"].append(row)
    tables = {"environments": format_table([format_environment(*x) for x in results.items()])}
    for name, rows in suites.items():
        tables[name] = (format_sample if name.endswith("/sample") else format_suite)(rows)
    return tables


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="a directory")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="fail if the page is out of date")
    action.add_argument("--print", action="store_true", help="only print every table")
    options = parser.parse_args(arguments)
    tables = build_tables(options.data)

    def format_region(name: str) -> str:
        if name not in tables:
            parser.error(f"{options.page} has the table {name}; expected one of {list(tables)}")
        return f"<!-- table:{name} -->\n{tables[name]}\n<!-- /table -->"

    if options.print:
        print(*map(format_region, tables), sep="\n\n")
        return 0
    text = options.page.read_text(encoding="utf-8")
    updated = REGION.sub(lambda match: format_region(match[1]), text)
    if options.check and updated != text:
        print(f"{options.page} is out of date: run python bench/report.py", file=sys.stderr)
        return 1
    if updated != text:
        options.page.write_text(updated, encoding="utf-8")
    return 0


if __name__ == "__main__":
    sys.exit(main())
