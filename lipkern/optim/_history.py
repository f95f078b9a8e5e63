"""Detects a step count that was set back, after which the same seed would repeat its noise."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._utils.compat import get_version, is_abstract


class StepRecord(NamedTuple):
    """A parameter's step count, as it was after the last change that Python made."""

    step: Tensor
    version: int
    step_offset: float
    """The count minus the optimiser's calls. Skipped steps only make the real offset smaller."""

    def matches(self, step: Any) -> bool:
        return step is self.step and get_version(step) == self.version


class StepHistory:
    """Reads a count, which on a GPU synchronises, only if it was replaced or edited."""

    def __init__(self) -> None:
        self.records: list[StepRecord | None] = []
        """The index is the parameter's position among all groups, which selects its noise."""
        self.call_count = 0

    def get_step_offset(self, position: int, step: Any) -> float:
        record = self.records[position] if position < len(self.records) else None
        if record and record.matches(step):
            return record.step_offset
        is_readable = step is not None and not (isinstance(step, Tensor) and is_abstract(step))
        return (float(step) if is_readable else 0) - self.call_count

    def record(self, position: int, step: Tensor, step_offset: float) -> None:
        self.records += [None] * (position + 1 - len(self.records))
        self.records[position] = StepRecord(step, get_version(step), step_offset)

    def reset(self, params: Sequence[Tensor], states: Mapping[Tensor, Any]) -> None:
        """Accepts the present counts, as after loading a checkpoint."""
        self.records = []
        for position, param in enumerate(params):
            step = states.get(param, {}).get("step")
            if isinstance(step, Tensor) and not step.is_inference():
                self.record(position, step, self.get_step_offset(position, step))

    def was_rewound(self, params: Sequence[Tensor], states: Mapping[Tensor, Any]) -> bool:
        for record, param in zip(self.records, params, strict=False):
            step = states.get(param, {}).get("step")
            if record is None or record.matches(step) or is_abstract(record.step):
                continue
            is_intact = record.matches(record.step)
            previous = float(record.step) if is_intact else record.step_offset + self.call_count
            if (0 if step is None else float(step)) < previous:
                return True
        return False
