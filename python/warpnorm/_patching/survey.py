"""Examines a module before any real input is at hand: what would be fused, and what would not."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import chain
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from warpnorm._fusing.labels import WHY_UNFUSED
from warpnorm._ops.kinds import TORCH_KINDS
from warpnorm._patching.calls import typical_call
from warpnorm._patching.children import is_wrapped
from warpnorm._patching.hub_kernels import kernel_of
from warpnorm._patching.plans import Plan, plan_for
from warpnorm._torch_internals.modules import children_of

_ORDERS = ((0, 1, 2), (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 2, 3, 4))


def is_warpnorm_module(module: nn.Module) -> bool:
    """Whether the module is one of warpnorm.nn's."""
    return any(base.__module__.startswith("warpnorm.nn") for base in type(module).__mro__)


def obstacle(module: nn.Module) -> str | None:
    """Why the module's forward cannot be replaced, whatever it computes."""
    if isinstance(module, torch.jit.ScriptModule):
        return "is scripted"
    if is_wrapped(module) and not kernel_of(module):
        return "has a forward that is already wrapped"
    if not isinstance(type(module).forward, FunctionType):
        return "is called in its own way"
    if parametrize.is_parametrized(module):
        return "is parametrized"
    if isinstance(module, LazyModuleMixin):
        return "is lazy and has not run yet"
    return None


def typical_plan(module: nn.Module, model: nn.Module, optional: int = 0) -> Plan:
    """The first plan that fuses something for a usual input, or else the one that got furthest."""
    count = sum(p.default is p.empty for p in _positional(module)) + optional

    def plan_with(order: tuple[int, ...], alike: bool) -> Plan:
        return plan_for(module, typical_call(order, alike, max(count, 1), module, model))

    # Further arguments mostly have the input's shape, as a gate does. A scale and a shift do not.
    unlike = [plan_with(_ORDERS[0], alike=False)] if count > 1 else []
    if any(formula.startswith("modulated") for plan in unlike for formula in plan.fused):
        return unlike[0]
    plans = []
    for plan in chain((plan_with(order, alike=True) for order in _ORDERS), unlike):
        if plan.fused:
            return plan
        plans.append(plan)
    return min(
        plans, key=lambda plan: (plan.refusal is not None, "cannot be traced" in str(plan.refusal))
    )


def takes_optional_tensor(module: nn.Module) -> bool:
    return next((p.default is None for p in _positional(module) if p.default is not p.empty), False)


def _positional(module: nn.Module) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]


# ---- Code that cannot be traced can still be read. That decides what is reported. ----


def mentioned_ops(module: nn.Module) -> list[str]:
    """torch's norms and activations that the module's own code may call."""
    names = set().union(*_mentions(module)) - children_of(module).keys()
    held = (getattr(value, "__name__", "") for value in vars(module).values() if callable(value))
    return sorted(WHY_UNFUSED.keys() & {name.rstrip("_") for name in (*names, *held)})


def gates(module: nn.Module) -> list[str]:
    """The activations among its children that it calls in a function that also multiplies."""
    return [
        name
        for name, child in children_of(module).items()
        if any({name, "*"} <= names for names in _mentions(module))
        and child is not None
        and not [*child.children(), *child.parameters()]
        and {*TORCH_KINDS, "erf", "tanh"}.intersection(mentioned_ops(child))
    ]


def is_never_called(model: nn.Module, path: str) -> bool:
    *parents, name = path.split(".")
    owners = [model.get_submodule(".".join(parents[:n])) for n in range(len(parents) + 1)]
    if type(owners[-1]).forward is nn.Module.forward or isinstance(owners[-1], nn.Sequential):
        return False
    if {"getattr", "children", "named_children", "_modules"} & set().union(*_mentions(owners[-1])):
        return False
    return not any(name in names for owner in owners for names in _mentions(owner, True))


def _mentions(module: Any, every_method: bool = False) -> list[set[str]]:
    return _read_class(module.__class__, every_method)


@cache
def _read_class(cls: type, every_method: bool) -> list[set[str]]:
    """For each function that forward may reach: the names it loads, and "*" if it multiplies."""
    bases = [base for base in cls.__mro__ if base not in nn.Module.__mro__]
    members = [item for base in bases for item in vars(base).items() if item[0] != "__init__"]
    waiting = [member for name, member in members if every_method or name == "forward"]
    functions: dict[FunctionType, set[str]] = {}
    while waiting:
        function = waiting.pop()
        if not isinstance(function, FunctionType) or function in functions:
            continue
        # Of another module's decorator, only what it wraps is of interest.
        is_own = any(function.__globals__.get("__name__") == base.__module__ for base in bases)
        names = functions[function] = set(_names(function.__code__)) if is_own else set()
        waiting += (member for name, member in members if name in names)
        waiting += map(function.__globals__.get, names)
        with suppress(ValueError):  # An empty cell.
            waiting += (cell.cell_contents for cell in function.__closure__ or ())
    return list(functions.values())


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for instruction in dis.get_instructions(code):
        if instruction.argrepr in ("*", "*=") or instruction.opname.endswith("_MULTIPLY"):
            yield "*"
        elif isinstance(instruction.argval, CodeType):
            yield from _names(instruction.argval)
