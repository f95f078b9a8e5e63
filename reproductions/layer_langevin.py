"""Compares plain, Langevin and Layer Langevin optimisers on shallow and deep MLPs, after Bras.

    python -m reproductions.layer_langevin

docs/papers.md has the setup and the results.
"""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from .common.study import Study, print_table
from .common.training import LR_DECAY_START, Setup

# A panel has a depth, an optimiser, a learning rate, σ, and the fractions of layers with noise.
PANELS = [
    (3, "Adam", 1e-3, 1e-3, (0.3, 0.9, 1.0)),
    (30, "Adam", 1e-3, 1e-3, (0.3, 0.9, 1.0)),
    (30, "RMSprop", 1e-3, 1e-3, (0.3, 1.0)),
    (30, "Adadelta", 0.2, 5e-3, (0.3,)),
    (30, "Bras's Adadelta", 0.2, 5e-3, (0.3,)),
]
COLORS = {"none": "black", "first 30%": "C0", "first 90%": "C2", "all layers": "C3"}


def format_noise(setup: Setup) -> str:
    if setup.sigma == 0:
        return "none"
    return "all layers" if setup.fraction == 1 else f"first {setup.fraction:.0%}"


def draw_plot(study: Study, panels: list[list[Setup]]) -> Figure:
    figure = Figure(figsize=(14, 3.4), layout="constrained")
    for axes, setups in zip(figure.subplots(1, len(panels)), panels, strict=True):
        for setup in setups:
            mean, deviation = np.transpose(study.list_summaries(setup, "curve"))
            steps = np.linspace(0, setup.steps, len(mean) + 1)[1:]
            noise = format_noise(setup)
            axes.plot(steps, mean, color=COLORS[noise], label=noise)
            axes.fill_between(
                steps, mean - deviation, mean + deviation, fc=COLORS[noise], alpha=0.15
            )
        axes.axvline(LR_DECAY_START * setup.steps, color="grey", linestyle=":")
        axes.set(title=f"{setup.optimizer}, depth {setup.depth}", xlabel="step")
    figure.axes[0].set_ylabel("held-out accuracy (%)")
    figure.axes[0].legend(title="noise")
    return figure


def main() -> None:
    study = Study("layer_langevin", __doc__, seeds=5)
    base = study.make_setup(steps=1200, batch=512, checks=12)
    panels = []
    for depth, optimizer, lr, sigma, fractions in PANELS:
        plain = replace(base, depth=depth, optimizer=optimizer, lr=lr)
        panels.append([plain, *(replace(plain, sigma=sigma, fraction=f) for f in fractions)])
    study.run_missing(setup for panel in panels for setup in panel)

    rows = []
    for panel in panels:
        for setup in panel:
            early, final = (
                study.list_summaries(setup, "curve")[0],
                study.get_summary(setup, "test"),
            )
            cells = [setup.depth, early, final, study.format_gain(setup, panel[0])]
            rows.append([setup.optimizer, format_noise(setup), *map(str, cells)])
    header = ["optimiser", "noise", "depth", "held out, first check", "test", "gain"]
    print_table(header, rows)
    study.save_plot(draw_plot(study, panels))


if __name__ == "__main__":
    main()
