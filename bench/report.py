"""Rewrites the tables of docs/benchmarks.md from pytest-benchmark's JSON in docs/data/timings.

A table fills the region between `<!-- table:NAME -->` and `<!-- /table -->`. NAME is
`environments`, or `DATA_SET/TEST` with the test's name less its `test_`, such as `cpu/step`.
"""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from results import (
    BARE_ADAM,
    DATA_DIRECTORY,
    FIRST_PROJECTION,
    GRAPH,
    LIPKERN,
    PLAIN,
    PRINTING,
    ROOT,
    UNTRANSPOSED,
    Row,
    is_baseline,
    load_data_sets,
    sort_rows,
)

REGION = re.compile(r"<!-- table:(\S+) -->.*?<!-- /table -->", re.DOTALL)
NORM_LABELS = {
    "l1": "ℓ1",
    "l2": "ℓ2",
    "linf": "ℓ∞",
    "2toinf": "2→∞",
    "1to2": "1→2",
    "fro": "Frobenius",
    "": "",
}
SLOWEST_CASE_COUNT = 5

type Cells = dict[str, str]


def format_table(rows: list[Cells]) -> str:
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = [header, ["---"] * len(header), *([row.get(c, "") for c in header] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def join_distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, values)))


def format_number(value: float) -> str:
    return f"{value:,.{int(value < 100)}f}"


def format_timing(row: Row, implementation: str) -> str:
    median, spread = row.timings[implementation]
    return f"{format_number(median)} ±{spread:.0%}"


def get_ratio(row: Row, numerator: str, denominator: str = LIPKERN) -> float:
    return row.timings[numerator].median / row.timings[denominator].median


def get_speedup(row: Row) -> float:
    return get_ratio(row, row.get_fastest_baseline())


def format_comparison(row: Row) -> Cells:
    cells = {"lipkern, µs": format_timing(row, LIPKERN)}
    if baseline := row.get_fastest_baseline():
        cells["Fastest PyTorch, µs"] = f"{format_timing(row, baseline)} ({baseline})"
        cells["Speed-up"] = f"{get_speedup(row):.2f}×"
    if BARE_ADAM in row.timings:
        cells["÷ bare Adam"] = f"{get_ratio(row, LIPKERN, BARE_ADAM):.2f}×"
    if UNTRANSPOSED in row.timings:
        cells["`nn.Linear` ÷ bare Adam"] = f"{get_ratio(row, UNTRANSPOSED, BARE_ADAM):.2f}×"
    return cells


def format_variants(row: Row) -> Cells:
    """Compares two of lipkern's calls. The ratio is the second's time over the first's."""
    first, second = row.timings
    cells = {f"{x.partition('/')[2]}, µs": format_timing(row, x) for x in row.timings}
    return cells | {"Ratio": f"{get_ratio(row, second, first):.2f}×"}


def format_added_time(row: Row) -> Cells:
    """A difference that is not positive is within the noise, and has no ratio."""
    added = {name: x.median - row.timings[PLAIN].median for name, x in row.timings.items()}
    cells = {"Plain model, µs": format_timing(row, PLAIN)}
    cells["lipkern adds, µs"] = f"{added[LIPKERN]:,.0f}"
    if baseline := row.get_fastest_baseline():
        cells["torch adds, µs"] = f"{added[baseline]:,.0f} ({baseline})"
        if min(added[LIPKERN], added[baseline]) > 0:
            cells["Ratio"] = f"{added[LIPKERN] / added[baseline]:.2f}"
    return cells


def format_libraries(row: Row) -> Cells:
    """Gives the time that each library adds, and the share of it that lipkern adds."""
    added = {name: x.median - row.timings[PLAIN].median for name, x in row.timings.items()}
    cells = {"Plain step, µs": format_timing(row, PLAIN), "lipkern adds": f"{added[LIPKERN]:,.0f}"}
    return cells | {
        f"{name} adds (ratio)": f"{added[name]:,.0f} ({added[LIPKERN] / added[name]:.2f})"
        for name in sorted(filter(is_baseline, added))
    }


def format_shares(row: Row) -> Cells:
    milliseconds = {name: timing.median / 1e3 for name, timing in row.timings.items()}
    step, first = milliseconds.pop(PLAIN), milliseconds.pop(FIRST_PROJECTION)
    shares = {
        f"`{name.partition('/')[2]}`, ms (share)": f"{format_number(x)} ({x / (x + step):.1%})"
        for name, x in milliseconds.items()
    }
    first_cell = {"First projection, s": f"{first / 1e3:.1f}"}
    return {"Uncapped step, ms": format_number(step)} | shares | first_cell


def format_start(row: Row) -> Cells:
    """Gives each call's seconds, and its multiple of lipkern's later projection."""
    cells = {"Later projection, s": f"{row.timings[LIPKERN].median / 1e6:.2f}"}
    for name, title in ((FIRST_PROJECTION, "First projection"), (PRINTING, "`print`")):
        seconds = row.timings[name].median / 1e6
        cells[f"{title}, s"] = f"{seconds:.2f} ({get_ratio(row, name):.1f}×)"
    return cells


CELL_FORMATTERS = {
    "start": format_start,
    "spectral_norm": format_added_time,
    "orthogonal": format_libraries,
    "training": format_shares,
    "capped_sampler": format_variants,
    "metrics": format_variants,
    "scaling": format_variants,
}


def format_case(case: dict[str, Any]) -> Cells:
    return {
        key.replace("_", " ").capitalize(): NORM_LABELS[value] if key == "norm" else str(value)
        for key, value in case.items()
    }


def format_rows(rows: list[Row]) -> str:
    """Formats one line for each case. With CUDA graphs, each cell has one entry for each mode."""
    format_cells = CELL_FORMATTERS.get(rows[0].table, format_comparison)
    has_graphs, cases = any(row.mode == GRAPH for row in rows), defaultdict(list)
    for row in sort_rows(rows):
        mode = {"Mode": row.mode} if has_graphs else {}
        cases[tuple(format_case(row.case).items())].append(mode | format_cells(row))
    return format_table(
        [
            dict(case) | {key: "<br>".join(x.get(key, "–") for x in modes) for key in modes[0]}
            for case, modes in cases.items()
        ]
    )


def get_case_kind(case: dict[str, Any]) -> str:
    if not case["optimizer"]:
        return "ℓ2 projection" if case["norm"] == "l2" else "Projection"
    return "Capped step" if case["norm"] else "Noisy step" if case["noise"] else "Noiseless step"


def format_sample(rows: list[Row]) -> str:
    speedups = defaultdict(list)
    for row in rows:
        speedups[get_case_kind(row.case)].append(get_speedup(row))
    summaries = {"Lowest speed-up": min, "Median": statistics.median, "Highest": max}
    summary = [
        {"Kind": kind, "Cells": str(len(values))}
        | {name: f"{summarize(values):.2f}×" for name, summarize in summaries.items()}
        for kind, values in speedups.items()
    ]
    slowest = []
    for row in sorted(rows, key=get_speedup)[:SLOWEST_CASE_COUNT]:
        case = row.case | {"norm": NORM_LABELS[row.case["norm"]]}
        case |= {"threads": f"{case['threads']} thread{'s' * (case['threads'] > 1)}", "seed": ""}
        parts = [key if value is True else value for key, value in case.items() if value]
        slowest.append({"Cell with a low speed-up": ", ".join(parts)} | format_comparison(row))
    return f"{format_table(summary)}\n\n{format_table(slowest)}"


def format_omissions(rows: list[Row]) -> str:
    names = defaultdict(list)
    for row in rows:
        for name, reason in row.omitted.items():
            names[reason].append(name)
    notes = [f"{join_distinct(names[reason])} ({reason})" for reason in names]
    return f"\n\nOmitted: {'; '.join(notes)}." if notes else ""


def format_environment(name: str, rows: list[Row]) -> Cells:
    """A sampled case on a CPU has its own back end and thread count."""
    machines = [row.machine if row.machine["gpu"] else row.machine | row.case for row in rows]
    seeds = join_distinct(row.case["seed"] for row in rows if "seed" in row.case)
    return {
        "Data": f"{name}, seed {seeds}" if seeds else name,
        "Hardware": join_distinct(x["gpu"] or x["cpu"] for x in machines),
        "Back end": join_distinct(x["backend"] for x in machines),
        "Threads": join_distinct(sorted(x["threads"] for x in machines)),
        "Software": join_distinct(f"torch {x['torch']}, Python {x['python']}" for x in machines),
        "Commit": join_distinct(row.commit for row in rows),
    }


def build_tables(directory: Path) -> dict[str, str]:
    data_sets, table_rows = load_data_sets(directory), defaultdict(list)
    for name, rows in data_sets.items():
        for row in rows:
            table_rows[f"{name}/{row.table}"].append(row)
    tables = {"environments": format_table([format_environment(*x) for x in data_sets.items()])}
    for name, rows in table_rows.items():
        table = format_sample(rows) if rows[0].table == "wide" else format_rows(rows)
        tables[name] = table + format_omissions(rows)
    return tables


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=DATA_DIRECTORY, help="a directory")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "benchmarks.md")
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="fail if the page is out of date")
    action.add_argument("--print", action="store_true", help="only print every table")
    options = parser.parse_args(arguments)
    try:
        tables = build_tables(options.data)
    except ValueError as error:
        parser.error(str(error))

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
