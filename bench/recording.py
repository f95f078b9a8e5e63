"""Passes samples to pytest-benchmark. No other file uses its internals.

Its fixture times one function for each test, so it cannot alternate implementations. Here a test
is a group, and each implementation is a benchmark named `GROUP IMPLEMENTATION`.
"""

import importlib.util
import io
import json
import warnings
from pathlib import Path
from typing import Any

import pytest
from measurement import Measurement
from pytest_benchmark.fixture import BenchmarkFixture
from pytest_benchmark.stats import Metadata
from results import EAGER, SYNCHRONIZES

# pytest-benchmark's tables show these by default.
STATISTICS = ("min", "max", "mean", "stddev", "median", "iqr", "ops")
COUNTS = ("outliers", "rounds", "iterations")


class JsonWriter:
    """Writes `--benchmark-json` after each test, with one line for a benchmark and no samples."""

    def __init__(self, config: pytest.Config) -> None:
        session = config._benchmarksession
        self.config, self.path, session.json = config, session.json, None
        self.machine_info = session.get_machine_info()
        self.commit_info = config.hook.pytest_benchmark_generate_commit_info(config=config)
        self.lines: list[str] = []
        if isinstance(self.path, io.IOBase):  # pytest-benchmark 5.2 has opened the file.
            self.path.close()
            self.path = Path(self.path.name)
            self.path.unlink()
        if self.path:
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def append_benchmarks(self, benchmarks: list[Metadata]) -> None:
        if not self.path:
            return
        document = self.config.hook.pytest_benchmark_generate_json(
            config=self.config,
            benchmarks=benchmarks,
            include_data=False,
            machine_info=self.machine_info,
            commit_info=self.commit_info,
        )
        for entry in document.pop("benchmarks"):
            del entry["options"]
            stats = entry["stats"]
            entry["stats"] = {key: float(f"{stats[key]:.4g}") for key in STATISTICS}
            entry["stats"] |= {key: stats[key] for key in COUNTS}
            self.lines.append(json.dumps(entry, separators=(",", ":")))
        header, lines = json.dumps(document).removesuffix("}"), ",\n".join(self.lines)
        temporary = self.path.with_suffix(".tmp")
        temporary.write_text(f'{header}, "benchmarks": [\n{lines}\n]}}\n')
        temporary.replace(self.path)


class Recorder:
    def __init__(self, fixture: BenchmarkFixture, writer: JsonWriter) -> None:
        self.fixture, self.writer = fixture, writer
        self.missing_libraries: dict[str, str] = {}
        fixture._mode = "lipkern"  # Otherwise it warns that the fixture was not used.

    def check_library(self, name: str) -> bool:
        """Returns whether a baseline's package is installed. If not, the test's rows say so."""
        if not importlib.util.find_spec(name):
            self.missing_libraries[name] = "not installed"
        return name not in self.missing_libraries

    def add_rows(
        self,
        rows: list[Measurement],
        params: dict[str, Any] | None = None,
        name_by_rank: bool = False,
    ) -> None:
        """`params` replaces the test's parameters as the description of the case.

        `name_by_rank` is for baselines that are chosen by timing, and so differ between runs. They
        are named `baseline_1`, `baseline_2` and so on, the fastest first.
        """
        benchmarks = []
        for row in rows:
            omitted = self.missing_libraries | row.omitted
            for name, reason in omitted.items():
                if reason != SYNCHRONIZES:
                    warnings.warn(f"{name} is omitted: {reason}", stacklevel=1)
            ranked = row.rank_baselines() if name_by_rank else []
            labels = {name: f"baseline_{rank}" for rank, name in enumerate(ranked, 1)}
            for name, samples in row.samples.items() if self.fixture.enabled else ():
                benchmark = self._add_benchmark(row.mode, labels.get(name, name), samples)
                benchmark.params = params or benchmark.params
                benchmark.extra_info = {"implementation": name, "mode": row.mode}
                if omitted:
                    benchmark.extra_info["omitted"] = omitted
                benchmarks.append(benchmark)
        if benchmarks:
            self.writer.append_benchmarks(benchmarks)
        if errors := [error for row in rows for error in row.errors]:
            raise errors[0]

    def _add_benchmark(self, mode: str, label: str, samples: list[float]) -> Metadata:
        benchmark, suffix = self.fixture._make_stats(1), "" if mode == EAGER else f" {mode}"
        benchmark.group = benchmark.name + suffix
        benchmark.name += f"{suffix} {label}"
        benchmark.fullname += f"{suffix} {label}"
        benchmark.stats.data.extend(samples)
        return benchmark
