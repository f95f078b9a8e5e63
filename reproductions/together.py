"""Measures what Langevin noise gains or costs under caps, by method and noise schedule.

    python -m reproductions.together

docs/papers.md has the setup and the results, and docs/choosing.md the advice.
"""

from dataclasses import replace

from .common.study import Study, draw_gains, print_table
from .common.training import Setup

SIGMA = 1e-3
NOISY_STEP_FRACTIONS = (0.05, 0.2, 0.8)
MLP_CAP = 36.0  # This is Gouk et al.'s ℓ∞ cap for Fashion-MNIST.
CNN_CAP = 18.0  # This is tighter, so that it binds on the narrow CNN.


def format_noise(setup: Setup) -> str:
    return f"first {setup.noise_until:.0%} of the steps" if setup.sigma else "none"


def main() -> None:
    study = Study("together", __doc__)
    cnn = study.make_setup(steps=1000, batch=50, cap=CNN_CAP)
    baselines = {
        "CNN, nearest": cnn,
        "CNN, rescale": replace(cnn, method="rescale"),
        "CNN with batch norm, nearest": replace(cnn, batch_norm=True),
        "30-layer MLP, nearest": study.make_setup(
            1200, batch=512, cap=MLP_CAP, depth=30, checks=12
        ),
    }
    groups = {
        name: [setup, *(replace(setup, sigma=SIGMA, noise_until=f) for f in NOISY_STEP_FRACTIONS)]
        for name, setup in baselines.items()
    }
    study.run_missing(setup for setups in groups.values() for setup in setups)

    rows = []
    for name, setups in groups.items():
        for setup in setups:
            scores = [study.get_summary(setup, "test"), study.format_gain(setup, setups[0])]
            hidden_layer = [
                study.get_summary(setup, measure) if setup.depth is None else ""
                for measure in ("dead", "dead_row_sum", "live_row_sum")
            ]
            rows.append([name, format_noise(setup), *map(str, scores + hidden_layer)])
    header = ["network", "noise", "test", "gain", "dead (%)", "dead row sum", "live row sum"]
    print_table(header, rows)
    study.save_plot(draw_gains(study, groups, format_noise))


if __name__ == "__main__":
    main()
