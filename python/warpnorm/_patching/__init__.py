"""Moves an existing model onto the fused ops.

facts -> stand_in -> probe_leaf, probe_gated -> probe: find out what a class computes.
plans, forward, channels: compute the same with the fused ops. subclass: installs that forward.
"""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from warpnorm._patching.channels import CHANNEL_NORMS, calls_functional
from warpnorm._patching.forward import activation_kind, original_class
from warpnorm._patching.plans import Activation, Gated, Norm
from warpnorm._patching.recognise import is_native, obstacle, recognise, typical_situation
from warpnorm._patching.report import PatchReport
from warpnorm._patching.subclass import is_patched, patched_class, restore_class

_Exclusion = str | type[nn.Module] | nn.Module

# Names decide only which unfused modules are worth a line in the report.
_NOTABLE_LEAF = re.compile("norm|activation|elu|ilu|glu|swish|mish", re.IGNORECASE)
_NOTABLE_PARENT = re.compile("mlp|glu|gated|norm$", re.IGNORECASE)


def patch(
    model: nn.Module, *, dry_run: bool = False, exclude: _Exclusion | Iterable[_Exclusion] = ()
) -> PatchReport:
    """Moves `model`'s norms, activations and gated MLPs onto the fused ops, in place.

    Modules are recognised by what they compute, and the rest are left alone. `exclude` takes
    name patterns such as `"layers.0.*"`, classes and modules, and covers their descendants.
    With `dry_run` nothing is changed. Returns a printable report.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.ELU())
    >>> report = warpnorm.patch(model)
    >>> report.fused
    {'0': 'layer_norm', '1': 'gelu'}
    >>> list(report.skipped)
    ['2']
    """
    _check_model(model)
    excluded = _excluded(model, exclude)
    modules = dict(model.named_modules())
    fused, skipped = {}, {}
    for name, module in modules.items():
        fusable, outcome = _examine(module, model, excluded)
        notable = _NOTABLE_PARENT if module._modules else _NOTABLE_LEAF
        if fusable:
            fused[name] = outcome
        elif notable.search(type(module).__name__):
            skipped[name] = outcome
    if not dry_run:
        fresh: list[Any] = [modules[name] for name in fused if not is_patched(modules[name])]
        classes = [patched_class(module.__class__) for module in fresh]  # First, as it can fail.
        for module, cls in zip(fresh, classes, strict=True):
            module.__class__ = cls
    names = {name: type(modules[name]).__name__ for name in (*fused, *skipped)}
    return PatchReport(fused, skipped, dry_run, names)


def unpatch(model: nn.Module) -> None:
    """Gives every patched module in `model` its own class back.

    >>> norm = torch.nn.LayerNorm(8)
    >>> _ = warpnorm.patch(norm)
    >>> warpnorm.unpatch(norm)
    >>> type(norm) is torch.nn.LayerNorm
    True
    """
    _check_model(model)
    for module in model.modules():
        if is_patched(module):
            restore_class(module)


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, but got {type(model).__name__}")


def _excluded(model: nn.Module, exclude: _Exclusion | Iterable[_Exclusion]) -> set[int]:
    """The ids of the excluded modules. A shared module is excluded under any of its names."""
    named = list(model.named_modules(remove_duplicate=False))
    roots = []
    for rule in [exclude] if isinstance(exclude, (str, type, nn.Module)) else exclude:
        if isinstance(rule, type):
            roots += [module for _, module in named if isinstance(module, rule)]
            continue
        if isinstance(rule, str):
            matches = [module for name, module in named if fnmatchcase(name, rule)]
        elif isinstance(rule, nn.Module):
            matches = [module for _, module in named if module is rule]
        else:
            raise TypeError(f"exclude takes name patterns, classes and modules, but got {rule!r}")
        if not matches:
            raise ValueError(f"exclude: {rule!r} matches no module of the model")
        roots += matches
    return {id(module) for root in roots for module in root.modules()}


def _examine(module: nn.Module, model: nn.Module, excluded: set[int]) -> tuple[bool, str]:
    """Whether to fuse the module, with its formula or the reason not to."""
    if id(module) in excluded:
        return False, "is excluded"
    if reason := obstacle(module):
        return False, reason
    if is_native(module):
        return False, "is already a warpnorm module"
    if isinstance(module, CHANNEL_NORMS):
        if not calls_functional(original_class(module)):
            return False, "does not call torch's functional norm"
        if isinstance(module, nn.SyncBatchNorm):
            return False, "synchronises between processes"
        if isinstance(module, nn.GroupNorm):
            return True, "group_norm"
        return True, "instance_norm" if hasattr(module, "_apply_instance_norm") else "batch_norm"

    plan = recognise(module, model)
    if isinstance(plan, Norm):
        formula = "layer_norm" if plan.centered else "rms_norm"
        return True, formula + (", 1 + weight" if plan.weight_offset else "")
    if isinstance(plan, Activation):
        if plan.kind == "relu":
            return False, "is one kernel already, and torch's saves less for backward"
        return True, plan.kind
    if isinstance(plan, Gated):
        kind = plan.kind
        if plan.activation is not None:
            activation = getattr(module, plan.activation)
            if id(activation) in excluded:
                return False, f"has an excluded {plan.activation}"
            kind = activation_kind(activation, typical_situation(3, module, model))
        if kind is None:
            return False, f"gates with {plan.activation}, which is not a fused activation"
        return True, f"gated {kind}" + (", packed" if len(plan.projections) == 1 else "")
    return False, plan
