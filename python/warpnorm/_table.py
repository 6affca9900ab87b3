"""Plain-text tables for reports."""

from collections import defaultdict
from collections.abc import Sequence


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def format_outcomes(fused: dict[str, str], skipped: dict[str, str], classes: dict[str, str]) -> str:
    """A row for each class and formula or reason. Empty if there is none."""
    rows = []
    for status, outcomes in (("fused", fused), ("skipped", skipped)):
        groups = defaultdict(list)
        for name, outcome in outcomes.items():
            groups[classes[name], outcome].append(name or "(model)")
        for (cls, outcome), names in groups.items():
            rows.append((status, len(names), cls, names[0], outcome))
    return format_table(("", "count", "class", "first", "formula or reason"), rows) if rows else ""
