"""What `explain` found, and how it says so."""

from dataclasses import dataclass, field
from traceback import FrameSummary
from typing import NamedTuple

from torch import nn

from warpnorm._explaining.run import Run
from warpnorm._patching import patch, survey
from warpnorm._patching.forward import patch_of
from warpnorm._table import format_outcomes


class GraphBreak(NamedTuple):
    place: str  # A file, a line and a function.
    reason: str  # Dynamo's.


@dataclass(frozen=True, repr=False)
class ExplainReport:
    """`fused` maps module names to what they compute, and `skipped` to why they were left."""

    fused: dict[str, str]
    skipped: dict[str, str]
    graph_breaks: list[GraphBreak]
    _classes: dict[str, str] = field(compare=False)

    def __repr__(self) -> str:
        summary = f"Fused {len(self.fused)} modules, skipped {len(self.skipped)}."
        table = format_outcomes(self.fused, self.skipped, self._classes)
        breaks = (f"Graph break at {place}: {reason}" for place, reason in self.graph_breaks)
        return "\n".join(filter(None, [summary, table, *breaks]))


def report_on(
    model: nn.Module, run: Run, breaks: list[tuple[str, list[FrameSummary]]]
) -> ExplainReport:
    modules = dict(model.named_modules())
    patched = {name for name, each in modules.items() if (own := patch_of(each)) and own.fuses}
    by_patch = patch(model, dry_run=True).fused if patched - run.compiled else {}
    fused, skipped = {}, {}
    for name, module in modules.items():
        if name in run.fused:
            fused[name] = " and ".join(dict.fromkeys(run.fused[name]))
        if name in run.skipped:
            skipped[name] = "; ".join(dict.fromkeys(run.skipped[name]))
        if name in run.compiled or survey.is_warpnorm_module(module):
            continue
        if name in patched and name in by_patch:
            fused[name] = f"{by_patch[name]}, by patch"
        elif survey.mentioned_ops(module):
            skipped[name] = "is in no graph: it was not called, or Dynamo left it to Python"
    classes = {name: type(module).__name__ for name, module in modules.items()}
    return ExplainReport(fused, skipped, _distinct(breaks), classes)


def _distinct(breaks: list[tuple[str, list[FrameSummary]]]) -> list[GraphBreak]:
    """Dynamo meets a break again in each function on the way to it, and words it best at first."""
    reasons: dict[str, str] = {}
    for reason, stack in breaks:
        place = f"{stack[-1].filename}:{stack[-1].lineno} in {stack[-1].name}" if stack else "?"
        reasons.setdefault(place, reason.strip().partition("\n")[0])
    return [GraphBreak(*entry) for entry in reasons.items()]
