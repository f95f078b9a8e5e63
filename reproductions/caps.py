"""Measures what caps gain on a small training set, with the network of Gouk et al. at full size.

    python -m reproductions.caps

`search_caps` chooses the caps on held-out data with one seed, and other seeds are then tested.
docs/papers.md has the setup and the results.
"""

import argparse
from dataclasses import replace
from itertools import product

from examples.common.cap_search import Caps, search_caps

from .common.study import Study, draw_gains, print_table
from .common.training import NORM_NAMES, Setup

SEARCH_SEED = 1000  # No test uses this seed, so that the selection does not bias the gain.
METHODS = ("nearest", "rescale")
VARIANTS = {
    "plain": {},
    "dropout": {"dropout": True},
    "batch norm": {"batch_norm": True},
    "dropout and batch norm": {"dropout": True, "batch_norm": True},
}


def select_capped_setup(study: Study, uncapped: Setup, p: str, method: str) -> Setup:
    """Returns the setup with the best held-out accuracy. No search run reads the test set."""

    def apply_caps(setup: Setup, caps: Caps) -> Setup:
        rounded = tuple((kind, float(f"{cap:.3g}")) for kind, cap in caps.items())
        return replace(setup, p=p, method=method, cap=rounded)

    search_setup = replace(uncapped, held_out_examples=1500, test_examples=0)
    trials = search_caps(
        lambda caps: study.run_once(apply_caps(search_setup, caps), SEARCH_SEED)["held_out"],
        study.run_once(search_setup, SEARCH_SEED)["norms"][p],
        study.args.trials,
    )
    return apply_caps(uncapped, trials[0].caps)


def format_projection(setup: Setup) -> str:
    return "no cap" if setup.cap is None else f"{NORM_NAMES[setup.p]} {setup.method}"


def main() -> None:
    options = argparse.ArgumentParser(add_help=False)
    add = options.add_argument
    add("--norms", nargs="+", choices=NORM_NAMES, default=["2"], help="values of p (default: 2)")
    add("--trials", type=int, default=3, help="runs of each search (default: %(default)s)")
    add("--examples", type=int, default=200, help="training images (default: %(default)s)")
    study = Study("caps", __doc__, parents=[options])
    base = study.make_setup(
        steps=120,
        batch=20,
        examples=study.args.examples,
        full_size=True,
        optimizer="AMSGrad",
        held_out_examples=0,
        test_examples=2500,
    )
    groups = {}
    for name, fields in VARIANTS.items():
        uncapped = replace(base, **fields)
        projections = product(study.args.norms, METHODS)
        groups[name] = [uncapped, *(select_capped_setup(study, uncapped, *x) for x in projections)]
    study.run_missing(setup for setups in groups.values() for setup in setups)

    rows = []
    for name, setups in groups.items():
        for setup in setups:
            caps = " / ".join(f"{cap:g}" for _, cap in setup.cap or ())
            scores = [str(study.get_summary(setup, part)) for part in ("train", "test")]
            gain = study.format_gain(setup, setups[0])
            rows.append([name, format_projection(setup), caps, *scores, gain])
    header = ["network", "projection", "λ: conv / dense / batch norm", "training", "test", "gain"]
    print_table(header, rows)
    study.save_plot(draw_gains(study, groups, format_projection))


if __name__ == "__main__":
    main()
