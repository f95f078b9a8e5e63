"""Tracked caps in real training runs: the example, on scikit-learn's digits."""

import importlib
import statistics

import pytest
import torch
import torch.nn.functional as F
from support import extend_cases

from examples.common.image_data import Split, load_digits


@pytest.fixture
def example():
    return importlib.import_module("reproductions.l2_tracking")


def run_example(example, network, method, sigma, steps):
    data = load_digits()[0]
    method = example.METHODS[method]
    return example.trace_training(network, method, data, sigma=sigma, steps=steps, cap=1.0, seed=0)


@pytest.mark.parametrize("sigma", extend_cases([1e-3, 0]))
@pytest.mark.parametrize("network", ["MLP", "CNN", "depthwise CNN"])
def test_caps_hold_to_two_per_cent_at_every_step(example, network, sigma):
    ratios, shrunk = run_example(example, network, "lipkern", sigma, steps=80)
    assert shrunk.float().mean() > 0.2
    assert ratios.max() <= 1.02
    assert ratios[shrunk].min() > 0.98
    assert ratios[shrunk].median() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("index", extend_cases(range(0, 48, 5), 2))
def test_random_runs_hold_their_caps(index):
    script = importlib.import_module("reproductions.l2_guarantee")
    case = script.sample_case(0, index)._replace(cap=0.3)
    result = script.run_case(case, 12, torch.device("cpu"))
    assert 0.98 < min(result.projected_norms) <= result.largest <= 1.02
    assert statistics.median(result.projected_norms) == pytest.approx(1, abs=0.01)
    assert result.idle_loss < 0.008


@pytest.mark.extended
def test_clipping_gives_the_critic_the_largest_estimate():
    critic = importlib.import_module("wasserstein_critic")
    nearest, rescale, spectral_norm = (
        critic.estimate_distance(method, 200, 0) for method in critic.METHODS
    )
    assert rescale < spectral_norm < nearest < 1


@pytest.mark.extended
def test_clipping_certifies_more_than_rescaling():
    script = importlib.import_module("reproductions.l2_accuracy")
    splits = [Split(F.interpolate(x, 28), y) for x, y in load_digits()]
    certified = {
        method: (script.run_task("64", method, splits, 150, 0)[0] > 3).float().mean().item()
        for method in ("nearest", "rescale", "eigh")
    }
    assert certified["nearest"] == pytest.approx(certified["eigh"], abs=0.03)
    assert certified["nearest"] > certified["rescale"] + 0.03


@pytest.mark.extended
def test_the_other_methods_do_not_hold_them(example, tmp_path):
    results = {
        ("CNN", 0, name): [run_example(example, "CNN", name, 0, 20)] for name in example.METHODS
    }
    exceeded = [traces[0].ratios.max() > 1.05 for traces in results.values()]
    assert exceeded == [False, True, True]
    example.save_plot(results, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
