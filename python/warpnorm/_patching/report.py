"""What `patch` did."""

from collections import defaultdict
from dataclasses import dataclass, field

from warpnorm._table import format_table


@dataclass(frozen=True, repr=False)
class PatchReport:
    """`fused` maps module names to what they compute, and `skipped` to why they were left."""

    fused: dict[str, str]
    skipped: dict[str, str]
    dry_run: bool
    _classes: dict[str, str] = field(compare=False)

    def __repr__(self) -> str:
        rows = []
        for status, outcomes in (("fused", self.fused), ("skipped", self.skipped)):
            groups = defaultdict(list)
            for name, outcome in outcomes.items():
                groups[self._classes[name], outcome].append(name or "(model)")
            for (cls, outcome), names in groups.items():
                rows.append((status, len(names), cls, names[0], outcome))
        verb = "Would fuse" if self.dry_run else "Fused"
        summary = f"{verb} {len(self.fused)} modules, skipped {len(self.skipped)}."
        header = ("", "count", "class", "first", "formula or reason")
        return f"{summary}\n{format_table(header, rows)}" if rows else summary
