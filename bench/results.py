"""Reads pytest-benchmark's JSON files as data sets of table rows.

The files `NAME.json` and `NAME-*.json` form the data set NAME. A group in a later run replaces the
same group of an earlier one.
"""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[1]
DATA_DIRECTORY = ROOT / "docs" / "data" / "timings"
EAGER, GRAPH = "eager", "graph"
SYNCHRONIZES = "no CUDA graph, as it synchronises"

LIPKERN, BARE_ADAM = "lipkern", "bare_adam"
UNTRANSPOSED, FIRST_PROJECTION, PRINTING = "lipkern/linear", "lipkern/first", "lipkern/print"
PLAIN = "plain"
"""This names a model without the feature, whose time is subtracted from the others'."""


def is_baseline(implementation: str) -> bool:
    """A baseline is an alternative to lipkern. `lipkern/*` names a variant of lipkern's call."""
    return implementation.partition("/")[0] not in (LIPKERN, BARE_ADAM, PLAIN)


class Timing(NamedTuple):
    median: float
    """The median is in microseconds."""
    spread: float
    """The spread is half the interquartile range, divided by the median."""


@dataclass
class Row:
    """One group of benchmarks."""

    table: str
    """The table has the test's name, without `test_`."""
    case: dict[str, Any]
    mode: str
    omitted: dict[str, str]
    machine: dict[str, Any]
    commit: str
    timings: dict[str, Timing] = field(default_factory=dict)

    def get_fastest_baseline(self) -> str | None:
        return min(filter(is_baseline, self.timings), key=self.timings.__getitem__, default=None)


def parse_rows(document: dict[str, Any]) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for entry in document["benchmarks"]:
        group, info, stats = entry["group"], entry["extra_info"], entry["stats"]
        table = group.partition("[")[0].removeprefix("test_")
        source = document["machine_info"], document["commit_info"]["id"]
        row = Row(table, entry["params"], info["mode"], info.get("omitted", {}), *source)
        timing = Timing(1e6 * stats["median"], stats["iqr"] / 2 / stats["median"])
        rows.setdefault(group, row).timings[info["implementation"]] = timing
    return rows


def load_data_sets(directory: Path) -> dict[str, list[Row]]:
    documents = {path: json.loads(path.read_text() or "{}") for path in directory.glob("*.json")}
    for path, document in documents.items():
        if "benchmarks" not in document:
            raise ValueError(f"{path} has no benchmarks: expected the output of --benchmark-json")
    data_sets: dict[str, dict[str, Row]] = defaultdict(dict)
    for path in sorted(documents, key=lambda path: documents[path]["datetime"]):
        data_sets[path.stem.partition("-")[0]] |= parse_rows(documents[path])
    return {name: list(data_sets[name].values()) for name in sorted(data_sets)}


def sort_rows(rows: list[Row]) -> list[Row]:
    """Sorts by each field of the case, whose values are in the order of their first occurrence."""
    columns = {key: [row.case[key] for row in rows] for key in rows[0].case}
    return sorted(rows, key=lambda row: [columns[key].index(row.case[key]) for key in columns])
