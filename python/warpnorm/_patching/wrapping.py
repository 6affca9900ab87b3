"""Whether something other than `patch` has given a module a forward of its own."""

from types import MethodType
from typing import Any

from torch import nn


def is_wrapped(module: nn.Module) -> bool:
    forward: Any = module.__dict__.get("forward")
    if not isinstance(forward, MethodType):
        return forward is not None
    if forward.__self__ is module:
        return forward.__func__ is not type(module).forward
    return forward.__self__ is not module.__dict__.get("_warpnorm")
