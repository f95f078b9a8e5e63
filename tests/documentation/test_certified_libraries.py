"""reproductions/certified_libraries.py, on the digits and with a clock that counts its calls."""

import importlib
import itertools
import json
import math
import types
from pathlib import Path

import pytest

from examples.common.image_data import load_digits

ROOT = Path(__file__).parents[2]


@pytest.fixture
def script():
    pytest.importorskip("matplotlib")
    return importlib.import_module("reproductions.certified_libraries")


@pytest.mark.extended
def test_tuning_never_sees_the_test_set(script, monkeypatch, tmp_path, capsys):
    for name in ("deel.torchlip", "monotonicnetworks", "sklearn"):
        pytest.importorskip(name)
    splits = list(map(script.task.scale_pixels, load_digits()))
    certify_images, evaluated = script.task.certify_images, []

    def record_split(model, data, p):
        evaluated.append(data)
        return certify_images(model, data, p)

    monkeypatch.setattr(script.task, "load_splits", lambda _: splits)
    monkeypatch.setattr(script.task, "certify_images", record_split)
    monkeypatch.setattr(script.recipe, "WIDTH", 16)
    monkeypatch.setattr(script, "BUDGET_SECONDS", {2: (4,), math.inf: (4,)})
    clock = types.SimpleNamespace(process_time=itertools.count().__next__)
    monkeypatch.setattr(script, "time", clock)
    results, plot = tmp_path / "results.jsonl", tmp_path / "plot.png"
    script.main(["--results", str(results), "--plot", str(plot), "--trials", "1", "--seeds", "1"])

    records = list(map(json.loads, results.read_text().splitlines()))
    assert [data is splits[1] for data in evaluated] == [r["phase"] == "test" for r in records]
    assert [r["steps"] for r in records if r["phase"] == "test"] == [3] * len(script.BASELINES)
    assert len({record["parameters"] for record in records}) == 1
    assert "| monotonicnetworks " in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_tuning_approaches_an_optimum_without_repeating_a_trial(script):
    for baseline in script.BASELINES:
        scores, optimum = {}, baseline.initial_trials[0].settings.learning_rate * 4
        for _ in range(16):
            trial = script.propose_trial(baseline, scores)
            assert trial not in scores
            scores[trial] = -abs(math.log(trial.settings.learning_rate / optimum))
        assert max(scores.values()) == pytest.approx(0)


def test_manual_has_the_stored_results(script):
    report = script.certified_report
    records = report.load_test_records(ROOT / "docs" / "data" / "certified_libraries.jsonl")
    assert report.format_tables(records) in (ROOT / "docs" / "certify.md").read_text("utf-8")
