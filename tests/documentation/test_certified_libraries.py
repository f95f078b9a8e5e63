"""reproductions/certified_libraries.py, on the digits and with a clock that counts its calls."""

import collections
import itertools
import math
import types
from pathlib import Path

import pytest
import torch

from examples.common.certified_attack import find_robust_images
from examples.common.image_data import load_digits, scale_pixels

pytest.importorskip("matplotlib")

from reproductions import certified_libraries as script
from reproductions.common import certified_report as report
from reproductions.common import certified_runs, certified_training
from reproductions.common.certified_benchmarks import BENCHMARKS
from reproductions.common.certified_task import certify_images

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.fixture
def splits(monkeypatch):
    """Returns the digits. Building a model and each step then take one second."""
    clock = types.SimpleNamespace(process_time=itertools.count().__next__)
    monkeypatch.setattr(certified_runs, "time", clock)
    monkeypatch.setattr(certified_training, "WIDTH", 32)
    return list(map(scale_pixels, load_digits()))


def create_run(benchmark, setup, data, step_count):
    return certified_runs.Run(benchmark, setup, setup.initial_settings[0], data, step_count + 1, 0)


@pytest.mark.parametrize("key", ["mlp", "mlp-linf"])
def test_pgd_flips_no_certified_point(key, splits):
    benchmark, (training, test) = BENCHMARKS[key], splits
    run = create_run(benchmark, benchmark.setups[0], training, step_count=100)
    certified_runs.train_interleaved([run])
    model, p = run.trainer.export_model(), benchmark.p
    radii = certify_images(model, test, p)
    is_certified = radii > 0
    assert is_certified.float().mean() > 0.8
    # Each point is attacked at its own radius, less the float32 forward pass's rounding.
    assert find_robust_images(model, test, 0.9999 * radii, p, 20)[is_certified].all()
    # The attack is strong enough to expose radii that are too large.
    is_robust = find_robust_images(model, test, (1.3 if p == 2 else 5) * radii, p, 20)
    assert is_robust[is_certified].float().mean() < 0.5


def test_evaluation_rejects_radii_that_pgd_refutes(splits, monkeypatch):
    benchmark = BENCHMARKS["mlp"]
    run = create_run(benchmark, benchmark.setups[0], splits[0], step_count=10)
    certified_runs.train_interleaved([run])
    monkeypatch.setattr(certified_runs, "certify_images", lambda *x: 3 * certify_images(*x))
    with pytest.raises(RuntimeError, match="PGD flipped"):
        run.evaluate(splits[1], runs_attack=True)


def test_tuning_never_sees_the_test_set_and_nothing_runs_twice(
    splits, monkeypatch, tmp_path, capsys
):
    evaluated = []

    def record_split(model, data, p):
        evaluated.append(data)
        return torch.zeros(len(data.labels))

    benchmark = BENCHMARKS["mlp-linf"]
    small = benchmark._replace(setups=benchmark.setups[:1], budget_seconds=(2, 4))
    monkeypatch.setitem(BENCHMARKS, "mlp-linf", small)
    monkeypatch.setattr(script.task, "load_splits", lambda _: splits)
    monkeypatch.setattr(certified_runs, "certify_images", record_split)
    results, plot = tmp_path / "results.jsonl", tmp_path / "plot.png"
    arguments = ["--results", str(results), "--plot", str(plot), "--benchmarks", "mlp-linf"]
    for seed_count in ("1", "2"):
        script.main([*arguments, "--seeds", seed_count])

    records = report.load_records(results)
    assert [data is splits[1] for data in evaluated] == [x["phase"] == "test" for x in records]
    tests = [(x["seed"], x["steps"]) for x in records if x["phase"] == "test"]
    assert tests == [(1, 1), (1, 3), (2, 1), (2, 3)]
    assert len(records) == 11 + len(tests)
    assert "| lipkern " in capsys.readouterr().out
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_diverged_run_is_repeated_at_half_the_rate(splits, monkeypatch, tmp_path):
    take_step = certified_training.Trainer.take_step

    def diverge_at_high_rate(trainer, progress):
        if trainer.peak_rates[1] > 0.003:
            trainer.model[-1].bias.detach().fill_(math.nan)
        else:
            take_step(trainer, progress)

    benchmark = BENCHMARKS["mlp-linf"]
    small = benchmark._replace(setups=benchmark.setups[:1], budget_seconds=(2,))
    settings = small.setups[0].initial_settings[0]._replace(learning_rate=0.01)
    monkeypatch.setitem(BENCHMARKS, "mlp-linf", small)
    monkeypatch.setattr(certified_training.Trainer, "take_step", diverge_at_high_rate)
    monkeypatch.setattr(script.Comparison, "tune_setup", lambda *_: settings)
    (path := tmp_path / "results.jsonl").touch()
    script.Comparison("mlp-linf", splits, path, time_scale=1).run_seed(1)
    assert [x["settings"]["learning_rate"] for x in report.load_records(path)] == [0.0025]


@pytest.mark.extended
@pytest.mark.parametrize("key", BENCHMARKS)
def test_every_setup_trains_the_same_network(key, splits):
    for name in ("deel.torchlip", "monotonicnetworks", "orthogonium"):
        pytest.importorskip(name)
    benchmark, shapes = BENCHMARKS[key], set()
    for setup in benchmark.setups:
        run = create_run(benchmark, setup, splits[0], step_count=10)
        certified_runs.train_interleaved([run])
        assert run.evaluate(splits[1], runs_attack=True)["clean"] > 10
        layers = [layer for layer in run.trainer.model if hasattr(layer, "weight")]
        shapes.add(tuple(layer.weight.shape for layer in layers))
    assert len(shapes) == 1


def test_stored_setups_have_equal_numbers_of_runs():
    records = report.load_records(DOCS_DIRECTORY / "data" / "certified_libraries.jsonl")
    counts = collections.Counter((x["benchmark"], x["name"], x["phase"]) for x in records)
    for key, benchmark in BENCHMARKS.items():
        assert len({counts[key, setup.name, "tuning"] for setup in benchmark.setups}) == 1
        for setup in benchmark.setups:
            assert counts[key, setup.name, "test"] == 3 * len(benchmark.budget_seconds)


def test_manual_has_the_stored_results():
    records = report.load_records(DOCS_DIRECTORY / "data" / "certified_libraries.jsonl")
    manual = (DOCS_DIRECTORY / "certified-training.md").read_text("utf-8")
    for table in report.format_tables(report.group_test_records(records)).split("\n\n"):
        assert table in manual
