"""What `fold_norms` did, and how it says so."""

import re
from collections import defaultdict
from dataclasses import dataclass, field

from warpnorm._table import format_table


@dataclass(frozen=True, repr=False)
class FoldReport:
    """`folded` maps norms' names to the layers that took them in, and `skipped` to a reason."""

    folded: dict[str, tuple[str, ...]]
    skipped: dict[str, str]
    _classes: dict[str, str] = field(compare=False)

    def __repr__(self) -> str:
        short = {
            name: ", ".join(layer.rpartition(".")[2] for layer in layers)
            for name, layers in self.folded.items()
        }
        rows = []
        for status, outcomes in (("folded", short), ("skipped", self.skipped)):
            groups = defaultdict(list)
            for name, outcome in outcomes.items():  # Layers differ in their numbers.
                groups[self._classes[name], re.sub(r"\d+", "", outcome)].append(name)
            for (cls, _), (first, *rest) in groups.items():
                rows.append((status, 1 + len(rest), cls, first or "(model)", outcomes[first]))
        summary = f"Folded {len(self.folded)} norms, skipped {len(self.skipped)}."
        header = ("", "count", "class", "first", "layers or reason")
        return f"{summary}\n{format_table(header, rows)}" if rows else summary
