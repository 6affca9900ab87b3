"""Patching a module means giving it a subclass of its own class that overrides forward.

The instance is otherwise untouched, so its hooks, parameters and `isinstance` checks all stay.
"""

import inspect
from contextlib import nullcontext
from functools import cache
from typing import Any

from torch import nn

from warpnorm._patching.channels import CHANNEL_NORMS, RedirectChannelNorms
from warpnorm._patching.forward import fused_forward


@cache
def patched_class(original: type[nn.Module]) -> type[nn.Module]:
    # A wrapper may still hold one of these forwards after `unpatch`, hence the `isinstance`.
    def redirecting(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with RedirectChannelNorms() if isinstance(self, patched) else nullcontext():
            return original.forward(self, *args, **kwargs)

    def probing(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        one_input = len(args) + len(kwargs) == 1 and (len(args) == 1 or input_name in kwargs)
        if one_input and isinstance(self, patched):
            output = fused_forward(self, original, args[0] if args else kwargs[input_name])
            if output is not None:
                return output
        return original.forward(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        # Pickle finds classes by name, and this one shares the original's.
        if type(self) is not patched:
            return original.__reduce_ex__(self, protocol)
        return new_patched, (original,), self.__getstate__()

    signature = inspect.signature(original.forward)
    input_name = list(signature.parameters)[1]
    forward: Any = redirecting if issubclass(original, CHANNEL_NORMS) else probing
    forward.__name__, forward.__signature__ = "forward", signature
    members = {
        "forward": forward,
        "__reduce_ex__": reduce,
        "_warpnorm_original": original,
        # Libraries choose initialisers and device placement by class name.
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
        "__doc__": original.__doc__,
    }
    patched = type(original.__name__, (original,), members)
    return patched


def new_patched(original: type) -> nn.Module:
    """Users' pickles name this function, so it can never be moved or renamed."""
    return object.__new__(patched_class(original))


def is_patched(module: nn.Module) -> bool:
    return hasattr(type(module), "_warpnorm_original")


def restore_class(module: nn.Module) -> None:
    cls = type(module)
    if "_warpnorm_original" in vars(cls):
        module.__class__ = vars(cls)["_warpnorm_original"]
        return
    # Parametrizations and FSDP put a subclass of their own on top.
    for wrapper in cls.__mro__:
        bases = tuple(vars(base).get("_warpnorm_original", base) for base in wrapper.__bases__)
        if bases != wrapper.__bases__:
            wrapper.__bases__ = bases
