"""Examines a module before any real input is at hand."""

import inspect
from itertools import chain
from types import FunctionType

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize

from warpnorm._patching.facts import Situation
from warpnorm._patching.forward import original_class
from warpnorm._patching.probe import Verdict, verdict_on


def is_native(module: nn.Module) -> bool:
    """Whether the module's forward is one of warpnorm.nn's."""
    return getattr(original_class(module).forward, "__module__", "").startswith("warpnorm.")


def obstacle(module: nn.Module) -> str | None:
    """Why the module's class cannot be swapped, whatever it computes."""
    cls = original_class(module)
    if isinstance(module, torch.jit.ScriptModule):
        return "is scripted"
    if "forward" in vars(module):
        return "has a forward that is already wrapped"
    if not isinstance(cls.forward, FunctionType) or cls.__call__ is not nn.Module.__call__:
        return "is called in its own way"
    if parametrize.is_parametrized(module):
        return "is parametrized"
    if isinstance(module, LazyModuleMixin):
        return "is lazy and has not run yet"
    if (cls.__reduce_ex__, cls.__reduce__) != (object.__reduce_ex__, object.__reduce__):
        return "pickles in its own way"
    return None


def typical_situation(rank: int, *owners: nn.Module) -> Situation:
    """A contiguous input like the first floating-point parameter among `owners`."""
    parameters = chain.from_iterable(owner.parameters() for owner in owners)
    like = next((each for each in parameters if each.is_floating_point()), None)
    dtype = like.dtype if like is not None and like.itemsize > 1 else torch.float32
    device = like.device if like is not None and like.is_cuda else torch.device("cpu")
    return Situation(dtype, device, tuple(range(rank)), autocast=None, grad_enabled=True)


def recognise(module: nn.Module, model: nn.Module, ranks: tuple[int, ...] = (3, 4)) -> Verdict:
    """The plan for the first of `ranks` that has one, or the reason that the first has none."""
    cls = original_class(module)
    parameters = list(inspect.signature(cls.forward).parameters.values())[1:]
    if len(parameters) != 1 or parameters[0].kind != inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return "does not take exactly one argument"
    reasons = []
    for rank in ranks:
        verdict = verdict_on(module, cls, typical_situation(rank, module, model), insist=True)
        if not isinstance(verdict, str):
            return verdict
        reasons.append(verdict)
    return reasons[0]
