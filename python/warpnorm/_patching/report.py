"""What `patch` finds in a model, and how it says so."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.jit import ScriptModule

from warpnorm._ops.kinds import KINDS
from warpnorm._patching import survey
from warpnorm._patching.forward import patch_of
from warpnorm._patching.losses.finding import computes_loss, find_heads
from warpnorm._table import format_outcomes


@dataclass(frozen=True, repr=False)
class PatchReport:
    """`fused` maps module names to what they compute, and `skipped` to why they were left."""

    fused: dict[str, str]
    skipped: dict[str, str]
    dry_run: bool
    _classes: dict[str, str] = field(compare=False)

    def __repr__(self) -> str:
        verb = "Would fuse" if self.dry_run else "Fused"
        summary = f"{verb} {len(self.fused)} modules, skipped {len(self.skipped)}."
        table = format_outcomes(self.fused, self.skipped, self._classes)
        return f"{summary}\n{table}" if table else summary


def examine(model: nn.Module, excluded: set[int], dry_run: bool) -> PatchReport:
    fused: dict[str, str] = {}
    skipped: dict[str, str] = {}
    classes = {}
    for name, module in model.named_modules():
        formula, reason = _outcome(module, model, excluded)
        if formula in KINDS and name and survey.is_never_called(model, name):
            formula, reason = None, "is never called by the modules around it"
        for outcomes, outcome in ((fused, formula), (skipped, reason)):
            if outcome:
                outcomes[name], classes[name] = outcome, type(module).__name__
    return PatchReport(fused, skipped, dry_run, classes)


def find_owners(
    model: nn.Module, excluded: set[int], logits: bool, report: PatchReport
) -> list[nn.Module]:
    """The modules whose loss can be fused. Adds them to the report, and those left alone too."""

    def add(outcomes: dict[str, str], name: str, joint: str, outcome: str) -> None:
        outcomes[name] = joint.join(filter(None, [outcomes.get(name), outcome]))
        report._classes[name] = type(model.get_submodule(name)).__name__

    owners = []
    for name, module in model.named_modules():
        if not [*module.children()] or isinstance(module, ScriptModule):
            continue
        if not (computes_loss(module) and (heads := find_heads(module))):
            continue
        own = patch_of(module)
        reason = None if own and own.is_active else survey.obstacle(module)
        if any(id(head.module) in excluded for head in heads):
            reason = "is excluded" if id(module) in excluded else "has an excluded head"
        if reason is None:
            owners.append(module)
            add(report.fused, name, " and ", "cross_entropy" if logits else "linear_cross_entropy")
        elif report.skipped.get(name) != reason:
            add(report.skipped, name, "; ", f"{reason}, so cross_entropy stays unfused")
    if not (logits or owners):
        add(report.skipped, "", "; ", "has no cross_entropy to fuse, so logits=False does nothing")
    return owners


def _outcome(module: nn.Module, model: nn.Module, excluded: set[int]) -> tuple[Any, Any]:
    """What is fused in the module's own code, and why the rest is not. Either may be None."""
    if survey.is_warpnorm_module(module):
        return None, "is already a warpnorm module"
    ops, gates = survey.mentioned_ops(module), survey.gates(module)
    if reason := "is excluded" if id(module) in excluded else survey.obstacle(module):
        return None, reason if ops or gates or isinstance(module, ScriptModule) else None
    if not ops and str(type(module).forward.__module__).startswith("torch.nn."):
        return None, None  # To trace each Linear and convolution would only take time.

    plan = survey.typical_plan(module, model)
    if ops and survey.takes_optional_tensor(module):  # Such as a gate, which is usually given.
        fuller = survey.typical_plan(module, model, optional=1)
        plan = fuller if fuller.fused else plan
    for name in sorted(plan.taken_in):
        if id(getattr(module, name)) in excluded:
            return None, f"has an excluded {name}"
    if plan.refusal is None:
        left = (f"{op} {why}" for op, why in dict.fromkeys(plan.unfused))
        return " and ".join(dict.fromkeys(plan.fused)), "; ".join(left)
    if not (ops or gates):
        return None, None
    unfused = ", ".join([*ops, *(f"the product with {gate}" for gate in gates)])
    return (
        None,
        f'{plan.refusal}, so {unfused} stays unfused: try torch.compile(backend="warpnorm")',
    )
