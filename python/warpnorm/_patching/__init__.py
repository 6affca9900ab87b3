"""Moves an existing model onto the fused ops, with the patterns of `_fusing`.

A model goes through these in order:

parts, hub_kernels   the models within a pipeline, and the layers that `kernels` has replaced
report, survey       which modules to patch, and why not the others
forward              what is installed on each, and what pickles of it need
calls, plans         a kind of call, and the function that serves it, which is made by:
bytecode, language   the instructions that a forward may have, and the values that they may meet
recorder             its torch calls as a graph, and the guards under which it is that graph
children             what fusing the graph may assume of children, and how each call checks that
source               the result as Python
losses               a model's cross-entropy, which is found as the model runs
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

from warpnorm._patching.children import is_wrapped
from warpnorm._patching.forward import give_role, has_own_train, patch_for, patch_of, tap, uninstall
from warpnorm._patching.losses.finding import find_heads
from warpnorm._patching.parts import as_module, called_parts
from warpnorm._patching.report import PatchReport, examine, find_owners

_Exclusion = str | type[nn.Module] | nn.Module


def patch(
    model: object,
    *,
    dry_run: bool = False,
    exclude: _Exclusion | Iterable[_Exclusion] = (),
    recompute: bool = False,
    logits: bool = True,
) -> PatchReport:
    """Moves `model`'s norms, activations, gated MLPs and loss onto the fused ops, in place.

    Modules are recognised by what they compute, and the rest are left alone. `exclude` takes
    name patterns such as `"layers.0.*"`, classes and modules, and covers their descendants.
    With `recompute`, each call of `model` runs under :func:`warpnorm.recompute`.
    With `dry_run` nothing is changed. Returns a printable report.

    A cross-entropy that a module's `forward` computes from its head is fused, unless it has class
    weights or soft targets. With `logits=False`, such a call in training mode returns `None` for
    the logits. It never makes them whole, unless other code reads them or the head has hooks or an
    adapter. A call that computes no such loss returns them, as does evaluation.

    `model` may also be an object that has models as attributes, such as a diffusers pipeline. Their
    names then start with the attribute's, and `recompute` acts on the calls of each. Layers that
    the `kernels` package has replaced are taken over, and `unpatch` gives them back.

    >>> model = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.GELU(), torch.nn.ELU())
    >>> report = warpnorm.patch(model)
    >>> report.fused
    {'0': 'layer_norm', '1': 'gelu'}
    >>> list(report.skipped)
    ['2']
    """
    model = as_module(model)
    excluded = _excluded(model, exclude)
    recomputing = called_parts(model) if recompute else []
    for part in recomputing:
        _check_can_recompute(part)
    report = examine(model, excluded, dry_run)
    fused = [model.get_submodule(name) for name in report.fused]
    owners = find_owners(model, excluded, logits, report)
    if not dry_run:
        for module in fused:
            patch_for(module).fuses = True
        for owner in owners:
            give_role(owner, "owner" if logits else "owner without logits")
            for head in find_heads(owner):
                tap(head.module)
        for part in recomputing:
            patch_for(part).recomputes = True
        for module in model.modules():
            if patch_of(module) or (
                report.fused and has_own_train(module) and "train" not in vars(module)
            ):
                patch_for(module).put_in_place()
    return report


def unpatch(model: object) -> None:
    """Gives every patched module in `model` the forward that it had before.

    >>> norm = torch.nn.LayerNorm(8)
    >>> _ = warpnorm.patch(norm)
    >>> warpnorm.unpatch(norm)
    >>> norm.forward.__func__ is torch.nn.LayerNorm.forward
    True
    """
    for module in as_module(model).modules():
        uninstall(module)


def _check_can_recompute(model: nn.Module) -> None:
    if (own := patch_of(model)) and own.is_active:
        return
    if is_wrapped(model):
        raise ValueError(
            "recompute=True needs the model's own forward, but it is already wrapped: patch "
            "first, or call the model within `with warpnorm.recompute():`"
        )
    if type(model).forward is nn.Module.forward:
        raise ValueError(
            f"recompute=True acts on calls of the model, but {type(model).__name__} has no "
            "forward: call its parts within `with warpnorm.recompute():`"
        )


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
