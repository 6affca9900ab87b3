"""Describes a call in plain hashable values: all that a probe may know, and its cache key."""

from enum import Enum
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

# An attribute's value as (tag, *details).
Fact = tuple[Any, ...]
Facts = tuple[tuple[str, Fact], ...]


class Situation(NamedTuple):
    """Everything about an input and its surroundings, except its sizes and values."""

    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...]  # Dimensions from outermost to innermost in memory.
    autocast: torch.dtype | None
    grad_enabled: bool


def is_plain(value: Any) -> bool:
    """Whether `value` is an ordinary tensor, on a device that has kernels."""
    return (
        type(value) in (Tensor, nn.Parameter)
        and (value.is_cpu or value.is_cuda)
        and value.layout == torch.strided
        and not value.is_nested
    )


def memory_order(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_contiguous():
        return tuple(range(tensor.ndim))
    # An insertion sort, because torch.compile cannot call `sorted` on symbolic strides.
    order: list[int] = []
    for dim in range(tensor.ndim):
        place = dim
        while place > 0 and tensor.stride(order[place - 1]) < tensor.stride(dim):
            place -= 1
        order.insert(place, dim)
    return tuple(order)


def inverse(order: tuple[int, ...]) -> list[int]:
    return [order.index(dim) for dim in range(len(order))]


def situation_of(input: Tensor) -> Situation:
    kind = "cuda" if input.is_cuda else "cpu"
    autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    order = memory_order(input)
    return Situation(input.dtype, input.device, order, autocast, torch.is_grad_enabled())


def fact_about(module: nn.Module, name: str) -> Fact:
    # A property is code, which only a stand-in may run.
    if isinstance(member := getattr(type(module), name, None), property):
        return ("property", member.fget)
    value = getattr(module, name, None)
    return ("missing",) if value is None and not hasattr(module, name) else _describe(value, module)


def _describe(value: Any, owner: nn.Module) -> Fact:
    # This runs in every forward, so the commonest and cheapest tests come first.
    if isinstance(value, (float, int)):
        return ("constant", _pinned(value) if is_compiling() else value)
    if isinstance(value, (tuple, list)):
        return ("sequence", *[_describe(item, owner) for item in value])
    if isinstance(value, Tensor):
        shape = tuple([_pinned(size) for size in value.shape]) if is_compiling() else value.shape
        return ("tensor", value.dtype, shape, type(value) is not Tensor)
    if value is None or isinstance(value, (str, torch.dtype, Enum, BuiltinFunctionType)):
        return ("constant", value)
    if isinstance(value, nn.Module):
        return ("module",)
    if isinstance(value, MethodType) and value.__self__ is owner:
        return ("method", value.__func__)
    if isinstance(value, FunctionType):
        return ("function", value)
    if isinstance(value, partial) and not value.args:
        keywords = [(key, _describe(item, owner)) for key, item in value.keywords.items()]
        return ("partial", _describe(value.func, owner), *keywords)
    return ("opaque",)


def _pinned(number: float) -> float:
    """Makes torch.compile specialise on a number that it might otherwise keep symbolic."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

    return guard_scalar(number)
