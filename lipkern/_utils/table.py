"""The style of lipkern's plain-text tables."""

from collections.abc import Sequence

from tabulate import tabulate


def format_table(
    header: Sequence[str], rows: Sequence[Sequence[str]], left: int = 1, last_left: bool = False
) -> str:
    """The first `left` columns are aligned to the left, and the last too if `last_left`."""
    alignment = ["left"] * left + ["right"] * (len(header) - left)
    alignment[-1] = "left" if last_left else alignment[-1]
    return tabulate(rows, header, disable_numparse=True, colalign=alignment if rows else None)
