"""What one rank's strategy produced on the host, which the other ranks of its group need too."""

import contextlib
import dataclasses
import pickle
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._projections.base import TrackingState
from .ranks import Groups, Ranks


@dataclasses.dataclass
class Report:
    flags: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    """The changed entries of tracking states that are not tensors, by layer index and name."""
    warnings: list[tuple[str, type[Warning]]] = dataclasses.field(default_factory=list)
    error: Exception | None = None

    def __bool__(self) -> bool:
        return bool(self.flags or self.warnings or self.error)

    @contextlib.contextmanager
    def record(self, layer_indices: list[int], includes_warnings: bool) -> Iterator[None]:
        """Catches the error of the work on these layers, and optionally its warnings."""
        recorder = warnings.catch_warnings(record=True, action="always")
        with recorder if includes_warnings else contextlib.nullcontext([]) as caught:
            try:
                yield
            except Exception as error:
                self.error = self.error or error
        for each in caught:
            suffix = f"(its indices refer to the list {layer_indices} of one rank's layers)"
            self.warnings.append((f"{each.message} {suffix}", each.category))


def gather_reports(report: Report, groups: Groups, device: torch.device) -> dict[int, Report]:
    """Returns the reports of the other ranks that `groups` span, by global rank."""
    sent = dataclasses.replace(report, error=report.error and _make_picklable(report.error))
    reports = {dist.get_rank(): sent}
    for group in groups:
        for received in Ranks(group).gather_objects(reports, device):
            reports |= received
    del reports[dist.get_rank()]
    return reports


def deliver_reports(by_rank: Mapping[int, Report], states: Sequence[TrackingState]) -> None:
    """Sets the flags in `states`, and raises the lowest rank's error or issues the warnings."""
    reports = [by_rank[rank] for rank in sorted(by_rank)]
    for report in reports:
        for (index, name), value in report.flags.items():
            states[index][name] = value
    for report in reports:
        if report.error:
            raise report.error
    for report in reports:
        for message, category in report.warnings:
            warnings.warn(message, category, stacklevel=2)


def _make_picklable(error: Exception) -> Exception:
    """A failure inside the collective would leave the other ranks waiting."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
