"""A projection without a step, in every norm but l2."""

import pytest
from measurement import Timer
from recording import Recorder
from workloads import DEFAULT_MODELS, MODEL_LINE_CASES, measure_projection


@pytest.mark.parametrize(("model", "norm", "method"), MODEL_LINE_CASES)
def test_projection(timer: Timer, recorder: Recorder, model: str, norm: str, method: str) -> None:
    recorder.add_rows(measure_projection(timer, model, norm, method))


@pytest.mark.parametrize("model", DEFAULT_MODELS)
def test_unit_projection(timer: Timer, recorder: Recorder, model: str) -> None:
    """Times the nearest point in the (2, inf) norm, which caps each unit's weights."""
    recorder.add_rows(measure_projection(timer, model, "2toinf", "nearest"))
