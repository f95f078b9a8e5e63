"""The papers' studies and the search for caps, for a few steps on the digits."""

import importlib
import json
import math
import re
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from examples.common.cap_search import compute_largest_norms, search_caps
from examples.common.networks import build_cnn
from reproductions.common import training
from reproductions.common.bras_adadelta import BrasAdadelta
from reproductions.common.summary import Summary

pytest.importorskip("matplotlib")
pytest.importorskip("sklearn")

ROOT = Path(__file__).resolve().parents[2]
RUN_TRAINING = "reproductions.common.study.run_training"


@pytest.fixture
def results_path(tmp_path):
    return tmp_path / "runs.jsonl"


@pytest.fixture
def run_study(results_path, monkeypatch, capsys):
    def run_study(study, *arguments):
        small = ["--data", "digits", "--steps", "3", "--seeds", "2"]
        files = ["--results", str(results_path), "--plot", str(results_path.with_suffix(".png"))]
        monkeypatch.setattr(sys, "argv", [study, *small, *files, *arguments])
        importlib.import_module(f"reproductions.{study}").main()
        assert results_path.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
        return capsys.readouterr().out

    return run_study


def read_runs(results_path):
    return [json.loads(line) for line in results_path.read_text().splitlines()]


def write_runs(results_path, runs):
    results_path.write_text("".join(json.dumps(run) + "\n" for run in runs))


@pytest.mark.extended
def test_layer_langevin_resumes_to_the_same_results(run_study, results_path):
    printed, runs = run_study("layer_langevin"), read_runs(results_path)
    assert len(runs) == 2 * 15
    assert len(re.findall(r"^(?:Adam|RMSprop|.*Adadelta) .*±", printed, re.MULTILINE)) == 15

    write_runs(results_path, runs[:-5])
    assert run_study("layer_langevin") == printed
    assert read_runs(results_path) == runs


@pytest.mark.parametrize(("lr", "matches_torch"), [(1.0, True), (0.2, False)])
def test_bras_adadelta_without_noise_matches_torch_only_at_lr_1(lr, matches_torch):
    actual, expected = torch.zeros(8), torch.zeros(8)
    optimizers = [
        BrasAdadelta([actual], lr, rho=0.95, sigma=0, seed=0),
        torch.optim.Adadelta([expected], lr, rho=0.95),
    ]
    for gradient in torch.randn(20, 8, generator=torch.Generator().manual_seed(0)):
        actual.grad = expected.grad = gradient
        for optimizer in optimizers:
            optimizer.step()
    assert torch.allclose(actual, expected, rtol=1e-4, atol=1e-7) == matches_torch


def test_bras_adadelta_accumulates_the_noise():
    param = torch.zeros(10_000)
    param.grad = torch.zeros_like(param)
    optimizer = BrasAdadelta([param], 0.25, 0.9, sigma=0.1, seed=0)
    optimizer.step()
    assert param.std().item() == pytest.approx(0.1 * math.sqrt(0.25), rel=0.03)
    torch.testing.assert_close(optimizer.state[param]["acc_delta"], 0.1 * param.square())


def test_caps_are_chosen_on_held_out_data_with_an_untested_seed(run_study, monkeypatch):
    def run_training(setup, seed):
        # Held-out accuracy peaks at half the uncapped norm, and test accuracy rises with the cap.
        cap = dict(setup.cap or {"conv": 8})["conv"]
        assert (setup.test_examples == 0) == (seed not in (0, 1))
        if setup.test_examples == 0:
            return {"held_out": -abs(cap - 4), "norms": {"2": {"conv": 8, "dense": 2}}}
        return {"train": 100, "test": 50 + cap + 2 * seed}

    monkeypatch.setattr(RUN_TRAINING, run_training)
    printed = run_study("caps")
    methods = re.findall(r"ℓ2 (\w+) +4 / 1 .* 55\.0 ± 1\.4 +-4\.0 ± 0\.0", printed)
    assert methods == 4 * ["nearest", "rescale"]

    monkeypatch.delattr(RUN_TRAINING)
    assert run_study("caps") == printed


@pytest.mark.parametrize("method", ["nearest", "rescale"])
def test_a_run_applies_the_cap_of_each_layer_kind(monkeypatch, method):
    caps = {"conv": 3, "dense": 2, "batch_norm": 0.5}
    models = []
    monkeypatch.setattr(training, "compute_accuracy", lambda model, _: models.append(model))
    options = {"full_size": True, "dropout": True, "batch_norm": True, "test_examples": 0}
    setup = training.Setup("digits", 2, 8, cap=tuple(caps.items()), method=method, **options)
    assert "test" not in training.run_training(setup, seed=0)
    norms = compute_largest_norms(models[0], math.inf, torch.zeros(1, 1, 8, 8))
    assert norms == pytest.approx(caps, rel=1e-4)


def test_the_full_size_cnn_has_the_layers_of_the_paper():
    model = build_cnn(28, dropout=True, batch_norm=True)
    shapes = [tuple(layer.weight.shape) for layer in model if hasattr(layer, "weight")]
    assert shapes[::2] == [(64, 1, 5, 5), (128, 64, 5, 5), (128, 128 * 7 * 7), (10, 128)]
    assert shapes[1::2] == [(64,), (128,), (128,)]
    assert [layer.p for layer in model if isinstance(layer, nn.Dropout)] == [0.2, 0.2, 0.5]


@pytest.mark.extended
def test_together_stops_the_noise_at_noise_until(run_study, results_path):
    assert run_study("together").count("none") == 4
    row_sums = {}
    for result in read_runs(results_path):
        setup = result["setup"]
        if (setup["depth"], setup["batch_norm"], setup["method"]) == (None, False, "nearest"):
            key = setup["sigma"], setup["noise_until"]
            row_sums.setdefault(key, []).append((result["live_row_sum"], result["dead_row_sum"]))
    # Of three steps, 5% and 20% both cover the first, and 80% all.
    assert row_sums[0, 0.8] != row_sums[1e-3, 0.05] == row_sums[1e-3, 0.2] != row_sums[1e-3, 0.8]


@pytest.mark.parametrize("study", ["caps", "layer_langevin", "together"])
def test_stored_results_cover_the_default_study(tmp_path, monkeypatch, study):
    monkeypatch.delattr(RUN_TRAINING)
    monkeypatch.delattr("reproductions.common.study.load_splits")
    files = ["--results", f"{ROOT}/docs/data/{study}.jsonl", "--plot", f"{tmp_path}/plot.png"]
    monkeypatch.setattr(sys, "argv", [study, *files])
    importlib.import_module(f"reproductions.{study}").main()


def test_a_summary_has_the_sample_deviation_of_two_values_or_more():
    summary = Summary.from_values([1.0, 3.0, 5.0])
    assert (str(summary), f"{summary:+.1f}") == ("3.0 ± 2.0", "+3.0 ± 2.0")
    assert str(Summary.from_values([7.0])) == "7.0"


def test_search_finds_a_separate_optimum_for_each_kind():
    optimum, evaluated = {"conv": 1.3, "dense": 40.0}, []

    def evaluate(caps):
        evaluated.append(tuple(round(cap, 6) for cap in caps.values()))
        return -sum(math.log(caps[kind] / optimum[kind]) ** 2 for kind in caps)

    trials = search_caps(evaluate, {"conv": 10, "dense": 50}, 1000)
    assert trials[0].caps == pytest.approx(optimum, rel=0.02)
    assert len(set(evaluated)) == len(evaluated) == len(trials) < 1000


def test_search_tries_only_binding_caps_and_ranks_nan_last():
    def evaluate(caps):
        return math.nan if caps["dense"] < 5 else caps["dense"]

    trials = search_caps(evaluate, {"dense": 8}, 6)
    assert len(trials) == 6
    assert math.isnan(trials[-1].score)
    assert 7 < trials[0].score == max(trial.caps["dense"] for trial in trials) < 7.99


def test_search_breaks_a_tie_with_the_tighter_caps():
    trials = search_caps(lambda caps: 0, {"dense": 8}, 4)
    assert trials[0].caps == pytest.approx({"dense": 2})


@pytest.mark.parametrize(
    ("norms", "trial_count", "name"),
    [
        ({"dense": 1}, 0, "trial_count"),
        ({}, 1, "uncapped_norms"),
        ({"conv": 0}, 1, "uncapped_norms"),
    ],
)
def test_search_rejects_bad_arguments(norms, trial_count, name):
    with pytest.raises(ValueError, match=f"{name} must be positive"):
        search_caps(lambda caps: 0, norms, trial_count)


def test_search_script_prints_the_trials_best_first(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["search_caps", "--steps", "20", "--trials", "3"])
    importlib.import_module("search_caps").main()
    scores = re.findall(r"^\d .* ([\d.]+)$", capsys.readouterr().out, re.MULTILINE)
    assert len(set(scores)) == 3
    assert scores == sorted(scores, key=float, reverse=True)


@pytest.mark.parametrize("depth", [None, 3])
def test_a_run_learns(depth):
    setup = training.Setup("digits", 100, 32, depth=depth, lr=1e-2, sigma=1e-4, cap=36.0)
    assert training.run_training(setup, seed=0)["test"] > 70


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "1"], "--seeds of 2 or more"),
        (["--steps", "0"], "--steps must be positive"),
        (["--trials", "0"], "--trials must be positive"),
        (["--data", "no-such-directory"], "found no train-images"),
        (["--results", __file__], "line 1 of .* is not a finished run"),
    ],
)
def test_bad_arguments_are_named_before_any_run(
    run_study, results_path, capsys, arguments, message
):
    with pytest.raises(SystemExit):
        run_study("caps", *arguments)
    assert re.search(message, capsys.readouterr().err)
    assert not results_path.exists()
