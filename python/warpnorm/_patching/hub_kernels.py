"""Layers whose forward the `kernels` package has replaced, as transformers has it do on a GPU.

Such a forward promises to compute what the class's does. So `patch` may take its place, which it
may not do with any other that a module has of its own.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn


def is_kernelized(module: nn.Module) -> bool:
    """The package keeps this note on a module for as long as it has chosen a kernel for it."""
    return "_kernel_repo" in vars(module)


def kernel_of(module: nn.Module) -> Callable[..., Any] | None:
    """The package's forward, if the module has that and nothing has replaced or wrapped it since.

    It is another class's `forward`, bound to this module.
    """
    forward = vars(module).get("forward")
    if not (is_kernelized(module) and type(forward) is MethodType and forward.__self__ is module):
        return None
    function = forward.__func__
    owner, _, name = getattr(function, "__qualname__", "").rpartition(".")
    is_a_layers = name == "forward" and owner.rpartition(".")[2].isidentifier()
    return function if is_a_layers and not hasattr(function, "__wrapped__") else None
