"""Finds which keyword arguments a sublayer takes. Where that is unclear, it gets them all."""

import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import nn

from warpnorm._torch_internals.modules import WRAPPED_CHILDREN, children_of


def select_keywords(module: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Those of `kwargs` that the module takes. It is asked at each call, as it may be replaced."""
    if not kwargs:
        return {}
    module = _unwrapped(module)
    if hasattr(module, "_select_keywords"):  # A stack within a stack.
        return {k: v for each in module._select_keywords(kwargs) for k, v in each.items()}  # type: ignore[operator]
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        _check_none_is_cut_off(module, kwargs)
    names = _names(module)
    return {name: value for name, value in kwargs.items() if name in names or "**" in names}


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return _unwrapped(module.module)
    for name in WRAPPED_CHILDREN:
        if name in children_of(module) and (inner := children_of(module)[name]) is not None:
            return _unwrapped(inner)
    return module


def _check_none_is_cut_off(sequence: nn.Module, kwargs: dict[str, Any]) -> None:
    for child in map(_unwrapped, sequence.children()):
        for name in kwargs:
            if name in _names(child):
                raise TypeError(
                    f"{type(child).__name__} takes {name!r}, but is in a Sequential, "
                    "which cannot pass it on"
                )


def _names(module: nn.Module) -> tuple[str, ...]:
    """The parameters of forward after the input, with "**" for any keyword."""
    forward: Any = module.forward
    if isinstance(module, torch.jit.ScriptModule):
        return tuple(argument.name for argument in forward.schema.arguments[2:])
    if "forward" in module.__dict__ or torch.compiler.is_compiling():
        return _parameters(forward, 1)
    return _cached_parameters(type(module).forward, 2)


def _parameters(function: Callable[..., Any], leading: int) -> tuple[str, ...]:
    return tuple(
        "**" if p.kind == p.VAR_KEYWORD else p.name
        for i, p in enumerate(inspect.signature(function).parameters.values())
        if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD)
        or (p.kind == p.POSITIONAL_OR_KEYWORD and i >= leading)
    )


_cached_parameters = lru_cache(_parameters)
